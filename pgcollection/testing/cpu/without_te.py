"""What Megatron's local layers lack, on any device, when Transformer Engine is not installed."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING
from unittest.mock import patch

import torch

from pgcollection.compat.imports import when_imported
from pgcollection.compat.intercept import intercept

if TYPE_CHECKING:
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.transformer_config import TransformerConfig

_HYBRID_SPECS = "megatron.core.models.hybrid.hybrid_layer_specs"


@contextmanager
def transformer_engine_stand_ins() -> Iterator[None]:
    """Make Megatron's models train, save and resume without it."""
    with ExitStack() as stack:
        if find_spec("transformer_engine") is None:
            _allow_sequence_parallel_norm(stack)
            _define_router_gemm(stack)
            _answer_inference_layer_check(stack)
            _allow_latent_attention(stack)
            _let_adam_resume(stack)
            stack.enter_context(when_imported(_HYBRID_SPECS, lambda: _use_local_layers(stack)))
        yield


def _allow_sequence_parallel_norm(stack: ExitStack) -> None:
    """The torch norm refuses sequence parallelism, yet needs only its gradients summed over TP."""
    try:
        wrapper = import_module("megatron.core.ops.norm.torch_norm").WrappedTorchNorm
    except ModuleNotFoundError:  # Before 0.21.
        wrapper = import_module("megatron.core.transformer.torch_norm").WrappedTorchNorm
    build = wrapper.__new__

    def build_marked(
        cls: type, config: TransformerConfig, *args: object, **kwargs: object
    ) -> object:
        accepted = copy.copy(config)
        accepted.sequence_parallel = False
        norm = build(cls, accepted, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    stack.enter_context(patch.object(wrapper, "__new__", staticmethod(build_marked)))


def _define_router_gemm(stack: ExitStack) -> None:
    """0.16 tests ``te_general_gemm is not None`` without having defined the name."""
    moe_utils = import_module("megatron.core.transformer.moe.moe_utils")
    if not hasattr(moe_utils, "te_general_gemm"):
        stack.enter_context(patch.object(moe_utils, "te_general_gemm", None, create=True))


def _answer_inference_layer_check(stack: ExitStack) -> None:
    """From 0.20, MTP asks ``isinstance`` about inference layers whose classes are then mocks."""
    mtp = import_module("megatron.core.transformer.multi_token_prediction")
    if hasattr(mtp, "is_inference_column_parallel_linear"):
        stack.enter_context(
            patch.object(mtp, "is_inference_column_parallel_linear", lambda _: False)
        )


def _allow_latent_attention(stack: ExitStack) -> None:
    """Its values are narrower than its keys, which the local attention cannot be told."""
    attention = import_module("megatron.core.transformer.dot_product_attention").DotProductAttention
    initialize = attention.__init__

    def with_channels(
        self: DotProductAttention,
        *args: object,
        k_channels: int = 0,
        v_channels: int = 0,
        **kwargs: object,
    ) -> None:
        initialize(self, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    stack.enter_context(patch.object(attention, "__init__", with_channels))
    latent = import_module("megatron.core.transformer.multi_latent_attention")
    stack.enter_context(patch.object(latent, "HAVE_TE", False))  # 0.16 mistakes its mocks for it.
    if not isinstance(getattr(latent, "QuantizedTensor", type), type):  # It asks `isinstance`.
        stack.enter_context(patch.object(latent, "QuantizedTensor", ()))


def _let_adam_resume(stack: ExitStack) -> None:
    """The distributed optimizer mishandles the ``step`` that torch's Adam keeps in each state."""
    module = import_module("megatron.core.optimizer.distrib_optimizer")
    if getattr(module, "HAVE_APEX_OR_TE", True):
        return

    def state_dict(proceed: Callable[..., object], self: DistributedOptimizer) -> object:
        """It asserts on a state that is still empty, as it is when a checkpoint is loaded."""
        if self.optimizer.state:
            return proceed(self)
        with patch.object(self.optimizer, "state", {None: {"step": torch.zeros(())}}):
            return proceed(self)

    def load_state_dict(
        proceed: Callable[..., object], self: DistributedOptimizer, *args: object, **kwargs: object
    ) -> None:
        """It gives all parameters one tensor, which Adam would then advance once for each.

        Before 0.21 it also overwrites that with zero, and copies into tensors that need gradients.
        """
        with torch.no_grad():
            proceed(self, *args, **kwargs)
        for group in self.optimizer.param_groups:
            for parameter in group["params"] if "step" in group else ():
                self.optimizer.state[parameter]["step"] = torch.tensor(float(group["step"]))

    stack.enter_context(intercept(module.DistributedOptimizer.state_dict, state_dict))
    stack.enter_context(intercept(module.DistributedOptimizer.load_state_dict, load_state_dict))


def _use_local_layers(stack: ExitStack) -> None:
    """``HybridModel`` has no local spec. Its layers are the halves of a GPT layer, which has."""
    layers = import_module(_HYBRID_SPECS).hybrid_stack_spec.submodules
    local_spec = import_module("megatron.core.models.gpt.gpt_layer_specs").get_gpt_layer_local_spec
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
            stack.enter_context(patch.object(layer, "submodules", half))
    norm = local_spec().submodules.input_layernorm
    linear = local_spec().submodules.self_attention.submodules.linear_qkv
    for mtp_layer in layers.mtp_block_spec.submodules.layer_specs:
        for part in vars(mtp_layer.submodules):
            if part.endswith(("norm", "_proj")):
                local_part = norm if part.endswith("norm") else linear
                stack.enter_context(patch.object(mtp_layer.submodules, part, local_part))
    if hasattr(layers, "final_norm"):
        stack.enter_context(patch.object(layers, "final_norm", norm))
    else:  # Before 0.21 the stack names the class itself.
        stack_module = import_module("megatron.core.models.hybrid.hybrid_block")
        stack.enter_context(patch.object(stack_module, "TENorm", norm))
