"""``pgcollection preflight --world-size N script.py``"""

import argparse
import os
import sys
import warnings
from contextlib import ExitStack, redirect_stdout

from pgcollection.diagnose.model import MAX_WORLD_SIZE
from pgcollection.ranks.script import add_script_arguments, script_from


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    script = script_from(options, parser)
    for name in ("world_size", "gpus_per_node", "jobs", "timeout"):
        if not 0 < getattr(options, name) <= MAX_WORLD_SIZE:
            parser.error(f"--{name.replace('_', '-')} must be above 0 and at most {MAX_WORLD_SIZE}")

    # Before torch is imported: a process that has started CUDA or a thread pool cannot be forked.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")
    script.set_path()
    with ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
            from pgcollection.diagnose.preflight import fake_backend
            from pgcollection.diagnose.preflight.ranks import PreflightJob
            from pgcollection.diagnose.preflight.rounds import preflight

            fake_backend.import_ahead()
            fake_backend.import_megatron_ahead()
            if options.megatron_on_cpu:
                from pgcollection.testing import megatron_on_cpu

                stack.enter_context(megatron_on_cpu())
        job = PreflightJob(
            script, options.world_size, options.gpus_per_node, options.timeout, options.jobs
        )
        report = preflight(job)
    print(report.render(options.output_format))
    return report.exit_status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pgcollection preflight",
        description="Run a torchrun script, unedited, once for each rank on this machine's CPU, "
        "with no communication, and report the calls that would hang or disagree.",
        epilog="Exit status: 0 no finding, 1 findings, 2 not all could be analysed.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--world-size", type=int, required=True, metavar="N", help="the ranks of the real job")
    add(
        "--megatron-on-cpu", action="store_true", help="serve what Megatron asks of CUDA by the CPU"
    )
    add("--gpus-per-node", type=int, default=8, metavar="N", help="for LOCAL_RANK (default: 8)")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for a rank (default: 120)")
    add("--jobs", type=int, default=_cores(), metavar="N", help="ranks at a time (default: cores)")
    add("--output-format", choices=("text", "json"), default="text")
    add_script_arguments(parser)
    return parser


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS has none.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
