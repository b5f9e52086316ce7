"""A real vLLM server on one GPU gets its weights from NCCL ranks on the same GPU, offloaded or not.

`make test-vllm-gpu` runs it. To run only some cases, add `CASES="vllm-ipc example"`.
docs/compatibility.md says which of them have run.
A server that poses as the first trainer rank's host shares its GPU (see benchmarks/one_gpu.sh).
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import requests
import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

import vllm_sync as example
from pgcollection.sync import LayoutError, export_weights
from pgcollection.sync.vllm import MegatronWeightSource, VllmSync
from pgcollection.testing import megatron_on_cpu
from tests.sync.engines.vllm_servers import engine_log_probabilities
from tests.sync.families import QWEN_EXPERTS, tiny_config
from tests.sync.ranks import EXPERTS, Grid, freed_to_the_host, tokens

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# In bf16, right weights differ by 0.02, and experts with gate and up swapped by 0.14 or more.
LARGEST_GAP = {"float32": 0.01, "bfloat16": 0.06}


class Case(NamedTuple):
    backend: str
    host: str
    model_type: str = "llama"
    dtype: str = "float32"
    fp8: bool = False
    sleeps: bool = False


CASES = {
    "ours-by-ipc": Case("pgcollection", "rank0"),
    "ours-asleep": Case("pgcollection", "rank0", "qwen3_moe", "bfloat16", sleeps=True),
    "ours-in-fp8": Case("pgcollection", "engine", dtype="bfloat16", fp8=True),
    "ours-by-nccl": Case("pgcollection", "engine", "qwen3_moe", "bfloat16"),
    "vllm-ipc": Case("ipc", "rank0"),
    "vllm-nccl": Case("nccl", "engine"),  # vLLM's own needs NCCL 2.29.7
    "example": Case("pgcollection", "rank0"),
}


def config_of(case):
    options = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    if case.model_type == "qwen3_moe":
        options |= QWEN_EXPERTS | {"moe_intermediate_size": 128}
        options["architectures"] = ["Qwen3MoeForCausalLM"]
    else:
        options |= {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    if case.fp8:
        options["quantization_config"] = FP8
    return tiny_config(case.model_type, **options)


def trainer_of(case):
    options = {"hidden_size": 256, "ffn_hidden_size": 256, "kv_channels": 64}
    if case.model_type == "llama":
        return Grid(range(2), tp=2).with_gpt(tied=True, **options)
    options |= EXPERTS | {"moe_ffn_hidden_size": 128, "qk_layernorm": True}
    return Grid(range(2), ep=2).with_gpt(**options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def connect(case, source, url):
    """Returns the function that sends the weights, or with our backend those that it is given."""
    client, rank = HTTPVLLMWeightSyncClient(url), dist.get_rank()
    if case.backend == "pgcollection":
        return VllmSync(source.model, source.groups, engines=[client], host="127.0.0.1").run
    if case.backend == "ipc":
        info = IPCTrainerInitInfo(rank=rank, packed=True, packed_buffer_size_bytes=2**20)
    else:
        address = {"master_address": "127.0.0.1", "master_port": free_port(), "world_size": 2}
        info = NCCLTrainerInitInfo(rank=rank, packed_buffer_size_bytes=2**20, **address)
    weights = export_weights(source.model, source.groups, config=config_of(case))
    sender = WeightTransferTrainerFactory.trainer_init(
        info, client=client, source=MegatronWeightSource(weights)
    )
    return lambda weights: sender.send_weights()


def tell(url, route):
    dist.barrier()
    if dist.get_rank() == 0:
        requests.post(f"{url}/{route}", timeout=60).raise_for_status()
    dist.barrier()


def train(name, url):
    case, prompt = CASES[name], tokens()[0].tolist()
    source = trainer_of(case)
    send = connect(case, source, url)
    for seed in (1, 2, 3):
        offloaded = seed > 1 and case.backend == "pgcollection"
        source.randomise(seed, tied=case.model_type == "llama")
        for tensor in source.model[0].parameters():
            tensor.data /= 4 if tensor.ndim > 1 else 1  # or attention would magnify fp8's error
        expected = source.logits()[0, :-1].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        before = example.largest_gap(engine_log_probabilities(url, prompt), expected)
        dist.barrier()
        if case.sleeps:  # as a colocated engine does while the trainer steps, and loses its weights
            tell(url, "sleep?level=2")
            with pytest.raises(LayoutError, match="the target is asleep"):
                send(None)
            tell(url, "wake_up?tags=weights")
        with freed_to_the_host(source.model[0]) if offloaded else nullcontext() as weights:
            report = send(weights)
        if case.sleeps:
            tell(url, "wake_up")
        dist.barrier()
        after = example.largest_gap(engine_log_probabilities(url, prompt), expected)
        example.say(f"{name}, {offloaded=}: gap {before:.2f}, then {after:.1e}; {report}")
        assert before > 0.6 and after < (0.3 if case.fp8 else LARGEST_GAP[case.dtype])


def launch(name):
    case = CASES[name]
    options = [
        *("--weight-transfer-config", f'{{"backend": "{case.backend}"}}'),
        *("--dtype", case.dtype, "--attention-backend", "TRITON_ATTN", "--moe-backend", "triton"),
        *("--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", str(2**26)),
    ]
    options += ["--enable-sleep-mode"] if case.sleeps else []
    environment = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    environment["NCCL_HOSTID"] = case.host
    environment["TRITON_F32_DEFAULT"] = "ieee"  # or attention would round to tf32
    if case.backend == "ipc":  # over HTTP, its handles are pickled
        environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, environment):
        if name == "example":
            checkpoint, trainer = example.download(), ["3", example.__file__, "--url"]
        else:
            config_of(case).save_pretrained(folder)
            checkpoint, trainer = folder, ["2", __file__, name]
            options += ["--skip-tokenizer-init", "--load-format", "dummy"]
        with example.vllm_server(checkpoint, *options) as url:
            one_gpu = Path(__file__).parents[3] / "benchmarks/one_gpu.sh"
            os.environ["PORT"] = str(free_port())
            subprocess.run([one_gpu, *trainer, url], check=True, timeout=300)
    print(f"{name}: passed")


if __name__ == "__main__":
    if "RANK" in os.environ:
        torch.cuda.set_device(0)
        dist.init_process_group("nccl")
        with megatron_on_cpu():
            train(*sys.argv[1:])
        dist.destroy_process_group()
    else:
        for name in sys.argv[1:] or CASES:
            launch(name)
