"""A config that gives only its model type is saved as one that opens as the same model."""

from importlib.util import find_spec

import pytest
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from pgcollection.sync import export_weights, import_weights
from tests.sync.cases import CASES
from tests.sync.families import EAGER, assert_close, logits_of, tiny_config
from tests.sync.ranks import VOCABULARY, Grid, on_ranks


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_family(name, tmp_path):
    model_type, (theirs, _, ours) = name.partition(",")[0], CASES[name]
    if "hybrid" in ours and not find_spec("megatron.core.models.hybrid"):
        pytest.skip("this Megatron has no HybridModel")
    options = {key: value for key, value in ours.items() if "pipeline" not in key}
    if "hybrid" in options:
        options["hybrid"] = options["hybrid"].replace("|", "")
    MODEL_FOR_CAUSAL_LM_MAPPING[type(tiny_config(model_type, **theirs))]  # imported before the fork

    def check():
        grid, config = Grid().with_gpt(**options), {"model_type": model_type}
        export_weights(grid.model, grid.groups, config=config, vocab_size=VOCABULARY).save(tmp_path)
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, **EAGER)
        assert_close(logits_of(loaded), grid.logits())
        import_weights(grid.model, grid.groups, tmp_path)

    on_ranks(check, 1)()
