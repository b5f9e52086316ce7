"""What the recorder adds to a real Megatron step (TP2, sequence parallel, distributed optimizer).

    torchrun --nproc-per-node 2 benchmarks/diagnose_recorder.py          # Gloo
    benchmarks/one_gpu.sh 2 benchmarks/diagnose_recorder.py              # NCCL
    python benchmarks/diagnose_recorder.py --fake                        # no communication

It first times single calls, recorded and not, on the fake backend's free collectives. Then steps
with and without the recorder take turns.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)

from pgcollection.diagnose import record
from pgcollection.testing import megatron_on_cpu

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import tiny_gpt

STACK_DEPTH = 40  # About that of a collective in a transformer layer.
BURST = 50  # Calls timed at once: so few that some bursts keep their core.


class Collective(torch.nn.Module):
    def __init__(self, call) -> None:
        super().__init__()
        self.call = call

    def forward(self, tensor):
        self.call(tensor)


def seconds(step) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()  # It ends by reading the loss, which waits for the GPU.
    return time.perf_counter() - start


def cost_of_a_call(call, directory: str) -> tuple[float, float]:
    """The seconds of an unrecorded call, and what the recorder adds, in the best burst of each."""
    # From inside nested modules, since finding the call site means looking up the stack.
    module, tensor = Collective(call), torch.ones(4)
    for _ in range(STACK_DEPTH // 3):
        module = torch.nn.Sequential(module)

    def burst() -> float:
        start = time.perf_counter()
        for _ in range(BURST):
            module(tensor)
        return (time.perf_counter() - start) / BURST

    plain, recorded = [], []
    for _ in range(10):
        plain += [burst() for _ in range(10)]
        with record(directory):
            recorded += [burst() for _ in range(10)]
    return min(plain), min(recorded) - min(plain)


def report_calls(directory: str) -> None:
    group, whole = dist.new_group(backend="fake"), torch.ones(4 * dist.get_world_size())
    calls = {
        "all_reduce": lambda tensor: dist.all_reduce(tensor, group=group),
        "all_gather": lambda tensor: dist.all_gather_into_tensor(whole, tensor, group),
        "reduce_scatter": lambda tensor: dist.reduce_scatter_tensor(tensor, whole, group=group),
        "all_reduce and wait": lambda t: dist.all_reduce(t, group=group, async_op=True).wait(),
    }
    for name, call in calls.items():
        plain, added = cost_of_a_call(call, directory)
        if dist.get_rank() == 0:
            print(f"{name}: {added * 1e6:.1f} µs added to an unrecorded {plain * 1e6:.1f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--hidden-size", type=int, default=512)
    parser.add_argument("--sequence-length", type=int, default=128)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=20, help="of steps; 0 times only the calls")
    parser.add_argument("--fake", action="store_true", help="one rank, on the fake backend")
    options = parser.parse_args()
    if options.fake:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    else:
        dist.init_process_group("nccl" if torch.cuda.device_count() else "gloo")
    with tempfile.TemporaryDirectory() as directory:
        report_calls(directory)
    if options.pairs:
        report_steps(options)
    dist.destroy_process_group()


def report_steps(options: argparse.Namespace) -> None:
    tiny_gpt.SEQUENCE_LENGTH = options.sequence_length
    with megatron_on_cpu(), tempfile.TemporaryDirectory() as directory:
        parallel_state.initialize_model_parallel(2, create_gloo_process_groups=False)
        trainer = tiny_gpt.Trainer(
            distributed_optimizer=True,
            sequence_parallel=True,
            bf16=torch.cuda.device_count() > 0,
            num_attention_heads=options.hidden_size // 128,
            hidden_size=options.hidden_size,
            num_layers=options.layers,
        )
        trainer.step()
        times = {False: [], True: []}
        for pair in range(options.pairs):
            for recorded in (pair % 2 == 0, pair % 2 == 1):
                with record(directory) if recorded else nullcontext():
                    trainer.step()  # A new recorder first has to learn the call sites.
                    times[recorded].append(seconds(trainer.step))
        calls = Path(directory, f"rank-{dist.get_rank()}.jsonl").read_text().count('["call"') // 2
    if dist.get_rank() == 0:
        plain = statistics.median(times[False])
        extra = [b / a - 1 for a, b in zip(times[False], times[True], strict=True)]
        low, middle, high = statistics.quantiles(extra)
        print(
            f"{dist.get_backend()}, {vars(options)}: {plain * 1e3:.0f} ms and {calls} calls a step"
        )
        print(f"paired steps: {middle:+.1%} (quartiles {low:+.1%} to {high:+.1%})")


if __name__ == "__main__":
    main()
