"""Scatter reductions: any order of additions is accepted, and dropped updates are not."""

import numpy as np
import pytest
from support import draw_normal, judge_outputs, make_single_node_case

f32 = np.float32


def test_a_scatter_may_add_in_any_order_but_drop_no_update():
    updates, indices = draw_normal(600, 8), np.arange(600) * 7 % 10

    def judge_scatter_order(order):
        """Judge the result of adding the updates in `order`."""
        y = np.zeros((10, 8), f32)
        np.add.at(y, indices[order], updates[order])
        return judge_outputs(make_single_node_case("ScatterND", y * 0, indices[:, None], updates, reduction="add"), y)

    order = np.random.default_rng(0).permutation(600)
    assert judge_scatter_order(order).verdict == "rounding"
    assert judge_scatter_order(order[2:]).mechanism == "lost updates"


@pytest.mark.parametrize("count", [12, 75, 300])
def test_atomic_float16_additions_are_not_diagnosed_as_a_race(count):
    updates = draw_normal(count * 40, dtype=np.float16)
    indices = np.random.default_rng(0).integers(0, 40, count * 40)
    y = np.zeros(40, np.float16)
    order = np.random.default_rng(1).permutation(indices.size)
    np.add.at(y, indices[order], updates[order])
    case = make_single_node_case("ScatterElements", y * 0, indices, updates, reduction="add")
    assert judge_outputs(case, y).verdict == "inaccurate"
