"""What to write in place of a read of the global grid."""

import dataclasses
import re
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from pgcollection import accessors
from pgcollection.accessors import ACCESSORS, FIELDS, SPANS_GTP, Reads
from pgcollection.compat import stack
from pgcollection.compat.patches import Feature

#: The private globals that tell of the grid, each with its field if it has one.
PRIVATE_GLOBALS = {**accessors.GROUP_GLOBALS, **accessors.RANKS_GLOBALS, **accessors.STATE_GLOBALS}
del PRIVATE_GLOBALS["_global_process_group_list"]  # It only lists what to destroy.

_CHECKPOINT_GROUP = Feature("The guard's advice").needs(
    "megatron.core.transformer.utils:ensure_metadata_has_dp_cp_group"
)
_LIBRARIES = ("megatron", "torch", "transformer_engine", "pgcollection", *sys.stdlib_module_names)
# The parameters through which Megatron takes what it would otherwise read from the globals.
_TELLS_OF_THE_GRID = re.compile(
    r"pg_collection|p2p_communicator|(\w+_)?group|(e?tp|pp|ep|cp|dp|e?gtp_remat)_(rank|(world_)?size)"
)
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


def for_users_read(name: str, arguments: Mapping[str, Any]) -> str:
    """The collection's answer to this read, for example ``pg_collection.tp.size()``."""
    if accessor := ACCESSORS.get(name):
        return _expression(accessor.field_for(arguments) or accessor.field, accessor.reads)
    if name in PRIVATE_GLOBALS:
        return _expression(PRIVATE_GLOBALS[name], Reads.GROUP)
    fields = arguments.get("required_pgs") or arguments.get("names")
    return "a pg_collection from the caller" + (f", with {', '.join(fields)}" if fields else "")


def _expression(field: str | None, reads: Reads) -> str:
    if field is None:
        return "a value that the caller passes in, such as vp_stage or the config's sizes"
    if field in SPANS_GTP:
        return f"{_expression(SPANS_GTP[field][0], reads)} (with GTP, {field})"
    if field not in FIELDS:
        return f"the {field} group of build_process_group_collection's extras"
    return _EXPRESSIONS[reads].format(f"pg_collection.{field}")


def for_megatrons_read(name: str, reader: FrameType) -> tuple[str, bool]:
    """What a user can do about a read in Megatron's code, and whether an argument prevents it."""
    entry, called_at, omitted = reader, "", []
    for frame in stack.frames(reader):  # On autograd's threads, none is the user's.
        if not stack.is_in(frame, *_LIBRARIES):
            called_at, omitted = f", called at {stack.place_of(frame)}", _omitted(entry, reader)
            break
        if stack.is_in(frame, "megatron") and not stack.only_forwards(frame):
            entry = frame
    callee = entry.f_code.co_qualname.removesuffix(".__init__")
    origin, allow = f"Megatron makes this read for {callee}{called_at}", f"write allow=[{name!r}]"
    if omitted:
        return f"{origin}. Pass {', '.join(omitted)} there, or {allow}", True
    remedy = f"Run the call inside use_process_groups, and {allow} or forbid_unavoidable=False"
    return f"{origin}, and no argument prevents it. {remedy}", False


def _omitted(entry: FrameType, reader: FrameType) -> list[str]:
    """What the user's call, ``entry``, can be given to prevent the read, such as ``tp_group=``."""
    arguments, left_out = stack.arguments_of(entry), _left_out(entry)
    if _CHECKPOINT_GROUP.runs_in(reader) and "metadata" in arguments:
        metadata = arguments["metadata"]
        if not isinstance(metadata, dict) or "dp_cp_group" not in metadata:
            return ["metadata={'dp_cp_group': pg_collection.dp_cp}"]
    config = stack.arguments_of(reader).get("self")
    if dataclasses.is_dataclass(config) and getattr(config, "pg_collection", False) is None:
        return [f"pg_collection= in the {type(config).__name__}"]
    # The reader's own missing arguments are the best sign of which of the entry's are meant.
    if meant := [name for name in left_out if name in _left_out(reader)]:
        return meant
    if "pg_collection" in arguments:
        return [name for name in left_out if name == "pg_collection="]
    return left_out


def _left_out(frame: FrameType) -> list[str]:
    unset = [name for name, value in stack.arguments_of(frame).items() if value is None]
    return [f"{name}=" for name in unset if _TELLS_OF_THE_GRID.fullmatch(name)]
