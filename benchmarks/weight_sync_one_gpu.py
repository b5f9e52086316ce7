"""Time a sync on one GPU against a plain copy of the same bytes:  python weight_sync_one_gpu.py

The models have the shapes of Llama-3-8B, and of 16 layers of Qwen3-30B-A3B. The target is in the
same process, or is a transformers model in a second process, which reads through CUDA IPC. It needs
transformers, about 70 GB of GPU memory and 40 GB of the host's.
"""

import argparse
import gc
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate

from pgcollection import build_process_group_collection, use_process_groups
from pgcollection.sync import WeightSync
from pgcollection.testing import megatron_on_cpu
from sync_models import SHAPES, checksum, median_seconds, megatron_gpt

FROM_THE_HOST = "from pinned host memory, by CUDA IPC"


def transformers_model(shape: Mapping[str, Any]) -> torch.nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**shape), dtype=torch.bfloat16
        )
    return model.to_empty(device="cuda")


def after_freeing(run: Callable[[], object]) -> None:
    """As a process does that offloads between runs."""
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    run()


def engine(port: int, models: list[str], repeats: int, buckets: list[int]) -> None:
    """The second process. It has no process group."""
    import transformers.models.auto.modeling_auto  # noqa: F401 (while the first process starts)

    store = dist.TCPStore("127.0.0.1", port)
    for name in models:
        store.wait([f"{name} starts"])
        model = transformers_model(SHAPES[name])
        for bucket in buckets:
            torch.cuda.empty_cache()  # or the staging buffer may pin a block that is never freed
            sync = WeightSync(target=model, bucket_bytes=bucket, store=store, rank=1, world_size=2)
            for frees in (False, False, True, False):  # as in `to_the_engine`
                for parameter in model.parameters():
                    parameter.data.zero_()
                for _ in range(2 + repeats):
                    after_freeing(sync.run) if frees else sync.run()
                store.set("checksum", str(checksum(model.parameters())))
            sync.close()
        del model, sync, parameter
        torch.cuda.empty_cache()
        store.set(f"{name} ends", "")


def in_one_process(
    model: torch.nn.Module, groups: Any, shape: Mapping[str, Any], repeats: int
) -> Iterator[tuple[str, float]]:
    source, expected = {"source": model, "source_groups": groups}, checksum(model.parameters())
    for kind in ("Megatron", "transformers"):
        target = megatron_gpt(shape, groups) if kind == "Megatron" else transformers_model(shape)
        sync = WeightSync(**source, target=target, target_groups=groups)
        yield f"to {kind}, one process", median_seconds(sync.run, repeats)
        if checksum(target.parameters()) != expected:
            raise RuntimeError(f"the {kind} target has wrong weights")
        del target, sync
    sync = WeightSync(**source, target=lambda pairs: None, config=shape)
    yield "to a callable, one process", median_seconds(sync.run, repeats)
    torch.cuda.empty_cache()


def to_the_engine(
    sync: WeightSync, weights: Mapping[str, torch.Tensor], check: Callable[[], None], repeats: int
) -> Iterator[tuple[str, float]]:
    for what, run in (
        ("by CUDA IPC", sync.run),
        ("the trainer gives memory back between runs", partial(after_freeing, sync.run)),
        ("both do", partial(after_freeing, sync.run)),
        (FROM_THE_HOST, lambda: sync.run(weights)),
    ):
        yield what, median_seconds(run, repeats)
        check()


def pinned_copy(model: torch.nn.Module) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """One pinned buffer, which spares the rounding of each allocation, and the weights in it."""
    named = dict(model.named_parameters())
    flat = torch.empty(sum(map(torch.numel, named.values())), dtype=torch.bfloat16, pin_memory=True)
    parts = flat.split([parameter.numel() for parameter in named.values()])
    return flat, {
        n: part.view_as(p).copy_(p.data) for (n, p), part in zip(named.items(), parts, strict=True)
    }


def measure(name: str, groups: Any, store: dist.Store, repeats: int, buckets: list[int]) -> None:
    def check() -> None:
        if int(store.get("checksum")) != expected:
            raise RuntimeError("the second process has wrong weights")
        store.delete_key("checksum")

    model = megatron_gpt(SHAPES[name], groups)
    expected, (host, weights) = checksum(model.parameters()), pinned_copy(model)
    print(f"{name}: {len(weights):,} tensors, {host.nbytes / 1e9:.1f} GB", flush=True)
    first, second = torch.empty(2, len(host), dtype=host.dtype, device="cuda")
    plain = median_seconds(partial(first.copy_, second), repeats)
    pinned = median_seconds(partial(first.copy_, host, non_blocking=True), repeats)
    del first, second
    torch.cuda.empty_cache()

    rows = [("plain copy", plain, 1.0), ("pinned copy", pinned, 1.0)]
    rows += [
        (what, s, s / plain) for what, s in in_one_process(model, groups, SHAPES[name], repeats)
    ]
    store.set(f"{name} starts", "")
    for bucket in buckets:
        meeting_point = {"store": store, "rank": 0, "world_size": 2}
        sync = WeightSync(source=model, source_groups=groups, bucket_bytes=bucket, **meeting_point)
        for what, seconds in to_the_engine(sync, weights, check, repeats):
            peer = pinned if what == FROM_THE_HOST else plain
            rows.append((f"{what}, {bucket >> 20} MiB", seconds, seconds / peer))
        sync.close()
    store.wait([f"{name} ends"])
    table = [(what, 1000 * seconds, ratio) for what, seconds, ratio in rows]
    print(tabulate(table, ("", "median ms", "÷ its copy"), floatfmt=".2f"), flush=True)


def main(models: list[str], repeats: int, buckets: list[int]) -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("spawn")
    context.Process(target=engine, args=(store.port, models, repeats, buckets), daemon=True).start()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    groups, extras = build_process_group_collection(create_gloo_process_groups=False)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with megatron_on_cpu(), use_process_groups(groups, extras):
        for name in models:
            measure(name, groups, store, repeats, buckets)
            gc.collect()
            torch.cuda.empty_cache()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--bucket-mib", type=int, nargs="+", default=[256], help="for CUDA IPC")
    options = parser.parse_args()
    main(options.models, options.repeats, [mib << 20 for mib in options.bucket_mib])
