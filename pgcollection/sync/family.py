"""A family says which Megatron weights each Hugging Face name holds. Here is how to write one."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, NamedTuple

LAYOUT_DIMS = {"column": 0, "row": 1, "replicated": None}

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
# Activation checkpointing, torch.compile, FSDP and LoRA put one of these into a tensor's name.
_WRAPPER = re.compile(
    r"(?<![^.])(_checkpoint_wrapped_module|_orig_mod|_fsdp_wrapped_module|to_wrap|base_layer)\."
)


class Form(Flag):
    """How a tensor differs from its weights stacked along their rows."""

    TRANSPOSED = auto()
    INTERLEAVED = auto()  # they take turns row by row
    BY_HEAD = auto()  # they take turns head by head
    SWAPPED_HALVES = auto()  # of the columns
    UNSQUEEZED = auto()  # it has a further first dim, of size one
    PLUS_ONE = auto()  # it holds the scale of a zero-centred norm
    STACKED_ON_DISK = auto()  # checkpoints have this stack, and no tensor for each expert
    TURNED_ON_DISK = auto()  # checkpoints have it transposed, and live models do not
    OWN = auto()  # the user wrote this row, so it holds whatever a converter says


class Row(NamedTuple):
    weights: tuple[str, ...]
    forms: Form = Form(0)


#: From each Hugging Face name to the Megatron weights that it holds.
Table = dict[str, Row]
Names = Mapping[str, str | Sequence[str] | Row]


@dataclass(frozen=True, kw_only=True)
class Family:
    """Describes a model that no built-in family covers, by a converter or by names.

    A family adds to the built-in one of the config's model type, and takes precedence. For an
    unknown model type, or without a config, it adds to the names of Llama and Qwen. Making one is
    not collective, but every rank must pass an equal one. A ``*`` stands for a number in a name.

    Args:
        convert: A function from a Megatron name and its whole tensor to a list of Hugging Face
            names with their tensors. The name is the parameter's, without wrappers and with global
            numbers for the layer and the expert. In the tensor, each section is whole: all of the
            gate, then all of the up projection. The function must keep no state. It is traced when
            a plan is made. Where it does more than rearrange rows and columns, it is also called
            in every run, and cannot serve an import.
        names: Each Hugging Face name with the Megatron weight that it holds, or the several that
            it stacks along its rows. A name with one ``*`` fewer than its weights holds every
            expert, along a first dim. An expert is ``mlp.experts.*.linear_fc1.weight``, however it
            is stored. A suffix names a part of a fused tensor: ``:q``, ``:output_gate``, ``:k``
            and ``:v``; ``:gate`` and ``:up``; or a section as Megatron's checkpoints call it, such
            as ``:z``. Without one, the name stands for all parts. A gate that follows ``:q`` is
            put after each head's query. A zero-centred norm must be spelled ``:zero_centered``.
        layouts: How a tensor is sharded, where its module's ``sharded_state_dict`` does not say:
            ``"column"``, ``"row"`` or ``"replicated"``. A column tensor inside a fused linear and
            with as many rows, such as LoRA's B, has that linear's parts.
        transposed: The Hugging Face names whose matrices are stored as [input, output].
        interleaved: The Hugging Face names whose weights alternate row by row.

    Raises:
        ValueError: A pattern has a number in place of a ``*``, a name and its weights differ in
            their ``*``, a layout is unknown, or ``convert`` cannot be called.

    Example:
        ```python
        from pgcollection.sync import Family

        with_adapters = Family(
            names={"model.layers.*.adapter.weight": "decoder.layers.*.adapter.weight"},
            layouts={"decoder.layers.*.adapter.weight": "column"},
        )
        ```
    """

    # Ranks compare reprs. Only the source's ranks use the function, and they compare its traces.
    convert: Callable[[str, Any], Iterable[tuple[str, Any]]] | None = field(
        default=None, repr=False
    )
    names: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    layouts: Mapping[str, str] = field(default_factory=dict)
    transposed: Collection[str] = ()
    interleaved: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.convert is not None and not callable(self.convert):
            raise ValueError(f"convert must be a function, not {type(self.convert).__name__}")
        # Copies in a fixed order: ranks compare them, and later edits must not reach a plan.
        object.__setattr__(self, "names", {k: _as_tuple(v) for k, v in self.names.items()})
        object.__setattr__(self, "layouts", dict(self.layouts))
        for option in ("transposed", "interleaved"):
            names = tuple(sorted(_as_tuple(getattr(self, option))))
            if unknown := [name for name in names if name not in self.names]:
                raise ValueError(f"{unknown[0]}: it is in {option}, so it must be in names too")
            object.__setattr__(self, option, names)
        for name, layout in self.layouts.items():
            _check_pattern(name)
            if layout not in LAYOUT_DIMS:
                raise ValueError(f"{name}: layout {layout!r} is none of {', '.join(LAYOUT_DIMS)}")
        for name, weights in self.names.items():
            for pattern in (name, *weights):
                _check_pattern(pattern)
            if {weight.count("*") - name.count("*") for weight in weights} not in ({0}, {1}):
                raise ValueError(
                    f"{name}: it needs one or more weights, all with as many * as it has, or all "
                    f"with one more for stacked experts; got {list(weights)}"
                )


def as_family(family: Family | str | None) -> Family:
    """What a ``family`` argument adds to the built-in table."""
    return family if isinstance(family, Family) else Family()


def family_to_json(family: Family | str | None) -> Any:
    """For the ranks of another job, which hold no source and so need no converter."""
    return vars(replace(family, convert=None)) if isinstance(family, Family) else family


def family_from_json(value: Any) -> Family | str | None:
    return Family(**value) if isinstance(value, dict) else value


def table_of(family: Family, prefix: str) -> Table:
    """A family may spell Megatron's names as ``named_parameters`` does."""
    rows = {}
    for name, weights in family.names.items():
        forms = Form.OWN
        if name in family.transposed:
            forms |= Form.TRANSPOSED
        if name in family.interleaved:
            forms |= Form.INTERLEAVED
        rows[name] = Row(tuple(plain_name(weight, prefix) for weight in weights), forms)
    return rows


def plain_name(name: str, prefix: str = "") -> str:
    """A tensor's name without the language model's ``prefix`` and the wrappers around modules."""
    name = _WRAPPER.sub("", name.removeprefix(prefix))
    return name.replace("decoder.final_norm.", "decoder.final_layernorm.")  # of a HybridModel


def split_numbers(name: str) -> tuple[str, list[str]]:
    """``"layers.3.mlp"`` gives ``("layers.*.mlp", ["3"])``."""
    parts = name.split(".")
    pattern = ".".join(["*" if part.isdigit() else part for part in parts])
    return pattern, [part for part in parts if part.isdigit()]


def with_numbers(pattern: str, numbers: Iterable[str]) -> str:
    for number in numbers:
        pattern = pattern.replace("*", number, 1)
    return pattern


def table(names: Names, hugging_face: str = "", megatron: str = "") -> Table:
    """Rows that are written without these two prefixes."""
    rows = {}
    for name, weights in names.items():
        row = weights if isinstance(weights, Row) else Row(_as_tuple(weights))
        rows[hugging_face + name] = Row(tuple(megatron + w for w in row.weights), row.forms)
    return rows


def in_layers(names: Names) -> Table:
    """Rows written within one layer, as rows of the whole model."""
    return table(names, "model.layers.*.", "decoder.layers.*.")


def stored(forms: Form, *weights: str) -> Row:
    return Row(weights, forms)


def linears(modules: Mapping[str, str | Sequence[str]]) -> Table:
    """A row for the weight and one for the bias of each module. ``:part`` names a fused part."""
    rows = {}
    for module, sources in modules.items():
        split = [source.partition(":") for source in _as_tuple(sources)]
        for leaf in ("weight", "bias"):
            weights = tuple(f"{name}.{leaf}{colon}{part}" for name, colon, part in split)
            rows[f"{module}.{leaf}"] = Row(weights)
    return rows


def gated_mlp(hugging_face: str, megatron: str) -> Table:
    """The rows of an MLP with ``gate_proj``, ``up_proj`` and ``down_proj``."""
    gate, up = f"{megatron}.linear_fc1:gate", f"{megatron}.linear_fc1:up"
    return linears(
        {
            f"{hugging_face}.gate_proj": gate,
            f"{hugging_face}.up_proj": up,
            f"{hugging_face}.gate_up_proj": [gate, up],
            f"{hugging_face}.down_proj": f"{megatron}.linear_fc2",
        }
    )


def zero_centered(rows: Table) -> Table:
    """The same rows for a model whose norms store their scale minus one."""
    centered = dict(rows)
    for name, row in rows.items():
        if row.weights[0].endswith("norm.weight"):
            centered[name] = Row((f"{row.weights[0]}:zero_centered",), row.forms)
    return centered


def _as_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _check_pattern(pattern: str) -> None:
    if _NUMBER.search(pattern):
        raise ValueError(f"{pattern}: write * for each number, as in {split_numbers(pattern)[0]}")
