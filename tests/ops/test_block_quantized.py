"""MatMulNBits: unpacking of weights, and int8 activations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import draw_normal, judge_outputs, make_single_node_case

from studykit.ops.ort_block_quantized import unpack_bits

f32 = np.float32


@given(st.sampled_from([2, 4, 8]), st.binary(min_size=1, max_size=9))
def test_unpacking_takes_the_low_bits_first(bits, packed):
    numbers = unpack_bits(np.frombuffer(packed, np.uint8), bits).tolist()
    assert sum(number << (bits * i) for i, number in enumerate(numbers)) == int.from_bytes(packed, "little")


@pytest.mark.parametrize("level, verdict", [(4, "rounding"), (0, "inaccurate")])
def test_int8_activations_need_accuracy_level_4(level, verdict):
    a = draw_normal(4, 256)
    steps = np.random.default_rng(0).integers(0, 16, (16, 256), np.uint8)
    scales = np.abs(draw_normal(16, 8)) / 20
    weights = (steps - f32(8)) * scales.repeat(32, 1)
    step = np.abs(a).reshape(4, 8, 32).max(-1).repeat(32, 1) / f32(127)
    packed = (steps[:, ::2] | steps[:, 1::2] << 4).reshape(16, 8, 16)
    case = make_single_node_case(
        "com.microsoft.MatMulNBits", a, packed, scales, K=256, N=16, block_size=32, accuracy_level=level
    )
    assert judge_outputs(case, (np.rint(a / step) * step) @ weights.T).verdict == verdict
    assert judge_outputs(case, a @ weights.T).verdict == "rounding"
    assert judge_outputs(case, a[:, :-1] @ weights.T[:-1]).verdict == "wrong"


@pytest.mark.parametrize("length", [64, 256, 1024])
def test_accurate_sums_of_int8_activations_are_no_truncation(length):
    """Such a kernel is nearer to any emulation in float64 than to a correct one in float32."""
    rng = np.random.default_rng(length)
    a = rng.standard_normal((3, length), f32)
    steps = rng.integers(0, 16, (128, length), np.uint8)
    scales = rng.uniform(0.01, 0.03, (128, length // 32)).astype(f32)
    weights = (steps - 8.0) * scales.repeat(32, 1)
    step = np.abs(a).reshape(3, -1, 32).max(-1).repeat(32, 1).astype(float) / 127
    packed = (steps[:, ::2] | steps[:, 1::2] << 4).reshape(128, -1, 16)
    case = make_single_node_case(
        "com.microsoft.MatMulNBits", a, packed, scales, K=length, N=128, block_size=32, accuracy_level=4
    )
    assert judge_outputs(case, ((np.rint(a / step) * step) @ weights.T).astype(f32)).verdict == "rounding"
