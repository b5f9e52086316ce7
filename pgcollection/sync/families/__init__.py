"""The built-in families. Each file has ``FAMILIES``: a `ModelType` for each ``model_type``.

Where several names hold one weight, a checkpoint or a callable gets the first that fits. So the
checkpoint's names come first, then those of transformers' live modules and of engines' fused ones.
"""

import pkgutil
import re
from functools import cache
from importlib import import_module

from pgcollection.sync.errors import LayoutError
from pgcollection.sync.families.qwen import DEFAULT, STACKED_EXPERTS
from pgcollection.sync.family import Family, as_family, plain_name
from pgcollection.sync.model_type import ModelType, Row

# Multimodal checkpoints from before transformers settled on `model.language_model.`.
_WITHOUT_PREFIX = ("qwen2_vl", "qwen2_5_vl")
_UNDER_LANGUAGE_MODEL = (
    *("aya_vision", "gemma3", "internvl", "kimi_k25", "llava", "llava_next", "llava_next_video"),
    *("llava_onevision", "mistral3", "paligemma", "qwen2_audio", "vipllava", "voxtral"),
)


@cache
def built_in() -> dict[str, ModelType]:
    families: dict[str, ModelType] = {}
    for module in pkgutil.iter_modules(__path__):
        families |= import_module(f"{__name__}.{module.name}").FAMILIES
    return families


def model_type_of(*names: object) -> ModelType | None:
    """The first of these that is built in. Some multimodal configs have no ``text_config``."""
    for name in names:
        if found := built_in().get(f"{name}") or built_in().get(f"{name}_text"):
            return found
    return None


def family_problem(family: object) -> str | None:
    """What is wrong with a ``family`` argument."""
    if isinstance(family, str) and family not in built_in():
        return f"family={family!r} is none of {', '.join(sorted(built_in()))}"
    if not isinstance(family, Family | str | None):
        return f"family must be a Family or a built-in one's name, not {type(family).__name__}"
    return None


def choose_table(
    model_type: str | None, text_model_type: str | None, family: Family | str | None, prefix: str
) -> dict[str, Row]:
    """The user's rows, then the built-in ones. ``prefix`` is the language model's in Megatron."""
    known = model_type_of(family, text_model_type, model_type)
    if model_type and known is None and family is None:
        raise LayoutError(
            f"The model type {model_type!r} is none of {', '.join(sorted(built_in()))}. Pass "
            "family=Family(convert=...) with its converter, or Family(names=...). If its tensors "
            "have the names and the meanings of one of those, pass that name as family=."
        )
    rows = (known or DEFAULT).rows
    if known and (text_model_type not in (None, model_type) or f"{model_type}_text" in built_in()):
        rows = _as_language_model(rows, model_type)
    given, own = as_family(family), {}
    for name, weights in given.names.items():
        plain = [plain_name(weight, prefix) for weight in weights]
        own[name] = Row(plain, name in given.transposed, name in given.interleaved, own=True)
    return own | rows | own


def _as_language_model(rows: dict[str, Row], model_type: str | None) -> dict[str, Row]:
    """The rows under each prefix that is in use, with that of this type's checkpoints first."""
    if model_type in ("qwen3_5_moe", "qwen3_vl_moe"):  # their checkpoints stack the experts
        stacks = {}
        for name, row in STACKED_EXPERTS.rows.items():
            stacks[name] = row._replace(turned_on_disk=model_type == "qwen3_vl_moe")
        rows = stacks | rows | stacks
    live = {re.sub(r"^model\.", "model.language_model.", name): row for name, row in rows.items()}
    outside = {f"language_model.{name}": row for name, row in rows.items()}
    if model_type in _WITHOUT_PREFIX:
        return rows | live | outside
    if model_type in _UNDER_LANGUAGE_MODEL:
        return outside | live | rows
    return live | outside | rows
