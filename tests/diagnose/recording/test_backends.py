"""One job's trace is the same on Gloo and on real NCCL ranks, and no result changes."""

from pathlib import Path

import pytest

from tests.diagnose.hang_tools import diagnose
from tests.diagnose.recording.test_recorder import lines
from tests.gpu import needs_gpu, on_one_gpu

ON_NCCL = [pytest.param(start, marks=needs_gpu) for start in ("lazy", "eager")]


@pytest.mark.parametrize("start", ["gloo", *ON_NCCL])
def test_each_kind_of_call_is_recorded(tmp_path, start):
    run = on_one_gpu(2, Path(__file__).with_name("job.py"), tmp_path, start, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr
    calls = [call for call in lines(tmp_path, "call") if call["op"] != "split_group"]
    assert [(call["op"], call.get("shapes")) for call in calls] == [
        ("all_reduce", [[1]]),
        ("all_reduce", [[1]]),
        ("all_reduce", [[2]]),
        ("broadcast", [[3]]),
        ("all_gather", [[4]]),
        ("reduce_scatter", [[5]]),
        ("all_to_all", [[3]]),
        ("send", [[6]]),
        ("recv", [[6]]),
        ("send", [[7]]),
        ("all_reduce", [[8]]),
        ("barrier", None),
    ]
    assert [call["reduction"] for call in calls[:2]] == ["SUM", "MAX"]
    assert (calls[6]["sends"], calls[6]["receives"]) == ([1, 2], [1, 1])
    assert [call.get("batched") for call in calls[7:10]] == [True, True, None]
    assert len(lines(tmp_path, "wait")) >= 4  # The all-reduce, the batch's two calls and the send.
    report = diagnose(tmp_path)
    assert (report["status"], report["findings"]) == (0, [])
