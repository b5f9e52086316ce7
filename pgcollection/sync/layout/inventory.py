"""The tensors of one rank's source or target, as plain values that ranks can exchange.

Data-parallel replicas have equal inventories, so a job is analysed once for each distinct one.
"""

from math import prod
from typing import Any, Literal, NamedTuple

from pgcollection.sync.layout.boxes import Shape

Ranks = tuple[int, ...]


class DType(NamedTuple):
    name: str
    itemsize: int


class GroupRank(NamedTuple):
    """A rank's place in one of its groups."""

    rank: int = 0
    size: int = 1


class Split(NamedTuple):
    """One sharded placement of a DTensor."""

    dim: int
    place: GroupRank
    stride: int = 1


class TensorInfo(NamedTuple):
    """One local tensor. In a Megatron name the layer's number is global, the expert's local."""

    name: str
    shape: Shape
    dtype: DType
    partition_dim: int | None = None  # Megatron's attributes, if they say that it is sharded
    partition_stride: int = 1
    global_shape: Shape | None = None  # of a DTensor
    splits: tuple[Split, ...] = ()
    same_as: str | None = None  # an earlier tensor in the same memory
    obstacle: str | None = None  # why its elements cannot be copied as they lie
    scale_shape: Shape | None = None  # of its block scales, if it is quantised

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Architecture(NamedTuple):
    """What a Megatron config says about the shapes and meanings of the unsharded tensors."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    layers: int = 0
    experts: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    gated: bool = True
    tied: bool = False
    output_gate: bool = False
    zero_centered_norms: bool = False
    interleaved_rotary: bool = False
    hybrid: bool = False  # attention and MLP are layers of their own, as in a HybridModel
    vocabulary: int | None = None  # with this grid's padding
    # Multi-latent attention, where head_dim is the part of a query that is not rotated.
    q_rank: int = 0
    kv_rank: int = 0
    rope_dim: int = 0
    value_dim: int = 0

    @property
    def blocks(self) -> int:
        """The number of layers as Hugging Face counts them."""
        return self.layers // 2 if self.hybrid else self.layers


class Inventory(NamedTuple):
    kind: Literal["megatron", "hugging_face", "callable"]
    tensors: tuple[TensorInfo, ...] = ()
    tp: GroupRank = GroupRank()
    pp: GroupRank = GroupRank()
    ep: GroupRank = GroupRank()
    expt_tp: GroupRank = GroupRank()
    architecture: Architecture | None = None
    prefix: str = ""  # the language model's path in the module that holds it
    settings: str = ""  # JSON for `comparison`: a Megatron model's, or those of a target's config

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Inventory":
        kind, tensors, *places, architecture, prefix, settings = fields
        tp, pp, ep, expt_tp = (GroupRank(*place) for place in places)
        model = Architecture(*architecture) if architecture else None
        infos = tuple(map(_tensor_from_json, tensors))
        return cls(kind, infos, tp, pp, ep, expt_tp, model, prefix, settings)


def _tensor_from_json(fields: list[Any]) -> TensorInfo:
    info = TensorInfo._make(tuple(value) if isinstance(value, list) else value for value in fields)
    splits = tuple(Split(dim, GroupRank(*place), stride) for dim, place, stride in info.splits)
    return info._replace(dtype=DType(*info.dtype), splits=splits)
