"""The table of model types says what transformers' config classes say."""

import json

import pytest
from transformers import CONFIG_MAPPING, AutoConfig

from pgcollection.sync.comparison.hugging_face import settings_of
from pgcollection.sync.config import read_config, stated_settings
from pgcollection.sync.config_keys import CONFIG_KEYS, PLAIN
from pgcollection.sync.families import built_in, model_type_of

pytestmark = pytest.mark.any_release
MODEL_TYPES = built_in()
KNOWN_TO_TRANSFORMERS = [name for name in MODEL_TYPES if name in CONFIG_MAPPING]


def read(config):
    fields = json.loads(stated_settings(config))
    return settings_of(fields, model_type_of(fields["model_type"]))


def test_no_family_misspells_a_key():
    keys = {key for kind in MODEL_TYPES.values() for key in (*kind.keys, *kind.fixed)}
    assert keys - CONFIG_KEYS == {"num_nextn_predict_layers", "tie_word_embeddings"}


@pytest.mark.parametrize("name", KNOWN_TO_TRANSFORMERS)
def test_an_absent_key_has_the_default_of_transformers(name):
    config = AutoConfig.for_model(name).to_dict()
    # Published configs always have their sizes, but may be older than any other key.
    sizes = {key: value for key, value in config.items() if key.endswith(SIZES)}
    sparse, full = read(sizes | {"model_type": name}), read(config)
    if "vl" not in name and "4v" not in name:  # for these, the multimodal config says
        published = read_config({"model_type": name, "architectures": []})
        assert published.tie_word_embeddings == config["tie_word_embeddings"]
    compared = {*PLAIN, "layer_types", "mlp_layer_types", "softmax_scale", "rope_local_base_freq"}
    assert {key: sparse.get(key) for key in compared} == {key: full.get(key) for key in compared}


SIZES = ("_size", "_heads", "_experts", "_rank", "_head_dim", "_hidden_layers", "_per_tok", "moe_k")


@pytest.mark.parametrize("name", ["llama", "glm4", "gemma3_text", "gpt_oss", "deepseek_v3"])
def test_both_spellings_of_the_rotary_embedding_read_alike(name):
    old = {"rope_theta": 5e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    new = AutoConfig.for_model(name, **json.loads(json.dumps(old))).to_dict()
    assert "rope_theta" not in new
    assert read(new) == read({key: new[key] for key in new if key != "rope_parameters"} | old)
    assert read(new)["rope_theta"] == 5e4


def test_a_familys_name_stands_in_for_an_unknown_model_type_only():
    assert model_type_of("deepseek_v2", "deepseek_v3") is MODEL_TYPES["deepseek_v2"]
    assert model_type_of("other", "deepseek_v3") is MODEL_TYPES["deepseek_v3"]
