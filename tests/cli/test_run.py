"""`pgcollection run`, with `python` and stock Megatron as the oracles."""

import importlib.util
import os
import py_compile
import re
import runpy
import socket
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest
import torch.distributed as dist

from pgcollection.cli import main
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.groups.oracle import MINOR

ROOT = Path(__file__).parents[2]
PRETRAIN = str(ROOT / "examples/pretrain.py")
needs_training = pytest.mark.skipif(MINOR < 21, reason="the example is written for 0.21")

LOOKS_AROUND = """\
# coding: latin-1
import atexit, multiprocessing, pickle, sys

class Own: pass

def square(x): return x * x

if __name__ == "__main__":
    print(sys.argv, sys.path, __file__, __package__, __spec__ and __spec__.name, ascii("é"))
    print(sorted(globals()), type(__builtins__), type(__loader__), sys.stdout.errors)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(square, [3]))
    atexit.register(lambda: print(pickle.loads(pickle.dumps(Own())).__class__))
    exec(sys.argv[-1])
"""


@pytest.mark.parametrize(
    "words",
    [
        ["code/job.py", "--", "-m", "--record", "x", "pass"],
        ["code/job.py", "sys.exit(3)"],
        ["code/job.py", "sys.exit('reason')"],
        ["code/job.py", "sys.stdout.flush(); sys.stdout = None"],
        ["code/job.py", "raise BrokenPipeError"],
        ["-m", "code_.job", "--help", "pass"],
    ],
)
def test_a_script_cannot_tell_it_from_python(words, tmp_path):
    for folder in ("code", "code_"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "job.py").write_bytes(LOOKS_AROUND.encode("latin-1"))

    def outcome(*prefix):
        command = [sys.executable, *prefix, *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        return done.returncode, done.stdout, re.sub("pgcollection run: warn.*\n", "", done.stderr)

    expected = outcome()
    assert "[9]" in expected[1]
    assert outcome("-m", "pgcollection", "run") == expected


@pytest.mark.parametrize("target", ["job", "job.pyz", "job.pyc"])
def test_a_folder_an_archive_and_a_compiled_script_run_too(target, tmp_path):
    (tmp_path / "job").mkdir()
    (source := tmp_path / "job/__main__.py").write_text("import sys; print(__name__, sys.argv)")
    zipapp.create_archive(tmp_path / "job")
    py_compile.compile(source, tmp_path / "job.pyc")
    command = [sys.executable, "-m", "pgcollection", "run", target, "-x"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == f"__main__ {[target, '-x']}\n"


def test_megatron_is_patched_when_the_script_imports_it_and_not_before(tmp_path):
    (tmp_path / "job.py").write_text("""
import sys
assert "megatron.core" not in sys.modules
import importlib.util, torch.distributed as dist
if importlib.util.find_spec("megatron.training"):
    import megatron.training  # It imports megatron.core when it is only half imported itself.
from megatron.core.parallel_state import initialize_model_parallel
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
groups = initialize_model_parallel()
assert groups.tp is groups.dp
import torch
dist.barrier(dist.new_group(backend="nccl"), device_ids=[torch.cuda.current_device()])
""")
    flags = ["--share-communicators", "--megatron-on-cpu", "--record", "traces"]
    command = [sys.executable, "-m", "pgcollection", "run", *flags, "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert main(["diagnose", str(tmp_path / "traces")]) == 0


def test_it_says_when_nothing_was_patched(tmp_path):
    (tmp_path / "job.py").touch()
    command = [sys.executable, "-m", "pgcollection", "run", tmp_path / "job.py"]
    assert (
        "never imported megatron.core"
        in subprocess.run(command, capture_output=True).stderr.decode()
    )


def test_it_says_when_the_script_made_its_groups_itself(tmp_path):
    (tmp_path / "job.py").write_text("""
import torch.distributed as dist
from megatron.core.hyper_comm_grid import HyperCommGrid
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
HyperCommGrid([1], ["tp"]).create_pg("tp")
""")
    command = [sys.executable, "-m", "pgcollection", "run", tmp_path / "job.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "built no group in this process, and shared no communicator" in done.stderr


def pretrain(flags, ranks, through=("run", "--megatron-on-cpu")):
    """The exact loss of each step. With nothing to go `through`, stock Megatron runs it."""
    importlib.import_module("megatron.training.datasets.providers")
    from megatron.training import training

    def rank():
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        losses, train_step = [], training.train_step

        def watched(*args, **kwargs):
            result = train_step(*args, **kwargs)
            losses.extend(loss.item() for loss in result[0].values())
            return result

        training.train_step = watched
        dist.destroy_process_group = lambda group=None: None  # The launcher owns the world.
        if through:
            assert main([*through, PRETRAIN, *flags.split()]) == 0
        else:
            sys.argv = [PRETRAIN, *flags.split()]
            with megatron_on_cpu():
                runpy.run_path(PRETRAIN, run_name="__main__")
        return losses

    return run_on_ranks(rank, ranks, timeout=300)[-1]


@needs_training
def test_pretrain_gives_stocks_losses_and_resumes_to_them(tmp_path):
    flags = (
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel "
        "--use-distributed-optimizer --train-iters 4"
    )
    shared = ("run", "--megatron-on-cpu", "--share-communicators")
    stock = pretrain(flags, 4, through=())
    assert len(stock) == 4 and stock[-1] < stock[0]
    first = pretrain(f"{flags} --save {tmp_path} --save-interval 9 --exit-interval 2", 4, shared)
    assert first + pretrain(f"{flags} --load {tmp_path}", 4, shared) == stock


@needs_training
@pytest.mark.parametrize(
    "model",
    [
        "--hybrid-layer-pattern *-*E/*- --num-layers 4 --num-experts 2",
        "--multi-latent-attention --kv-lora-rank 8 --qk-head-dim 8 --v-head-dim 6",
    ],
    ids=["hybrid", "latent attention"],
)
def test_other_models_learn(model):
    losses = pretrain(f"{model} --disable-bias-linear --train-iters 3", 1)
    assert losses[2] < losses[1] < losses[0]


@needs_training
def test_flags_that_cannot_work_are_named_together():
    flags = "--transformer-impl transformer_engine --use-sharp --hybrid-layer-pattern M*"
    remedies = "leave out --use-sharp\n  pass --transformer-impl local\n  pass a --hybrid-layer"
    with pytest.raises(RuntimeError, match=remedies):
        pretrain(flags, 1)


@needs_training
@pytest.mark.slow
def test_the_command_in_the_manual():
    page = (ROOT / "docs/index.md").read_text(encoding="utf-8")
    (words,) = re.findall(r"^torchrun (.* examples/pretrain\.py.*)$", page, re.MULTILINE)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(spare.getsockname()[1])]
    command = [sys.executable, "-m", "torch.distributed.run", *address, *words.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("lm loss:") == 6
