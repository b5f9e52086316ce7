"""Calls of the accessors, and the expression on a collection that equals each."""

import ast
import re

from pgcollection import accessors
from pgcollection.accessors import ACCESSORS, Reads
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.guards import tests_only
from pgcollection_migrate.edits import IMPORT, Fix, Replace
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.nodes import constant, dotted

_GLOBAL_RANK = "$<torch.distributed>.get_global_rank"
_MEMBERS = "$<torch.distributed>.get_process_group_ranks"
_TEMPLATES = {
    Reads.GROUP: "{group}",
    Reads.SIZE: "{group}.size()",
    Reads.RANK: "{group}.rank()",
    Reads.MEMBERS: _MEMBERS + "({group})",
    Reads.FIRST: _GLOBAL_RANK + "({group}, 0)",
    Reads.LAST: _MEMBERS + "({group})[-1]",
    Reads.NEXT: _GLOBAL_RANK + "({group}, ({group}.rank() + 1) % {group}.size())",
    Reads.PREVIOUS: _GLOBAL_RANK + "({group}, ({group}.rank() - 1) % {group}.size())",
    Reads.IS_FIRST: "{group}.rank() == 0",
    Reads.IS_LAST: "{group}.rank() == {group}.size() - 1",
    Reads.IS_MEMBER: "{group} is not None",
}
#: Megatron's own functions of a pipeline group, for a file that can import them.
_PIPELINE_UTILS = {
    Reads.IS_FIRST: "is_pp_first_stage",
    Reads.IS_LAST: "is_pp_last_stage",
    Reads.FIRST: "get_pp_first_rank",
    Reads.LAST: "get_pp_last_rank",
}
_ANSWER_EARLY = accessors.ANSWER_BEFORE_GRID | accessors.ANSWER_BEFORE_DISTRIBUTED


class AccessorRule(MigrationRule):
    """A rule for the calls of those accessors that its ``words`` name."""

    def check(self, reference: Reference) -> Violation | None:
        if reference.call and reference.member in self.words:
            return Violation(self, reference, reference.member, field_of(reference))
        return None

    def fix(self, violation: Violation) -> Fix | Reason:
        if obstacle := _obstacle(violation):
            return obstacle
        if _is_compared_with_its_group(violation):
            return reasons.MEANS_THE_GLOBALS
        edit = replacement(violation, self.expression(violation))
        if edit is None:
            return reasons.FALLBACK
        if not _is_on(violation, "check_initialized"):
            return Fix([edit], needs_grid=False, hazards=[reasons.USED_AS_TEST])
        is_group = ACCESSORS[violation.name].reads is Reads.GROUP
        if is_group and violation.field in accessors.ASSERTED_OPTIONAL_FIELDS:
            return Fix([edit], hazards=[reasons.OPTIONAL_GROUP])
        return Fix([edit], needs_grid=violation.name not in _ANSWER_EARLY)

    def expression(self, violation: Violation) -> str:
        """What equals the call, on a collection."""
        reads, group = ACCESSORS[violation.name].reads, f"$groups.{violation.field}"
        has_util = violation.field == "pp" and reads in _PIPELINE_UTILS
        if has_util and self.codebase.back_ends.may_import_more(violation.module):
            return f"$<megatron.core.pipeline_parallel.utils.{_PIPELINE_UTILS[reads]}>({group})"
        return _TEMPLATES[reads].format(group=group)

    def advice(self, violation: Violation) -> str:
        group, reads = f"pg_collection.{violation.field}", ACCESSORS[violation.name].reads
        if _obstacle(violation):
            return f"{'use' if reads in (Reads.GROUP, Reads.OTHER) else 'ask'} `{group}`"
        return IMPORT.sub(r"\1", f"use `{_TEMPLATES[reads].format(group=group)}`")


class GlobalGroup(AccessorRule):
    """A process group is taken from the global grid. In a job with two grids, the collective that
    follows runs over the wrong ranks, and gives wrong numbers or hangs with no error.

        - group = parallel_state.get_tensor_model_parallel_group()
        + group = pg_collection.tp

    From megatron-core 0.19 the data-parallel accessors span a further axis, GTP, which `dp`,
    `dp_cp` and `expt_dp` do not. The fields that equal them there end in `_gtp_remat`.
    """

    code = "PG001"
    name = "global-group"
    gives_group = True
    words = frozenset(
        name for name, accessor in ACCESSORS.items() if accessor.reads in (Reads.GROUP, Reads.OTHER)
    )


class GlobalSizeOrRank(AccessorRule):
    """A size or a rank is taken from the global grid. Ask the group instead.

        - size = parallel_state.get_tensor_model_parallel_world_size()
        + size = pg_collection.tp.size()

    The source, first, last, next and previous ranks are ranks in the whole job, not in the group:

        - source = parallel_state.get_tensor_model_parallel_src_rank()
        + source = torch.distributed.get_global_rank(pg_collection.tp, 0)
    """

    code = "PG002"
    name = "global-size-or-rank"
    words = ACCESSORS.keys() - GlobalGroup.words


def is_portable(field: str | None) -> bool:
    """Whether ``resolve_process_groups`` gives this field on every supported release."""
    return accessors.FIELDS.get(field or "") == 16 or field in accessors.BACKPORTED_FIELDS


def is_getter(name: str) -> bool:
    """An unknown getter belongs to an older release, a later one or a fork."""
    known = name in accessors.NOT_READS or name in accessors.INITIALIZATION_TESTS
    return name in ACCESSORS or (not known and name.startswith(("get_", "is_")))


def field_of(reference: Reference) -> str | None:
    """The field of a collection that a reference to an accessor reads."""
    accessor, arguments = ACCESSORS.get(reference.member), named_arguments(reference) or {}
    flags = {name: node.value for name, node in arguments.items() if isinstance(node, ast.Constant)}
    field = accessor.field_for(flags) if accessor else None
    return field if field in accessors.FIELDS else None


def named_arguments(reference: Reference) -> dict[str, ast.expr] | None:
    """An accessor's arguments by name, or None unless all mean the same on every release."""
    call, names = reference.call, accessors.positional_parameters(reference.member)
    if call is None or len(call.args) > len(names) or ast.Starred in map(type, call.args):
        return None
    found = dict(zip(names, call.args, strict=False))
    for item in call.keywords:
        if item.arg is None:
            return None
        found[item.arg] = item.value
    return found


def replacement(violation: Violation, text: str) -> Replace | None:
    """A fallback for the collection stays, unless it is a conditional as ``fix`` writes them."""
    if not violation.is_guarded_by_collection:
        return Replace(violation.node, text)
    given, choice = dotted(violation.guards[0]), tree.parent(violation.node)
    if not isinstance(choice, ast.IfExp) or not tests_only(choice.test, given):
        return None
    origin = violation.rule.codebase.origins.at(violation.reference.node)
    plain = IMPORT.sub(lambda match: match[1].rpartition(".")[2], text)
    is_same = ast.unparse(choice.body) == plain.replace("$groups", given)
    return Replace(choice, text) if is_same and getattr(origin, "text", "") == given else None


def _obstacle(violation: Violation) -> Reason | None:
    """Why no expression on a group equals the call."""
    accessor, arguments = ACCESSORS[violation.name], named_arguments(violation.reference)
    if accessor.reads not in _TEMPLATES:
        return reasons.NO_FIELD
    if arguments is None:
        return reasons.ARGUMENTS
    selectors = frozenset().union(*accessor.variants)
    for name, value in arguments.items():
        if name in ("ignore_virtual", "vp_stage", "check_initialized"):
            is_understood = isinstance(value, ast.Constant) or bool(dotted(value))
        else:
            is_understood = isinstance(value, ast.Constant) and name in selectors
        if not is_understood:
            return reasons.ARGUMENTS
    if not _is_on(violation, "ignore_virtual"):
        return reasons.VIRTUAL_STAGE
    return None if is_portable(violation.field) else reasons.NO_FIELD


def _is_on(violation: Violation, flag: str) -> bool:
    """For the flags that are on by default."""
    arguments = named_arguments(violation.reference) or {}
    return flag not in arguments or bool(constant(arguments[flag]))


def _is_compared_with_its_group(violation: Violation) -> bool:
    """``assert pg_collection.tp is get_...()`` would become a tautology."""
    parent, field = tree.parent(violation.node), violation.field
    own = re.compile(rf"(.*\.)?(_?pg_collection\.{field}|{field}_group)")
    return isinstance(parent, ast.Compare) and any(
        map(own.fullmatch, map(dotted, ast.walk(parent)))
    )
