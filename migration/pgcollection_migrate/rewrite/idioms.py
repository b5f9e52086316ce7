"""Hand-written fallbacks whose two branches say the same, so that the helper can replace both."""

from __future__ import annotations

import ast

from pgcollection_migrate.planning.decide import UseCollection
from pgcollection_migrate.planning.fallbacks import tests_only
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import dotted

Choice = ast.If | ast.IfExp


class Idioms:
    """Those among the ``fixes`` of one function."""

    def __init__(self, fixes: list[UseCollection]) -> None:
        self._fixes: dict[ast.AST | None, UseCollection] = {fix.read.call: fix for fix in fixes}

    def around(self, fix: UseCollection) -> Choice | None:
        """The ``if`` whose other branch asks a given collection just what this one reads."""
        module, given = fix.read.module, fix.supply.text
        if [dotted(guard) for guard in fix.read.guards] != [given] or not fix.read.call:
            return None
        parent = module.parent(fix.read.call)
        choice = parent if isinstance(parent, ast.IfExp) else module.parent(parent)
        if not isinstance(choice, Choice) or not tests_only(choice.test, given):
            return None
        if isinstance(choice, ast.If) and flow.is_elif(module, choice):
            return None
        first, second = ([self._unparsed(item, given) for item in arm] for arm in _arms(choice))
        return choice if first == second and self._reading_arm(choice) else None

    def merged(self, choice: ast.If, collection: str) -> list[str]:
        """The statements that take the place of both branches."""
        return [self._unparsed(item, collection) for item in self._reading_arm(choice)]

    def _reading_arm(self, choice: Choice) -> list[ast.AST]:
        return next((arm for arm in _arms(choice) if all(map(self._fix_in, arm))), [])

    def _fix_in(self, item: ast.AST) -> UseCollection | None:
        return self._fixes.get(item.value if isinstance(item, ast.Assign | ast.Return) else item)

    def _unparsed(self, item: ast.AST, collection: str) -> str:
        text, fix = ast.unparse(item), self._fix_in(item)
        if fix is None or fix.read.call is None:
            return text
        group = f"{collection}.{fix.translation.field}"
        return text.replace(ast.unparse(fix.read.call), fix.translation.on(group))


def _arms(choice: Choice) -> list[list[ast.AST]]:
    if isinstance(choice, ast.If):
        return [list(choice.body), list(choice.orelse)]
    return [[choice.body], [choice.orelse]]
