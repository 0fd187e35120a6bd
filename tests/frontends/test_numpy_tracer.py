"""The translation of numpy functions to ONNX graphs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import draw_normal

from studykit import InputError, assert_rounding


def test_booleans_integers_and_infinities_follow_numpy():
    x, u = np.float32([-np.inf, -1, 2, np.inf]), np.uint8([9, 200])
    for formula in lambda x: np.logaddexp(x, x), lambda x: ((x > 0) + (x > -2)) * np.float32(3):
        assert_rounding(formula(x), formula, x)
    assert_rounding((u & 15) - 8, lambda u: (u & 15) - 8, u)
    with pytest.raises(AssertionError):
        assert_rounding(np.float32([18, 400]), lambda u: (u + u).astype(np.float32), u)


def modify_through_view(x):
    """Return `2 * x` after an in-place addition to a view of it."""
    y = x * 2
    view = y[:2]
    view += 1
    return y


@pytest.mark.parametrize(
    "formula, expected_text",
    [
        (np.sort, "numpy's sort"),
        (lambda x: np.fft.rfft(x), "rfft"),
        (lambda x: np.sum(x, where=x > 0), "sum with these arguments"),
        (lambda x: x if x.max() > 0 else -x, "as a condition"),
        (lambda x: np.asarray(x), "np.asarray"),
        (lambda x: x[x.argmax()], "indices are computed"),
        (lambda x: x.tolist(), "tolist"),
        (lambda x: draw_normal(4), "does not come from its arguments"),
        (lambda x: x.ravel("K"), "lies in memory"),
        (modify_through_view, "in place"),
    ],
)
def test_an_untraceable_call_is_named(formula, expected_text):
    with pytest.raises(InputError, match=expected_text):
        assert_rounding(draw_normal(4), formula, draw_normal(4))


@given(st.tuples(*[st.slices(5) | st.integers(-3, 2) | st.none()] * 2), st.integers(-2, 2))
def test_data_movement_matches_numpy(index, shift):
    def rearrange_elements(x):
        """Return `x` rolled, indexed, flattened and padded."""
        return np.pad(np.roll(x, shift, 1)[index].ravel(), 1)

    x = draw_normal(3, 5)
    assert_rounding(rearrange_elements(x), rearrange_elements, x)
    with pytest.raises(AssertionError):
        assert_rounding(rearrange_elements(x) + 1, rearrange_elements, x)
