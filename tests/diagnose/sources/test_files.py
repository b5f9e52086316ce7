"""The stored format, and directories as they really are."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.diagnose.hang_tools import command, diagnose, sides, verdicts

DATA = Path(__file__).parents[1] / "data"
pytestmark = pytest.mark.any_release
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
        (b'{"lr": 0.1}', "Nothing is recognised"),
        (pickle.dumps([1, 2]), "Nothing is recognised"),
        (b'{"version":1,"pg_config":' * 100_000, "is truncated or damaged"),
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
    assert "stray-7" in report["notes"][0] and problem in report["notes"][0]


def test_a_copy_does_not_displace_the_ranks_own_file(traces):
    (traces / "old-1").write_text('["pgcollection-trace",{"version":1,"rank":1,"world_size":2}]\n')
    report = diagnose(traces)
    assert verdicts(report) == FAULT
    assert "old-1 repeats rank-1.jsonl's rank" in report["notes"][0]


def test_a_trace_of_an_earlier_larger_job_is_passed_over(traces):
    stale = traces / "rank-5.jsonl"
    stale.write_text('["pgcollection-trace",{"version":1,"rank":5,"world_size":8}]\n')
    report = diagnose(traces)
    assert verdicts(report) == FAULT
    assert "rank-5.jsonl is from a job of 8 ranks" in report["notes"][0]


def test_a_truncated_or_missing_trace_is_named_and_blamed_for_nothing(traces):
    path = traces / "rank-1.jsonl"
    path.write_bytes(path.read_bytes()[:-400])
    truncated = diagnose(traces)
    path.unlink()
    missing = diagnose(traces)
    assert "rank-1.jsonl is truncated at line" in truncated["notes"][0]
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


def test_a_trace_that_only_stops_clears_nobody(tmp_path):
    for rank in range(2):
        lines = (DATA / f"trace_v1/rank-{rank}.jsonl").read_text().splitlines(True)
        last = next(n for n, line in enumerate(lines) if '"call"' in line)
        (path := tmp_path / f"rank-{rank}.jsonl").write_text("".join(lines[: last + 1]))
        os.utime(path, (0, 0))
    report = diagnose(tmp_path)
    assert (report["status"], report["findings"]) == (2, [])


@pytest.mark.parametrize("content", [b"iteration 1\n", b"", gzip.compress(b"text"), b"\x7fELF\0\1"])
def test_input_in_which_nothing_is_recognised_is_status_2(tmp_path, content):
    (path := tmp_path / "job.log").write_bytes(content)
    for each in (path, tmp_path):
        status, out, error = command("diagnose", each)
        assert (status, out, "job.log" in error) == (2, "", True)
    assert "no such file" in command("diagnose", tmp_path / ("absent" * 50))[2]


@pytest.fixture
def nodes(tmp_path):
    """A hang of rank 5, with rank 4's output in a file of its own. Without it, 4 looks frozen."""
    lines = (DATA / "logs/nccl_sleeps.log").read_bytes().splitlines(True)
    (folder := tmp_path / "logs").mkdir()
    (folder / "node0.log").write_bytes(b"".join(s for s in lines if b"[rank4]" not in s))
    return folder, b"".join(line for line in lines if b"[rank4]" in line)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("node1.log.gz", gzip.compress),
        ("node1.bz2", bz2.compress),
        ("node1", lzma.compress),
        ("a/b/node1.txt", bytes),
        (".node1.log", bytes),
        ("attempt_1/0/stderr.log", bytes),
        ("previous/node1.log", bytes),
        ("node1.log", lambda log: json.dumps({"lr": 1, "pg_config": []}, indent=2).encode() + log),
    ],
)
def test_a_log_is_read_however_it_is_packed_and_wherever_it_lies(nodes, name, pack):
    folder, log = nodes
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(pack(b"\n" + log))
    report = diagnose(folder)
    assert (report["suspects"], report["complete"]) == ([5], True)
    assert report["findings"][0]["ranks"] == list(range(8))


@pytest.mark.parametrize("form", ["zip", "gztar"])
@pytest.mark.parametrize("name", ["trace_v2", "nccl/loss_vector", "stacks/skips_a_call"])
def test_an_archive_reads_as_its_folder(tmp_path, name, form):
    assert diagnose(shutil.make_archive(tmp_path / "job", form, DATA, name)) == diagnose(
        DATA / name
    )


def nested(log):
    for _ in range(9):
        log = gzip.compress(log)
    return log


@pytest.mark.parametrize(
    "spoil",
    [
        lambda log: gzip.compress(log)[:60],
        lambda log: b"\x28\xb5\x2f\xfd" + log[:9],
        lambda log: b"PK\x03\x04" + log[:9],
        lambda log: log.decode().encode("utf-16"),
        nested,
    ],
    ids=["truncated", "zstd", "broken zip", "UTF-16", "nested"],
)
def test_a_file_that_was_not_read_is_named_and_no_silent_rank_is_blamed(nodes, spoil):
    folder, log = nodes
    (folder / "node1.log").write_bytes(spoil(log))
    report = diagnose(folder)
    assert (report["suspects"], report["complete"]) == ([], False)
    assert report["notes"][0].startswith(f"Not read: {folder / 'node1.log'}")


def test_traces_in_each_hosts_folder_are_one_job_but_two_jobs_clear_nobody(traces):
    (traces / "node1").mkdir()
    (traces / "rank-1.jsonl").rename(traces / "node1/rank-1.jsonl")
    assert diagnose(traces) == diagnose(DATA / "trace_v1")
    assert diagnose(DATA / "nccl/healthy", DATA / "nccl/loss_vector")["status"] == 2


def peak_bytes(*words):
    tracemalloc.start()
    try:
        assert command("diagnose", *words)[0] == 1
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_a_foreign_json_file(traces):
    (traces / "data.json").write_bytes(b'{"entries": [' + b'{"text": "abc"},' * 2_000_000 + b"0]}")
    command("diagnose", traces)
    assert peak_bytes(traces) < 4 << 20


@pytest.mark.parametrize(
    "name", ["logs/nccl_two_wait_in_gloo.log", "nccl/sleeps", "stacks/loads_data"]
)
def test_memory_does_not_grow_with_the_world_size(name):
    assert peak_bytes(DATA / name, "--world-size", 1 << 21) < 16 << 20


@settings(max_examples=50)
@given(st.sampled_from(["trace_v1", "nccl/both_receive", "stacks/skips_a_call"]), st.data())
def test_no_damage_to_a_file_gives_a_traceback(tmp_path_factory, name, data):
    directory = shutil.copytree(DATA / name, tmp_path_factory.mktemp("job"), dirs_exist_ok=True)
    path = max(directory.iterdir())
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place : place + data.draw(st.integers(0, 3))] = data.draw(
        st.sampled_from([b"", b"9", b"-", b"\0", b"null", b"[]", b"\n", b"99999999999"])
    )
    path.write_bytes(content)
    for file in directory.iterdir():
        os.utime(file, (0, 0))  # Long over, so that it is not watched for growth.
    assert command("diagnose", directory)[0] in (0, 1, 2)


def test_a_restarts_folder_is_passed_over_and_a_dead_link_is_named(tmp_path):
    for attempt, name in enumerate(["nccl_sleeps", "nccl_is_killed"]):
        (folder := tmp_path / f"run/attempt_{attempt}").mkdir(parents=True)
        shutil.copy(DATA / f"logs/{name}.log", folder)
    for path in (tmp_path / "run", shutil.make_archive(tmp_path / "job", "zip", tmp_path, "run")):
        report = diagnose(path)
        assert (report["suspects"], "attempt_1" in report["notes"][0]) == ([5], True)
    (tmp_path / "run/a.log").symlink_to("gone")
    assert "a.log is a link to nothing" in diagnose(tmp_path / "run")["notes"][0]
