import os
import re
import socket
import subprocess
import sys

import megatron.core  # noqa: F401  (Once, not in every inner run.)
import pytest
import torch.distributed as dist

from pgcollection.testing import run_on_ranks
from tests.testing import lockstep_cases

HOME = os.path.expanduser("~")
HEADER = """\
import contextlib, pytest, torch, torch.distributed as dist
from megatron.core import mpu
from pgcollection.testing import run_on_ranks
def read():
    mpu.get_context_parallel_group(check_initialized=False)
def swallow():
    with contextlib.suppress(AssertionError):
        read()
@pytest.fixture
def model():
    read()
"""

GRIDS = """
seen = []

@pytest.mark.forbid_global_process_groups
@pytest.mark.parametrize("grid_pg_collection", [{}, {"tp": 2}, {"pp": 3}], indirect=True, ids=str)
def test_sum(grid_pg_collection):
    total = torch.ones(1)
    dist.all_reduce(total, group=grid_pg_collection.tp)
    assert total == dist.get_world_size() / grid_pg_collection.dp.size()
    assert not mpu.is_initialized()
    seen.append(grid_pg_collection.tp)

def test_destroyed(grid_pg_collection):
    with pytest.raises((ValueError, TypeError)):  # The second is torch 2.6's.
        dist.get_backend(seen[0])
"""


@pytest.fixture
def run(pytester):
    """Run pytest on the source in a fork. Give each test's outcome, and the output."""

    def run(source, *options):
        pytester.makepyfile(test_it=HEADER + source)

        def in_fork():
            dist.destroy_process_group()
            result = pytester.runpytest("-rs", "--strict-markers", "--tb=short", *options)
            outcomes = {}
            for report in result.reprec.getreports("pytest_runtest_logreport"):
                name = report.nodeid.partition("::")[2]
                if report.failed and report.when != "call":
                    outcomes[name] = f"error in {report.when}"
                elif report.when == "call" or report.skipped:
                    outcomes[name] = report.outcome
            assert not dist.is_initialized()
            return outcomes, result.stdout.str()

        return run_on_ranks(in_fork, 1)[0]

    return run


def test_a_run_that_does_not_ask_imports_no_torch(pytester):
    pytester.makepyfile("""
        import sys
        def test_light():
            assert "pgcollection.testing.plugin" in sys.modules
            assert not {"torch", "megatron"} & sys.modules.keys()
    """)
    pytester.runpytest_subprocess(timeout=120).assert_outcomes(passed=1)


def test_the_marker_and_the_fixture(run):
    outcomes, output = run("""
forbid = pytest.mark.forbid_global_process_groups
@forbid
def test_clean(): pass
@forbid
def test_marked(): read()
@forbid
def test_swallowed(): swallow()
@forbid
def test_on_ranks(): run_on_ranks(swallow, 2)
@forbid
def test_in_fixture(model): pass
@forbid(allow=["get_context_parallel_group"])
def test_allowed(): read()
def test_fixture(no_global_process_groups): swallow()
def test_late_fixture(request):
    request.getfixturevalue("no_global_process_groups")
    swallow()
def test_unguarded(model): read()
""")
    assert outcomes == {
        **dict.fromkeys(["test_clean", "test_allowed", "test_unguarded"], "passed"),
        **dict.fromkeys(["test_marked", "test_swallowed", "test_on_ranks"], "failed"),
        **dict.fromkeys(["test_fixture", "test_late_fixture"], "failed"),
        "test_in_fixture": "error in setup",
    }
    assert "test_it.py:5: get_context_parallel_group reads the global grid" in output


def test_the_ini_option_and_the_closest_marker(run, pytester):
    pytester.makeini("[pytest]\nforbid_global_process_groups = true")
    outcomes, _ = run("""
def test_plain(): read()
@pytest.mark.allow_global_process_groups
class TestOld:
    def test_out(self, model): read()
    @pytest.mark.forbid_global_process_groups
    def test_back_in(self): read()
""")
    assert list(outcomes.values()) == ["failed", "passed", "failed"]


def test_the_report_lists_call_sites_and_fails_nothing(run):
    source = """
@pytest.mark.forbid_global_process_groups
def test_marked(): read(); read()
def test_in_fixture(model): pass
def test_on_ranks(): run_on_ranks(lambda: mpu.get_embedding_group(False), 2)
"""
    outcomes, output = run(source, "--report-global-process-groups")
    assert list(outcomes.values()) == ["passed"] * 3
    assert "call sites that read the global grid: 2" in output
    assert [line for line in output.splitlines() if "; use " in line] == [
        "test_it.py:5: get_context_parallel_group in 2 tests; use pg_collection.cp",
        "test_it.py:16: get_embedding_group in 1 test; use pg_collection.embd",
    ]


def test_the_grid_fixture_under_plain_pytest(run):
    mistakes = """
@pytest.mark.parametrize("grid_pg_collection", [{"tp": 0}, {"tpp": 2}, 2], indirect=True)
def test_mistake(grid_pg_collection): pass
"""
    outcomes, output = run(GRIDS + mistakes)
    expected = ["passed", "skipped", "skipped", "passed", *["error in setup"] * 3]
    assert list(outcomes.values()) == expected
    assert (
        "{'pp': 3} does not fit a world size of 1: run it with torchrun --nproc-per-node 3"
        in output
    )
    assert "Did you mean 'tp'?" in output


def test_pytest_6_and_pluggy_1_0_run_a_suite_that_does_not_ask(pytester, monkeypatch, tmp_path):
    old = ["pytest==6.2.5", "pluggy==1.0.0"]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--retries", "0"]
    with monkeypatch.context() as patch:
        patch.setenv("HOME", HOME)  # pytester hides pip's settings.
        if subprocess.run([*pip, "--target", tmp_path, *old], timeout=240).returncode:
            pytest.skip("cannot download the old releases")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Others need a later pytest.
    pytester.makepyfile("def test_plain(): pass\ndef test_asks(no_global_process_groups): pass")
    command = "-m pytest -p pgcollection.testing.plugin --assert=plain"
    result = pytester.run(sys.executable, *command.split(), timeout=240)
    result.stdout.fnmatch_lines(["*pytest-6.2.5*pluggy-1.0.0", "*needs a later pytest*"])
    result.assert_outcomes(passed=1, errors=1)


@pytest.mark.slow
def test_under_torchrun_every_rank_reaches_the_end_with_the_same_outcomes(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    swallowed = "\ndef test_swallowed(no_global_process_groups): swallow()"
    xfail = "\n@pytest.mark.xfail(raises=AssertionError, strict=True)"
    pytester.makepyfile(test_it=HEADER + GRIDS + xfail + swallowed)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launch = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    command = f"{launch} --nproc-per-node 2 --log-dir logs --redirects 1 -m pytest"
    options = "-q -rA -p no:cacheprovider -o rank_stall_seconds=2"
    arguments = [*command.split(), *options.split(), lockstep_cases.__file__, "test_it.py"]
    assert pytester.run(sys.executable, *arguments, timeout=400).ret == 1
    logs = [path.read_text() for path in sorted(pytester.path.glob("logs/**/stdout.log"))]
    assert len(logs) == 2
    lockstep_cases.check_report(logs[0], rank=0)
    lockstep_cases.check_report(logs[1], rank=1)
    for log in logs:
        assert len(re.findall(r"^PASSED .*::test_(sum|destroyed)", log, re.M)) == 3
        assert "1 xfailed" in log
