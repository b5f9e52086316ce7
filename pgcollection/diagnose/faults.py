"""A fault as the replay meets it: single ranks and their calls."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pgcollection.diagnose.model import Call, Group

Kind = Literal[
    "size-mismatch",
    "dtype-mismatch",
    "op-mismatch",
    "root-mismatch",
    "split-mismatch",
    "p2p-mismatch",
    "missing-rank",
    "order-cycle",
    "group-creation",
]


class Part(NamedTuple):
    """What one rank did."""

    rank: int
    action: str
    call: Call | None = None


@dataclass(frozen=True)
class Fault:
    kind: Kind
    groups: tuple[Group, ...]
    summary: str
    parts: tuple[Part, ...]
    remedy: str
    hazard: bool = False
    """The job may get through; nothing guarantees that it will."""


def describe(call: Call, *, values: bool = True) -> str:
    """``all_reduce (SUM) of 15 float32``, ``send of 2×8 bfloat16 to rank 3``."""
    words = [call.op]
    if call.reduction:
        words.append(f"({call.reduction})")
    if values and call.shapes and call.judged and not call.sends:
        sizes = ["×".join(map(str, shape)) or "1" for shape in call.shapes]
        words += ["of", ", ".join(sizes if len(sizes) <= 8 else [*sizes[:8], "..."])]
        words.append(call.dtype or "elements")
    elif values and call.dtype:
        words += ["of", call.dtype]
    if call.root is not None:
        words.append(f"with root {call.root}")
    if call.peer is not None:
        words.append(f"{'to' if call.op == 'send' else 'from'} rank {call.peer}")
    if call.tag:
        words.append(f"with tag {call.tag}")
    return " ".join(words)
