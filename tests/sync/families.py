"""`check_family`: the test that a model family must pass, with transformers as the oracle."""

import tempfile

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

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


def transformers_model(config):
    return AutoModelForCausalLM.from_config(config, **EAGER).cuda().eval()


# Before any rank is forked, so that they do not each import what transformers loads on first use.
with tempfile.TemporaryDirectory() as _folder:
    AutoModelForCausalLM.from_config(tiny_config("qwen2_moe", **QWEN_EXPERTS)).save_pretrained(
        _folder
    )
    AutoModelForCausalLM.from_pretrained(_folder)


@torch.no_grad()
def logits_of(model):
    return model(tokens(), use_cache=False).logits


def assert_close(ours, theirs):
    assert theirs.std() > 0.1
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def check_family(config, grid, **options):
    """It starts its ranks. ``grid`` goes to `Grid`, and ``options`` to its ``with_gpt``.

    Megatron's logits must survive a sync to a live transformers model, a save that
    ``from_pretrained`` opens, and an import of what ``save_pretrained`` writes. The export must
    have the very names and values of that checkpoint.
    """
    model = AutoModelForCausalLM.from_config(config, **EAGER).eval()
    ranks = max(grid.get("tp", 1), grid.get("ep", 1)) * grid.get("pp", 1)
    on_ranks(_check_on_ranks, ranks)(model=model, grid=grid, options=options)


def _check_on_ranks(model, grid, options):
    source, is_first = Grid(**grid).with_gpt(**options), dist.get_rank() == 0
    expected = source.logits()
    sync_once(source, model.cuda() if is_first else None)
    weights = export_weights(source.model, source.groups, config=model.config)
    with shared_folder() as folder:
        weights.save(folder / "ours")
        if is_first:
            assert_close(logits_of(model), expected)
            model.save_pretrained(folder / "theirs")
            assert_same_bits(tensors_in(folder / "ours"), tensors_in(folder / "theirs"))
            loaded = AutoModelForCausalLM.from_pretrained(folder / "ours", **EAGER)
            assert_close(logits_of(loaded.cuda()), expected)
        source.randomise(1, options.get("tied", False))
        assert not torch.allclose(source.logits(), expected, atol=0.1)
        import_weights(source.model, source.groups, folder / "theirs")
        assert_close(source.logits(), expected)
    weights.close()


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
