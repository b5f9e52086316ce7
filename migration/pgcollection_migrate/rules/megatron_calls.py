"""Calls into Megatron: which groups each lacks, and how to pass them."""

import ast
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis import patches, values
from pgcollection_migrate.analysis.back_ends import is_shared
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.fallbacks import is_group_name, is_under_binding
from pgcollection_migrate.analysis.project import PARAMETER, as_external
from pgcollection_migrate.analysis.signatures import forwards_to_base
from pgcollection_migrate.edits import AddArgument, Fix
from pgcollection_migrate.megatron_tables import GroupParameter, MegatronCallable
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.accessors import is_portable
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation
from pgcollection_migrate.syntax.scopes import scope_of
from pgcollection_migrate.syntax.tree import constant, dotted, is_none, keyword, last_name, string

_GLOO, _GLOO_POSITION = "use_gloo_process_groups", 3
#: The methods by which the bridges to Hugging Face build a model.
_MODEL_BUILDERS = ("get_model", "provide_distributed_model")
#: For each callee, the parameters whose omission an allowlist of that version lists.
_IN_VERSION_2 = json.loads((Path(__file__).parents[1] / "allowlist_2_callees.json").read_bytes())


class MegatronCallRule(MigrationRule):
    is_read = False

    def fix(self, violation: Violation) -> Fix | Reason:
        invocation, releases = violation.invocation, self.codebase.releases.names
        assert invocation and invocation.call
        if obstacle := self._obstacle(invocation):
            return obstacle
        entry = megatron_tables.common(invocation.callee.name, releases)
        if not entry or not entry.is_understood or not (missing := _lacking(invocation, entry)):
            return reasons.OTHER_RELEASE
        flag = None
        if any(item.follows_is_expert for item in missing):
            flag = invocation.argument("is_expert", entry.is_expert_position)
        for deciding in (flag, invocation.argument("parallel_mode")):
            if not isinstance(deciding, ast.Constant | None):
                return reasons.ARGUMENTS

        hazards, edits = [], []
        for item in missing:
            edits.append(AddArgument(invocation.call, item.name, self._value(item, flag)))
            if invocation.passes(item.name, item.position) is None:
                if item.field and invocation.forwards_own_kwargs:
                    return reasons.UNPACKED.unliftable  # Callers may be sending the group that way.
                if self.codebase.origins.may_arrive_twice(invocation, item.position):
                    hazards.append(reasons.UNPACKED)
        refuses_gloo = violation.name == "get_megatron_optimizer" and releases[0] < "0.21"
        if refuses_gloo and constant(invocation.argument(_GLOO, _GLOO_POSITION)) is not False:
            is_optional = getattr(self.codebase.origins.at(invocation.node), "is_optional", True)
            if not is_optional or invocation.passes(_GLOO, _GLOO_POSITION) is not False:
                return reasons.GLOO_GROUPS
            edits.append(AddArgument(invocation.call, _GLOO, "$given is None"))
        return Fix(edits, any(item.needs_grid for item in missing), hazards)

    def _obstacle(self, invocation: Invocation) -> Reason | None:
        entries, function = _entries(invocation), invocation.scope.outermost
        if not any(entry.is_understood for entry in entries):
            return reasons.READS_ANYWAY
        if patches.is_replaced(self.codebase.project, invocation.callee):
            return reasons.OTHER_CALLEES.unliftable
        for probe in function.calls_of("signature"):
            if invocation.name in map(last_name, probe.args):
                names = {item.name for entry in entries for item in entry.parameters}
                if not names.isdisjoint(map(string, ast.walk(function.node))):
                    return reasons.PROBED_SIGNATURE
        return None

    def _value(self, parameter: GroupParameter, is_expert: ast.expr | None) -> str:
        if parameter.field is None:
            return "$given"
        field = self.codebase.releases.plainest(parameter.field)
        if parameter.follows_is_expert and constant(is_expert):
            field = "expt_tp"
        if parameter.takes == "group":
            return f"$groups.{field}"
        if not is_portable(field):  # An unused axis may be None.
            return f"$<megatron.core.utils.get_pg_{parameter.takes}>($groups.{field})"
        return f"$groups.{field}.{parameter.takes}()"


class OmittedGroup(MegatronCallRule):
    """A function or a class of Megatron takes a group or a collection, and the call passes none.
    Megatron then asks the global grid.

        - gather_from_tensor_model_parallel_region(x)
        + gather_from_tensor_model_parallel_region(x, group=pg_collection.tp)
    """

    code = "PG009"
    name = "omitted-group"
    text = "`{name}` falls back to the global grid; pass it `{advice}`"
    since = 2

    def search(self, earlier: list[Violation]) -> Iterator[Violation]:
        for invocation in self.codebase.calls.into_megatron:
            if omitted := _surely_omitted(invocation):
                known = _IN_VERSION_2.get(invocation.name, ())
                was_listed = all(any(item.name in known for item in each) for each in omitted)
                if invocation.call and keyword(invocation.call, None):
                    was_listed &= invocation.scope is invocation.scope.named
                yield self.at_call(invocation, omitted[-1][0].field, newer=not was_listed)

    def advice(self, violation: Violation) -> str:
        return f"pg_collection.{violation.field}" if violation.field else "pg_collection"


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
    text = (
        "no group is seen to reach `{name}`, which may read the global grid; "
        "pass one by name, or call it under `use_process_groups`"
    )
    since = 3

    def search(self, earlier: list[Violation]) -> Iterator[Violation]:
        yield from self._builders()
        for invocation in self.codebase.calls.into_megatron:
            if _surely_omitted(invocation) or is_under_binding(invocation.node):
                continue
            if _is_unproven(invocation):
                lacking = set()
                for entry in _entries(invocation):
                    lacking |= {item.name for item in _lacking(invocation, entry)}
                # A subclass that hands on its ``**kwargs`` takes the collection as its base does.
                if lacking - {PARAMETER} or not forwards_to_base(invocation):
                    yield self.at_call(invocation)
            elif nones := _given_none(invocation):
                # To hand on an optional parameter is a fallback, as `group or get_group()` is.
                is_fallback = set(map(dotted, nones)) <= invocation.scope.named.parameters.keys()
                handed_on = nones if is_fallback else ()
                yield dataclasses.replace(self.at_call(invocation), handed_on=handed_on)

    def _builders(self) -> Iterator[Violation]:
        """The calls that build what no table tells of, and name no group."""
        calls, project = self.codebase.calls, self.codebase.project
        names = {item.call: item.name for item in calls.calls_of_megatrons("build_module")}
        for candidate in project.calls_of(*_MODEL_BUILDERS):
            if known := calls.at(candidate.func):  # as another library's `megatron_utils`
                is_for_megatron = "megatron" in as_external(known.callee).name
            else:
                is_method = isinstance(candidate.func, ast.Attribute)
                is_for_megatron = is_method and not is_shared(project, scope_of(candidate))
            if is_for_megatron:
                names[candidate] = last_name(candidate.func)
        for call, name in names.items():
            assert call
            is_given = any(key == PARAMETER or is_group_name(key) for key in values.keywords(call))
            if not is_given and not is_under_binding(call):
                yield Violation(self, Reference(call.func, call), name)

    def fix(self, violation: Violation) -> Fix | Reason:
        if violation.invocation is None:
            return reasons.READS_ANYWAY
        if not _is_unproven(violation.invocation):
            return reasons.HANDS_ON_NONE
        if violation.invocation.is_indirect:
            return reasons.OTHER_CALLEES.unliftable
        return super().fix(violation)


def _entries(invocation: Invocation) -> list[MegatronCallable]:
    return megatron_tables.in_any_release(invocation.callee.name)


def _is_duplicated(invocation: Invocation) -> bool:
    """Such a layer must be given no group."""
    return string(invocation.argument("parallel_mode")) == "duplicated"


def _lacking(invocation: Invocation, entry: MegatronCallable) -> list[GroupParameter]:
    """The parameters that the call is not seen to fill. Of those not understood, one will do."""
    if _is_duplicated(invocation):
        return []
    unfilled = [p for p in entry.parameters if not invocation.passes(p.name, p.position)]
    if entry.is_understood:
        return [item for item in unfilled if item.is_understood]
    return unfilled if len(unfilled) == len(entry.parameters) else []


def _surely_omitted(invocation: Invocation) -> list[list[GroupParameter]]:
    """What the call leaves out on each release that takes a group; nothing unless on all."""
    assert invocation.call
    if invocation.is_indirect or invocation.unpacks_positions:
        return []
    for key in values.keywords(invocation.call) & {values.UNKNOWN, "is_expert", "parallel_mode"}:
        if not invocation.argument(key):  # It is unpacked.
            return []
    found = [_lacking(invocation, entry) for entry in _entries(invocation) if entry.is_understood]
    return found if all(found) else []


def _is_unproven(invocation: Invocation) -> bool:
    entries = _entries(invocation)
    return bool(entries) and all(_lacking(invocation, item) for item in entries if item.parameters)


def _given_none(invocation: Invocation) -> list[ast.expr]:
    """The arguments that may be None where Megatron then reads the global grid."""
    found = []
    for entry in _entries(invocation):
        for parameter in entry.parameters:
            argument = invocation.argument(parameter.name, parameter.position)
            lacks_field = parameter.field and values.may_be_none(argument)
            lacks_collection = parameter.name == PARAMETER and is_none(argument)
            if argument and argument not in found and (lacks_field or lacks_collection):
                found.append(argument)
    return [] if _is_duplicated(invocation) else found
