"""Ask a Megatron model how its tensors are sharded, as its checkpoints do."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pgcollection.sync.family import plain_name
from pgcollection.sync.layout.boxes import Span, all_of
from pgcollection.sync.layout.inventory import Sections
from pgcollection.sync.layout.values import is_opaque, is_plain

#: Fields of a `TensorInfo`.
Description = dict[str, Any]


class _Probe(torch.Tensor):
    """Stands in for a tensor whose memory may be freed. Whatever is cut from it stays a view."""

    def contiguous(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self


def describe(module: nn.Module, wanted: Collection[int], tp_group: Any) -> dict[int, Description]:
    """What Megatron says of the tensors whose ``id`` is wanted. Not collective.

    The layers and their like are asked. The modules above them only number the layers and tie
    weights, and some releases read the global grid for that.
    """
    holds_layers = any(name.endswith("layers") for name, _ in module.named_modules())
    is_asked = hasattr(type(module), "sharded_state_dict") and not holds_layers
    tensors = _tensors(module, recurse=is_asked)
    ids = [id(tensor) for tensor in tensors.values()]
    found: dict[int, Description] = {}
    if not is_asked:  # Megatron takes such a module's own tensors for replicated
        found |= dict(zip(ids, map(_whole, tensors.values()), strict=True))
        for child in module.children():
            found |= describe(child, wanted, tp_group)
    obstacle = None
    for tensor in tensors.values():  # asking about these would start a collective
        if vars(tensor).get("is_gtp_weight_remat"):
            obstacle = "its layer is sharded by GTP, which is not supported"
        elif not (is_plain(tensor) or is_opaque(tensor)):
            obstacle = (
                f"its layer has a {type(tensor).__name__}. A source under FSDP is not supported"
            )
    if is_asked and not obstacle and any(key in wanted for key in ids):
        try:
            return _ask(module, tensors, tp_group)
        except Exception as error:
            obstacle = (
                f"{type(module).__name__}.sharded_state_dict() raised {error!r}. If it reads "
                "Megatron's global grid, make this call inside use_process_groups"
            )
    if obstacle:
        found |= {key: {"obstacle": obstacle} for key in ids}
    return found


def _tensors(module: nn.Module, recurse: bool) -> dict[str, torch.Tensor]:
    named = (*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse))
    return {plain_name(name): tensor for name, tensor in named}


def _ask(layer: Any, tensors: dict[str, torch.Tensor], tp_group: Any) -> dict[int, Description]:
    with ExitStack() as undo:
        # Megatron reads the global grid for a module with no group, and skips what wrappers hold.
        for module in layer.modules():
            plain = partial(_through_plain_module, module)
            for name, value in (("tp_group", tp_group), ("sharded_state_dict", plain)):
                if name not in vars(module) and not hasattr(type(module), name):
                    vars(module)[name] = value
                    undo.callback(vars(module).pop, name)
        metadata = {"dp_cp_group": tp_group or dist.group.WORLD}  # it only numbers the replicas
        entries = layer.sharded_state_dict(prefix="", sharded_offsets=(), metadata=metadata)
    by_id = {id(entry.data): entry for entry in entries.values() if hasattr(entry, "data")}
    found = {}
    for name, tensor in tensors.items():
        if id(tensor) in by_id:
            found[id(tensor)] = _read_entry(by_id[id(tensor)])
        elif f"{name}0" in entries:  # one tensor stacks the experts, and each has an entry
            each = [_read_entry(entries[f"{name}{n}"]) for n in range(tensor.shape[0])]
            found[id(tensor)] = each[0] | {"experts": sum((one["experts"] for one in each), ())}
    return found


def _through_plain_module(
    module: Any, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
) -> dict[str, Any]:
    from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

    own, replicas = _tensors(module, recurse=False), metadata["dp_cp_group"]
    entries: dict[str, Any] = make_sharded_tensors_for_checkpoint(
        own, prefix, {}, sharded_offsets, dp_cp_group=replicas
    )
    for name, child in module.named_children():
        path = prefix + plain_name(f"{name}.")
        entries |= child.sharded_state_dict(path, sharded_offsets, metadata)
    return entries


def _read_entry(entry: Any) -> Description:
    """Of a ShardedTensor, or of a factory, which cuts a packed tensor into several."""
    if entry.data.ndim == 0:
        return _whole(entry.data)
    blocks = [entry]
    if hasattr(entry, "build_fn"):
        probe = torch.empty(entry.data.shape, device="meta").as_subclass(_Probe)
        built = entry.build_fn(entry.key, probe, entry.replica_id, None)
        blocks = built if isinstance(built, list) else [built]
    first = blocks[0]
    # An axis before those of the tensor counts experts: we asked for none that counts layers.
    row_axis = len(first.global_shape) - entry.data.ndim
    is_stack = first.data.ndim > entry.data.ndim
    if row_axis > 1 or (first is not entry and not _lie_end_to_end(blocks, entry, is_stack)):
        return {"obstacle": "its sharded_state_dict() cuts it otherwise than into runs of rows"}
    rows, sections = _rows_and_sections(entry.key, blocks, row_axis)
    columns = zip(
        first.global_offset[row_axis + 1 :], first.local_shape[is_stack + 1 :], strict=True
    )
    count = first.local_shape[0] if is_stack else row_axis
    all_rows = sum(size for _, size in sections) or first.global_shape[row_axis]
    return {
        "global_shape": (all_rows, *first.global_shape[row_axis + 1 :]),
        "held": (rows, *(((start, start + size),) for start, size in columns)),
        "sections": sections,
        "experts": tuple(range(first.global_offset[0], first.global_offset[0] + count)),
        "transposed": is_stack,
    }


def _lie_end_to_end(blocks: Sequence[Any], entry: Any, is_stack: bool) -> bool:
    """A stack of experts in a matrix is GroupedMLP's, which keeps each as [input, output]."""
    step = 1 if is_stack else entry.data.shape[1:].numel()
    top = 0
    for block in blocks:
        data = block.data
        if data._base is None and data.shape != entry.data.shape:
            return False
        if data.storage_offset() != top * step or data.stride(int(is_stack)) != step:
            return False
        top += data.shape[is_stack]
    return bool(sum(block.data.numel() for block in blocks) == entry.data.numel())


def _rows_and_sections(
    key: str, blocks: Sequence[Any], axis: int
) -> tuple[tuple[Span, ...], Sections]:
    """Blocks with keys of their own are named sections. Two under one key are gate and up."""
    tops: dict[str, int] = {}
    sections: list[tuple[str, int]] = []
    rows = []
    for block in blocks:
        if block.key not in tops:
            tops[block.key] = sum(size for _, size in sections)
            sections.append((block.key.removeprefix(f"{key}."), block.global_shape[axis]))
        start = tops[block.key] + block.global_offset[axis]
        rows.append((start, start + block.local_shape[axis - block.prepend_axis_num]))
    if len(sections) > 1:
        return tuple(rows), tuple(sections)
    half = sections[0][1] // 2
    return tuple(rows), (("gate", half), ("up", half)) if len(blocks) == 2 else ()


def _whole(tensor: torch.Tensor) -> Description:
    shape = tuple(tensor.shape) or (1,)
    return {"global_shape": shape, "held": all_of(shape)}


def add_marks(model: nn.Module, found: dict[int, Description]) -> None:
    """Add what the tensors' attributes say, and what a tensor added to a fused linear is in."""
    for path, module in model.named_modules():
        # Megatron and Transformer Engine mark the weights of a duplicated layer all the same.
        group, mode = vars(module).get("tp_group"), vars(module).get("parallel_mode", "")
        has_one_rank = isinstance(group, dist.ProcessGroup) and group.size() == 1
        is_duplicated = has_one_rank or mode in (None, "duplicated")
        for tensor in module.parameters(recurse=False):
            marks, description = vars(tensor), found.setdefault(id(tensor), {})
            if marks.get("tensor_model_parallel") and not is_duplicated:
                dim = marks.get("partition_dim", -1)
                description["marked_dim"] = dim if dim >= 0 else None
                description["marked_stride"] = marks.get("partition_stride", 1)
            if "partition_sizes" in marks and not description.get("sections"):
                description["obstacle"] = "it packs blocks that its sharded_state_dict() omits"
        if plain_name(f"{path}.").endswith((".linear_qkv.", ".linear_fc1.", ".in_proj.")):
            tensors = _tensors(module, recurse=True)
            host = found.get(id(tensors.pop("weight", None)), {})
            for name, added in tensors.items():
                if "global_shape" in host and not name.startswith("layer_norm_"):
                    sections = host.get("sections") or (("", host["global_shape"][0]),)
                    found.setdefault(id(added), {})["host_sections"] = sections
