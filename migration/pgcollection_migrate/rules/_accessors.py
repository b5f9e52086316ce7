"""What the rules for accessors share: the expression on a group that equals a call."""

from __future__ import annotations

import ast
import dataclasses
import re

from pgcollection import accessors
from pgcollection.accessors import ACCESSORS, Reads
from pgcollection_migrate import edits, reasons
from pgcollection_migrate.analysis.guards import tests_only
from pgcollection_migrate.edits import Fix, Replace
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation
from pgcollection_migrate.syntax.nodes import dotted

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
_ANSWER_EARLY = accessors.ANSWER_BEFORE_GRID | accessors.ANSWER_BEFORE_DISTRIBUTED
#: Megatron's own functions of a pipeline group, for a file that can import them.
_PIPELINE_UTILS = {
    Reads.IS_FIRST: "is_pp_first_stage",
    Reads.IS_LAST: "is_pp_last_stage",
    Reads.FIRST: "get_pp_first_rank",
    Reads.LAST: "get_pp_last_rank",
}


def is_portable(field: str | None) -> bool:
    """Whether ``resolve_process_groups`` gives this field on every supported release."""
    return accessors.FIELDS.get(field or "") == 16 or field in accessors.BACKPORTED_FIELDS


def is_getter(name: str) -> bool:
    """An unknown getter belongs to an older release, a later one or a fork."""
    known = name in accessors.NOT_READS or name in accessors.INITIALIZATION_TESTS
    return name in ACCESSORS or (not known and name.startswith(("get_", "is_")))


def field_of(reference: Reference) -> str | None:
    """The field of a collection that a reference to an accessor reads."""
    accessor = ACCESSORS.get(reference.member)
    arguments = named_arguments(reference.member, reference.call) or {}
    flags = {name: node.value for name, node in arguments.items() if isinstance(node, ast.Constant)}
    field = accessor.field_for(flags) if accessor else None
    return field if field in accessors.FIELDS else None


class AccessorRule(MigrationRule):
    """A rule for the calls of those accessors that its ``words`` name."""

    def check(self, reference: Reference) -> Violation | None:
        if reference.call and reference.member in self.words:
            return Violation(self, reference, reference.member, field_of(reference))
        return None

    def fix(self, violation: Violation) -> Fix | Reason:
        asserts = _asserts(violation)
        if isinstance(asserts, Reason):
            return asserts
        if _is_compared_with_its_group(violation):
            return reasons.MEANS_THE_GLOBALS
        hazards = []
        is_group = ACCESSORS[violation.name].reads is Reads.GROUP
        if not asserts:
            hazards.append(reasons.USED_AS_TEST)
        elif is_group and violation.field in accessors.ASSERTED_OPTIONAL_FIELDS:
            hazards.append(reasons.OPTIONAL_GROUP)
        fix = Fix((), asserts and violation.name not in _ANSWER_EARLY, tuple(hazards))
        return self.replacement(violation, self.expression(violation), fix)

    def expression(self, violation: Violation) -> str:
        """What equals the call, on a collection."""
        reads = ACCESSORS[violation.name].reads
        template = _TEMPLATES[reads]
        has_util = violation.field == "pp" and reads in _PIPELINE_UTILS
        if has_util and self.codebase.origins.back_ends.may_import_more(violation.module):
            template = (
                f"$<megatron.core.pipeline_parallel.utils.{_PIPELINE_UTILS[reads]}>({{group}})"
            )
        return template.format(group=f"$groups.{violation.field}")

    def replacement(self, violation: Violation, text: str, fix: Fix) -> Fix | Reason:
        """``fix`` with its edit. A fallback for the collection stays, unless it is a kept read."""
        if not violation.is_guarded_by_collection:
            return dataclasses.replace(fix, edits=(Replace(violation.node, text),))
        given, choice = dotted(violation.guards[0]), violation.module.parent(violation.node)
        if isinstance(choice, ast.IfExp) and tests_only(choice.test, given):
            other = choice.body if choice.orelse is violation.node else choice.orelse
            if _unqualified(ast.unparse(other)) == _unqualified(text.replace("$groups", given)):
                return dataclasses.replace(fix, edits=(Replace(choice, text),), given=given)
        return reasons.FALLBACK

    def advice(self, violation: Violation) -> str:
        group, reads = f"pg_collection.{violation.field}", ACCESSORS[violation.name].reads
        if isinstance(_asserts(violation), Reason):
            return f"{'use' if reads in (Reads.GROUP, Reads.OTHER) else 'ask'} `{group}`"
        text = edits.IMPORT.sub(r"\1", _TEMPLATES[reads].format(group=group))
        return f"use `{text}`"


def _unqualified(text: str) -> str:
    """Without the modules from which its functions come."""
    text = edits.IMPORT.sub(lambda match: match[1].rpartition(".")[2], text)
    return re.sub(r"^[\w.]*\.(?=get_)", "", text)


def _asserts(violation: Violation) -> bool | Reason:
    """Whether ``check_initialized`` is on; a reason if no expression on a group equals the call."""
    accessor, call = ACCESSORS[violation.name], violation.reference.call
    if call is None or accessor.reads not in _TEMPLATES:
        return reasons.NO_FIELD
    arguments = named_arguments(violation.name, call)
    if arguments is None or not all(map(_is_inert, arguments.values())):
        return reasons.ARGUMENTS
    if not _is_on(arguments.pop("ignore_virtual", None)):
        return reasons.VIRTUAL_STAGE
    asserts = _is_on(arguments.pop("check_initialized", None))
    arguments.pop("vp_stage", None)
    selectors = frozenset().union(*accessor.variants)
    for name, value in arguments.items():
        if name not in selectors or not isinstance(value, ast.Constant):
            return reasons.ARGUMENTS
    return asserts if is_portable(violation.field) else reasons.NO_FIELD


def named_arguments(accessor: str, call: ast.Call | None) -> dict[str, ast.expr] | None:
    """A call's arguments by name, or None unless all mean the same on every release."""
    if call is None:
        return None
    names = accessors.positional_parameters(accessor)
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    if starred or len(call.args) > len(names) or not all(item.arg for item in call.keywords):
        return None
    named = {item.arg: item.value for item in call.keywords if item.arg}
    return dict(zip(names, call.args, strict=False)) | named


def _is_inert(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or bool(dotted(node))


def _is_on(flag: ast.expr | None) -> bool:
    """For the flags that are on by default."""
    return flag is None or (isinstance(flag, ast.Constant) and bool(flag.value))


def _is_compared_with_its_group(violation: Violation) -> bool:
    """``assert pg_collection.tp is get_...()`` would become a tautology."""
    parent, field = violation.module.parent(violation.node), violation.field
    names = map(dotted, ast.walk(parent)) if isinstance(parent, ast.Compare) else ()
    own = re.compile(rf"(.*\.)?(_?pg_collection\.{field}|{field}_group)")
    return any(map(own.fullmatch, names))
