"""Error summaries and their merging."""

import numpy as np
import pytest

import studykit
from studykit.results import summary


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_summaries_merge_and_bound_their_tensors(dtype):
    rng = np.random.default_rng(0)
    exact = rng.normal(size=4000) * 10.0 ** rng.integers(-6, 3, 4000)
    actual = (exact * (1 + rng.normal(size=4000) * 0.01) + 1e-5).astype(dtype)

    def summarize_slice(element_slice):
        """Return the error summary of the elements in `element_slice`."""
        return summary.summarize_errors(
            actual[element_slice],
            actual[element_slice].astype(float),
            exact[element_slice],
            np.zeros(4000)[element_slice],
        )

    full_summary = summarize_slice(slice(None))
    merged = summary.merge_summaries([summarize_slice(slice(0, 1500)), summarize_slice(slice(1500, None))])
    for key in ("elements", "max_ulp", "histogram", "binades", "binade_count", "binade_ulp", "envelope"):
        assert np.array_equal(getattr(full_summary, key), getattr(merged, key)), key
    expected = exact.astype(dtype).astype(float)
    for rtol in (0, 0.003, 0.02, 1):
        required_atol = np.max(np.abs(actual - expected) - rtol * np.abs(expected))
        assert required_atol <= np.max(full_summary.envelope[1::2] - rtol * full_summary.envelope[0::2])
    distances = studykit.ulp_distance(actual, exact.astype(dtype))
    histogram_quantile = summary.compute_histogram_quantile(full_summary.histogram, 0.99)
    assert np.quantile(distances, 0.99) <= histogram_quantile <= 1.3 * np.quantile(distances, 0.991)
