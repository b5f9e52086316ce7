"""``pgcollection probe``: build a grid on real ranks and check a known sum over every group.

torch is imported only once the flags are read, so that ``--help`` and typos answer at once.
"""

import argparse
import json
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

from tabulate import tabulate

from pgcollection.cli.grid_flags import Parser, grid_arguments, positive
from pgcollection.grid.errors import GridError
from pgcollection.grid.view import PlanView, abridged

_JSON_VERSION = 1
_MOST_FAULTS = 20
_FAREWELL = timedelta(seconds=10)


def main(argv: list[str]) -> int:
    parser = Parser("probe", "Under torchrun: build a grid and check a sum over every group.")
    parser.option("--world-size", type=positive, metavar="N", help="refuse a job of another size")
    parser.option("--gpus-per-node", type=positive, metavar="N", help="warn if tp crosses nodes")
    parser.option("--output-format", choices=["table", "json"], default="table")
    parser.option("--output-file", type=Path, metavar="FILE", help="also write the report here")
    parser.option("--share-communicators", action="store_true", help="build with sharing on")
    parser.option("--distributed-backend", choices=["nccl", "gloo"], help="default: nccl on a GPU")
    hung = "after which a group counts as hung (default: 60)"
    parser.option("--timeout", type=positive, default=60, metavar="SECONDS", help=hung)
    flags = parser.parse(argv)
    import torch.distributed as dist

    from pgcollection.ranks.agreement import Peers

    is_own_job = not dist.is_initialized()
    if is_own_job and "RANK" not in os.environ:
        parser.error("start it on every rank: torchrun --nproc-per-node N -m pgcollection probe")
    rank = int(os.environ["RANK"]) if is_own_job else dist.get_rank()
    with warnings.catch_warnings(action="ignore"):  # Every rank would list the missing extras.
        import megatron.core  # noqa: F401  (Slow and uneven, so before any deadline runs.)
    try:
        if is_own_job:
            _join(flags.distributed_backend)
        status = _build_and_probe(flags)
    except (ValueError, RuntimeError, OSError) as error:
        if rank == 0 or not isinstance(error, GridError):  # Every rank has the same GridError.
            print(f"pgcollection probe: error on rank {rank}: {error}", file=sys.stderr, flush=True)
        status = 2
    if dist.is_initialized():
        # torchrun ends all ranks when one fails, and rank 0 may not have printed yet.
        Peers.of_job(_FAREWELL, own_connection=True).leave()
    if is_own_job and status:  # An orderly exit would wait for a stuck communicator.
        os._exit(status)
    if is_own_job:
        dist.destroy_process_group()
    return status


def _join(backend: str | None) -> None:
    """No device is bound, so each communicator starts, or fails, under its own group's name."""
    import torch

    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    if backend == "nccl":
        device, devices = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
        if device >= devices:
            raise RuntimeError(
                f"LOCAL_RANK is {device}, but this node shows {devices} GPUs. Start one rank for "
                "each GPU, or pass --distributed-backend gloo."
            )
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(backend)


def _build_and_probe(flags: argparse.Namespace) -> int:
    import torch.distributed as dist

    from pgcollection.groups import build
    from pgcollection.groups.probe import probe

    if flags.world_size not in (None, size := dist.get_world_size()):
        raise GridError(f"--world-size is {flags.world_size}, but the job has {size} ranks.")
    pg_collection, extras = build.build_process_group_collection(
        **grid_arguments(flags),
        # Later than the probe's own deadlines, for NCCL's watchdog aborts with no report.
        distributed_timeout_minutes=1 + 4 * flags.timeout / 60,
        share_communicators=flags.share_communicators,
    )
    rows = probe(extras, not flags.disable_gloo_process_groups, flags.timeout)
    passed = not any(row["faults"] for row in rows)
    if dist.get_rank() == 0:
        view = PlanView(extras.plan, None, flags.gpus_per_node)
        document = {"version": _JSON_VERSION, "grid": view.heading(), "ok": passed, "fields": rows}
        text = json.dumps(document) if flags.output_format == "json" else _as_table(view, rows)
        print(text, flush=True)
        for warning in view.warnings():
            print(f"warning: {warning}", file=sys.stderr, flush=True)
        if flags.output_file:
            flags.output_file.write_text(f"{text}\n", encoding="utf-8")
    if not passed:
        return 1
    build.destroy_process_group_collection(pg_collection, extras)
    return 0


def _as_table(view: PlanView, rows: list[dict[str, Any]]) -> str:
    lines, faults = [], []
    for row in rows:
        faults += [f"FAILED {fault}" for fault in row["faults"]]
        timing: list[object] = [None, None]
        if seconds := row["latency_seconds"]:
            timing = [1000 * seconds, abridged(row["slowest_group"])]
        result = "FAILED" if row["faults"] else "ok" if row["tried"] else "not tried"
        lines.append([row["field"], row["size"], row["count"], row["backend"], *timing, result])
    headers = ["group", "size", "count", "backend", "latency (ms)", "slowest group", "result"]
    table = tabulate(lines, headers, floatfmt=".3f", disable_numparse=[5])
    if len(faults) > _MOST_FAULTS:
        faults[_MOST_FAULTS:] = [f"and {len(faults) - _MOST_FAULTS} more; see --output-format json"]
    success = f"All {sum(row['count'] for row in rows)} groups gave the right sum."
    return "\n\n".join([view.heading(), table, "\n".join(faults) or success])
