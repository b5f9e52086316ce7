"""The expression on a group that equals a call of an accessor."""

from __future__ import annotations

import ast
import dataclasses

from pgcollection import accessors
from pgcollection.accessors import ACCESSORS, Reads
from pgcollection_migrate.analysis.reads import Read, named_arguments
from pgcollection_migrate.analysis.rules import Rule
from pgcollection_migrate.planning.reasons import Reason
from pgcollection_migrate.syntax.nodes import dotted

VIRTUAL_SIZE = "virtual_pipeline_model_parallel_size"

_TEMPLATES = {
    Reads.GROUP: "{group}",
    Reads.SIZE: "{group}.size()",
    Reads.RANK: "{group}.rank()",
    Reads.MEMBERS: "{dist}.get_process_group_ranks({group})",
    Reads.FIRST: "{dist}.get_global_rank({group}, 0)",
    Reads.LAST: "{dist}.get_process_group_ranks({group})[-1]",
    Reads.NEXT: "{dist}.get_global_rank({group}, ({group}.rank() + 1) % {group}.size())",
    Reads.PREVIOUS: "{dist}.get_global_rank({group}, ({group}.rank() - 1) % {group}.size())",
    Reads.IS_FIRST: "{group}.rank() == 0",
    Reads.IS_LAST: "{group}.rank() == {group}.size() - 1",
    Reads.IS_MEMBER: "{group} is not None",
}


@dataclasses.dataclass(frozen=True)
class Translation:
    reads: Reads
    field: str
    #: False where ``check_initialized`` may turn the accessor's assertion off.
    asserts: bool = True

    @property
    def template(self) -> str:
        return _TEMPLATES[self.reads]

    @property
    def is_comparison(self) -> bool:
        return self.reads in (Reads.IS_FIRST, Reads.IS_LAST, Reads.IS_MEMBER)

    def on(self, group: str, dist: str = "torch.distributed", *, negated: bool = False) -> str:
        template = self.template
        if negated:
            template = template.replace("==", "!=").replace("is not", "is")
        return template.format(group=group, dist=dist)


class OnConfig(Translation):
    """The number of virtual stages, which a config holds and no group does."""

    @property
    def template(self) -> str:
        return f"{{group}}.{VIRTUAL_SIZE}"


def is_portable(field: str | None) -> bool:
    """Whether ``resolve_process_groups`` gives this field on every supported release."""
    return accessors.FIELDS.get(field or "") == 16 or field in accessors.BACKPORTED_FIELDS


def translate(read: Read) -> Translation | Reason:
    if read.rule is Rule.PRIVATE:
        return Reason.PRIVATE_GLOBAL
    if read.call is None:
        return Reason.NOT_CALLED
    if "virtual" in read.accessor:
        return Reason.VIRTUAL_STAGE
    accessor = ACCESSORS.get(read.accessor)
    if not accessor or accessor.reads not in _TEMPLATES or not read.field:
        return Reason.NO_FIELD
    arguments = named_arguments(read.accessor, read.call)
    if arguments is None or not all(map(_is_inert, arguments.values())):
        return Reason.ARGUMENTS
    if not _is_true(arguments.pop("ignore_virtual", None)):
        return Reason.VIRTUAL_STAGE
    asserts = _is_true(arguments.pop("check_initialized", None))
    arguments.pop("vp_stage", None)
    selectors = frozenset().union(*accessor.variants)
    for name, value in arguments.items():
        if name not in selectors or not isinstance(value, ast.Constant):
            return Reason.ARGUMENTS
    if not is_portable(read.field):
        return Reason.NO_FIELD
    return Translation(accessor.reads, read.field, asserts)


def _is_inert(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or bool(dotted(node))


def _is_true(flag: ast.expr | None) -> bool:
    """For the flags that are on by default."""
    return flag is None or (isinstance(flag, ast.Constant) and bool(flag.value))
