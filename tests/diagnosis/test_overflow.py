"""The diagnosis of intermediate overflow and underflow."""

import numpy as np
from support import draw_normal, judge_outputs, make_single_node_case

f32 = np.float32
f16 = np.float16


@np.errstate(all="ignore")
def test_overflow_and_underflow_are_named_and_flushing_is_accepted():
    def judge_naive_l2_norm(scale):
        """Judge an unscaled L2 norm of data multiplied by `scale`."""
        x = draw_normal(4, 9) * f32(scale)
        case = make_single_node_case("ReduceL2", x, np.array([1]))
        return judge_outputs(case, np.sqrt((x * x).sum(1, keepdims=True)))

    assert (judge_naive_l2_norm(1e25).verdict, judge_naive_l2_norm(1e25).mechanism) == ("inaccurate", "overflow")
    assert (judge_naive_l2_norm(1e-25).verdict, judge_naive_l2_norm(1e-25).mechanism) == ("inaccurate", "underflow")
    x = f32([-100, -90, 1, 89, np.inf, -np.inf, np.nan])
    flushed = judge_outputs(make_single_node_case("Exp", x), f32([0, 0, np.e, np.inf, np.inf, 0, np.nan]))
    assert flushed.verdict == "rounding"
    assert "2 subnormal results flushed" in flushed.cause
    assert judge_outputs(make_single_node_case("Log", f32([1e-40, 2])), f32([-np.inf, np.log(2)])).verdict == "rounding"
    for wrong_output in ([0, 0, np.e, np.inf, np.inf, 0, 1], [0, 0, np.nan, np.inf, np.inf, 0, np.nan]):
        assert judge_outputs(make_single_node_case("Exp", x), f32(wrong_output)).verdict == "wrong"


def test_an_infinity_at_the_edge_of_the_range_names_no_fault():
    x = draw_normal(32, 16).astype(f16)
    x[::8, 3] = np.finfo(f16).max
    case = make_single_node_case("ReduceL2", x, np.array([1]))
    with np.errstate(over="ignore"):
        y = np.sqrt(np.cumsum(x * x, -1)[:, -1:])
    assert "bfloat16" not in judge_outputs(case, y, precision="float16").cause


def test_an_output_equal_to_the_bias_is_diagnosed_as_variance_overflow():
    x, scale, bias = draw_normal(3, 16), np.ones(16, f32), draw_normal(16)
    x[0, 2] = x[1, 4] = x[1, 9] = np.finfo(f32).max
    centred = x[2] - x[2].mean()
    y = np.stack([bias, bias, centred / np.sqrt(np.mean(centred**2) + f32(1e-5)) + bias])
    row = judge_outputs(make_single_node_case("LayerNormalization", x, scale, bias), y)
    assert (row.verdict, row.mechanism) == ("inaccurate", "overflow")
