"""The structure tests pass any degree of fusion, and see a fault in each of their own ways."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import draw_normal

import studykit
from studykit.diagnosis.residual import generate_groupings

BF16 = ml_dtypes.bfloat16


def normalize(x, residual, weight, store=lambda _, values: values):
    hidden = store(0, x + residual)
    mean_square = store(2, store(1, hidden * hidden).mean(-1, keepdims=True))
    return store(5, hidden * store(4, 1 / store(3, np.sqrt(mean_square + 1e-6)))) * weight


def run_kernel(inputs, enabled_sites):
    """Return the float32 result of `normalize` with `enabled_sites` rounded to the type of `inputs`."""

    def store(site, values):
        return values.astype(inputs[0].dtype).astype(np.float32) if site in enabled_sites else values

    return normalize(*(x.astype(np.float32) for x in inputs), store)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.sets(st.integers(0, 5)),
    st.sampled_from([np.float16, BF16]),
    st.sampled_from([1, 3, 40]),
    st.sampled_from([1, 1e-3]),
    st.booleans(),
)
def test_any_subset_of_rounding_sites_passes(enabled_sites, dtype, row_count, residual_scale, is_normalized):
    x = draw_normal(row_count, 96)
    x = 1.1 * x / x.std(-1, keepdims=True) if is_normalized else x
    inputs = [y.astype(dtype) for y in (x, residual_scale * draw_normal(row_count, 96, seed=1), draw_normal(96))]
    studykit.assert_rounding(run_kernel(inputs, enabled_sites).astype(dtype), normalize, *inputs, precision="unfused")


def add_noise_to_row(y):
    y[7] *= 1 + np.sign(draw_normal(256)) * 2.0**-7


def move_element(y):
    y[3, np.abs(np.frexp(y[3])[0]).argmax()] *= 1 - 2.0**-6


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [(add_noise_to_row, r"elements \[7, :\] err"), (move_element, r"1 element errs .* \[3, ")],
)
def test_a_local_fault_within_the_budget_is_located(corrupt, expected):
    inputs = [x.astype(BF16) for x in (draw_normal(16, 256), draw_normal(16, 256, seed=1), draw_normal(256))]
    output = run_kernel(inputs, ())
    corrupt(output)
    with pytest.raises(AssertionError, match=f"wrong.*{expected}"):
        studykit.assert_rounding(output.astype(BF16), normalize, *inputs, precision="unfused")


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3).map(tuple), st.data())
@settings(max_examples=30, derandomize=True, deadline=None)
def test_a_groups_sum_mask_and_region_agree(shape, data):
    values = draw_normal(*shape, dtype=float)
    for grouping in generate_groupings(shape):
        sums = grouping.sum_groups(values.ravel())
        index = data.draw(st.integers(0, sums.size - 1))
        ranges = grouping.get_region(index).ranges
        box = values[
            tuple(slice(None) if indices is None else slice(indices.start, indices.stop) for indices in ranges)
        ]
        assert box.sum() == pytest.approx(sums[index])
        assert values.ravel()[grouping.make_mask(np.arange(sums.size) == index)].sum() == pytest.approx(sums[index])


def test_rows_with_the_largest_shared_errors_are_not_compared_only_with_the_smallest():
    x = (np.maximum(draw_normal(64, 768), 0) / 4).astype(np.float16)
    row_max = x.max(-1, keepdims=True)
    total = np.exp(x - row_max).astype(np.float32).sum(-1, keepdims=True).astype(np.float16)
    output = x - (np.log(total) + row_max)
    studykit.assert_rounding(output, lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True)), x, precision="unfused")
