"""Valid graphs with shared tensors are judged, whole and in tiles."""

import numpy as np
import pytest
from random_graphs import check_graph
from support import SHARED_DIRECTORY, draw_normal, judge_outputs, needs_shared

import studykit
from studykit.case import Case, Node
from studykit.formats import DTYPES


@pytest.mark.parametrize("first_seed", range(0, 90, 30))
def test_correct_outputs_pass_and_corrupted_outputs_are_flagged(first_seed):
    for seed in range(first_seed, first_seed + 30):
        check_graph(seed)


def test_a_softmax_of_uncertain_inputs_is_still_a_probability():
    nodes = [Node("Mul", ["x", "x"], ["square"]), Node("Mul", ["square", "square"], ["scores"])]
    nodes.append(Node("Softmax", ["scores"], ["y"]))
    x = np.array([[4.0, 4.03125, 3.96875, 1.0]], DTYPES["bfloat16"])
    case = Case("uncertain scores", nodes, {"x": x}, ["y"])
    assert judge_outputs(case, np.array([[0.5, 0.5, 0, 0]], x.dtype)).verdict == "undecided"
    assert judge_outputs(case, np.array([[0, 3, 0, 0]], x.dtype)).verdict == "wrong"


@needs_shared
@pytest.mark.parametrize("name, expected", [("swiglu_tiles_bf16", "rounding"), ("swiglu_tiles_bf16_bad", "wrong")])
def test_an_interleaved_swiglu_is_judged(name, expected):
    assert studykit.check(SHARED_DIRECTORY / "open_cases" / name, provider="recorded").verdict()["verdict"] == expected


def test_a_gated_mlp_formula_is_judged():
    def compute_gated_mlp(x, weights):
        gate, up = np.split(x @ weights, 2, axis=-1)
        return gate / (1 + np.exp(-gate)) * up

    x = draw_normal(128, 128, dtype=np.float16)
    weights = draw_normal(128, 256, dtype=np.float16) / np.float16(8)
    output = compute_gated_mlp(x.astype(np.float32), weights.astype(np.float32)).astype(np.float16)
    studykit.assert_rounding(output, compute_gated_mlp, x, weights)
    with pytest.raises(AssertionError, match="wrong"):
        studykit.assert_rounding(output[::-1], compute_gated_mlp, x, weights)


def test_an_operand_error_that_a_whole_row_shares_is_no_bias():
    nodes = [Node("Mul", ["a", "b"], ["product"]), Node("MatMul", ["product", "weights"], ["y"])]
    verdicts = set()
    for seed in range(20):
        a, b = draw_normal(2, 1, 4, seed=seed)
        weights = np.abs(draw_normal(4, 1000, seed=seed))
        case = Case("shared error", nodes, {"a": a, "b": b, "weights": weights}, ["y"])
        verdicts.add(judge_outputs(case, (a * b) @ weights).verdict)
    assert verdicts == {"rounding"}
