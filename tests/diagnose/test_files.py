"""The stored format, and directories as they really are."""

import codecs
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.diagnose.hang_tools import command, diagnose, sides, verdicts

DATA = Path(__file__).parent / "data"
FAULT = [("op-mismatch", ["pp"])]


@pytest.fixture
def traces(tmp_path):
    return Path(shutil.copytree(DATA / "trace_v1", tmp_path / "traces"))


def test_version_1_stays_readable():
    report = diagnose(DATA / "trace_v1")
    assert (report["status"], verdicts(report), report["notes"]) == (1, FAULT, [])
    assert sides(report) == [
        ([0], "all_reduce (SUM) of 15 float32"),
        ([1], "all_reduce (MAX) of 15 float32"),
    ]
    (finding,) = report["findings"]
    assert (finding["group"], finding["ranks"]) == ("pp", [0, 1])
    assert finding["sides"][1]["site"] == ["job.py:9 in <module>"]


def test_version_2_stays_readable():
    report = diagnose(DATA / "trace_v2")
    assert (report["suspects"], verdicts(report)) == ([1], [("op-mismatch", ["world"])])
    assert report["calls_analysed"] == 6  # Not the one that was refused.
    assert "it handled MemoryError: no room" in report["headline"]


def test_diagnose_imports_no_torch():
    code = (
        "import sys; from pgcollection.cli import main\n"
        "assert [main(['diagnose', path]) for path in sys.argv[1:]] == [1, 1, 1]\n"
        "assert 'torch' not in sys.modules"
    )
    paths = [DATA / "trace_v1", DATA / "nccl" / "loss_vector", DATA / "logs" / "nccl_sleeps.log"]
    subprocess.run([sys.executable, "-c", code, *paths], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"NCCL WARN something\n", "is neither"),
        (b'{"lr": 0.1}', "is neither"),
        (pickle.dumps([1, 2]), "is neither"),
        (b'{"a":' * 100_000, "is truncated or damaged"),
        ((DATA / "nccl/healthy/nccl_trace_rank_0").read_bytes()[:999], "is truncated or damaged"),
        (b'["pgcollection-trace",{"vers', "is truncated or damaged in its first line"),
        (b'["pgcollection-trace",{"version":3}]\n', "has trace format 3"),
        ((DATA / "trace_v1/rank-0.jsonl").read_bytes(), "repeats rank-0.jsonl's rank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_and_the_rest_analysed(traces, content, problem):
    (traces / "stray-7").write_bytes(content)
    report = diagnose(traces)
    assert verdicts(report) == FAULT
    assert report["notes"][0].startswith(f"stray-7 {problem}")


def test_a_copy_does_not_displace_the_ranks_own_file(traces):
    (traces / "old-1").write_text('["pgcollection-trace",{"version":1,"rank":1,"world_size":2}]\n')
    report = diagnose(traces)
    assert verdicts(report) == FAULT
    assert report["notes"][0].startswith("old-1 repeats rank-1.jsonl's rank")


def test_a_trace_of_an_earlier_larger_job_is_passed_over(traces):
    stale = traces / "rank-5.jsonl"
    stale.write_text('["pgcollection-trace",{"version":1,"rank":5,"world_size":8}]\n')
    report = diagnose(traces)
    assert verdicts(report) == FAULT
    assert report["notes"][0].startswith("rank-5.jsonl is from a job of 8 ranks")


def test_a_truncated_or_missing_trace_is_named_and_blamed_for_nothing(traces):
    path = traces / "rank-1.jsonl"
    path.write_bytes(path.read_bytes()[:-400])
    truncated = diagnose(traces)
    path.unlink()
    missing = diagnose(traces)
    assert truncated["notes"][0].startswith("rank-1.jsonl is truncated at line")
    assert missing["notes"] == ["No usable file for rank 1 of 2."]
    for report in (truncated, missing):
        assert (report["status"], report["findings"], report["complete"]) == (2, [], False)


def test_a_trace_that_went_through_an_editor_reads_the_same(traces):
    path = traces / "rank-1.jsonl"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert diagnose(traces) == diagnose(DATA / "trace_v1")


def test_text_from_a_file_cannot_drive_the_terminal(traces):
    path = traces / "rank-1.jsonl"
    path.write_bytes(path.read_bytes().replace(b"job.py", rb"\u001b[2Jjob.py"))
    assert r"at \x1b[2Jjob.py:9" in command("diagnose", traces)[1]


def test_nothing_to_analyse_is_status_2(tmp_path):
    (tmp_path / "log.txt").write_text("hello")
    for path, message in ((tmp_path, "log.txt is neither"), (tmp_path / "absent", "cannot list")):
        status, _, error = command("diagnose", path)
        assert status == 2
        assert message in error


@settings(max_examples=150)
@given(st.sampled_from(["trace_v1", "nccl/both_receive"]), st.data())
def test_no_damage_to_a_file_gives_a_traceback(tmp_path_factory, name, data):
    directory = shutil.copytree(DATA / name, tmp_path_factory.mktemp("job"), dirs_exist_ok=True)
    path = min(directory.iterdir())
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place : place + data.draw(st.integers(0, 3))] = data.draw(
        st.sampled_from([b"", b"9", b"-", b"\0", b"null", b"[]", b"\n", b"99999999999"])
    )
    path.write_bytes(content)
    for file in directory.iterdir():
        os.utime(file, (0, 0))  # Long over, so that it is not watched for growth.
    assert command("diagnose", directory)[0] in (0, 1, 2)
