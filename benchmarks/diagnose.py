"""How long `pgcollection diagnose` and `pgcollection preflight` take.

python benchmarks/diagnose.py analysis     # 1 and 10 million calls, beside parsing their JSON
python benchmarks/diagnose.py preflight    # one step of a tiny MoE GPT on 128 ranks, EP4
"""

import argparse
import gc
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pgcollection import plan_grid
from pgcollection.diagnose.analysis import analyse
from pgcollection.diagnose.recording.trace_writer import MAGIC, VERSION, encode, trace_path
from pgcollection.diagnose.sources.evidence import read_evidence

EXAMPLES = Path(__file__).parents[1] / "examples"
FIELDS = ("tp", "ep", "dp", "pp")
CALLS_A_STEP = 20
MOE_STEP = f"""
import sys
sys.path.insert(0, {str(EXAMPLES)!r})
import torch.distributed as dist
from megatron.core import parallel_state
from tiny_gpt import Trainer

dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(expert_model_parallel_size=4)
Trainer(num_moe_experts=8, distributed_optimizer=True).step()
"""


def write_job(directory: Path, world_size: int, steps: int) -> None:
    """Healthy traces. A tenth of the calls are all-to-alls whose splits never repeat."""
    plan = plan_grid(
        world_size,
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        expert_model_parallel_size=4,
    )
    noise = random.Random(0)
    tokens = [
        [[noise.randrange(4096) for _ in range(4)] for _ in range(4)] for _ in range(2 * steps)
    ]
    for rank in range(world_size):
        groups = {field: list(plan.ranks(field, rank)) for field in FIELDS}
        with trace_path(directory, rank).open("wb") as file:
            file.write(encode(MAGIC, {"version": VERSION, "rank": rank, "world_size": world_size}))
            file.write(encode("site", {"id": 0, "frames": [["train.py", 1, "step"]]}))
            for field, ranks in groups.items():
                about = {"description": field, "backend": "nccl"}
                file.write(encode("group", {"id": field, "name": field, "ranks": ranks, **about}))
            regular, me = regular_calls(rank, groups["pp"]), groups["ep"].index(rank)
            for step in range(steps):
                file.write(regular)
                for table in tokens[2 * step : 2 * step + 2]:
                    splits = {"sends": table[me], "receives": [row[me] for row in table]}
                    file.write(call("all_to_all", "ep", shapes=[[sum(table[me])]], **splits))
            file.write(encode("end", {}))


def call(op: str, group: str, **fields: object) -> bytes:
    usual = {"site": 0, "dtype": "bfloat16", "shapes": [[4096, 1, 1024]]}
    return encode("call", {"op": op, "group": group, **usual, **fields})


def regular_calls(rank: int, stages: list[int]) -> bytes:
    peer = stages[1 - stages.index(rank)]
    transfers = [call(op, "pp", peer=peer, blocking=False, batched=True) for op in ("send", "recv")]
    return b"".join(
        [
            (call("all_gather", "tp") + call("reduce_scatter", "tp", reduction="SUM")) * 7,
            *transfers,
            encode("wait", {"back": 2}) + encode("wait", {"back": 1}),
            (call("all_reduce", "dp", blocking=False) + encode("wait", {"back": 1})) * 2,
        ]
    )


def analysis() -> None:
    print("     calls  ranks  diagnose (CPU s)  µs a call  json.loads alone (CPU s)  peak MiB")
    for calls, world_size in ((10**6, 64), (10**6, 4096), (10**7, 64)):
        with tempfile.TemporaryDirectory() as name:
            write_job(Path(name), world_size, -(-calls // (world_size * CALLS_A_STEP)))
            start = time.process_time()
            gc.disable()  # As the command does.
            report = analyse(read_evidence([Path(name)]))
            ours = time.process_time() - start
            if report.exit_status:
                raise SystemExit(report.render("text"))
            start = time.process_time()
            for path in Path(name).iterdir():
                for line in path.read_text().splitlines():
                    json.loads(line)
            parsing = time.process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{report.call_count:10,} {world_size:6,} {ours:17.1f}"
            f" {ours / report.call_count * 1e6:10.1f} {parsing:25.1f} {peak:9.0f}"
        )


def preflight() -> None:
    with tempfile.TemporaryDirectory() as name:
        script = Path(name) / "moe_step.py"
        script.write_text(MOE_STEP)
        flags = ["--world-size", "128", "--jobs", "2", "--megatron-on-cpu"]
        start = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "pgcollection", "preflight", *flags, script], check=True
        )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{time.monotonic() - start:.0f} s; {usage.ru_utime + usage.ru_stime:.0f} CPU s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=("analysis", "preflight"))
    analysis() if parser.parse_args().what == "analysis" else preflight()
