"""`tolerance`, which derives a tolerance without running a provider."""

import ml_dtypes
import numpy as np
import pytest
from reference_kernels import compute_softmax
from support import draw_normal, run_cli, run_cli_json

from studykit import InputError, tolerance
from studykit.formats import round_to_dtype
from studykit.generators.reduction_configs import has_reduction_length
from studykit.ops import OPS

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


def compute_max_error_ratio(derived_tolerance, y, exact):
    """Return the largest error of `y` from the rounded `exact`, divided by `derived_tolerance`."""
    expected = round_to_dtype(exact, y.dtype).astype(float)
    return np.max(
        np.abs(y.astype(float) - expected) / (derived_tolerance.atol + derived_tolerance.rtol * np.abs(expected))
    )


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("length, low", [(16, -1), (700, -1), (700, 0)])
def test_a_tolerance_admits_a_large_sample_of_the_worst_order(dtype, length, low):
    rng = np.random.default_rng(length)
    a, b = (rng.uniform(low, 1, shape).astype(dtype).astype(np.float32) for shape in ((500, length), (length, 500)))
    y = np.zeros((500, 500), np.float32)
    for k in range(length):
        without_last_term, y = y, y + a[:, k, None] * b[k]
    exact = a.astype(float) @ b
    derived_tolerance = tolerance("MatMul", dtype, length=length, domain=f"uniform({low}, 1)")
    assert 1 / 8 < compute_max_error_ratio(derived_tolerance, y.astype(dtype), exact) <= 1
    assert compute_max_error_ratio(derived_tolerance, without_last_term.astype(dtype), exact) > 1


def test_a_tolerance_admits_the_erf_gelu_in_the_tails():
    from studykit.arithmetic.math_functions import erf

    x = np.linspace(-6, 6, 200_000, dtype=np.float32)
    y = 0.5 * x * (1 + erf(x.astype(float) / np.sqrt(2)).astype(np.float32))
    exact = 0.5 * x * erf(-x.astype(float) / np.sqrt(2), complement=True)
    assert compute_max_error_ratio(tolerance("Gelu", "float32", domain="normal(0, 1)"), y, exact) <= 1


@pytest.mark.parametrize("op", [name for name in OPS if has_reduction_length(name)])
def test_every_reducing_op_has_a_tolerance_for_a_length(op):
    dtype = {"MatMulInteger": "int32", "QLinearMatMul": "int8"}.get(op, "float32")
    derived_tolerance = tolerance(op, dtype, length=333)
    assert derived_tolerance.length == 333
    assert derived_tolerance.dtype == dtype
    assert derived_tolerance.precision == "float32"
    assert derived_tolerance.rtol < 1e-4
    assert derived_tolerance.atol <= (1e-3 if dtype == "float32" else 1)


@pytest.mark.parametrize("domain", ["uniform(20, 30)", "uniform(-40, -30)"])
def test_results_that_all_overflow_or_underflow_give_no_tolerance(domain):
    derived_tolerance = tolerance("Exp", "float16", domain=domain)
    assert derived_tolerance.atol is None
    assert "no tolerance" in repr(derived_tolerance)


def test_tolerance_depends_on_precision_and_matches_the_cli():
    float32_tolerance, float16_tolerance = (
        tolerance("MatMul", "float16", length=4096, precision=precision) for precision in (None, "float16")
    )
    assert float32_tolerance.atol < 0.005
    assert float16_tolerance.atol > 100 * float32_tolerance.atol
    (row,) = run_cli_json("tolerance", "matmul", "float16", "--length", 4096, expected_status=0)
    assert (row["atol"], row["size"]) == (float32_tolerance.atol, "K <= 4096")
    assert "tail" in row["caught"]
    process = run_cli(
        "tolerance",
        "ReduceSum",
        "--dtype",
        "bfloat16",
        "--length",
        11008,
        "--precision",
        "bfloat16",
        "--algorithm",
        "sequential",
        "--domain",
        "uniform(0, 1)",
    )
    assert process.returncode == 1
    assert "zeros would pass" in process.stdout
    for arguments in ("MatMul --length 0", "LSTM --length 999", "Exp int32", "Nothing"):
        assert run_cli("tolerance", *arguments.split()).returncode == 2


def compute_swiglu(gate, up):
    """Return the gated activation of `gate` and `up`, in their type."""
    return gate / (1 + np.exp(-gate)) * up


@pytest.fixture(scope="module")
def attention():
    """(The tolerance of bfloat16 attention over 1,024 keys, a flash kernel's output, the exact one)."""
    query, key, value = (
        draw_normal(rows, 64, seed=seed).astype(DTYPES[2]) for seed, rows in enumerate((64, 1024, 1024))
    )
    scores = query.astype(float) @ key.astype(float).T / 8
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    y = weights.astype(DTYPES[2]).astype(float) @ value.astype(float) / weights.sum(-1, keepdims=True)
    return tolerance("Attention", "bfloat16"), y.astype(DTYPES[2]), compute_softmax(scores) @ value.astype(float)


def test_attention_in_bfloat16_is_tighter_than_a_guess(attention):
    derived_tolerance, y, exact = attention
    derived_tolerance.assert_close(y, exact)
    assert compute_max_error_ratio(derived_tolerance, y, exact) > 1 / 5
    with pytest.raises(AssertionError, match="relative RMS error"):
        derived_tolerance.assert_close((1.01 * exact).astype(y.dtype), exact)


@pytest.mark.parametrize(
    "atol, rtol, expected_rating",
    [(1e-7, 1e-3, "too tight"), (1e-5, 1.6e-2, "too tight"), (1e-2, 1e-2, "too loose"), (2e-3, 1.6e-2, "about right")],
)
def test_a_grade_agrees_with_a_real_kernel(attention, atol, rtol, expected_rating):
    derived_tolerance, y, exact = attention
    grade = derived_tolerance.grade(atol, rtol)
    assert grade.rating == expected_rating
    assert np.allclose(y.astype(float), exact, rtol, atol) == (grade.failed_count == 0)
    assert ("5% scale" in grade.passing_faults) == (expected_rating == "too loose")


def test_the_command_grades_and_plots(tmp_path):
    process = run_cli("tolerance", "Exp", "--rtol", "0.1", "--plot", "grade.png", cwd=tmp_path)
    assert process.returncode == 1
    assert "too loose" in process.stdout
    assert "fault: 5% scale" in process.stdout
    assert (tmp_path / "grade.png").read_bytes().startswith(b"\x89PNG")


def test_a_formula_has_a_row_for_each_degree_of_fusion():
    gate, up = (draw_normal(8, 256, seed=seed).astype(np.float16) for seed in range(2))
    exact, unfused_output = compute_swiglu(gate.astype(float), up.astype(float)), compute_swiglu(gate, up)
    fused_tolerance = tolerance(compute_swiglu, inputs=(gate, up))
    assert (fused_tolerance.dtype, fused_tolerance.ulp, fused_tolerance.elements) == ("float16", 1, 2048)
    fused_tolerance.assert_close(exact.astype(np.float16), exact)
    with pytest.raises(AssertionError, match='it passes with precision="unfused"'):
        fused_tolerance.assert_close(unfused_output, exact)
    unfused_tolerance = tolerance(compute_swiglu, inputs=(gate, up), precision="unfused")
    unfused_tolerance.assert_close(unfused_output, exact)
    assert compute_max_error_ratio(unfused_tolerance, unfused_output, exact) > 1 / 3


def test_a_tolerance_for_a_few_results_holds_for_other_inputs():
    rng = np.random.default_rng(0)
    pairs = [(rng.standard_normal((2, 64), np.float32), rng.standard_normal((64, 2), np.float32)) for _ in range(200)]
    derived_tolerance = tolerance("MatMul", inputs=pairs[0])
    for a, b in pairs:
        derived_tolerance.assert_close(np.cumsum(a[:, :, None] * b, 1)[:, -1], a.astype(float) @ b)


def test_the_tolerance_follows_the_size_and_the_rate_of_the_test():
    small, large, rare = (
        tolerance("MatMul", length=64, **options)
        for options in ({"elements": 100}, {"elements": 10**6}, {"elements": 100, "false_alarm_rate": 1e-7})
    )
    assert small.atol < large.atol
    assert small.atol < rare.atol


def test_one_accumulator_over_a_long_sum_has_its_own_row():
    x = np.random.default_rng(0).random((64, 4096), np.float32)
    y, exact = np.cumsum(x, -1)[:, -1:], x.astype(float).sum(-1, keepdims=True)
    with pytest.raises(AssertionError, match='it passes with algorithm="sequential"'):
        tolerance("ReduceSum", inputs=x, axes=[1]).assert_close(y, exact)


def test_a_16_bit_running_sum_is_added_in_a_tree():
    x = np.random.default_rng(0).random((2, 1000)).astype(DTYPES[2])
    assert tolerance("CumSum", inputs=(x, 1), precision="bfloat16").rtol < 0.05


def test_gelu_in_bfloat16_has_a_tolerance_in_its_tail():
    derived_tolerance = tolerance("Gelu", "bfloat16", domain="uniform(-20, 20)")
    assert derived_tolerance.rtol < 0.01
    assert derived_tolerance.atol < 1e-4


def test_each_output_and_any_onnx_op_gets_a_tolerance():
    x = draw_normal(8, 64)
    mean, indices = tolerance(lambda x: (x.mean(-1), x.argmax(-1)), inputs=x)
    assert (mean.dtype, indices.dtype, indices.atol) == ("float32", "int64", 0)
    assert tolerance("Transpose", inputs=x).ulp == 0
    assert len(tolerance("Split", inputs=x, num_outputs=2)) == 2
    assert tolerance("MeanVarianceNormalization", inputs=x.reshape(2, 4, 8, 8)).rtol < 1e-5


@pytest.mark.parametrize(
    "arguments, options, expected_message",
    [
        ((compute_swiglu,), {}, "inputs="),
        (("Exp", np.ones(3)), {}, "inputs="),
        (("Exp",), {"inputs": np.ones(3), "length": 3}, "cannot go with inputs"),
        (("Exp",), {"algorithm": "winograd"}, "it has 'usual', 'exp2'"),
        (("Exp",), {"false_alarm_rate": 0}, "must be from"),
        (("Exp",), {"elements": 0}, "at least 1"),
        (("Exp",), {"atol": -1}, "not negative"),
    ],
)
def test_invalid_arguments_are_named(arguments, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        tolerance(*arguments, **options)


@pytest.mark.parametrize("seed", range(4))
def test_a_scalar_sum_of_mixed_signs_gets_an_atol(seed):
    rng = np.random.default_rng(seed)
    derived_tolerance = tolerance("ReduceMean", inputs=rng.standard_normal(1024, np.float32), keepdims=0)
    assert derived_tolerance.ulp is None
    for x in rng.standard_normal((300, 1024), np.float32):
        derived_tolerance.assert_close(x.mean(), x.mean(dtype=float))


@pytest.mark.parametrize(
    "formula, options, expected_text",
    [
        (lambda a, b: a / (b * b - a), {}, "a few ill-conditioned results"),
        (lambda a, b: np.rint(a / 0.03) * b, {}, "nearer to a step"),
        (lambda a, b: np.where(a * b > 0.5, a, b), {}, "nearer to a step"),
        (lambda a, b: compute_swiglu(5 * a, b), {"dtype": "float16", "precision": "unfused"}, "overflows float16"),
    ],
)
def test_a_tolerance_says_where_it_cannot_hold(formula, options, expected_text):
    inputs = [draw_normal(1024, seed=seed) for seed in range(2)]
    assert expected_text in repr(tolerance(formula, inputs=inputs, **options))
    assert not tolerance(compute_swiglu, inputs=inputs).caveats


def test_an_integer_tolerance_fails_a_wrong_rounding():
    x, scale = draw_normal(64, 256), np.float32(0.05)
    derived_tolerance = tolerance("QuantizeLinear", inputs=(x, scale, np.int8(0)))
    expected = np.rint(x.astype(float) / scale).astype(np.int8)
    derived_tolerance.assert_close(np.rint(x * (1 / scale)).astype(np.int8), expected)
    with pytest.raises(AssertionError, match="relative RMS error"):
        derived_tolerance.assert_close(np.trunc(x / scale).astype(np.int8), expected)


@pytest.mark.parametrize(
    "op, dtype, atol, rtol, expected_rating",
    [
        ("Sin", "float16", 6e-8, 5e-4, "too tight"),
        ("Add", "float32", 0, 0, "about right"),
        ("Mul", "float16", 0, 0, "about right"),
    ],
)
def test_a_grade_knows_which_results_can_round_the_other_way(op, dtype, atol, rtol, expected_rating):
    assert tolerance(op, dtype, atol=atol, rtol=rtol).graded.rating == expected_rating
