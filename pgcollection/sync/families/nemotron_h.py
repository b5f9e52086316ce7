"""Nemotron-H. Each layer is a norm and one mixer: Mamba, attention, an MLP or experts."""

from pgcollection.sync.families.deepseek_v3 import ROUTER, SIGMOID
from pgcollection.sync.families.llama import ATTENTION, COMMON
from pgcollection.sync.model_type import always, linears, names, reads

_MAMBA = "in_proj.weight conv1d.weight conv1d.bias dt_bias A_log D norm.weight out_proj.weight"
_MLP = linears({"up_proj": "linear_fc1", "down_proj": "linear_fc2"})
_MIXTURE = (
    _MLP.under("experts.*.", "experts.*.")
    | _MLP.under("shared_experts.", "shared_experts.")
    | linears({name: name for name in ("fc1_latent_proj", "fc2_latent_proj")})
    | names({"experts.up_proj": "experts.*.linear_fc1.weight"})
    | names({"experts.down_proj": "experts.*.linear_fc2.weight"})
    | names({"gate.weight": "router.weight", "gate.e_score_correction_bias": "router.expert_bias"})
)
_LAYER = (
    names({"norm.weight": "input_layernorm.weight"})
    | names({name: name for name in _MAMBA.split()}).under("mixer.", "mixer.")
    | ATTENTION.under("mixer.", "self_attention.")
    | (_MLP | _MIXTURE).under("mixer.", "mlp.")
)
_BODY = _LAYER.under("layers.*.", "decoder.layers.*.")
_BODY |= names({"embeddings.weight": "embedding.word_embeddings.weight"})
_BODY |= names({"norm_f.weight": "decoder.final_layernorm.weight"})
_HEAD = names({"lm_head.weight": "output_layer.weight"})
_SETTINGS = (
    reads("hybrid_override_pattern moe_shared_expert_intermediate_size moe_latent_size mlp_bias")
    | reads("mamba_num_heads mamba_head_dim ssm_state_size n_groups conv_kernel")
    | reads(mlp_hidden_act="relu2", head_dim=128, layer_norm_epsilon=1e-5)
    | always(position_embedding_type="none", gated_linear_unit=False)
)
_NAMES = _BODY.under("backbone.") | _BODY.under("model.") | _HEAD

FAMILIES = {"nemotron_h": _NAMES | COMMON | ROUTER | SIGMOID | _SETTINGS}
