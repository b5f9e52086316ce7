"""A real Megatron GPT, small enough to train on a CPU: the model of the examples and tests.

    with megatron_on_cpu():                # also on a GPU, where it only fills in for a missing
        trainer = Trainer(pg_collection)   # Transformer Engine
        loss, grad_norm = trainer.step()

Given a collection, the trainer hands it to every part of Megatron. Given none, it leaves each part
to find its groups in ``parallel_state``, as most training scripts do today.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from pgcollection import get_global_memory_buffer

VOCABULARY = 64
SEQUENCE_LENGTH = 16
MICRO_BATCH_SIZE = 2
MICRO_BATCHES = 4


class Trainer:
    """Model, DDP, optimizer and data for this rank. ``overrides`` go to ``TransformerConfig``."""

    transformer_engine = False

    def __init__(
        self,
        pg_collection: ProcessGroupCollection | None = None,
        *,
        seed: int = 0,
        distributed_optimizer: bool = False,
        overlap: bool = False,
        dropout: float = 0.0,
        **overrides: Any,
    ) -> None:
        self.pg_collection = pg_collection
        self.groups = pg_collection or _groups_from_globals()
        if pg_collection is None:
            stages = parallel_state.get_virtual_pipeline_model_parallel_world_size()
            overrides.setdefault("virtual_pipeline_model_parallel_size", stages)
        get_global_memory_buffer()  # The layers need it, and no collection holds it.
        self.config = _transformer_config(self.groups, dropout, overrides)
        _seed(seed, self.groups)
        self.data = torch.Generator().manual_seed(1000 * seed + self.groups.dp.rank())

        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=distributed_optimizer,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap and distributed_optimizer,
            grad_reduce_in_fp32=True,
        )
        stages = self.config.virtual_pipeline_model_parallel_size
        self.model = [
            DistributedDataParallel(
                self.config, ddp_config, self._chunk(vp_stage), pg_collection=pg_collection
            )
            for vp_stage in (range(stages) if stages else [None])
        ]
        self.optimizer = self._optimizer(ddp_config)
        self.config.finalize_model_grads_func = finalize_model_grads
        self.config.grad_scale_func = self.optimizer.scale_loss
        if overlap:  # Gradients are reduced during the last micro-batch only.
            pauses = [chunk.no_sync for chunk in self.model]
            self.config.no_sync_func = pauses if stages else pauses[0]

    def step(self) -> tuple[float, float]:
        """Train on one batch. Return its loss and gradient norm, the same on every rank."""
        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = self._forward_backward([self._micro_batch() for _ in range(MICRO_BATCHES)])
        _, grad_norm, _ = self.optimizer.step()

        loss = torch.zeros(1, device="cuda") + sum(losses)  # Only the last stage has any.
        dist.all_reduce(loss, group=self.groups.pp)
        dist.all_reduce(loss, group=self.groups.dp)
        return loss.item() / (MICRO_BATCHES * self.groups.dp.size()), float(grad_norm)

    def _chunk(self, vp_stage: int | None) -> torch.nn.Module:
        config, pp = self.config, self.groups.pp
        place = {"vp_stage": vp_stage, "pp_rank": pp.rank()}
        place["use_transformer_engine"] = self.transformer_engine
        layers = get_gpt_decoder_block_spec(config, **place)
        mtp = get_gpt_mtp_block_spec(config, layers, **place) if config.mtp_num_layers else None
        position = (vp_stage or 0) * pp.size() + pp.rank()
        length = (config.virtual_pipeline_model_parallel_size or 1) * pp.size()
        model = GPTModel(
            config,
            layers,
            vocab_size=VOCABULARY,
            max_sequence_length=SEQUENCE_LENGTH,
            pre_process=position == 0,
            post_process=position == length - 1,
            share_embeddings_and_output_weights=True,
            position_embedding_type="rope",
            mtp_block_spec=mtp,
            pg_collection=self.pg_collection,
            vp_stage=vp_stage,
        ).cuda()
        return Float16Module(config, model) if config.bf16 else model

    def _optimizer(self, ddp_config: DistributedDataParallelConfig) -> Any:
        config = OptimizerConfig(
            lr=1e-2,
            bf16=self.config.bf16,
            params_dtype=self.config.params_dtype,
            use_distributed_optimizer=ddp_config.use_distributed_optimizer,
            overlap_param_gather=ddp_config.overlap_param_gather,
        )
        # The Gloo mirrors serve only checkpoints, and before 0.21 a collection cannot carry them.
        return get_megatron_optimizer(
            config, self.model, use_gloo_process_groups=False, pg_collection=self.pg_collection
        )

    def _micro_batch(self) -> torch.Tensor:
        """Rows that count upwards from a random token: easy enough to learn in a few steps."""
        starts = torch.randint(VOCABULARY, (MICRO_BATCH_SIZE, 1), generator=self.data)
        return ((starts + torch.arange(SEQUENCE_LENGTH + 1)) % VOCABULARY).cuda()

    def _forward_backward(self, batch: list[torch.Tensor]) -> list[torch.Tensor]:
        pp, stages = self.groups.pp, self.config.virtual_pipeline_model_parallel_size
        explicit = {}
        if self.pg_collection is not None:
            explicit["pg_collection"] = self.pg_collection
            explicit["p2p_communicator"] = P2PCommunicator(pp, self.config)
        losses: list[torch.Tensor] = get_forward_backward_func(pp.size(), stages)(
            forward_step_func=_forward,
            data_iterator=[iter(batch) for _ in self.model],
            model=self.model,
            num_microbatches=MICRO_BATCHES,
            seq_length=SEQUENCE_LENGTH,
            micro_batch_size=MICRO_BATCH_SIZE,
            **explicit,
        )
        return losses


def _forward(
    batch: Iterator[torch.Tensor], model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[..., Any]]:
    rows = next(batch)
    tokens, labels = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
    length = tokens.shape[1]
    positions = torch.arange(length, device=rows.device).expand_as(tokens)
    future = torch.ones(1, 1, length, length, device=rows.device).triu(1).bool()
    return model(tokens, positions, future, labels=labels), _mean_loss


def _mean_loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    loss = token_losses.float().mean()
    return loss, loss.detach().clone()  # The schedule scales the first in place.


def _groups_from_globals() -> ProcessGroupCollection:
    return ProcessGroupCollection(
        tp=parallel_state.get_tensor_model_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        dp=parallel_state.get_data_parallel_group(),
        ep=parallel_state.get_expert_model_parallel_group(),
        expt_tp=parallel_state.get_expert_tensor_parallel_group(),
    )


def _transformer_config(
    groups: ProcessGroupCollection, dropout: float, overrides: dict[str, Any]
) -> TransformerConfig:
    dtype = torch.bfloat16 if overrides.get("bf16") else torch.float32
    stages = groups.pp.size() * (overrides.get("virtual_pipeline_model_parallel_size") or 1)
    settings = {
        "num_layers": max(2, stages),
        "hidden_size": 32,
        "num_attention_heads": 4,
        "hidden_dropout": dropout,
        "attention_dropout": dropout,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "tensor_model_parallel_size": groups.tp.size(),
        "pipeline_model_parallel_size": groups.pp.size(),
        "context_parallel_size": groups.cp.size(),
        "expert_model_parallel_size": groups.ep.size(),
        "expert_tensor_parallel_size": groups.expt_tp.size(),
    }
    if overrides.get("virtual_pipeline_model_parallel_size"):
        # With two stages, batched sends mix up activations and gradients before 0.20.
        settings |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    if overrides.get("num_moe_experts"):
        settings |= {
            "add_bias_linear": False,
            "moe_token_dispatcher_type": "alltoall",
            "moe_aux_loss_coeff": 0.01,
            "sequence_parallel": groups.tp.size() > 1,  # Megatron requires it of MoE with TP.
        }
    return TransformerConfig(**settings | overrides)


def _seed(seed: int, groups: ProcessGroupCollection) -> None:
    """Seed from this grid's ranks. Left to itself, Megatron would take them from the globals."""
    ranks = {
        "tp_rank": groups.tp.rank(),
        "ep_rank": groups.ep.rank(),
        "etp_rank": groups.expt_tp.rank(),
        "gtp_remat_rank": 0,
        "egtp_remat_rank": 0,
        "gtp_remat_world_size": 1,
        "egtp_remat_world_size": 1,
    }
    known = inspect.signature(model_parallel_cuda_manual_seed).parameters  # GTP came in 0.19.
    seed += 100 * groups.pp.rank()
    torch.manual_seed(seed)
    model_parallel_cuda_manual_seed(seed, **{name: ranks[name] for name in ranks if name in known})
