"""The tensors of one rank's source or target, as plain values that ranks can exchange.

Data-parallel replicas have equal inventories, so a job is analysed once for each distinct one.
"""

from typing import Any, Literal, NamedTuple

from pgcollection.sync.layout.boxes import Held, Shape, Span

Ranks = tuple[int, ...]
#: The names and the unsharded rows of the parts that a tensor packs, such as gate and up.
Sections = tuple[tuple[str, int], ...]


class DType(NamedTuple):
    name: str
    itemsize: int


class GroupRank(NamedTuple):
    """A rank's place in one of its groups."""

    rank: int = 0
    size: int = 1


class TensorInfo(NamedTuple):
    """One local tensor. In a Megatron name the layer's number is global, the expert's local."""

    name: str
    shape: Shape
    dtype: DType
    #: What the tensor says of itself, as a DTensor and Megatron's ``sharded_state_dict`` do: its
    #: unsharded shape, and the part that it holds. In Megatron, both are those of one expert.
    global_shape: Shape | None = None
    held: Held = ()
    sections: Sections = ()
    transposed: bool = False  # its memory is [expert, input, output], whatever its shape
    host_sections: Sections = ()  # those of the linear that it was added to, as LoRA's B is
    marked_dim: int | None = None  # if Megatron's attributes say that it is sharded
    marked_stride: int = 1
    opaque: bool = False  # it is no plain memory, and is only read and written as a whole
    same_as: str | None = None  # an earlier tensor in the same memory
    obstacle: str | None = None  # why it cannot be copied
    scale_shape: Shape | None = None  # of its block scales, if it is quantised
    plus_one: bool = False  # it stores the scale of a norm that Megatron stores minus one
    experts: tuple[int, ...] = ()  # their global numbers. This field is the last


class Converted(NamedTuple):
    """A Hugging Face tensor that a family's converter makes of one whole Megatron tensor."""

    name: str
    tensor: str
    shape: Shape
    dtype: DType
    #: The Megatron tensor's rows and columns that it has, in its own order.
    rows: tuple[Span, ...]
    columns: tuple[Span, ...] = ()  # if they are not all in their places
    transposed: bool = False
    unsqueezed: bool = False  # it has a further first dim, of size one
    #: It is no rearrangement, so the source makes it. ``rows`` are then its own that a rank keeps.
    computed: bool = False


class Architecture(NamedTuple):
    """What Megatron's description of its tensors leaves out, and its config knows."""

    heads: int
    kv_heads: int
    head_dim: int
    hidden: int = 0
    layers: int = 0  # as Hugging Face counts them
    linear_heads: int = 0  # the key heads of linear attention
    vocabulary: int | None = None  # with this grid's padding
    tied: bool = False
    output_gate: bool = False
    zero_centered_norms: bool = False
    #: In a HybridModel, attention and MLP are layers of their own. Where they alternate, each pair
    #: counts as one layer.
    hybrid: Literal["paired", "unpaired"] | None = None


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
    converted: tuple[Converted, ...] | None = None  # if the family has a converter

    def to_json(self) -> list[Any]:
        """Most tensors differ from many others only in their names and experts."""
        kinds: dict[TensorInfo, int] = {}
        tensors = []
        for info in self.tensors:
            kind = kinds.setdefault(info._replace(name="", experts=()), len(kinds))
            tensors.append((info.name, info.experts, kind))
        return [self._replace(tensors=()), list(kinds), tensors]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Inventory":
        plain = cls._make(_as_tuples(fields[0]))
        kinds = [_typed(TensorInfo, row) for row in _as_tuples(fields[1])]
        return plain._replace(
            tensors=tuple(kinds[k]._replace(name=n, experts=tuple(e)) for n, e, k in fields[2]),
            architecture=plain.architecture and Architecture(*plain.architecture),
            converted=plain.converted and tuple(_typed(Converted, row) for row in plain.converted),
            tp=GroupRank(*plain.tp),
            pp=GroupRank(*plain.pp),
            ep=GroupRank(*plain.ep),
            expt_tp=GroupRank(*plain.expt_tp),
        )


def _as_tuples(values: list[Any]) -> tuple[Any, ...]:
    return tuple(_as_tuples(value) if isinstance(value, list) else value for value in values)


def _typed(record: Any, fields: tuple[Any, ...]) -> Any:
    plain = record._make(fields)
    return plain._replace(dtype=DType(*plain.dtype))
