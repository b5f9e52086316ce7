"""A save keeps what the export lacks, and refuses to leave a partial or a mixed checkpoint."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from pgcollection.sync import Family, LayoutError, export_weights, import_weights
from tests.sync.families import (
    EAGER,
    QWEN_EXPERTS,
    assert_close,
    logits_of,
    tiny_config,
    transformers_model,
)
from tests.sync.ranks import EXPERTS, Grid, assert_same_bits, on_two_ranks, shared_folder

pytestmark = pytest.mark.any_release
LLAMA = {"model_type": "llama", "vocab_size": 90}
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 16]}
GLM = {"model_type": "glm4_moe", "vocab_size": 90, "num_nextn_predict_layers": 1}
MEGATRON_GLM = EXPERTS | {"moe_router_score_function": "sigmoid"}
MEGATRON_GLM |= {"moe_router_enable_expert_bias": True, "moe_shared_expert_intermediate_size": 16}


def save(grid, folder, config, base=None, **options):
    weights = export_weights(grid.model, grid.groups, config=config, **options)
    try:
        weights.save(folder, base=base)
    finally:
        weights.close()
    return stored_in(folder), json.loads((folder / "config.json").read_text())


def stored_in(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
    dist.barrier()
    return tensors


def on_first(function, *arguments):
    dist.barrier()
    if dist.get_rank() == 0:
        function(*arguments)
    dist.barrier()


def write(folder, tensors, config):
    folder.mkdir()
    save_file(
        {name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(config.to_json_string())


def of_mtp(tensors):
    return {name: tensor for name, tensor in tensors.items() if ".layers.2." in name}


@on_two_ranks
def test_a_skipped_mtp_layer_stays_and_the_config_counts_what_is_there():
    whole = Grid(pp=2).with_gpt(**MEGATRON_GLM, mtp_num_layers=1)
    trained = Grid(ep=2).with_gpt(1, **MEGATRON_GLM)
    with shared_folder() as root:
        folder, fp8 = root / "checkpoint", GLM | {"quantization_config": FP8}
        first, config = save(whole, folder, GLM | {"num_nextn_predict_layers": 0})
        assert config["num_nextn_predict_layers"] == 1
        import_weights(trained.model, trained.groups, folder, skip="model.layers.2.*")
        assert_same_bits(save(trained, folder, GLM, bucket_bytes=4096)[0], first)
        trained.randomise(2, tied=False)
        second, config = save(trained, folder, {"model_type": "glm4_moe", "vocab_size": 90})
        assert_same_bits(of_mtp(second), of_mtp(first))
        assert not torch.equal(second["lm_head.weight"], first["lm_head.weight"])
        assert config["num_nextn_predict_layers"] == 1
        for grid, skip in ((trained, ()), (whole, "mtp.*")):
            alone, config = save(grid, root / f"alone{len(skip)}", GLM, skip=skip)
            assert (of_mtp(alone), config["num_nextn_predict_layers"]) == ({}, 0)

        # A kept tensor follows the new config's quantisation, or is listed as left out.
        name = "model.layers.2.self_attn.o_proj.weight"
        quantised, _ = save(whole, root / "fp8", fp8)
        assert_same_bits(of_mtp(save(trained, root / "fp8", fp8)[0]), of_mtp(quantised))
        plain, config = save(trained, root / "fp8", GLM)
        assert plain.keys() == first.keys() and "quantization_config" not in config
        torch.testing.assert_close(plain[name], first[name], rtol=2**-4, atol=1e-5)
        mixed, config = save(trained, folder, fp8)
        assert_same_bits(of_mtp(mixed), of_mtp(first))
        left_out = config["quantization_config"]["modules_to_not_convert"]
        assert {"model.layers.2.self_attn.o_proj", "model.layers.2.mlp.experts"} < set(left_out)
        assert "model.layers.1.self_attn.o_proj" not in left_out
        import_weights(whole.model, whole.groups, folder)


def test_a_base_makes_a_multimodal_checkpoint_whole():
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8}
    vision |= {"num_hidden_layers": 3, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model(
        "llava", text_config=tiny_config("llama").to_dict(), vision_config=vision
    )
    check_multimodal(model=AutoModelForImageTextToText.from_config(config))


@on_two_ranks
def check_multimodal(model):
    grid, config = Grid(tp=2).with_gpt(), model.config
    with shared_folder() as root:
        model.save_pretrained(root / "base")
        with pytest.raises(LayoutError, match=r"(?s)would lack.*base=.*vision_config"):
            save(grid, root / "new", config)
        assert not (root / "new").exists()
        base = stored_in(root / "base")
        partial = {"model_type": "llava", "text_config": LLAMA}
        with pytest.raises(LayoutError, match=r"(?s)would lack.*default tower"):
            save(grid, root / "new", partial)
        for folder, given, own in (("new", root / "base", partial), ("base", None, config)):
            saved, _ = save(grid, root / folder, own, base=given)
            assert saved.keys() == base.keys()
            assert {n for n in base if torch.equal(saved[n], base[n])} == {
                n for n in base if "vision_tower" in n or "projector" in n
            }
            loaded = AutoModelForImageTextToText.from_pretrained(root / folder, **EAGER)
            assert_close(logits_of(loaded.cuda()), grid.logits())
            dist.barrier()


@on_two_ranks
def test_a_stored_copy_of_a_replaced_weight_does_not_outlive_it():
    config = tiny_config("qwen3_moe", **QWEN_EXPERTS, tie_word_embeddings=True, eos_token_id=7)
    grid = Grid(ep=2).with_gpt(**EXPERTS, qk_layernorm=True, tied=True)
    stored = transformers_model(config).state_dict()  # with stacked experts, and lm_head
    stored["model.layers.0.self_attn.indexer.weight"] = torch.ones(2)
    with shared_folder() as root:
        on_first(write, root / "live", stored, config)
        partial = {"model_type": "qwen3_moe", "vocab_size": 90}
        saved, fields = save(grid, root / "live", partial)
        exported = export_weights(grid.model, grid.groups, config=config).metadata
        assert saved.keys() == {*exported, "model.layers.0.self_attn.indexer.weight"}
        assert fields["eos_token_id"] == 7
        loaded = AutoModelForCausalLM.from_pretrained(root / "live", **EAGER)
        assert_close(logits_of(loaded.cuda()), grid.logits())


@on_two_ranks
def test_a_partial_checkpoint_and_the_folder_of_another_model_are_refused():
    grid, config = Grid(tp=2).with_gpt(), tiny_config("llama")
    with shared_folder() as root:
        folder = root / "folder"

        def refused(message, **options):
            before = {path: path.read_bytes() for path in root.glob("*/*")}
            with pytest.raises(LayoutError, match=message):
                save(grid, folder, LLAMA, **options)
            assert {path: path.read_bytes() for path in root.glob("*/*")} == before
            on_first(shutil.rmtree, folder, True)

        def store(config):
            on_first(write, folder, transformers_model(config).state_dict(), config)

        refused(r"(?s)would lack.*layers\.1\.self_attn\.o_proj\.weight", skip="*linear_proj*")
        refused(r"(?s)would lack.*lm_head\.weight", skip="output_layer.*")
        refused("nowhere must be a folder with", base=root / "nowhere")
        for other, message in (
            (tiny_config("mistral"), "a mistral, not a llama"),
            (tiny_config("llama", num_hidden_layers=3), "num_hidden_layers: the config says 3"),
            (tiny_config("llama", hidden_act="gelu"), "hidden_act"),
            (
                tiny_config("llama", vocab_size=80),
                r"embed_tokens\.weight is \[80, 32\].*vocab_size=",
            ),
        ):
            store(other)
            refused(f"(?s)folder holds another model.*{message}")
        store(tiny_config("llama", quantization_config={"quant_method": "awq"}))
        refused(r"folder/config\.json: .*\(awq\) is not supported")
        store(config)
        on_first((folder / "consolidated.safetensors").touch)
        refused(r"consolidated\.safetensors holds weights in another format")
        store(config)
        on_first((folder / "model.safetensors").write_bytes, b"cut short")
        refused("must be a folder with.*SafetensorError")

        store(config)
        name = "model.layers.1.self_attn.o_proj.weight"
        before = stored_in(folder)
        after, _ = save(grid, folder, LLAMA, skip="*linear_proj*")
        assert after.keys() == before.keys() and torch.equal(after[name], before[name])


@on_two_ranks
def test_a_checkpoint_that_calls_itself_tied_is_compared_to_its_last_row():
    rows = 3 * 4096 + 128
    grid = Grid(tp=2).with_gpt(tied=True, vocabulary=rows)
    config = tiny_config("llama", vocab_size=rows, tie_word_embeddings=True)
    stored = dict(export_weights(grid.model, grid.groups, config=config))
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    with shared_folder() as root:
        on_first(write, root / "tied", stored, config)
        import_weights(grid.model, grid.groups, root / "tied")
        stored["lm_head.weight"][-1, -1] += 1
        on_first(write, root / "untied", stored, config)
        with pytest.raises(LayoutError, match="the checkpoint has one of its own"):
            import_weights(grid.model, grid.groups, root / "untied")


@on_two_ranks
def test_the_saved_config_ties_the_output_layer_only_if_there_is_none():
    tied, untied = Grid().with_gpt(tied=True), Grid().with_gpt()
    with shared_folder() as root:
        assert save(tied, root / "a", LLAMA)[1]["tie_word_embeddings"]
        assert not save(untied, root / "a", LLAMA)[1]["tie_word_embeddings"]
        with pytest.raises(LayoutError, match="another model: its output layer is not tied"):
            save(tied, root / "a", LLAMA)
        published = LLAMA | {"architectures": ["LlamaForCausalLM"]}  # untied by default
        assert "lm_head.weight" in save(tied, root / "b", published)[0]


@on_two_ranks
def test_a_file_beside_the_single_one_is_kept_and_unknown_spellings_are_refused():
    grid, config = Grid().with_gpt(), tiny_config("llama")
    stored, extra = transformers_model(config).state_dict(), {"mtp.fc.weight": torch.ones(2)}
    with shared_folder() as root:
        folder = root / "folder"
        files = dict.fromkeys(stored, "model.safetensors") | dict.fromkeys(extra, "mtp.safetensors")
        on_first(write, folder, stored, config)
        on_first(save_file, extra, folder / "mtp.safetensors")
        index = folder / "model.safetensors.index.json"
        on_first(index.write_text, json.dumps({"weight_map": files}))
        assert save(grid, folder, LLAMA)[0].keys() == files.keys()
        assert json.loads(index.read_text())["weight_map"].keys() == files.keys()

        renamed = Family(convert=lambda name, tensor: [(f"ours.{name}", tensor)])
        with pytest.raises(LayoutError, match="names its tensors otherwise"):
            save(grid, folder, LLAMA, family=renamed)
