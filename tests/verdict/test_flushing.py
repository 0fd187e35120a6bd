"""Verdicts for outputs with subnormals flushed to zero."""

import numpy as np
import pytest
from equivalent_cases import collect_verdicts
from reference_kernels import compute_softmax
from support import draw_uniform, judge_outputs, make_single_node_case, require_providers

import studykit

f32 = np.float32
f16 = np.float16


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_fully_flushed_tensor_is_undecided(precision):
    x = draw_uniform(-1, 1, 1, 50257, dtype=f16)
    case = make_single_node_case("Softmax", x)
    assert collect_verdicts(case, np.zeros_like(x), precision=precision) == {"undecided"}
    assert collect_verdicts(case, compute_softmax(x.astype(float)).astype(f16), precision=precision) == {"rounding"}


def test_normal_results_zeroed_by_flushed_weights_are_undecided():
    a = draw_uniform(50, 100, 8, 64, dtype=f16)
    b = draw_uniform(1e-5, 5e-5, 64, 8, dtype=f16)
    assert collect_verdicts(make_single_node_case("MatMul", a, b), np.zeros((8, 8), f16)) == {"undecided"}


@pytest.mark.parametrize("op", ["Gelu", "LeakyRelu"])
@pytest.mark.parametrize("x", [f32([1e-39]), f32([1e-39, -3e-40, 1e-38, 0.5, 2]), draw_uniform(-1e-38, 1e-38, 999)])
def test_flushed_subnormal_inputs_on_webgpu_are_rounding(op, x):
    require_providers("webgpu")
    case = make_single_node_case(op, x)
    assert studykit.check(case.to_model(), case.inputs, provider="webgpu").values("verdict") == ["rounding"]


def test_zeros_alongside_smaller_subnormals_are_not_flushing():
    x = draw_uniform(-1, 1, 4, 50257, dtype=f16)
    y = compute_softmax(x.astype(float)).astype(f16)
    y[3] = 0
    assert judge_outputs(make_single_node_case("Softmax", x), y).verdict == "undecided"
