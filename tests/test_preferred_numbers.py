"""Rounding up to preferred numbers."""

from hypothesis import given
from hypothesis import strategies as st

from studykit.preferred_numbers import round_up_preferred


@given(st.floats(1e-40, 1e40))
def test_preferred_number_rounding_is_upward_small_and_idempotent(value):
    assert value * (1 - 1e-9) <= round_up_preferred(value) <= value * 1.34
    assert round_up_preferred(round_up_preferred(value)) == round_up_preferred(value)
