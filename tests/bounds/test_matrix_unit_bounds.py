"""tf32 operands, truncated sums and split sums are correct only if the arithmetic model allows them."""

import ml_dtypes
import numpy as np
import pytest
from reference_kernels import BFLOAT16, emulate_tensor_core, round_half_away, round_significand
from support import draw_normal, draw_positive, judge_outputs, make_single_node_case

import studykit
from studykit.case import Case, Node
from studykit.verdicts import FLAGGED

FLOAT8 = ml_dtypes.float8_e4m3fn


def make_widened_matmul_case(a, b, scale=None):
    """Return a float32 product of narrow `a` and `b`, through Cast, or with `scale` through DequantizeLinear."""
    if scale is None:
        nodes = [Node("Cast", ["a"], ["x"], {"to": 1}), Node("Cast", ["b"], ["w"], {"to": 1})]
        return Case("cast", [*nodes, Node("MatMul", ["x", "w"], ["y"])], {"a": a, "b": b}, ["y"])
    nodes = [Node("DequantizeLinear", [name, "s"], [name * 2]) for name in "ab"]
    nodes += [Node("Transpose", ["bb"], ["w"]), Node("MatMul", ["aa", "w"], ["y"])]
    return Case("dequantized", nodes, {"a": a, "b": b.T.copy()}, ["y"], {"s": np.array(scale, np.float32)})


@pytest.mark.parametrize("rounding", [np.rint, round_half_away, np.trunc])
@pytest.mark.parametrize("draw", [draw_normal, draw_positive, lambda *shape: np.full(shape, 0.7, np.float32)])
def test_tf32_is_correct_only_where_it_is_declared(rounding, draw):
    a, b = draw(24, 700), draw(700, 20)
    order = np.random.default_rng(0).permutation(700)
    y = emulate_tensor_core(
        round_significand(a, 11, rounding)[:, order], round_significand(b, 11, rounding)[order], 8
    ).astype(np.float32)
    case = make_single_node_case("MatMul", a, b)
    assert judge_outputs(case, y, precision="tf32", unit="any").verdict == "rounding"
    undeclared = judge_outputs(case, y, unit="any")
    assert (undeclared.verdict, undeclared.declaration) == ("inaccurate", "precision=tf32")


def test_tf32_widens_only_the_bounds_of_products():
    x = draw_normal(2000)
    case = make_single_node_case("Exp", x)
    y = np.exp(round_significand(x, 11)).astype(np.float32)
    assert judge_outputs(case, y, precision="tf32").verdict == "inaccurate"


def test_a_cause_names_the_matrix_unit_and_its_option():
    a, b = draw_normal(16, 256), draw_normal(256, 16)
    model = make_single_node_case("MatMul", a, b).to_model()
    y = emulate_tensor_core(round_significand(a, 11), round_significand(b, 11), 8).astype(np.float32)
    row = studykit.check(model, [a, b], [y], precision="tf32").verdict()
    assert row["cause"].startswith("Bit-identical to Hopper tensor cores, ")
    assert row["precision"] == "tf32"
    row = studykit.check(model, [a, b], [y]).verdict()
    assert "Hopper" in row["cause"]
    assert "--precision tf32" in row["cause"]
    assert row["declare"] == "precision=tf32"


@pytest.mark.parametrize("part_count", [1, 3])
def test_truncated_sums_are_correct_only_on_a_matrix_unit(part_count):
    a = draw_positive(12, 6000, dtype=np.float16)
    b = draw_positive(6000, 12, dtype=np.float16)
    partitions = np.array_split(np.arange(6000), part_count)
    y = sum(
        emulate_tensor_core(a[:, partition], b[partition], 8, 24, min_exponent=-14).astype(np.float32)
        for partition in partitions
    )
    assert judge_outputs(make_widened_matmul_case(a, b), y, unit="any").verdict == "rounding"
    assert judge_outputs(make_widened_matmul_case(a, b), y).verdict in FLAGGED
    # float32 operands cannot use a matrix unit, even if their values fit float16.
    case = make_single_node_case("MatMul", a.astype(np.float32), b.astype(np.float32))
    assert judge_outputs(case, y, unit="any").verdict in FLAGGED


def test_the_bias_of_truncated_sums_has_a_sign():
    a = draw_positive(12, 6000, dtype=np.float16)
    b = draw_positive(6000, 12, dtype=np.float16)
    mirrored = 2 * (a.astype(float) @ b.astype(float)) - emulate_tensor_core(a, b, 8, 24, min_exponent=-14)
    assert judge_outputs(make_widened_matmul_case(a, b), mirrored.astype(np.float32), unit="any").verdict in FLAGGED


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_fault_smaller_than_the_bias_is_still_found(is_shuffled):
    a = draw_positive(16, 16384, dtype=np.float16)
    b = draw_positive(16384, 16, dtype=np.float16)
    term_indices = np.random.default_rng(0).permutation(16383) if is_shuffled else np.arange(16383)
    case = make_widened_matmul_case(a, b)
    y = emulate_tensor_core(a[:, term_indices], b[term_indices], min_exponent=-14).astype(np.float32)
    result = judge_outputs(case, y, unit="any")
    assert (result.verdict, result.mechanism) == ("wrong", "tail")


@pytest.mark.parametrize("count, verdict", [(512, "rounding"), (16384, "inaccurate")])
@pytest.mark.parametrize("scale", [0.25, 0.3])
def test_float8_through_dequantize_may_use_a_matrix_unit(count, verdict, scale):
    a, b = draw_positive(8, count, dtype=FLOAT8), draw_positive(count, 8, dtype=FLOAT8)
    y = (emulate_tensor_core(a, b, 32, 13, 14, min_exponent=-6) * float(np.float32(scale)) ** 2).astype(np.float32)
    result = judge_outputs(make_widened_matmul_case(a, b, scale), y, unit="any")
    assert result.verdict == verdict
    assert "Hopper" in result.cause or "matrix unit" in result.cause


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_split_sums_may_be_stored_in_the_tensors_type(dtype):
    a, b = draw_normal(16, 4096, dtype=dtype), draw_normal(4096, 16, dtype=dtype)
    y = np.zeros((16, 16), dtype)
    for partition in np.split(np.arange(4096), 8):
        y = y + (a[:, partition].astype(float) @ b[partition].astype(float)).astype(dtype)
    result = judge_outputs(make_single_node_case("MatMul", a, b), y, unit="any")
    assert (result.verdict, result.mechanism) == ("rounding", "split")
    assert judge_outputs(make_single_node_case("MatMul", a, b), y).verdict in FLAGGED


@pytest.mark.parametrize("draw", [draw_normal, draw_positive])
@pytest.mark.parametrize("start, stop, multiplicity", [(2032, 2048, 0), (1024, 1056, 0), (640, 648, 2)])
def test_a_range_of_terms_that_is_dropped_or_doubled_is_wrong(draw, start, stop, multiplicity):
    a, b = draw(32, 2048, dtype=np.float16), draw(2048, 32, dtype=np.float16)
    weights = np.ones(2048)
    weights[start:stop] = multiplicity
    case = make_single_node_case("MatMul", a, b)
    result = judge_outputs(case, ((a * weights) @ b.astype(float)).astype(np.float16), unit="any")
    assert (result.verdict, result.declaration) == ("wrong", None)
    assert draw is draw_positive or f"terms {start} to {stop - 1}" in result.cause


def test_a_missing_bias_is_wrong_despite_the_split_sum_bound():
    a, b, c = (
        draw(*shape, dtype=BFLOAT16)
        for draw, shape in ((draw_positive, (32, 2048)), (draw_positive, (2048, 32)), (draw_normal, (32,)))
    )
    y = (a.astype(float) @ b.astype(float)).astype(BFLOAT16)
    assert judge_outputs(make_single_node_case("Gemm", a, b, c), y, unit="any").verdict == "wrong"


def test_a_matrix_unit_scales_after_rounding_its_operands():
    a, b = np.full((8, 512), 0.1, np.float32), np.full((512, 8), 0.1, np.float32)
    y = np.float32(0.3) * emulate_tensor_core(round_significand(a, 11), round_significand(b, 11), 8).astype(np.float32)
    case = make_single_node_case("Gemm", a, b, alpha=0.3)
    assert judge_outputs(case, y, precision="tf32", unit="any").verdict == "rounding"


def test_an_undeclared_matrix_unit_is_named():
    a = draw_positive(12, 6000, dtype=np.float16)
    b = draw_positive(6000, 12, dtype=np.float16)
    case = make_widened_matmul_case(a, b)
    result = judge_outputs(case, emulate_tensor_core(a, b, 4, 23, min_exponent=-14).astype(np.float32), unit="hopper")
    assert (result.verdict, result.declaration) == ("inaccurate", "unit=volta")
