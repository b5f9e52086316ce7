"""Compare a Megatron model with a config or with another. Every rank gets the same result."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from pgcollection.sync.comparison.hugging_face import LETTERS, described, plain_scaling, settings_of
from pgcollection.sync.config import HuggingFaceConfig, fields_of, flattened, stated_settings
from pgcollection.sync.config_keys import SETTINGS, SHAPES, Settings, named_by
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.families import model_type_of
from pgcollection.sync.layout.inventory import Inventory

#: From the line that tells of each difference, to its setting.
Differences = dict[str, str]
_NO_OPTION = "Megatron has no option for it, so the model's own code must supply it"


@contextmanager
def same_model(
    sources: Mapping[int, Inventory],
    targets: Mapping[int, Inventory],
    config: HuggingFaceConfig,
    family: object,
    allow_different: str | Sequence[str],
) -> Iterator[None]:
    """Around the matching of tensors, so that one error tells all that has to change."""
    kinds = {inventory.kind for inventory in targets.values()}
    configs = {inventory.settings for inventory in targets.values() if inventory.kind != "megatron"}
    if kinds != {"megatron"}:
        configs.add(config.stated)
    found: Differences = {}
    for model in models_of(sources.values()):
        for other in models_of(targets.values()):
            found |= _compare(other, model, ("the target has", "the source has"), shapes=False)
        for stated in sorted(configs - {""}):
            found |= against_config(model, stated, family, shapes="callable" in kinds)
    refusal = refusal_of(found, allow_different, "These are different models; nothing was written:")
    try:
        yield
    except LayoutError as error:
        raise LayoutError(f"{error}\n{refusal}".strip()) from None
    if refusal:
        raise LayoutError(refusal)


def refusal_of(found: Differences, allow_different: str | Sequence[str], headline: str) -> str:
    """Empty if every difference is allowed."""
    allowed = named_by(allow_different)
    refused = {line: name for line, name in found.items() if name not in allowed}
    if not refused:
        return ""
    names = list(dict.fromkeys(refused.values()))
    return "\n  ".join([headline, *refused]) + f"\nIf that is meant, pass allow_different={names}."


def models_of(inventories: Iterable[Inventory]) -> list[Settings]:
    """The Megatron model's settings: once for each set of ranks that tell other values."""
    texts = {inventory.settings for inventory in inventories if inventory.kind == "megatron"}
    parts = [json.loads(text) for text in sorted(texts - {""})]
    joined = _of_all_layers(parts)
    for part in parts:
        joined |= part["settings"]
    variants = [joined | part["settings"] for part in parts]
    return [model for number, model in enumerate(variants) if model not in variants[:number]]


def _of_all_layers(parts: Sequence[Settings]) -> Settings:
    """What no pipeline stage knows by itself. Nothing if one is missing, which the plan reports."""
    layers = {int(number): kinds for part in parts for number, kinds in part["blocks"].items()}
    if not parts or len(layers) != parts[0]["layers"]:
        return {}
    blocks = [kind for number in sorted(layers) for kind in layers[number]]
    mixers = [kind for kind in blocks if kind.endswith("attention")]
    present = {name: any(part["tensors"][name] for part in parts) for name in parts[0]["tensors"]}
    return present | {
        "num_hidden_layers": len(mixers),
        "layer_types": mixers,
        "mlp_layer_types": [kind for kind in blocks if kind not in mixers],
        "hybrid_override_pattern": "".join(LETTERS[kind] for kind in blocks),
        "sliding_window": None,
    }


def against_config(model: Settings, stated: str, family: object, *, shapes: bool) -> Differences:
    """``stated`` is that of a `HuggingFaceConfig`. ``shapes`` adds what the tensors would show."""
    fields = json.loads(stated)
    kind = model_type_of(fields["model_type"], family)
    if model.get("sliding_window") and "only_rope_theta" in model:
        model = model | {"rope_local_base_freq": model["only_rope_theta"]}
    try:
        theirs = settings_of(described(fields, kind, model), kind)
    except (TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise LayoutError(f"The config has a missing or malformed value: {error!r}") from error
    return _compare(theirs, model, ("the config says", "the Megatron model has"), shapes)


def describing(config: Settings, model: Settings, family: object) -> Settings:
    """The language model's part of a config, completed from the model and corrected to it.

    What Megatron has no option for stays as it is, since the model's own code may supply it.
    """
    text, stated = fields_of(config.get("text_config") or config), stated_settings(config)
    fields = json.loads(stated)
    kind = model_type_of(fields["model_type"], family)
    different = against_config(model, stated, family, shapes=True).values()
    new = described(fields, kind, model, [name for name in different if SETTINGS[name].option])
    changed = {key: value for key, value in new.items() if (key, value) not in fields.items()}
    if named_by("rope_parameters") & changed.keys():
        text = flattened(text)
    if not fields["is_whole"]:  # the defaults of these two may not fit the model
        longest = max(model["max_position_embeddings"] or 0, (model.get("sliding_window") or 0) + 1)
        text = {"max_position_embeddings": longest, "pad_token_id": None} | text
    if kind and "num_nextn_predict_layers" in kind.keys:
        text.setdefault("num_nextn_predict_layers", 0)  # its default announces one
    return text | changed


def _compare(theirs: Settings, ours: Settings, sides: tuple[str, str], shapes: bool) -> Differences:
    found = {}
    for name, setting in SETTINGS.items():
        if name not in theirs or name not in ours or (name in SHAPES and not shapes):
            continue
        first, second = theirs[name], ours[name]
        if name == "rope_scaling":
            first, second = plain_scaling(first), plain_scaling(second)
        if mismatch := _mismatch(first, second):
            values = f"{sides[0]} {mismatch[0]}, but {sides[1]} {mismatch[1]}"
            remedy = f"In Megatron, set {setting.option}" if setting.option else _NO_OPTION
            found[f"{name}: {values}. {remedy}"] = name
    return found


def _mismatch(theirs: object, ours: object) -> tuple[str, str] | None:
    """Both values if they differ; of long ones, the first parts that do."""
    if isinstance(theirs, list) and isinstance(ours, list):  # layers may have been left out
        theirs, ours = dict(enumerate(theirs)), dict(enumerate(ours))
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in filter(ours.__contains__, theirs):
            if parts := _mismatch(theirs[key], ours[key]):
                return f"{parts[0]} at [{key!r}]", parts[1]
        return None
    if isinstance(theirs, int | float) and isinstance(ours, int | float):
        is_equal = math.isclose(theirs, ours, rel_tol=1e-5)  # some come from float32
    else:
        is_equal = theirs == ours
    return None if is_equal else (repr(theirs), repr(ours))
