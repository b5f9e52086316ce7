"""Jobs of real NCCL ranks that share one GPU."""

import os
import shutil
import socket
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

needs_gpu = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
needs_transformer_engine = [
    needs_gpu,
    pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine"),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def on_one_gpu(ranks, *arguments, timeout=300, **variables):
    path = [str(ROOT), str(ROOT / "examples"), os.environ.get("PYTHONPATH", "")]
    variables |= {
        "PORT": str(free_port()),
        "CUDA_VISIBLE_DEVICES": "0",
        "PYTHONPATH": os.pathsep.join(path),
    }
    command = [ROOT / "benchmarks/one_gpu.sh", str(ranks), *arguments]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=timeout
    )
