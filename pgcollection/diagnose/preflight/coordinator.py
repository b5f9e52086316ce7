"""The process that imports Megatron once and forks the ranks.

The Megatron may be the user's own checkout, so this process too is kept from the user's files.
"""

import pickle
import sys
import tempfile
import warnings
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

from pgcollection.diagnose.preflight import sandbox
from pgcollection.diagnose.preflight.fake_backend import import_ahead
from pgcollection.diagnose.preflight.ranks import PreflightJob, likely_outputs
from pgcollection.diagnose.preflight.recipe import import_training, preflight_recipe
from pgcollection.diagnose.preflight.rounds import preflight
from pgcollection.diagnose.preflight.sandbox import PreflightError
from pgcollection.diagnose.report import HangReport
from pgcollection.grid.errors import GridError
from pgcollection.ranks.fork import Supervisor
from pgcollection.testing import megatron_on_cpu

_NO_DEADLINE = 1e8  # Each rank has its own.


def check(job: PreflightJob, *, shrink: bool, on_cpu: bool) -> HangReport:
    if sys.platform != "linux":
        raise PreflightError("it needs Linux, to keep the script from changing your files.")
    outputs = likely_outputs(job.script)
    with tempfile.TemporaryDirectory(prefix="pgcollection-", ignore_cleanup_errors=True) as name:
        work = partial(_coordinate, job, shrink, on_cpu, Path(name).resolve(), outputs)
        with Supervisor(work, [0], _NO_DEADLINE, first=sandbox.enter_namespaces) as supervisor:
            while not (exits := supervisor.poll()):
                pass
    (ended,) = exits
    if not ended.failure:
        report: HangReport = ended.value
        return report
    error = pickle.loads(ended.pickled_error) if ended.pickled_error else None
    if isinstance(error, PreflightError | GridError):
        raise PreflightError(error)
    raise PreflightError(f"the process that imports Megatron {ended.failure}\n{ended.traceback}")


def _coordinate(
    job: PreflightJob, shrink: bool, on_cpu: bool, scratch: Path, outputs: list[Path], rank: int
) -> HangReport:
    job.script.set_path()
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        disk = sandbox.PrivateDisk(scratch, outputs)
        with warnings.catch_warnings(action="ignore"):
            if shrink:
                import_training()
            import_ahead()
            if on_cpu or shrink:
                stack.enter_context(megatron_on_cpu())
        disk.leave()  # Each rank makes its own, and overlays cannot be stacked at will.
        tempfile.tempdir = str(scratch)
        return preflight_recipe(job) if shrink else preflight(job)
