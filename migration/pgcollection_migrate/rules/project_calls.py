"""Calls of the project's own functions that take a collection, and are not given one."""

import ast
from collections.abc import Iterator

from pgcollection.accessors import ACCESSORS
from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis import patches, signatures
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.fallbacks import fallbacks_in, is_under_binding
from pgcollection_migrate.analysis.origins import Origin
from pgcollection_migrate.analysis.project import ATTRIBUTE, PARAMETER, RESOLVE, SHIM, External
from pgcollection_migrate.analysis.signatures import forwards_to_base, optional_collection
from pgcollection_migrate.edits import AddArgument, Edit, Fix, Replace
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules import schedules
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation
from pgcollection_migrate.search import each_once
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.scopes import Scope
from pgcollection_migrate.syntax.tree import dotted, keyword

_FALLING_BACK = (*ACCESSORS, SHIM, RESOLVE, schedules.CHOOSER)


def is_meant_to_follow(call: Invocation) -> bool:
    """Tests choose their own grid, and code under ``use_process_groups`` says which it means."""
    return not call.scope.module.holds_tests and not is_under_binding(call.node)


class ProjectCallRule(MigrationRule):
    is_read = False

    def omissions(self) -> Iterator[Invocation]:
        """Where a function that takes a collection is not seen to get one, outside the tests."""
        for taker in signatures.takers(self.codebase.calls):
            for call in self.codebase.calls.callers(taker):
                is_exempt = call.scope.module.holds_tests or forwards_to_base(call)
                if not is_exempt and not self.passes(call):
                    yield call

    def passes(self, call: Invocation) -> bool | None:
        """Whether a call passes the collection, to a callee that takes it or is about to."""
        callee = call.function
        name = optional_collection(callee) or PARAMETER
        if name not in callee.parameters and self.codebase.hierarchy.is_autograd_method(callee):
            return call.passes(name, len(callee.positional))
        return call.passes(name, callee.position(name))

    def can_be_given_one(self, call: Invocation) -> bool:
        """Whether it is a call, or a schedule's step: other receivers may inspect a function."""
        return bool(call.call) or schedules.is_forward_step(self.codebase, call.node)

    def violation(self, call: Invocation) -> Violation:
        is_in_variable = call.is_indirect and call.rivals() == [None]
        unpacks = bool(call.call and keyword(call.call, None))
        is_heir = not optional_collection(call.callee)
        return self.at_call(call, newer=is_in_variable or call.is_inferred or unpacks or is_heir)

    def falls_back(self, taker: Scope) -> bool:
        """Whether None for a function's collection is seen to mean the global grid."""
        receivers: list[Scope | External] = [taker]
        for function in each_once(receivers):
            if isinstance(function, External):
                if megatron_tables.in_any_release(function.name):
                    return True
                continue
            name, bindings = optional_collection(function) or PARAMETER, function.bindings
            if len(bindings.get(name, ())) > 1 + len(fallbacks_in(function, name)):
                continue  # It has another default than a fallback.
            # It reads the globals itself, or keeps its collection for a class that does.
            stored = [key for key in bindings if dotted(bindings[key][0].value) == name]
            owner = function.cls if stored and function.cls else function
            if owner.calls_of(*_FALLING_BACK) or any(key.endswith(ATTRIBUTE) for key in stored):
                return True
            # Or it hands the collection on, by name or within ``**kwargs``.
            for use in function.uses(name) + function.uses(function.kwargs):
                for call in tree.parents(use, tree.statement(use)):
                    if isinstance(call, ast.Call):
                        receivers += self.codebase.calls.callees(call)
        return False

    def fix(self, violation: Violation) -> Fix | Reason:
        codebase, call = self.codebase, violation.invocation
        assert call
        callee, named = call.function, codebase.project.resolve(call.node)
        definitions = [callee, named] if isinstance(named, Scope) else [callee]
        if any(patches.is_replaced(codebase.project, item) for item in definitions):
            return reasons.OTHER_CALLEES.unliftable
        name = optional_collection(callee) or PARAMETER
        edit = self._edit(call, name)
        if isinstance(edit, Reason):
            return edit

        hazards, origins = [], codebase.origins
        if call.is_overridable:
            hazards.append(reasons.OTHER_CALLEES)
        if any(signatures.is_obscured(codebase.project, item) for item in definitions):
            hazards.append(reasons.DECORATOR)
        if self.passes(call) is None and origins.may_arrive_twice(call, callee.position(name)):
            hazards.append(reasons.UNPACKED)
        origin = origins.at(call.node)
        if callee.name == "__init__" and isinstance(origin, Origin) and not origin.is_as_passed:
            hazards.append(reasons.KEPT_BY_CALLEE)
        return Fix([edit], hazards=hazards)

    def _edit(self, invocation: Invocation, name: str) -> Edit | Reason:
        call, callee, node = invocation.call, invocation.function, invocation.node
        if call is None:
            text = f"$<functools.partial>({invocation.scope.module.text(node)}, {name}=$given)"
            return Replace(node, text) if self.can_be_given_one(invocation) else reasons.CALLBACK
        if not self.codebase.hierarchy.is_autograd_method(callee):
            return AddArgument(call, name, "$given")
        if call.func is not node or call.keywords or invocation.unpacks_positions:
            return reasons.AUTOGRAD
        texts = []  # ``apply`` takes no keywords, so the defaults that it left out must be written.
        for skipped in callee.positional[1 + len(call.args) : callee.position(name)]:
            default = callee.defaults.get(skipped)
            if not isinstance(default, ast.Constant):
                return reasons.AUTOGRAD
            texts.append(callee.module.text(default))
        return AddArgument(call, None, ", ".join([*texts, "$given"]))


class OmittedCollection(ProjectCallRule):
    """Code that has a collection calls one of the project's functions that takes one, and does not
    pass it. The callee then falls back to the global grid.

        - loss = mean_loss(output)
        + loss = mean_loss(output, pg_collection=pg_collection)
    """

    code = "PG010"
    name = "omitted-collection"
    text = "`{name}` takes a collection, and is not given the one at hand; pass it"
    since = 2

    def search(self, earlier: list[Violation]) -> Iterator[Violation]:
        for call in self.omissions():
            is_sure = self.passes(call) is False and self.can_be_given_one(call)
            if is_sure and self.codebase.origins.has_collection(call.node):
                yield self.violation(call)


class DroppedCollection(ProjectCallRule):
    """A collection is on its way to one of the project's functions, and is not seen to arrive. The
    function is handed over as a value, or called with unpacked arguments, or called from one that
    takes no collection although its own caller has one.

        - def step(batch):
        -     return mean_loss(batch)
        + def step(batch, *, pg_collection=None):
        +     return mean_loss(batch, pg_collection=pg_collection)
    """

    code = "PG013"
    name = "dropped-collection"
    text = "the collection stops short of `{name}`, which falls back; pass it on"
    since = 3

    def search(self, earlier: list[Violation]) -> Iterator[Violation]:
        has_collection = self.codebase.origins.has_collection
        for fallback in earlier:
            if not optional_collection(fallback.scope.named):  # It takes only an optional group.
                for call in filter(is_meant_to_follow, fallback.triggers):
                    if has_collection(call.node):
                        yield self.violation(call)
        for call in filter(is_meant_to_follow, self.omissions()):
            if has_collection(call.node):
                is_dropped = self.passes(call) is None or not self.can_be_given_one(call)
            else:
                is_heir = not optional_collection(call.callee)  # It stands for its base.
                is_dropped = is_heir or self._is_below_collection(call)
            if is_dropped and self.falls_back(call.function):
                yield self.violation(call)

    def _is_below_collection(self, start: Invocation) -> bool:
        """Whether some caller of its caller, at any height, has a collection."""
        above = [start]
        for call in each_once(above):
            if self.codebase.origins.has_collection(call.node):
                return True
            if (function := call.scope.outermost).is_function:
                above += filter(is_meant_to_follow, self.codebase.calls.callers(function))
        return False


class NeverPassed(ProjectCallRule):
    """A function takes a collection, and no call in the project passes one. That is as it should be
    for the project's entry points, and for a layer that Megatron builds from a spec. Anywhere else
    the function still runs on the global grid. This is a note, and never fails the check.
    """

    code = "PG014"
    name = "never-passed"
    text = "`{name}` takes a collection, which no call in the project passes"
    is_note = True

    def search(self, earlier: list[Violation]) -> Iterator[Violation]:
        for taker in signatures.takers(self.codebase.calls):
            name = optional_collection(taker) or ""
            default = taker.defaults.get(name)
            if not default or taker.module.holds_tests:
                continue
            is_passed = any(map(self.passes, self.codebase.calls.callers(taker)))
            if not is_passed and taker.cls and taker.name != "__init__":
                # A method is mostly called on an object whose class cannot be seen.
                calls = self.codebase.project.calls_of(taker.name)
                is_passed = any(keyword(call, name) for call in calls)
            if not is_passed:
                yield Violation(self, Reference(default, None), taker.qualname)
