from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Iterator

from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis import lifecycle
from pgcollection_migrate.analysis.arguments import may_be_none, unpacked_keys
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.guards import is_group_name
from pgcollection_migrate.analysis.project import PARAMETER, External
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules import _megatron_calls
from pgcollection_migrate.rules._megatron_calls import MegatronCallRule
from pgcollection_migrate.rules.base import Reference, Violation
from pgcollection_migrate.syntax.nodes import called_name, dotted, is_none
from pgcollection_migrate.syntax.scopes import Scope

_BUILD = "build_module"
#: The methods by which the bridges to Hugging Face build a model.
_MODEL_BUILDERS = ("get_model", "provide_distributed_model")
_OUT_OF_SIGHT = Reason(
    "builder",
    "what it builds, and on which groups, cannot be seen",
    "pass `pg_collection` or `tp_group` if it takes one, or call it under `use_process_groups`",
)
_FROM_VARIABLE = Reason(
    "variable",
    "the callee comes from a variable, which may hold others too",
    "pass the group or the collection, if each of them takes it",
)


class UnprovenGroup(MegatronCallRule):
    """A call into Megatron may run on the global grid, since no group is seen to arrive. The call
    unpacks its arguments, passes what may be None, takes its callee from a variable or a spec,
    has another library build the model, or reaches a function that reads the global grid whatever
    it is given. Pass the group by name where there is a parameter:

        - model = GPTModel(**options)
        + model = GPTModel(pg_collection=pg_collection, **options)

    Where there is none, make the call inside `with pgcollection.use_process_groups(...)`.
    """

    code = "PG012"
    name = "unproven-group"
    since = 3

    def search(self, earlier: Iterable[Violation]) -> Iterator[Violation]:
        for violation in [*self._builders(), *self._by_table()]:
            if not lifecycle.is_under_binding(violation.scope, violation.node):
                yield violation

    def _by_table(self) -> Iterator[Violation]:
        for name, invocation in self.codebase.calls.into_megatron:
            violation = Violation.of_call(self, invocation, name)
            if _is_unproven(invocation):
                if not self._only_forwards(invocation):
                    yield violation
            elif nones := _given_none(invocation):
                # To hand on an optional parameter is a fallback, as `group or get_group()` is.
                is_fallback = all(invocation.scope.named.parameter(dotted(item)) for item in nones)
                yield dataclasses.replace(violation, handed_on=nones if is_fallback else ())

    def _builders(self) -> Iterator[Violation]:
        calls = self.codebase.calls
        for invocation in calls.calls_of_megatrons(_BUILD):
            if not _names_a_group(invocation.scope, invocation.call):
                yield Violation.of_call(self, invocation, _BUILD)
        for module, call in self.codebase.project.calls_of(*_MODEL_BUILDERS):
            known, scope = calls.at(module, call.func), module.scope_of(call)
            if known is None:
                is_for_megatron = not self.codebase.origins.back_ends.is_shared(scope)
            else:  # as another library's `megatron_utils.get_model` is
                is_for_megatron = (
                    isinstance(known.callee, External) and "megatron" in known.callee.name
                )
            is_method_or_import = known or isinstance(call.func, ast.Attribute)
            if is_method_or_import and is_for_megatron and not _names_a_group(scope, call):
                yield Violation(self, Reference(module, call.func, call), called_name(call))

    def _only_forwards(self, invocation: Invocation) -> bool:
        """A subclass that hands on its ``**kwargs`` takes the collection as its base does."""
        if self.codebase.signatures.inherited_call(invocation.scope) is not invocation:
            return False
        entries = megatron_tables.in_any_release(invocation.callee.name)
        lacking = [_megatron_calls.lacking(invocation, entry) for entry in entries]
        return all(item.name == PARAMETER for each in lacking for item in each)

    def fix(self, violation: Violation) -> Fix | Reason:
        invocation = violation.invocation
        if invocation is None or violation.name == _BUILD:
            return _OUT_OF_SIGHT
        if not _is_unproven(invocation):
            return reasons.HANDS_ON_NONE
        return _FROM_VARIABLE if invocation.is_indirect else super().fix(violation)

    def message(self, violation: Violation) -> str:
        return (
            f"no group is seen to reach `{violation.name}`, which may read the global grid; "
            "pass one by name, or call it under `use_process_groups`"
        )


def _is_unproven(invocation: Invocation) -> bool:
    entries = megatron_tables.in_any_release(invocation.callee.name)
    if not entries or _megatron_calls.surely_omitted(invocation):
        return False
    taking = [entry for entry in entries if entry.parameters]
    return all(_megatron_calls.lacking(invocation, entry) for entry in taking)


def _given_none(invocation: Invocation) -> tuple[ast.expr, ...]:
    """The arguments that may be None where Megatron then reads the global grid."""
    found: dict[ast.expr, None] = {}
    if _megatron_calls.surely_omitted(invocation) or _megatron_calls.is_duplicated(invocation):
        return ()
    for entry in megatron_tables.in_any_release(invocation.callee.name):
        for parameter in entry.parameters:
            argument = invocation.argument(parameter.name, parameter.position)
            is_missing = may_be_none(invocation.scope, argument) if parameter.field else False
            if argument and (is_missing or (parameter.name == PARAMETER and is_none(argument))):
                found[argument] = None
    return tuple(found)


def _names_a_group(scope: Scope, call: ast.Call | None) -> bool:
    assert call
    names = filter(None, [*unpacked_keys(scope, call), *(item.arg for item in call.keywords)])
    return any(name == PARAMETER or is_group_name(name) for name in names)
