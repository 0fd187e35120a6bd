"""Biases that quantization clips to the range of their type."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import SHARED_DIRECTORY, draw_normal, needs_shared

import studykit
from studykit.arithmetic import Arithmetic
from studykit.case import Case, Node
from studykit.generators.qdq import quantize_case
from studykit.graph import evaluate_graph, round_outputs
from studykit.results.clipped_bias import find_clipped_biases

BIAS = np.float32([3, -2.5, 1.5, -4])
TINY_WEIGHT = 1e-8  # makes the scale of a bias so small that int32 holds under 0.1
SHAPES = {
    "Conv": ((1, 4, 5, 5), (4, 4, 1, 1)),
    "ConvTranspose": ((1, 4, 5, 5), (4, 4, 1, 1)),
    "Gemm": ((6, 8), (8, 4)),
}


def make_model_pair(op, weight_factor, per_channel=False, bias=BIAS):
    """Return a QDQ case of `op` and its original, whose normal weights are multiplied by `weight_factor`."""
    input_shape, weights_shape = SHAPES[op]
    constants = {"w": (draw_normal(*weights_shape) * weight_factor).astype(np.float32), "b": bias}
    original = Case("m", [Node(op, ["x", "w", "b"], ["y"])], {"x": draw_normal(*input_shape)}, ["y"], constants)
    return quantize_case(original, np.dtype(np.uint8), per_channel), original


def fuse_qdq_nodes(quantized, op):
    """Return `quantized` with its product, and the conversions around it, replaced by the QLinear op `op`."""
    operand_names = [f"{name}_dq_{part}" for name in "xw" for part in ("q", "scale", "zero")]
    output_parameters = ["y_scale", "y_zero"]
    other_names = [*output_parameters, "b_dq_q"] if op == "QLinearConv" else ["b_dq_q", *output_parameters]
    product = Node(op, [*operand_names, *other_names], ["y_q"])
    return replace(quantized, nodes=[quantized.nodes[0], product, quantized.nodes[-1]])


def append_node(case, op):
    """Return `case` with the unary `op` applied to its output."""
    return replace(case, nodes=[*case.nodes, Node(op, case.outputs, ["z"])], outputs=["z"])


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "op, fused_op", [*((op, None) for op in SHAPES), ("Conv", "QLinearConv"), ("Gemm", "com.microsoft.QGemm")]
)
def test_a_bias_is_clipped_only_beside_tiny_weights(op, fused_op, per_channel):
    def find_biases(weight_factor):
        """Return the clipped biases of the model whose weights are multiplied by `weight_factor`."""
        quantized, original = make_model_pair(op, weight_factor, per_channel)
        return find_clipped_biases(fuse_qdq_nodes(quantized, fused_op) if fused_op else quantized, original)

    (bias,) = find_biases(TINY_WEIGHT)["y"]
    assert (bias.name, bias.original_name, bias.clipped_count, bias.original_value) == ("b_dq_q", "b", 4, -4)
    assert not find_biases(1)


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
@pytest.mark.parametrize("covered_magnitude, is_clipped", [(4, False), (2.75, True)])
def test_the_bias_of_an_add_may_reach_its_limit_but_not_exceed_it(dtype, covered_magnitude, is_clipped):
    nodes = [Node("MatMul", ["x", "w"], ["product"]), Node("Add", ["b", "product"], ["y"])]
    original = Case("m", nodes, {"x": draw_normal(6, 8)}, ["y"], {"w": draw_normal(8, 4), "b": BIAS})
    limit = np.iinfo(dtype).max
    scale = np.array(covered_magnitude / limit, np.float32)
    codes = np.rint(BIAS.astype(float) / scale).clip(-limit, limit).astype(dtype)
    bias_nodes = [Node("Constant", [], ["codes"], {"value": codes}), Node("DequantizeLinear", ["codes", "s"], ["b"])]
    quantized = replace(original, nodes=[*bias_nodes, *nodes], constants={"w": original.constants["w"], "s": scale})
    assert bool(find_clipped_biases(quantized, original)) == is_clipped


@pytest.mark.parametrize("channel_bias, is_harmful", [(-4, False), (4, True)])
def test_a_clipped_bias_of_an_inactive_channel_is_harmless(channel_bias, is_harmful):
    weight_factors = np.array([1, 1, 1, TINY_WEIGHT])
    pair = make_model_pair("Gemm", weight_factors, per_channel=True, bias=np.float32([1, 2, 3, channel_bias]))
    assert bool(find_clipped_biases(*(append_node(case, "Relu") for case in pair))) == is_harmful


def test_check_fails_and_names_the_bias():
    quantized, original = make_model_pair("Conv", TINY_WEIGHT)
    (y,) = round_outputs(evaluate_graph(quantized, Arithmetic()))
    results = studykit.check(quantized.to_model(), quantized.inputs, {"y": y}, original=original.to_model())
    row = results.verdict()
    assert not results.clean
    assert (row["verdict"], row["conversion"], row["atol"]) == ("rounding", "different", None)
    assert "'b_dq_q' is clipped to the int32 range in 4 of 4 elements, because its scale" in row["cause"]


def test_qdq_names_the_bias(tmp_path):
    quantized, original = make_model_pair("Conv", TINY_WEIGHT)
    paths = [tmp_path / "float.onnx", tmp_path / "qdq.onnx"]
    for case, path in zip((original, quantized), paths, strict=True):
        onnx.save(case.to_model(), path)
    results = studykit.qdq(models=paths, inputs=[original.inputs])
    assert "'b_dq_q' is clipped to the int32 range" in results.own_notes[0]


@needs_shared
def test_the_recorded_model_with_a_clipped_bias_is_different():
    cases = SHARED_DIRECTORY / "open_cases"
    original = cases / "qdq_bias_int32_original"
    row = studykit.check(cases / "qdq_bias_int32_bad", provider="recorded", original=original).verdict()
    assert row["conversion"] == "different"
    assert "is clipped to the int32 range" in row["cause"]
