"""Apply a family to the weights of one model: from a name to its weights, and back."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NoReturn

from pgcollection.sync.family import Form, Row, split_numbers, with_numbers
from pgcollection.sync.layout.boxes import Shape, length
from pgcollection.sync.layout.inventory import Architecture, TensorInfo
from pgcollection.sync.layout.pieces import (
    OUTPUT,
    Contents,
    PlacementError,
    Roles,
    RowRange,
    Weight,
    part_of,
    tensor_of,
)

_MTP_LAYER = re.compile(r"mtp\.layers\.(\d+)\.(?:\w+_layer\.(?:layers\.\d+\.)?)?(.*)")
_RENUMBERED_MTP = "decoder.layers.*.enorm.weight"
_ONLY_NORM = re.compile(r"(decoder\.layers\.\d+)\.(?:pre_mlp_layernorm|norm)\.(.*)")
_ZERO_CENTERED = "a norm that stores its scale minus one (layernorm_zero_centered_gamma)"


class Naming:
    """``converted`` is what a converter has made of the weights. It takes precedence."""

    def __init__(
        self,
        rows: Mapping[str, Row],
        converted: Mapping[str, Contents],
        weights: Mapping[str, Weight],
        model: Architecture,
        roles: Roles,
    ) -> None:
        self._rows, self._weights, self._model, self._roles = rows, weights, model, roles
        self._renumber_mtp = any(_RENUMBERED_MTP in row.weights for row in rows.values())
        #: From the name by which the table knows a weight or a fused tensor, to its weights.
        self._parts: dict[str, list[str]] = defaultdict(list)
        for name in weights:
            for alias in self._aliases(name):
                self._parts[alias].append(name)
                tensor, _, part = alias.partition(":")
                if part and part != "zero_centered":
                    self._parts[tensor].append(name)
        self._stacks: dict[str, Contents] = {}  # each rank's target asks for the same ones
        self._converted = converted
        # Where the converter agrees with the table, the table's other spellings hold too.
        self._overruled: set[str] = set()
        differing = [own for name, own in converted.items() if own != self._listed_or_none(name)]
        self._overruled = {weight for own in differing for weight in own.weights}

    def contents(self, name: str, shape: Shape | None = None) -> Contents:
        """Raises PlacementError if the family lacks the name, or the model one of its weights.

        ``shape`` is that of a tensor with this name, if there is one.
        """
        if name in self._converted:
            return self._converted[name]
        contents = self._stacks.get(name) or self._listed(name)
        if contents.stacked:
            self._stacks[name] = contents
        if contents.transposed and Form.TURNED_ON_DISK in self._rows[split_numbers(name)[0]].forms:
            *_, rows, columns = self.whole_shape(contents)
            is_turned = rows != columns and (shape is None or shape[-2:] == (rows, columns))
            return contents._replace(transposed=is_turned)
        return contents

    def weights_of(self, name: str) -> list[str]:
        """The weights that a tensor of this name holds; none if it is no name of this model."""
        try:
            return self.contents(name).weights
        except PlacementError:
            return []

    def is_converted(self, name: str) -> bool:
        return name in self._converted

    def whole_shape(self, contents: Contents) -> Shape:
        stack = contents.matrices[0]
        rows = sum(stop - start for _, start, stop in stack)
        shape = rows, *self._weights[stack[0].weight].shape[1:]
        if contents.columns:
            shape = shape[0], length(contents.columns)
        if contents.transposed:
            shape = shape[::-1]
        return (len(contents.matrices), *shape) if contents.stacked else shape

    def checkpoint(self, wanted: Sequence[str]) -> tuple[list[TensorInfo], list[str]]:
        """The whole tensors of a checkpoint that has these weights, and what stands in its way."""
        patterns, converted = defaultdict(list), defaultdict(list)
        for name, row in sorted(self._rows.items(), key=_is_second_choice):
            for part in row.weights:
                patterns[split_numbers(part)[0]].append(name)
        for name, contents in self._converted.items():
            for weight in contents.weights:
                converted[weight].append((name, contents))
        chosen: dict[str, Contents] = {}
        problems: list[str] = []
        named: set[str] = set()
        for weight in wanted:
            if weight in converted:
                chosen.update(converted[weight])
            elif weight not in named:
                for name, contents in self._candidates(weight, patterns):
                    if named.isdisjoint(held := contents.weights):
                        named.update(held)
                        chosen[name] = contents
                        problems += self._mismatches(name, held)
                        break
                else:
                    problems.append(_nameless(weight, patterns))
        return [self._whole_tensor(*item) for item in chosen.items()], problems

    def _aliases(self, weight: str) -> Iterator[str]:
        yield weight
        if self._model.hybrid == "unpaired" and (match := _ONLY_NORM.fullmatch(weight)):
            yield f"{match[1]}.input_layernorm.{match[2]}"
        if weight.startswith("mtp.") and (match := _MTP_LAYER.fullmatch(weight)):
            if (short := f"mtp.layers.{match[1]}.{match[2]}") != weight:
                yield short
            if self._renumber_mtp:  # as checkpoints that number them on from the last layer
                yield f"decoder.layers.{self._model.layers + int(match[1])}.{match[2]}"

    def _listed_or_none(self, name: str) -> Contents | None:
        try:
            return self._listed(name)
        except PlacementError:
            return None

    def _listed(self, name: str) -> Contents:
        pattern, numbers = split_numbers(name)
        row = self._rows.get(pattern)
        if row is None:
            raise PlacementError(
                "no known Hugging Face tensor has this name. Say which weight it holds, in "
                f"Family(names={{{pattern!r}: ...}}), or leave it out with skip="
            )
        parts = [with_numbers(part, numbers) for part in row.weights]
        matrices = [self._stack([part.replace("*", "0") for part in parts], row)]
        while "*" in parts[0] and parts[0].replace("*", str(len(matrices))) in self._parts:
            matrices.append(self._stack([p.replace("*", str(len(matrices))) for p in parts], row))
        contents = Contents(matrices, stacked="*" in parts[0])
        return self._in_form(contents, row.forms) if row.forms else contents

    def _in_form(self, contents: Contents, forms: Form) -> Contents:
        if Form.SWAPPED_HALVES in forms:
            columns = self.whole_shape(contents)[-1]
            contents = contents._replace(columns=((columns // 2, columns), (0, columns // 2)))
        return contents._replace(
            stacked=contents.stacked or Form.UNSQUEEZED in forms,
            transposed=bool(forms & (Form.TRANSPOSED | Form.TURNED_ON_DISK)),
            interleaved=Form.INTERLEAVED in forms,
            plus_one=Form.PLUS_ONE in forms,
        )

    def _stack(self, aliases: Sequence[str], row: Row) -> list[RowRange]:
        names = [
            name for alias in aliases for name in self._parts.get(alias) or self._absent(alias)
        ]
        if self._overruled and Form.OWN not in row.forms and not self._overruled.isdisjoint(names):
            raise PlacementError(f"the converter gives {tensor_of(names[0])} another name or order")
        if row.forms and Form.BY_HEAD in row.forms:
            return self._by_head(names)
        stack: list[RowRange] = []
        for name in names:
            if name.endswith(":output_gate") and stack and stack[-1].weight.endswith(":q"):
                stack += self._by_head([stack.pop().weight, name])
            else:
                stack.append(RowRange(name, 0, self._weights[name].shape[0]))
        return stack

    def _by_head(self, names: Sequence[str]) -> list[RowRange]:
        heads = self._weights[names[0]].heads or 1
        stack = []
        for head in range(heads):
            for name in names:
                rows = self._weights[name].shape[0] // heads
                stack.append(RowRange(name, head * rows, (head + 1) * rows))
        return stack

    def _absent(self, alias: str) -> NoReturn:
        source, target = self._roles
        hint = f", which is {_ZERO_CENTERED}" if part_of(alias) == "zero_centered" else ""
        if (other := f"{alias}:zero_centered") in self._parts:
            hint = f", but {other}, which is {_ZERO_CENTERED}"
        raise PlacementError(f"only the {target} has it: the {source} has no {alias}{hint}")

    def _candidates(
        self, weight: str, patterns: Mapping[str, list[str]]
    ) -> Iterator[tuple[str, Contents]]:
        """The tensors that could hold a weight, the best first."""
        for alias in self._aliases(weight):
            pattern, numbers = split_numbers(alias)
            for name_pattern in patterns.get(pattern, []) + patterns.get(tensor_of(pattern), []):
                is_value_head = weight == OUTPUT and not self._weights[weight].padded
                if is_value_head and Form.OWN not in self._rows[name_pattern].forms:
                    continue
                name = with_numbers(name_pattern, numbers)
                if weight in self.weights_of(name):
                    yield name, self.contents(name)

    def _mismatches(self, name: str, held: Sequence[str]) -> Iterator[str]:
        weights = [self._weights[weight] for weight in held]
        if len({(weight.dtype, weight.shape[1:]) for weight in weights}) > 1:
            yield f"{name}: it stacks weights that differ in dtype, or in more than their rows"

    def _whole_tensor(self, name: str, contents: Contents) -> TensorInfo:
        weight, _, stop = contents.matrices[0][0]
        rows = self._weights[weight].shape[0]
        if stop > rows:  # the converter saw the vocabulary's padding
            contents = contents._replace(matrices=[[RowRange(weight, 0, rows)]])
        shape, dtype = self.whole_shape(contents), self._weights[weight].dtype
        return TensorInfo(name, shape, dtype, plus_one=contents.plus_one)


def _is_second_choice(item: tuple[str, Row]) -> bool:
    """Most checkpoints have a tensor for each expert, and stacks are how live models hold them."""
    name, row = item
    return row.weights[0].count("*") > name.count("*") and Form.STACKED_ON_DISK not in row.forms


def _nameless(weight: str, known: Container[str]) -> str:
    if ".linear_q_proj.layer_norm_" in weight:
        return (
            f"{weight}: with qk_layernorm and no q_lora_rank, Megatron normalises the query's "
            "input again, in a norm that Hugging Face's models lack. Build linear_q_proj as a "
            "plain column-parallel linear"
        )
    if f"{split_numbers(weight)[0]}:zero_centered" in known:
        return f"{weight}: it stores its scale, but this family has {_ZERO_CENTERED}"
    meaning = f", which is {_ZERO_CENTERED}" if part_of(weight) == "zero_centered" else ""
    return (
        f"{weight}{meaning}: it has no Hugging Face name in this family. Pass the model's "
        "config=, add a name in Family(names=...), or leave it out with skip="
    )
