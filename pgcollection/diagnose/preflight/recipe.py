"""Preflight a `megatron.training` command as it is written."""

import argparse
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pgcollection.compat.patches import Feature
from pgcollection.diagnose.preflight.notes import crashes
from pgcollection.diagnose.preflight.ranks import PreflightJob, Stop, run_ranks
from pgcollection.diagnose.preflight.rounds import preflight
from pgcollection.diagnose.preflight.sandbox import PreflightError
from pgcollection.diagnose.preflight.shrink import Shrinking, shrink
from pgcollection.diagnose.report import HangReport
from pgcollection.grid.errors import GridError
from pgcollection.testing.cpu.training import COMPILE_HELPERS, VALIDATE_ARGS

_FEATURE = Feature("preflight --shrink")
_ADD_ARGUMENTS = _FEATURE.needs(
    "megatron.training.arguments:add_megatron_arguments", releases=">=0.21"
)
_INDEX_SAMPLES = "gpt_dataset:GPTDataset._build_document_sample_shuffle_indices"
# To find the help of its flags, Megatron parses its own source: a third of a rank's time.
_READ_HELP = "megatron.training.argument_utils:ArgumentGroupFactory._get_field_docstrings"
_FEATURE.replaces(_READ_HELP, lambda *args: {}, releases=">=0.21")


def import_training() -> None:
    """Import once what each rank would, and as on a machine without a GPU's libraries."""
    for name in ("transformer_engine", "apex"):  # Megatron uses their kernels wherever it can.
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        importlib.import_module("megatron.training")
    except ImportError as error:
        raise PreflightError(
            f"--shrink cannot import megatron.training: {error}. Older wheels of megatron-core "
            "lack it: use the script of a Megatron-LM checkout, with that checkout's requirements."
        ) from None
    with suppress(ImportError):
        importlib.import_module("megatron.core.tokenizers.text")  # It takes transformers with it.


@_FEATURE.applied()
def preflight_recipe(job: PreflightJob) -> HangReport:
    # Rank 0 runs until the script has parsed its command, with whatever flags it adds itself.
    stopping = partial(VALIDATE_ARGS.intercept, partial(_stop_with_shrinking, job.world_size))
    (run,) = run_ranks(replace(job, around=stopping), [0], {})
    if run.failure:
        return HangReport(crashes=crashes([run]), complete=False)
    if isinstance(run.result, GridError):
        raise PreflightError(f"the recipe does not fit {job.world_size} ranks. {run.result}")
    if run.result is None:
        raise PreflightError(
            "--shrink changes the arguments of megatron.training, but the script never had them "
            "validated. For another kind of script, or --yaml-cfg, leave --shrink out."
        )
    small = replace(job, world_size=run.result.world_size, around=partial(_shrunk, run.result))
    # Megatron reads reduced values in every step, and here even the real ones come from mock data.
    report = preflight(small, follow_reads=False)
    report.notes += run.result.notes
    return report


def _stop_with_shrinking(world_size: int, proceed: Any, args: Any, *_: Any, **__: Any) -> None:
    defaults = _ADD_ARGUMENTS.get()(argparse.ArgumentParser()).parse_args([])
    folder = os.path.join(tempfile.gettempdir(), "tensorboard")
    try:
        raise Stop(shrink(args, vars(defaults), world_size, folder))
    except GridError as error:
        raise Stop(error) from None


@contextmanager
def _shrunk(shrinking: Shrinking) -> Iterator[None]:
    def validate_args(proceed: Any, args: argparse.Namespace, *rest: Any, **options: Any) -> object:
        vars(args).update(shrinking.changes)
        return proceed(args, *rest, **options)

    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron demands it of the stand-in GPU.
    with VALIDATE_ARGS.intercept(validate_args), COMPILE_HELPERS.replace(lambda: None):
        yield


@_FEATURE.intercepts(f"megatron.core.datasets.{_INDEX_SAMPLES}")
def _index_samples(proceed: object, dataset: Any) -> tuple[Any, Any, Any]:
    """Cut one mock document, repeated, into samples. Megatron's own way needs a C++ compiler."""
    lengths = dataset.dataset.sequence_lengths
    count = max(dataset.num_samples or 0, 1)
    starts = np.arange(count + 1) * dataset.config.sequence_length
    repeat, offset = np.divmod(starts, lengths.max())
    documents = np.full(repeat[-1] + 1, lengths.argmax())
    return documents, np.stack([repeat, offset], 1), np.arange(count)
