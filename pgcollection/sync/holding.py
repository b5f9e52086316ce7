"""What one rank holds on one side of a sync, as plain values that ranks can exchange.

Data-parallel replicas have equal holdings, so a job is analysed once per distinct holding.
"""

from typing import Literal, NamedTuple

from pgcollection.sync.boxes import Shape

Ranks = tuple[int, ...]


class DType(NamedTuple):
    name: str
    itemsize: int


class Axis(NamedTuple):
    """A rank's place in one of its groups."""

    rank: int = 0
    size: int = 1


class Split(NamedTuple):
    """One placement of a DTensor."""

    dim: int
    axis: Axis
    stride: int = 1


class Stored(NamedTuple):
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


class Architecture(NamedTuple):
    """What a Megatron config says about the shapes and meanings of the unsharded tensors."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    experts: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    gated: bool = True
    tied: bool = False
    output_gate: bool = False
    zero_centered_norms: bool = False
    interleaved_rotary: bool = False
    vocabulary: int | None = None  # with this grid's padding


class Holding(NamedTuple):
    kind: Literal["megatron", "hugging_face", "callable"]
    tensors: tuple[Stored, ...] = ()
    tp: Axis = Axis()
    pp: Axis = Axis()
    ep: Axis = Axis()
    expt_tp: Axis = Axis()
    architecture: Architecture | None = None
    vocab_size: int | None = None  # from a Hugging Face config
