import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from pgcollection.bridge.replicas import checksum
from pgcollection.bridge.replicas.checksum import checksums

pytestmark = pytest.mark.any_release

DTYPES = [torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.complex64]


@st.composite
def tensors(draw):
    dtype, length = draw(st.sampled_from(DTYPES)), draw(st.integers(2, 40))
    data = draw(st.binary(min_size=length * dtype.itemsize, max_size=length * dtype.itemsize))
    return torch.tensor(list(data), dtype=torch.uint8).view(length, -1), dtype


@given(tensors(), st.data())
def test_it_sees_one_flipped_bit(drawn, data):
    raw, dtype = drawn
    flipped = raw.clone()
    flipped.view(-1)[data.draw(st.integers(0, raw.numel() - 1))] ^= 1 << data.draw(
        st.integers(0, 7)
    )
    assert checksums([raw.view(dtype)]) != checksums([flipped.view(dtype)])


@given(tensors(), st.data())
def test_it_sees_two_swapped_elements(drawn, data):
    raw, dtype = drawn
    one, other = (data.draw(st.integers(0, len(raw) - 1)) for _ in range(2))
    assume(not raw[one].equal(raw[other]))
    swapped = raw.clone()
    swapped[[one, other]] = raw[[other, one]]
    assert checksums([raw.view(dtype)]) != checksums([swapped.view(dtype)])


def test_it_sees_a_swap_between_the_pieces_of_a_large_tensor_and_changes_that_add_up_to_zero():
    tensor = torch.arange(checksum._WORDS_AT_ONCE + 8, dtype=torch.int32)
    swapped, bent = tensor.clone(), tensor.clone()
    swapped[[0, -8]] = tensor[[-8, 0]]
    bent[:3] += torch.tensor([1, -2, 1], dtype=torch.int32)
    assert len(set(checksums([tensor, swapped, bent]))) == 3


def test_it_depends_on_the_values_alone():
    matrix = torch.randn(5, 7, dtype=torch.bfloat16)
    shifted = torch.cat([matrix.new_zeros(1), matrix.view(-1)])[1:]
    transposed = matrix.T.contiguous().T
    assert len(set(checksums([matrix, shifted, transposed, torch.nn.Parameter(matrix)]))) == 1
    odd = [torch.empty(0), torch.tensor(True), torch.tensor(float("nan"), dtype=torch.float64)]
    assert checksums(odd) == checksums([each.clone() for each in odd])


KERNEL_CHECK = """
import torch
from pgcollection.bridge.replicas import checksum, kernel

for size, dtype in checksum.WORD_TYPES.items():
    limit = torch.iinfo(dtype)
    lengths = (0, 1, 77, kernel._CHUNK + 5)
    tensors = [torch.randint(limit.min, limit.max, (n + 1,), dtype=dtype)[1:] for n in lengths]
    expected = [checksum.sum_with_torch(tensor, size).item() for tensor in tensors]
    assert kernel.sum_with_triton(tensors, size, checksum.KEY_MULTIPLIER).tolist() == expected
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_gpu_kernel_gives_the_same_sums_in_tritons_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", KERNEL_CHECK], env=environment, check=True, timeout=240)
