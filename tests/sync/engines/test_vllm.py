"""vLLM's own classes, and its ``LLM`` in a fork. `make test-vllm` installs and runs them."""

import multiprocessing
import os
import warnings
from contextlib import contextmanager
from functools import partialmethod
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from pgcollection.sync import LayoutError, export_weights, import_weights
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.sync.families import tiny_config
from tests.sync.ranks import (
    EXPERTS,
    Grid,
    assert_same_bits,
    checkpoint_of,
    on_ranks,
    sync_once,
    tokens,
)

vllm = pytest.importorskip("vllm")
base = import_module("vllm.distributed.weight_transfer.base")
ours = import_module("pgcollection.sync.vllm")
nccl = import_module("vllm.distributed.weight_transfer.nccl_engine")
m2n = import_module("vllm.distributed.weight_transfer.m2n_common")


@on_ranks
def test_an_export_is_a_weight_source():
    source, config = Grid(pp=2, ep=2).with_gpt(**EXPERTS), {"model_type": "mixtral"}
    expected = checkpoint_of(source, config=config)
    weights = ours.MegatronWeightSource(export_weights(source.model, source.groups, config=config))
    assert isinstance(weights, base.WeightSource)
    is_recent = hasattr(base.WeightSource, "iter_full")
    metadata = weights.metadata if is_recent else weights.metadata()
    names = [meta.name for meta in metadata]
    assert [name for group in base.layerwise_groups(names) for name in group] == names
    # What the NCCL engine sends, once it has checked each tensor against the metadata.
    sent = nccl.NCCLTrainerWeightTransferEngine._checked_iter(weights, metadata)
    assert_same_bits(dict(sent), expected)
    if is_recent:
        assert weights.implements_iter_full() and weights.implements_iter_local()
        assert weights.owned_names(dist.get_rank()) == names  # as the IPC engine requires
        shapes = [m2n.expected_local_shape(m2n.m2n_param_meta(meta, 4)) for meta in metadata]
        assert [tensor.shape for _, tensor in weights.iter_local()] == list(map(tuple, shapes))


class Remote:
    """A client of an ``LLM`` in another process."""

    def __init__(self, pipe):
        self._pipe = pipe

    def call(self, method, *args, **kwargs):
        self._pipe.send((method, args, kwargs))
        return self._pipe.recv()

    def init_weight_transfer_engine(self, init_info):
        self.call("init_weight_transfer_engine", {"init_info": init_info})

    def update_weights(self, update_info):
        self.call("update_weights", {"update_info": update_info})

    start_weight_update = partialmethod(call, "start_weight_update")
    finish_weight_update = partialmethod(call, "finish_weight_update")
    reset_prefix_cache = partialmethod(call, "reset_prefix_cache")

    def gap(self, source):
        prompt, options = tokens()[0].tolist(), {"max_tokens": 1, "prompt_logprobs": 0}
        expected = source.logits()[0, :-1].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        (reply,) = self.call("generate", [prompt], vllm.SamplingParams(**options), use_tqdm=False)
        entries = zip(reply.prompt_logprobs[1:], prompt[1:], strict=True)
        found = torch.tensor([entry[token].logprob for entry, token in entries])
        return (found - expected).abs().max()


def serve(pipe, folder, options):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    options = {"dtype": "float32", "max_model_len": 64, "enforce_eager": True} | options
    backend = {"backend": "pgcollection"}
    engine = vllm.LLM(folder, skip_tokenizer_init=True, weight_transfer_config=backend, **options)
    while True:
        method, args, kwargs = pipe.recv()
        pipe.send(getattr(engine, method)(*args, **kwargs))


def with_an_engine(train, folder, **options):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, str(folder), options))
    process.start()
    theirs.close()
    try:
        with megatron_on_cpu():
            run_on_ranks(train, 1, args=[Remote(ours)], timeout=900)
    finally:
        process.kill()
        process.join()


def connect(source, engine, **options):
    return ours.VllmSync(source.model, source.groups, engines=[engine], host="127.0.0.1", **options)


def test_whole_and_partial_updates_follow_each_other(tmp_path):
    """From vLLM 0.35, the whole ones reload directly, which would refuse the partial one."""

    def train(engine):
        def differing_after_a_sync(**options):
            sync = connect(source, engine, **options)
            assert not sync.run().whole_reasons
            sync.close()
            (now,) = engine.call("collective_rpc", "compute_weight_checksums")
            return {name for name in loaded if now[name] != loaded[name]}

        source = Grid(range(1)).with_gpt(hidden_size=128, kv_channels=32)
        (loaded,) = engine.call("collective_rpc", "compute_weight_checksums")
        changed = differing_after_a_sync()
        import_weights(source.model, source.groups, tmp_path)
        skipped = {name for name in changed if "post_attention_layernorm" in name}
        assert len(skipped) == 2 and skipped < changed
        assert differing_after_a_sync(skip="*.pre_mlp_layernorm.*") == skipped
        assert not differing_after_a_sync()

    config = tiny_config("llama", hidden_size=128, head_dim=32, architectures=["LlamaForCausalLM"])
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with_an_engine(train, tmp_path)


@pytest.mark.parametrize("method", ["draft_model", "ngram"])
def test_a_stale_draft_model_is_reported_and_changes_no_token(method, tmp_path):
    def train(engine):
        source = Grid(range(1)).with_gpt(hidden_size=128, kv_channels=32)
        report = connect(source, engine).run()
        assert report.stale_drafts == ((0,) if method == "draft_model" else ())
        assert ("draft models of engines [0]" in str(report)) == (method == "draft_model")
        prompt, greedy = tokens()[0, :4].tolist(), vllm.SamplingParams(max_tokens=8, temperature=0)
        (reply,) = engine.call("generate", [prompt], greedy, use_tqdm=False)
        answer = list(reply.outputs[0].token_ids)
        trained = AutoModelForCausalLM.from_config(config)
        sync_once(source, trained)
        assert (
            trained(torch.tensor([prompt + answer])).logits[0, 3:-1].argmax(-1).tolist() == answer
        )

    config = tiny_config("llama", hidden_size=128, head_dim=32, architectures=["LlamaForCausalLM"])
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    speculation = {"method": method, "num_speculative_tokens": 2}
    if method == "draft_model":
        speculation["model"] = str(tmp_path)
    with_an_engine(train, tmp_path, speculative_config=speculation)


@contextmanager
def fp8_without_amx():
    """vLLM's only fp8 kernel for a CPU needs AMX. Its loaders and parameters stay as they are."""

    def multiply(kernel, layer, inputs, bias=None, **options):
        scales = getattr(layer, "weight_scale_inv", None)
        scales = layer.weight_scale if scales is None else scales
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (inputs.float() @ (layer.weight.float() * scales).T).to(inputs.dtype)

    with patch.multiple(
        "vllm.model_executor.kernels.linear.scaled_mm.cpu.CPUFp8BlockScaledMMKernel",
        is_supported=lambda *arguments: (True, None),
        process_weights_after_loading=lambda *arguments: None,
        apply_weights=multiply,
    ):
        yield


def wide_llama(folder, **quantisation):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    tiny_config(
        "llama", architectures=["LlamaForCausalLM"], **sizes, **quantisation
    ).save_pretrained(folder)


def wide_trainer():
    source = Grid(range(1)).with_gpt(hidden_size=256, ffn_hidden_size=256, kv_channels=64)
    for tensor in source.model[0].parameters():
        tensor.data /= 4 if tensor.ndim > 1 else 1  # or attention would magnify fp8's error
    return source


@pytest.mark.parametrize("by_itself", [False, True])
def test_an_engine_gets_fp8_where_it_keeps_fp8_or_else_quantises_by_itself(by_itself, tmp_path):
    def train(engine):
        source = wide_trainer()
        assert engine.gap(source) > 0.6
        with warnings.catch_warnings(record=True, action="always") as caught:
            report = connect(source, engine).run()
        assert engine.gap(source) < 0.3
        reasons = {"the engine quantises it by itself"} if by_itself else set()
        assert set(report.whole_reasons.values()) == reasons
        assert sum("go whole" in str(warning.message) for warning in caught) == by_itself

    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    # The first matches no module for vLLM, though it does for transformers.
    fp8["ignored_layers"] = ["o_proj", "model.layers.0.mlp.down_proj"]
    wide_llama(tmp_path, **{} if by_itself else {"quantization_config": fp8})
    options = {"quantization": "fp8_per_block"} if by_itself else {}
    with fp8_without_amx():
        with_an_engine(train, tmp_path, load_format="dummy", dtype="bfloat16", **options)


def test_an_engine_that_would_cast_floats_to_its_integers_is_refused(tmp_path):
    def train(engine):
        with pytest.raises(LayoutError, match=r"already quantised, as torch\.int8.*--quantization"):
            connect(wide_trainer(), engine)

    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    inputs = weights | {"strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    int8 = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
    wide_llama(tmp_path, quantization_config=int8 | {"config_groups": {"all": group}})
    with_an_engine(train, tmp_path, load_format="dummy", dtype="bfloat16")
