"""A tile has the exact values and error bounds of the same window of the full output."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import draw_normal, make_single_node_case

from studykit import Study
from studykit.arithmetic import ArithmeticModel
from studykit.bounds.oracle import Oracle
from studykit.case import Case, Node
from studykit.formats import compute_abs_difference
from studykit.generators.study_cases import StudyCaseGenerator
from studykit.graph.slicing import find_window_around, window_to_slices
from studykit.verdict import CaseJudge


def assert_tiles_agree(case, rng):
    """Assert that random tiles of `case` have the exact values and bounds of the full output."""
    oracle = Oracle(case, ArithmeticModel())
    full_result = oracle.baseline_bounds[0]
    for size in (1, 6) if full_result.exact.size else ():
        window = find_window_around(int(rng.integers(full_result.exact.size)), full_result.shape, size)
        tile_result = oracle.get_tile_oracle(0, window).baseline_bounds[0]
        index = window_to_slices(window)
        assert tile_result.shape == full_result.exact[index].shape, case.name
        difference = compute_abs_difference(tile_result.exact, full_result.exact[index])
        assert np.all(difference <= 1e-3 * full_result.bound[index]), (case.name, window)
        if oracle.graph_statistics.has_recurrence:
            # The propagated error is a deviation over 16 perturbed evaluations, which a tile samples again.
            assert np.all(tile_result.bound <= 3 * full_result.bound[index]), case.name
            assert np.all(full_result.bound[index] <= 3 * tile_result.bound), case.name
        else:
            # A single element may be a power of two, by which multiplication is exact.
            assert size == 1 or np.allclose(tile_result.bound, full_result.bound[index], rtol=1e-3), (case.name, window)


def test_each_ops_tiles_match_its_full_output():
    rng = np.random.default_rng(0)
    for case in StudyCaseGenerator(Study(ops="all", dtypes="float32", draws=1)):
        if case.domain.split(";")[0] not in ("special", "subnormal", "huge", "wide"):
            assert_tiles_agree(case, rng)


@given(st.integers(0, 10**6))
def test_a_graphs_tiles_match_its_full_output(seed):
    nodes = [
        Node("Conv", ["x", "w"], ["c"], {"pads": [1] * 4}),
        Node("Add", ["c", "x"], ["r"]),
        Node("MaxPool", ["r"], ["m"], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        Node("Reshape", ["m", "shape"], ["s"]),
        Node("Transpose", ["s"], ["t"], {"perm": [0, 2, 1]}),
        Node("Softmax", ["t"], ["y"]),
    ]
    constants = {"w": draw_normal(3, 3, 3, 3), "shape": np.array([2, 3, -1])}
    assert_tiles_agree(
        Case("graph", nodes, {"x": draw_normal(2, 3, 10, 12)}, ["y"], constants), np.random.default_rng(seed)
    )


def test_a_tile_contains_only_the_inputs_of_its_window():
    case = make_single_node_case("Conv", draw_normal(1, 4, 200, 200), draw_normal(16, 4, 3, 3))
    tile = Oracle(case, ArithmeticModel()).get_tile_oracle(0, (range(1), range(2, 4), range(50, 58), range(9, 17)))
    assert [x.shape for x in tile.case.inputs.values()] == [(1, 4, 10, 10), (2, 4, 3, 3)]


@settings(max_examples=60)
@given(st.integers(1, 3), st.integers(1, 2), st.integers(1, 4), st.integers(0, 2), st.integers(0, 2), st.data())
def test_conv_transpose_is_tiled_along_spatial_axes(stride, dilation, kernel_size, pad, output_padding, data):
    attrs = {
        "strides": [stride],
        "dilations": [dilation],
        "pads": [pad, 0],
        "output_padding": [min(output_padding, stride - 1)],
    }
    case = make_single_node_case("ConvTranspose", draw_normal(1, 2, 9), draw_normal(2, 3, kernel_size), **attrs)
    oracle = CaseJudge(case).get_oracle()
    start = data.draw(st.integers(0, oracle.baseline_bounds[0].shape[2] - 1))
    window = range(1), range(3), range(start, data.draw(st.integers(start + 1, oracle.baseline_bounds[0].shape[2])))
    np.testing.assert_allclose(
        oracle.get_tile_oracle(0, window).baseline_bounds[0].exact,
        oracle.baseline_bounds[0].exact[window_to_slices(window)],
        atol=1e-12,
    )
