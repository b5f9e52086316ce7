"""Training goes on from written weights, as it does in a trainer that began with them."""

import gc

import pytest
import torch

from pgcollection import build_process_group_collection, use_process_groups
from pgcollection.sync import WeightSync, export_weights, import_weights
from tests.sync.ranks import on_two_ranks, shared_folder
from tiny_gpt import Trainer

LLAMA = {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False}


def sync(source, target, groups, **options):
    sides = {"source_groups": groups, "target_groups": groups}
    sync = WeightSync(source=source.model, target=target.model, **sides, **options)
    sync.run()
    sync.close()


def main_parameters(trainer):
    return [main.detach().clone() for main in trainer.optimizer.get_parameters()]


@pytest.mark.parametrize("distributed", [False, True])
@on_two_ranks
def test_the_optimizer_goes_on_from_the_written_weights(distributed):
    groups, extras = build_process_group_collection()
    options = {"bf16": True, "distributed_optimizer": distributed, "overlap": distributed, **LLAMA}
    with use_process_groups(groups, extras), shared_folder() as folder:
        source, synced, imported = (Trainer(groups, seed=seed, **options) for seed in (1, 2, 3))
        export_weights(source.model, groups, config={"model_type": "llama"}).save(folder)
        sync(source, synced, groups)
        gc.freeze()  # as engines and some trainers do
        import_weights(imported.model, groups, folder)
        assert gc.get_freeze_count() > 10_000
        losses = []
        for trainer in (source, synced, imported):
            trainer.data.manual_seed(groups.dp.rank())
            losses.append([trainer.step(), trainer.step()])
        assert losses[0] == losses[1] == losses[2]

        # What is skipped keeps the precision that only its main parameter has.
        before, theirs = main_parameters(synced), main_parameters(source)
        sync(source, synced, groups, skip="*linear_fc*")
        after = main_parameters(synced)
        kept = [torch.equal(old, new) for old, new in zip(before, after, strict=True)]
        assert any(kept) and not all(kept)
        for is_kept, new, exact in zip(kept, after, theirs, strict=True):
            assert torch.equal(new, exact if is_kept else exact.bfloat16().float())
        assert all(
            not torch.equal(new, new.bfloat16().float())
            for k, new in zip(kept, after, strict=True)
            if k
        )
