"""Real vLLM servers on a CPU, with prefix caching on. `make test-vllm` runs it."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import psutil
import pytest
import requests
import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

import vllm_sync as example
from pgcollection.sync import LayoutError, SyncError, import_weights
from pgcollection.sync.transfer import Transfer
from pgcollection.sync.vllm import VllmSync
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.sync.families import QWEN_EXPERTS, tiny_config, transformers_model
from tests.sync.ranks import EXPERTS, Grid, tokens

SIZES = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 256}
LONG_PROMPT = [(n * 7) % 90 for n in range(200)]  # longer than a block of the prefix cache


def engine_log_probabilities(url, prompt):
    request = {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
    reply = requests.post(f"{url}/v1/completions", json=request, timeout=300).json()
    entries = zip(reply["choices"][0]["prompt_logprobs"][1:], prompt[1:], strict=True)
    return torch.tensor([entry[str(token)]["logprob"] for entry, token in entries])


def gap(url, source):
    prompt = tokens()[0].tolist()
    expected = source.logits()[0, :-1].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    found = example.largest_gap(engine_log_probabilities(url, prompt), expected)
    dist.barrier()
    return found


def answer(url, **options):
    """The log-probabilities of what follows a long prompt, and the tokens taken from the cache."""
    request = {"prompt": LONG_PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0} | options
    reply = requests.post(f"{url}/v1/completions", json=request, timeout=300).json()
    cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens")
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached


def is_paused(url):
    paused = requests.get(f"{url}/is_paused", timeout=60).json()["is_paused"]
    dist.barrier()
    return paused


def on_first_rank(action):
    dist.barrier()
    result = action() if dist.get_rank() == 0 else None
    dist.barrier()
    return result


def connect(source, engines, **options):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):  # of a slow path
        return VllmSync(source.model, source.groups, engines=engines, host="127.0.0.1", **options)


def processes_of(url):
    port = url.rpartition(":")[2]
    (server,) = (p for p in psutil.Process().parent().children() if port in p.cmdline())
    return [*server.children(recursive=True), server]


def connections_of(url):
    return sum(len(process.net_connections()) for process in processes_of(url)[:-1])


@contextmanager
def servers(config, folder, *options_of_each):
    common = "--skip-tokenizer-init", "--enable-prefix-caching", "--enable-prompt-tokens-details"
    common += ("--return-tokens-as-token-ids",)
    with ExitStack() as stack, megatron_on_cpu():
        transformers_model(config).save_pretrained(folder)
        starts = (example.vllm_server(str(folder), *common, *own) for own in options_of_each)
        yield [stack.enter_context(start) for start in starts]


def check_an_update(source, urls):
    """Of an engine with two workers, and one with one."""
    assert gap(urls[0], source) > 0.5
    old, _ = answer(urls[0])
    assert answer(urls[0])[1] > 0
    idle = connections_of(urls[0])
    sync = connect(source, [urls[0], HTTPVLLMWeightSyncClient(urls[1])])
    report = sync.run()
    shares = [nbytes / report.model_bytes for nbytes in report.bytes_received.values()]
    example.say(f"{report}; each worker's share: {shares}")
    assert max(shares[:2]) <= 0.55 and shares[2:] == [1] and not report.whole_reasons
    if first := on_first_rank(lambda: answer(urls[0])):
        assert not first[1] and first[0] != old
        assert first[0] == pytest.approx(answer(urls[1], cache_salt="new")[0], abs=1e-3)
    assert max(gap(url, source) for url in urls) < 1e-3
    assert connections_of(urls[0]) > idle
    sync.close()
    dist.barrier()
    assert connections_of(urls[0]) == idle


def check_pausing(source, urls):
    sync = connect(source, urls)
    on_first_rank(lambda: requests.post(f"{urls[1]}/pause", timeout=60))
    with ThreadPoolExecutor() as threads:
        in_flight = threads.submit(answer, urls[0], max_tokens=40, ignore_eos=True)
        sync.run()
        assert len(in_flight.result()[0]) == 40
    assert (is_paused(urls[0]), is_paused(urls[1])) == (False, True)
    on_first_rank(lambda: requests.post(f"{urls[1]}/resume", timeout=60))
    sync.close()


def check_refusals(source, urls):
    client = HTTPVLLMWeightSyncClient(urls[0])
    with pytest.raises(SyncError, match="has 2 workers, not workers=1"):
        connect(source, [client], workers=1)
    with pytest.raises(SyncError, match="has this engine twice"):
        connect(source, [client, urls[0]])
    sync = connect(source, [client])
    refused = pytest.raises(LayoutError, match="weights= has no tensor")
    with patch.object(client, "start_weight_update") as start, refused:
        sync.run({})
    assert not start.called and not is_paused(urls[0])
    sync.run()
    newer = connect(source, urls[:1])
    with pytest.raises(SyncError, match=r"engine 0 .* has joined another sync"):
        sync.run()
    newer.run()
    newer.close()


def check_interruptions(source, urls):
    """The next sync resumes an engine that a failed one has paused. One that hangs is named."""
    client = HTTPVLLMWeightSyncClient(urls[0])
    sync, finish = connect(source, [client]), client.finish_weight_update

    def finish_and_lose_the_reply():
        finish()
        raise ConnectionError("no reply")

    client.finish_weight_update = finish_and_lose_the_reply
    with pytest.raises(SyncError, match="no reply"):
        sync.run()
    assert is_paused(urls[0])
    sync = connect(source, urls)
    sync.run()
    assert not is_paused(urls[0])

    frozen = processes_of(urls[1])
    on_first_rank(lambda: [process.suspend() for process in frozen])
    quick = patch("pgcollection.sync.vllm._GRACE_SECONDS", 5)
    with quick, pytest.raises(SyncError, match=r"engine 1 .* has not answered"):
        sync.run()
    on_first_rank(lambda: [process.resume() for process in frozen])
    assert not is_paused(urls[0])


def check_skip(source, urls):
    """What is left out stays as it was."""
    layer = source.model[0].decoder.layers[0].self_attention.linear_proj
    sync = connect(source, urls, skip="*.linear_proj.weight")
    for parameter in source.model[0].parameters():
        parameter.data *= 1 if "linear_proj" in names_of(source)[parameter] else 0.9
    kept, layer.weight.data = layer.weight.data, torch.zeros_like(layer.weight)
    sync.run()
    layer.weight.data = kept
    assert max(gap(url, source) for url in urls) < 1e-3
    sync.close()


def names_of(source):
    return {parameter: name for name, parameter in source.model[0].named_parameters()}


def check_a_death(source, urls):
    """An engine is killed while the weights move, and a new sync updates the other."""
    sync, stages = connect(source, urls, bucket_bytes=2**17), Transfer._stages
    victims = processes_of(urls[1])

    def stages_with_a_death(*arguments):
        for number, more in enumerate(stages(*arguments)):
            if number == 2 and dist.get_rank() == 0:
                for process in victims:
                    process.kill()
            yield more

    source.randomise(7, tied=source.model[0].share_embeddings_and_output_weights)
    started = time.monotonic()
    named = pytest.raises(SyncError, match=rf"engine 1 \({urls[1]}\) failed")
    with patch.object(Transfer, "_stages", stages_with_a_death), named as caught:
        sync.run()
    example.say(f"after {time.monotonic() - started:.1f} s: {caught.value}")
    assert time.monotonic() - started < 20 and "engine 0" not in str(caught.value)
    sync.close()
    assert is_paused(urls[0])  # it has a mixture of old and new weights
    with pytest.raises(SyncError, match="engine 1"):
        connect(source, urls)
    weights = {name: parameter.detach().clone() for parameter, name in names_of(source).items()}
    connect(source, urls[:1]).run(weights)
    assert not is_paused(urls[0]) and gap(urls[0], source) < 1e-3


def check_parts_of_layers(source, urls):
    for skipped in ("*.experts.*linear_fc2*", "*.local_experts.1.*"):
        with pytest.raises(LayoutError, match="vLLM reloads a layer as a whole"):
            connect(source, urls, skip=skipped)


def check_expert_parallelism(source, urls):
    """vLLM cannot generate under EP on a CPU, so its weights are compared with its own loading."""

    def checksums():
        reply = requests.post(f"{urls[1]}/weight_checker", json={"action": "checksum"}, timeout=60)
        dist.barrier()
        return reply.json()["checksums"]

    loaded, sync = checksums(), connect(source, urls)
    assert gap(urls[0], source) > 0.5
    report = sync.run()
    shares = [nbytes / report.model_bytes for nbytes in report.bytes_received.values()]
    example.say(f"{report}; each worker's share: {shares}")
    assert len(shares) == 4 and max(shares) <= 0.55
    assert gap(urls[0], source) < 1e-3 and checksums() != loaded
    folder = requests.get(f"{urls[1]}/v1/models", timeout=60).json()["data"][0]["root"]
    import_weights(source.model, source.groups, folder)
    sync.run()
    assert checksums() == loaded
    sync.close()


def dense():
    source = Grid(range(2), tp=2).with_gpt(hidden_size=128, kv_channels=32, tied=True)
    checks = check_an_update, check_pausing, check_refusals, check_interruptions, check_skip
    return source, (*checks, check_a_death)


def experts():
    options = EXPERTS | {"hidden_size": 128, "kv_channels": 32, "moe_ffn_hidden_size": 64}
    source = Grid(range(2), pp=2).with_gpt(**options, qk_layernorm=True)
    return source, (check_expert_parallelism, check_parts_of_layers, check_a_death)


# The first engine has TP2, and the second these options.
CASES = {
    dense: ("llama", {"tie_word_embeddings": True}, []),
    experts: ("qwen3_moe", QWEN_EXPERTS | {"moe_intermediate_size": 64}, ["-tp", "2", "-ep"]),
}


@pytest.mark.parametrize("trainer", CASES)
def test_two_engines(trainer, tmp_path):
    def train():
        source, checks = trainer()
        for check in checks:
            check(source, urls)

    model_type, sizes, second = CASES[trainer]
    with servers(tiny_config(model_type, **SIZES | sizes), tmp_path, ["-tp", "2"], second) as urls:
        run_on_ranks(train, 2, timeout=900)
