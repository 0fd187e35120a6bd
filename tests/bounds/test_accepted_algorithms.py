"""Alternative algorithms and constant folding that the error bounds accept."""

import ml_dtypes
import numpy as np
import pytest
from equivalent_cases import collect_verdicts
from support import draw_normal, judge_outputs, make_single_node_case

import studykit
from studykit.case import Case, Node
from studykit.verdicts import FLAGGED

f32 = np.float32
f16 = np.float16
bf16 = ml_dtypes.bfloat16


def test_an_explicit_cast_is_no_fault():
    nodes = [Node("Cast", ["x"], ["h"], {"to": 10}), Node("Cast", ["h"], ["w"], {"to": 1}), Node("Tanh", ["w"], ["y"])]
    x = draw_normal(2000)
    case = Case("casts", nodes, {"x": x}, ["y"])
    assert judge_outputs(case, np.tanh(x.astype(f16).astype(f32))).verdict == "rounding"


def test_a_normalisation_may_be_folded_into_float16_weights():
    x = draw_normal(200, 12, dtype=f16)
    w = draw_normal(12, 8, dtype=f16)
    (scale, bias, mean, var) = np.abs(draw_normal(4, 8, dtype=f16))
    nodes = [Node("MatMul", ["x", "w"], ["p"]), Node("BatchNormalization", ["p", *"sbmv"], ["y"])]
    case = Case("folded", nodes, {"x": x}, ["y"], {"w": w, "s": scale, "b": bias, "m": mean, "v": var})
    factor = scale / np.sqrt(var + f16(1e-5))
    y = (x.astype(f32) @ (w * factor).astype(f32) + (bias - mean * factor)).astype(f16)
    assert judge_outputs(case, y).verdict == "rounding"
    assert judge_outputs(case, y * f16(1.02)).verdict in FLAGGED


@pytest.mark.parametrize("ops", [("Add", "Mul"), ("Mul", "Add"), ("Add", "Add"), ("Mul", "Mul")])
def test_constants_folded_into_a_float16_conv_on_cpu_are_rounding(ops):
    constants = {"w": draw_normal(16, 8, 3, 3, dtype=f16), "b": draw_normal(16, dtype=f16)}
    constants |= {name: draw_normal(16, 1, 1, dtype=f16, seed=seed) for seed, name in enumerate("pq")}
    nodes = [Node("Conv", ["x", "w", "b"], ["c"]), Node(ops[0], ["c", "p"], ["d"]), Node(ops[1], ["d", "q"], ["y"])]
    case = Case("folded", nodes, {"x": draw_normal(1, 8, 20, 20, dtype=f16)}, ["y"], constants)
    assert studykit.check(case.to_model(), case.inputs).values("verdict") == ["rounding"]


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_normalisations_in_onnxs_two_stages_are_rounding(dtype):
    x = draw_normal(64, 256, dtype=dtype)
    scale = draw_normal(256, dtype=dtype)
    bias = draw_normal(256, dtype=dtype, seed=1)
    widened = x.astype(f32)
    normalized = (widened / np.sqrt((widened * widened).mean(-1, keepdims=True) + f32(1e-5))).astype(dtype)
    case = make_single_node_case("RMSNormalization", x, scale, opset=23)
    assert collect_verdicts(case, normalized * scale) == {"rounding"}
    centred = widened - widened.mean(-1, keepdims=True)
    normalized = (centred / np.sqrt(widened.var(-1, keepdims=True) + f32(1e-5))).astype(dtype)
    case = make_single_node_case("LayerNormalization", x, scale, bias)
    assert collect_verdicts(case, normalized * scale + bias) == {"rounding"}


def test_an_online_softmax_on_a_sorted_row_is_rounding():
    x = np.linspace(0, 1, 1000, dtype=f32)
    running_max, total = x[0], f32(0)
    for value in x:
        running_max, total = value, total * np.exp(running_max - value) + f32(1)
    assert judge_outputs(make_single_node_case("Softmax", x), np.exp(x - running_max) / total).verdict == "rounding"
