"""The pure analysis, on traces written out here."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgcollection import plan_grid
from pgcollection.diagnose.analysis import analyse
from pgcollection.diagnose.model import Call, Channel, Ending, Evidence, Frame, Group, Trace
from pgcollection.grid.table import ROWS

pytestmark = pytest.mark.any_release
DESCRIPTIONS = {row.field: row.description for row in ROWS}
WORLD = Group("0", range(4), "default_pg", "nccl")
LOW, HIGH = Group("1", (0, 1), "low", "nccl"), Group("2", (2, 3), "high", "nccl")


def call(group, op="all_reduce", size=4, line=1, **fields):
    site = (Frame("train.py", line, "step"),)
    return Call(op, group, site, dtype="float32", shapes=((size,),), **fields)


def job(*events_by_rank, ending=Ending.STOPPED):
    size = len(events_by_rank)
    return [Trace(rank, size, list(events), ending) for rank, events in enumerate(events_by_rank)]


def report_on(traces, **options):
    return analyse(Evidence(traces, **options))


def kinds(traces, **options):
    return [finding.kind for finding in report_on(traces, **options).findings]


def only_finding(traces, **options):
    (finding,) = report_on(traces, **options).findings
    return finding


def test_ranks_that_wait_behind_the_cause_are_not_reported():
    later = call(WORLD, line=9)
    finding = only_finding(job([call(LOW), later], [call(LOW, size=5), later], [later], [later]))
    assert (finding.kind, finding.ranks) == ("size-mismatch", [0, 1])


def test_a_later_mismatch_is_not_reported_but_an_independent_one_is():
    traces = job(
        [call(LOW), call(LOW, "broadcast")],
        [call(LOW, size=5), call(LOW)],
        [call(HIGH, "barrier")],
        [call(HIGH)],
    )
    assert kinds(traces) == ["size-mismatch", "op-mismatch"]


def test_two_ranks_that_disagree_are_named_before_the_rest_arrive():
    assert kinds(job([call(WORLD)], [call(WORLD, size=5)], [], [])) == ["size-mismatch"]


def test_equal_sizes_of_different_shapes_agree():
    square = Call("all_reduce", LOW, dtype="float32", shapes=((2, 2),))
    assert kinds(job([call(LOW)], [square])) == []


def test_the_end_of_a_chain_of_waiters_is_blamed():
    finding = only_finding(job([call(LOW)], [], [call(WORLD)], [call(WORLD)]))
    assert (finding.kind, finding.labels, finding.sides[0].ranks) == ("missing-rank", ["low"], [1])


def test_ranks_behind_one_that_waits_for_an_untraced_rank_are_not_reported():
    finding = only_finding(job([call(WORLD)], [call(WORLD)], [call(HIGH)], [])[:3])
    assert (finding.labels, finding.ranks) == (["high"], [2, 3])
    assert finding.suspects == []  # Every rank begins a trace, so its file is merely not here.


def test_an_exception_is_reported_even_if_nobody_waits_for_its_rank():
    traces = job([call(LOW)], [call(LOW)], ending=Ending.FINISHED)
    traces[1].ending, traces[1].error = Ending.RAISED, "MemoryError"
    finding = only_finding(traces)
    assert (finding.kind, finding.suspects) == ("rank-failure", [1])


def test_the_rank_that_raised_is_blamed_and_not_those_killed_after_it():
    traces = job([call(WORLD)], [call(WORLD)], [], [])
    traces[3].ending, traces[3].error = Ending.RAISED, "MemoryError"
    absent = only_finding(traces).sides[0]
    assert (absent.ranks, absent.action) == ([3], "never joins; raises MemoryError")


def test_a_rank_that_ends_inside_an_asynchronous_call_is_not_the_one_missing():
    a, b = call(LOW, "recv", peer=0, blocking=False), call(WORLD, "recv", peer=1)
    assert only_finding(job([], [a], [b])).sides[0].ranks == [0]


def test_a_skipped_call_among_lookalikes_is_traced_to_where_the_lines_part():
    first, second = call(LOW, line=1), call(LOW, line=2)
    finding = only_finding(job([first, second], [second], ending=Ending.FINISHED))
    earlier = {s.ranks[0]: s.site[0].line for s in finding.sides if "earlier" in s.action}
    assert earlier == {0: 1, 1: 2}


def test_a_rank_that_alone_makes_a_call_is_the_suspect():
    assert only_finding(job([], [call(WORLD)], [], [], ending=Ending.FINISHED)).suspects == [1]


def test_a_cycle_of_three():
    a, b, c = (Group(str(n), ranks, "", "") for n, ranks in enumerate([(0, 1), (1, 2), (0, 2)], 1))
    finding = only_finding(job([call(a)], [call(b)], [call(c)]))
    assert (finding.kind, len(finding.groups), finding.hazard) == ("order-cycle", 3, False)


@pytest.mark.parametrize(("waits", "hazard"), [([], True), ([0], False)])
def test_asynchronous_calls_deadlock_only_if_waited_for_at_once(waits, hazard):
    twin = Group("3", (0, 1), "twin", "nccl")
    a, b = call(LOW, blocking=False), call(twin, blocking=False)
    traces = job([a, *waits, b], [b, *waits, a], ending=Ending.FINISHED)
    assert only_finding(traces, simulated=True).hazard is hazard


def test_a_fault_behind_a_hazard_is_found_too():
    twin = Group("3", (0, 1), "twin", "nccl")
    a, b = call(LOW, blocking=False), call(twin, blocking=False)
    traces = job([a, b] * 50 + [call(LOW)], [b, a] * 50 + [call(LOW, size=1)])
    assert kinds(traces) == ["size-mismatch", "order-cycle"]


@pytest.mark.parametrize(("simulated", "hazard"), [(False, True), (True, False)])
def test_sends_that_crossed_in_a_run_that_ended_are_a_hazard(simulated, hazard):
    pair = Group("1", (0, 1), "", "gloo")
    events = [[call(pair, op, peer=peer) for op in ("send", "recv")] for peer in (1, 0)]
    assert only_finding(job(*events, ending=Ending.FINISHED), simulated=simulated).hazard is hazard


def test_threads_that_run_side_by_side_have_no_order():
    twin = Group("3", (0, 1), "twin", "gloo")
    a, b = call(LOW), call(twin, thread=1)
    assert kinds(job([a, b], [b, a])) == []


@pytest.mark.parametrize(
    ("backend", "batched", "expected"),
    [("nccl", False, ["order-cycle"]), ("nccl", True, []), ("gloo", False, [])],
)
def test_both_sides_irecv_first(backend, batched, expected):
    pair = Group("1", (0, 1), "", backend)
    events = [
        [
            *(call(pair, op, peer=p, blocking=False, batched=batched) for op in ("recv", "send")),
            0,
            1,
        ]
        for p in (1, 0)
    ]
    assert kinds(job(*events)) == expected


def test_a_cycle_says_which_call_is_on_which_group_and_with_which_tag():
    twin = Group("3", (0, 1), "twin", "gloo")
    text = report_on(job([call(LOW)], [call(twin)])).render("text")
    assert "rank 0: on low, enters all_reduce before its all_reduce" in text
    traces = job([call(twin, "send", peer=1, tag=1)], [call(twin, "recv", peer=0, tag=2)])
    sender, _ = only_finding(traces).sides
    assert sender.action == "enters send to rank 1 with tag 1 before its send with tag 2"


def test_a_send_that_nobody_receives():
    traces = job([call(LOW, "send", peer=1, blocking=False)], [], ending=Ending.FINISHED)
    assert kinds(traces) == ["p2p-mismatch"]


def test_a_receive_from_any_source_is_not_judged():
    report = report_on(job([call(LOW, "recv")], [call(LOW, "send", peer=0)]))
    assert not report.findings
    assert "any source" in report.notes[0]


def test_a_member_that_never_creates_its_group():
    assert kinds(job([call(LOW, "new_group")], [], ending=Ending.FINISHED)) == ["group-creation"]


def test_parallel_groups_with_one_fault_make_one_finding_with_ranges_and_coordinates():
    plan = plan_grid(64, tensor_model_parallel_size=2, pipeline_model_parallel_size=4)
    made = {
        (field, tuple(ranks)): Group(
            f"{field}{ranks[0]}", tuple(ranks), DESCRIPTIONS[field], "nccl"
        )
        for field in ("tp", "dp", "pp")
        for ranks in plan.groups(field)
    }
    traces = []
    for rank in range(64):
        groups = [made[field, tuple(plan.ranks(field, rank))] for field in ("tp", "dp", "pp")]
        traces.append(Trace(rank, 64, [call(groups[2], size=14 + (rank > 15))], groups=groups))
    text = report_on(traces).render("text")
    assert "ranks 0-15 (tp 0-1; dp 0-7; pp 0): all_reduce of 14 float32" in text
    assert "ranks 16-63 (tp 0-1; dp 0-7; pp 1-3): all_reduce of 15 float32" in text
    assert text.endswith("1 finding in 64 calls on 64 ranks.")


def test_coordinates_are_those_of_the_grid_that_the_group_belongs_to():
    first = [Group("1", (0, 1), DESCRIPTIONS["dp"], "")]
    second = [Group("3", (0,), DESCRIPTIONS["dp"], ""), Group("4", (0, 1), DESCRIPTIONS["tp"], "")]
    for group, axis in ((first[0], "dp"), (second[1], "tp")):
        traces = job([call(group)], [call(group, size=5)])
        traces[0].groups = first + second
        assert only_finding(traces).sides[0].coordinates == {axis: [0]}


def healthy_job(seed):
    """Calls in one global order, so that any fault is one that the test then adds."""
    chance = random.Random(seed)
    groups = [WORLD, LOW, HIGH, Group("3", (0, 2), "even", "nccl")]
    events = [[] for _ in range(4)]
    for line in range(40):
        group, size = chance.choice(groups), 10 + line
        if chance.random() < 0.3:
            sender, receiver = chance.sample(group.ranks, 2)
            events[sender].append(call(group, "send", size, line, peer=receiver))
            events[receiver].append(call(group, "recv", size, line, peer=sender))
        else:
            shared = call(group, "all_reduce", size, line, blocking=chance.random() < 0.7)
            for rank in group.ranks:
                events[rank].append(shared)
    return job(*events, ending=Ending.FINISHED)


def wrap(trace, count):
    for event in trace.events[:count]:
        channel: Channel = event.channel(trace.rank)
        trace.dropped[channel] = trace.dropped.get(channel, 0) + 1
    del trace.events[:count]


@settings(max_examples=60)
@given(st.integers(), st.lists(st.integers(0, 30), min_size=8, max_size=8))
def test_a_healthy_job_has_no_finding_however_its_traces_are_wrapped_or_cut(seed, places):
    traces = healthy_job(seed)
    for trace, start, length in zip(traces, places[:4], places[4:], strict=True):
        wrap(trace, start)
        if length < len(trace.events):
            trace.events[length:], trace.ending = [], Ending.CUT
    assert kinds(traces) == []


@settings(max_examples=60)
@given(st.integers(), st.integers(0, 3), st.integers(0, 99))
def test_one_wrong_size_anywhere_is_the_only_finding(seed, rank, place):
    traces = healthy_job(seed)
    events = traces[rank].events
    right = events[place := place % len(events)]
    line = right.site[0].line
    events[place] = call(right.group, right.op, 1, line, peer=right.peer, blocking=right.blocking)
    finding = only_finding(traces)
    assert finding.kind == ("size-mismatch" if right.peer is None else "p2p-mismatch")
    assert {side.site[0].line for side in finding.sides} == {line}
