"""What the rules for calls into Megatron share: which groups a call lacks, and how to pass them."""

from __future__ import annotations

import ast

from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis.arguments import UNKNOWN, unpacked_keys
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.fallbacks import ANY_FIELD
from pgcollection_migrate.analysis.origins import CollectionOrigin
from pgcollection_migrate.edits import AddArgument, Fix
from pgcollection_migrate.megatron_tables import GroupParameter, MegatronCallable
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules._accessors import is_portable
from pgcollection_migrate.rules.base import MigrationRule, Violation
from pgcollection_migrate.syntax.nodes import keyword, last_name, string

_TEMPLATES = {"group": "$groups.{}", "size": "$groups.{}.size()", "rank": "$groups.{}.rank()"}
_GLOO = "use_gloo_process_groups"
_OTHER_RELEASE = Reason(
    "megatron-version",
    "not every release of megatron-core that `fix` writes for takes this argument",
    "require a later release, or call it under `pgcollection.use_process_groups`",
)
_READS_ANYWAY = Reason(
    "reads-anyway",
    "no argument is seen to take the place of the global grid in the callee",
    "pass it the groups that it takes, or call it under `pgcollection.use_process_groups`",
)
_PROBED = Reason(
    "probed-signature",
    "the function asks whether the callee takes a group, so this call may be for an older release",
    "pass the group in the branch for the releases that take it",
)
_FORWARDED_GROUP = Reason(
    "unpacked",
    "callers may be sending the group through these **kwargs",
    "give the function a parameter for that group, and pass it on by name",
)
_GLOO_GROUPS = Reason(
    "gloo-groups",
    "before megatron-core 0.21, the optimizer refuses a collection together with Gloo groups",
    f"pass `pg_collection` with `{_GLOO}=False`",
)


class MegatronCallRule(MigrationRule):
    is_read = False

    def fix(self, violation: Violation) -> Fix | Reason:
        invocation, releases = violation.invocation, self.codebase.releases
        assert invocation and invocation.call
        if obstacle := self._obstacle(violation, invocation):
            return obstacle
        entry = megatron_tables.common(invocation.callee.name, releases.names)
        missing = lacking(invocation, entry) if entry else []
        if not entry or not missing or not all(item.is_understood for item in missing):
            return _OTHER_RELEASE
        flag = invocation.argument("is_expert", entry.is_expert_position)
        deciding = [keyword(invocation.call, "parallel_mode")]
        deciding += [flag for item in missing if item.follows_is_expert]
        if not all(isinstance(node, ast.Constant | None) for node in deciding):
            return reasons.ARGUMENTS

        hazards = []
        if any(invocation.passes(item.name, item.position) is None for item in missing):
            if invocation.forwards_own_kwargs and any(item.field for item in missing):
                return _FORWARDED_GROUP
            if self.may_repeat(invocation, missing[0].position):
                hazards.append(reasons.UNPACKED)
        is_expert = bool(getattr(flag, "value", False))
        edits = [AddArgument(invocation.call, p.name, self._value(p, is_expert)) for p in missing]
        if violation.name == "get_megatron_optimizer" and releases.names[0] < "0.21":
            gloo = self._without_gloo(invocation)
            if isinstance(gloo, Reason):
                return gloo
            edits += gloo
        needs_grid = any(item.needs_grid for item in missing)
        needs = tuple(ANY_FIELD for item in missing if item.takes == "collection")
        return Fix(tuple(edits), needs_grid, tuple(hazards), needs=needs)

    def _obstacle(self, violation: Violation, invocation: Invocation) -> Reason | None:
        entries = megatron_tables.in_any_release(invocation.callee.name)
        if not any(item.is_understood for entry in entries for item in entry.parameters):
            return _READS_ANYWAY
        if self.codebase.patches.replaces(invocation.callee):
            return reasons.REPLACED
        function = violation.scope.outermost
        if any(
            violation.name in map(last_name, call.args) for call in function.calls_of("signature")
        ):
            names = {item.name for entry in entries for item in entry.parameters}
            return _PROBED if names & set(map(string, ast.walk(function.node))) else None
        return None

    def _without_gloo(self, invocation: Invocation) -> list[AddArgument] | Reason:
        """Turn the Gloo groups off, but only for the callers that pass a collection."""
        assert invocation.call
        if getattr(invocation.argument(_GLOO, 3), "value", None) is False:
            return []
        origin = self.codebase.origins.at(invocation.scope, invocation.node)
        is_always_there = isinstance(origin, CollectionOrigin) and not origin.is_optional
        if is_always_there or invocation.passes(_GLOO, 3) is not False:
            return _GLOO_GROUPS
        return [AddArgument(invocation.call, _GLOO, "$given is None")]

    def _value(self, parameter: GroupParameter, is_expert: bool) -> str:
        if parameter.field is None:
            return "$given"
        field = self.codebase.releases.plainest(parameter.field)
        if parameter.follows_is_expert and is_expert:
            field = "expt_tp"
        if parameter.takes != "group" and not is_portable(field):  # An unused axis may be None.
            return f"$<megatron.core.utils.get_pg_{parameter.takes}>($groups.{field})"
        return _TEMPLATES[parameter.takes].format(field)


def is_duplicated(invocation: Invocation) -> bool:
    """Such a layer must be given no group."""
    return string(invocation.argument("parallel_mode", None)) == "duplicated"


def lacking(invocation: Invocation, entry: MegatronCallable) -> list[GroupParameter]:
    """The parameters that the call is not seen to fill."""
    if is_duplicated(invocation):
        return []
    unfilled = [
        item for item in entry.parameters if not invocation.passes(item.name, item.position)
    ]
    if any(item.is_understood for item in entry.parameters):
        return [item for item in unfilled if item.is_understood]
    return unfilled if len(unfilled) == len(entry.parameters) else []


def surely_omitted(invocation: Invocation) -> list[list[GroupParameter]]:
    """What the call leaves out on each release that takes a group; nothing unless on all."""
    assert invocation.call
    keys = unpacked_keys(invocation.scope, invocation.call)
    if invocation.is_indirect or invocation.unpacks_positions:
        return []
    if keys & {UNKNOWN, "is_expert", "parallel_mode"}:
        return []
    found = []
    for entry in megatron_tables.in_any_release(invocation.callee.name):
        if any(item.is_understood for item in entry.parameters):
            found.append(lacking(invocation, entry))
    return found if all(found) else []
