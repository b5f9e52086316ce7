"""Layers that the families need, and that stock Megatron lacks or cannot build on a CPU.

GatedDeltaNet and Mamba are Megatron's own. Only their GPU kernels are replaced, by plain torch.
"""

import dataclasses
import importlib
import sys
from types import ModuleType

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

_LOCAL = get_gpt_layer_local_spec(normalization="RMSNorm").submodules


class ZeroCenteredNorm(torch.nn.Module):
    """Transformer Engine's, for which Megatron has no local counterpart."""

    def __init__(self, size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size, device="cuda"))

    def forward(self, hidden):
        return F.rms_norm(hidden, self.weight.shape, 1 + self.weight, eps=1e-6)


def center_norms(model):
    model.config.layernorm_zero_centered_gamma = True
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.RMSNorm):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, ZeroCenteredNorm(len(module.weight)))


def as_gemma(model, closing_norms=True):
    """What Megatron-Bridge's Gemma adds to a GPTModel."""
    if model.pre_process:
        model.embedding.register_forward_hook(lambda _, __, hidden: hidden * 32**0.5)
    for layer in model.decoder.layers if closing_norms else ():
        for linear in (layer.self_attention.linear_proj, layer.mlp.linear_fc2):
            linear.post_layernorm = ZeroCenteredNorm(32)
            linear.register_forward_hook(lambda m, _, out: (m.post_layernorm(out[0]), out[1]))


def as_glm4(model):
    """The closing norms that slime's Megatron adds to each layer."""
    for layer in model.decoder.layers:
        for name, block in (("self_attn", layer.self_attention), ("mlp", layer.mlp)):
            norm = torch.nn.RMSNorm(32, eps=1e-6).cuda()
            layer.add_module(f"post_{name}_layernorm", norm)
            block.register_forward_hook(lambda _, __, out, norm=norm: (norm(out[0]), out[1]))


def add_kv_norms(model):
    """The local spec has both the Q and the KV norm, or neither."""
    for layer in model.decoder.layers:
        layer.self_attention.kv_layernorm = torch.nn.RMSNorm(8, eps=1e-6).cuda()


class NormOverHeads(torch.nn.Module):
    """A QK norm across all heads, sharded as in Megatron-Bridge's MiniMax-M2."""

    def __init__(self, size, group):
        super().__init__()
        self.size, self.tp_group = size, group
        self.weight = torch.nn.Parameter(torch.ones(size // group.size(), device="cuda"))
        self.weight.tensor_model_parallel = True

    def forward(self, heads):
        flat = heads.flatten(-2)
        squares = flat.square().sum(-1, keepdim=True)
        dist.all_reduce(squares, group=self.tp_group)
        return (flat * (squares / self.size + 1e-6).rsqrt() * self.weight).view(heads.shape)

    def sharded_state_dict(self, prefix, sharded_offsets, metadata):
        own = {"weight": self.weight}
        return make_sharded_tensors_for_checkpoint(
            own, prefix, {"weight": 0}, sharded_offsets, tp_group=self.tp_group
        )


def norm_over_heads(model):
    for layer in model.decoder.layers:
        layer.self_attention.q_layernorm = NormOverHeads(32, model.pg_collection.tp)
        layer.self_attention.k_layernorm = NormOverHeads(8, model.pg_collection.tp)


DELTA_NET_SIZES = {
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
#: For `Grid.with_gpt`: the first of two layers has linear attention.
DELTA_NET = DELTA_NET_SIZES | {
    "experimental_attention_variant": "gated_delta_net",
    "linear_attention_freq": 2,
    "deterministic_mode": True,
}
if hasattr(TransformerConfig, "gdn_kernel_backend"):
    DELTA_NET["gdn_kernel_backend"] = "torch"


def allow_delta_net():
    module = sys.modules.get(f"{gated_delta_net.__name__}.common", gated_delta_net)
    module.HAVE_FLA = True
    module.l2norm = lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def with_delta_net(layer):
    """Megatron's own spec for it is made of Transformer Engine's layers."""
    parts = gated_delta_net.GatedDeltaNetSubmodules(
        in_proj=ColumnParallelLinear, out_norm=_LOCAL.input_layernorm, out_proj=RowParallelLinear
    )
    attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=parts)
    submodules = dataclasses.replace(layer.submodules, self_attention=attention)
    return dataclasses.replace(layer, submodules=submodules)


class _GroupNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, norm_before_gate, **placement):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(size, **placement))

    def forward(self, hidden):
        groups = hidden.unflatten(-1, (-1, self.group_size))
        return F.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2) * self.weight


def _scan(zxbcdt, conv_weight, conv_bias, dt_bias, A, D, headdim, ngroups, **_):
    """mamba_ssm's fused convolution and scan, one position after another."""
    inner, length = len(A) * headdim, zxbcdt.shape[1]
    z, xbc, dt = zxbcdt.split([inner, len(conv_bias), len(A)], -1)
    xbc = F.conv1d(xbc.mT, conv_weight[:, None], conv_bias, padding=3, groups=len(conv_bias))
    xbc = F.silu(xbc[..., :length].mT)
    x, dt = xbc[..., :inner].unflatten(-1, (-1, headdim)), F.softplus(dt + dt_bias)
    b, c = (
        part.unflatten(-1, (ngroups, -1)).repeat_interleave(len(A) // ngroups, -2)
        for part in xbc[..., inner:].chunk(2, -1)
    )
    state, outputs = 0, []
    for t in range(length):
        step = dt[:, t, :, None, None]
        state = (
            state * (step * A[:, None, None]).exp() + step * x[:, t, ..., None] * b[:, t, :, None]
        )
        outputs.append((state * c[:, t, :, None]).sum(-1) + D[:, None] * x[:, t])
    return torch.stack(outputs, 1).flatten(-2) * F.silu(z)


def mamba_layer():
    """Call it on a rank: it imports Megatron's mixer again, this time with kernels."""
    kernels = ModuleType("mamba_ssm")
    kernels.RMSNorm = _GroupNorm
    kernels.mamba_split_conv1d_scan_combined = kernels.mamba_chunk_scan_combined = _scan
    for name in ("layernorm_gated", "ssd_combined"):
        sys.modules[f"mamba_ssm.ops.triton.{name}"] = kernels
    mixer = importlib.reload(importlib.import_module("megatron.core.ssm.mamba_mixer"))
    layer = importlib.import_module("megatron.core.ssm.mamba_layer")
    linears = mixer.MambaMixerSubmodules(in_proj=ColumnParallelLinear, out_proj=RowParallelLinear)
    parts = layer.MambaLayerSubmodules(
        norm=_LOCAL.input_layernorm,
        mixer=ModuleSpec(mixer.MambaMixer, submodules=linears),
        mamba_bda=get_bias_dropout_add,
    )
    return ModuleSpec(layer.MambaLayer, submodules=parts)
