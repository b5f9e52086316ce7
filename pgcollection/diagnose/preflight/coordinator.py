"""The process that imports Megatron once and forks the ranks.

The Megatron may be the user's own checkout, so this process too is kept from the user's files.
"""

import sys
import tempfile
import warnings
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

from pgcollection.diagnose.preflight.fake_backend import import_ahead
from pgcollection.diagnose.preflight.ranks import PreflightJob, fork_apart
from pgcollection.diagnose.preflight.recipe import import_training, preflight_recipe
from pgcollection.diagnose.preflight.rounds import preflight
from pgcollection.diagnose.preflight.sandbox import PreflightError, PrivateDisk
from pgcollection.diagnose.report import HangReport
from pgcollection.testing import megatron_on_cpu

_NO_DEADLINE = 1e8  # Each rank has its own.


def check(job: PreflightJob, *, shrink: bool, on_cpu: bool) -> HangReport:
    outputs = job.likely_outputs()
    with tempfile.TemporaryDirectory(prefix="pgcollection-", ignore_cleanup_errors=True) as name:
        work = partial(_coordinate, job, shrink, on_cpu, Path(name).resolve(), outputs)
        (ended,) = fork_apart(work, [0], _NO_DEADLINE, 1)
    if ended.failure:
        raise PreflightError(f"its main process {ended.failure}\n{ended.traceback}")
    report: HangReport = ended.value
    return report


def _coordinate(
    job: PreflightJob, shrink: bool, on_cpu: bool, scratch: Path, outputs: set[Path], rank: int
) -> HangReport:
    job.script.set_path()
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        disk = PrivateDisk(scratch, outputs)
        with warnings.catch_warnings(action="ignore"):
            if shrink:
                import_training()
            import_ahead()
            if on_cpu or shrink:
                stack.enter_context(megatron_on_cpu())
        disk.leave()  # Each rank makes its own, and overlays cannot be stacked at will.
        tempfile.tempdir = str(scratch)
        return preflight_recipe(job) if shrink else preflight(job)
