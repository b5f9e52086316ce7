"""CPU seconds that one rank spends planning a sync of a model shaped as Qwen3-235B-A22B.

The trainer has 512 ranks (TP4 PP8 EP16), and the rollout 32 engines of 8 ranks (TP8, experts
spread over the same 8). Needs no torch:  python benchmarks/weight_sync_plan.py
"""

import time
from functools import cache
from itertools import product
from multiprocessing import Process

from pgcollection.collector import without_collector
from pgcollection.sync.layout.boxes import Shape, all_of, length, share
from pgcollection.sync.layout.inventory import Architecture, DType, GroupRank, Inventory, TensorInfo
from pgcollection.sync.planning.plan import plan_transfer
from pgcollection.sync.planning.routes import route_weights

LAYERS, VOCABULARY, HIDDEN, FFN = 94, 151_936, 4096, 1536
MODEL = Architecture(heads=64, kv_heads=4, head_dim=128, layers=LAYERS, vocabulary=152_064)
BF16, WHOLE = DType("bfloat16", 2), GroupRank()


def described(name: str, shape: Shape, dim: int = 0, place: GroupRank = WHOLE) -> TensorInfo:
    """As Megatron describes a tensor of this unsharded shape that is cut along one dim."""
    held = list(all_of(shape))
    held[dim] = share(held[dim], *place)
    return TensorInfo(name, tuple(map(length, held)), BF16, shape, tuple(held))


@cache
def trainer(stage: int, ep_rank: int) -> Inventory:
    tp = GroupRank(ep_rank % 4, 4)
    layer = [
        described("self_attention.linear_qkv.layer_norm_weight", (HIDDEN,)),
        described("self_attention.linear_qkv.weight", (72 * 128, HIDDEN), 0, tp),
        described("self_attention.linear_proj.weight", (HIDDEN, 64 * 128), 1, tp),
        described("pre_mlp_layernorm.weight", (HIDDEN,)),
        described("mlp.router.weight", (128, HIDDEN)),
    ]
    for n in range(8):
        fc1 = described(f"mlp.experts.linear_fc1.weight{n}", (2 * FFN, HIDDEN))
        fc1 = fc1._replace(sections=(("gate", FFN), ("up", FFN)))
        fc2 = described(f"mlp.experts.linear_fc2.weight{n}", (HIDDEN, FFN))
        layer += [info._replace(experts=(8 * ep_rank + n,)) for info in (fc1, fc2)]
    tensors = []
    for n in range(LAYERS)[12 * stage : 12 * (stage + 1)]:
        tensors += [info._replace(name=f"decoder.layers.{n}.{info.name}") for info in layer]
    ends = {0: "embedding.word_embeddings.weight", 7: "output_layer.weight"}
    if stage in ends:
        tensors.append(described(ends[stage], (152_064, HIDDEN), 0, tp))
    axes = tp, GroupRank(stage, 8), GroupRank(ep_rank, 16)
    return Inventory("megatron", tuple(tensors), *axes, architecture=MODEL)


@cache
def engine(rank: int) -> Inventory:
    layer = {
        "input_layernorm.weight": (HIDDEN,),
        "self_attn.qkv_proj.weight": (10 * 128, HIDDEN),
        "self_attn.o_proj.weight": (HIDDEN, 8 * 128),
        "post_attention_layernorm.weight": (HIDDEN,),
        "mlp.gate.weight": (128, HIDDEN),
        "mlp.experts.gate_up_proj": (16, 2 * FFN, HIDDEN),
        "mlp.experts.down_proj": (16, HIDDEN, FFN),
    }
    shapes = {f"model.layers.{n}.{k}": shape for n in range(LAYERS) for k, shape in layer.items()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        shapes[name] = (VOCABULARY // 8, HIDDEN)
    tensors = tuple(TensorInfo(name, shape, BF16) for name, shape in shapes.items())
    return Inventory("hugging_face", tensors, tp=GroupRank(rank, 8), ep=GroupRank(rank, 8))


def measure(backend: str, rank: int) -> None:
    sources = {rank: trainer(rank // 64, rank % 16) for rank in range(512)}
    targets = {rank: engine(rank % 8) for rank in range(512, 768)}
    started = time.process_time()
    with without_collector():  # as a sync does
        routing = route_weights(sources, targets)
        plan = plan_transfer(routing, backend, 256 * 2**20, rank=rank).for_ranks([rank])
    seconds = time.process_time() - started
    print(f"{backend}, rank {rank}: {len(routing.routes):,} weights in {seconds:.1f} s;", end=" ")
    print(f"a run moves {plan.bytes_moved / 1e12:.1f} TB")


if __name__ == "__main__":
    # A trainer and an engine, each in a process of its own, whose caches are empty.
    for case in product(("direct", "broadcast"), (0, 512)):
        process = Process(target=measure, args=case)
        process.start()
        process.join()
