"""Injected faults are flagged, and the cause identifies each one that is in the fault catalogue."""

import injected_faults
import ml_dtypes
import numpy as np
import pytest
from equivalent_cases import collect_verdicts
from reference_kernels import compute_softmax
from support import draw_normal, draw_uniform, judge_outputs, make_single_node_case

from studykit.case import Case, Node
from studykit.verdicts import FLAGGED

f32 = np.float32
f16 = np.float16
bf16 = ml_dtypes.bfloat16
EXPECTED_CAUSES = [
    ("BatchNormalization", "wrong axis", "wrong", "along the last axis (3) instead of axis 1"),
    ("BatchNormalization", "vector index", "wrong", "indexed by the vector of 2 channels"),
    ("BatchNormalization", "first lane", "wrong", "first one's value of the scale"),
    ("BatchNormalization", "stale epsilon", "wrong", "stale epsilon of 0.1 instead of 0.01"),
    ("BatchNormalization", "epsilon ignored", "wrong", "attribute epsilon ignored"),
    ("Conv", "bias along the width", "wrong", "the bias applied along the last axis"),
    ("AveragePool", "padding counted", "wrong", "counts the padding"),
    ("MatMul", "dropped tail", "wrong", "drops its last element"),
    ("MatMul", "tf32 inputs", "inaccurate", "truncated to"),
    ("MatMul", "bfloat16 inputs", "inaccurate", "rounded to bfloat16"),
    ("MatMul", "float16 accumulator", "inaccurate", "float16 accumulator"),
    ("LayerNormalization", "n - 1", "wrong", "n − 1"),
    ("Softmax", "wrong axis", "wrong", "along axis 0"),
    ("Gelu", "tanh form", "wrong", "tanh form"),
    ("Exp", "last output unwritten", "wrong", "at the tail of the tensor"),
]


@pytest.mark.parametrize("op, kernel, verdict, expected_text", EXPECTED_CAUSES)
def test_each_injected_fault_gets_its_cause(op, kernel, verdict, expected_text):
    case, output = next(
        (trial_case, y)
        for trial_case, name, y, _, _ in injected_faults.generate_trials(3, "float32")
        if (trial_case.op, name) == (op, kernel)
    )
    result = judge_outputs(case, output)
    assert result.verdict == verdict, result.cause
    assert expected_text in result.cause


def test_an_unlisted_fault_is_described_and_not_named():
    x = draw_normal(8, 64)
    y = np.tanh(x)
    y[3] += 0.25
    result = judge_outputs(make_single_node_case("Tanh", x), y)
    assert result.verdict == "wrong"
    assert "all at index 3 of axis 0" in result.cause
    assert "matches" not in result.cause


def test_integer_wrap_around_is_named():
    x = draw_normal(200) * 200
    case = make_single_node_case("QuantizeLinear", x, f32(1), np.int8(0))
    result = judge_outputs(case, np.rint(x).astype(np.int64).astype(np.int8))
    assert result.verdict == "wrong"
    assert "wrap around" in result.cause


@pytest.mark.parametrize("dtype", [f32, f16])
@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_other_padding_is_wrong(mode, dtype):
    x = (100 + draw_normal(1, 4, 12, 12)).astype(dtype)
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)], mode)
    y = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)).mean((-1, -2)).astype(dtype)
    assert collect_verdicts(make_single_node_case("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4), y) == {"wrong"}


@pytest.mark.parametrize("dtype, factor", [(f32, 1.0005), (f32, 1.008), (f32, 8), (f16, 1.008), (f16, 0.7)])
def test_a_wrong_attention_scale_is_wrong(dtype, factor):
    q, k, v = (draw_normal(2, *shape, dtype=dtype, seed=i) for i, shape in enumerate([(24, 64), (64, 40), (40, 64)]))
    nodes = [
        Node("MatMul", ["q", "k"], ["s"]),
        Node("Mul", ["s", "scale"], ["t"]),
        Node("Softmax", ["t"], ["p"]),
        Node("MatMul", ["p", "v"], ["y"]),
    ]
    case = Case("attention", nodes, {"q": q, "k": k, "v": v}, ["y"], {"scale": np.array(0.125, dtype)})

    def compute_attention(scale):
        """Return the attention output with `scale`, computed in float32."""
        return (compute_softmax(q.astype(f32) @ k.astype(f32) * f32(scale)) @ v.astype(f32)).astype(dtype)

    assert collect_verdicts(case, compute_attention(0.125)) == {"rounding"}
    assert collect_verdicts(case, compute_attention(0.125 * factor)) == {"wrong"}


@pytest.mark.parametrize("epsilon, spread", [(1e-5, 1), (1e-3, 1), (1e-5, 0.05), (1e-2, 3)])
def test_epsilon_outside_the_root_is_wrong(epsilon, spread):
    x = draw_normal(16, 64) * draw_uniform(0.5, 2, 16, 1) * f32(spread)
    y = x / (np.sqrt((x * x).mean(-1, keepdims=True)) + f32(epsilon))
    case = make_single_node_case("RMSNormalization", x, np.ones(64, f32), opset=23, epsilon=epsilon)
    assert collect_verdicts(case, y) == {"wrong"}
    nodes = [
        Node("Mul", ["x", "x"], ["s"]),
        Node("ReduceMean", ["s", "axes"], ["m"]),
        Node("Add", ["m", "epsilon"], ["e"]),
        Node("Sqrt", ["e"], ["r"]),
        Node("Div", ["x", "r"], ["y"]),
    ]
    constants = {"axes": np.array([-1]), "epsilon": np.array(epsilon, f32)}
    assert collect_verdicts(Case("decomposed", nodes, {"x": x}, ["y"], constants), y) == {"wrong"}


@pytest.mark.parametrize("row_count", [2, 40, 900])
def test_size_does_not_change_a_verdict_or_its_cause(row_count):
    a, b, c = draw_normal(row_count, 300), draw_normal(300, 300), draw_normal(300)
    case = make_single_node_case("Gemm", a, b, c)
    expected = {
        "": a @ b + c,
        "tail": a[:, :-1] @ b[:-1] + c,
        "lane": a @ b + c[0],
        "bfloat16 inputs": a @ b.astype(bf16).astype(f32) + c,
    }
    assert [judge_outputs(case, y).mechanism for y in list(expected.values())[1:]] == list(expected)[1:]
    assert judge_outputs(case, expected[""]).verdict == "rounding"


@pytest.mark.parametrize("offset", [-100, 0, 95, 200])
def test_an_input_offset_does_not_hide_a_softmax_fault(offset):
    x = draw_normal(4, 100) + f32(offset)
    y = compute_softmax(x.astype(float))
    noisy = (y * (1 + 0.03 * draw_normal(4, 100, seed=1))).astype(f32)
    case = make_single_node_case("Softmax", x)
    assert [judge_outputs(case, output.astype(f32)).verdict for output in (y, y[::-1])] == ["rounding", "wrong"]
    assert judge_outputs(case, noisy).verdict in FLAGGED


def test_a_small_bias_that_is_left_out_or_reversed_is_wrong():
    a, b, c = draw_normal(16, 256), draw_normal(256, 32), draw_normal(32) / 50
    case = Case(
        "biased", [Node("MatMul", ["a", "b"], ["p"]), Node("Add", ["p", "c"], ["y"])], {"a": a}, ["y"], {"b": b, "c": c}
    )
    assert collect_verdicts(case, a @ b) == collect_verdicts(case, a @ b + c[::-1]) == {"wrong"}
