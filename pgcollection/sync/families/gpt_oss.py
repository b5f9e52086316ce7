"""gpt-oss. One tensor holds all experts, as [input, output], with gate and up alternating."""

from pgcollection.sync.families.llama import ATTENTION, NORMS, OUTSIDE_LAYERS
from pgcollection.sync.family import Form, Names, in_layers, linears, stored

_FC1, _FC2 = "mlp.experts.*.linear_fc1", "mlp.experts.*.linear_fc2"
_LAYER: Names = {
    "self_attn.sinks": "self_attention.core_attention.softmax_offset",
    **linears({"mlp.router": "mlp.router"}),
    "mlp.experts.gate_up_proj": stored(Form.TRANSPOSED | Form.INTERLEAVED, f"{_FC1}.weight"),
    "mlp.experts.gate_up_proj_bias": stored(Form.INTERLEAVED, f"{_FC1}.bias"),
    "mlp.experts.down_proj": stored(Form.TRANSPOSED, f"{_FC2}.weight"),
    "mlp.experts.down_proj_bias": f"{_FC2}.bias",
}

FAMILIES = {"gpt_oss": OUTSIDE_LAYERS | in_layers({**NORMS, **ATTENTION, **_LAYER})}
