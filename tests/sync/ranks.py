"""Real models on four real ranks, for the weight-sync tests.

A test marked ``@on_ranks`` runs on forked Gloo ranks. Under torchrun it runs on that job's NCCL
ranks instead:  benchmarks/one_gpu.sh 4 -m pytest tests/sync/test_models.py
"""

import copy
import dataclasses
import functools
import os
import tempfile
import weakref
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from torch.utils._python_dispatch import TorchDispatchMode

from pgcollection import build_process_group_collection, use_process_groups
from pgcollection.sync import Family, WeightSync
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.sync import layers
from tiny_gpt import _seed

VOCABULARY, LENGTH = 90, 8
ALL_BACKENDS = ("broadcast", "direct", "nccl-m2n")
LLAMA = {
    "num_layers": 2,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 8,
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-6,
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "pipeline_dtype": torch.float32,
}
EXPERTS = {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 16,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
}


def on_ranks(test, ranks=4):
    @functools.wraps(test)
    def launch(**arguments):
        with megatron_on_cpu():
            if "TORCHELASTIC_RUN_ID" not in os.environ:
                run_on_ranks(functools.partial(test, **arguments), ranks, timeout=240)
                return
            if not dist.is_initialized():
                if torch.cuda.is_available():
                    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
                dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
            test(**arguments)

    return launch


@contextmanager
def freed_to_the_host(model):
    """As RL trainers offload: yields pinned copies, while the parameters have no memory."""
    named = dict(model.named_parameters())
    weights = {name: tensor.data.cpu().pin_memory() for name, tensor in named.items()}
    for parameter in named.values():
        parameter.untyped_storage().resize_(0)
    yield weights
    for name, parameter in named.items():
        parameter.data = weights[name].cuda()


def on_two_ranks(test):
    return on_ranks(test, 2)


class Grid:
    """A grid on some of the ranks, and a GPT with random weights on it."""

    def __init__(self, ranks=None, tp=1, pp=1, vp=None, ep=1, expt_tp=1):
        ranks = ranks or range(dist.get_world_size())
        self.sizes = {
            "tensor_model_parallel_size": tp,
            "pipeline_model_parallel_size": pp,
            "virtual_pipeline_model_parallel_size": vp,
            "expert_model_parallel_size": ep,
            "expert_tensor_parallel_size": expt_tp,
        }
        self.ranks, self.here = ranks, dist.get_rank() in ranks
        self.groups, self.extras = build_process_group_collection(
            **self.sizes,
            rank_offset=ranks[0],
            local_world_size=len(ranks),
            create_gloo_process_groups=False,
        )
        self.model = None

    def with_gpt(self, seed=0, tied=False, vocabulary=96, adapt=None, hybrid=None, **options):
        """``adapt`` changes each chunk once it is built. ``hybrid`` is a HybridModel's pattern.

        With ``te=True`` the layers are Transformer Engine's.
        """
        self.te = options.pop("te", False)
        centered = not self.te and options.pop("layernorm_zero_centered_gamma", False)
        if self.here:
            tp = self.groups.tp.size()
            options["sequence_parallel"] = tp > 1 and "num_moe_experts" in options
            config_class = MLATransformerConfig if "kv_lora_rank" in options else TransformerConfig
            self.config = config_class(**LLAMA | self.sizes | options)
            with use_process_groups(self.groups, self.extras):
                _seed(seed, self.groups)
                stages = self.config.virtual_pipeline_model_parallel_size
                stages = range(stages) if stages else [None]
                if hybrid:
                    self.model = [self._hybrid(hybrid, vocabulary)]
                else:
                    self.model = [self._chunk(stage, tied, vocabulary) for stage in stages]
            for chunk in self.model:
                if centered:
                    layers.center_norms(chunk)
                if adapt:
                    adapt(chunk)
            self.randomise(seed, tied)
        return self

    def _chunk(self, vp_stage, tied, vocabulary):
        config, pp = self.config, self.groups.pp
        place = {"use_transformer_engine": self.te, "vp_stage": vp_stage, "pp_rank": pp.rank()}
        block = self._block(place)
        mtp = get_gpt_mtp_block_spec(config, block, **place) if config.mtp_num_layers else None
        position = (vp_stage or 0) * pp.size() + pp.rank()
        model = GPTModel(
            config,
            block,
            vocab_size=vocabulary,
            max_sequence_length=LENGTH,
            pre_process=position == 0,
            post_process=position == self._stages() - 1,
            share_embeddings_and_output_weights=tied,
            position_embedding_type="rope",
            mtp_block_spec=mtp,
            pg_collection=self.groups,
            vp_stage=vp_stage,
        )
        return model.cuda().eval()

    def _block(self, place):
        config = self.config
        if not config.linear_attention_freq:
            return get_gpt_decoder_block_spec(config, normalization=config.normalization, **place)
        layers.allow_delta_net()
        if self.te:
            specs = import_module(
                "megatron.core.models.gpt.experimental_attention_variant_module_specs"
            )
            build = specs.get_transformer_block_with_experimental_attention_variant_spec
            return build(config, place["vp_stage"], place["pp_rank"])
        plain = copy.copy(config)
        plain.experimental_attention_variant = None
        block = get_gpt_decoder_block_spec(plain, normalization=config.normalization, **place)
        if place["pp_rank"] == 0:
            block.layer_specs[0] = layers.with_delta_net(block.layer_specs[0])
        return block

    def _hybrid(self, pattern, vocabulary):
        hybrid = import_module("megatron.core.models.hybrid.hybrid_model")
        specs, pp = import_module("megatron.core.models.hybrid.hybrid_layer_specs"), self.groups.pp
        stack = specs.hybrid_stack_spec
        if "M" in pattern:
            with_mamba = dataclasses.replace(stack.submodules, mamba_layer=layers.mamba_layer())
            stack = stack if self.te else dataclasses.replace(stack, submodules=with_mamba)
        model = hybrid.HybridModel(
            self.config,
            stack,
            vocab_size=vocabulary,
            max_sequence_length=LENGTH,
            hybrid_layer_pattern=pattern,
            pre_process=pp.rank() == 0,
            post_process=pp.rank() == pp.size() - 1,
            position_embedding_type="none" if "M" in pattern else "rope",
            pg_collection=self.groups,
        )
        return model.cuda().eval()

    def _stages(self):
        return (self.config.virtual_pipeline_model_parallel_size or 1) * self.groups.pp.size()

    @torch.no_grad()
    def randomise(self, seed, tied):
        """Norms and biases too, which start out all alike. Replicas get the same values."""
        groups = self.groups
        for index, chunk in enumerate(self.model):
            for n, (name, tensor) in enumerate(tensors(chunk).items()):
                place = (groups.pp.rank(), index, n)
                if "word_embeddings" in name or (tied and "output_layer" in name):
                    place = ()
                sharded = getattr(tensor, "tensor_model_parallel", False)
                if ".experts." in name:
                    place += (groups.ep.rank(), groups.expt_tp.rank() * sharded)
                else:
                    place += (groups.tp.rank() * sharded,)
                generator = torch.Generator().manual_seed(hash((seed, *place)) % 2**31)
                values = torch.randn(tensor.shape, generator=generator, device="cpu") / 5
                tensor.data.copy_((values + ("norm.weight" in name)).to(tensor.device))

    @torch.no_grad()
    def logits(self):
        """On every rank of the job, this model's logits for `tokens()`."""
        result = torch.empty(1, LENGTH, VOCABULARY, device="cuda")
        if self.here:
            with use_process_groups(self.groups, self.extras):
                shard = self._through_pipeline()
            if self.model[-1].post_process:
                shards = [torch.empty_like(shard) for _ in range(self.groups.tp.size())]
                dist.all_gather(shards, shard.contiguous(), group=self.groups.tp)
                result.copy_(torch.cat(shards, dim=-1)[..., :VOCABULARY])
        dist.broadcast(result, self.ranks[-1])
        return result

    def _through_pipeline(self):
        pp, config = self.groups.pp, self.config
        rows = LENGTH // (self.groups.tp.size() if config.sequence_parallel else 1)
        positions = torch.arange(LENGTH, device="cuda")[None]
        future = torch.ones(1, 1, LENGTH, LENGTH, device="cuda").triu(1).bool()
        hidden = None
        for position in range(self._stages()):
            chunk, owner = self.model[position // pp.size()], position % pp.size()
            output = torch.empty(rows, 1, config.hidden_size, device="cuda")
            if owner == pp.rank():
                chunk.set_input_tensor(hidden)
                output = chunk(tokens(), positions, future).contiguous()
            if position < self._stages() - 1:
                dist.broadcast(hidden := output, dist.get_global_rank(pp, owner), group=pp)
        return output


@contextmanager
def shared_folder():
    """One temporary folder for all ranks, also under torchrun."""
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names)
        yield Path(names[0])
        dist.barrier()


def tokens():
    return (torch.arange(LENGTH, device="cuda")[None] * 37 + 89) % VOCABULARY


def tensors(module):
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if "_extra_state" not in name}


def make_sync(source, target, target_groups=None, **options):
    """From a Grid to a Grid, or to any other kind of target."""
    if isinstance(target, Grid):
        target, target_groups = target.model, target.groups
    return WeightSync(
        source=source.model,
        source_groups=source.groups,
        target=target,
        target_groups=target_groups,
        **options,
    )


def sync_once(source, target, target_groups=None, **options):
    sync = make_sync(source, target, target_groups, **options)
    report = sync.run()
    sync.close()
    return report


def checkpoint_of(source, **options):
    """On every rank, the whole weights under their Hugging Face names."""
    whole = {}
    if "config" not in options:
        options.setdefault("family", Family())
    sync_once(source, whole.update, **options)
    return whole


def bits(tensor):
    return tensor.detach().cpu().contiguous().view(torch.uint8)


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype, name
        assert torch.equal(bits(tensor), bits(theirs[name])), name


class PeakMemory(TorchDispatchMode):
    """The most bytes that are alive at once in storages made inside the block."""

    peak = alive = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        makes_storage = not any(value.alias_info for value in function._schema.returns)
        if isinstance(result, torch.Tensor) and makes_storage:
            storage = result.untyped_storage()
            self.alive += storage.nbytes()
            self.peak = max(self.peak, self.alive)
            weakref.finalize(storage, self._free, storage.nbytes())
        return result

    def _free(self, nbytes):
        self.alive -= nbytes
