"""Verdicts for GridSample at coordinates that rounding can move to a neighbouring element."""

import numpy as np
from support import draw_normal, judge_outputs, make_single_node_case

f32 = np.float32


def test_an_identity_grid_may_read_a_neighbour():
    x = np.zeros((1, 1, 1, 97), f32)
    x[..., ::2] = 1000 + draw_normal(49)
    grid_x = np.linspace(-1, 1, 97, dtype=f32)
    coordinates = (grid_x + f32(1)) / f32(2) * f32(96)
    y = np.interp(coordinates, np.arange(97), x.ravel()).astype(f32).reshape(x.shape)
    case = make_single_node_case("GridSample", x, np.stack([grid_x, 0 * grid_x], -1)[None, None], align_corners=1)
    assert judge_outputs(case, y).verdict in ("rounding", "undecided")
    assert judge_outputs(case, y[..., ::-1]).verdict == "wrong"
