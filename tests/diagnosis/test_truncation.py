"""Truncated outputs are diagnosed, and other errors with a common sign are not."""

import injected_faults
import numpy as np
import pytest
from support import draw_normal, judge_outputs, make_single_node_case

f32 = np.float32
f16 = np.float16


@pytest.mark.parametrize("dtype, precision", [(f32, "float32"), (f16, "float32"), (f16, "float16")])
def test_a_truncated_output_is_named(dtype, precision):
    x = draw_normal(500, dtype=dtype)
    case = make_single_node_case("Exp", x)
    result = judge_outputs(case, injected_faults.truncate_to_dtype(np.exp(x.astype(float)), dtype), precision=precision)
    assert result.verdict == "inaccurate"
    assert "truncated" in result.cause


def test_a_shared_offset_is_not_truncation():
    for seed in range(30):
        x = 100 + draw_normal(2048, seed=seed)
        shifted = x - x.max()
        case = make_single_node_case("LogSoftmax", x)
        assert judge_outputs(case, shifted - np.log(np.exp(shifted).sum())).verdict == "rounding"


def test_a_constant_error_is_no_bias():
    x = np.random.default_rng(0).uniform(1, 1.5, 5000).astype(f32)
    assert judge_outputs(make_single_node_case("Add", x, f32(0.3)), x + f32(0.3)).verdict == "rounding"


def test_one_shared_error_is_not_truncation():
    x = draw_normal(1, 1, 12, 12).astype(f16)
    x[0, 0, 0, 0] = np.finfo(f16).max
    widened = x.astype(float)
    normalized = (widened - widened.mean()) / widened.std()
    for bias in np.arange(0.8, 0.81, 2.0**-11).astype(f16):
        case = make_single_node_case("InstanceNormalization", x, f16([1]), bias[None])
        y = normalized.astype(f16) + bias
        assert judge_outputs(case, y, precision="float16").verdict == "rounding"
