"""The arguments that Megatron-LM prints as it starts, which give the grid."""

import re
from typing import Any

from pgcollection.diagnose.model import MAX_WORLD_SIZE
from pgcollection.diagnose.sources.logs.builder import LaterLaunchError, LogBuilder, LogFormat
from pgcollection.diagnose.sources.logs.lines import LogLine

_ARGUMENT = re.compile(r"(?<!\S)(\w+) \.{3,} (\d{1,7}|True)\s*$")
_BANNER = re.compile(r"using world size: (\d{1,7}),")
_BANNER_SIZE = re.compile(r", ((?:tensor-model|pipeline-model|context)-parallel size): (\d{1,7})")
_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "num_distributed_optimizer_instances",
)


def read(line: LogLine, log: LogBuilder) -> None:
    grid: Any = log.job.grid  # A TypedDict takes no key that is only known at run time.
    if banner := _BANNER.search(line.text):
        has_failed = log.job.ended or any(process.waits for process in log.job.ranks.values())
        if has_failed and log.job.world_size is not None:
            raise LaterLaunchError
        if log.job.stopped_by and not has_failed:  # The job was requeued, and starts afresh.
            log.job.stopped_by = ""
            log.launchers.clear()
            log.stopped_pids.clear()
        log.job.world_size = min(int(banner[1]), MAX_WORLD_SIZE)
        for name, size in _BANNER_SIZE.findall(line.text):
            grid[re.sub("[- ]", "_", name)] = int(size)
    elif argument := _ARGUMENT.search(line.text):
        name, value = argument.groups()
        if name in _SIZES and value != "True":
            grid[name] = int(value)
        elif name == "world_size" and value != "True":
            log.job.world_size = min(int(value), MAX_WORLD_SIZE)
        elif name == "use_tp_pp_dp_mapping":
            grid["order"] = "tp-cp-ep-pp-dp"


FORMAT = LogFormat(
    markers=(
        "using world size: ",
        "_parallel_size ..",
        " world_size ......",
        "optimizer_instances ..",
        "use_tp_pp_dp_mapping",
    ),
    read=read,
)
