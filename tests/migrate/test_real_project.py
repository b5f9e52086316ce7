"""mbridge from PyPI trains on a second grid, after `fix` and the edits that `check` lists."""

import importlib
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from megatron.core import parallel_state
from megatron.core.models import gpt  # noqa: F401
from transformers import AutoConfig, LlamaConfig  # noqa: F401  (imported once, not in every rank)

import pgcollection
from pgcollection.testing import forbid_global_process_groups, megatron_on_cpu, run_on_ranks
from tests.migrate.projects import findings, run

HERE = Path(__file__).parent
GRID = {"pipeline_model_parallel_size": 2}
#: Each would hold back the base of all models, until its calls into Megatron are edited by hand.
LEFT_MODELS = ("deepseek_v3.py", "mimo.py", "gemma3", "glm4_vl", "internvl3")
FLAGS = (
    "--megatron-version=<0.17",
    "--assume=grid-initialized,flexible-signatures",
    "--exclude=" + ",".join(f"mbridge/models/{name}" for name in LEFT_MODELS),
)
DP_CP = "dict(process_group=pg_collection and pg_collection.dp_cp)"
#: For each finding that `fix` leaves for a reason of its own: the file, and the texts to replace.
BY_HAND = {
    "get_virtual_pipeline_model_parallel_world_size": (
        "parallel_states.py",
        (
            "get_default_parallel_states(cls)",
            "get_default_parallel_states(cls, pg_collection=None)",
        ),
        ("vpp_size=mpu.", "vpp_size=None if pg_collection else mpu."),
    ),
    "is_inside_encoder": ("util.py", ("add_encoder = mpu.is_inside_encoder(rank)", "pass")),
    "is_inside_decoder": ("util.py", ("add_decoder = mpu.is_inside_decoder(rank)", "pass")),
    "TorchFullyShardedDataParallel": (
        "util.py",
        ("optimizer_config: dict = None,", "optimizer_config: dict = None, pg_collection=None,"),
        ("DP = torch_FSDP", f"DP = torch_FSDP; groups = {DP_CP}"),
        ("DP = custom_FSDP", "DP = custom_FSDP; groups = dict(pg_collection=pg_collection)"),
        ("DP = DDP", "DP = DDP; groups = dict(pg_collection=pg_collection)"),
        ("module=model_chunk,", "module=model_chunk, **groups,"),
    ),
}

pytestmark = pytest.mark.skipif(
    not importlib.metadata.version("megatron-core").startswith("0.16."),
    reason="mbridge 0.15.1 does not import on later releases",
)


@pytest.fixture
def project(tmp_path):
    download = HERE.parents[1] / ".cache/projects/mbridge-0.15.1"
    if not download.exists():
        install = ["install", "-q", "--no-deps", "--no-compile", "--target", str(download)]
        subprocess.run([sys.executable, "-m", "pip", *install, "mbridge==0.15.1"], check=True)
    root = Path(shutil.copytree(download, tmp_path / "project"))
    shutil.copy(HERE / "mbridge_trainer.py", root)
    # Its other models need packages that are not here, and its layers need Transformer Engine.
    (root / "mbridge/models/__init__.py").write_text("")
    replace(
        root / "mbridge/core/llm_bridge.py", "engine=True", "engine=False, normalization='RMSNorm'"
    )
    return root


def replace(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


def left_in_core(root):
    found = findings(root, *FLAGS, "mbridge/core", "mbridge/models/llama.py", "mbridge_trainer.py")
    return [item for item in found if not item["guarded"]]


def train(root, **given):
    sys.path.insert(0, str(root))
    sys.dont_write_bytecode = True
    return importlib.import_module("mbridge_trainer").train(3, **given)


def solo(root):
    parallel_state.initialize_model_parallel(**GRID)
    return train(root)


def beside_another_grid(root):
    parallel_state.initialize_model_parallel()
    groups, _ = pgcollection.build_process_group_collection(**GRID)
    # If there is a global grid, Megatron's RowParallelLinear looks up a group that it never uses.
    with forbid_global_process_groups(allow=["get_tensor_model_parallel_group"]):
        return train(root, pg_collection=groups)


def without_a_global_grid(root):
    groups, _ = pgcollection.build_process_group_collection(**GRID)
    pgcollection.get_global_memory_buffer()
    with forbid_global_process_groups():
        return train(root, pg_collection=groups)


def test_mbridge_trains_on_a_second_grid(project):
    with megatron_on_cpu():
        before = run_on_ranks(solo, 4, args=(project,), timeout=300)
        assert [layers for layers, _ in before] == [[1, 2], [1, 2], [3, 4], [3, 4]]
        last_stage = before[-1][1]
        assert last_stage[-1][0] < last_stage[0][0]

        run(project, "fix", *FLAGS)
        causes = [item for item in left_in_core(project) if item["reason"] != "other-read"]
        assert {item["accessor"] for item in causes} == BY_HAND.keys()
        for name, *replacements in BY_HAND.values():
            for old, new in replacements:
                replace(project / "mbridge/core" / name, old, new)
        run(project, "fix", *FLAGS)
        assert left_in_core(project) == []

        for job in (beside_another_grid, without_a_global_grid):
            assert run_on_ranks(job, 4, args=(project,), timeout=300) == before
