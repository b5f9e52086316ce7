"""Compare a Megatron model with a config or with another. Every rank gets the same result."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pgcollection.sync.comparison import hugging_face, rope
from pgcollection.sync.comparison.model_types import model_type_of
from pgcollection.sync.comparison.table import (
    OPTIONAL_TENSORS,
    SETTINGS,
    SHAPES,
    Settings,
    named_by,
)
from pgcollection.sync.config import HuggingFaceConfig, fields_of, is_whole, stated_settings
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.layout.inventory import Inventory

_NO_OPTION = "Megatron has no option for it, so the model's own code must supply it"


class Difference(NamedTuple):
    name: str
    line: str


@contextmanager
def same_model(
    sources: Mapping[int, Inventory],
    targets: Mapping[int, Inventory],
    config: HuggingFaceConfig,
    family: object,
    allow_different: str | Sequence[str],
) -> Iterator[None]:
    """Around the matching of tensors, so that one error tells all that has to change."""
    found: list[Difference] = []
    for model in models_of(sources.values()):
        for other in models_of(targets.values()):
            found += _compare(other, model, ("the target has", "the source has"), shapes=False)
        kinds = {inventory.kind for inventory in targets.values()}
        own = {inventory.settings for inventory in targets.values() if inventory.kind != "megatron"}
        for stated in sorted({config.stated, *own} - {""}) if kinds != {"megatron"} else ():
            found += against_config(model, stated, family, shapes="callable" in kinds)
    refusal = refusal_of(found, allow_different, "These are different models; nothing was written:")
    try:
        yield
    except LayoutError as error:
        if not refusal:
            raise
        raise LayoutError(f"{error}\n{refusal}") from None
    if refusal:
        raise LayoutError(refusal)


def refusal_of(
    found: Iterable[Difference], allow_different: str | Sequence[str], headline: str
) -> str | None:
    allowed = named_by(allow_different)
    refused = [difference for difference in found if difference.name not in allowed]
    if not refused:
        return None
    names = list(dict.fromkeys(difference.name for difference in refused))
    lines = dict.fromkeys(difference.line for difference in refused)
    return "\n  ".join([headline, *lines]) + f"\nIf that is meant, pass allow_different={names}."


def models_of(inventories: Iterable[Inventory]) -> list[Settings]:
    """The Megatron model's settings: once for each set of ranks that tell other values."""
    texts = {inventory.settings for inventory in inventories if inventory.kind == "megatron"}
    parts = [json.loads(text) for text in sorted(texts - {""})]
    joined = _of_all_layers(parts) if parts else {}
    for part in parts:
        joined |= part["settings"]
    variants = {json.dumps(joined | part["settings"]) for part in parts}
    return [json.loads(text) for text in sorted(variants)]


def _of_all_layers(parts: Sequence[dict[str, Any]]) -> Settings:
    """What no pipeline stage knows by itself. Nothing if one is missing, which the plan reports."""
    layers = {int(number): kinds for part in parts for number, kinds in part["blocks"].items()}
    if len(layers) != parts[0]["layers"]:
        return {}
    blocks = [kind for number in sorted(layers) for kind in layers[number]]
    mixers = [kind for kind in blocks if kind.endswith("attention")]
    present = {name for part in parts for name in part["tensors"]}
    return {name: name in present for name in OPTIONAL_TENSORS} | {
        "num_hidden_layers": len(mixers),
        "layer_types": mixers,
        "mlp_layer_types": [kind for kind in blocks if kind not in mixers],
        "hybrid_override_pattern": "".join(hugging_face.LETTERS[kind] for kind in blocks),
        "sliding_window": None,
    }


def against_config(
    model: Settings, stated: str, family: object, *, shapes: bool
) -> list[Difference]:
    """``stated`` is that of a `HuggingFaceConfig`. ``shapes`` adds what the tensors would show."""
    fields = json.loads(stated)
    kind = model_type_of(fields, family)
    if model.get("sliding_window") and model.get("has_one_base") and "rope_theta" in model:
        model = model | {"rope_local_base_freq": model["rope_theta"]}
    try:
        if not fields["is_whole"]:
            fields = hugging_face.completed(fields, kind, model)
        theirs = hugging_face.settings_of(fields, kind)
    except (TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise LayoutError(f"The config has a missing or malformed value: {error!r}") from error
    return list(_compare(theirs, model, ("the config says", "the Megatron model has"), shapes))


def describing(fields: Settings, model: Settings, family: object) -> Settings:
    """The language model's part of a config, completed from the model and corrected to it.

    What Megatron has no option for stays as it is, since the model's own code may supply it.
    """
    text = dict(fields_of(fields.get("text_config")) or fields)
    stated = stated_settings(fields)
    kind, flat = model_type_of(json.loads(stated), family), rope.flattened(text)
    new = dict(flat) if is_whole(fields) else hugging_face.completed(flat, kind, model)
    different = [name for name, _ in against_config(model, stated, family, shapes=True)]
    new = hugging_face.described(new, kind, model, [n for n in different if SETTINGS[n].option])
    if not is_whole(fields):
        longest = max(model["max_position_embeddings"] or 0, (model.get("sliding_window") or 0) + 1)
        new = {"max_position_embeddings": longest, "pad_token_id": None} | new
    if kind and kind.reads("num_nextn_predict_layers"):
        new.setdefault("num_nextn_predict_layers", 0)  # its default announces one
    changed = {key: value for key, value in new.items() if key not in flat or value != flat[key]}
    if text.get("rope_parameters") and named_by("rope_parameters") & changed.keys():
        return rope.with_parameters(new)
    return text | changed


def _compare(
    theirs: Settings, ours: Settings, sides: tuple[str, str], shapes: bool
) -> Iterator[Difference]:
    for name, setting in SETTINGS.items():
        if name not in theirs or name not in ours or (name in SHAPES and not shapes):
            continue
        first, second = theirs[name], ours[name]
        if name == "rope_scaling":
            first, second = rope.plain_scaling(first), rope.plain_scaling(second)
        if not _equal(first, second):
            values = f"{sides[0]} {_shown(first, second)}, but {sides[1]} {_shown(second, first)}"
            remedy = f"In Megatron, set {setting.option}" if setting.option else _NO_OPTION
            yield Difference(name, f"{name}: {values}. {remedy}")


def _equal(theirs: object, ours: object) -> bool:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs.keys() == ours.keys() and all(_equal(theirs[key], ours[key]) for key in ours)
    if isinstance(theirs, list) and isinstance(ours, list):  # layers may have been left out
        return all(map(_equal, theirs, ours))
    if isinstance(theirs, int | float) and isinstance(ours, int | float):
        return math.isclose(theirs, ours, rel_tol=1e-5)  # some come from float32
    return theirs == ours


def _shown(value: object, other: object) -> str:
    """Of a long value, the part in which it differs from the other."""
    if isinstance(value, list) and isinstance(other, list) and isinstance(value[0], str):
        layer = next(n for n, kind in enumerate(value) if kind != other[n])
        return f"{value[layer]} in layer {layer}"
    if isinstance(value, dict) and isinstance(other, dict):
        return repr({key: own for key, own in value.items() if not _equal(own, other.get(key))})
    return repr(value)
