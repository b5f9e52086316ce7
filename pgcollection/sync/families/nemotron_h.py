"""Nemotron-H. Each layer is a norm and one mixer: Mamba, attention, an MLP or experts."""

from pgcollection.sync.families.llama import ATTENTION
from pgcollection.sync.family import Names, Table, linears, table

_MAMBA = ("in_proj.weight", "conv1d.weight", "conv1d.bias", "dt_bias", "A_log", "D", "norm.weight")


def _mlp(hugging_face: str, megatron: str) -> Table:
    up, down = f"{megatron}.linear_fc1", f"{megatron}.linear_fc2"
    return linears({f"{hugging_face}.up_proj": up, f"{hugging_face}.down_proj": down})


_LAYER: Names = {
    "norm.weight": "input_layernorm.weight",
    **{f"mixer.{name}": f"mixer.{name}" for name in (*_MAMBA, "out_proj.weight")},
    **{name.replace("self_attn.", "mixer."): row for name, row in ATTENTION.items()},
    **_mlp("mixer", "mlp"),
    **_mlp("mixer.experts.*", "mlp.experts.*"),
    **_mlp("mixer.shared_experts", "mlp.shared_experts"),
    **linears({f"mixer.{name}": f"mlp.{name}" for name in ("fc1_latent_proj", "fc2_latent_proj")}),
    "mixer.experts.up_proj": "mlp.experts.*.linear_fc1.weight",
    "mixer.experts.down_proj": "mlp.experts.*.linear_fc2.weight",
    "mixer.gate.weight": "mlp.router.weight",
    "mixer.gate.e_score_correction_bias": "mlp.router.expert_bias",
}
_BODY: Names = {
    "embeddings.weight": "embedding.word_embeddings.weight",
    "norm_f.weight": "decoder.final_layernorm.weight",
    **table(_LAYER, "layers.*.", "decoder.layers.*."),
}
_HEAD = table({"lm_head.weight": "output_layer.weight"})

FAMILIES = {"nemotron_h": table(_BODY, "backbone.") | table(_BODY, "model.") | _HEAD}
