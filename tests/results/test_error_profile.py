"""Error profiles: their envelopes, and the extrapolation of their tails."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from studykit.arithmetic.arithmetic_model import ArithmeticModel
from studykit.arithmetic.real_kernels import KernelEmulation, KernelStyle
from studykit.arithmetic.value import Value
from studykit.bounds.expectation import Expectation
from studykit.bounds.kernel_errors import KernelErrors
from studykit.preferred_numbers import round_up_to_two_digits
from studykit.results.error_profile import merge_profiles, summarize_kernel_errors
from studykit.results.fit_target import FitTarget


def summarize(errors, exact=None, deviations=None):
    """Return the profile of one kernel's `errors`; by default the results and their deviations are all 1."""
    exact, deviations = (np.ones(errors.shape) if array is None else array for array in (exact, deviations))
    expected = Expectation(np.dtype(np.float32), exact, 100 * deviations, deviations**2)
    return summarize_kernel_errors(KernelErrors(expected, (), (), [np.abs(errors)]))


@pytest.mark.parametrize(
    "distribution", [stats.norm(), stats.laplace(), stats.uniform(-1, 2)], ids=lambda d: d.dist.name
)
def test_the_extrapolated_quantile_is_near_the_true_one(distribution):
    quantiles = [summarize(distribution.rvs(8192, seed)).compute_score_quantile(1e-7) for seed in range(20)]
    assert 0.95 < np.median(quantiles) / distribution.isf(1e-7 / 2) < 1.35


def test_a_small_sample_does_not_undercut_the_variance_model():
    assert summarize(np.full(20, 1e-3)).compute_score_quantile(1e-6) == pytest.approx(stats.norm.isf(1e-6 / 2))


def test_merged_profiles_have_the_tail_of_their_union():
    errors = np.random.default_rng(0).normal(size=(3, 1000))
    merged, whole = merge_profiles(list(map(summarize, errors))), summarize(errors)
    assert merged.compute_envelope_factor(1e-8) == pytest.approx(whole.compute_envelope_factor(1e-8))


@given(st.integers(0, 1000), st.floats(0, 10))
def test_a_line_above_the_envelope_covers_every_deviation(seed, slope):
    exact, deviations = np.exp(np.random.default_rng(seed).normal(0, 2, (2, 200)))
    magnitudes, envelope = summarize(deviations, exact, deviations).deviation.reshape(-1, 2).T
    intercept = max(np.max(envelope - slope * magnitudes), 0)
    assert np.all(deviations <= (intercept + slope * exact) * (1 + 1e-9))


@pytest.mark.parametrize("count", [1, 4, 100, 10_000])
def test_the_variance_ratio_is_a_chi_squared_quantile(count):
    expected = stats.chi2.isf(1e-3 / 4, count) / count
    assert FitTarget().compute_variance_ratio(count) == pytest.approx(expected, rel=0.06)


@given(st.floats(1e-300, 1e299))
def test_rounding_up_to_two_digits_adds_at_most_a_tenth(value):
    rounded = round_up_to_two_digits(value)
    assert value * (1 - 1e-11) <= rounded <= 1.1 * value
    assert float(f"{rounded:.2g}") == rounded


def test_a_sampled_product_keeps_the_bias_of_its_largest_16_bit_sums():
    a, b = np.random.default_rng(0).normal(size=(2, 2, 64, 1024)).astype(np.float16).astype(np.float64)
    a[1, 3], b[1, 5] = 0.5, 1
    a[1, 3, 0] = 2048  # a float16 accumulator of this size absorbs every later term
    arithmetic = KernelEmulation(ArithmeticModel(precision="native"), KernelStyle(), 0, max_emulated_work=0)
    arithmetic.begin_node(np.dtype(np.float16), "MatMul")
    product = arithmetic.dot(Value(arithmetic, a), Value(arithmetic, b.mT))
    assert product.data[1, 3, 5] == 2048
