"""pgcollection.sync.vllm against vLLM's own classes. `make test-vllm` installs and runs them."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pgcollection.sync import LayoutError, SyncError, export_weights
from tests.sync.families import assert_close, logits_of, tiny_config, transformers_model
from tests.sync.ranks import EXPERTS, Grid, assert_same_bits, checkpoint_of, on_ranks

base = pytest.importorskip("vllm.distributed.weight_transfer.base")
ours = import_module("pgcollection.sync.vllm")
factory = import_module("vllm.distributed.weight_transfer.factory").WeightTransferEngineFactory
nccl = import_module("vllm.distributed.weight_transfer.nccl_engine")
m2n = import_module("vllm.distributed.weight_transfer.m2n_common")
reload = import_module("vllm.model_executor.model_loader.reload")
weight_utils = import_module("vllm.model_executor.model_loader.weight_utils")
import_module("vllm.plugins").load_general_plugins()  # as each of vLLM's processes does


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


class Engine:
    """vLLM's worker-side engine around a transformers model, behind vLLM's client protocol."""

    def __init__(self, config):
        self.model = model = transformers_model(config)
        model.load_weights = self.load_weights
        reload.record_metadata_for_reloading(model)
        parallel = SimpleNamespace(data_parallel_index=0, world_size=1, rank=0)
        vllm_config = SimpleNamespace(
            parallel_config=parallel,
            model_config=SimpleNamespace(hf_config=config, dtype=torch.float32),
        )
        backend = SimpleNamespace(backend="pgcollection")
        self.worker = factory.create_engine(backend, vllm_config, torch.device("cpu"), model)
        self.start_weight_update = self.worker.start_weight_update
        self.update_weights = self.worker.update_weights
        self.finish_weight_update = self.worker.finish_weight_update

    def init_weight_transfer_engine(self, init_info):
        self.worker.init_transfer_engine(self.worker.parse_init_info(init_info))

    def load_weights(self, pairs):
        for name, tensor in pairs:
            parameter = self.model.get_parameter(name)
            load = getattr(parameter, "weight_loader", weight_utils.default_weight_loader)
            load(parameter, tensor)
        return {name for name, _ in pairs}


def connect(source, engines, **options):
    return ours.VllmSync(source.model, source.groups, engines=engines, host="127.0.0.1", **options)


@on_ranks
def test_workers_are_targets_between_the_start_and_the_finish_of_an_update():
    source = Grid(tp=2, pp=2).with_gpt()
    engines = [Engine(tiny_config("llama")) for _ in range(2 if dist.get_rank() == 0 else 0)]
    for backend in ("broadcast", "direct"):  # the second sync replaces the first
        sync = connect(source, engines, backend=backend, bucket_bytes=30_000)
        for parameter in source.model[0].parameters():
            parameter.data *= 0.9
        sync.run()
        sync.close()
        expected = source.logits()
        for engine in engines:
            assert_close(logits_of(engine.model), expected)


@on_ranks
def test_an_engine_that_refuses_or_was_replaced_is_reported_at_once_on_every_rank():
    source, engine = Grid(tp=2).with_gpt(), Engine(tiny_config("llama"))
    with pytest.raises(LayoutError, match="num_hidden_layers: the config says 3"):
        connect(source, [Engine(tiny_config("llama", num_hidden_layers=3))])
    engine.worker.parallel_config.rank = 1
    with pytest.raises(SyncError, match="This is worker 1, but VllmSync has workers=1"):
        connect(source, [engine])
    engine.worker.parallel_config.rank = 0
    sync = connect(source, [engine])
    engine.start_weight_update = Engine(tiny_config("llama")).start_weight_update
    with pytest.raises(SyncError, match="has not joined a sync"):
        sync.run()
