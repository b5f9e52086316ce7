"""What an engine's worker is sent, against the elements that its loader reads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgcollection.sync.layout.pieces import Piece, TensorView
from pgcollection.sync.layout.values import view_of
from pgcollection.sync.planning.narrowing import _part_within

pytestmark = pytest.mark.any_release

# A checkpoint's tensor, the view of it that holds a weight, and that weight's shape.
FORMS = {
    "plain": ((6, 4), TensorView(0), (6, 4)),
    "fused": ((6, 4), TensorView(0, first_row=2), (4, 4)),
    "interleaved": ((6, 4), TensorView(0, first_row=1, row_step=2), (3, 4)),
    "an expert": ((3, 6, 4), TensorView(0, expert=1), (6, 4)),
    "as gpt-oss": ((3, 4, 6), TensorView(0, 2, transposed=True, first_row=1, row_step=2), (3, 4)),
}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=40)
@given(data=st.data())
def test_a_worker_gets_every_element_that_it_reads(form, data):
    shape, view, weight_shape = FORMS[form]
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    box = tuple((n, data.draw(st.integers(n + 1, m))) for n, m in zip(starts, shape, strict=True))
    piece = Piece("weight", tuple((10, 10 + size) for size in weight_shape), view, (0, 0))
    read, sent = torch.zeros(shape, dtype=torch.bool), torch.zeros(weight_shape, dtype=torch.bool)
    read[tuple(slice(*span) for span in box)] = True
    if part := _part_within(piece, box):
        sent[tuple(slice(start - 10, stop - 10) for start, stop in part)] = True
    assert torch.equal(sent, view_of(piece, read))
