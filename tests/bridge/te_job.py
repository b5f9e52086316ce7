"""Stock Megatron against ours, with Transformer Engine on 4 NCCL ranks.

Arguments: the seconds to allow, then the cases.
"""

import faulthandler
import sys

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer.cuda_graphs import CudaGraphManager, _CudagraphGlobalRecord
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

import tiny_gpt
from pgcollection import (
    GridError,
    build_process_group_collection,
    check_replicas,
    destroy_process_group_collection,
    patch_megatron,
    use_process_groups,
    validate_process_groups,
)

tiny_gpt.VOCABULARY, tiny_gpt.SEQUENCE_LENGTH = 256, 256
tiny_gpt.MICRO_BATCHES, STEPS = 2, 3
TP2, PP2 = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
DELAYED = {"fp8": "hybrid", "fp8_amax_history_len": 16}
GRAPHS = {"cuda_graph_impl": "local", "use_te_rng_tracker": True}
MODELS = {
    "tp-sp": (TP2, {"sequence_parallel": True, "distributed_optimizer": True, "overlap": True}),
    "cp": (TP2 | {"context_parallel_size": 2}, {}),
    "pp-experts": (
        PP2 | {"expert_model_parallel_size": 2},
        {"num_moe_experts": 4, "moe_grouped_gemm": True},
    ),
    "delayed-pp": (PP2, DELAYED),
    "delayed-tp": (TP2, DELAYED | {"recompute_granularity": "full", "recompute_method": "uniform"}),
    "blockwise": (TP2, {"fp8": "e4m3", "fp8_recipe": "blockwise"}),
    "graphs": ({}, GRAPHS),
    "graphs-deeper": ({}, GRAPHS | {"num_layers": 3}),
}


class Trainer(tiny_gpt.Trainer):
    transformer_engine = True

    def __init__(self, *groups, **settings):
        if settings.get("use_te_rng_tracker"):
            initialize_rng_tracker(use_te_rng_tracker=True, force_reset=True)
        if "recompute_method" in settings:
            settings["recompute_num_layers"] = 1
        super().__init__(*groups, bf16=True, hidden_size=256, **settings)
        self.history = []

    def step(self):
        self.history += super().step()

    def outcome(self):
        """The losses and norms, and what delayed scaling has recorded of one layer."""
        layer = self.model[0].module.module.decoder.layers[0]
        meta = layer.self_attention.linear_proj.fp8_meta
        states = [meta.get(f"scaling_{way}") for way in ("fwd", "bwd")]
        amaxes = [s.amax_history[:, 0].tolist() for s in states if hasattr(s, "amax_history")]
        return [*self.history, *(amax for history in amaxes for amax in history)]


def forward(batch, model):
    """As tiny_gpt's, with this rank's two pieces of the sequence."""
    rows, cp = next(batch), model.module.module.pg_collection.cp
    positions = torch.arange(rows.shape[1] - 1, device="cuda")
    pieces = positions.chunk(2 * cp.size())
    own = torch.cat([pieces[cp.rank()], pieces[-1 - cp.rank()]])
    tokens, labels = rows[:, own], rows[:, own + 1]
    return model(tokens, own.expand_as(tokens), None, labels=labels), tiny_gpt._mean_loss


tiny_gpt._forward = forward


def on_stock(name, train=lambda trainer: trainer.step()):
    grid, settings = MODELS[name]
    parallel_state.destroy_global_memory_buffer()
    parallel_state.initialize_model_parallel(**grid)
    trainer = Trainer(**settings)
    for _ in range(STEPS):
        train(trainer)
    outcome = trainer.outcome()
    assert _CudagraphGlobalRecord.cudagraph_created == ("cuda_graph_impl" in settings)
    parallel_state.destroy_model_parallel()
    CudaGraphManager.global_capture_stream = None  # As in a new process. Stock would keep it.
    return outcome


def build(name):
    return build_process_group_collection(**MODELS[name][0], share_communicators=True)


def assert_same(trainer, expected):
    assert trainer.outcome() == pytest.approx(expected, rel=1e-5), (trainer.outcome(), expected)
    if trainer.config.cuda_graph_impl == "local":
        layer = trainer.model[0].module.module.decoder.layers[0]
        assert layer.cudagraph_manager.cudagraph_runners[0].cudagraph_created


def in_blocks(names, expected):
    grids, trainers = [build(name) for name in names], []
    for name, grid in zip(names, grids, strict=True):
        with use_process_groups(*grid):
            trainers.append(Trainer(**MODELS[name][1]))
    for _ in range(STEPS):
        for trainer, grid in zip(trainers, grids, strict=True):
            with use_process_groups(*grid):
                trainer.step()
    for trainer, grid, outcome in zip(trainers, grids, expected, strict=True):
        assert_same(trainer, outcome)
        check_replicas(trainer.model, grid[0])
        destroy_process_group_collection(*grid)


def on_own_collections(names, expected, first_is_global=False):
    with patch_megatron(share_communicators=True):
        grids, trainers = [], []
        for name in names:
            if first_is_global and not grids:
                grids.append((parallel_state.initialize_model_parallel(**MODELS[name][0]), None))
            else:
                grids.append(build(name))
            trainers.append(Trainer(grids[-1][0], **MODELS[name][1]))
        for _ in range(STEPS):
            for trainer in trainers:
                trainer.step()
        for trainer, grid, outcome in zip(trainers, grids, expected, strict=True):
            assert_same(trainer, outcome)
            destroy_process_group_collection(*grid)
        parallel_state.destroy_model_parallel()


def compare(*names):
    """One model alone, or several in turns. Each way also follows a destroyed grid."""
    expected = [on_stock(name) for name in names]
    in_blocks(names, expected)
    on_own_collections(names, expected)
    if len(names) > 1:
        on_own_collections(names, expected, first_is_global=True)
    assert not FP8GlobalStateManager.quantization_state.global_amax_buffer


def own_backward():
    """No schedule: the user calls the model, and then backward, which recomputes on a thread."""

    def train(trainer):
        losses, loss_of = forward(iter([trainer._micro_batch()]), trainer.model[0])
        loss, _ = loss_of(losses)
        loss.backward()
        trainer.history.append(loss.item())

    expected = on_stock("delayed-tp", train)
    with patch_megatron():
        grid = build("delayed-tp")
        trainer = Trainer(grid[0], **MODELS["delayed-tp"][1])
        for _ in range(STEPS):
            train(trainer)
    assert_same(trainer, expected)
    stages = build("delayed-pp")
    with use_process_groups(*stages):
        config = Trainer(**DELAYED).config
    with pytest.raises(GridError, match="amax over ranks 0-3"):
        validate_process_groups(stages[0], config)


def mxfp8_check():
    """After a step, the buffer from which MXFP8 parameters are gathered holds gradients."""
    grid = build_process_group_collection()
    with use_process_groups(*grid):
        trainer = Trainer()
        vars(trainer.config).update(fp8="e4m3", fp8_recipe="mxfp8", fp8_param=True)
        options = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            overlap_grad_reduce=True,
            overlap_param_gather=True,
            fp8_param_gather=True,
            reuse_grad_buf_for_mxfp8_param_ag=True,
        )
        model = DistributedDataParallel(trainer.config, options, trainer._chunk(None))
        weight = model.module.module.decoder.layers[0].mlp.linear_fc1.weight
        assert "MXFP8" in type(weight).__name__
        before = weight._rowwise_data.clone()
        weight.main_grad.fill_(3)
        try:
            check_replicas(model, grid[0])
        except GridError as error:  # Hopper holds such weights, but cannot read their values.
            assert "MXFP8 Dequantization is NOT supported" in str(error)
        assert weight._rowwise_data.equal(before)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(float(sys.argv[1]), exit=True)
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    for case in sys.argv[2:]:
        if case in globals():
            globals()[case]()
        else:
            compare(*case.split("+"))
        dist.barrier()
        print(f"passed {case}\n", end="", flush=True)
    dist.destroy_process_group()
