"""`check_family`: the test that a model family must pass, with transformers as the oracle."""

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from pgcollection.sync import export_weights, import_weights
from tests.sync.ranks import (
    VOCABULARY,
    Grid,
    assert_same_bits,
    on_ranks,
    shared_folder,
    sync_once,
    tokens,
)

QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
}


def tiny_config(model_type, **options):
    """A transformers config with the sizes of `ranks.LLAMA`."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
        "tie_word_embeddings": False,
    }
    no_special_tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    return AutoConfig.for_model(model_type, **sizes | no_special_tokens | options)


EAGER = {"experts_implementation": "eager", "attn_implementation": "eager"}


# Before any rank is forked, so that they do not each import transformers' modelling code.
MODEL_FOR_CAUSAL_LM_MAPPING[type(tiny_config("qwen2_moe"))]


def transformers_model(config):
    return AutoModelForCausalLM.from_config(config, **EAGER).cuda().eval()


@torch.no_grad()
def logits_of(model):
    return model(tokens(), use_cache=False).logits


def assert_close(ours, theirs):
    assert theirs.std() > 0.1
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def check_family(config, grid, **options):
    """It starts four ranks. ``grid`` goes to `Grid`, and ``options`` to its ``with_gpt``.

    Megatron's logits must survive a sync to a live transformers model, a save that
    ``from_pretrained`` opens, and an import of what ``save_pretrained`` writes. The export must
    have the very names and values of that checkpoint.
    """
    AutoModelForCausalLM.from_config(config)  # imports its code once, and not on each rank
    _check_on_ranks(config=config, grid=grid, options=options)


@on_ranks
def _check_on_ranks(config, grid, options):
    source = Grid(**grid).with_gpt(**options)
    expected = source.logits()
    for backend in ("broadcast", "direct"):
        model = transformers_model(config) if dist.get_rank() < 2 else None
        sync_once(source, model, backend=backend, bucket_bytes=30_000)
        if model:
            assert_close(logits_of(model), expected)

    weights = export_weights(source.model, source.groups, config=config, bucket_bytes=30_000)
    with shared_folder() as folder:
        if dist.get_rank() == 0:
            model.save_pretrained(folder / "theirs")
        weights.save(folder / "ours")
        assert_same_bits(dict(weights), load_file(folder / "theirs/model.safetensors"))
        if dist.get_rank() == 3:
            loaded = AutoModelForCausalLM.from_pretrained(folder / "ours", **EAGER)
            assert_close(logits_of(loaded.cuda()), expected)
        source.with_gpt(seed=1, **options)
        assert not torch.allclose(source.logits(), expected, atol=0.1)
        import_weights(source.model, source.groups, folder / "theirs")
        assert_close(source.logits(), expected)
    weights.close()
