"""Sums are accepted in any order, and flagged if a term is dropped or the result is scaled."""

import injected_faults
import numpy as np
import pytest
from equivalent_cases import collect_verdicts
from hypothesis import given
from hypothesis import strategies as st
from support import draw_normal, draw_uniform, judge_outputs, make_single_node_case

import studykit
from studykit.case import Case, Node
from studykit.verdicts import FLAGGED

f32 = np.float32
f16 = np.float16


@pytest.mark.parametrize(
    "x", [np.full(20000, 0.1), np.linspace(-1, 1.01, 4000), np.sort(draw_normal(4000)), np.tile([1e3, -999.9], 999)]
)
def test_structured_sums_are_rounding_in_any_order(x):
    x = x.astype(f32)[None]
    for sum_function in (
        *injected_faults.CORRECT_SUMS.values(),
        lambda terms: injected_faults.sum_sequentially(np.sort(terms)),
    ):
        case = make_single_node_case("ReduceSum", x, keepdims=0)
        assert judge_outputs(case, sum_function(x)[0]).verdict == "rounding"


@given(st.integers(0, 10**6), st.integers(1, 300), st.sampled_from([-1, 0]), st.sampled_from([1e-3, 1, 1e6]))
def test_any_permutation_of_a_dot_product_is_rounding(seed, length, low, scale):
    rng = np.random.default_rng(seed)
    a, b = (rng.uniform(low, 1, shape).astype(f32) * f32(scale) for shape in ((3, length), (length, 4)))
    y = injected_faults.sum_sequentially((a[:, None] * b.T)[..., rng.permutation(length)])
    assert judge_outputs(make_single_node_case("MatMul", a, b), y).verdict == "rounding"


@pytest.mark.parametrize("low, row_count", [(-1, 1), (-1, 8), (0, 8)])
def test_a_long_sum_without_its_first_term_is_wrong(low, row_count):
    x = draw_uniform(low, 1, row_count, 131072)
    x[:, 0] += np.sign(x[:, 0]) / 4
    case = make_single_node_case("ReduceSum", x, np.array([1]), keepdims=0)
    assert collect_verdicts(case, x[:, 1:].sum(1)) == {"wrong"}
    assert collect_verdicts(case, injected_faults.sum_sequentially(x)) == {"rounding"}
    assert collect_verdicts(case, x.sum(1)) == {"rounding"}


@pytest.mark.parametrize("length", [5000, 8192])
@pytest.mark.parametrize("sum_function", [injected_faults.sum_sequentially, injected_faults.sum_pairwise])
def test_a_float16_sum_times_1_4_is_flagged(sum_function, length):
    x = draw_uniform(0, 1, 4, length, dtype=f16)
    case = make_single_node_case("ReduceSum", x, np.array([1]), keepdims=0)
    stagnates_at_half = sum_function is injected_faults.sum_sequentially and length == 8192
    expected_verdict = "inaccurate" if stagnates_at_half else "rounding"
    assert collect_verdicts(case, sum_function(x), precision="float16") == {expected_verdict}
    assert collect_verdicts(case, sum_function(x) * f16(1.4), precision="float16") <= set(FLAGGED)


def test_one_error_shared_by_every_term_of_a_sum_is_not_flagged():
    x = draw_uniform(0, 1, 16, 3000)
    nodes = [
        Node("ReduceMean", ["x", "axes"], ["m"]),
        Node("Sub", ["x", "m"], ["c"]),
        Node("ReduceSum", ["c", "axes"], ["y"]),
    ]
    centred = x - (injected_faults.sum_in_lanes(x, 3) / f32(3000))[:, None]
    case = Case("centred", nodes, {"x": x}, ["y"], {"axes": np.array([1])})
    assert judge_outputs(case, injected_faults.sum_in_lanes(centred)[:, None]).verdict not in FLAGGED


def test_a_sorted_order_is_accepted_only_bit_for_bit():
    x = draw_normal(6, 5000)
    case = make_single_node_case("ReduceSum", x, np.array([1]), keepdims=0)
    y = injected_faults.sum_sequentially(np.sort(x))
    assert "Bit-identical" in judge_outputs(case, y).cause
    assert judge_outputs(case, y[::-1] - x.sum(1)[::-1] + x.sum(1)).verdict in FLAGGED


def test_a_dropped_term_of_an_exact_sum_is_wrong():
    case = make_single_node_case("ReduceSum", np.ones(131072, f32), keepdims=0)
    assert [judge_outputs(case, f32(y)).verdict for y in (131072, 131071)] == ["rounding", "wrong"]


def test_a_nonzero_sum_of_no_terms_is_wrong():
    case = make_single_node_case("MatMul", draw_normal(4, 0), draw_normal(0, 3))
    assert studykit.check(case.to_model(), case.inputs, {"y": draw_normal(4, 3)}).verdict()["verdict"] == "wrong"
