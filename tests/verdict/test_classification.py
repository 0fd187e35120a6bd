"""Verdicts for outputs of the wrong shape or dtype, and for graphs of several nodes."""

import ml_dtypes
import numpy as np
import pytest
from support import draw_normal, judge_outputs, make_single_node_case

from studykit.case import Case, Node
from studykit.verdicts import FLAGGED

f32 = np.float32
f16 = np.float16


def test_another_shape_or_dtype_is_wrong_and_an_empty_output_is_undecided():
    x = draw_normal(4)
    assert judge_outputs(make_single_node_case("Relu", x), np.maximum(x, 0)[:3]).verdict == "wrong"
    case = make_single_node_case("Relu", x)
    assert judge_outputs(case, np.maximum(x, 0).astype(ml_dtypes.bfloat16)).verdict == "wrong"
    assert judge_outputs(make_single_node_case("Relu", x[:0]), x[:0]).verdict == "undecided"


@pytest.mark.parametrize("dtype", [f32, f16])
def test_budgets_propagate_through_graphs(dtype):
    nodes = [
        Node("MatMul", ["x", "w"], ["a"]),
        Node("Softmax", ["a"], ["b"]),
        Node("Transpose", ["b"], ["c"]),
        Node("Greater", ["c", "t"], ["d"]),
        Node("Where", ["d", "c", "t"], ["e"]),
        Node("Concat", ["e", "c"], ["y"], {"axis": 0}),
    ]
    x = draw_normal(30, 40, dtype=dtype)
    w = draw_normal(40, 20, dtype=dtype) / 4
    t = np.array(0.05, dtype)
    case = Case("graph", nodes, {"x": x, "w": w, "t": t}, ["y"])
    a = (x.astype(f32) @ w.astype(f32)).astype(dtype)
    powers = np.exp(a.astype(f32))
    c = (powers / powers.sum(-1, keepdims=True)).astype(dtype).T
    y = np.concatenate([np.where(c > t, c, t), c])
    assert judge_outputs(case, y).verdict == "rounding"
    assert judge_outputs(case, y * dtype(1.05)).verdict in FLAGGED
