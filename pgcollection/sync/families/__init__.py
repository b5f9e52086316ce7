"""The built-in families. Each file has ``FAMILIES``: a table for each of its model types.

Where several names hold one weight, a checkpoint or a callable gets the first that fits. So the
checkpoint's names come first, then those of transformers' live modules and of engines' fused ones.
"""

import pkgutil
from functools import cache
from importlib import import_module

from pgcollection.sync.errors import LayoutError
from pgcollection.sync.families.multimodal import as_language_model
from pgcollection.sync.families.qwen import DEFAULT
from pgcollection.sync.family import Family, Table, as_family, table_of


@cache
def built_in() -> dict[str, Table]:
    """Every family of this folder, by the ``model_type`` of its Hugging Face config."""
    families: dict[str, Table] = {}
    for module in pkgutil.iter_modules(__path__):
        families |= import_module(f"{__name__}.{module.name}").FAMILIES
    return families


def family_problem(family: object) -> str | None:
    """What is wrong with a ``family`` argument."""
    if isinstance(family, str) and family not in built_in():
        return f"family={family!r} is none of {', '.join(sorted(built_in()))}"
    if not isinstance(family, Family | str | None):
        return f"family must be a Family or a built-in one's name, not {type(family).__name__}"
    return None


def choose_table(
    model_type: str | None, text_model_type: str | None, family: Family | str | None, prefix: str
) -> Table:
    """The user's rows, then the built-in ones. ``prefix`` is the language model's in Megatron."""
    if model_type not in built_in() and f"{model_type}_text" in built_in():
        text_model_type = f"{model_type}_text"  # some configs have no text_config
    is_multimodal = text_model_type not in (None, model_type)
    name = text_model_type if text_model_type in built_in() else model_type
    if isinstance(family, str):
        name = family
    if name and name not in built_in() and family is None:
        raise LayoutError(
            f"The model type {name!r} is none of {', '.join(sorted(built_in()))}. Pass "
            "family=Family(convert=...) with its converter, or Family(names=...). If its tensors "
            "have the names and the meanings of one of those, pass that name as family=."
        )
    base = built_in().get(name or "", DEFAULT)
    if is_multimodal and name in built_in():
        base = as_language_model(base, model_type or "")
    own = table_of(as_family(family), prefix)
    return own | base | own
