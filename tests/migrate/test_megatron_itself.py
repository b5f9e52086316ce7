"""Rewrite a copy of the installed megatron-core, and train a real GPT on it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import megatron.core
import pytest
from megatron.core import parallel_state

import tiny_gpt
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.migrate.projects import run

GRID = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
SCRIPT = f"""
import json
from megatron.core import parallel_state
import tiny_gpt
from pgcollection.testing import megatron_on_cpu, run_on_ranks

def train():
    parallel_state.initialize_model_parallel(**{GRID})
    trainer = tiny_gpt.Trainer(dropout=0.1, distributed_optimizer=True)
    return [trainer.step() for _ in range(2)]

with megatron_on_cpu():
    print(json.dumps([parallel_state.__file__, run_on_ranks(train, 4, timeout=300)]))
"""


def train():
    parallel_state.initialize_model_parallel(**GRID)
    trainer = tiny_gpt.Trainer(dropout=0.1, distributed_optimizer=True)
    return [list(trainer.step()) for _ in range(2)]


@pytest.mark.slow
def test_the_rewritten_copy_trains_bit_for_bit(tmp_path):
    installed = Path(megatron.core.__file__).parent
    shutil.copytree(installed, tmp_path / "megatron/core", ignore=shutil.ignore_patterns("*.pyc"))
    result = run(tmp_path, "fix")
    assert result.status == 1, result.err
    assert "resolve_process_groups(" in (tmp_path / "megatron/core/utils.py").read_text()

    path = os.pathsep.join([str(tmp_path), str(Path(tiny_gpt.__file__).parent), *sys.path])
    child = subprocess.run(
        [sys.executable, "-B", "-W", "ignore", "-c", SCRIPT],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert child.returncode == 0, child.stderr
    origin, steps = json.loads(child.stdout.splitlines()[-1])
    assert Path(origin).is_relative_to(tmp_path)
    with megatron_on_cpu():
        assert steps == run_on_ranks(train, 4, timeout=300)
