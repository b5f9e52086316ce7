"""`stacks` and `diagnose` on live jobs with Transformer Engine: `make test-te-gpu`."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.diagnose.hang_tools import command, diagnose, verdicts
from tests.gpu import ROOT, free_port, needs_transformer_engine, on_one_gpu

pytestmark = needs_transformer_engine


@pytest.mark.parametrize(
    ("hang", "kind", "suspects"),
    [
        ("loads_data", "missing-rank", [2]),
        ("skips_a_call", "order-cycle", [2]),
        ("deadlocks", "order-cycle", []),
    ],
)
def test_a_live_hang_is_named(hang, kind, suspects, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_RAS_ADDR", f"127.0.0.1:{free_port()}")
    arguments = ROOT / "tests/diagnose/te_hang_job.py", hang, tmp_path
    with ThreadPoolExecutor() as threads:
        job = threads.submit(on_one_gpu, 4, *arguments, timeout=200, TORCHDYNAMO_DISABLE="1")
        while len(pids := [path.stem for path in tmp_path.glob("*.pid")]) < 4:
            assert not job.done(), job.result().stderr
            time.sleep(1)
        time.sleep(3)
        status, _, error = command("stacks", "--to", tmp_path / "out", "--interval", 2, *pids)
        assert not job.done()
        os.kill(int(pids[0]), signal.SIGKILL)  # torchrun ends the others
    assert status == 0, error
    print(command("diagnose", tmp_path / "out")[1])
    report = diagnose(tmp_path / "out")
    assert (verdicts(report)[0][0], report["suspects"]) == (kind, suspects)
