"""A model that computes something else is refused, by setting. The oracle is transformers."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from pgcollection import use_process_groups
from pgcollection.sync import Family, LayoutError, SyncError, export_weights, import_weights
from tests.sync.cases import GEMMA, MEGATRON_GEMMA
from tests.sync.families import (
    EAGER,
    QWEN_EXPERTS,
    assert_close,
    logits_of,
    tiny_config,
    transformers_model,
)
from tests.sync.ranks import (
    EXPERTS,
    LENGTH,
    Grid,
    assert_same_bits,
    checkpoint_of,
    on_ranks,
    on_two_ranks,
    shared_folder,
    sync_once,
    tokens,
)

ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ATTRIBUTES = {
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 64,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": 1.0,
    "yarn_mscale_all_dim": 0.0,
    "yarn_correction_range_round_to_int": True,
}
SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "v_head_dim": 6}

# Each model type with the options under which the two sides agree.
BASES = {
    "llama": ({"head_dim": 16}, {"kv_channels": 16}),
    "mistral": ({"sliding_window": None}, {}),
    "qwen2": ({}, {"add_qkv_bias": True}),
    "qwen3_moe": (QWEN_EXPERTS, EXPERTS | {"qk_layernorm": True}),
    "glm4_moe": (
        {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        | {"partial_rotary_factor": 1.0, "head_dim": 8},
        EXPERTS
        | SIGMOID
        | {"num_moe_experts": 8, "moe_layer_freq": [0, 1], "kv_channels": 8}
        | {"moe_shared_expert_intermediate_size": 16},
    ),
    "deepseek_v3": (
        LATENT | {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "num_key_value_heads": 8},
        LATENT
        | {"qk_head_dim": 6, "qk_pos_emb_head_dim": 8, "num_query_groups": 8}
        | {"qk_layernorm": True, "rope_type": "rope"},
    ),
}
# A setting, Megatron's option, and the same change to a base on either side.
CHANGES = [
    (
        "llama",
        "rope_theta",
        "rotary_base",
        {"rope_parameters": ROPE | {"rope_theta": 1_000_042.0}},
        {"model": {"rotary_base": 1_000_042}},
    ),
    (
        "llama",
        "rope_scaling",
        "rope_scaling_factor",
        {"rope_parameters": LLAMA3, "max_position_embeddings": 2**17},
        {"model": {"rotary_base": 500_000, "rope_scaling": True, "rope_scaling_factor": 32}},
    ),
    (
        "llama",
        "rope_scaling",
        "seq_len_interpolation_factor",
        {"rope_parameters": ROPE | {"rope_type": "linear", "factor": 2.0}},
        {"model": {"seq_len_interpolation_factor": 2}},
    ),
    (
        "llama",
        "rope_scaling",
        "yarn",
        {"rope_parameters": YARN, "max_position_embeddings": 256},
        {"model": {"position_embedding_type": "yarn"}, "attributes": YARN_ATTRIBUTES},
    ),
    ("llama", "hidden_act", "activation_func", {"hidden_act": "gelu"}, {"activation_func": F.gelu}),
    (
        "llama",
        "hidden_act",
        "activation_func",
        {"hidden_act": "gelu_new"},
        {"activation_func": partial(F.gelu, approximate="tanh")},
    ),
    (
        "llama",
        "hidden_act",
        "activation_func",
        {"hidden_act": "relu2"},
        {"activation_func": squared_relu},
    ),
    (
        "llama",
        "rms_norm_eps",
        "layernorm_epsilon",
        {"rms_norm_eps": 0.01},
        {"layernorm_epsilon": 0.01},
    ),
    ("mistral", "sliding_window", "window_size", {"sliding_window": 3}, {"window_size": (2, 0)}),
    (
        "qwen2",
        "layer_types",
        "window_attn_skip_freq",
        {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
        {"window_size": (2, 0), "window_attn_skip_freq": [0, 1]},
    ),
    (
        "qwen3_moe",
        "num_experts_per_tok",
        "moe_router_topk",
        {"num_experts_per_tok": 3},
        {"moe_router_topk": 3},
    ),
    (
        "qwen3_moe",
        "norm_topk_prob",
        "moe_router_pre_softmax",
        {"norm_topk_prob": False},
        {"moe_router_pre_softmax": True},
    ),
    (
        "glm4_moe",
        "partial_rotary_factor",
        "rotary_percent",
        {"partial_rotary_factor": 0.5},
        {"model": {"rotary_percent": 0.5}},
    ),
    (
        "glm4_moe",
        "routed_scaling_factor",
        "moe_router_topk_scaling_factor",
        {"routed_scaling_factor": 2.5},
        {"moe_router_topk_scaling_factor": 2.5},
    ),
    (
        "glm4_moe",
        "n_group",
        "moe_router_num_groups",
        {"n_group": 2, "topk_group": 1},
        {"moe_router_num_groups": 2, "moe_router_group_topk": 1},
    ),
    (
        "deepseek_v3",
        "softmax_scale",
        "mscale_all_dim",
        {
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
            "max_position_embeddings": 256,
        },
        {
            "rope_type": "yarn",
            "rotary_scaling_factor": 4,
            "original_max_position_embeddings": 64,
            "mscale_all_dim": 1.0,
        },
    ),
]
# What no config of the type can say, or else what Megatron cannot do.
ONE_SIDED = [
    ("llama", "position_embedding_type", {}, {"model": {"position_embedding_type": "none"}}),
    (
        "llama",
        "position_embedding_type",
        {},
        {"model": {"position_embedding_type": "learned_absolute"}},
    ),
    ("llama", "partial_rotary_factor", {}, {"model": {"rotary_percent": 0.5}}),
    ("llama", "rope_interleave", {}, {"rotary_interleaved": True}),
    ("llama", "no_rope_layers", {}, {"no_rope_freq": 2}),
    ("llama", "softmax_scale", {}, {"softmax_scale": 1.0}),
    ("llama", "softmax_type", {}, {"softmax_type": "off-by-one"}),
    ("qwen3_moe", "swiglu_limit", {}, {"activation_func_clamp_value": 0.1}),
    ("llama", "sliding_window", {}, {"window_size": (2, 0)}),
    ("llama", "qkv_bias", {"attention_bias": True}, {}),
    (
        "llama",
        "rope_scaling",
        {"rope_parameters": ROPE | {"rope_type": "dynamic", "factor": 2.0}},
        {},
    ),
    # The model's attribute follows the config, but its frequencies follow the argument.
    (
        "llama",
        "rope_theta",
        {"rope_parameters": ROPE | {"rope_theta": 5e5}},
        {"attributes": {"rotary_base": 5e5}},
    ),
    ("qwen2", "qkv_bias", {}, {"add_qkv_bias": False}),
    ("qwen3_moe", "use_qk_norm", {}, {"qk_layernorm": False}),
    ("qwen3_moe", "scoring_func", {}, {"moe_router_score_function": "sigmoid"}),
    (
        "qwen3_moe",
        "norm_topk_prob",
        {"num_experts": 4},
        {"moe_router_load_balancing_type": "sinkhorn"},
    ),
    ("qwen3_moe", "mlp_layer_types", {"mlp_only_layers": [0]}, {}),
    ("glm4_moe", "e_score_correction_bias", {}, {"moe_router_enable_expert_bias": False}),
    (
        "glm4_moe",
        "shared_expert_intermediate_size",
        {},
        {"moe_shared_expert_intermediate_size": None},
    ),
    ("deepseek_v3", "rope_interleave", {"rope_interleave": False}, {}),
]


def config_of(model_type, **options):
    options = BASES[model_type][0] | options
    return tiny_config(model_type, **json.loads(json.dumps(options)))  # transformers edits them


def rebuilt(grid, model=(), attributes=(), seed=0, **options):
    """``model`` goes to GPTModel itself, and ``attributes`` are set on its config."""
    grid.with_gpt(**options)
    vars(grid.config).update(attributes)
    pp, arguments = grid.groups.pp, {"position_embedding_type": "rope", **dict(model)}
    with use_process_groups(grid.groups, grid.extras):
        layers = get_gpt_decoder_block_spec(grid.config, False, "RMSNorm", pp_rank=pp.rank())
        arguments |= {"pre_process": pp.rank() == 0, "post_process": pp.rank() == pp.size() - 1}
        gpt = GPTModel(grid.config, layers, 96, LENGTH, pg_collection=grid.groups, **arguments)
    grid.model = [gpt.eval()]
    grid.randomise(seed, tied=False)
    return grid


def on_one_rank(function):
    for model_type in BASES:  # imports transformers' code before the fork
        MODEL_FOR_CAUSAL_LM_MAPPING[type(config_of(model_type))]
    on_ranks(function, 1)()


def logits(grid):
    positions = torch.arange(LENGTH)[None]
    with torch.no_grad(), use_process_groups(grid.groups, grid.extras):
        return grid.model[0](tokens(), positions, None)[..., :90]


def reopened(folder):
    return logits_of(AutoModelForCausalLM.from_pretrained(folder, **EAGER))


def test_each_setting_is_refused_until_its_option_is_set(tmp_path):
    def check():
        plain, changed = Grid(range(1)), Grid(range(1))
        for number, (model_type, name, option, theirs, ours) in enumerate(CHANGES):
            folder, base = tmp_path / str(number), BASES[model_type][1]
            rebuilt(plain, **base), rebuilt(changed, **base | ours)
            config, refusal = config_of(model_type, **theirs), f"\n  {name}: .*, but .*{option}"
            target = transformers_model(config)
            sync_once(changed, target)
            assert_close(logits_of(target), logits(changed))
            target.save_pretrained(folder / "theirs")
            for source, other in ((plain, target), (plain, changed), (changed, plain)):
                with pytest.raises(LayoutError, match=refusal):
                    sync_once(source, other)
            with pytest.raises(LayoutError, match=refusal):
                import_weights(plain.model, plain.groups, folder / "theirs")
            with pytest.raises(LayoutError, match=refusal) as caught:
                export_weights(changed.model, changed.groups, config=config_of(model_type))

            # What the message advises is enough, and the saved config then tells the truth.
            meant = json.loads(str(caught.value).rpartition("=")[2][:-1].replace("'", '"'))
            for label, given, allowed in (
                ("partial", {"model_type": model_type}, ()),
                ("corrected", config_of(model_type), meant),
            ):
                options = {"config": given, "allow_different": allowed}
                export_weights(changed.model, changed.groups, **options).save(folder / label)
                assert_close(reopened(folder / label)[..., :90], logits(changed))
            import_weights(changed.model, changed.groups, folder / "partial")
            import_weights(plain.model, plain.groups, folder / "theirs", allow_different=meant)

    on_one_rank(check)


def test_what_only_one_side_can_do_is_refused():
    def check():
        grid = Grid(range(1))
        for model_type, name, theirs, ours in ONE_SIDED:
            rebuilt(grid, **BASES[model_type][1] | ours)
            configs = [config_of(model_type, **theirs)]
            if not theirs and name != "shared_expert_intermediate_size":
                configs.append({"model_type": model_type})
            for config in configs:
                with pytest.raises(LayoutError, match=f"\n  {name}: the config says"):
                    export_weights(grid.model, grid.groups, config=config)

    on_one_rank(check)


def test_frequencies_that_were_changed_after_the_build_are_read():
    """Megatron-Bridge scales those of Llama 3.1 so."""

    def check():
        grid = rebuilt(Grid(range(1)), {"rotary_base": 500_000}, kv_channels=16)
        config = config_of("llama", rope_parameters=LLAMA3, max_position_embeddings=2**17)
        target, rotary = transformers_model(config), grid.model[0].rotary_pos_emb
        rotary.inv_freq = target.model.rotary_emb.inv_freq.clone()
        sync_once(grid, target)
        assert_close(logits_of(target), logits(grid))
        rotary.inv_freq = rotary.inv_freq.roll(1)
        with pytest.raises(LayoutError, match=r"rope_scaling: .*'llama3'.* has 'custom'"):
            sync_once(grid, target)

    on_one_rank(check)


def test_a_corrected_gemma3_config_keeps_a_base_for_each_kind_of_layer(tmp_path):
    bases = {"full_attention": ROPE | {"rope_theta": 1e6}, "sliding_attention": ROPE}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    config = tiny_config("gemma3_text", **GEMMA | layers, rope_parameters=bases)
    window = {"window_size": (2, 0), "window_attn_skip_freq": [1, 0]}

    def check():
        grid = Grid(range(1)).with_gpt(**MEGATRON_GEMMA, **window, qk_layernorm=True)
        options = {"config": config, "allow_different": "rope_theta"}
        export_weights(grid.model, grid.groups, **options).save(tmp_path)
        assert_close(reopened(tmp_path), logits(grid))

    on_one_rank(check)


@on_ranks
def test_every_rank_lists_all_differences_and_nothing_is_written():
    config = tiny_config("llama", rope_parameters=ROPE | {"rope_theta": 5e5})
    grid = Grid(tp=2, pp=2).with_gpt(activation_func=F.gelu, layernorm_epsilon=1e-5)
    before = checkpoint_of(grid)
    with shared_folder() as folder:
        transformers_model(config).save_pretrained(folder)
        dist.barrier()
        with pytest.raises(LayoutError) as caught:
            import_weights(grid.model, grid.groups, folder)
        for line in (
            "rope_theta: the config says 500000.0, but the Megatron model has 10000.0. In "
            "Megatron, set rotary_base",
            "hidden_act: the config says 'silu', but the Megatron model has 'gelu'",
            "rms_norm_eps: the config says 1e-06, but the Megatron model has 1e-05",
            "allow_different=['rope_theta', 'hidden_act', 'rms_norm_eps']",
        ):
            assert line in str(caught.value)
        for allowed, message in (
            ("rope_theta", r"allow_different=\['hidden_act', 'rms_norm_eps'\]"),
            (["rope_thet"], "did you mean 'rope_theta'"),
            (True, "must be a list of config keys"),
            (["hidden_act"] * dist.get_rank(), "allow_different must be the same on every rank"),
        ):
            with pytest.raises(LayoutError, match=message):
                import_weights(grid.model, grid.groups, folder, allow_different=allowed)
    assert_same_bits(checkpoint_of(grid), before)

    # One pipeline stage differs; and a config that is given does not hide the target's own.
    grid.with_gpt(layernorm_epsilon=1e-5 if grid.groups.pp.rank() else 1e-6)
    with pytest.raises(LayoutError, match=r"rms_norm_eps: .* has 1e-05"):
        checkpoint_of(grid, config=tiny_config("llama"))
    with pytest.raises(LayoutError, match="rope_theta"):
        sync_once(grid.with_gpt(), transformers_model(config), config={"model_type": "llama"})

    # A key that a published config leaves out has its default, as Llama 2's rotary base does.
    published = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    checkpoint_of(grid, config=published)
    with pytest.raises(LayoutError, match=r"rope_theta: the config says 10000\.0"):
        checkpoint_of(rebuilt(grid, model={"rotary_base": 500_000}), config=published)
    with pytest.raises(LayoutError, match="malformed"):
        checkpoint_of(grid, config=published | {"rope_scaling": {"type": "yarn", "factor": "4"}})


@on_two_ranks
def test_a_target_that_would_ignore_or_misread_tensors_is_refused():
    grid, config = (
        Grid(ep=2).with_gpt(**EXPERTS, qk_layernorm=True),
        tiny_config("qwen3_moe", **QWEN_EXPERTS),
    )
    model = transformers_model(config)  # its experts are stacked, and a checkpoint's are not
    with pytest.raises(SyncError, match=r"unexpected keys, such as model\.layers\.0\.mlp\.experts"):
        sync_once(
            grid, lambda pairs: model.load_state_dict(dict(pairs), strict=False), config=config
        )
    with pytest.raises(LayoutError, match="Pass the model's config="):
        sync_once(grid, {}.update)
    whole = checkpoint_of(grid, family=Family())
    whole["lm_head.weight"] = whole["lm_head.weight"].to(torch.float8_e4m3fn)
    with pytest.raises(
        LayoutError, match=r"lm_head\.weight: it is float8_e4m3fn.*does not quantise"
    ):
        sync_once(grid, whole)

    grid, llama = Grid(), {"model_type": "llama", "vocab_size": 96}
    with pytest.raises(LayoutError, match=r"996 rows.*not both paddings of a vocabulary of 96"):
        checkpoint_of(grid.with_gpt(vocabulary=996), config=llama)
    assert len(checkpoint_of(grid, config=llama, vocab_size=96)["lm_head.weight"]) == 96
    assert len(checkpoint_of(grid.with_gpt(vocabulary=128), config=llama)["lm_head.weight"]) == 96
