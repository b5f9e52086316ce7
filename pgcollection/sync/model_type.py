"""What is known of a built-in model type, and the notation in which `families` write it down."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pgcollection.sync.family import as_tuple


class Row(NamedTuple):
    """The Megatron weights that a tensor stacks along its rows, and how it differs from that."""

    weights: Sequence[str]
    transposed: bool = False
    interleaved: bool = False  # they take turns row by row
    by_head: bool = False  # they take turns head by head
    swapped_halves: bool = False  # of the columns
    unsqueezed: bool = False  # it has a further first dim, of size one
    plus_one: bool = False  # it holds the scale of a zero-centred norm
    turned_on_disk: bool = False  # checkpoints have it transposed, and live models do not
    own: bool = False  # the user wrote this row, so it holds whatever a converter says


Names = Mapping[str, str | Sequence[str] | Row]


@dataclass(frozen=True)
class ModelType:
    """A whole one, or a part such as its attention. ``|`` joins parts, and the later one counts."""

    rows: dict[str, Row] = field(default_factory=dict)  # by Hugging Face name
    keys: frozenset[str] = frozenset()  # the config keys that its code reads
    defaults: dict[str, Any] = field(default_factory=dict)  # where they are not a Llama's
    fixed: dict[str, Any] = field(default_factory=dict)  # settings that no config changes

    def __or__(self, other: "ModelType") -> "ModelType":
        return ModelType(
            self.rows | other.rows,
            self.keys | other.keys,
            self.defaults | other.defaults,
            self.fixed | other.fixed,
        )

    def under(self, hugging_face: str, megatron: str = "") -> "ModelType":
        """The same with these prefixes before the names of either side."""
        rows = {}
        for name, row in self.rows.items():
            rows[hugging_face + name] = row._replace(weights=[megatron + w for w in row.weights])
        return replace(self, rows=rows)

    def in_layers(self) -> "ModelType":
        return self.under("model.layers.*.", "decoder.layers.*.")

    def zero_centered(self) -> "ModelType":
        """The same with norms that store their scale minus one."""
        rows = dict(self.rows)
        for name, row in self.rows.items():
            if row.weights[0].endswith("norm.weight"):
                rows[name] = row._replace(weights=[f"{row.weights[0]}:zero_centered"])
        return replace(self, rows=rows)


def names(table: Names) -> ModelType:
    rows = {}
    for name, row in table.items():
        rows[name] = row if isinstance(row, Row) else Row(as_tuple(row))
    return ModelType(rows)


def layer(table: Names) -> ModelType:
    return names(table).in_layers()


def linears(modules: Mapping[str, str | Sequence[str]]) -> ModelType:
    """A row for the weight and one for the bias of each module. ``:part`` names a fused part."""
    rows = {}
    for module, sources in modules.items():
        split = [source.partition(":") for source in as_tuple(sources)]
        for leaf in ("weight", "bias"):
            rows[f"{module}.{leaf}"] = Row([f"{n}.{leaf}{colon}{part}" for n, colon, part in split])
    return ModelType(rows)


def reads(keys: str = "", **defaults: object) -> ModelType:
    return ModelType(keys=frozenset([*keys.split(), *defaults]), defaults=defaults)


def always(**settings: object) -> ModelType:
    return ModelType(fixed=settings)
