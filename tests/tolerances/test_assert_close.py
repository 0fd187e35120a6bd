"""`Tolerances.assert_close`."""

import numpy as np
import pytest
from support import draw_normal

from studykit import InputError, Tolerances


def test_assert_close_names_the_failing_element_and_needs_a_covering_row(small_results, tmp_path):
    small_results.tolerances().export(tmp_path / "t.csv")
    table = Tolerances.load(tmp_path / "t.csv")
    (a, b) = (np.tanh(draw_normal(*shape)) for shape in ((8, 200), (200, 8)))
    exact, row_filter = a.astype(float) @ b, {"domain": "uniform(-1, 1)", "length": 200}
    table.assert_close(a @ b, exact, "MatMul", **row_filter)
    for value in (exact[2, 3] + 0.01, np.nan):
        actual = a @ b
        actual[2, 3] = value
        with pytest.raises(AssertionError, match=r"(?s)element \[2, 3\].*(ULP|NaN).*tolerance: atol.*false alarms"):
            table.assert_close(actual, exact, "MatMul", **row_filter)
    for op, keys in (
        ("Conv", row_filter),
        ("MatMul", row_filter | {"length": 10**5}),
        ("MatMul", row_filter | {"domain": "normal(5, 5)"}),
        ("MatMul", {}),
    ):
        with pytest.raises(InputError, match=r"no row covers|several domains"):
            table.assert_close(a @ b, exact, op, **keys)


def test_a_table_refuses_empty_tensors(small_results):
    with pytest.raises(InputError, match="no elements"):
        small_results.tolerances().assert_close(draw_normal(0), draw_normal(0), "Exp", domain="uniform(-10, 10)")
