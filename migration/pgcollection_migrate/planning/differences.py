"""Where a collection, or the helper, would answer differently from the old code."""

import ast
from collections.abc import Iterator
from functools import cached_property

from pgcollection.accessors import ACCESSORS, SETTERS, STATE_GLOBALS, Reads
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.fallbacks import ANY_FIELD, partial_collections
from pgcollection_migrate.analysis.origins import Origin
from pgcollection_migrate.analysis.project import STATE, as_external
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.search import memoized, reachable
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.nodes import argument, dotted
from pgcollection_migrate.syntax.scopes import Scope, scope_of


class Differences:
    def __init__(self, codebase: Codebase) -> None:
        self.codebase = codebase
        self.project = codebase.project
        self._partial = list(partial_collections(self.project))

    def at(self, site: Violation, fix: Fix, origin: Origin) -> Iterator[reasons.Reason]:
        function = site.scope.outermost
        for field in fix.fields + [ANY_FIELD] * fix.hands_on:
            yield from self._may_lack(function, origin, field)
        if not (fix.fields or site.rule.is_read):
            return
        if site.reference.indirect or (function.name in ACCESSORS and function.cls is None):
            yield reasons.WRAPPER
        if self._is_overridden(site):
            yield reasons.OVERRIDDEN
        if origin.is_optional and _is_error_told_apart(site.node, function.node):
            yield reasons.USED_AS_TEST
        if origin.is_optional and function in self._under_handler:
            yield reasons.EARLY_ANSWER

    def _may_lack(self, function: Scope, origin: Origin, field: str) -> Iterator[reasons.Reason]:
        if ANY_FIELD not in origin.holds:
            if field not in origin.holds:
                yield reasons.FALLBACK_LACKS_IT
        elif not (origin.is_as_passed or function.uses(f"{origin.text}.{field}")):
            # Code that asks whether its collection has a field knows that it may not.
            probed = [dotted(argument(call, 0)) for call in function.calls_of("getattr", "hasattr")]
            if field != ANY_FIELD and origin.text in probed:
                yield reasons.FALLBACK_LACKS_IT
            elif any(field not in held for held in self._partial):
                yield reasons.DOUBTFUL_COLLECTION

    def _is_overridden(self, site: Violation) -> bool:
        root = dotted(site.reference.node).partition(".")[0]
        if STATE in self._patched(root):
            return True  # The whole module is replaced.
        if site.field is None:
            return False
        accessor = ACCESSORS.get(site.name)
        if accessor and accessor.reads in (Reads.GROUP, Reads.FIRST, Reads.MEMBERS):
            return f"{STATE}.{site.name}" in self._patched(site.name)
        return self._is_axis_overridden(_axis(site.field))

    def _patched(self, name: str) -> set[str]:
        """What the project replaces under this name."""
        return {as_external(patch.target).name for patch in self.codebase.patches.under(name)}

    @memoized
    def _is_axis_overridden(self, axis: str) -> bool:
        """Accessors call each other, so a patch or a setter reaches all those of its group."""
        for name, field in SETTERS.items():
            for node in self.project.references(name) if field == axis else ():
                is_megatrons = self.project.external(node).member == name
                if is_megatrons and not self.project.serves_tests(scope_of(node).module):
                    return True
        fields = {name: accessor.field for name, accessor in ACCESSORS.items()} | {**STATE_GLOBALS}
        names = [name for name, field in fields.items() if _axis(field or "") == axis]
        return any(f"{STATE}.{name}" in self._patched(name) for name in names)

    @cached_property
    def _under_handler(self) -> set[object]:
        """The functions that a ``try`` with a handler for AssertionError calls, at any depth."""
        called: list[object] = []
        for node in self.project.references("AssertionError"):
            scope = scope_of(node)
            is_handler = isinstance(tree.statement(node), ast.Try | ast.With)
            for call in scope.calls if is_handler and not scope.module.holds_tests else ():
                if _is_error_told_apart(call, scope.node):
                    called += self.codebase.calls.callees(call)
        return set(reachable(called, self._callees))

    def _callees(self, function: object) -> Iterator[object]:
        for call in function.calls if isinstance(function, Scope) else ():
            yield from self.codebase.calls.callees(call)


def _axis(field: str) -> str:
    """The name under which the setters know a field's group."""
    return field.removesuffix("_gtp_remat").replace("dp_cp", "dp")


def _is_error_told_apart(node: ast.AST, top: ast.AST) -> bool:
    """Whether the accessor's error for a missing grid is caught, or the helper's, but not both."""
    errors = {"AssertionError", "RuntimeError"}
    for caught in flow.caught(node, top):
        if relevant := caught & {*errors, "Exception", "BaseException"}:
            return relevant < errors
    return False
