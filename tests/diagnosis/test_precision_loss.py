"""The diagnosis of reduced precision, cancellation, stagnation and coarse approximations."""

import injected_faults
import numpy as np
import pytest
from equivalent_cases import collect_verdicts
from support import draw_normal, draw_uniform, judge_outputs, make_single_node_case, require_providers

import studykit

f32 = np.float32
f16 = np.float16


def test_a_negative_variance_is_no_underflow():
    require_providers("cpu@1.26.0")
    case = make_single_node_case(
        "LayerNormalization", np.float32([-60001, -60000, -60002]), np.ones(3, np.float32), opset=18
    )
    row = studykit.check(case.to_model(), case.inputs, provider="cpu@1.26.0").verdict()
    assert (row["verdict"], row["mechanism"]) == ("inaccurate", "onepass")
    assert "Cancellation" in row["cause"]


def test_precision_loss_is_flagged_only_where_inputs_determine_the_result():
    def judge_naive_softplus(x):
        """Return the verdict for log(1 + exp(`x`)) as Softplus."""
        return judge_outputs(make_single_node_case("Softplus", x), np.log(1 + np.exp(x))).verdict

    assert judge_naive_softplus(np.linspace(-30, -7, 47, dtype=f32)) == "inaccurate"
    assert judge_naive_softplus(np.linspace(-8, 8, 47, dtype=f32)) == "rounding"


def test_a_one_pass_variance_is_named_on_offset_data():
    def judge_one_pass_norm(offset):
        """Judge a one-pass layer normalization of data shifted by `offset`."""
        x = offset + draw_normal(6, 64)
        variance = (x * x).mean(-1, keepdims=True) - x.mean(-1, keepdims=True) ** 2
        case = make_single_node_case("LayerNormalization", x, np.ones(64, f32))
        return judge_outputs(case, (x - x.mean(-1, keepdims=True)) / np.sqrt(variance + f32(1e-5)))

    assert judge_one_pass_norm(0).verdict == "rounding"
    offset_result = judge_one_pass_norm(300)
    assert offset_result.verdict == "inaccurate"
    assert "one-pass" in offset_result.cause


@pytest.mark.parametrize("error_amplitude", [1e-4, 3e-4, 1e-3, 3e-3, 1e-2])
def test_a_coarse_approximation_is_inaccurate_at_every_size(error_amplitude):
    x = np.linspace(-3, 3, 500, dtype=f16)
    y = np.sin(x.astype(float)) + error_amplitude * np.cos(40.0 * x)
    assert judge_outputs(make_single_node_case("Sin", x), y.astype(f16)).verdict == "inaccurate"


def test_a_rounded_argument_is_inaccurate_and_another_function_is_wrong():
    x = np.linspace(-60, 60, 2000, dtype=f16)
    turns = (x.astype(float) / np.pi).astype(f16).astype(float)
    with np.errstate(over="ignore"):
        assert judge_outputs(make_single_node_case("Tan", x), np.tan(np.pi * turns).astype(f16)).verdict == "inaccurate"
    assert judge_outputs(make_single_node_case("Sin", x), np.cos(x)).verdict == "wrong"


@pytest.mark.parametrize("low", [-1, 0])
@pytest.mark.parametrize("row_count", [4, 96])
@pytest.mark.slow
def test_weights_rounded_to_float16_are_named_at_a_long_k(low, row_count):
    a, b = draw_uniform(low, 1, row_count, 14336), draw_uniform(low, 1, 14336, 48)
    case = make_single_node_case("MatMul", a, b)
    assert collect_verdicts(case, a @ b) == {"rounding"}
    assert collect_verdicts(case, a @ b.astype(f16).astype(f32)) == {"inaccurate"}
    assert "'x1' rounded to float16" in judge_outputs(case, a @ b.astype(f16).astype(f32)).cause


def test_a_stagnated_accumulator_of_an_unlisted_order_is_inaccurate():
    x = draw_uniform(0, 1, 4, 20000, dtype=f16)
    case = make_single_node_case("ReduceSum", x, np.array([1]), keepdims=0)
    result = judge_outputs(case, injected_faults.sum_in_lanes(x, 3), precision="float16")
    assert (result.verdict, result.mechanism) == ("inaccurate", "stall")


def test_precision_loss_is_named_in_float64_and_in_products():
    a, b = draw_normal(16, 256, dtype=float), draw_normal(256, 16, dtype=float)
    float32_operands = a.astype(f32), b.astype(f32)
    case = make_single_node_case("MatMul", a, b)
    assert judge_outputs(case, np.matmul(*float32_operands).astype(float)).verdict == "inaccurate"
    products = (float32_operands[0][:, None] * float32_operands[1].T).astype(f16).astype(f32)
    case = make_single_node_case("MatMul", *float32_operands)
    assert judge_outputs(case, products.sum(-1)).mechanism == "float16 products"


def test_tiny_results_rounded_to_zero_are_not_attributed_to_narrow_inputs():
    x = draw_normal(1000)
    x[::50] = np.geomspace(1e-30, 1e-20, 20)
    row = judge_outputs(make_single_node_case("Tanh", x), (2 / (1 + np.exp(-2 * x.astype(float))) - 1).astype(f32))
    assert row.verdict == "inaccurate"
    assert "float16" not in row.cause
