"""The real stack: `make test-te-gpu`, on a machine with one GPU and Transformer Engine."""

import re

import pytest

from tests.gpu import ROOT, needs_transformer_engine, on_one_gpu

pytestmark = needs_transformer_engine
EXACT = {
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
}
SECONDS = 300


@pytest.mark.parametrize(
    "cases",
    [
        "tp-sp cp",
        "pp-experts+blockwise",
        "delayed-pp+delayed-tp",
        "delayed-pp own_backward mxfp8_check",
        "graphs+graphs-deeper",
    ],
)
def test_ours_trains_as_stock_does(cases):
    arguments = (ROOT / "tests/bridge/te_job.py", str(SECONDS), *cases.split())
    run = on_one_gpu(4, *arguments, timeout=SECONDS + 60, TORCHDYNAMO_DISABLE="1", **EXACT)
    assert run.stdout.count("passed") == 4 * len(cases.split()), run.stdout + run.stderr


PRETRAIN = """
    --transformer-impl transformer_engine --bf16 --hidden-size 256 --seq-length 256
    --max-position-embeddings 256 --pipeline-model-parallel-size 2 --expert-model-parallel-size 2
    --num-experts 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall --disable-bias-linear
    --fp8-format hybrid --use-distributed-optimizer --overlap-grad-reduce --disable-jit-fuser
"""


def test_pretrain_has_the_same_losses_under_run():
    def losses(*prefix):
        script = (ROOT / "examples/pretrain.py", *PRETRAIN.split())
        run = on_one_gpu(4, *prefix, *script, timeout=SECONDS, TORCHDYNAMO_DISABLE="1", **EXACT)
        found = re.findall(r"lm loss: (\S+) .*grad norm: (\S+)", run.stdout)
        assert len(found) == 6, run.stdout[-3000:] + run.stderr
        return found

    assert losses("-m", "pgcollection", "run", "--share-communicators") == losses()
