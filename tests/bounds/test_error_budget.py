"""The error budget and the statistical thresholds, compared with sampled errors."""

import injected_faults
import numpy as np
import pytest
from support import draw_normal, make_single_node_case

from studykit.arithmetic import ArithmeticModel
from studykit.bounds.oracle import Oracle
from studykit.bounds.thresholds import BIASED_RMS, TIES_RMS, compute_bias_threshold, compute_rms_threshold
from studykit.case import Case, Node


@pytest.mark.parametrize("dtype, length", [(np.float32, 8), (np.float32, 2000), (np.float16, 8), (np.float16, 200)])
@pytest.mark.parametrize("low", [-1, 0])
def test_the_variance_of_a_sum_bounds_the_sampled_error(dtype, length, low):
    """The variance bounds the least accurate common order, within the margin that docs/method.md derives."""
    rng = np.random.default_rng(length)
    scales = np.exp2(rng.uniform(0, 1, (2000, 1)))  # so that the sums lie anywhere in their binade
    a = (rng.uniform(low, 1, (2000, length)) * scales).astype(dtype)
    b = rng.uniform(low, 1, length).astype(dtype)
    (expected,) = Oracle(make_single_node_case("MatMul", a, b), ArithmeticModel("native")).baseline_bounds
    ratios = {
        name: np.mean((sum_function(a * b) - expected.exact) ** 2 / expected.variance)
        for name, sum_function in injected_faults.CORRECT_SUMS.items()
    }
    assert max(ratios.values()) <= 1, ratios
    assert 1 / 4 < ratios["sequential"] < 0.7, ratios


def test_the_variance_of_a_formula_matches_the_sampled_error():
    x, y, z = np.abs(draw_normal(3, 20000)) + np.float32(0.1)
    nodes = [Node("Mul", ["x", "y"], ["p"]), Node("Add", ["p", "z"], ["s"]), Node("Mul", ["s", "x"], ["r"])]
    (expected,) = Oracle(Case("formula", nodes, {"x": x, "y": y, "z": z}, ["r"]), ArithmeticModel()).baseline_bounds
    error = (x * y + z) * x - expected.exact
    assert np.all(np.abs(error) <= expected.bound)
    assert np.mean(error**2 / expected.variance) == pytest.approx(3 / 8 / np.log(2), rel=0.1)


@pytest.mark.parametrize("count", [1, 4, 64])
def test_the_thresholds_meet_their_false_alarm_rate_at_full_variance(count):
    z = np.random.default_rng(count).normal(size=(100_000, count))
    rms = np.sqrt(np.mean(z * z, 1))
    assert np.mean(rms > compute_rms_threshold(count, False, 0.01) - TIES_RMS + 1) <= 0.01
    assert np.mean(np.abs(z.mean(1)) > rms * compute_bias_threshold(count, 1, 0.01)) <= 0.01
    assert compute_rms_threshold(1e12, True) == pytest.approx(BIASED_RMS, rel=1e-4)
