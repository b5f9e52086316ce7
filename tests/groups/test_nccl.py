"""Real NCCL ranks. These need one GPU, so CI skips them."""

import pytest

from tests.gpu import ROOT, needs_gpu, on_one_gpu


@needs_gpu
@pytest.mark.parametrize("mode", ["lazy", "eager", "mixed"])
def test_on_nccl(mode):
    run = on_one_gpu(4, ROOT / "tests/groups/nccl_job.py", mode)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("passed") == 5
