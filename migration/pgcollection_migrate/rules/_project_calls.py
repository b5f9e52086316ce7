"""What the rules for the project's own calls share: which omit the collection, and the edit."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from pgcollection.accessors import ACCESSORS
from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis import autograd
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.fallbacks import ANY_FIELD, fallbacks_in
from pgcollection_migrate.analysis.origins import ATTRIBUTE, CollectionOrigin
from pgcollection_migrate.analysis.project import PARAMETER, RESOLVE, SHIM, External
from pgcollection_migrate.analysis.signatures import optional_collection
from pgcollection_migrate.edits import AddArgument, Edit, Fix, Replace
from pgcollection_migrate.reasons import Assumption, Reason
from pgcollection_migrate.rules.base import MigrationRule, Violation
from pgcollection_migrate.rules.global_schedule import CHOOSER, schedule_runs
from pgcollection_migrate.syntax.nodes import dotted, keyword
from pgcollection_migrate.syntax.scopes import Scope

_FALLING_BACK = (*ACCESSORS, SHIM, RESOLVE, CHOOSER)
_OVERRIDABLE = Reason(
    "public-method",
    "code out of sight may put another function in the callee's place",
    "pass `pg_collection` once every override, or every entry of the table, takes it",
    Assumption.FLEXIBLE_SIGNATURES,
)
_KEPT_BY_CALLEE = Reason(
    "kept-by-callee",
    "the new object would keep real groups, and could then be neither pickled nor copied",
    "pass `pg_collection` by hand",
    Assumption.COMPLETE_COLLECTIONS,
)
_CALLBACK = Reason(
    "callback",
    "the function is handed over, not called",
    "hand over `functools.partial(..., pg_collection=pg_collection)`",
)


class ProjectCallRule(MigrationRule):
    is_read = False

    def omissions(self) -> Iterator[Invocation]:
        """Where a function that takes a collection is not seen to get one, outside the tests."""
        for taker in self.codebase.signatures.takers:
            for invocation in self.codebase.calls.callers(taker):
                is_inherited = (
                    self.codebase.signatures.inherited_call(invocation.scope) is invocation
                )
                if not (
                    invocation.scope.module.holds_tests or is_inherited or self.passes(invocation)
                ):
                    yield invocation

    def has_collection(self, invocation: Invocation) -> bool:
        origin = self.codebase.origins.existing(invocation.scope, invocation.node)
        return isinstance(origin, CollectionOrigin)

    def passes(self, invocation: Invocation) -> bool | None:
        """Whether a call passes the collection, to a callee that takes it or is about to."""
        callee, name = _callee(invocation), optional_collection(invocation.callee) or PARAMETER
        return invocation.passes(name, self._position(callee, name))

    def violation(self, invocation: Invocation) -> Violation:
        callee = _callee(invocation)
        owner = callee.cls if callee.cls and callee.name in ("__init__", "forward") else callee
        is_in_variable = invocation.is_indirect and invocation.rivals() == [None]
        unpacks = invocation.call and keyword(invocation.call, None)
        is_new_kind = (
            is_in_variable or invocation.is_inferred or unpacks or not optional_collection(callee)
        )
        return Violation.of_call(self, invocation, owner.name, since=3 if is_new_kind else 0)

    def fix(self, violation: Violation) -> Fix | Reason:
        codebase, invocation = self.codebase, violation.invocation
        assert invocation
        callee = _callee(invocation)
        named = codebase.project.resolve(violation.module, invocation.node)
        definitions = [item for item in (callee, named) if isinstance(item, Scope)]
        if any(map(codebase.patches.replaces, definitions)):
            return reasons.REPLACED
        name = optional_collection(callee) or PARAMETER
        edit = self._edit(invocation, name)
        if isinstance(edit, Reason):
            return edit

        hazards = []
        if invocation.is_overridable:
            hazards.append(_OVERRIDABLE)
        if any(map(codebase.signatures.is_obscured, definitions)):
            hazards.append(reasons.DECORATOR)
        if self.passes(invocation) is None and self.may_repeat(invocation, callee.position(name)):
            hazards.append(reasons.UNPACKED)
        origin = codebase.origins.at(invocation.scope, invocation.node)
        is_real = isinstance(origin, CollectionOrigin) and not origin.is_as_passed
        if is_real and callee.name == "__init__":
            hazards.append(_KEPT_BY_CALLEE)
        return Fix((edit,), hazards=tuple(hazards), needs=(ANY_FIELD,))

    def can_be_given_one(self, invocation: Invocation) -> bool:
        """Whether it is a call, or a schedule's step: other receivers may inspect a function."""
        if invocation.call:
            return True
        runs = schedule_runs(self.codebase, invocation.scope.outermost)
        return any(keyword(run, "forward_step_func") is invocation.node for run in runs)

    def _position(self, callee: Scope, name: str) -> int | None:
        if not callee.parameter(name) and self._is_autograd(callee):
            return 1 + len(autograd.inputs(callee))
        return callee.position(name)

    def _is_autograd(self, callee: Scope) -> bool:
        return autograd.is_autograd_method(self.codebase.hierarchy, callee)

    def _edit(self, invocation: Invocation, name: str) -> Edit | Reason:
        call, callee, node = invocation.call, _callee(invocation), invocation.node
        if call is None:
            text = f"$<functools.partial>({invocation.scope.module.text(node)}, {name}=$given)"
            return Replace(node, text) if self.can_be_given_one(invocation) else _CALLBACK
        if not self._is_autograd(callee):
            return AddArgument(call, name, "$given")
        # ``apply`` takes no keywords, so the defaults that the call left out must be written.
        names = [*autograd.inputs(callee), name]
        skipped = [callee.default(item) for item in names[len(call.args) : names.index(name)]]
        literals = [callee.module.text(item) for item in skipped if isinstance(item, ast.Constant)]
        is_plain = call.func is node and not call.keywords and not invocation.unpacks_positions
        if not is_plain or len(literals) < len(skipped):
            return reasons.CALL_FORM
        return AddArgument(call, None, ", ".join([*literals, "$given"]))


def falls_back(codebase: Codebase, taker: Scope) -> bool:
    """Whether None for a function's collection is seen to mean the global grid."""
    functions = [taker]
    for function in functions:  # The list grows by those that it hands the parameter to.
        name = optional_collection(function) or PARAMETER
        own = [item for item in fallbacks_in(function) if item.variable == name]
        if len(function.bindings.get(name, ())) > 1 + len(own):
            continue  # It has another default.
        stored = [key for key, found in function.bindings.items() if dotted(found[0].value) == name]
        owner = function.cls if stored and function.cls else function
        if owner.calls_of(*_FALLING_BACK) or any(key.endswith(ATTRIBUTE) for key in stored):
            return True
        for callee in _receivers(codebase, function, name):
            if isinstance(callee, External) and megatron_tables.in_any_release(callee.name):
                return True
            if isinstance(callee, Scope) and callee not in functions:
                functions.append(callee)
    return False


def _receivers(codebase: Codebase, function: Scope, name: str) -> Iterator[Scope | External]:
    """What a function hands its parameter on to, by name or within ``**kwargs``."""
    module = function.module
    for use in function.uses(name):
        for call in module.parents(use, module.statement(use)):
            if isinstance(call, ast.Call):
                yield from codebase.calls.callees(module, call)
    for invocation in codebase.signatures.forwarding(function):
        yield invocation.callee


def _callee(invocation: Invocation) -> Scope:
    assert isinstance(invocation.callee, Scope)
    return invocation.callee
