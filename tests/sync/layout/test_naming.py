"""A family's own names and layouts, between whole tensors and a checkpoint."""

import pytest
import torch

from pgcollection.sync import Family, LayoutError, export_weights, import_weights
from tests.sync.ranks import (
    Grid,
    assert_same_bits,
    checkpoint_of,
    on_two_ranks,
    shared_folder,
    sync_once,
)

pytestmark = pytest.mark.any_release
LAYER, FUSED = "decoder.layers.*.", "model.layers.*.mlp.fused"
LLAMA = {"model_type": "llama"}


def with_scalar(value):
    def adapt(model):
        for layer in model.decoder.layers:
            layer.temperature = torch.nn.Parameter(torch.tensor(value, device="cuda"))

    return adapt


@on_two_ranks
def test_transposed_interleaved_and_scalar_tensors_are_saved_and_imported():
    source = Grid(tp=2).with_gpt(adapt=with_scalar(1.0))
    other = Grid(pp=2).with_gpt(1, adapt=with_scalar(2.0))
    family = Family(
        names={FUSED: f"{LAYER}mlp.linear_fc1.weight", "scalars.*": f"{LAYER}temperature"},
        layouts={f"{LAYER}temperature": "replicated"},
        transposed=FUSED,
        interleaved=FUSED,
    )
    plain = checkpoint_of(source, skip="*.temperature")
    gate, up = (plain[f"model.layers.1.mlp.{part}_proj.weight"] for part in ("gate", "up"))
    weights = export_weights(source.model, source.groups, config=LLAMA, family=family)
    exported = dict(weights)
    assert torch.equal(
        exported["model.layers.1.mlp.fused"], torch.stack([gate, up], 1).flatten(0, 1).T
    )
    with shared_folder() as folder:
        weights.save(folder)
        import_weights(other.model, other.groups, folder, family=family)
    assert_same_bits(checkpoint_of(other, family=family), exported)


@on_two_ranks
def test_names_and_layouts_that_cannot_hold_are_refused():
    source, norm = Grid(tp=2).with_gpt(), "decoder.final_layernorm.weight"
    whole = checkpoint_of(source)
    twice = whole | {"again": whole["model.norm.weight"].clone()}
    turned = Family(names={"model.norm.weight": norm}, transposed="model.norm.weight")
    for target, family, message in (
        (twice, Family(names={"again": norm}), r"again: model\.norm\.weight holds .* too"),
        (whole, turned, r"\[32\] cannot be transposed"),
        (whole, Family(layouts={norm: "row"}), "has no dim 1 to shard"),
        (whole, {"names": {}}, "family must be a Family"),
    ):
        with pytest.raises(LayoutError, match=message):
            sync_once(source, target, family=family)
    with pytest.raises(ValueError, match="it is in transposed, so it must be in names"):
        Family(transposed="model.norm.weight")
