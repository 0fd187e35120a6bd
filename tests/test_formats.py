"""Rounding modes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from studykit.formats import FORMATS, RoundingMode, round_to_precision


@given(st.floats(-1e4, 1e4, width=32), st.sampled_from(["tf32", "float16", "bfloat16"]))
def test_rounding_modes_are_ordered_by_magnitude(x, name):
    nearest, away, truncated = (float(round_to_precision(np.array(x), FORMATS[name], mode)) for mode in RoundingMode)
    assert abs(truncated) <= abs(x)
    assert abs(away - x) == abs(nearest - x)
    assert abs(away) >= abs(nearest) >= abs(truncated)
