"""A fault as an analysis meets it: single ranks and their calls."""

from collections.abc import Collection, Iterable, Sized
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pgcollection.diagnose.model import Call, Group, Site
from pgcollection.diagnose.sites import site_of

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
    "rank-failure",
    "stuck-watchdog",
    "timeout",
    "sequence-mismatch",
    "odd-stack",
    "network",
]

CREATION_REMEDY = (
    "Every rank of the job must make every new_group call, in the same order and with the same "
    "ranks, also for groups that it is not in. For one group a rank, use "
    "torch.distributed.new_subgroups_by_enumeration."
)
P2P_ORDER_REMEDY = (
    "Let one side send first and the other receive first, or put both calls in one "
    "batch_isend_irecv."
)
_LOSS_TRACKER = ("reduce_aux_losses_tracker_across_ranks", "_sync_metrics")


class RankAction(NamedTuple):
    """What one rank did."""

    rank: int
    action: str
    call: Call | None = None
    site: Site = ()
    """Where, if it was in no call on a known group."""


@dataclass(frozen=True)
class Fault:
    kind: Kind
    groups: tuple[Group, ...]
    summary: str
    actions: tuple[RankAction, ...]
    remedy: str
    hazard: bool = False
    """The job may get through; nothing guarantees that it will."""
    suspects: Collection[int] = ()
    """The ranks to look at first. None where the evidence favours no rank."""
    reason: str = ""
    """Why those, said of one of them: "it never joins". By default the summary."""
    proved: str = ""
    inferred: str = ""
    """What a log suggests but cannot show."""
    hosts: Collection[str] = ()
    """Where to look, if the evidence names hosts and not ranks."""


def are_few(ranks: Sized, others: Sized) -> bool:
    """One in four at most. A larger share is as likely a stage or a replica with other work."""
    return 3 * len(ranks) <= len(others)


def odd_ones_out(sides: Iterable[Collection[int]]) -> list[int]:
    """Of ranks that disagree, those outside the majority. All of them if there is no majority."""
    ordered = sorted(sides, key=len, reverse=True)
    others = [rank for side in ordered[1:] for rank in side]
    return sorted(others if len(ordered[0]) > len(others) else [*others, *ordered[0]])


def place_of(stack: Site) -> Site:
    return site_of(stack) or stack[:1]


def known_remedy(calls: Iterable[Call]) -> str:
    """For a hang that Megatron is known to have."""
    if not any(frame.function.endswith(_LOSS_TRACKER) for call in calls for frame in call.site):
        return ""
    return (
        "The pipeline stages' MoE loss trackers differ. Reduce them with "
        "pgcollection.reduce_moe_losses(), which pgcollection.patch_megatron() installs on "
        "megatron-core 0.16."
    )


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
