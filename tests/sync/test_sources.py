"""Models as frameworks wrap them, and loaders as engines write them."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from pgcollection.sync import Family, LayoutError, SyncError
from tests.sync.families import tiny_config, transformers_model
from tests.sync.ranks import (
    Grid,
    assert_same_bits,
    checkpoint_of,
    make_sync,
    on_ranks,
    on_two_ranks,
    sync_once,
)

LAYER = "decoder.layers.*."


def holding(**modules):
    return torch.nn.ModuleDict(modules)


@on_ranks
def test_a_language_model_under_a_prefix_keeps_its_layers_numbers():
    source = Grid(tp=2, pp=2).with_gpt(num_layers=4)
    expected, (gpt,) = checkpoint_of(source), source.model
    projector = torch.nn.Linear(2, 2, bias=False).cuda()
    source.model = holding(projector=projector, language_model=gpt)
    with pytest.raises(LayoutError, match=r"projector\.weight: it has no Hugging Face name"):
        checkpoint_of(source)
    assert_same_bits(checkpoint_of(source, skip="projector.*"), expected)

    family = Family(names={"blocks.*.out": f"language_model.{LAYER}mlp.linear_fc2.weight"})
    got = checkpoint_of(
        source, family=family, skip=["projector.*", "language_model.output_layer.*"]
    )
    assert torch.equal(got["blocks.3.out"], expected["model.layers.3.mlp.down_proj.weight"])
    assert "lm_head.weight" not in got


@on_two_ranks
def test_wrapped_layers_keep_their_numbers():
    source = Grid(pp=2).with_gpt(num_layers=4)
    expected, layers = checkpoint_of(source), source.model[0].decoder.layers
    layers[1].mlp.linear_fc1 = holding(to_wrap=layers[1].mlp.linear_fc1)
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), holding(inner=layers[1])
    assert_same_bits(checkpoint_of(source), expected)
    del layers[1].inner.layer_number, layers[1].inner.self_attention.layer_number
    del layers[1].inner.self_attention.core_attention.layer_number
    with pytest.raises(LayoutError, match="unnumbered_1"):
        checkpoint_of(source)


@on_two_ranks
def test_a_lora_tensor_on_a_fused_linear_gets_the_rows_of_that_linear():
    source = Grid(tp=2).with_gpt(num_layers=1)
    (layer,) = source.model[0].decoder.layers
    for linear in (layer.self_attention.linear_qkv, layer.mlp.linear_fc1):
        linear.lora_b = torch.nn.Parameter(linear.weight[:, :3].clone())
    qkv, fc1 = f"{LAYER}self_attention.linear_qkv.lora_b", f"{LAYER}mlp.linear_fc1.lora_b"
    names = {"lora.*.qkv": qkv, "lora.*.gate": f"{fc1}:gate", "lora.*.up": f"{fc1}:up"}
    got = checkpoint_of(source, family=Family(names=names, layouts={qkv: "column", fc1: "column"}))
    parts = [got[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv"]
    assert torch.equal(got["lora.0.qkv"], torch.cat(parts)[:, :3])
    assert torch.equal(got["lora.0.up"], got["model.layers.0.mlp.up_proj.weight"][:, :3])

    linear = layer.self_attention.linear_qkv
    linear.lora_b = torch.nn.Parameter(linear.lora_b.T.contiguous())
    with pytest.raises(LayoutError, match=r"linear_qkv\.lora_b: .* outputs of a fused linear"):
        checkpoint_of(source, family=Family(names=names, layouts={qkv: "row", fc1: "column"}))


@pytest.mark.any_release
@on_two_ranks
def test_tensors_that_engines_fuse_arrive_in_one_call():
    latent = {"q_lora_rank": 12, "kv_lora_rank": 8, "num_query_groups": 8, "qk_layernorm": True}
    narrow = {"qk_head_dim": 2, "qk_pos_emb_head_dim": 2, "v_head_dim": 2, "rope_type": "rope"}
    for model_type, options, together in (
        ("llama", {}, ("q_proj", "k_proj", "v_proj")),
        ("deepseek_v3", latent | narrow, ("q_a_proj", "kv_a_proj_with_mqa")),
    ):
        source = Grid(tp=2).with_gpt(**options)
        for backend in ("broadcast", "direct"):
            calls, config = [], {"model_type": model_type}
            sync_once(source, calls.append, backend=backend, bucket_bytes=6000, config=config)
            assert len(calls) > 8
            for group in (together, ("gate_proj", "up_proj")):
                counts = [sum(name.split(".")[-2] in group for name, _ in call) for call in calls]
                assert set(counts) == {0, len(group)}


@pytest.mark.any_release
@on_ranks
def test_a_loader_that_has_not_loaded_is_an_error():
    source, model = Grid(tp=4).with_gpt(), transformers_model(tiny_config("llama"))

    async def load(pairs):
        pass

    def renamed(pairs):
        return {f"other.{name}": tensor for name, tensor in pairs}

    for loader, message in (
        (lambda pairs: load(pairs), "coroutine, which is awaitable"),
        (lambda pairs: Future(), "Future, which is awaitable"),
        (lambda pairs: (pair for pair in pairs), "generator, which is awaitable or lazy"),
        (lambda pairs: set(), "having loaded none.*config="),
        (lambda pairs: model.load_state_dict(renamed(pairs), strict=False), "unexpected keys"),
    ):
        with pytest.raises(SyncError, match=f"{message}.*rank 2"):
            sync_once(source, loader if dist.get_rank() == 2 else None, family=Family())

    def load_one_stage(pairs):  # as a pipeline stage of an engine does
        return {name for name, _ in pairs if ".layers.1." in name}

    sync_once(source, load_one_stage, bucket_bytes=20_000, family=Family())


@pytest.mark.any_release
@on_ranks
def test_a_sync_that_would_copy_nothing_or_onto_itself_is_refused():
    source, target = Grid(tp=2).with_gpt(), Grid(tp=4).with_gpt(1)
    with pytest.raises(LayoutError, match="skip= leaves out all"):
        make_sync(source, target, skip="*")
    with pytest.raises(LayoutError, match="target shares its memory with the source's"):
        make_sync(source, source)
    sync = make_sync(source, target)
    if dist.get_rank() == 1:
        ours, theirs = (grid.model[0].output_layer.weight for grid in (source, target))
        theirs.data = ours.data[5:29]
    with pytest.raises(LayoutError, match=r"the source's output_layer\.weight.*rank 1"):
        sync.run()


@pytest.mark.any_release
@on_ranks
def test_a_run_notices_every_change_and_keeps_no_tensor_alive():
    source, model = Grid(tp=4).with_gpt(), transformers_model(tiny_config("llama"))
    expected, sync = checkpoint_of(source, vocab_size=90), make_sync(source, model)
    sync.run()
    old = torch.multiprocessing.reductions.StorageWeakRef(model.lm_head.weight.untyped_storage())
    model.lm_head.weight.data = torch.zeros_like(model.lm_head.weight)
    assert old.expired()
    model.model.embed_tokens = torch.nn.Embedding(90, 32).cuda()
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data = torch.zeros(32, 48, device="cuda").T
    mlp.down_proj.weight = torch.nn.Parameter(torch.zeros_like(mlp.down_proj.weight))
    sync.run()
    assert_same_bits(model.state_dict(), expected)
    model.model.norm.register_buffer("extra", torch.zeros(1))
    with pytest.raises(LayoutError, match=r"model\.norm\.extra: no known"):
        sync.run()


@pytest.mark.any_release
@on_ranks
def test_a_new_module_at_the_address_of_an_old_one_is_noticed():
    source, model = Grid(tp=4).with_gpt(), transformers_model(tiny_config("llama"))
    expected, sync = checkpoint_of(source, vocab_size=90), make_sync(source, model)
    sync.run()
    address, model.lm_head = id(model.lm_head), None
    blanks = [torch.nn.Linear.__new__(torch.nn.Linear) for _ in range(10_000)]
    head = next((blank for blank in blanks if id(blank) == address), blanks[0])
    head.__init__(32, 90, bias=False)
    model.lm_head = head.cuda()
    sync.run()
    assert_same_bits(model.state_dict(), expected)


@pytest.mark.any_release
@on_two_ranks
def test_the_config_of_a_callables_owner_chooses_the_vocabulary_without_a_model_type():
    class Engine(dict):
        config = SimpleNamespace(vocab_size=80)

        def load(self, pairs):
            self.update(pairs)

    engine = Engine()
    sync_once(Grid(tp=2).with_gpt(), engine.load, family=Family())
    assert engine["lm_head.weight"].shape == (80, 32)
