"""`preflight --shrink`, on what Megatron's own parser makes of a recipe."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from pgcollection.diagnose.preflight.shrink import shrink
from tests.diagnose.hang_tools import command, preflight, verdicts

HAS_TRAINING = find_spec("megatron.training") is not None
needs_training = pytest.mark.skipif(not HAS_TRAINING, reason="this wheel lacks megatron.training")
EXAMPLES = Path(__file__).parents[3] / "examples"

LARGE = """
    --num-layers 4 --hidden-size 8192 --num-attention-heads 64 --group-query-attention
    --num-query-groups 8 --seq-length 8192 --max-position-embeddings 8192 --swiglu --bf16
    --disable-bias-linear --transformer-impl transformer_engine --fp8-format hybrid
    --micro-batch-size 2 --global-batch-size 4096 --train-samples 999999 --lr-warmup-samples 9999
    --data-path /absent/blend --tokenizer-type HuggingFaceTokenizer --tokenizer-model absent/model
    --save /absent/run --load /absent/run --save-interval 1 --async-save --use-distributed-optimizer
"""


@pytest.fixture(scope="module", autouse=True)
def imported_once():
    if HAS_TRAINING:
        import megatron.core.tokenizers.text
        import megatron.training  # noqa: F401


@pytest.fixture(scope="module")
def shrunk():
    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(argparse.ArgumentParser())
    defaults = vars(parser.parse_args([]))

    def shrunk(flags, world_size):
        result = shrink(parser.parse_args((LARGE + flags).split()), defaults, world_size, "logs")
        return result, result.changes

    return shrunk


TP, PP, EP = (f"--{axis}-model-parallel-size" for axis in ("tensor", "pipeline", "expert"))
SCHEDULE = "--step-batch-size-schedule 0:768 --global-batch-size 0"


@needs_training
@pytest.mark.parametrize(
    ("flags", "world_size", "fewest"),
    [
        ("", 1, 1),
        ("", 1024, 2),
        (f"{TP} 8 {PP} 4", 32, 32),
        (f"{TP} 8 {PP} 4", 1024, 64),
        (f"{TP} 2 --context-parallel-size 2", 60, 8),
        (f"{PP} 2 {EP} 8 --num-experts 8", 16, 16),
        (f"{PP} 2 {EP} 8 --num-experts 8", 48, 32),
        ("--num-distributed-optimizer-instances 4", 512, 8),
    ],
)
def test_the_fewest_ranks_keep_every_kind_of_group(shrunk, flags, world_size, fewest):
    result, _ = shrunk(flags, world_size)
    assert result.world_size == fewest
    assert (f"on {fewest} of {world_size} ranks" in result.notes[0]) == (fewest < world_size)


@needs_training
def test_what_decides_who_talks_to_whom_is_kept_and_each_change_is_listed(shrunk):
    kept = f"""
        {TP} 2 {PP} 2 {EP} 2 --context-parallel-size 2 --sequence-parallel --use-tp-pp-dp-mapping
        --pipeline-model-parallel-layout Et|t|t|tmL --num-experts 16 --moe-layer-freq [0,1,1,1]
        --moe-router-topk 4 --mtp-num-layers 1 --overlap-grad-reduce --overlap-param-gather
        --overlap-moe-expert-parallel-comm --moe-shared-expert-overlap --cross-entropy-loss-fusion
        --untie-embeddings-and-output-weights --moe-token-dispatcher-type allgather
    """
    result, changes = shrunk(kept, 64)
    assert changes.keys() == shrunk(f"{TP} 2", 64)[1].keys() | {"ddp_bucket_size"}
    assert not changes.keys() & {"num_layers", "use_distributed_optimizer", "bf16"}
    assert all(f" {argument}=" in result.notes[-1] for argument in changes)


@needs_training
@pytest.mark.parametrize(
    ("flags", "micro_batches"),
    [
        (f"{PP} 4", 5),
        (f"{PP} 4 --global-batch-size 12", 3),
        (f"{PP} 4 --num-virtual-stages-per-pipeline-rank 2", 8),
        (f"{PP} 4 --num-virtual-stages-per-pipeline-rank 2 {SCHEDULE}", 8),
    ],
)
def test_the_schedule_still_reaches_its_steady_state(shrunk, flags, micro_batches):
    result, changes = shrunk(flags, 8)
    assert changes["global_batch_size"] == micro_batches * result.world_size // 4


def recipe(folder, edit=lambda source: source):
    """The example's script, without the tiny model's flags."""
    source = (EXAMPLES / "pretrain.py").read_text().replace("TINY_MODEL.split()", "[]")
    (script := folder / "pretrain.py").write_text(edit(source))
    return [script, *LARGE.split(), "--lr", 0.1, "--eval-iters", 0, "--eval-interval", 100]


@needs_training
def test_a_large_recipe_runs_as_it_is_written(tmp_path):
    flags = [
        "--context-parallel-size",
        "2",
        "--num-layers",
        "1",
        "--num-experts",
        "2",
        "--moe-grouped-gemm",
    ]
    report = preflight("--shrink", *recipe(tmp_path), *flags, world_size=512)
    assert (report["status"], report["crashes"], report["ranks_analysed"]) == (0, [], 4)
    assert "2 of 256 data-parallel replicas" in report["notes"][-2]
    assert "hidden_size=8192->16" in report["notes"][-1] and "fp8=None" in report["notes"][-1]


@needs_training
def test_a_call_that_only_one_replica_makes_is_found(tmp_path):
    fault = "    torch.distributed.get_rank() or torch.distributed.all_reduce(torch.ones(7))\n"
    words = recipe(
        tmp_path, lambda source: source.replace("    batch = {", fault + "    batch = {")
    )
    report = preflight("--shrink", *words, "--num-layers", 1, world_size=64)
    assert (report["status"], "world" in verdicts(report)[0][1]) == (1, True)
    assert "in forward_step" in str(report["findings"][0]["sides"])


@needs_training
def test_a_recipe_that_cannot_be_shrunk_is_refused_with_the_cause(tmp_path):
    (plain := tmp_path / "plain.py").touch()
    for words, cause in (
        ([plain], "never had them validated"),
        ([*recipe(tmp_path), TP, 4], "does not fit 6 ranks"),
    ):
        status, _, error = command("preflight", "--shrink", "--world-size", 6, *words)
        assert (status, cause in error) == (2, True), error
    (crash,) = preflight("--shrink", *recipe(tmp_path), "--no-such-flag")["crashes"]
    assert "unrecognized arguments: --no-such-flag" in crash["traceback"]


def test_without_megatron_training_the_error_says_where_to_get_it():
    with mock.patch.dict(sys.modules, {"megatron.training": None}):
        status, _, error = command("preflight", "--shrink", "--world-size", 2, __file__)
    assert (status, "Megatron-LM checkout" in error) == (2, True)
