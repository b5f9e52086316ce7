"""Parameters that are no plain memory. test_transformer_engine.py has the real ones, on a GPU."""

import weakref
from typing import ClassVar

import pytest
import torch

from pgcollection.sync import LayoutError, export_weights, import_weights
from tests.sync.ranks import (
    Grid,
    assert_same_bits,
    checkpoint_of,
    on_two_ranks,
    shared_folder,
    sync_once,
)

pytestmark = pytest.mark.any_release


class Negated(torch.Tensor):
    """As Transformer Engine's, it has no views, and its values are not what it stores."""

    copies: ClassVar = weakref.WeakSet()
    most_copies = 0

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=values.device)
        tensor.stored = -values.detach()
        return tensor

    def dequantize(self):
        return -self.stored

    def get_data_tensors(self):
        return self.stored, None

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options=None):
        if function is torch.ops.aten.view.default and arguments[1] == list(arguments[0].shape):
            return arguments[0]
        assert function is torch.ops.aten.copy_.default
        to, of = arguments[:2]
        if isinstance(to, cls):
            to.stored.copy_(-of)
            return to
        cls.copies.add(to.untyped_storage())
        cls.most_copies = max(cls.most_copies, len(cls.copies))
        return to.copy_(of.dequantize())


def negate(grid):
    for name, module in grid.model[0].named_modules():
        if ".linear_" in name:
            module._parameters["weight"] = Negated(module.weight)
    return grid


@on_two_ranks
def test_they_are_read_a_few_at_a_time_and_written_whole():
    source, target = Grid(tp=2).with_gpt(num_layers=4), negate(Grid(pp=2).with_gpt(1, num_layers=4))
    expected = checkpoint_of(source)
    sync_once(negate(source), target, bucket_bytes=30_000)
    assert_same_bits(checkpoint_of(target, backend="broadcast"), expected)
    assert 1 <= Negated.most_copies <= 2
    with shared_folder() as folder:
        export_weights(source.model, source.groups, config={"model_type": "llama"}).save(folder)
        import_weights(negate(target.with_gpt(2, num_layers=4)).model, target.groups, folder)
    assert_same_bits(checkpoint_of(target), expected)
    source.model[0].decoder.layers[1].mlp.linear_fc2.weight.stored.untyped_storage().resize_(0)
    with pytest.raises(LayoutError, match=r"linear_fc2\.weight has no memory"):
        checkpoint_of(source)
