"""Quantization to float8 and float4 is a step of the computation, with ties to even."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED_DIRECTORY, draw_normal, judge_outputs, make_single_node_case, needs_shared

import studykit
from studykit.arithmetic import Arithmetic, Value
from studykit.case import Case, Node, to_onnx_type
from studykit.formats import DTYPES

FLOAT8, FLOAT4 = DTYPES["float8_e4m3fn"], DTYPES["float4_e2m1fn"]
NARROW_DTYPES = [FLOAT8, DTYPES["float8_e5m2"], DTYPES["float8_e4m3fnuz"], FLOAT4]


def quantize_saturating(values, dtype):
    """Round `values` to `dtype`, saturating at its range."""
    if dtype.kind == "i":
        return np.clip(np.rint(values), -128, 127).astype(dtype)
    max_finite = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values, -max_finite, max_finite).astype(dtype)


def list_ties(dtype):
    """Return every midpoint of two neighbouring numbers of `dtype`, and the neighbour that is further from zero."""
    values = np.unique(np.abs(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)))
    values = values[np.isfinite(values)]
    signs = np.float32([[1], [-1]])
    return signs * (values[:-1] + values[1:]) / 2, (signs * values[1:]).astype(dtype)


@pytest.mark.parametrize("dtype", [FLOAT8, FLOAT4, DTYPES["int8"]], ids=str)
@pytest.mark.parametrize("factor, expected", [(1, "rounding"), (0.75, "wrong"), (1.5, "wrong")])
def test_an_e8m0_scale_divides_exactly(dtype, factor, expected):
    x = draw_normal(8, 64) * 4
    scale = np.exp2(np.arange(16).reshape(8, 2) % 3 - 1.0).astype(ml_dtypes.float8_e8m0fnu)
    case = make_single_node_case(
        "QuantizeLinear", x, scale, opset=24, axis=1, block_size=32, output_dtype=to_onnx_type(dtype)
    )
    quotient = x / scale.astype(np.float32).repeat(32, axis=1)
    assert judge_outputs(case, quantize_saturating(quotient * factor, dtype)).verdict == expected


@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)
@pytest.mark.parametrize("has_zero_point", [False, True])
def test_ties_must_round_to_even(dtype, has_zero_point):
    ties, rounded_away = list_ties(dtype)
    zero_point = [np.zeros((), dtype)] if has_zero_point else []
    scale = np.float32(0.25)
    case = make_single_node_case(
        "QuantizeLinear", ties * scale, scale, *zero_point, opset=23, output_dtype=to_onnx_type(dtype)
    )
    assert judge_outputs(case, ties.astype(dtype)).verdict == "rounding"
    assert judge_outputs(case, rounded_away).verdict == "wrong"


def test_ties_after_a_product_with_powers_of_two_must_round_to_even():
    def scale_and_quantize(x, scales):
        return (x * scales).astype(FLOAT8)

    ties, rounded_away = list_ties(FLOAT8)
    scales = np.float32([[2], [0.5]])
    studykit.assert_rounding(ties.astype(FLOAT8), scale_and_quantize, ties / scales, scales)
    with pytest.raises(AssertionError, match="ties away from zero"):
        studykit.assert_rounding(rounded_away, scale_and_quantize, ties / scales, scales)


@needs_shared
def test_ties_that_round_away_are_named():
    row = studykit.check(SHARED_DIRECTORY / "open_cases/mxfp4_ties_bad", provider="recorded").verdict()
    assert "ties away from zero" in row["cause"]


@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)
def test_a_kernel_must_not_skip_a_formulas_quantization(dtype):
    def compute_quantized_product(x, weights):
        return (x / 0.7).astype(dtype).astype(np.float32) @ weights

    x, weights = draw_normal(32, 64), draw_normal(64, 32)
    studykit.assert_rounding(compute_quantized_product(x, weights), compute_quantized_product, x, weights)
    with pytest.raises(AssertionError, match="skips the quantisation"):
        studykit.assert_rounding((x / 0.7) @ weights, compute_quantized_product, x, weights)


def test_a_code_may_flip_at_a_near_tie():
    def compute_round_trip(x, scale):
        return (x / scale).astype(FLOAT8).astype(np.float32) * scale

    ties, rounded_away = list_ties(FLOAT8)
    scale = np.full((1, 1), 0.3, np.float32)
    studykit.assert_rounding(rounded_away.astype(np.float32) * scale, compute_round_trip, ties * scale, scale)


@pytest.mark.parametrize("skips_quantization, expected", [(False, "rounding"), (True, "wrong")])
def test_a_deep_graph_must_not_skip_its_quantization(skips_quantization, expected):
    nodes, activations, constants = [], draw_normal(64, 64), {}
    inputs = {"x0": activations}
    for layer in range(6):
        constants[f"w{layer}"] = draw_normal(64, 64, seed=layer + 1) / 8
        if layer == 3:
            nodes.append(Node("Cast", ["x3"], ["codes"], {"to": to_onnx_type(FLOAT8)}))
            nodes.append(Node("Cast", ["codes"], ["decoded"], {"to": onnx.TensorProto.FLOAT}))
            activations = activations if skips_quantization else activations.astype(FLOAT8).astype(np.float32)
        nodes.append(Node("MatMul", ["decoded" if layer == 3 else f"x{layer}", f"w{layer}"], [f"product{layer}"]))
        nodes.append(Node("Tanh", [f"product{layer}"], [f"tanh{layer}"]))
        nodes.append(Node("Add", [f"tanh{layer}", f"product{layer}"], [f"x{layer + 1}"]))
        product = activations @ constants[f"w{layer}"]
        activations = np.tanh(product) + product
    assert judge_outputs(Case("deep", nodes, inputs, ["x6"], constants), activations).verdict == expected


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_one_skipped_quantization_among_several_is_named(dtype):
    dtype, scale = DTYPES[dtype], 1 / 64
    constants = {"scale": np.array(scale, dtype), "zero": np.zeros((), FLOAT8)}
    nodes, activations = [], draw_normal(16, 64, dtype=dtype)
    inputs = {"x0": activations}
    for layer in range(2):
        constants[f"w{layer}"] = (draw_normal(64, 64, seed=layer) * 0.18).astype(dtype)
        nodes.append(Node("QuantizeLinear", [f"x{layer}", "scale", "zero"], [f"codes{layer}"]))
        nodes.append(Node("DequantizeLinear", [f"codes{layer}", "scale", "zero"], [f"decoded{layer}"]))
        nodes.append(Node("MatMul", [f"decoded{layer}", f"w{layer}"], [f"product{layer}"]))
        nodes.append(Node("Tanh", [f"product{layer}"], [f"x{layer + 1}"]))
        operand = activations.astype(np.float32)
        if layer == 0:
            operand = quantize_saturating(operand / scale, FLOAT8).astype(np.float32) * scale
        product = (operand @ constants[f"w{layer}"].astype(np.float32)).astype(dtype)
        activations = np.tanh(product.astype(np.float32)).astype(dtype)
    result = judge_outputs(Case("two", nodes, inputs, ["x2"], constants), activations)
    assert "skips the quantisation of 'codes1'" in result.cause


@given(st.sampled_from(NARROW_DTYPES), st.floats(-6, 6, width=32))
def test_the_quantization_step_agrees_with_ml_dtypes(dtype, number):
    arithmetic = Arithmetic()
    quantized = arithmetic.quantize_to_float(Value(arithmetic, np.array([number])), dtype)
    assert quantized.data[0] == float(np.float32(number).astype(dtype))
