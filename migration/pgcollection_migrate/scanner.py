"""Run the rules over a project."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Collection, Iterator
from functools import cached_property

from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.project import COLLECTION, SHIM, STATE, External
from pgcollection_migrate.rules import all_rules
from pgcollection_migrate.rules.base import Reference, Violation
from pgcollection_migrate.syntax.nodes import called_name, dotted, is_load, last_name, string
from pgcollection_migrate.syntax.scopes import Module
from pgcollection_migrate.syntax.source import last_line

_IGNORE = re.compile(r"#\s*pgcollection:\s*ignore(?:\[([^\]]*)\])?(?![\w\[])")


class Scanner:
    def __init__(self, codebase: Codebase, ignore: Collection[str] = ()) -> None:
        self.codebase = codebase
        self.ignore = ignore
        self.rules = [rule(codebase) for rule in all_rules()]
        self.words = sorted({word for rule in self.rules for word in rule.words})

    @cached_property
    def violations(self) -> list[Violation]:
        """The whole project's, in the order of their places, without those that are silenced."""
        references = list(self._references())
        found: dict[ast.expr, Violation] = {}
        for rule in self.rules:  # A later code takes an earlier one's place.
            for violation in filter(
                None, [*map(rule.check, references), *rule.search(found.values())]
            ):
                found[violation.node] = self._with_plain_field(violation)
        reported = [item for item in found.values() if not self.is_silenced(item)]
        return sorted(reported, key=lambda item: (item.module.path, item.place))

    def is_silenced(self, violation: Violation) -> bool:
        """By the settings, or a comment on a line of the call or on the first of its statement."""
        module, node, code = violation.module, violation.node, violation.rule.code
        if code in self.ignore or module.is_parallel_state:
            return True
        if b"pgcollection:" not in module.data:
            return False
        for line in {module.statement(node).lineno, *range(node.lineno, last_line(node) + 1)}:
            for match in _IGNORE.finditer(module.comments.get(line, "")):
                if match[1] is None or code in re.split(r"[\s,]+", match[1].upper()):
                    return True
        return False

    def _with_plain_field(self, violation: Violation) -> Violation:
        field = violation.field and self.codebase.releases.plainest(violation.field)
        return dataclasses.replace(violation, field=field)

    def _references(self) -> Iterator[Reference]:
        project = self.codebase.project
        places = dict.fromkeys(place for word in self.words for place in project.references(word))
        for module, node in places:
            yield from self._named(module, node)
            if project.external_name(module, node) == STATE:
                yield from self._taken_from_state(module, node)

    def _taken_from_state(self, module: Module, state: ast.expr) -> Iterator[Reference]:
        """Whatever is asked of the module, also under a name that no release has."""
        parent = module.parent(state)
        if isinstance(parent, ast.Attribute):
            yield from self._named(module, parent)
        elif isinstance(parent, ast.Call) and dotted(parent.func) in ("getattr", "setattr"):
            for name in parent.args[1:2] if parent.args[0] is state else ():
                yield Reference(module, parent, None, f"{STATE}.{string(name) or '?'}")

    def _named(self, module: Module, node: ast.expr) -> Iterator[Reference]:
        is_probe = called_name(module.parent(node)) == "signature"  # It asks of the release.
        if is_probe or (isinstance(node, ast.Name) and not is_load(node)):
            return
        value = self.codebase.project.resolve(module, node)
        is_on_object = isinstance(node, ast.Attribute) and dotted(node.value) != "self"
        if value is None and is_on_object and last_name(node) == SHIM:
            value = External(f"{COLLECTION}.{SHIM}", indirect=True)
        if isinstance(value, External):
            yield Reference(module, node, module.call_of(node), value.name, value.indirect)
