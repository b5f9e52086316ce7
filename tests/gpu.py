"""Jobs of real NCCL ranks that share one GPU."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

needs_gpu = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")


def on_one_gpu(ranks, *arguments, timeout=300, **variables):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    path = [str(ROOT), str(ROOT / "examples"), os.environ.get("PYTHONPATH", "")]
    variables |= {
        "PORT": str(port),
        "CUDA_VISIBLE_DEVICES": "0",
        "PYTHONPATH": os.pathsep.join(path),
    }
    command = [ROOT / "benchmarks/one_gpu.sh", str(ranks), *arguments]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=timeout
    )
