"""A real vLLM server with two workers gets a mixture of experts, and is then killed.

`make test-vllm` runs it, with examples/ on the path.
"""

import tempfile

import psutil
import pytest
import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

import vllm_sync as example
from pgcollection.sync import SyncError
from pgcollection.sync.vllm import VllmSync
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.sync.families import QWEN_EXPERTS, tiny_config, transformers_model
from tests.sync.ranks import EXPERTS, Grid, tokens


def engine_log_probabilities(url, prompt):
    request = {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
    reply = example.requests.post(f"{url}/v1/completions", json=request, timeout=300).json()
    entries = zip(reply["choices"][0]["prompt_logprobs"][1:], prompt[1:], strict=True)
    return torch.tensor([entry[str(token)]["logprob"] for entry, token in entries])


def train(url, server_id):
    options = EXPERTS | {"hidden_size": 128, "kv_channels": 32, "moe_ffn_hidden_size": 64}
    source, prompt = Grid(pp=2, ep=2), tokens()[0].tolist()
    for seed, backend in enumerate(("broadcast", "direct")):
        source.with_gpt(seed, **options, qk_layernorm=True)
        expected = source.logits()[0, :-1].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        assert example.largest_gap(engine_log_probabilities(url, prompt), expected) > 0.5
        engines = [HTTPVLLMWeightSyncClient(url)]
        sync = VllmSync(
            source.model,
            source.groups,
            engines=engines,
            host="127.0.0.1",
            workers=2,
            backend=backend,
        )
        sync.run()
        assert example.largest_gap(engine_log_probabilities(url, prompt), expected) < 1e-3
    dist.barrier()
    if dist.get_rank() == 0:
        server = psutil.Process(server_id)
        for process in (*server.children(recursive=True), server):
            process.kill()
    with pytest.raises(SyncError, match="Starting vLLM's weight update failed"):
        sync.run()
    sync.close()
    source.logits()  # on the trainer's own groups


if __name__ == "__main__":
    sizes = {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 64}
    config = tiny_config("qwen3_moe", **QWEN_EXPERTS | sizes)
    with megatron_on_cpu(), tempfile.TemporaryDirectory() as folder:
        transformers_model(config).save_pretrained(folder)
        with example.vllm_server(folder, "--skip-tokenizer-init", "-tp", "2") as address:
            (started,) = (p for p in psutil.Process().children() if folder in p.cmdline())
            run_on_ranks(train, 4, args=[address, started.pid], timeout=900)
    print("passed")
