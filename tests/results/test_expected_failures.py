"""Case-name patterns in a list of expected failures."""

from hypothesis import given, settings
from hypothesis import strategies as st

from studykit.results.expected_failures import matches_pattern


@settings(derandomize=True, max_examples=200)
@given(st.text("a[]?!-/", max_size=6), st.text("a[]?", max_size=3), st.text("a[]?", max_size=3))
def test_only_a_star_is_special(start, middle, end):
    assert matches_pattern(f"{start}*{end}", start + middle + end)
    assert matches_pattern(start, start)
    assert matches_pattern(start + middle, start + end) == (middle == end)
