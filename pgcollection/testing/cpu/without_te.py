"""What Megatron's local layers lack, on any device, when Transformer Engine is not installed."""

import copy
import dataclasses
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from pgcollection.compat.patches import Feature, Handler, Target, replace_attribute

FEATURE = Feature("megatron_on_cpu")
_LAYERS, _HYBRID = "megatron.core.transformer", "megatron.core.models.hybrid"
_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_HYBRID_NORM = FEATURE.needs(f"{_HYBRID}.hybrid_block:TENorm", releases=">=0.18,<0.21")

# Where an import fails, Megatron leaves mocks and gaps that its own code then trips over.
FEATURE.replaces(f"{_LAYERS}.multi_latent_attention:HAVE_TE", False)
FEATURE.replaces(f"{_LAYERS}.multi_latent_attention:QuantizedTensor", (), ">=0.21")
_IS_INFERENCE_LINEAR = f"{_LAYERS}.multi_token_prediction:is_inference_column_parallel_linear"
FEATURE.replaces(_IS_INFERENCE_LINEAR, lambda layer: False, ">=0.21")


@FEATURE.patches(f"{_LAYERS}.moe.moe_utils:RouterGatingLinearFunction")
def _have_no_router_gemm(target: Target) -> AbstractContextManager[object]:
    """It compares this name with None."""
    return replace_attribute(target.locate()[0], "te_general_gemm", None)


@FEATURE.intercepts(
    "megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__",
    f"{_LAYERS}.torch_norm:WrappedTorchNorm.__new__",
)
def _new_norm(proceed: Handler, cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
    """The torch norm refuses sequence parallelism, yet needs only its gradients summed over TP."""
    accepted = copy.copy(config)
    accepted.sequence_parallel = False
    norm = proceed(cls, accepted, *args, **kwargs)
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return norm


@FEATURE.intercepts(f"{_LAYERS}.dot_product_attention:DotProductAttention.__init__")
def _new_attention(proceed: Handler, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """The local attention knows neither context parallelism nor latent attention's widths."""
    kwargs.pop("k_channels", None)
    v_channels = kwargs.pop("v_channels", None)
    is_causal = getattr(kwargs.get("attn_mask_type"), "name", None) == "causal"
    if config.context_parallel_size == 1 or not is_causal:
        proceed(self, config, *args, **kwargs)
    else:
        whole = copy.copy(config)
        whole.context_parallel_size = 1
        proceed(self, whole, *args, **kwargs)
        self.forward = _over_the_whole_sequence(self.forward, self.pg_collection.cp)
    if v_channels:
        self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition


def _over_the_whole_sequence(forward: Handler, cp: Any) -> Handler:
    """Gather the sequence, attend causally, and keep this rank's part."""
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather

    def attend(query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any) -> Any:
        # To balance causal work, rank r holds the r-th chunk from the front and that from the back.
        chunks = torch.arange(len(query) * cp.size(), device=query.device).view(2 * cp.size(), -1)
        positions = [torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(cp.size())]
        in_order = torch.cat(positions).argsort()
        whole = [gather(part, group=cp)[in_order] for part in (query, key, value)]
        return forward(*whole, None, **kwargs)[positions[cp.rank()]]

    return attend


def _has_torch_adam(optimizer: Any) -> bool:
    """The distributed optimizer mishandles the ``step`` that torch's Adam keeps in each state."""
    return isinstance(getattr(optimizer, "optimizer", None), torch.optim.Adam | torch.optim.AdamW)


@FEATURE.intercepts(f"{_OPTIMIZER}.state_dict")
def _optimizer_state(proceed: Handler, self: Any) -> object:
    """It asserts on a state that is still empty, as it is when a checkpoint is loaded."""
    if not _has_torch_adam(self) or self.optimizer.state:
        return proceed(self)
    with replace_attribute(self.optimizer, "state", {None: {"step": torch.zeros(())}}):
        return proceed(self)


@FEATURE.intercepts(f"{_OPTIMIZER}.load_state_dict")
def _load_optimizer_state(proceed: Handler, self: Any, *args: Any, **kwargs: Any) -> None:
    """It gives all parameters one ``step``, which Adam would then advance once for each.

    Before 0.21 it also overwrites that with zero, and copies into tensors that need gradients.
    """
    with torch.no_grad():
        proceed(self, *args, **kwargs)
    if not _has_torch_adam(self):
        return
    for group in self.optimizer.param_groups:
        for parameter in group["params"] if "step" in group else ():
            self.optimizer.state[parameter]["step"] = torch.tensor(float(group["step"]))


@FEATURE.patches(f"{_HYBRID}.hybrid_layer_specs:hybrid_stack_spec", releases=">=0.18")
def _use_local_layers(spec: Target) -> ExitStack:
    """``HybridModel`` has no local spec. Its layers are the halves of a GPT layer, which has."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec as local_spec

    layers, stack = spec.get().submodules, ExitStack()
    attention = ("input_layernorm", "self_attention", "self_attn_bda")
    mlp = ("pre_mlp_layernorm", "mlp", "mlp_bda")
    halves = {
        "attention_layer": (local_spec(), attention),
        "mla_layer": (local_spec(multi_latent_attention=True), attention),
        "mlp_layer": (local_spec(), mlp),
        "moe_layer": (local_spec(num_experts=1), mlp),  # The config says how many there are.
    }
    for name, (gpt_layer, parts) in halves.items():
        if layer := getattr(layers, name, None):
            local = {part: getattr(gpt_layer.submodules, part) for part in parts}
            half = dataclasses.replace(layer.submodules, **local)
            stack.enter_context(replace_attribute(layer, "submodules", half))
    norm = local_spec().submodules.input_layernorm
    linear = local_spec().submodules.self_attention.submodules.linear_qkv
    for mtp_layer in layers.mtp_block_spec.submodules.layer_specs:
        for part in vars(mtp_layer.submodules):
            if part.endswith(("norm", "_proj")):
                local_part = norm if part.endswith("norm") else linear
                stack.enter_context(replace_attribute(mtp_layer.submodules, part, local_part))
    if hasattr(layers, "final_norm"):
        stack.enter_context(replace_attribute(layers, "final_norm", norm))
    else:
        stack.enter_context(_HYBRID_NORM.replace(norm))
    return stack
