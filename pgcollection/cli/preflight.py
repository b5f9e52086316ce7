"""``pgcollection preflight --world-size N script.py``"""

import argparse
import os
import sys

from pgcollection.diagnose.model import MAX_WORLD_SIZE
from pgcollection.grid.errors import GridError
from pgcollection.ranks.script import script_from, script_parser


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if sys.platform != "linux":
        parser.error("it needs Linux, to keep the script from changing your files")
    # Before torch is imported: a process that has started CUDA or a thread pool cannot be forked.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled")  # They would wait for a network.
    if not options.module and [os.path.basename(w) for w in options.command[:1]] == ["torchrun"]:
        _read_torchrun(options, parser)
    script = script_from(options, parser)
    if options.world_size is None:
        parser.error("give --world-size N, or the whole torchrun command")
    for name in ("world_size", "gpus_per_node", "jobs", "timeout"):
        if not 0 < getattr(options, name) <= MAX_WORLD_SIZE:
            parser.error(f"--{name.replace('_', '-')} must be above 0 and at most {MAX_WORLD_SIZE}")

    from pgcollection.diagnose.preflight.coordinator import check
    from pgcollection.diagnose.preflight.ranks import PreflightJob

    size = options.world_size, options.gpus_per_node
    modes = options.shrink, options.megatron_on_cpu
    try:
        report = check(PreflightJob(script, *size, options.timeout, options.jobs, *modes))
    except GridError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print(report.render(options.output_format))
    return report.exit_status


def _read_torchrun(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Take the script and the job's size from a torchrun command."""
    from torch.distributed.run import get_args_parser

    launch = get_args_parser().parse_args(options.command[1:])
    nodes = str(launch.nnodes).rpartition(":")[2]
    if str(launch.nproc_per_node).isdecimal():  # It may also be "gpu".
        options.gpus_per_node = int(launch.nproc_per_node)
    if launch.no_python or not nodes.isdecimal():
        parser.error("the torchrun command must start Python, on a whole number of --nnodes")
    if options.world_size is None:
        options.world_size = int(nodes) * options.gpus_per_node
    options.command = [launch.training_script, *launch.training_script_args]
    options.module = launch.module


def _parser() -> argparse.ArgumentParser:
    parser = script_parser(
        "preflight",
        "Run a torchrun script, or a whole torchrun command, once for each rank on this machine's "
        "CPU, and report the calls that would hang or disagree. It changes no file.",
    )
    parser.epilog = "Exit status: 0 no finding, 1 findings, 2 not all could be analysed."
    add = parser.add_argument
    add("--world-size", type=int, metavar="N", help="the ranks of the real job")
    add("--shrink", action="store_true", help="cut a megatron.training recipe down to a CPU's size")
    add("--megatron-on-cpu", action="store_true", help="let the CPU stand in for the GPU")
    add("--gpus-per-node", type=int, default=8, metavar="N", help="for LOCAL_RANK (default: 8)")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for a rank (default: 120)")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    add("--jobs", type=int, default=cores, metavar="N", help="ranks at a time (default: cores)")
    add("--output-format", choices=("text", "json"), default="text")
    return parser
