"""LSTM and GRU, against cells written here in numpy."""

import numpy as np
import pytest
from support import draw_normal, judge_outputs, make_single_node_case

from studykit.verdict import CaseJudge

f32 = np.float32
HIDDEN_SIZE = 12


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def make_recurrent_case(op, step_count, forget_bias=0.0, **attrs):
    """Return an LSTM or GRU case of `step_count` steps, with `forget_bias` added to the forget gate's bias."""
    gate_row_count = HIDDEN_SIZE * (4 if op == "LSTM" else 3)
    bias = draw_normal(1, 2 * gate_row_count) / 4
    bias[0, 2 * HIDDEN_SIZE : 3 * HIDDEN_SIZE] += forget_bias
    return make_single_node_case(
        op,
        draw_normal(step_count, 2, 5),
        draw_normal(1, gate_row_count, 5) / 3,
        draw_normal(1, gate_row_count, HIDDEN_SIZE) / 4,
        bias,
        hidden_size=HIDDEN_SIZE,
        **attrs,
    )


def compute_lstm(x, w, r, b, order="iofc", clip=np.inf, biases=2):
    """Return an LSTM's hidden states for the gate `order`, adding only the first `biases` of the two biases."""
    h = c = np.zeros((2, HIDDEN_SIZE), f32)
    outputs = []
    for step in x:
        total = step @ w[0].T + h @ r[0].T + b.reshape(2, -1)[:biases].sum(0)
        gates = dict(zip(order, np.split(np.clip(total, -clip, clip), 4, 1), strict=True))
        c = compute_sigmoid(gates["f"]) * c + compute_sigmoid(gates["i"]) * np.tanh(gates["c"])
        outputs.append(h := compute_sigmoid(gates["o"]) * np.tanh(c))
    return np.array(outputs)[:, None]


def compute_gru(x, w, r, b, linear_before_reset):
    """Return a GRU's hidden states, with the reset gate applied as `linear_before_reset` selects."""
    h, outputs = np.zeros((2, HIDDEN_SIZE), f32), []
    (wz, wr, wh) = np.split(w[0], 3)
    (rz, rr, rh) = np.split(r[0], 3)
    (bz, br, bh, cz, cr, ch) = np.split(b[0], 6)
    for step in x:
        z = compute_sigmoid(step @ wz.T + h @ rz.T + bz + cz)
        reset = compute_sigmoid(step @ wr.T + h @ rr.T + br + cr)
        recurrent_term = reset * (h @ rh.T + ch) if linear_before_reset else (reset * h) @ rh.T + ch
        outputs.append(h := (1 - z) * np.tanh(step @ wh.T + bh + recurrent_term) + z * h)
    return np.array(outputs)[:, None]


@pytest.mark.parametrize("forget_bias", [0, 3])
def test_the_budget_stays_tight_over_hundreds_of_steps(forget_bias):
    case = make_recurrent_case("LSTM", 400, forget_bias)
    y = compute_lstm(*case.inputs.values())
    assert judge_outputs(case, y).verdict == "rounding"
    bound = CaseJudge(case).get_oracle().baseline_bounds[0].bound
    assert np.median(bound[-50:]) < 3 * np.median(bound[50:100]) < 3e-5


def test_a_converged_state_is_rounding():
    case = make_recurrent_case("LSTM", 300, forget_bias=4)
    case.inputs["x0"][:] = case.inputs["x0"][0]
    assert judge_outputs(case, compute_lstm(*case.inputs.values())).verdict == "rounding"


def test_a_small_error_late_in_the_sequence_is_flagged():
    case = make_recurrent_case("LSTM", 120)
    y = compute_lstm(*case.inputs.values())
    y[110, 0, 1, 3] += 1e-4
    assert judge_outputs(case, y).verdict in ("wrong", "inaccurate")


@pytest.mark.parametrize(
    "attrs, fault, expected_text",
    [
        ({}, {"order": "ifco"}, "gate order ifco"),
        ({}, {"biases": 1}, "recurrent bias"),
        ({"clip": 0.5}, {}, "clip ignored"),
        ({"direction": "reverse"}, {}, "direction"),
    ],
)
def test_a_fault_is_named(attrs, fault, expected_text):
    case = make_recurrent_case("LSTM", 10, **attrs)
    result = judge_outputs(case, compute_lstm(*case.inputs.values(), **fault))
    assert result.verdict == "wrong", result.cause
    assert expected_text in result.cause


@pytest.mark.parametrize("linear_before_reset", [0, 1])
def test_the_wrong_linear_before_reset_is_named(linear_before_reset):
    case = make_recurrent_case("GRU", 10, linear_before_reset=linear_before_reset)
    correct, wrong = (
        judge_outputs(case, compute_gru(*case.inputs.values(), flag))
        for flag in (linear_before_reset, 1 - linear_before_reset)
    )
    assert (correct.verdict, wrong.verdict) == ("rounding", "wrong")
    assert "linear_before_reset" in wrong.cause
