"""What to write in place of a read of the global grid."""

from collections.abc import Mapping

from pgcollection.accessors import ACCESSORS, FIELDS, SPANS_GTP, Reads
from pgcollection.testing.omitted import MegatronRead

_EXPRESSIONS = {
    Reads.GROUP: "{}",
    Reads.SIZE: "{}.size()",
    Reads.RANK: "{}.rank()",
    Reads.MEMBERS: "dist.get_process_group_ranks({})",
    Reads.FIRST: "dist.get_global_rank({}, 0)",
    Reads.LAST: "dist.get_process_group_ranks({})[-1]",
    Reads.NEXT: "the rank after this one in {}",
    Reads.PREVIOUS: "the rank before this one in {}",
    Reads.IS_FIRST: "{}.rank() == 0",
    Reads.IS_LAST: "{0}.rank() == {0}.size() - 1",
    Reads.IS_MEMBER: "{} is not None",
    Reads.OTHER: "{}",
}


def for_accessor(name: str, arguments: Mapping[str, object]) -> str:
    """The collection's answer to this call, for example ``pg_collection.tp.size()``."""
    accessor = ACCESSORS[name]
    return for_field(accessor.field_for(arguments) or accessor.field, accessor.reads)


def for_megatrons_read(name: str, read: MegatronRead) -> str:
    """What a user can do about a read in code that is not theirs."""
    origin = f"Megatron makes this read for {read.callee}"
    if read.user_line:
        origin += f", called at {read.user_line}"
    if read.omitted:
        return f"{origin}. Pass {', '.join(read.omitted)} there, or write allow=[{name!r}]"
    return (
        f"{origin}, and no argument prevents it. Run the call inside use_process_groups, and write "
        f"allow=[{name!r}] or forbid_unavoidable=False"
    )


def for_field(field: str | None, reads: Reads = Reads.GROUP) -> str:
    """How to learn ``reads`` about ``field`` from a collection."""
    if field is None:
        return "a value that the caller passes in, such as vp_stage or the config's sizes"
    if field in SPANS_GTP:
        return f"{for_field(SPANS_GTP[field][0], reads)} (with GTP, {field})"
    if field not in FIELDS:
        return f"the {field} group of build_process_group_collection's extras"
    return _EXPRESSIONS[reads].format(f"pg_collection.{field}")
