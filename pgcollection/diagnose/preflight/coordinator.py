"""The process that imports Megatron once, has it shrink a recipe if asked, and forks the ranks.

The Megatron may be the user's own checkout, so this process too is kept from the user's files.
"""

import argparse
import importlib
import os
import sys
import tempfile
import warnings
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pgcollection.compat.patches import Feature
from pgcollection.diagnose.preflight.ranks import PreflightJob, Stop, fork_apart, run_ranks
from pgcollection.diagnose.preflight.rounds import crashes, preflight
from pgcollection.diagnose.preflight.sandbox import PrivateDisk
from pgcollection.diagnose.preflight.shrink import shrink
from pgcollection.diagnose.report import HangReport
from pgcollection.grid.errors import GridError
from pgcollection.testing import megatron_on_cpu
from pgcollection.testing.cpu.training import COMPILE_HELPERS, VALIDATE_ARGS

_SHRINK = Feature("preflight --shrink")
_ADD_FLAGS = _SHRINK.needs("megatron.training.arguments:add_megatron_arguments", releases=">=0.21")
_DATASET = "megatron.core.datasets.gpt_dataset:GPTDataset"
# To find the help of its flags, Megatron parses its own source: a third of a rank's time.
_READ_HELP = "megatron.training.argument_utils:ArgumentGroupFactory._get_field_docstrings"
_SHRINK.replaces(_READ_HELP, lambda *args: {}, releases=">=0.21")
_NO_DEADLINE = 1e8  # Each rank has its own.


def check(job: PreflightJob) -> HangReport:
    with tempfile.TemporaryDirectory(prefix="pgcollection-", ignore_cleanup_errors=True) as name:
        work = partial(_coordinate, job, Path(name).resolve(), job.likely_outputs())
        (ended,) = fork_apart(work, range(1), _NO_DEADLINE, 1)
    if ended.failure:
        raise GridError(f"the process that imports Megatron {ended.failure}\n{ended.traceback}")
    report: HangReport = ended.value
    return report


def _coordinate(job: PreflightJob, scratch: Path, outputs: set[Path], rank: int) -> HangReport:
    job.script.set_path()
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        disk = PrivateDisk(scratch, outputs)
        with warnings.catch_warnings(action="ignore"):
            if job.shrink:
                _import_training()
            import_ahead()
            if job.megatron_on_cpu or job.shrink:
                stack.enter_context(megatron_on_cpu())
        disk.leave()  # Each rank makes its own, and overlays cannot be stacked at will.
        tempfile.tempdir = str(scratch)
        return _preflight_recipe(job) if job.shrink else preflight(job)


def import_ahead() -> None:
    """Import what each rank would, so that forks of this process need not."""
    importlib.import_module("torch._dynamo")  # Dispatch modes and optimizers load it when used.
    for name in ("core", "core.models.gpt.gpt_layer_specs", "core.optimizer"):
        with suppress(ImportError):  # If the script needs it, the script will say so.
            importlib.import_module(f"megatron.{name}")


def _import_training() -> None:
    for name in ("transformer_engine", "apex"):  # Megatron uses their kernels wherever it can.
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        importlib.import_module("megatron.training")
    except ImportError as error:
        raise GridError(
            f"--shrink cannot import megatron.training: {error}. Older wheels of megatron-core "
            "lack it: use the script of a Megatron-LM checkout, with that checkout's requirements."
        ) from None
    with suppress(ImportError):
        importlib.import_module("megatron.core.tokenizers.text")  # It takes transformers with it.


@_SHRINK.applied()
def _preflight_recipe(job: PreflightJob) -> HangReport:
    def stop(proceed: Any, args: argparse.Namespace, *rest: Any, **options: Any) -> None:
        defaults = _ADD_FLAGS.get()(argparse.ArgumentParser()).parse_args([])
        try:
            raise Stop(shrink(args, vars(defaults), job.world_size, tempfile.gettempdir()))
        except GridError as error:
            raise Stop(error) from None

    def change(proceed: Any, args: argparse.Namespace, *rest: Any, **options: Any) -> object:
        vars(args).update(shrinking.changes)
        return proceed(args, *rest, **options)

    # Rank 0 runs until the script has parsed its command, with whatever flags it adds itself.
    with VALIDATE_ARGS.intercept(stop):
        (run,) = run_ranks(job, range(1), {}, varied=False)
    if run.failure:
        return HangReport(crashes=crashes([run]), complete=False)
    if isinstance(shrinking := run.result, GridError):
        raise GridError(f"the recipe does not fit {job.world_size} ranks. {shrinking}")
    if shrinking is None:
        raise GridError(
            "--shrink changes the arguments of megatron.training, but the script never had them "
            "validated. For another kind of script, or --yaml-cfg, leave --shrink out."
        )
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron demands it of the stand-in GPU.
    with VALIDATE_ARGS.intercept(change), COMPILE_HELPERS.replace(lambda: None):
        report = preflight(replace(job, world_size=shrinking.world_size))
    report.notes += shrinking.notes
    return report


@_SHRINK.intercepts(f"{_DATASET}._build_document_sample_shuffle_indices")
def _index_samples(proceed: object, dataset: Any) -> tuple[Any, Any, Any]:
    """Cut one mock document, repeated, into samples. Megatron's own way needs a C++ compiler."""
    lengths = dataset.dataset.sequence_lengths
    count = max(dataset.num_samples or 0, 1)
    starts = np.arange(count + 1) * dataset.config.sequence_length
    repeat, offset = np.divmod(starts, lengths.max())
    documents = np.full(repeat[-1] + 1, lengths.argmax())
    return documents, np.stack([repeat, offset], 1), np.arange(count)
