"""Follow docs/migrating.md on the example project, and train before and after."""

import importlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from megatron.core import parallel_state
from megatron.core.models import gpt  # noqa: F401  (imported once, not in every rank)

from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.groups.oracle import MINOR
from tests.migrate.projects import contents, run

REPOSITORY = Path(__file__).parents[2]
GUIDE = (REPOSITORY / "docs/migrating.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "examples/legacy_trainer", tmp_path / "legacy_trainer")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("legacy_trainer")]:
        del sys.modules[name]


def original_losses():
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    return importlib.import_module("legacy_trainer.train").train(3)


def test_the_guide(project):
    with megatron_on_cpu():
        before = run_on_ranks(original_losses, 4)
    assert before[0][-1] < before[0][0]

    statuses = []
    for session in "".join(blocks("console")).split("$ pgcollection-migrate ")[1:]:
        command, *shown = session.splitlines()
        result = run(project, *shlex.split(command))
        statuses.append(result.status)
        assert set(shown) - {"..."} <= set((result.out + result.err).splitlines()), result
    assert statuses == [1, 0, 1, 0, 0]
    fixed = b"".join(contents(project).values()).decode().splitlines()
    assert {line[1:] for line in blocks("diff")[0].splitlines() if line[:1] == "+"} <= set(fixed)

    test, code = {}, blocks("py")[0]
    if MINOR == 19:  # as the guide says
        code = code.replace("process_groups():", "process_groups(forbid_shim=False):")
    exec(code, test)
    test["test_the_losses_are_the_same"]()
    with megatron_on_cpu():
        assert run_on_ranks(test["on_the_global_grid"], 4) == before
