"""Real NCCL ranks. These need one GPU, so CI skips them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODES = ["lazy", "eager", "mixed"]


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
@pytest.mark.parametrize("mode", MODES)
def test_on_nccl(mode):
    command = [ROOT / "benchmarks/one_gpu.sh", "4", ROOT / "tests/groups/nccl_job.py", mode]
    environment = os.environ | {"PORT": str(29600 + MODES.index(mode)), "CUDA_VISIBLE_DEVICES": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(ROOT), str(ROOT / "examples"), os.environ.get("PYTHONPATH", "")]
    )
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("passed") == 5
