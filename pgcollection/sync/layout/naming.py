"""Apply a family to the weights of one model: from a name to its weights, and back."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product

from pgcollection.sync.family import split_numbers, with_numbers
from pgcollection.sync.layout.boxes import Shape, Span, length
from pgcollection.sync.layout.inventory import Architecture, TensorInfo
from pgcollection.sync.layout.pieces import (
    OUTPUT,
    Contents,
    PlacementError,
    Roles,
    RowRange,
    Weight,
    tensor_of,
)
from pgcollection.sync.model_type import Row

_MTP_LAYER = re.compile(r"mtp\.layers\.(\d+)\.(?:\w+_layer\.(?:layers\.\d+\.)?)?(.*)")
_ONLY_NORM = re.compile(r"(decoder\.layers\.\d+)\.(?:pre_mlp_layernorm|norm)\.(.*)")
_CENTERED = ":zero_centered"
_ONE_IS_CENTERED = (
    "this norm stores its scale minus one (layernorm_zero_centered_gamma) in only one of the model "
    "and its family"
)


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
        self.converted = converted
        self._rows, self._weights, self._model, self._roles = rows, weights, model, roles
        #: From each pattern of weights to those of the names that hold them, the best first.
        self._holders: dict[str, list[str]] = {}
        for name, row in rows.items():
            for part in row.weights:
                self._holders.setdefault(split_numbers(part)[0], []).append(name)
        #: From the name by which the table knows a weight or a fused tensor, to its weights.
        self._parts: dict[str, list[str]] = defaultdict(list)
        for weight in weights:
            for alias in self._aliases(weight):
                self._parts[alias].append(weight)
                if ":" in alias and not alias.endswith(_CENTERED):
                    self._parts[tensor_of(alias)].append(weight)
        # Where the converter agrees with the table, the table's other spellings hold too.
        self._overruled: set[str] = set()
        overruled = set()
        for name, contents in converted.items():
            with suppress(PlacementError):
                if contents == self._listed(name):
                    continue
            overruled.update(contents.weights)
        self._overruled = overruled
        self._known = dict(converted)  # each rank's target asks for the same ones

    def contents(self, name: str, shape: Shape | None = None) -> Contents:
        """Raises PlacementError if the family lacks the name, or the model one of its weights.

        ``shape`` is that of a tensor with this name, if there is one.
        """
        if name not in self._known:
            self._known[name] = self._listed(name)
        contents = self._known[name]
        is_listed_as_transposed = contents.transposed and name not in self.converted
        if is_listed_as_transposed and self._rows[split_numbers(name)[0]].turned_on_disk:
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

    def whole_shape(self, contents: Contents) -> Shape:
        stack = contents.matrices[0]
        rows = sum(stop - start for _, start, stop in stack)
        shape = rows, *self._weights[stack[0].weight].shape[1:]
        if contents.columns:
            shape = rows, length(contents.columns)
        if contents.transposed:
            shape = shape[::-1]
        return (len(contents.matrices), *shape) if contents.stacked else shape

    def checkpoint(self, wanted: Sequence[str]) -> tuple[list[TensorInfo], list[str]]:
        """The whole tensors of a checkpoint that has these weights, and what stands in its way."""
        converted_from = defaultdict(list)
        for name, contents in self.converted.items():
            for weight in contents.weights:
                converted_from[weight].append(name)
        chosen, problems, named = list[str](), [], set[str]()
        for weight in wanted:
            if weight in converted_from:
                chosen += converted_from[weight]
            elif weight not in named and (found := self._best_name(weight, named)):
                chosen.append(found)
                named.update(held := self.weights_of(found))
                if len({(self._weights[w].dtype, self._weights[w].shape[1:]) for w in held}) > 1:
                    problems.append(f"{found}: it stacks weights that differ in dtype or columns")
            elif weight not in named:
                problems.append(f"{weight}: {self._why_nameless(weight)}")
        return list(map(self._whole_tensor, dict.fromkeys(chosen))), problems

    def _aliases(self, weight: str) -> Iterator[str]:
        yield weight
        if self._model.hybrid == "unpaired" and (match := _ONLY_NORM.fullmatch(weight)):
            yield f"{match[1]}.input_layernorm.{match[2]}"
        if weight.startswith("mtp.") and (match := _MTP_LAYER.fullmatch(weight)):
            if (short := f"mtp.layers.{match[1]}.{match[2]}") != weight:
                yield short
            if "decoder.layers.*.enorm.weight" in self._holders:  # numbered on from the last layer
                yield f"decoder.layers.{self._model.layers + int(match[1])}.{match[2]}"

    def _listed(self, name: str) -> Contents:
        pattern, numbers = split_numbers(name)
        row = self._rows.get(pattern)
        if row is None:
            raise PlacementError(
                "no known Hugging Face tensor has this name. Say which weight it holds, in "
                f"Family(names={{{pattern!r}: ...}}), or leave it out with skip="
            )
        parts = [with_numbers(part, numbers) for part in row.weights]
        has_experts, count = "*" in parts[0], 1
        while has_experts and parts[0].replace("*", str(count)) in self._parts:
            count += 1
        matrices = [self._stack([p.replace("*", str(n)) for p in parts], row) for n in range(count)]
        columns: tuple[Span, ...] = ()
        if row.swapped_halves:
            width = self._weights[matrices[0][0].weight].shape[1]
            columns = (width // 2, width), (0, width // 2)
        stacked, transposed = has_experts or row.unsqueezed, row.transposed or row.turned_on_disk
        return Contents(matrices, stacked, transposed, row.interleaved, columns, row.plus_one)

    def _stack(self, aliases: Sequence[str], row: Row) -> list[RowRange]:
        names = []
        for alias in aliases:
            if alias not in self._parts:
                source, target = self._roles
                why = f"only the {target} has it: the {source} has no {alias}"
                hint = f": {_ONE_IS_CENTERED}" if _other_centering(alias) in self._parts else ""
                raise PlacementError(why + hint)
            names += self._parts[alias]
        if not (row.own or self._overruled.isdisjoint(names)):
            raise PlacementError(f"the converter gives {tensor_of(names[0])} another name or order")
        if row.by_head:
            return self._by_head(names)
        stack: list[RowRange] = []
        for name in names:
            if name.endswith(":output_gate") and stack and stack[-1].weight.endswith(":q"):
                stack += self._by_head([stack.pop().weight, name])
            else:
                stack.append(RowRange(name, 0, self._weights[name].shape[0]))
        return stack

    def _by_head(self, names: Sequence[str]) -> list[RowRange]:
        heads, stack = self._weights[names[0]].heads or 1, []
        for head, name in product(range(heads), names):
            rows = self._weights[name].shape[0] // heads
            stack.append(RowRange(name, head * rows, (head + 1) * rows))
        return stack

    def _best_name(self, weight: str, named: set[str]) -> str | None:
        """Of those that hold this weight and none that is named already, the user's first."""
        is_value_head = weight == OUTPUT and not self._weights[weight].padded
        for alias in self._aliases(weight):
            part, numbers = split_numbers(alias)
            patterns = self._holders.get(part, []) + self._holders.get(tensor_of(part), [])
            for pattern in sorted(patterns, key=lambda pattern: not self._rows[pattern].own):
                if is_value_head and not self._rows[pattern].own:
                    continue
                held = self.weights_of(name := with_numbers(pattern, numbers))
                if weight in held and named.isdisjoint(held):
                    return name
        return None

    def _why_nameless(self, weight: str) -> str:
        if ".linear_q_proj.layer_norm_" in weight:
            return (
                "with qk_layernorm and no q_lora_rank, Megatron normalises the query's input "
                "again, in a norm that Hugging Face's models lack. Build linear_q_proj as a plain "
                "column-parallel linear"
            )
        if _other_centering(split_numbers(weight)[0]) in self._holders:
            return f"it has no Hugging Face name, for {_ONE_IS_CENTERED}"
        return (
            "it has no Hugging Face name in this family. Pass the model's config=, add a name in "
            "Family(names=...), or leave it out with skip="
        )

    def _whole_tensor(self, name: str) -> TensorInfo:
        contents = self.contents(name)
        weight, _, stop = contents.matrices[0][0]
        rows = self._weights[weight].shape[0]
        if stop > rows:  # the converter saw the vocabulary's padding
            contents = contents._replace(matrices=[[RowRange(weight, 0, rows)]])
        shape, dtype = self.whole_shape(contents), self._weights[weight].dtype
        return TensorInfo(name, shape, dtype, plus_one=contents.plus_one)


def _other_centering(weight: str) -> str:
    return weight.removesuffix(_CENTERED) if weight.endswith(_CENTERED) else weight + _CENTERED
