"""Follow a model from run to run, without reading all of it again and without holding its tensors.

Trainers and engines replace, offload and free their tensors between runs. Reading a model with
thousands of tensors takes longer than copying it, so a run only compares a fingerprint.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from pgcollection.compat.megatron.parameters import finish_parameter_gather, wrappers
from pgcollection.compat.torch import c10d
from pgcollection.sync.backends.copies import geometry_of
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.layout.modules import registries
from pgcollection.sync.layout.regions import Geometry
from pgcollection.sync.layout.values import PlainValues, dtype_of, is_plain, stored_parts
from pgcollection.sync.models import LocalModel, chunks_of, local_part, read_model
from pgcollection.sync.written import make_stay, refreshers_of

#: Tensors to read in place of a model's, by name: one mapping, or one for each chunk.
Weights = Mapping[str, torch.Tensor] | Sequence[Mapping[str, torch.Tensor]]


class WatchedModel:
    """This rank's source or target, as the user gave it. It may be None."""

    def __init__(
        self, role: str, model: object = None, groups: object = None, skip: str | Sequence[str] = ()
    ) -> None:
        self.role = role
        self._given, self.groups = model, groups
        self._skip = [skip] if isinstance(skip, str) else skip
        self.model: LocalModel | None = None  # as last read, without its tensors
        self.geometry: list[Geometry] = []
        self.devices: set[torch.device] = set()
        self.reads = 0
        self.in_inference_mode = False  # engines often make their tensors in it
        self.is_pageable = False  # some tensors are in host memory that is not pinned
        self._sharded_modules: list[FSDPModule] = []
        self._refreshers: list[Callable[[], object]] = []
        self._fingerprint: _ModelSnapshot | None = None
        self._has_opaque = False
        self._origins: list[_Origin] = []
        self._is_replaced = False  # the last run read other tensors in place of the model's

    def tensors(self, *, need_memory: bool = True) -> list[torch.Tensor]:
        """The local tensors as they are now. Raises LayoutError for this rank alone."""
        for module in self._sharded_modules:
            module.reshard()  # or we would write to a gathered copy, which FSDP then drops
        self._is_replaced = False
        tensors = self._fingerprint.tensors_if_unchanged() if self._fingerprint else None
        if tensors is None:
            tensors = self._read(need_memory)
        if need_memory:
            self._check_parameter_gather()
        return tensors

    def tensors_from(self, weights: Weights) -> list[torch.Tensor]:
        """These in place of the model's, which is not read again, for it may be freed."""
        if self._given is None:
            return []
        if self.model is None:
            self._read(need_memory=False)
        assert self.model is not None
        chunks = chunks_of(self._given)
        mappings = _one_for_each(chunks, weights)
        tensors, infos = [], []
        for origin, info in zip(self._origins, self.model.inventory.tensors, strict=True):
            tensor = origin.find(chunks, mappings)
            if (tuple(tensor.shape) or (1,)) != info.shape:
                raise LayoutError(
                    f"weights= has {origin.names[0]} with the shape {list(tensor.shape)}, but this "
                    f"rank's part of it is {list(info.shape)}"
                )
            tensors.append(tensor)
            infos.append(info._replace(dtype=dtype_of(tensor.dtype), opaque=not is_plain(tensor)))
        self.model = self.model._replace(
            inventory=self.model.inventory._replace(tensors=tuple(infos))
        )
        self._fingerprint, self._is_replaced = None, True
        self._describe(tensors)
        return tensors

    def readable(self, tensors: Sequence[torch.Tensor]) -> Mapping[int, torch.Tensor]:
        return PlainValues(tensors) if self._has_opaque else dict(enumerate(tensors))

    def finish_parameter_gather(self) -> None:
        """Collective among the ranks of a Megatron model."""
        for chunk in () if self._is_replaced else chunks_of(self._given):
            finish_parameter_gather(chunk)

    def make_stay(self, written: Sequence[torch.Tensor]) -> None:
        """Call it once the tensors of a target have been written."""
        if self.model and self.model.inventory.kind == "megatron":
            make_stay(self._refreshers, written)

    def _read(self, need_memory: bool) -> list[torch.Tensor]:
        self._fingerprint = None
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
            self._origins = _origins(chunks, model.tensors)
        tensors = [local_part(tensor) for tensor in model.tensors]
        for info, tensor in zip(model.inventory.tensors, tensors, strict=False):
            if _lacks_memory(tensor) and need_memory:
                raise LayoutError(
                    f"the {self.role}'s {info.name} has no memory: it is freed, or meta. "
                    f"{self._remedy()}"
                )
            if _lacks_memory(tensor):
                return []
        self._describe(tensors)
        self.in_inference_mode = any(tensor.is_inference() for tensor in tensors)
        self._refreshers = refreshers_of(modules)
        if not self._has_opaque:  # whose memory can move with no sign
            self._fingerprint = _ModelSnapshot(self._given, modules, model.tensors)
        return tensors

    def _describe(self, tensors: Sequence[torch.Tensor]) -> None:
        self.reads += 1
        self.geometry = [geometry_of(tensor) for tensor in tensors]
        opaque = [number for number, tensor in enumerate(tensors) if not is_plain(tensor)]
        for number in opaque:  # on no device, so that it is neither sent nor mapped as it lies
            self.geometry[number] = self.geometry[number]._replace(
                kind=(tensors[number].dtype, None)
            )
        self._has_opaque = bool(opaque)
        self.devices = {tensor.device for tensor in tensors}
        largest = max((t for t in tensors if t.is_cpu), key=torch.numel, default=None)
        uses_gpu = torch.cuda.is_initialized()
        self.is_pageable = uses_gpu and largest is not None and not largest.is_pinned()

    def _check_parameter_gather(self) -> None:
        """With ``overlap_param_gather`` a run needs DDP's buffers and groups."""
        why = "overlap_param_gather leaves an all-gather to be finished"
        for chunk in chunks_of(self._given):
            ddp: Any = next((w for w in wrappers(chunk) if hasattr(w, "bucket_groups")), None)
            if ddp is None or not ddp.ddp_config.overlap_param_gather:
                continue
            for group in ddp.bucket_groups + ddp.expert_parallel_bucket_groups:
                for bucket in group.buckets:
                    buffer = bucket.param_data
                    if buffer is not None and (
                        _lacks_memory(buffer) or buffer.device not in self.devices
                    ):
                        raise LayoutError(
                            f"the {self.role} is offloaded, but {why}. {self._remedy()}"
                        )
            self.check_groups(why)

    def check_groups(self, why: str) -> None:
        for field, group in getattr(self.groups, "__dict__", {}).items():
            if isinstance(group, dist.ProcessGroup) and not c10d.is_alive(group):
                raise LayoutError(
                    f"the group {self.role}_groups.{field} has been destroyed, but {why}. "
                    "Make the groups again before the run"
                )

    def _remedy(self) -> str:
        if self.role == "source":
            return "Load it again, or pass a copy of its weights as run(weights=...)"
        return "Load it again before the run"


class _Origin(NamedTuple):
    """Where one of a source's tensors is, in the terms of ``named_parameters()``."""

    chunk: int
    names: list[str]  # with the prefix of each wrapper in turn, and under each name if it is tied
    is_buffer: bool

    def find(
        self, chunks: Sequence[nn.Module], mappings: Sequence[Mapping[str, torch.Tensor]]
    ) -> torch.Tensor:
        mapping = mappings[self.chunk]
        tensor = next((mapping[name] for name in self.names if name in mapping), None)
        if tensor is None and self.is_buffer:
            tensor = chunks[self.chunk].get_buffer(self.names[0])
        if not isinstance(tensor, torch.Tensor) or _lacks_memory(tensor):
            raise LayoutError(
                f"weights= has no tensor with memory for {self.names[0]}. Give it every parameter "
                "of this rank, under its name in named_parameters()"
            )
        return tensor


def _origins(chunks: Sequence[nn.Module], tensors: Sequence[torch.Tensor]) -> list[_Origin]:
    origins: dict[int, _Origin] = {}
    for number, chunk in enumerate(chunks):
        depth = len(list(wrappers(chunk)))
        for is_buffer, named in enumerate((chunk.named_parameters, chunk.named_buffers)):
            for name, tensor in named(remove_duplicate=False):
                origin = origins.setdefault(id(tensor), _Origin(number, [], bool(is_buffer)))
                origin.names.extend(name.split(".", level)[-1] for level in range(depth))
    return [origins[id(tensor)] for tensor in tensors]


def _one_for_each(
    chunks: Sequence[nn.Module], weights: object
) -> Sequence[Mapping[str, torch.Tensor]]:
    mappings: Any = weights if isinstance(weights, list | tuple) else [weights]
    if len(mappings) != len(chunks) or not all(isinstance(each, Mapping) for each in mappings):
        raise LayoutError(
            "weights must be a mapping of names to tensors, or a list with one for each of the "
            f"source's chunks, of which this rank has {len(chunks)}"
        )
    return list(mappings)


class _ModelSnapshot:
    """Changes if a module is replaced, or a tensor added, renamed, moved, cast or reshaped."""

    def __init__(
        self, given: object, modules: Sequence[nn.Module], tensors: Sequence[torch.Tensor]
    ) -> None:
        self._given = given
        of_tensors, of_modules = registries(modules)
        self._empty = [registry for registry in of_tensors + of_modules if not registry]
        self._of_tensors = [given] if isinstance(given, Mapping) else list(filter(None, of_tensors))
        self._of_modules = list(filter(None, of_modules))
        entries = _values(self._of_tensors)
        position_of = {id(entry): position for position, entry in enumerate(entries)}
        self._positions = [position_of.get(id(tensor), -1) for tensor in tensors]
        self._has_dtensors = any(isinstance(tensor, DTensor) for tensor in tensors)
        # A mapping that makes its tensors anew on each access has to be read in every run.
        self._structure = None if -1 in self._positions else self._structure_of(entries)
        self._memory = _memory_of(list(map(local_part, tensors)))

    def tensors_if_unchanged(self) -> list[torch.Tensor] | None:
        entries = _values(self._of_tensors)
        if any(self._empty) or self._structure != self._structure_of(entries):
            return None
        tensors = [entries[position] for position in self._positions]
        if self._has_dtensors:
            tensors = list(map(local_part, tensors))
        return tensors if self._memory == _memory_of(tensors) else None

    def _structure_of(self, entries: Sequence[object]) -> object:
        names = list(chain.from_iterable(self._of_tensors))
        # The modules themselves, because a new one can get the id of one that is gone.
        modules = chunks_of(self._given) + _values(self._of_modules)
        return names, list(map(type, entries)), modules


def check_separate(
    source: WatchedModel, ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]
) -> None:
    """Raise LayoutError if writing the target's tensors would change the source's."""
    if not (ours and theirs):
        return
    extents = [
        (*_extent(tensor), index) for index, tensor in enumerate(ours) if _is_addressed(tensor)
    ]
    extents += [(*_extent(tensor), -1) for tensor in theirs if _is_addressed(tensor)]
    furthest = {True: ("", 0, 0), False: ("", 0, 0)}  # of the source so far, and of the target
    for device, start, stop, index in sorted(extents):
        is_source = index >= 0
        other_device, other_stop, other_index = furthest[not is_source]
        if device == other_device and start < other_stop:
            assert source.model is not None
            name = source.model.inventory.tensors[max(index, other_index)].name
            raise LayoutError(
                f"the target shares its memory with the source's {name}. Give the target tensors "
                "of its own, or leave shared ones out with skip="
            )
        furthest[is_source] = max(furthest[is_source], (device, stop, index))


def _is_addressed(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.numel() > 0


def _extent(tensor: torch.Tensor) -> tuple[str, int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _lacks_memory(tensor: torch.Tensor) -> bool:
    if not is_plain(tensor):
        return any(map(_lacks_memory, stored_parts(tensor)))
    return tensor.numel() > 0 and (tensor.is_meta or not tensor.untyped_storage().nbytes())


def _values(registries: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [value for registry in registries for value in registry.values()]


def _memory_of(tensors: Sequence[torch.Tensor]) -> object:
    # Flat lists, because a tuple for each tensor would keep the garbage collector busy.
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    sizes = list(chain.from_iterable(map(attrgetter("shape"), tensors)))
    strides = list(chain.from_iterable(map(torch.Tensor.stride, tensors)))
    return addresses, sizes, strides, list(map(attrgetter("dtype"), tensors))
