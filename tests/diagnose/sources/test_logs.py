"""Logs of `hang_megatron.py` and `hang_cases.py`: torch 2.11 on NCCL, 2.13 on Gloo."""

import codecs
import functools
import io
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from pgcollection.diagnose.sources.logs.lines import MarkerIndex
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.diagnose import hang_megatron
from tests.diagnose.hang_tools import DEADLINE, command, diagnose, sides, suspects, verdicts

DATA = Path(__file__).parents[1] / "data"
LOGS = DATA / "logs"
pytestmark = pytest.mark.any_release
# log: (the ranks really at fault, the suspects, the finding, its groups)
EXPECTED = {
    "nccl_sleeps": ([5], [5], "missing-rank", ["tp"]),
    "nccl_sleeps_among_experts": ([2], [2], "missing-rank", ["tp_ep"]),
    "nccl_moe_hang": ([0], [], "missing-rank", ["pp"]),
    "nccl_is_killed": ([2], [2], "rank-failure", []),
    "nccl_runs_out_of_memory": ([3], [3], "rank-failure", []),
    "nccl_one_rank_logs": ([1], [1], "order-cycle", ["dp", "dp_cp"]),
    "nccl_sizes_differ": ([0, 1, 2, 3], [0, 2], "size-mismatch", ["pp"]),
    "nccl_smaller_size_gets_through": ([0, 1, 2, 3], [0, 2], "order-cycle", ["pp"]),
    "nccl_opposite_order": ([0, 1, 2, 3], [], "order-cycle", ["dp", "tp"]),
    "nccl_frees_memory_while_stuck": ([1], [], "timeout", ["tp"]),
    "nccl_desync_report": ([3], [3], "missing-rank", ["world"]),
    "nccl_two_wait_in_gloo": ([2, 3], [2, 3], "missing-rank", ["world"]),
    "gloo_sleeps": ([1], [1], "missing-rank", []),
    "gloo_runs_out_of_memory": ([3], [3], "rank-failure", []),
    "gloo_debug_one_rank_logs": ([1], [1], "op-mismatch", []),
    "gloo_moe_hang": ([0], [], "size-mismatch", []),
}
ARGUMENTS = """\
using world size: 8, data-parallel size: 2, context-parallel size: 1, tensor-model-parallel size: 2
  pipeline_model_parallel_size .................... 2
  expert_tensor_parallel_size ..................... None
  use_tp_pp_dp_mapping ............................ False
"""


def text(name):
    return (LOGS / f"{name}.log").read_text()


def without(pattern, log):
    return "".join(line for line in log.splitlines(True) if not re.search(pattern, line))


def launcher_of(name):
    return without(r"^(?![WE]\d{4} |  (time|host|rank|exit))", text(name))


@pytest.fixture
def read(tmp_path):
    def read(log, *flags):
        (path := tmp_path / "job.log").write_bytes(log.encode() if isinstance(log, str) else log)
        return diagnose(path, *flags)

    return read


@pytest.mark.parametrize("name", EXPECTED)
def test_a_real_hang(name):
    _, named, kind, groups = EXPECTED[name]
    report = diagnose(LOGS / f"{name}.log")
    assert (report["status"], report["suspects"]) == (1, named)
    assert verdicts(report) == [(kind, groups)]
    assert report["findings"][0]["proved"] or "nothing is heard from" in report["headline"]


@pytest.mark.parametrize("name", EXPECTED)
def test_no_excerpt_blames_an_innocent_rank(name, tmp_path):
    lines = without(r"^(\[\w+\]:)*(#|frame|  +File|    )", text(name)).splitlines(True)
    excerpts = [lines[:end] for end in range(1, len(lines), 1 + len(lines) // 14)]
    excerpts += [lines[start:] for start in range(0, len(lines), 1 + len(lines) // 6)]
    excerpts += [[line for line in lines if f"[rank{rank}]" in line] or ["."] for rank in range(4)]
    for excerpt in excerpts:
        (tmp_path / "job.log").write_text("".join(excerpt))
        assert set(suspects(tmp_path)) <= set(EXPECTED[name][0]), (len(excerpt), excerpt[0])


@pytest.mark.parametrize("ellipsis", ["...", "[...]", "…", "<snip>", "... 12 lines omitted ..."])
def test_no_rank_is_blamed_for_lines_that_an_ellipsis_stands_for(read, ellipsis):
    log = re.sub(r"(?m)^\[rank2\].*", ellipsis, text("nccl_one_rank_logs"))
    report = read(log)
    assert (report["suspects"], "lines are missing" in report["headline"]) == ([], True)
    assert read(" [1 2]\n ...\n...done\n" + text("nccl_sleeps"))["suspects"] == [5]


@pytest.mark.parametrize(
    "lost",
    [
        r"\[rank0\].*(caught coll|detected by|Stack trace)",  # It tells of its own timeout.
        r"\[rank2\].*(caught coll|detected by)",  # The stack of its call is here.
        r"\[rank2\].*caught coll|\[rank3\]",
        r"\[rank3\]|process down|terminate",  # The launcher saw a rank abort.
        r"\[rank3\]|failed \(exitcode",  # Its summary is here.
    ],
)
def test_no_rank_is_blamed_for_silence_beside_messages_that_lack_their_start(read, lost):
    assert read(without(lost, text("nccl_one_rank_logs")))["suspects"] == []


def fold(line, width):
    return [line[start : start + width] for start in range(0, len(line), width)]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_wrapped_log_blames_no_innocent_rank(name, tmp_path):
    lines = without(r"^frame", text(name)).splitlines()
    for wrap in (fold, textwrap.wrap):
        for width in (72, 80, 132):
            wrapped = (piece for line in lines for piece in wrap(line, width) or [""])
            (tmp_path / "job.log").write_text("\n".join(wrapped))
            assert set(suspects(tmp_path)) <= set(EXPECTED[name][0]), (wrap, width)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_rank_whose_file_is_missing_is_not_blamed(name, tmp_path):
    lines = text(name).splitlines(True)
    launcher = "".join(line for line in lines if re.match(r"[WE]\d{4} ", line))
    for lost in range(4):
        for rank in range(8):
            own = [line for line in lines if f"[rank{rank}]" in line and rank != lost]
            (tmp_path / f"node{rank}.log").write_text("".join(own) + launcher * (rank == 0))
        assert set(suspects(tmp_path)) <= set(EXPECTED[name][0]), lost


def test_the_report_opens_with_the_rank_and_follows_the_waiting_to_it():
    _, out, _ = command("diagnose", LOGS / "nccl_sleeps.log", "--tp", 2, "--pp", 2)
    assert out.startswith("Look first at rank 5 (tp 1; dp 0; pp 1; on node0): it alone reports no")
    report = diagnose(LOGS / "nccl_sleeps.log")
    assert [ranks for ranks, _ in sides(report)][:2] == [[5], [4]]
    assert report["findings"][0]["ranks"] == list(range(8))


def test_sizes_and_call_sites_are_given():
    assert sides(diagnose(LOGS / "nccl_sizes_differ.log")) == [
        ([0, 1], "all_reduce of 1024 elements"),
        ([2, 3], "all_reduce of 4194304 elements"),
    ]
    (finding,) = diagnose(LOGS / "nccl_moe_hang.log")["findings"]
    assert "moe_utils.py" in finding["sides"][1]["site"][0]
    assert "patch_megatron" in finding["remedy"]


def test_an_exception_comes_before_the_timeouts_that_it_caused(read):
    log = text("nccl_runs_out_of_memory")
    assert "OutOfMemoryError" in read(log)["headline"]
    # The watchdog can abort the rank before Python prints. Then only its barrier gives it away.
    report = read(without(r"^\[rank3\]: ", log), "--tp", 2)
    assert (report["suspects"], verdicts(report)) == ([3], [("missing-rank", ["tp"])])
    assert "OutOfMemoryError" in report["notes"][0]


def test_the_grid_comes_from_megatrons_arguments_or_from_flags(read):
    def place(report):
        return report["findings"][0]["sides"][0]["coordinates"]

    log = text("nccl_sleeps")
    assert place(read(log)) == {"tp": [1], "pp": [1]}  # The groups cannot tell dp from cp.
    whole = {"tp": [1], "dp": [0], "pp": [1]}
    assert place(read(ARGUMENTS + log)) == place(read(log, "--tp", 2, "--pp", 2)) == whole
    status, _, error = command("diagnose", LOGS / "nccl_sleeps.log", "--tp", 8)
    assert (status, "Correct the grid flags" in error) == (2, True)


PREFIXES = {
    "slurm": lambda line: f"  0: {line}",
    "collector": lambda line: f"2026-03-02T11:15:07.123Z node0: {line}",
    "colours": lambda line: f"\x1b[36m(Worker pid=7, ip=node0)\x1b[0m \x1b[1;31m{line}",
    "windows": lambda line: line.replace("\n", "\r\n"),
    "old Mac": lambda line: line.replace("\n", "\r"),
    "progress bar": lambda line: line.replace("[rank", "50%|##  | 1/2\r 60%|###| [rank"),
}


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("name", ["nccl_sleeps", "nccl_is_killed", "gloo_runs_out_of_memory"])
def test_prefixes_change_nothing(read, name, prefix):
    log = "".join(map(PREFIXES[prefix], text(name).splitlines(True)))
    assert read(codecs.BOM_UTF8 + log.encode()) == read(text(name))


def test_lines_may_run_together_and_interleave(read):
    log = text("nccl_sleeps")
    assert read(re.sub(r"\. ?\n(?=\[rank)", ".", log)) == read(log)
    lines = text("gloo_runs_out_of_memory").splitlines(True)
    ranks = [[line for line in lines if line.startswith(f"[rank{n}]")] for n in range(4)]
    mixed = [own[n] for n in range(len(lines)) for own in ranks if n < len(own)]
    assert read("".join(mixed))["suspects"] == [3]


def test_older_wording_without_descriptions(read):
    log = re.sub(r"PG ID (\d+) PG GUID \d+\(\w+\)", r"PG \1", text("nccl_sleeps"))
    old = "Exception (either an error or timeout) detected by watchdog at work"
    assert read(log.replace(" failure detected by watchdog at work sequence id", old))[
        "suspects"
    ] == [5]


def test_groups_with_no_name_are_not_listed_rank_by_rank(read):
    log = "".join(timeout(rank, 7, "1") for rank in range(16)).replace("PG ID", "PG")
    report = read(log)
    assert verdicts(report) == [("timeout", ["an unnamed group"])]
    assert [ranks for ranks, _ in sides(report)] == [list(range(16))]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_rank_whose_lines_are_all_cut_with_no_mark_is_not_blamed_for_that(name, tmp_path):
    at_fault = EXPECTED[name][0]
    # The launcher names a rank that was killed, and torch's desync report one that lags.
    is_named_by_others = name in ("nccl_is_killed", "nccl_desync_report")
    for lost in range(8):
        (tmp_path / "job.log").write_text(without(rf"\[(rank|default){lost}\]", text(name)))
        found = set(suspects(tmp_path))
        assert found <= set(at_fault), lost
        assert lost not in found or is_named_by_others, lost


def test_a_rank_that_wrote_nothing_is_listed_at_the_call_that_lacks_it(read):
    report = read(without(r"\[rank5\]", text("nccl_sleeps")))
    assert (report["suspects"], verdicts(report)) == ([], [("missing-rank", ["tp"])])
    assert sides(report)[0] == ([5], "not heard from; get its log")
    assert "nothing is heard from rank 5" in report["headline"]


def test_a_rank_that_reports_no_call_is_named_only_from_a_whole_log(read):
    log = text("nccl_sleeps")
    folded = log.replace("timing out.", "timing out. [repeated 2x across cluster]")
    for partial in (folded, without(r"\[rank7\]", log), log[: log.index("Stack trace of")]):
        assert read(partial)["suspects"] == []


def test_a_summary_alone_does_not_blame_the_ranks_that_the_launcher_killed(read):
    log = text("nccl_is_killed")
    summary = log[log.index("Failures:") :].replace("exitcode  : -15", "exitcode  : -9")
    assert summary.count("exitcode  : -9") > 1
    assert read(summary)["suspects"] == [2]


def test_a_stuck_watchdog_is_reported_without_blame(read):
    report = read(without("WorkNCCL|detected by", text("nccl_frees_memory_while_stuck")))
    assert (report["suspects"], verdicts(report)) == ([], [("stuck-watchdog", [])])


def test_only_the_first_launch_counts(read):
    later = text("nccl_sleeps_among_experts").replace("1226 09:", "1226 11:")
    report = read(text("nccl_sleeps") + later)
    assert report["suspects"] == [5]
    assert "another launch" in report["notes"][0]


def test_stacks_alone_name_the_rank_that_is_in_no_call(read, tmp_path):
    faulthandler = text("gloo_sleeps").partition("Traceback")[0]
    for report in (diagnose(LOGS / "py_spy_sleeps"), read(faulthandler)):
        assert report["suspects"] == [1]
        assert "read_slow_disk" in report["findings"][0]["sides"][0]["site"][0]
    nameless = read("".join(path.read_text() for path in (LOGS / "py_spy_sleeps").iterdir()))
    assert (nameless["status"], nameless["suspects"]) == (2, [])
    assert re.search(r"process \d+: stands at .* in read_slow_disk", nameless["notes"][0])


def test_files_folders_and_standard_input_mix(tmp_path, monkeypatch):
    lines = text("nccl_sleeps").splitlines(True)
    (folder := tmp_path / "run/attempt_0/0").mkdir(parents=True)
    (folder / "stderr.log").write_text("".join(lines[:100]))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("".join(lines[100:]).encode())))
    assert diagnose(tmp_path, "--tp", 2, "--pp", 2, "-")["suspects"] == [5]
    both = diagnose(LOGS / "nccl_sleeps.log", DATA / "nccl/sleeps")
    assert (both["suspects"], both["calls_analysed"]) == ([5], 338)
    assert "on node0" in both["headline"]


def test_no_log_clears_a_job(read):
    handled = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nOSError: retrying\n'
    warned = "".join(
        f"[rank1]:W0302 11:15:07 dynamo.py:1] {line}" for line in handled.splitlines(True)
    )
    log = ARGUMENTS + handled + warned + "iteration 2\n"
    report = read(log)
    assert (report["status"], report["findings"]) == (2, [])
    assert "pgcollection stacks" in report["notes"][-1]
    assert read(log + "[after training is done] datetime: 2026-03-02\n")["status"] == 2


def test_an_abort_that_names_no_rank_is_no_healthy_log(read):
    report = read("terminate called after throwing 'c10::Error'\n  what():  CUDA error: ECC\n")
    assert (report["status"], report["suspects"]) == (2, [])
    assert "CUDA error: ECC" in report["notes"][0]


def test_text_from_a_log_cannot_drive_the_terminal(tmp_path):
    log = text("gloo_runs_out_of_memory").replace(
        "RuntimeError: [enforce", "OSError: \x1b]0;x\x07\x9b["
    )
    (tmp_path / "job.log").write_text(log)
    out = command("diagnose", tmp_path / "job.log")[1]
    assert r"\x1b]0;x\x07" in out
    assert out.replace("\n", "").isprintable()


@given(
    st.lists(st.sampled_from([b"a marker of 15b", b"another, longer marker", b"a marker", b"x"]))
)
def test_the_scan_finds_every_marker_at_any_alignment(pieces):
    markers = ["a marker of 15b", "another, longer marker"]
    log = b"".join(pieces)
    found = list(MarkerIndex(markers).find(log))
    spans = [match.span() for match in re.finditer("|".join(markers).encode(), log)]
    assert len(found) == len(spans)
    assert all(start <= position < end for position, (start, end) in zip(found, spans, strict=True))


@settings(max_examples=20)
@given(st.sampled_from(sorted(EXPECTED)), st.data())
def test_no_damage_to_a_log_gives_a_traceback(tmp_path_factory, name, data):
    log = text(name)
    numbers = [match.span() for match in re.finditer(r"(?<=[ =k(])\d+(?=[\],) ])", log)]
    start, end = data.draw(st.sampled_from(numbers))
    log = log[:start] + data.draw(st.sampled_from(["", "0", "999", "9" * 5000, "\0\n"])) + log[end:]
    (path := tmp_path_factory.mktemp("log") / "job.log").write_text(log)
    assert command("diagnose", path)[0] in (0, 1, 2)


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "set_timeout"), reason="the job cannot shorten Gloo's timeout"
)
def test_this_torchs_own_words_for_an_exception_and_the_timeouts_after_it(tmp_path, monkeypatch):
    # Each world that an earlier test made in this process has added its own rank's prefix.
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)

    def fault(trainer):
        """No timeout is short until rank 3 needs no peer to reach its exception."""
        shorten = functools.partial(hang_megatron.set_timeout, 1)
        hang_megatron.before_tp_all_reduce(trainer, dist.get_rank(), shorten)
        hang_megatron.runs_out_of_memory(trainer)

    monkeypatch.setitem(hang_megatron.CASES, "fault", (fault, hang_megatron.TP2, {}))

    def rank():
        os.dup2(os.open(tmp_path / f"rank-{dist.get_rank()}.log", os.O_WRONLY | os.O_CREAT), 2)
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
        try:
            hang_megatron.run("fault", timeout=DEADLINE)
        except RuntimeError:
            sys.excepthook(*sys.exc_info())

    with megatron_on_cpu():
        run_on_ranks(rank, 4, timeout=DEADLINE)
    report = diagnose(tmp_path)
    assert (report["suspects"], verdicts(report)) == ([3], [("rank-failure", [])])
    assert "allocate_too_much" in report["findings"][0]["sides"][0]["site"][0]


def test_a_failed_checkpoint_blames_only_the_rank_that_could_not_write(read):
    log = text("gloo_checkpoint_disk_full")
    for report in (read(log), read(without(r"\[rank2\]", log))):
        assert report["suspects"] == [2]
        assert "No space left on device" in report["headline"]


def test_a_checkpoint_of_a_part_of_the_job_does_not_number_its_ranks(read):
    log = without(r"^(?!\[rank)", text("gloo_checkpoint_disk_full"))
    report = read(re.sub(r"\[rank(\d)\]", lambda tag: f"[rank{int(tag[1]) + 4}]", log))
    assert report["suspects"] == []
    assert re.search("member 2 of the checkpoint's group.*No space left", report["headline"])


def test_a_reset_of_the_programs_own_connection_is_its_own_failure(read):
    own = "ConnectionResetError: [Errno 104] Connection reset by peer"
    report = read(re.sub(r"RuntimeError: \[enforce.*", own, text("gloo_runs_out_of_memory")))
    assert (report["suspects"], own in report["headline"]) == ([3], True)


def test_a_handled_exception_does_not_blame_a_rank_that_waits_like_the_rest(tmp_path):
    handled = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nOSError: retrying\n'
    waits, sleeps = ((LOGS / f"py_spy_sleeps/rank-{rank}.txt").read_text() for rank in (0, 1))
    waits = waits.replace("all_reduce (", "barrier (")
    for rank, log in enumerate([waits, sleeps, handled + waits, waits]):
        (tmp_path / f"rank-{rank}.txt").write_text(log)
    assert diagnose(tmp_path)["suspects"] == [1]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (text("gloo_is_terminated"), "torchrun got signal 15"),
        (
            "slurmstepd: error: *** JOB 7 ON node0 CANCELLED AT 2026-03-02T11:15:07 DUE TO TIME "
            "LIMIT ***\n",
            "Slurm cancelled it due to time limit",
        ),
    ],
    ids=["torchrun", "slurm"],
)
def test_a_job_that_was_stopped_is_neither_blamed_nor_cleared(read, log, cause):
    report = read(log)
    assert (report["status"], report["findings"]) == (2, [])
    assert cause in report["notes"][0]
    hang = ARGUMENTS + text("nccl_sleeps")
    assert read(ARGUMENTS + log + hang) == read(hang)  # Requeued, into the same file.


@pytest.mark.parametrize(
    "names",
    [("nccl_sleeps", "nccl_one_rank_logs"), ("nccl_moe_hang", "nccl_frees_memory_while_stuck")],
)
def test_the_calls_of_two_jobs_that_ran_at_once_are_not_compared(read, names):
    for report in (read("".join(map(text, names))), diagnose(*(LOGS / f"{n}.log" for n in names))):
        assert (report["status"], report["suspects"]) == (2, [])
        assert "several jobs" in report["notes"][0]


def test_a_path_after_a_flag_with_underscores_is_read():
    flag = ["--tensor_model_parallel_size", 2]
    assert diagnose(LOGS / "gloo_is_terminated.log", *flag, DATA / "nccl/sleeps")["suspects"] == [5]


def timeout(rank, sequence, group="0 PG GUID 0(default_pg)"):
    """The two lines of a real timeout, with other numbers."""
    lines = "".join(text("nccl_one_rank_logs").splitlines(True)[:2])
    lines = re.sub(r"(rank|Rank )1\b", rf"\g<1>{rank}", lines)
    lines = re.sub(r"(SeqNum=|id: )4", rf"\g<1>{sequence}", lines)
    return lines.replace("2 PG GUID 2(DATA_PARALLEL_GROUP)", group)


@pytest.mark.parametrize(
    ("group", "name"), [("0 PG GUID 0(default_pg)", "world"), ("3 PG GUID 9(critic)", "critic")]
)
@pytest.mark.parametrize(
    ("numbers", "minority"),
    [([7, 7, 6, 7], [2]), ([7, 8, 7, 7, 7, 6], [1, 5]), ([7, 7, 6, 6], [])],
)
def test_members_that_wait_at_different_sequence_numbers(read, numbers, minority, group, name):
    report = read("".join(timeout(rank, number, group) for rank, number in enumerate(numbers)))
    assert (verdicts(report), report["suspects"]) == ([("sequence-mismatch", [name])], minority)


def test_a_minority_is_not_blamed_while_a_member_is_not_heard_from(read):
    """A broadcast's root gets ahead of its peers, who wait for that member."""
    report = read("".join(timeout(rank, 7 + (rank == 0)) for rank in range(6)), "--world-size", 7)
    assert (verdicts(report), report["suspects"]) == ([("sequence-mismatch", ["world"])], [])


def test_status_lines_name_those_that_never_made_the_call_whatever_they_raise_later(read):
    report = diagnose(LOGS / "nccl_two_wait_in_gloo.log")
    absent, waiting = report["findings"][0]["sides"]
    assert (absent["ranks"], waiting["ranks"]) == ([2, 3], [0, 1])
    assert "two_wait_in_gloo" in absent["site"][0]
    assert "never made this call" in report["findings"][0]["proved"]
    # A status line tells only of the default group.
    log = text("nccl_two_wait_in_gloo").replace("Last enqueued NCCL work", "")
    assert read(log)["suspects"] == [2, 3]


def test_two_stuck_watchdogs_are_both_named(read):
    stuck = next(
        s for s in text("nccl_frees_memory_while_stuck").splitlines(True) if "got stuck" in s
    )
    launcher = launcher_of("nccl_sleeps")
    report = read(stuck.replace("rank0", "rank2") + stuck.replace("rank0", "rank6") + launcher)
    assert (verdicts(report), report["suspects"]) == ([("stuck-watchdog", [])], [2, 6])
    assert "alone" not in report["headline"]


def test_evidence_on_disk_comes_before_a_second_hang(read):
    def advice(log):
        return " ".join(read(log)["notes"])

    dumped = text("nccl_sleeps")
    plain = without("preparing to dump", dumped)
    assert "run the job again" in advice(plain)
    for log, place in [
        (dumped, "~/.cache/torch/comm_lib_trace_rank_*"),
        (plain + "[rank0]: ProcessGroupNCCL dumping nccl trace to /fr/rank_0\n", "/fr/rank_*"),
        (
            plain.replace("timing out.", "timing out. [repeated 2x across cluster]"),
            "session_latest",
        ),
        (without(r"\[rank[1-7]\]", plain), "--log-dir"),
    ]:
        assert place in advice(log)
        assert "run the job again" not in advice(log)


def test_a_desync_report_names_a_rank_from_an_excerpt(read):
    def messages_of(rank):
        messages = re.split(r"(?m)^(?=\S)", text("nccl_desync_report"))
        return [message for message in messages if message.startswith(f"[rank{rank}]:[E")]

    assert read("".join(messages_of(0)))["suspects"] == [3]
    # Rank 2's first report is of its expert group, in which rank 3 is number 1.
    on_experts = "".join(messages_of(2)[:3])
    assert "[1] finished" in on_experts
    assert read(on_experts, "--ep", 2, "--world-size", 4)["suspects"] == [3]
    assert read(messages_of(2)[1])["suspects"] == []
    # With no line that names the group, only its size can show that it is the whole job.
    assert read(messages_of(0)[1], "--world-size", 4)["suspects"] == [3]
    for flags in ([], ["--world-size", 8]):
        bare = read(messages_of(0)[1], *flags)
        assert (bare["suspects"], "blames rank 3 of a group" in bare["notes"][0]) == ([], True)


def failed_transfer(host, peer, words="with status=12 opcode=0 len=0 vendor err 129 (Recv)"):
    return (
        f"{host}:3468:3905 [4] transport/net_ib.cc:1615 NCCL WARN NET/IB : Got completion from "
        f"peer {peer}<54862> {words}\n"
    )


@pytest.mark.parametrize(
    ("links", "hosts"),
    [
        ([("node0", "10.0.0.7"), ("node1", "10.0.0.7"), ("node7", "10.0.0.1")], ["10.0.0.7"]),
        ([("node7", "10.0.0.1"), ("node7", "10.0.0.2")], ["node7"]),
        ([("node0", "fe80::966d%ib0")], ["fe80::966d%ib0", "node0"]),
    ],
)
def test_failed_infiniband_transfers_name_the_host_that_they_have_in_common(read, links, hosts):
    log = "".join(failed_transfer(*link) for link in links)
    report = read(log + timeout(0, 7) + timeout(1, 7))
    assert (verdicts(report), report["hosts"]) == ([("network", [])], hosts)
    assert report["headline"].startswith(f"Look first at {hosts[0]}")
    assert read(log + text("nccl_sleeps"))["suspects"] == [5]


def test_a_failed_host_and_a_rank_that_left_nothing_are_both_shown(read, tmp_path):
    links = failed_transfer("node0", "10.0.0.7") + failed_transfer("node1", "10.0.0.7")
    from_log = read(links + without(r"\[rank5\]", text("nccl_sleeps")))
    with_dumps = diagnose(tmp_path / "job.log", *(DATA / "nccl/sleeps").glob("*[!5]"))
    for report in (from_log, with_dumps):
        assert (report["suspects"], report["hosts"]) == ([], ["10.0.0.7"])
        assert ("missing-rank", ["tp"]) in verdicts(report)


def test_the_timeouts_of_the_nccl2_backend(read):
    launcher = launcher_of("nccl_one_rank_logs")
    log = "".join(
        f"[rank{rank}]:[E1226 09:44:49.842795361 WorkNCCL.cpp:190] [TC][rank={rank}][name=0] "
        "Operation timed out after 15012 ms\n"
        for rank in (0, 1, 3)
    )
    report = read(log + launcher)
    assert (verdicts(report), sides(report)[0][0]) == ([("missing-rank", ["world"])], [2])
    assert verdicts(read(log)) == [("timeout", ["world"])]


def test_a_rank_that_only_the_flags_tell_of_is_not_blamed():
    assert suspects(LOGS / "nccl_opposite_order.log", "--world-size", 5) == []


def test_the_launchers_output_alone_gives_exit_codes_and_no_suspect(read):
    report = read(launcher_of("gloo_runs_out_of_memory"))
    assert (report["status"], report["suspects"]) == (2, [])
    assert "ends with exit code 1" in report["notes"][0]


def test_a_rank_that_is_killed_before_a_restart_is_named_without_a_summary(read):
    log = without(r"^  (time|host|rank|exit)", text("nccl_is_killed"))
    assert "it is killed by SIGKILL" in read(log)["headline"]


def test_a_rank_that_the_summary_lacks_is_listed_when_its_peers_lose_their_connections(read):
    def lost(rank):
        return (
            f"[rank{rank}]: Traceback (most recent call last):\n"
            f'[rank{rank}]:   File "train.py", line 9, in step\n'
            f"[rank{rank}]: RuntimeError: [gloo/transport/pair.cc:5] Connection closed by peer\n"
        )

    def entry(rank):
        return (
            "  time      : 2026-03-02_11:15:07\n  host      : node0\n"
            f"  rank      : {rank} (local_rank: {rank})\n  exitcode  : 1 (pid: {70 + rank})\n"
        )

    errors = "".join(map(lost, (0, 1, 3)))
    failed = "E0302 11:15:07.1 69 api.py:1] failed (exitcode: 1) local_rank: 0 (pid: 70)\n"
    stop = "W0302 11:15:07.1 69 api.py:1] Sending process {} closing signal SIGTERM\n".format
    summary = failed + "".join(map(entry, (0, 1, 3)))
    for log in (errors, errors + stop(71) + stop(73) + summary):
        report = read(log)
        assert (report["suspects"], "no call of rank 2" in report["headline"]) == ([], True)


def test_an_error_of_a_ranks_own_gpu_is_its_failure(read):
    words = (
        "[rank2]:[E1226 09:44:49.8 ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank 2]"
    )
    words += " Process group watchdog thread terminated with exception: CUDA error: ECC error\n"
    report = read(timeout(0, 7) + words)
    assert (report["suspects"], "ECC error" in report["headline"]) == ([2], True)


def test_only_the_arguments_that_place_ranks_are_taken_from_the_log(read):
    others = "  min_dynamic_context_parallel_size ....... 3\n  data_parallel_size ....... 9\n"
    log = text("nccl_sleeps")
    assert read(ARGUMENTS + others + log) == read(ARGUMENTS + log)
    report = read(ARGUMENTS.replace("parallel size: 2\n", "parallel size: 4\n") + log)
    assert (report["suspects"], "do not fit" in report["notes"][0]) == ([5], True)


@pytest.mark.parametrize(
    ("first", "second"),
    [("gloo_runs_out_of_memory", "gloo_sleeps"), ("gloo_sleeps", "gloo_runs_out_of_memory")],
)
@pytest.mark.parametrize("banner", ["", ARGUMENTS.replace("size: 8", "size: 4").partition("\n")[0]])
def test_a_restart_on_gloo_is_passed_over(read, first, second, banner):
    later = text(second)[text(second).index("[rank") :]
    report = read(f"{banner}\n{text(first)}{banner}\n{later}")
    assert report["suspects"] == EXPECTED[first][1]
    assert "another launch" in report["notes"][0]


def test_an_exception_that_a_ray_actor_printed_and_never_came_back_from(read):
    handled = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nOSError: no data\n'
    tagged = "[rank2]:[W1226 09:44:01.1 ProcessGroupNCCL.cpp:1] a warning\n"
    log = textwrap.indent(tagged + handled, "(Worker pid=7) ") + timeout(0, 7) + timeout(1, 7)
    report = read(log)
    assert (report["suspects"], "OSError: no data" in report["headline"]) == ([2], True)


def test_calls_that_two_threads_reported_at_once_are_not_compared(read):
    first, on_first = timeout(0, 7).splitlines(True)
    second, on_second = timeout(0, 7, "3 PG GUID 9(critic)").splitlines(True)
    log = second.replace("NumelIn=", "NumelIn=9") + first + on_first + on_second + timeout(1, 7)
    assert [kind for kind, _ in verdicts(read(log))] == ["timeout"]
