"""uint8 × int8 products whose pair sums saturate in int16."""

import kernels
import numpy as np
import pytest
from int8_saturation import is_cpu_saturating
from support import SHARED_DIRECTORY, draw_normal, judge_outputs, make_single_node_case, needs_shared

import studykit
from studykit.arithmetic import Arithmetic
from studykit.graph import EvaluationOptions, evaluate_graph, round_outputs
from studykit.ops import pair_saturation

FAULT_NAME = "pair saturation"


def draw_codes(dtype, *shape):
    """Return reproducible codes of `shape` over the whole range of `dtype`."""
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def compute_faulty_output(case):
    """Return the output of `case` with saturating pair sums."""
    return round_outputs(evaluate_graph(case, Arithmetic(), EvaluationOptions(FAULT_NAME)))[0]


def make_product_cases():
    """Return a uint8 × int8 case of each op that has the fault."""
    a, b = draw_codes(np.uint8, 8, 33), draw_codes(np.int8, 33, 16)
    x, w = draw_codes(np.uint8, 1, 4, 6, 6), draw_codes(np.int8, 8, 4, 3, 3)
    scale, a_zero, b_zero = np.float32(0.01), np.uint8(200), np.int8(3)
    left_parameters, right_parameters = (scale, a_zero), (scale, b_zero)
    output_parameters = np.float32(0.2), np.uint8(128)
    conv_inputs = *left_parameters, w, *right_parameters, *output_parameters
    transposed_inputs = a.T.copy(), *left_parameters, b.T.copy(), *right_parameters
    return [
        make_single_node_case("MatMulInteger", a, b, a_zero, b_zero),
        make_single_node_case("QLinearMatMul", a, *left_parameters, b, *right_parameters, *output_parameters),
        make_single_node_case("ConvInteger", x, w, a_zero, b_zero, pads=[1] * 4),
        make_single_node_case("QLinearConv", x, *conv_inputs, pads=[1] * 4),
        make_single_node_case("com.microsoft.QLinearConv", np.moveaxis(x, 1, -1).copy(), *conv_inputs, channels_last=1),
        make_single_node_case("com.microsoft.QGemm", *transposed_inputs, transA=1, transB=1),
        make_single_node_case("com.microsoft.MatMulIntegerToFloat", a, b, scale, scale, a_zero, b_zero),
        make_single_node_case("com.microsoft.DynamicQuantizeMatMul", draw_normal(8, 33), b, *right_parameters),
    ]


@pytest.mark.parametrize("block_size", [1, 100, 2**20])
def test_pairs_of_codes_saturate_before_zero_points_are_subtracted(block_size, monkeypatch):
    monkeypatch.setattr(pair_saturation, "_MAX_BLOCK_PAIR_SUMS", block_size)
    a, b = draw_codes(np.uint8, 2, 4, 11), draw_codes(np.int8, 11, 6)
    products = a.astype(int)[..., None] * b
    pair_sums = np.add.reduceat(products, range(0, 11, 2), axis=-2)
    expected = pair_sums.clip(-32768, 32767).sum(-2) - 200 * b.sum(0, int)
    assert np.abs(pair_sums).max() > 32768
    assert np.array_equal(compute_faulty_output(make_single_node_case("MatMulInteger", a, b, np.uint8(200))), expected)


@pytest.mark.parametrize("dtypes", [(np.uint8, np.uint8), (np.int8, np.int8), (np.int8, np.uint8)])
def test_other_operand_types_do_not_saturate(dtypes):
    a, b = draw_codes(dtypes[0], 8, 32), draw_codes(dtypes[1], 32, 8)
    assert np.array_equal(compute_faulty_output(make_single_node_case("MatMulInteger", a, b)), a.astype(int) @ b)


@pytest.mark.parametrize("case", make_product_cases(), ids=lambda case: case.op)
def test_the_fault_is_named_in_each_op(case):
    result = judge_outputs(case, compute_faulty_output(case))
    assert (result.verdict, result.mechanism) == ("wrong", FAULT_NAME)


@pytest.mark.parametrize(
    "case", [case for case in make_product_cases() if case.op != "ConvInteger"], ids=lambda case: case.op
)
def test_onnxruntime_saturates_in_the_same_way(case):
    """Its ConvInteger is exact."""
    if not is_cpu_saturating():
        pytest.skip("onnxruntime does not saturate on this processor")
    result = judge_outputs(case, *kernels.run_correct(case.to_model(), case.inputs))
    assert result.mechanism == FAULT_NAME, result.cause


@needs_shared
def test_a_recorded_linear_layer_is_flagged_only_if_it_saturates():
    correct_row, faulty_row = (
        studykit.check(SHARED_DIRECTORY / "open_cases" / name, provider="recorded").verdict()
        for name in ("dynamic_int8_saturation", "dynamic_int8_saturation_bad")
    )
    assert (correct_row["verdict"], faulty_row["verdict"]) == ("rounding", "wrong")
    assert "saturate in int16" in faulty_row["cause"]
