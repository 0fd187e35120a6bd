"""A ULP error is displayed only where it measures accuracy."""

import numpy as np
import pytest
from support import draw_normal, make_single_node_case

import studykit
from studykit.reporting.error_measure import is_ulp_misleading
from studykit.results.row import ResultRow


def check_output(case, y):
    """Return the results of `check` on the output `y` of `case`."""
    return studykit.check(case.to_model(), case.inputs, {"y": y})


def test_a_product_that_cancels_shows_its_share_of_the_budget():
    a, b = draw_normal(16, 64), draw_normal(64, 16)
    results = check_output(make_single_node_case("MatMul", a, b), a @ b)
    for text in repr(results), repr(results.verdict()):
        assert "error/budget" in text
        assert "ULP error" not in text
    assert results.listed()[0]["max_ulp"] == results.verdict()["max_ulp"] > 1


def test_a_function_with_relative_accuracy_shows_its_ulp_error():
    x = draw_normal(64)
    results = check_output(make_single_node_case("Exp", x), np.nextafter(np.exp(x.astype(float)).astype(x.dtype), 99))
    assert "ULP error" in repr(results)
    assert "ULP error" in repr(results.verdict())


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({}, False),
        ({"flushed": 3}, True),
        ({"worst_actual": 0.0}, True),
        ({"worst_actual": 0.0, "verdict": "wrong"}, False),
        ({"cancels": True, "max_ulp": 0.5}, False),
        ({"cancels": None, "max_ulp": None}, False),
    ],
)
def test_ulp_misleads_where_the_worst_element_is_negligible(changes, expected):
    columns = {"verdict": "rounding", "max_ulp": 1e7, "cancels": False, "flushed": 0}
    worst_element = {"worst_actual": -2.3e-8, "worst_exact": -2.4e-8}
    assert is_ulp_misleading(ResultRow.from_items((columns | worst_element | changes).items())) == expected
