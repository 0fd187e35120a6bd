"""Function bodies, local functions and control flow, which are inlined before judging."""

import numpy as np
import onnx.parser
from support import draw_normal, judge_outputs, make_single_node_case

import studykit
from studykit.graph import inlining

f32 = np.float32
MODEL_HEADER = '<ir_version: 10, opset_import: ["": 21, "mine": 1]>'


def check_graph_text(text, inputs, outputs):
    """Return the result row for the ONNX graph `text` with these `inputs` and recorded `outputs`."""
    return studykit.check(onnx.parser.parse_model(MODEL_HEADER + text), inputs, outputs).verdict()


def test_a_function_body_gets_budgets_and_causes():
    scores, labels = draw_normal(40, 7), np.arange(40) % 7
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(40), labels]
    case = make_single_node_case("SoftmaxCrossEntropyLoss", scores, labels, reduction="sum")
    assert judge_outputs(case, losses.sum()).verdict == "rounding"
    assert "reduction ignored" in judge_outputs(case, losses.mean()).cause
    case = make_single_node_case("SoftmaxCrossEntropyLoss", scores, labels, reduction="none")
    without_last_term = np.log(np.exp(scores)[:, :-1].sum(1)) - scores[np.arange(40), labels]
    result = judge_outputs(case, without_last_term)
    assert result.verdict == "wrong"
    assert "drops its last element" in result.cause


LOOP_GRAPH = """g (float[8] x, int64 n) => (float[8] y, float[N, 8] all) {
    half = Constant <value = float {0.5}> ()
    y, all = Loop (n, "", x) <body = b (int64 i, bool c, float[8] s) => (bool d, float[8] t, float[8] u) {
        d = Identity (c)
        a = Mul (s, half)
        t = Add (a, x)
        u = Tanh (t)
    }>
}"""


def test_a_loop_reads_the_outer_scope():
    x, states = draw_normal(8), [draw_normal(8)]
    for _ in range(20):
        states.append(states[-1] * f32(0.5) + x)
    inputs = {"x": x, "n": np.array(20)}
    outputs = {"y": states[-1], "all": np.tanh(states[1:])}
    assert check_graph_text(LOOP_GRAPH, inputs, outputs)["verdict"] == "rounding"
    early_outputs = {"y": states[-2], "all": np.tanh(states[1:-1])}
    assert "one step early" in check_graph_text(LOOP_GRAPH, inputs, early_outputs)["cause"]
    assert check_graph_text(LOOP_GRAPH, inputs, outputs | {"all": np.tanh(states[:-1])})["verdict"] == "wrong"


def test_a_loop_past_the_limit_is_undecided(monkeypatch):
    monkeypatch.setattr(inlining, "MAX_INLINED_NODES", 50)
    result = check_graph_text(
        LOOP_GRAPH, {"x": draw_normal(8), "n": np.array(30)}, {"y": draw_normal(8), "all": draw_normal(30, 8)}
    )
    assert result["verdict"] == "undecided"
    assert "50 nodes" in result["cause"]


def test_a_reverse_scan_is_judged():
    text = """g (float[3] s, float[3, 5] x) => (float[3] y, float[3, 5] all) {
        y, all = Scan (s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], body = b (float[3] a, float[3] e) => (float[3] t, float[3] u) {
                t = Add (a, e)
                u = Identity (t)
            }>
    }"""
    x, start = draw_normal(3, 5), np.zeros(3, f32)
    sums = [np.cumsum(x[:, ::order], 1) for order in (-1, 1)]
    verdicts = [
        check_graph_text(text, {"s": start, "x": x}, {"y": cumulative_sums[:, -1], "all": cumulative_sums})["verdict"]
        for cumulative_sums in sums
    ]
    assert verdicts == ["rounding", "wrong"]


BRANCH_GRAPH = """g (float[4] x, float threshold) => (float[4] y) {
    total = ReduceSum <keepdims = 0> (x)
    over = Greater (total, threshold)
    y = If (over) <then_branch = a () => (float[4] p) { p = Exp (x) }, else_branch = b () => (float[4] q) { q = Neg (x) }>
}"""


def test_a_branch_is_followed_unless_rounding_decides_it():
    x = draw_normal(4)
    verdicts = [
        check_graph_text(BRANCH_GRAPH, {"x": x, "threshold": f32(x.sum() + step)}, {"y": np.exp(x)})["verdict"]
        for step in (-1, 1, 0)
    ]
    assert verdicts == ["rounding", "wrong", "undecided"]
    assert "other branch" in check_graph_text(BRANCH_GRAPH, {"x": x, "threshold": f32(99)}, {"y": np.exp(x)})["cause"]


def test_a_local_function_is_judged():
    text = """g (float[9] x) => (float[9] y) { y = mine.Cube (x) }
        <domain: "mine", opset_import: ["": 21]> Cube (a) => (c) { b = Mul (a, a) c = Mul (a, b) }"""
    x = draw_normal(9)
    assert [check_graph_text(text, {"x": x}, {"y": y})["verdict"] for y in (x * x * x, x * x)] == ["rounding", "wrong"]


def test_an_unknown_op_leaves_only_dependent_outputs_undecided():
    text = "g (float[9] x) => (float[9] y, float[9] z) { y = mine.Odd (x) z = Exp (x) }"
    x = draw_normal(9)
    model = onnx.parser.parse_model(MODEL_HEADER + text)
    for z, verdict in (np.exp(x), "rounding"), (x, "wrong"):
        rows = studykit.check(model, {"x": x}, {"y": x, "z": z}).records()
        assert [(row["output"], row["verdict"]) for row in rows] == [("y", "undecided"), ("z", verdict)]
