"""Megatron calls a tensor replicated if nobody has marked it. Check a source's by its values.

Shards can start out equal, so every run compares them. A target needs no such check: its shard has
another shape than the whole tensor that would fill it, and is refused for that.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from pgcollection.ranks.agreement import Peers, Votes
from pgcollection.sync.errors import LayoutError, listing
from pgcollection.sync.layout.inventory import TensorInfo
from pgcollection.sync.layout.pieces import SAY_HOW, Layout
from pgcollection.sync.layout.values import read

# Shards differ nearly everywhere, so these few show it, at a cost that no tensor's size changes.
_SAMPLES = 4096


def check_copies(
    peers: Peers, sources: Mapping[int, Layout], tensors: Sequence[torch.Tensor], to_callable: bool
) -> None:
    """Collective. Raises LayoutError on every rank, unless the tensors bear the presumption out."""
    samples = []
    if layout := sources.get(peers.rank):
        assert layout.inventory.architecture is not None
        head_shape = (1, layout.inventory.architecture.hidden)
        for index in layout.presumed:
            info, tensor = layout.inventory.tensors[index], read(tensors[index]).detach()
            step = (tensor.numel() // _SAMPLES) | 1  # an even one could stay in one column
            sample = tensor.flatten()[::step].clone(memory_format=torch.contiguous_format).cpu()
            data = sample.view(torch.uint8).numpy().tobytes()
            # Constants are equal on every rank, cut or not, and a callable takes any shape.
            is_constant = data == data[: sample.itemsize] * len(sample)
            if len(sample) <= 1:  # such as a gate, which stops being a constant once it is trained
                is_constant = tensor.ndim > 0 and sample.tolist() in ([0], [1])
            is_value_head = info.shape == head_shape and ".layers." not in info.name
            may_be_cut = info.shape == info.global_shape and not is_value_head
            samples.append((zlib.crc32(data), to_callable and is_constant and may_be_cut))
    if lines := peers.decide(samples, partial(_doubts, sources)):
        headline = "Nothing marks these tensors as sharded, but they may be; nothing was written:"
        raise LayoutError(f"{listing(headline, lines)}\n{SAY_HOW}.")


def _doubts(sources: Mapping[int, Layout], votes: Votes) -> list[str]:
    # A set for each place, because data-parallel replicas may differ, as running statistics do.
    checksums: dict[TensorInfo, dict[object, set[int]]] = defaultdict(lambda: defaultdict(set))
    unproven = set()
    for samples, ranks in votes:
        layouts = {id(sources[rank]): sources[rank] for rank in sources.keys() & ranks}
        for layout in layouts.values():  # replicas share one
            model = layout.inventory
            for index, (checksum, is_unproven) in zip(layout.presumed, samples, strict=True):
                info = model.tensors[index]
                checksums[info][model.tp, model.ep, model.expt_tp].add(checksum)
                if is_unproven:
                    unproven.add(info.name)
    proven = {info.name for info in checksums} - unproven
    doubts = []
    for info, by_place in checksums.items():
        first, *others = by_place.values()
        weight = info.name.removesuffix("bias") + "weight"  # a bias is cut only if its weight is
        if any(other != first for other in others):
            doubts.append(f"{info.name}: its values differ across tensor- or expert-parallel ranks")
        elif info.name in unproven and weight not in proven:
            doubts.append(f"{info.name}: all its values are alike, and the target states no shape")
    return sorted(doubts)
