"""The language model of a multimodal one has its own family's names, under a prefix."""

import re

from pgcollection.sync.families.qwen import QWEN2, QWEN3, QWEN3_MOE, STACKED_EXPERTS
from pgcollection.sync.family import Form, Row, Table, table

# Checkpoints from before transformers settled on `model.language_model.`.
_WITHOUT_PREFIX = ("qwen2_vl", "qwen2_5_vl")
_UNDER_LANGUAGE_MODEL = (
    *("aya_vision", "gemma3", "internvl", "kimi_k25", "llava", "llava_next", "llava_next_video"),
    *("llava_onevision", "mistral3", "paligemma", "qwen2_audio", "vipllava", "voxtral"),
)
_STACKED_ON_DISK = {
    "qwen3_5_moe": Form.STACKED_ON_DISK,
    "qwen3_vl_moe": Form.STACKED_ON_DISK | Form.TURNED_ON_DISK,
}


def as_language_model(rows: Table, model_type: str) -> Table:
    """The rows under each prefix that is in use, with that of this type's checkpoints first."""
    if forms := _STACKED_ON_DISK.get(model_type):
        stacks = {name: Row(row.weights, forms) for name, row in STACKED_EXPERTS.items()}
        rows = stacks | rows | stacks
    live = {}
    for name, row in rows.items():
        live[re.sub(r"^model\.", "model.language_model.", name)] = row
    outside = table(rows, hugging_face="language_model.")
    if model_type in _WITHOUT_PREFIX:
        return rows | live | outside
    if model_type in _UNDER_LANGUAGE_MODEL:
        return outside | live | rows
    return live | outside | rows


FAMILIES = {
    "qwen2_vl_text": QWEN2,
    "qwen2_5_vl_text": QWEN2,
    "qwen3_vl_text": QWEN3,
    "qwen3_vl_moe_text": QWEN3_MOE,
}
