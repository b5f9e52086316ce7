"""Written weights stay in Transformer Engine's FP8 copies and optimizers. It needs a Hopper GPU.

    PYTHONPATH=.:examples benchmarks/one_gpu.sh 2 tests/sync/written_with_te.py [CASE...]

Each case also runs without `make_stay`, to show that the old weights would otherwise come back.
"""

import sys
import traceback
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.enums import AttnBackend

import tiny_gpt
from pgcollection import build_process_group_collection, use_process_groups
from pgcollection.sync import WeightSync, export_weights, import_weights, written
from tests.sync.ranks import shared_folder

LLAMA = {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False}
LLAMA |= {"activation_func": torch.nn.functional.silu, "hidden_size": 256, "bf16": True}
LLAMA |= {"ffn_hidden_size": 512, "init_method_std": 0.1, "attention_backend": AttnBackend.unfused}
EXPERTS = {"num_moe_experts": 2, "moe_grouped_gemm": True}
PRECISION_AWARE = {"use_precision_aware_optimizer": True}
FP16_MAINS = {"main_params_dtype": torch.float16, "store_param_remainders": False}
OFFLOADED = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}


def fp8(recipe):
    return {"fp8": "e4m3", "fp8_recipe": recipe}


def trainer(groups, seed, optimizer=(), distributed=True, **options):
    """tiny_gpt's, with Transformer Engine's layers and these options for the optimizer."""

    def layers(config, **place):
        return get_gpt_decoder_block_spec(config, **place | {"use_transformer_engine": True})

    def with_options(build, **own):
        return lambda **given: build(**given | own)

    own = {"lr": 1e-5, "fp8_recipe": options.get("fp8_recipe"), **dict(optimizer)}
    gather = {"fp8_param_gather": options.get("fp8_param", False)}
    with patch.multiple(
        tiny_gpt,
        get_gpt_decoder_block_spec=layers,
        OptimizerConfig=with_options(tiny_gpt.OptimizerConfig, **own),
        DistributedDataParallelConfig=with_options(
            tiny_gpt.DistributedDataParallelConfig, **gather
        ),
    ):
        return tiny_gpt.Trainer(
            groups, seed=seed, distributed_optimizer=distributed, **LLAMA | options
        )


def by_sync(source, target, groups):
    sides = {"source_groups": groups, "target_groups": groups}
    sync = WeightSync(source=source.model, target=target.model, **sides)
    sync.run()
    sync.close()


def by_import(source, target, groups):
    config = {"model_type": "mixtral" if source.config.num_moe_experts else "llama"}
    weights = export_weights(source.model, groups, config=config)
    with shared_folder() as folder:
        weights.save(folder)
        import_weights(target.model, groups, folder)
    weights.close()


def distance(ours, theirs):
    return ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()


@torch.no_grad()
def logits(trainer):
    tokens = torch.arange(128, device="cuda").view(4, 32) % tiny_gpt.VOCABULARY
    return trainer.model[0](tokens, None, None)


def matrices(trainer):
    return torch.cat([p.float().flatten() for p in trainer.model[0].parameters() if p.ndim > 1])


def between_forward_passes(groups, write, **options):
    source, target = (trainer(groups, seed, **options) for seed in (1, 2))
    for _ in range(3):  # delayed scaling settles
        expected, _ = logits(source), logits(target)
    write(source, target, groups)
    flags = [getattr(module, "is_first_microbatch", False) for module in target.model[0].modules()]
    assert not any(flags), "the next backward pass would overwrite the gradients so far"
    return distance(logits(target), expected)


def between_steps(groups, write, **options):
    source, target = (trainer(groups, seed, **options) for seed in (1, 2))
    target.step()
    write(source, target, groups)
    target.step()
    target.step()
    return distance(matrices(target), matrices(source))


CASES = {
    "delayed": partial(between_forward_passes, **fp8("delayed")),
    "tensorwise": partial(between_forward_passes, **fp8("tensorwise")),
    "blockwise": partial(between_forward_passes, **fp8("blockwise")),
    "blockwise-experts": partial(between_forward_passes, **fp8("blockwise"), **EXPERTS),
    "plain": partial(between_steps, distributed=False),
    "distributed": partial(between_steps, **EXPERTS),
    "remainders": partial(between_steps, optimizer=PRECISION_AWARE),
    "fp16-mains": partial(between_steps, optimizer=PRECISION_AWARE | FP16_MAINS),
    "offloaded": partial(between_steps, optimizer=PRECISION_AWARE | OFFLOADED),
    "fp8-param": partial(between_steps, **fp8("blockwise"), fp8_param=True),
    "fp8-param-aware": partial(
        between_steps, optimizer=PRECISION_AWARE, **fp8("blockwise"), fp8_param=True
    ),
}


def check(case, groups):
    without = patch.multiple(written, _requantise=lambda _: None, _update_optimizers=lambda _: None)
    distances = []
    for write, context in (
        (by_sync, nullcontext()),
        (by_import, nullcontext()),
        (by_sync, without),
    ):
        with context:
            distances.append(CASES[case](groups, write))
    synced, imported, stale = distances
    print(f"{case}: synced {synced:.4f}, imported {imported:.4f}, without {stale:.4f}", flush=True)
    assert max(synced, imported) < 0.2
    # Remainders are only the bits that bf16 lacks, so stale ones are a rounding error.
    assert stale > 0.5 or case == "remainders"


def main():
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    groups, extras = build_process_group_collection()
    failed = []
    with use_process_groups(groups, extras):
        for case in sys.argv[1:] or CASES:
            try:
                check(case, groups)
            except Exception:
                traceback.print_exc()
                failed.append(case)
    dist.destroy_process_group()
    sys.exit(f"failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
