"""``torchrun ... -m pgcollection run script.py``: an unedited script on pgcollection."""

import argparse
import atexit
import contextlib
import os
import sys

from pgcollection.cli.record import add_recording_options, recording_from
from pgcollection.compat.imports import when_imported
from pgcollection.ranks.script import run_to_exit, script_from, script_parser


def main(argv: list[str]) -> int:
    about = "Under torchrun: run an unedited Megatron script on groups that pgcollection builds."
    parser = script_parser("run", about)
    add = parser.add_argument
    add("--share-communicators", action="store_true", help="save GPU memory and start-up time")
    add("--megatron-on-cpu", action="store_true", help="let the CPU stand in for the GPU")
    add_recording_options(parser, "--record", required=False)
    options = parser.parse_args(argv)
    script = script_from(options, parser)
    script.set_path()
    if options.megatron_on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    recording = recording_from(options, parser)
    # Closed last of all, since the script's threads and exit handlers may use Megatron too.
    patches = contextlib.ExitStack()
    atexit.register(patches.close)
    # The script imports Megatron itself, so what it does before, to sys.path or to the
    # environment, counts as it would under `python`.
    patches.enter_context(when_imported("megatron.core", lambda: _patch(options, patches)))
    status = run_to_exit(script, recording)
    if status == 0 and os.environ.get("RANK", "0") == "0" and (reason := _why_nothing_was_built()):
        print(f"{parser.prog}: warning: {reason}", file=sys.stderr)
    return status


def _why_nothing_was_built() -> str | None:
    if "megatron.core" not in sys.modules:
        return (
            "this process never imported megatron.core, so nothing was patched. In workers that it "
            "starts, call pgcollection.patch_megatron()."
        )
    from pgcollection.groups import build

    if not build.grids_built:
        return (
            "pgcollection built no group in this process, and shared no communicator. It serves "
            "initialize_model_parallel; groups from HyperCommGrid or new_group stay as they are. "
            "to_hyper_comm_grid gives a HyperCommGrid over groups that are built and shared."
        )
    return None


def _patch(options: argparse.Namespace, patches: contextlib.ExitStack) -> None:
    from pgcollection.bridge.patch import patch_megatron
    from pgcollection.testing.cpu import megatron_on_cpu

    if options.megatron_on_cpu:
        patches.enter_context(megatron_on_cpu())
    patches.push(patch_megatron(share_communicators=options.share_communicators))
