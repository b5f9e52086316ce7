"""Where a collection, or the helper, would answer differently from the old code."""

from __future__ import annotations

import ast
from functools import cached_property

from pgcollection import accessors
from pgcollection.accessors import ACCESSORS, Reads
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.fallbacks import ANY_FIELD
from pgcollection_migrate.analysis.origins import CollectionOrigin
from pgcollection_migrate.analysis.project import STATE, External, Value
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import dotted
from pgcollection_migrate.syntax.scopes import Module, Scope

_ERRORS = {"AssertionError", "RuntimeError"}


class Differences:
    def __init__(self, codebase: Codebase) -> None:
        self.codebase = codebase
        self.project = codebase.project

    def without_grid(self, violation: Violation) -> list[Reason]:
        """The signs that the code counts on how an accessor behaves where there is no grid."""
        found = []
        function = violation.scope.outermost
        if _caught_alone(violation.module, violation.node, function.node):
            found.append(reasons.USED_AS_TEST)
        if function in self._under_handler:
            found.append(reasons.CAUGHT_BY_CALLER)
        return found

    def bypassed(self, violation: Violation) -> list[Reason]:
        """The project's own say in the answer, which any use of a collection goes round."""
        function = violation.scope.outermost
        is_in_wrapper = function.name in ACCESSORS and function.cls is None
        found = [reasons.WRAPPER] if violation.reference.indirect or is_in_wrapper else []
        if self._is_overridden(violation) or self._has_mock_module(violation):
            found.append(reasons.OVERRIDDEN)
        return found

    def _is_overridden(self, violation: Violation) -> bool:
        if violation.field is None:
            return False
        axis, accessor = _axis(violation.field), ACCESSORS.get(violation.name)
        if accessor and accessor.reads not in (Reads.GROUP, Reads.FIRST, Reads.MEMBERS):
            return axis in self._mocked_axes or axis in self._set_axes
        return axis in self._mocked_axes and (not accessor or self._is_mocked(violation.name))

    @cached_property
    def _mocked_axes(self) -> set[str]:
        """Accessors call each other, so a mock of one reaches the others of its group."""
        return {
            _axis(item.field or "") for name, item in ACCESSORS.items() if self._is_mocked(name)
        }

    def _is_mocked(self, name: str) -> bool:
        targets = (item.target for item in self.codebase.patches.under(name))
        return any(isinstance(target, External) and target.member == name for target in targets)

    @cached_property
    def _set_axes(self) -> set[str | None]:
        """The groups whose size or rank the project sets."""
        found: set[str | None] = {
            field
            for name, field in accessors.STATE_GLOBALS.items()
            if field and self._is_mocked(name)
        }
        for setter, field in accessors.SETTERS.items():
            for module, node in self.project.references(setter) if field else ():
                is_megatrons = self.project.member_of_state(module, node) == setter
                if is_megatrons and not self.project.serves_tests(module):
                    found.add(field)
        return found

    def _has_mock_module(self, violation: Violation) -> bool:
        """A mock in Megatron's own package reaches only the imports that run after it."""
        module, patches = violation.module, self.codebase.patches
        name = dotted(violation.reference.node).partition(".")[0]
        owners: list[Value] = [
            module.path.parent if module.path.stem == "__init__" else module.path.with_suffix("")
        ]
        if any(binding.scope.is_function for binding in violation.scope.lookup(name)):
            owners.append(External("megatron.core"))
        return any(
            item.owner in owners and getattr(item.target, "name", "") == STATE
            for item in patches.under(name)
        )

    @cached_property
    def _under_handler(self) -> set[Scope]:
        """The functions that a ``try`` with a handler for AssertionError calls, at any depth."""
        called = []
        for module, node in self.project.references("AssertionError"):
            block = module.statement(node)
            if module.holds_tests or not isinstance(block, ast.Try | ast.With):
                continue
            for call in module.walk(block):
                if isinstance(call, ast.Call) and _caught_alone(module, call, block):
                    called += self.codebase.calls.callees(module, call)
        return self.codebase.calls.reachable(item for item in called if isinstance(item, Scope))


def missing_fields(
    codebase: Codebase, site: Violation, fix: Fix, origin: CollectionOrigin
) -> list[Reason]:
    """Why the collection may lack a field, if it is not just what the caller passed."""
    found, function = [], site.scope.outermost
    for field in [*fix.fields, *fix.needs]:
        plain = field.removesuffix("_gtp_remat")
        if field != ANY_FIELD and plain in (origin.holds or ()):
            continue
        if origin.lacks(plain) and (field == ANY_FIELD or not origin.is_resolved_in(site.scope)):
            found.append(reasons.FALLBACK_LACKS_IT)
        if origin.is_as_passed or function.uses(f"{origin.text}.{field}"):
            continue
        if fix.fields and _is_probed(function, origin.text):
            found.append(reasons.FALLBACK_LACKS_IT)
        elif codebase.partial_collections.may_lack(plain, origin.fallback):
            found.append(reasons.PARTIAL_COLLECTION)
    return found


def _is_probed(function: Scope, collection: str) -> bool:
    """Code that asks whether its collection has a field knows that it may not."""
    calls = function.calls_of("getattr", "hasattr")
    return any(call.args and dotted(call.args[0]) == collection for call in calls)


def _axis(field: str) -> str:
    """The name under which the setters know a field's group."""
    return field.removesuffix("_gtp_remat").replace("dp_cp", "dp")


def _caught_alone(module: Module, node: ast.AST, top: ast.AST) -> set[str]:
    """Without a grid, an accessor raises AssertionError and the helper RuntimeError.

    This gives the one of the two that is caught around ``node``, if the other is not.
    """
    caught = flow.caught(module, node, top, {*_ERRORS, "Exception", "BaseException"})
    return caught if caught < _ERRORS else set()
