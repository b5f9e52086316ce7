"""Collections that the project already makes from the globals, often of only a few fields."""

from __future__ import annotations

import ast
import dataclasses
from functools import cached_property

from pgcollection.accessors import FIELDS
from pgcollection_migrate.analysis import guards
from pgcollection_migrate.analysis.project import COLLECTION, RESOLVE, SHIM, Project
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import (
    called_name,
    dotted,
    is_load,
    is_none,
    keyword,
    strings,
)
from pgcollection_migrate.syntax.scopes import Module, Scope

#: Among the fields that some code needs: it hands the collection on, so any may be read.
ANY_FIELD = "*"


@dataclasses.dataclass(frozen=True)
class FallbackCall:
    """A call of ``use_mpu_process_groups`` or of ``resolve_process_groups``."""

    scope: Scope
    call: ast.Call

    @property
    def is_helper(self) -> bool:
        return called_name(self.call) == RESOLVE

    @cached_property
    def given(self) -> str:
        """The collection in whose absence it reads the globals, or ""."""
        if self.is_helper:
            return dotted(self.call.args[0]) if self.call.args else ""
        missing = guards.missing_groups(self.scope, self.call, gives_group=True)
        return dotted(missing[0]) if len(missing) == 1 else ""

    @cached_property
    def listing(self) -> ast.expr | None:
        """The argument that names the fields. Without one, the shim gives them all."""
        if self.is_helper:
            return keyword(self.call, "required") or self.call
        given = [*self.call.args, *(item.value for item in self.call.keywords)]
        return given[0] if given and not is_none(given[0]) else None

    @property
    def holds(self) -> tuple[str, ...]:
        return (ANY_FIELD,) if self.listing is None else tuple(strings(self.listing) or ())

    @cached_property
    def variable(self) -> str:
        """The name or attribute to which the result is assigned, or ""."""
        return _assigned_to(self.scope.module, self.call)

    @cached_property
    def statement(self) -> ast.stmt:
        """The statement after which the variable holds a collection, whatever was given."""
        module = self.scope.module
        assignment = module.statement(self.call)
        test = module.parent(assignment)
        is_own_test = isinstance(test, ast.If) and guards.tests_only(test.test, self.variable)
        return flow.head(module, test) if is_own_test else assignment

    @property
    def is_handed_on(self) -> bool:
        """Whether other code may see the result whole, and not just its fields."""
        module, end = self.scope.module, self.scope.module.end(self.statement)
        users: list[ast.expr] = [self.call]
        if self.variable.isidentifier() and self.scope.is_function:
            loads = filter(is_load, self.scope.uses(self.variable))
            users = [use for use in loads if module.start(use) > end]
        return any(getattr(module.parent(use), "attr", "") not in FIELDS for use in users)


def fallbacks_in(scope: Scope) -> list[FallbackCall]:
    """Those that a function makes itself, and not in a closure."""
    calls = scope.calls_of(SHIM, RESOLVE)
    return [FallbackCall(scope, call) for call in calls if scope.module.scope_of(call) is scope]


class PartialCollections:
    """Megatron builds its layers from specs, so where one of these ends up cannot be followed."""

    def __init__(self, project: Project) -> None:
        self._project = project

    def may_lack(self, field: str, own: FallbackCall | None) -> bool:
        """Whether a collection without this field is at large in the project."""
        return any(
            field not in held and not (own and own.call is call)
            for call, held in self._made.items()
        )

    @cached_property
    def _made(self) -> dict[ast.Call, set[str]]:
        found: dict[ast.Call, set[str]] = {}
        for module, call in self._project.calls_of(SHIM, RESOLVE):
            fallback = FallbackCall(module.scope_of(call), call)
            is_at_large = fallback.listing is not None and fallback.is_handed_on
            if is_at_large and not module.holds_tests:
                found[call] = set(fallback.holds)
        for module, call in self._project.calls_of("ProcessGroupCollection"):
            is_megatrons = self._project.external_name(module, call.func) == COLLECTION
            if is_megatrons and not module.holds_tests:
                found[call] = _fields_set(module, call)
        return found


def _fields_set(module: Module, call: ast.Call) -> set[str]:
    """Those of a collection that is built by hand: in the call, or by assignment after it."""
    variable, bindings = _assigned_to(module, call), module.scope_of(call).bindings
    later = {field for field in FIELDS if f"{variable}.{field}" in bindings}
    return later | {item.arg for item in call.keywords if item.arg}


def _assigned_to(module: Module, call: ast.Call) -> str:
    parent = module.parent(call)
    while isinstance(parent, ast.IfExp | ast.BoolOp):
        parent = module.parent(parent)
    if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
        return dotted(parent.targets[0])
    return dotted(parent.target) if isinstance(parent, ast.AnnAssign) else ""
