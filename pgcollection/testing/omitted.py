"""Which argument a user left out, where Megatron's own code reads the global grid."""

from __future__ import annotations

import dataclasses
import re
import sys
from types import FrameType
from typing import NamedTuple

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature

_CHECKPOINT_GROUP = Feature("The guard's advice").needs(
    "megatron.core.transformer.utils:ensure_metadata_has_dp_cp_group"
)
_NOT_THE_USER = (
    "megatron",
    "torch",
    "transformer_engine",
    "pgcollection",
    *sys.stdlib_module_names,
)
# The parameters through which Megatron takes what it would otherwise read from the globals.
_TELLS_OF_THE_GRID = re.compile(
    r"pg_collection|p2p_communicator|(\w+_)?group|(e?tp|pp|ep|cp|dp|e?gtp_remat)_(rank|(world_)?size)"
)


class MegatronRead(NamedTuple):
    """How a read inside Megatron came about."""

    #: The innermost line outside Megatron and torch. Autograd's threads have none.
    user_line: str | None
    #: The function of Megatron's that this line called.
    callee: str
    #: What that call can be given to prevent the read, such as ``tp_group=``. Empty if nothing.
    omitted: list[str]


def trace_read(reader: FrameType) -> MegatronRead | None:
    """None unless the reader is Megatron's own code."""
    if not stack.is_in(reader, "megatron"):
        return None
    entry, user = reader, None
    for frame in stack.frames(reader):
        if not stack.is_in(frame, *_NOT_THE_USER):
            user = frame
            break
        if stack.is_in(frame, "megatron") and not stack.only_forwards(frame):
            entry = frame
    callee = entry.f_code.co_qualname.removesuffix(".__init__")
    if user is None:
        return MegatronRead(None, callee, [])
    return MegatronRead(stack.place_of(user), callee, _omitted(entry, reader))


def _left_out(frame: FrameType) -> list[str]:
    unset = [name for name, value in stack.arguments_of(frame).items() if value is None]
    return [name for name in unset if _TELLS_OF_THE_GRID.fullmatch(name)]


def _omitted(entry: FrameType, reader: FrameType) -> list[str]:
    arguments, left_out = stack.arguments_of(entry), _left_out(entry)
    if _CHECKPOINT_GROUP.runs_in(reader) and "metadata" in arguments:
        metadata = arguments["metadata"]
        if not isinstance(metadata, dict) or "dp_cp_group" not in metadata:
            return ["metadata={'dp_cp_group': pg_collection.dp_cp}"]
    config = stack.arguments_of(reader).get("self")
    if dataclasses.is_dataclass(config) and getattr(config, "pg_collection", False) is None:
        return [f"pg_collection= in the {type(config).__name__}"]
    # The reader's own missing arguments are the best sign of which of the entry's are meant.
    meant = [name for name in left_out if name in _left_out(reader)]
    if not meant and "pg_collection" in arguments:
        meant = [name for name in left_out if name == "pg_collection"]
    elif not meant:
        meant = left_out
    return [f"{name}=" for name in meant]
