"""`Family`, in which a user describes a model, and the spelling of Megatron's names."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import Any

LAYOUT_DIMS = {"column": 0, "row": 1, "replicated": None}

# Activation checkpointing, torch.compile, FSDP and LoRA put one of these into a tensor's name.
_WRAPPER = re.compile(
    r"(?<![^.])(_checkpoint_wrapped_module|_orig_mod|_fsdp_wrapped_module|to_wrap|base_layer)\."
)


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

    # Only the source's ranks use the function, and they compare its traces.
    convert: Callable[[str, Any], Iterable[tuple[str, Any]]] | None = None
    names: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    layouts: Mapping[str, str] = field(default_factory=dict)
    transposed: Collection[str] = ()
    interleaved: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.convert is not None and not callable(self.convert):
            raise ValueError(f"convert must be a function, not {type(self.convert).__name__}")
        # Copies in a fixed order: ranks compare them, and later edits must not reach a plan.
        object.__setattr__(self, "names", {k: as_tuple(v) for k, v in self.names.items()})
        object.__setattr__(self, "layouts", dict(self.layouts))
        for option in ("transposed", "interleaved"):
            names = tuple(sorted(as_tuple(getattr(self, option))))
            if unknown := [name for name in names if name not in self.names]:
                raise ValueError(f"{unknown[0]}: it is in {option}, so it must be in names too")
            object.__setattr__(self, option, names)
        for name in chain(self.layouts, self.names, *self.names.values()):
            pattern, numbers = split_numbers(name)
            if numbers:
                raise ValueError(f"{name}: write * for each number, as in {pattern}")
        for name, layout in self.layouts.items():
            if layout not in LAYOUT_DIMS:
                raise ValueError(f"{name}: layout {layout!r} is none of {', '.join(LAYOUT_DIMS)}")
        for name, weights in self.names.items():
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


def plain_name(name: str, prefix: str = "") -> str:
    """A tensor's name without the language model's ``prefix`` and the wrappers around modules."""
    name = _WRAPPER.sub("", name.removeprefix(prefix))
    return name.replace("decoder.final_norm.", "decoder.final_layernorm.")  # of a HybridModel


@lru_cache(maxsize=4096)  # the ranks of a stage have the same names
def split_numbers(name: str) -> tuple[str, Sequence[str]]:
    """``"layers.3.mlp"`` gives ``("layers.*.mlp", ["3"])``."""
    parts = name.split(".")
    pattern = ".".join(["*" if part.isdigit() else part for part in parts])
    return pattern, [part for part in parts if part.isdigit()]


def with_numbers(pattern: str, numbers: Iterable[str]) -> str:
    for number in numbers:
        pattern = pattern.replace("*", number, 1)
    return pattern


def as_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
