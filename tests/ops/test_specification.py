"""The oracle against ONNX's text, and against the node tests of old opsets."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import draw_normal, judge_outputs, make_single_node_case, skip_or_fail

import studykit
from studykit.case import Node

f32, f16 = np.float32, np.float16
FLOAT32_MAX = np.finfo(f32).max


def rename_outputs(case, *names):
    """Return the one-node `case` with the outputs `names`."""
    return replace(case, nodes=[replace(case.nodes[0], outputs=names)], outputs=names)


@pytest.mark.parametrize(
    "case",
    [
        make_single_node_case("Clip", f32([np.inf, -np.inf, 3]), f32(-1)),
        make_single_node_case("Clip", f32([np.inf, -np.inf, 3]), opset=6, min=-1.0),
    ],
)
def test_clip_without_a_maximum_may_keep_or_saturate_infinity(case):
    first_results = (FLOAT32_MAX, np.inf, 3)
    verdicts = [judge_outputs(case, f32([first_result, -1, 3])).verdict for first_result in first_results]
    assert verdicts == ["rounding", "rounding", "wrong"]


def test_resize_nearest_at_opset_10_may_take_either_neighbour():
    x = f32([[[[1, 2, 3, 4], [5, 6, 7, 8]]]])
    case = make_single_node_case("Resize", x, f32([1, 1, 0.6, 0.6]), opset=10, mode="nearest")
    assert [judge_outputs(case, f32([[[[1, n]]]])).verdict for n in (3, 2, 4)] == ["rounding", "rounding", "wrong"]


def test_quantize_divides_in_its_precision():
    x, scale = draw_normal(4000) * 900, f32(0.3713)
    float16_codes = np.rint(x.astype(f16) / f16(scale)).astype(np.int16)
    case = make_single_node_case("QuantizeLinear", x, scale, np.int16(0), opset=23, precision=10)
    assert judge_outputs(case, float16_codes).verdict == "rounding"
    assert judge_outputs(case, float16_codes + 9).verdict == "wrong"
    float32_case = make_single_node_case("QuantizeLinear", x, scale, np.int16(0), opset=23)
    assert judge_outputs(float32_case, float16_codes).verdict == "wrong"


@pytest.mark.parametrize("largest", [0, 1])
def test_unsorted_top_k_may_return_any_order(largest):
    x = draw_normal(3, 50)
    case = rename_outputs(make_single_node_case("TopK", x, np.array([7]), sorted=0, largest=largest), "v", "i")
    order = np.argsort(-x if largest else x)

    def judge_indices(indices):
        """Return the verdict when TopK returns `indices` and their values."""
        return judge_outputs(case, np.take_along_axis(x, indices, -1), indices).verdict

    verdicts = [judge_indices(indices) for indices in (order[:, :7], np.sort(order[:, :7]), order[:, 1:8])]
    assert verdicts == ["rounding", "rounding", "wrong"]


def test_slice_clamps_a_start_below_the_first_element():
    case = make_single_node_case("Slice", f32([5, 6, 7]), [-9], [-20], [0], [-1])
    assert [judge_outputs(case, f32(y)).verdict for y in ([5], [])] == ["rounding", "wrong"]


def test_one_hot_casts_float_indices_and_takes_a_depth_of_rank_one():
    case = make_single_node_case("OneHot", f32([1.7, -1, 3]), f32([3]), np.int32([4, 9]), axis=0)
    correct_output = np.int32([[4, 4, 4], [9, 4, 4], [4, 9, 4]])
    assert [judge_outputs(case, y).verdict for y in (correct_output, correct_output.T)] == ["rounding", "wrong"]


def test_integer_gemm_with_a_fractional_alpha_may_round_either_way():
    a, b = np.int32([[1, 2], [3, 5]]), np.int32([[1, 0], [2, 4]])
    case, exact = make_single_node_case("Gemm", a, b, alpha=0.5), 0.5 * (a @ b)
    results = (np.trunc(exact), np.ceil(exact), exact * 0, np.floor(exact) - 1)
    verdicts = [judge_outputs(case, y.astype(np.int32)).verdict for y in results]
    assert verdicts == ["rounding", "rounding", "wrong", "wrong"]


@pytest.mark.parametrize("opset, mask_dtype", [(7, f32), (7, bool), (10, bool)])
def test_an_old_dropout_mask_is_unspecified(opset, mask_dtype):
    x = draw_normal(5)
    case = rename_outputs(make_single_node_case("Dropout", x, opset=opset), "y", "mask")
    verdicts = {judge_outputs(case, x, np.full(5, fill, mask_dtype)).verdict for fill in (0, 1)}
    assert verdicts <= {"rounding", "undecided"}
    assert judge_outputs(case, x * 2, np.ones(5, mask_dtype)).verdict == "wrong"


def test_a_cast_to_int4_may_truncate_or_round():
    case = make_single_node_case("Cast", f32([2.5, -2.5, 2.2]), to=22)
    results = ([2, -2, 2], [3, -3, 2], [2, -2, 3], [1, -2, 2])
    verdicts = [judge_outputs(case, np.array(y).astype(ml_dtypes.int4)).verdict for y in results]
    assert verdicts == ["rounding", "rounding", "wrong", "wrong"]


def test_per_activation_batch_normalization_is_rounding():
    x = draw_normal(2, 3, 2, 2)
    (scale, bias, mean, var) = np.abs(draw_normal(4, 3, 2, 2))
    case = make_single_node_case("BatchNormalization", x, scale, bias, mean, var, opset=7, spatial=0)
    assert judge_outputs(case, (x - mean) / np.sqrt(var + f32(1e-5)) * scale + bias).verdict == "rounding"


@pytest.mark.parametrize(
    "op, extra_inputs", [("Relu", []), ("Clip", [f32(0), f32(2)]), ("Max", [f32(0)]), ("Min", [f32(1)])]
)
def test_nan_in_a_maximum_is_unspecified(op, extra_inputs):
    case = make_single_node_case(op, f32([np.nan, 1]), *extra_inputs)
    verdicts = [judge_outputs(case, f32(y)).verdict for y in ([np.nan, 1], [0, 1], [0, 2])]
    assert verdicts == ["rounding", "undecided", "wrong"]


def test_a_cast_out_of_range_may_overflow_or_be_removed():
    nodes = [Node("Cast", ["x0"], ["h"], {"to": 10}), Node("Cast", ["h"], ["y"], {"to": 1})]
    case = replace(make_single_node_case("Cast", f32([1e6, 1])), nodes=nodes)
    assert [judge_outputs(case, f32([y, 1])).verdict for y in (np.inf, 1e6, 5)] == ["rounding", "rounding", "wrong"]


FAULTY_TESTS_IN_1_6 = {  # docs/method.md gives the reasons
    "test_resize_upsample_sizes_nearest_ceil_half_pixel",
    "test_resize_upsample_sizes_nearest_floor_align_corners",
    "test_resize_upsample_sizes_nearest_round_prefer_ceil_asymmetric",
    "test_unique_not_sorted_without_axis",
}


# The releases' tests are of opsets up to 10, 11 and 12.
@pytest.mark.parametrize("release, faulty_tests", [("1.5.0", set()), ("1.6.0", FAULTY_TESTS_IN_1_6), ("1.7.0", set())])
@pytest.mark.slow
def test_only_known_faulty_node_tests_of_old_opsets_are_flagged(release, faulty_tests, tmp_path):
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-deps", "--only-binary", ":all:"]
    install += ["--python", sys.executable, "--python-version", "3.7", "--python-platform", "x86_64-manylinux2014"]
    if subprocess.run([*install, "--target", tmp_path, f"onnx=={release}"]).returncode:
        skip_or_fail(f"cannot install onnx {release}")
    rows = studykit.check(tmp_path / "onnx" / "backend" / "test" / "data" / "node", provider="recorded").records()
    flagged = {row["case"]: row["cause"] for row in rows if row["verdict"] in ("wrong", "inaccurate")}
    assert set(flagged) == {"test_roialign", *faulty_tests}, flagged  # its expected values have four decimals
    assert Counter(row["verdict"] for row in rows)["rounding"] > 0.75 * len(rows) > 200
