"""Follow a model from run to run, without holding its tensors.

Trainers and engines replace, offload and free their tensors between runs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from pgcollection.compat.megatron.parameters import finish_parameter_gather, wrappers
from pgcollection.compat.torch import c10d
from pgcollection.sync.backends.copies import geometry_of
from pgcollection.sync.backends.tensor_memory import is_unmapped
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.layout.boxes import Shape
from pgcollection.sync.layout.regions import Geometry
from pgcollection.sync.layout.values import PlainValues, dtype_of, is_plain
from pgcollection.sync.models import LocalModel, chunks_of, local_part, read_model
from pgcollection.sync.snapshot import Snapshot, first_shared, lacks_memory
from pgcollection.sync.written import make_stay, refreshers_of

_REMEDIES = {
    "source": "Load it again, or pass a copy of its weights as run(weights=...)",
    "target": "Load it again, or wake its weights, before the run",
}
#: Tensors to read in place of a model's, by name: one mapping, or one for each chunk.
Weights = Mapping[str, torch.Tensor] | Sequence[Mapping[str, torch.Tensor]]


class _Origin(NamedTuple):
    """Where one of a source's tensors is, in the terms of ``named_parameters()``."""

    chunk: int
    names: list[str]  # with the prefix of each wrapper in turn, and under each name if it is tied
    is_buffer: bool


class WatchedModel:
    """This rank's source or target, as the user gave it. It may be None."""

    def __init__(
        self, role: str, model: object = None, groups: object = None, skip: str | Sequence[str] = ()
    ) -> None:
        self.role, self._remedy = role, _REMEDIES[role]
        self._given, self.groups = model, groups
        self._skip = [skip] if isinstance(skip, str) else skip
        self.model: LocalModel | None = None  # as last read, without its tensors
        self.geometry: list[Geometry] = []
        self.devices: set[torch.device] = set()
        self._may_have_moved = True  # since `check_separate`
        self._in_inference_mode = False
        self.is_pageable = False  # some tensors are in host memory that is not pinned
        self._sharded_modules: list[FSDPModule] = []
        self._refreshers: list[Callable[[], object]] = []
        self._snapshot: Snapshot | None = None
        self._has_opaque = False
        self._origins: list[_Origin] = []
        self._is_replaced = False  # the last run read other tensors in place of the model's

    def tensors(self, *, need_memory: bool = True) -> list[torch.Tensor]:
        """The local tensors as they are now. Raises LayoutError for this rank alone."""
        for module in self._sharded_modules:
            module.reshard()  # or we would write to a gathered copy, which FSDP then drops
        self._is_replaced = False
        tensors = self._snapshot.tensors_if_unchanged() if self._snapshot else None
        if tensors is None:
            tensors = self._read(need_memory)
        if need_memory:
            self._check_mapped(tensors)
            self._check_parameter_gather()
        return tensors

    def tensors_from(self, weights: Weights) -> list[torch.Tensor]:
        """These in place of the model's, which is not read again, for it may be freed."""
        if self._given is None:
            return []
        if self.model is None:
            self._read(need_memory=False)
        assert self.model is not None
        chunks, inventory = chunks_of(self._given), self.model.inventory
        mappings: Any = weights if isinstance(weights, list | tuple) else [weights]
        if len(mappings) != len(chunks) or not all(isinstance(each, Mapping) for each in mappings):
            raise LayoutError(
                "weights must be a mapping of names to tensors, or a list with one for each of the "
                f"source's chunks, of which this rank has {len(chunks)}"
            )
        tensors, infos = [], []
        for origin, info in zip(self._origins, inventory.tensors, strict=True):
            tensor = _stand_in(mappings[origin.chunk], chunks[origin.chunk], origin, info.shape)
            tensors.append(tensor)
            infos.append(info._replace(dtype=dtype_of(tensor.dtype), opaque=not is_plain(tensor)))
        self.model = self.model._replace(inventory=inventory._replace(tensors=tuple(infos)))
        self._snapshot, self._is_replaced = None, True
        self._describe(tensors)
        return tensors

    def readable(self, tensors: Sequence[torch.Tensor]) -> Mapping[int, torch.Tensor]:
        return PlainValues(tensors) if self._has_opaque else dict(enumerate(tensors))

    def writing(self) -> torch.inference_mode | torch.no_grad:
        """Engines often make their tensors in inference mode."""
        return torch.inference_mode() if self._in_inference_mode else torch.no_grad()

    def check_separate(
        self, target: "WatchedModel", ours: list[torch.Tensor], theirs: list[torch.Tensor]
    ) -> None:
        """Raise LayoutError if writing the target's tensors would change this source's."""
        if self.model and theirs and (self._may_have_moved or target._may_have_moved):
            if (position := first_shared(ours, theirs)) is not None:
                name = self.model.inventory.tensors[position].name
                raise LayoutError(
                    f"the target shares its memory with the source's {name}. Give the target "
                    "tensors of its own, or leave shared ones out with skip="
                )
            self._may_have_moved = target._may_have_moved = False

    def finish_parameter_gather(self) -> None:
        """Collective among the ranks of a Megatron model."""
        for chunk in () if self._is_replaced else chunks_of(self._given):
            finish_parameter_gather(chunk)

    def make_stay(self, written: Sequence[torch.Tensor]) -> None:
        """Call it once the tensors of a target have been written."""
        if self.model and self.model.inventory.kind == "megatron":
            make_stay(self._refreshers, written)

    def _read(self, need_memory: bool) -> list[torch.Tensor]:
        self._snapshot = None
        chunks = chunks_of(self._given)
        modules = [module for chunk in chunks for module in chunk.modules()]
        self._sharded_modules = [module for module in modules if isinstance(module, FSDPModule)]
        for module in self._sharded_modules:
            module.reshard()
        try:
            model = read_model(self.role, self._given, self.groups, self._skip)
        except LayoutError:
            raise
        except Exception:
            self.check_groups("it has to be read again")
            raise
        self.model = model and model._replace(tensors=())
        if model is None or any(info.obstacle for info in model.inventory.tensors):
            return []  # the planner refuses an obstacle by name
        if self.role == "source":
            self._origins = _origins_of(chunks, model.tensors)
        tensors = [local_part(tensor) for tensor in model.tensors]
        for info, tensor in zip(model.inventory.tensors, tensors, strict=False):
            if lacks_memory(tensor):
                if not need_memory:
                    return []
                problem = f"the {self.role}'s {info.name} has no memory: it is freed, or meta"
                raise LayoutError(f"{problem}. {self._remedy}")
        self._describe(tensors)
        self._in_inference_mode = any(tensor.is_inference() for tensor in tensors)
        self._refreshers = refreshers_of(modules)
        if not self._has_opaque:  # whose memory can move with no sign
            self._snapshot = Snapshot(self._given, modules, model.tensors)
        return tensors

    def _describe(self, tensors: Sequence[torch.Tensor]) -> None:
        self._may_have_moved = True
        self.geometry = [geometry_of(tensor) for tensor in tensors]
        self._has_opaque = not all(map(is_plain, tensors))
        self.devices = {tensor.device for tensor in tensors}
        largest = max((t for t in tensors if t.is_cpu), key=torch.numel, default=None)
        uses_gpu = torch.cuda.is_initialized()
        self.is_pageable = uses_gpu and largest is not None and not largest.is_pinned()

    def _check_mapped(self, tensors: Sequence[torch.Tensor]) -> None:
        """Whole models are unmapped at once. A callable is judged by the model that it is of."""
        owner = getattr(self._given, "__self__", None)
        own = owner.parameters() if isinstance(owner, nn.Module) else tensors
        first = next(filter(is_plain, own), None)
        if first is not None and is_unmapped(first):
            raise LayoutError(f"the {self.role} is asleep, with no memory. {self._remedy}")

    def _check_parameter_gather(self) -> None:
        """With ``overlap_param_gather`` a run needs DDP's buffers and groups."""
        why = "overlap_param_gather leaves an all-gather to be finished"
        for chunk in chunks_of(self._given):
            ddp: Any = next((w for w in wrappers(chunk) if hasattr(w, "bucket_groups")), None)
            if ddp is None or not ddp.ddp_config.overlap_param_gather:
                continue
            for group in ddp.bucket_groups + ddp.expert_parallel_bucket_groups:
                buffers = [own.param_data for own in group.buckets if own.param_data is not None]
                if any(lacks_memory(own) or own.device not in self.devices for own in buffers):
                    raise LayoutError(f"the {self.role} is offloaded, but {why}. {self._remedy}")
            self.check_groups(why)

    def check_groups(self, why: str) -> None:
        for field, group in getattr(self.groups, "__dict__", {}).items():
            if isinstance(group, dist.ProcessGroup) and not c10d.is_alive(group):
                raise LayoutError(
                    f"the group {self.role}_groups.{field} has been destroyed, but {why}. "
                    "Make the groups again before the run"
                )


def _origins_of(chunks: Sequence[nn.Module], tensors: Sequence[torch.Tensor]) -> list[_Origin]:
    origins: dict[int, _Origin] = {}
    for number, chunk in enumerate(chunks):
        depth = len(list(wrappers(chunk)))
        for is_buffer, named in ((False, chunk.named_parameters), (True, chunk.named_buffers)):
            for name, tensor in named(remove_duplicate=False):
                origin = origins.setdefault(id(tensor), _Origin(number, [], is_buffer))
                origin.names.extend(name.split(".", level)[-1] for level in range(depth))
    return [origins[id(tensor)] for tensor in tensors]


def _stand_in(
    weights: Mapping[str, object], chunk: nn.Module, origin: _Origin, shape: Shape
) -> torch.Tensor:
    name = origin.names[0]
    tensor = next((weights[own] for own in origin.names if own in weights), None)
    if tensor is None and origin.is_buffer and not is_unmapped(chunk.get_buffer(name)):
        tensor = chunk.get_buffer(name)
    if not isinstance(tensor, torch.Tensor) or lacks_memory(tensor):
        raise LayoutError(
            f"weights= has no tensor with memory for {name}. Give it this rank's parameters and "
            "freed buffers, under their names in named_parameters()"
        )
    if (tuple(tensor.shape) or (1,)) != shape:
        raise LayoutError(
            f"weights= has {name} with the shape {list(tensor.shape)}, but this rank's part of it "
            f"is {list(shape)}"
        )
    return tensor
