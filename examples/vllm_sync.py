"""Import SmolLM2-135M-Instruct into Megatron at TP3, train it, and sync it to a running vLLM.

    make vllm-example                                   # on a CPU, in an environment of its own
    torchrun --nproc-per-node 3 examples/vllm_sync.py --url http://127.0.0.1:8000

Without ``--url`` it starts the server itself, with the command in `vllm_server`.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import requests
import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from transformers import AutoTokenizer

from pgcollection import build_process_group_collection, use_process_groups
from pgcollection.sync import import_weights
from pgcollection.sync.vllm import VllmSync
from pgcollection.testing import megatron_on_cpu, run_on_ranks

MODEL, TP = "HuggingFaceTB/SmolLM2-135M-Instruct", 3
TEXT = "A process group is a value. The capital of the grid is rank zero, and its anthem is a ring."


def main(checkpoint: str, url: str, tokens: list[int]) -> None:
    groups, extras = build_process_group_collection(tensor_model_parallel_size=TP)
    with use_process_groups(groups, extras):
        model = build_model(checkpoint, groups)
        import_weights(model, groups, checkpoint)
        before = engine_log_probabilities(url, tokens)
        imported = largest_gap(before, log_probabilities(model, tokens))
        say(f"after the import, the trainer and the engine differ by {imported:.1e}")

        sync = VllmSync(model, groups, engines=[url], host="127.0.0.1")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, 4):
            loss = -log_probabilities(model, tokens).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            say(f"step {step}: loss {loss.item():.3f}; {sync.run()}")
        sync.close()

        after = engine_log_probabilities(url, tokens)
        synced, moved = (
            largest_gap(after, log_probabilities(model, tokens)),
            largest_gap(after, before),
        )
    say(f"after the sync, they differ by {synced:.1e}, and the engine has moved by {moved:.1f}")
    if max(imported, synced) > 0.01 or moved < 1:
        raise RuntimeError("the engine does not have the trainer's weights")


def build_model(checkpoint: str, groups: Any) -> GPTModel:
    llama = json.loads(Path(checkpoint, "config.json").read_bytes())
    config = TransformerConfig(
        num_layers=llama["num_hidden_layers"],
        hidden_size=llama["hidden_size"],
        ffn_hidden_size=llama["intermediate_size"],
        num_attention_heads=llama["num_attention_heads"],
        num_query_groups=llama["num_key_value_heads"],
        normalization="RMSNorm",
        layernorm_epsilon=llama["rms_norm_eps"],
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=TP,
    )
    model_parallel_cuda_manual_seed(0)
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=llama["vocab_size"],
        max_sequence_length=llama["max_position_embeddings"],
        share_embeddings_and_output_weights=llama["tie_word_embeddings"],
        position_embedding_type="rope",
        rotary_base=llama["rope_theta"],
        pg_collection=groups,
    )
    return model.cuda()


def log_probabilities(model: GPTModel, tokens: list[int]) -> torch.Tensor:
    """Of each token after the first."""
    row, length = torch.tensor([tokens], device="cuda"), len(tokens) - 1
    positions = torch.arange(length, device="cuda")[None]
    future = torch.ones(1, 1, length, length, device="cuda").triu(1).bool()
    losses: torch.Tensor = model(row[:, :-1], positions, future, labels=row[:, 1:])
    return -losses[0]


def engine_log_probabilities(url: str, tokens: list[int]) -> torch.Tensor:
    request = {"prompt": tokens, "max_tokens": 1, "echo": True, "logprobs": 0}
    response = requests.post(f"{url}/v1/completions", json=request, timeout=300)
    response.raise_for_status()
    return torch.tensor(
        response.json()["choices"][0]["logprobs"]["token_logprobs"][1 : len(tokens)]
    )


def largest_gap(first: torch.Tensor, second: torch.Tensor) -> float:
    return (first - second.detach().cpu()).abs().max().item()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


@contextmanager
def vllm_server(checkpoint: str, *options: str) -> Iterator[str]:
    """Starts a server on this machine's loopback, and yields its address once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        # As `vllm serve`, which fails in the build for CPUs.
        *(sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"),
        *("--model", checkpoint),
        *("--weight-transfer-config", '{"backend": "pgcollection"}'),
        *("--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--enforce-eager"),
        *("--max-model-len", "256", *options),
    ]
    environment = {
        "VLLM_SERVER_DEV_MODE": "1",  # turns on the routes that update weights
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_LOGGING_LEVEL": "WARNING",
    }
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=environment | dict(os.environ)) as server:
        try:
            while not is_up(url):
                if server.poll() is not None:
                    raise RuntimeError("vLLM did not start; see its output above")
                time.sleep(1)
            yield url
        finally:
            server.terminate()


def is_up(url: str) -> bool:
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=60).ok
    return False


def download() -> str:
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", help="a running server; required under torchrun")
    url, folder = parser.parse_args().url, download()
    text = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    with megatron_on_cpu():
        if "RANK" in os.environ:
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
            main(folder, url or parser.error("pass --url under torchrun"), text)
            dist.destroy_process_group()
        else:
            with nullcontext(url) if url else vllm_server(folder) as url:
                run_on_ranks(main, TP, args=[folder, url, text], timeout=1800)
