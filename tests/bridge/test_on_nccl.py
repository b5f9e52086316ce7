"""`check_replicas`, the examples and the plugin on real NCCL ranks. They need one GPU."""

from tests.gpu import ROOT, needs_gpu, on_one_gpu
from tests.testing import lockstep_cases

pytestmark = needs_gpu


def test_check_replicas():
    run = on_one_gpu(4, ROOT / "tests/bridge/nccl_replicas_job.py")
    assert run.stdout.count("passed") == 4, run.stdout + run.stderr


def test_the_multimodal_example():
    run = on_one_gpu(4, ROOT / "examples/multimodal.py")
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_checkpoint_example(tmp_path):
    run = on_one_gpu(4, ROOT / "examples/checkpoints.py", tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_plugin(tmp_path):
    # Each rank prints to a file of its own.
    script = (
        "import os, sys, pytest;"
        f"os.dup2(os.open(f'{tmp_path}/' + os.environ['RANK'], os.O_WRONLY | os.O_CREAT), 1);"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    options = ["-q", "-rA", "--noconftest", "-o", "rank_stall_seconds=2"]  # Ours hides the GPU.
    on_one_gpu(2, "-c", script, *options, lockstep_cases.__file__)
    for rank in range(2):
        lockstep_cases.check_report((tmp_path / str(rank)).read_text(), rank)
