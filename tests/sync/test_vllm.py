"""MegatronWeightSource against vLLM's own classes. `make test-vllm` installs and runs them."""

from importlib import import_module

import pytest
import torch.distributed as dist

from pgcollection.sync import export_weights
from tests.sync.ranks import EXPERTS, Grid, assert_same_bits, checkpoint_of, on_ranks

base = pytest.importorskip("vllm.distributed.weight_transfer.base")
ours = import_module("pgcollection.sync.vllm")
nccl = import_module("vllm.distributed.weight_transfer.nccl_engine")
m2n = import_module("vllm.distributed.weight_transfer.m2n_common")


@on_ranks
def test_an_export_is_a_weight_source():
    source, config = Grid(pp=2, ep=2).with_gpt(**EXPERTS), {"model_type": "mixtral"}
    expected = checkpoint_of(source, config=config)
    weights = ours.MegatronWeightSource(export_weights(source.model, source.groups, config=config))
    assert isinstance(weights, base.WeightSource)
    is_recent = hasattr(base.WeightSource, "iter_full")
    metadata = weights.metadata if is_recent else weights.metadata()
    names = [meta.name for meta in metadata]
    assert [name for group in base.layerwise_groups(names) for name in group] == names
    # What the NCCL engine sends, once it has checked each tensor against the metadata.
    sent = nccl.NCCLTrainerWeightTransferEngine._checked_iter(weights, metadata)
    assert_same_bits(dict(sent), expected)
    if is_recent:
        assert weights.implements_iter_full() and weights.implements_iter_local()
        assert weights.owned_names(dist.get_rank()) == names  # as the IPC engine requires
        shapes = [m2n.expected_local_shape(m2n.m2n_param_meta(meta, 4)) for meta in metadata]
        assert [tensor.shape for _, tensor in weights.iter_local()] == list(map(tuple, shapes))
