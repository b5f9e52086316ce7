from __future__ import annotations

from collections.abc import Iterator

from pgcollection_migrate import megatron_tables
from pgcollection_migrate.analysis import lifecycle
from pgcollection_migrate.analysis.arguments import unpacked_keys
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.guards import is_group_name
from pgcollection_migrate.analysis.project import PARAMETER
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules import _megatron_calls
from pgcollection_migrate.rules._megatron_calls import MegatronCallRule
from pgcollection_migrate.rules.base import Violation

_BUILD = "build_module"
_FROM_SPEC = Reason(
    "spec",
    "what a spec builds cannot be seen",
    "pass `pg_collection` or `tp_group`, whichever it takes, or silence the call with a comment",
)
_FROM_VARIABLE = Reason(
    "variable",
    "the callee comes from a variable, which may hold others too",
    "pass the group or the collection, if each of them takes it",
)


class UnprovenGroup(MegatronCallRule):
    """A call into Megatron may run on the global grid, since no group is seen to arrive. The call
    unpacks its arguments, takes its callee from a variable or a spec, or reaches a function that
    reads the global grid whatever it is given. Pass the group by name where there is a parameter:

        - model = GPTModel(**options)
        + model = GPTModel(pg_collection=pg_collection, **options)

    Where there is none, make the call inside `with pgcollection.use_process_groups(...)`.
    """

    code = "PG012"
    name = "unproven-group"
    since = 3

    def search(self) -> Iterator[Violation]:
        calls, unproven = self.codebase.calls, []
        for name, invocation in calls.into_megatron:
            if _is_unproven(invocation) and not self._only_forwards(invocation):
                unproven.append((name, invocation))
        for invocation in calls.calls_of_megatrons(_BUILD):
            if not _names_a_group(invocation):
                unproven.append((_BUILD, invocation))
        for name, invocation in unproven:
            if not lifecycle.is_under_binding(invocation.scope, invocation.node):
                yield Violation.of_call(self, invocation, name)

    def _only_forwards(self, invocation: Invocation) -> bool:
        """A subclass that hands on its ``**kwargs`` takes the collection as its base does."""
        if self.codebase.signatures.inherited_call(invocation.scope) is not invocation:
            return False
        entries = megatron_tables.in_any_release(invocation.callee.name)
        lacking = [_megatron_calls.lacking(invocation, entry) for entry in entries]
        return all(item.name == PARAMETER for each in lacking for item in each)

    def fix(self, violation: Violation) -> Fix | Reason:
        if violation.name == _BUILD:
            return _FROM_SPEC
        is_indirect = violation.invocation and violation.invocation.is_indirect
        return _FROM_VARIABLE if is_indirect else super().fix(violation)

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


def _names_a_group(invocation: Invocation) -> bool:
    assert invocation.call
    keys = unpacked_keys(invocation.scope, invocation.call)
    names = filter(None, [*keys, *(item.arg for item in invocation.call.keywords)])
    return any(name == PARAMETER or is_group_name(name) for name in names)
