"""export_weights, its save, and import_weights."""

import json
import os
from itertools import cycle, groupby, islice
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pgcollection.sync import LayoutError, SyncError, export_weights, import_weights
from pgcollection.sync.checkpoint import importer
from tests.sync.families import assert_close, logits_of, tiny_config, transformers_model
from tests.sync.ranks import (
    EXPERTS,
    Grid,
    PeakMemory,
    assert_same_bits,
    checkpoint_of,
    on_ranks,
    on_two_ranks,
    shared_folder,
    tensors,
)

LLAMA, MIXTRAL = {"model_type": "llama", "vocab_size": 90}, {"model_type": "mixtral"}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def scale(grid, factor):
    for chunk in grid.model:
        for parameter in chunk.parameters():
            parameter.data *= factor


@pytest.mark.parametrize("most_for_direct", [16, 1])
@on_ranks
def test_an_export_goes_layer_by_layer_within_its_memory(most_for_direct):
    source = Grid(pp=2, vp=2, ep=2).with_gpt(**EXPERTS, num_layers=4)
    expected, bucket = checkpoint_of(source, config=MIXTRAL), 30_000
    with (
        patch("pgcollection.sync.checkpoint.export._MOST_RANKS_FOR_DIRECT", most_for_direct),
        PeakMemory() as memory,
    ):
        weights = export_weights(source.model, source.groups, config=MIXTRAL, bucket_bytes=bucket)
        metadata = weights.metadata
        assert memory.peak == 0
        assert weights.metadata is metadata  # it is looked up for each of thousands of tensors
        yielded = [(name, (tensor.shape, tensor.dtype)) for name, tensor in weights]
    assert yielded == list(metadata.items())
    sections = [section for section, _ in groupby(name.split(".")[:3][-1] for name in metadata)]
    assert sections == ["weight", *map(str, range(4)), "weight"]
    layer = sum(tensor.nbytes for name, tensor in expected.items() if ".layers.0." in name)
    assert 0 < memory.peak <= bucket + layer

    # Stopping early disturbs no later pass, and each pass reads the weights anew.
    unfinished = iter(weights)
    assert len(list(islice(unfinished, 9))) == 9
    kept = dict(weights)
    scale(source, 2)
    assert_same_bits(dict(weights), {name: 2 * tensor for name, tensor in expected.items()})
    assert_same_bits(kept, expected)
    assert next(unfinished, None) is None
    weights.close()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="`make test-sync-gpu` runs it")
@on_ranks
def test_tensors_taken_on_side_streams_have_the_last_steps_values():
    source = Grid(tp=2).with_gpt()
    weights = export_weights(source.model, source.groups, config=LLAMA, bucket_bytes=30_000)
    expected, taken = {name: -tensor for name, tensor in weights}, {}
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for factor in (1, -1):  # the first pass allocates, which would wait for the GPU
        torch.cuda._sleep(10**9)
        scale(source, factor)
        remaining = iter(weights)
        for _, stream in zip(weights.metadata, cycle(streams)):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**6)
                name, tensor = next(remaining)
                taken[name] = tensor.clone()
        assert next(remaining, None) is None
        torch.cuda.synchronize()
    assert_same_bits(taken, expected)
    weights.close()


@on_ranks
def test_only_the_trainers_ranks_take_part():
    source = Grid(range(1, 3), tp=2).with_gpt(tied=True)
    expected = checkpoint_of(source, config=LLAMA)
    if not source.here:
        with pytest.raises(LayoutError, match="Only the ranks that hold the model"):
            export_weights(None, source.groups, config=LLAMA)
        return
    assert_same_bits(dict(export_weights(source.model, source.groups, config=LLAMA)), expected)
    assert "lm_head.weight" not in expected
    untied = export_weights(
        source.model, source.groups, config=LLAMA | {"tie_word_embeddings": False}
    )
    assert torch.equal(dict(untied)["lm_head.weight"], expected["model.embed_tokens.weight"])
    with pytest.raises(LayoutError, match=r"config must be.*rank 2"):
        export_weights(source.model, source.groups, config=LLAMA if dist.get_rank() == 1 else None)


@on_two_ranks
def test_a_failed_save_leaves_the_earlier_checkpoint_and_a_good_one_replaces_it():
    source, config = Grid(tp=2).with_gpt(), tiny_config("llama")
    weights = export_weights(source.model, source.groups, config=config, bucket_bytes=30_000)
    with shared_folder() as folder:
        transformers_model(config).bfloat16().save_pretrained(folder)
        if dist.get_rank() == 0:
            (folder / "tokenizer.json").write_text("{}")
        dist.barrier()
        for _ in range(2):  # over a single file, then over shards
            earlier = files_in(folder)
            for name, outcomes in (
                ("save_file", [None, OSError("disk full")]),
                ("Path.replace", OSError("disk full")),
            ):
                with (
                    patch(f"pgcollection.sync.checkpoint.folder.{name}", side_effect=outcomes),
                    patch("pgcollection.sync.checkpoint.folder._flush"),
                    pytest.raises(SyncError, match=r"on rank 0.*disk full"),
                ):
                    weights.save(folder)
                dist.barrier()
                assert files_in(folder) == earlier
                dist.barrier()
            scale(source, 0.9)
            weights.save(folder)
            shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
            others = {"config.json", "generation_config.json", "tokenizer.json"}
            assert files_in(folder).keys() == {
                *shards.values(),
                "model.safetensors.index.json",
                *others,
            }
            loaded = AutoModelForCausalLM.from_pretrained(folder).cuda()
            assert_close(logits_of(loaded), source.logits())


@on_two_ranks
def test_a_save_can_be_opened_with_a_grown_vocabulary_and_by_other_users():
    source, config = Grid(tp=2).with_gpt(), tiny_config("llama", vocab_size=80)
    os.umask(0o027)
    with shared_folder() as folder:
        export_weights(source.model, source.groups, config=config, vocab_size=90).save(folder)
        assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
        loaded = AutoModelForCausalLM.from_pretrained(folder).cuda()
        assert_close(logits_of(loaded), source.logits())


@on_two_ranks
def test_a_config_whose_shapes_the_checkpoint_would_not_have_is_refused():
    dense, mixture = Grid(tp=2).with_gpt(), Grid(ep=2).with_gpt(**EXPERTS)
    for source, config, size in (
        (dense, LLAMA, "intermediate_size"),
        (dense, LLAMA, "head_dim"),
        (mixture, MIXTRAL, "intermediate_size"),
    ):
        with pytest.raises(LayoutError, match=f"{size}: the config says 64"):
            export_weights(source.model, source.groups, config=config | {size: 64})


@on_ranks
def test_each_rank_reads_only_its_slices_and_zeroes_its_padding():
    source, target = Grid().with_gpt(tied=True), Grid(tp=2, pp=2).with_gpt(1, tied=True)
    read, real_read = [], importer._StoredWeights._read

    def counted(*arguments):
        read.append(real_read(*arguments))
        return read[-1]

    with shared_folder() as folder, patch.object(importer._StoredWeights, "_read", counted):
        export_weights(source.model, source.groups, config=LLAMA).save(folder)
        import_weights(target.model, target.groups, str(folder))
        assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
    held = sum(tensor.count_nonzero() for tensor in tensors(target.model[0]).values())
    assert sum(values.numel() for values in read) == held
    assert_close(target.logits(), source.logits())


@on_ranks
def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_is_written():
    target, config = Grid(tp=2, pp=2).with_gpt(), tiny_config("llama")
    before, good = checkpoint_of(target), transformers_model(config).state_dict()
    norm = "model.norm.weight"

    def refused(message, state=good, model=target, text=None, cut=None):
        with shared_folder() as folder:
            if dist.get_rank() == 0:
                save_file(state, path := folder / "model.safetensors")
                path.write_bytes(path.read_bytes()[:cut])
                (folder / "config.json").write_text(text or config.to_json_string())
            dist.barrier()
            with pytest.raises(LayoutError, match=message):
                import_weights(model.model, model.groups, folder)

    refused(r"final_layernorm\.weight: only the model has", {n: good[n] for n in good if n != norm})
    refused(
        "only the checkpoint has it",
        good | {"model.layers.2.input_layernorm.weight": good[norm] + 1},
    )
    refused(r"norm\.weight: its shape is \[3\]", good | {norm: torch.ones(3)})
    refused("stored as int64", good | {norm: good[norm].long()})
    refused(
        "no config gives their size",
        good | {"model.layers.0.mlp.up_proj.weight_scale_inv": torch.ones(1, 1)},
    )
    refused("fp8 without block scales", good | {norm: good[norm].to(torch.float8_e4m3fn)})
    refused("must be a folder with.*SafetensorError", cut=-100)
    refused("must be a folder with.*JSONDecodeError", text="{")
    refused("with a model_type; this list", text="[]")
    tied, says_tied = Grid().with_gpt(tied=True), json.dumps(LLAMA | {"tie_word_embeddings": True})
    refused("the model ties its output layer", model=tied)
    refused("the model ties its output layer", model=tied, text=says_tied)
    headless = {name: good[name] for name in good if name != "lm_head.weight"}
    refused("the checkpoint ties it to the embedding", headless, text=says_tied)
    with shared_folder() as folder:
        export_weights(target.model, target.groups, config=config).save(folder)
        with pytest.raises(LayoutError, match=r"org/model must be a folder.*rank 3"):
            import_weights(
                target.model, target.groups, "org/model" if dist.get_rank() == 3 else folder
            )
    assert_same_bits(checkpoint_of(target), before)


@on_two_ranks
def test_a_config_saved_with_a_bom_and_redundant_tensors_are_read():
    source, target = (Grid(tp=2).with_gpt(seed, tied=True) for seed in (0, 1))
    state = {name: tensor.clone() for name, tensor in checkpoint_of(source, config=LLAMA).items()}
    with shared_folder() as folder:
        if dist.get_rank() == 0:
            extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
            extra["lm_head.weight"] = state["model.embed_tokens.weight"].clone()
            save_file(state | extra, folder / "model.safetensors")
            text = json.dumps(LLAMA | {"tie_word_embeddings": True}, indent="\t")
            (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
        dist.barrier()
        import_weights(target.model, target.groups, folder)
        assert state.keys() < load_file(folder / "model.safetensors").keys()
    assert_same_bits(checkpoint_of(target, config=LLAMA), state)
