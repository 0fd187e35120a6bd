"""The subset minimizer, with each of its strategies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from studykit.minimization import (
    generate_halves,
    generate_halves_and_complements,
    generate_single_removals,
    minimize_subset,
)

ITEMS = list(range(24))
REQUIRED_ITEMS = st.sets(st.sampled_from(ITEMS), min_size=1, max_size=5)


@pytest.mark.parametrize("strategy", [generate_single_removals, generate_halves_and_complements])
@given(required_items=REQUIRED_ITEMS)
def test_exactly_the_required_items_remain_in_order(strategy, required_items):
    assert minimize_subset(ITEMS, required_items.issubset, strategy) == sorted(required_items)


@given(required_item=st.sampled_from(ITEMS))
def test_halving_finds_one_required_item(required_item):
    assert minimize_subset(ITEMS, lambda subset: required_item in subset, generate_halves) == [required_item]


@pytest.mark.parametrize("strategy", [generate_halves, generate_single_removals, generate_halves_and_complements])
@given(required_items=REQUIRED_ITEMS)
def test_no_subset_is_tried_twice(strategy, required_items):
    tried_subsets = []

    def contains_required_items(subset):
        tried_subsets.append(tuple(subset))
        return required_items.issubset(subset)

    minimize_subset(ITEMS, contains_required_items, strategy)
    assert len(tried_subsets) == len(set(tried_subsets))


def test_single_removals_retain_the_later_of_two_sufficient_items():
    assert minimize_subset(ITEMS, lambda subset: 3 in subset or 17 in subset, generate_single_removals) == [17]
