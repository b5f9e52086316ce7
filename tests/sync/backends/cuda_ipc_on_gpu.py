"""Real CUDA IPC and NCCL between a trainer's job and engines. It needs one GPU.

    benchmarks/one_gpu.sh 2 tests/sync/backends/cuda_ipc_on_gpu.py

Each trainer rank poses as a host of its own. An engine process that poses as the same host shares
that rank's GPU, and one that poses as another host is reached over NCCL.
"""

import multiprocessing
import os
import signal
import time
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from pgcollection.sync import SyncError, WeightSync

CONFIG, BUCKET = {"model_type": "llama"}, 2**24


def engine(pipe, host):
    """Obeys its trainer rank, and has no process group."""
    os.environ["NCCL_HOSTID"] = host
    torch.zeros(1, device="cuda")
    weights, store = {}, dist.TCPStore("127.0.0.1", pipe.recv())

    def load(pairs):
        if command == "die in a run":
            os.kill(os.getpid(), signal.SIGKILL)
        weights.update((name, tensor.float().cpu().numpy()) for name, tensor in pairs)
        assert all(tensor.is_cuda for _, tensor in pairs)

    while (command := pipe.recv()) != "stop":
        if isinstance(command, dict):
            sync = WeightSync(target=load, store=store, config=CONFIG, **command)
        elif command == "close":
            sync.close()
        else:
            try:
                sync.run()
                pipe.send(weights)
            except SyncError:
                pass


def main():
    torch.cuda.set_device(0)
    rank, context, pipes = int(os.environ["RANK"]), multiprocessing.get_context("spawn"), {}
    for name, host in (("near", f"rank{rank}"), ("far", f"far{rank}"), ("spare", f"rank{rank}")):
        pipes[name], theirs = context.Pipe()
        context.Process(target=engine, args=(theirs, host), daemon=True).start()

    from pgcollection.testing import megatron_on_cpu
    from tests.sync.ranks import Grid, assert_same_bits, checkpoint_of, freed_to_the_host, make_sync

    dist.init_process_group("nccl")
    ports = [None]
    if rank == 0:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ports = [server.port]
    dist.broadcast_object_list(ports)
    store = dist.TCPStore("127.0.0.1", ports[0])
    for pipe in pipes.values():
        pipe.send(ports[0])
    with megatron_on_cpu():
        source = Grid(range(2), tp=2).with_gpt(hidden_size=512, ffn_hidden_size=8192)
    parameters, expected = list(source.model[0].parameters()), checkpoint_of(source)

    def join(pipe):
        options = {"world_size": 4, "bucket_bytes": BUCKET, "timeout": timedelta(seconds=60)}
        pipe.send(options | {"rank": 2 + rank})
        return make_sync(source, None, store=store, rank=rank, **options)

    def run(sync, pipe, carrier, offloaded=False):
        for tensor in (*parameters, *expected.values()):
            tensor.data.neg_()
        pipe.send("run")
        with freed_to_the_host(source.model[0]) if offloaded else nullcontext() as weights:
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            report = sync.run(weights)
            assert torch.cuda.max_memory_allocated() - before <= BUCKET
        assert_same_bits({n: torch.from_numpy(a) for n, a in pipe.recv().items()}, expected)
        assert report.backends["output_layer.weight"] == carrier
        print(f"rank {rank}: {report}", flush=True)

    def offload_and_reload():
        """Returns the bytes that went back to the GPU."""
        dist.barrier()
        torch.cuda.empty_cache()
        dist.barrier()
        before = torch.cuda.mem_get_info()[0]
        dist.barrier()
        for parameter in parameters:
            parameter.data = parameter.data.cpu()
        torch.cuda.empty_cache()
        dist.barrier()
        freed = torch.cuda.mem_get_info()[0] - before
        dist.barrier()
        for parameter in parameters:
            parameter.data = parameter.data.cuda()
        return freed

    def lose(sync, pipe):
        pipe.send("die in a run" if rank == 1 else "run")
        started = time.monotonic()
        try:
            sync.run()
        except SyncError as error:
            print(f"rank {rank}, after {time.monotonic() - started:.1f} s: {error}", flush=True)
        else:
            raise AssertionError("the engine's death went unnoticed")
        assert time.monotonic() - started < 20
        sync.close()
        dist.barrier()  # on the trainer's own group

    # Columns of pinned tensors, which the GPU gathers and casts for itself.
    with megatron_on_cpu():
        whole = Grid(range(2)).with_gpt(1, hidden_size=512, ffn_hidden_size=8192)
        halves = Grid(range(2), tp=2).with_gpt(2, hidden_size=512, ffn_hidden_size=8192)
    halves.model[0].bfloat16()
    pinned = {name: p.data.cpu().pin_memory() for name, p in whole.model[0].named_parameters()}
    make_sync(whole, halves, backend="direct").run(pinned)
    narrow = {name: tensor.bfloat16() for name, tensor in checkpoint_of(whole).items()}
    assert_same_bits(checkpoint_of(halves), narrow)

    near = join(pipes["near"])
    for _ in range(2):
        run(near, pipes["near"], "cuda-ipc+direct")
        print(f"rank {rank}: offloading freed {offload_and_reload():,} bytes", flush=True)
    for _ in range(3):
        run(near, pipes["near"], "cuda-ipc+direct")
    for offloaded in (True, True, False):
        run(near, pipes["near"], "cuda-ipc+direct", offloaded)
    lose(near, pipes["near"])
    far = join(pipes["far"])
    for offloaded in (False, True):
        run(far, pipes["far"], "broadcast", offloaded)
    lose(far, pipes["far"])
    spare = join(pipes["spare"])
    run(spare, pipes["spare"], "cuda-ipc+direct")
    pipes["spare"].send("close")
    spare.close()
    print(f"rank {rank}: passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
