"""Megatron calls a tensor replicated if nobody has marked it. Check that by its values.

A shard that is written to has the wrong shape, and is refused for that. A source's may not show so.
Shards can start out equal, so every run compares them.
"""

import zlib
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from pgcollection.ranks.agreement import Peers, Votes
from pgcollection.sync.errors import LayoutError, listing
from pgcollection.sync.layout.inventory import Inventory, TensorInfo
from pgcollection.sync.layout.pieces import SAY_HOW, Layout
from pgcollection.sync.layout.values import read

# Shards differ nearly everywhere, so these few show it, at a cost that no tensor's size changes.
_SAMPLES = 4096


def check_copies(
    peers: Peers, sources: Mapping[int, Layout], tensors: Sequence[torch.Tensor], to_callable: bool
) -> None:
    """Collective. Raises LayoutError on every rank, unless the tensors bear the presumption out."""
    samples = []
    for index in sources[peers.rank].presumed if peers.rank in sources else ():
        tensor = read(tensors[index])
        values = tensor.flatten()[:: (tensor.numel() // _SAMPLES) | 1].tolist()
        is_constant = tensor.ndim > 0 and len(set(values)) == 1
        samples.append((zlib.crc32(array("d", values)), is_constant and to_callable))
    if lines := peers.decide(samples, partial(_doubts, sources)):
        headline = "Nothing marks these tensors as sharded, but they may be; nothing was written:"
        raise LayoutError(f"{listing(headline, lines)}\n{SAY_HOW}.")


def _doubts(sources: Mapping[int, Layout], votes: Votes) -> list[str]:
    # Sets, because data-parallel replicas may differ, as a batch norm's statistics do.
    checksums: dict[TensorInfo, dict[object, set[int]]] = defaultdict(lambda: defaultdict(set))
    doubts = {}
    for samples, ranks in votes:
        for layout in {id(sources[n]): sources[n] for n in ranks if n in sources}.values():
            model, constant, whole = layout.inventory, [], set()
            for index, (checksum, is_constant) in zip(layout.presumed, samples, strict=True):
                info = model.tensors[index]
                checksums[info][model.tp, model.ep, model.expt_tp].add(checksum)
                if is_constant and _needs_values(info, model):
                    constant.append(info.name)
                else:
                    whole.add(info.name)
            for name in constant:  # a bias is cut only if its weight is
                if name.removesuffix("bias") + "weight" not in whole:
                    doubts[name] = "all its values are alike, and the target states no shape"
    for info, by_place in checksums.items():
        first, *others = by_place.values()
        if any(other != first for other in others):
            doubts[info.name] = "its values differ between tensor- or expert-parallel ranks"
    return [f"{name}: {doubt}" for name, doubt in sorted(doubts.items())]


def _needs_values(info: TensorInfo, model: Inventory) -> bool:
    """Not if Megatron knows how it is cut, nor if it is a value head, which may start at zero."""
    assert model.architecture is not None
    return info.shape == info.global_shape and info.shape != (1, model.architecture.hidden)
