"""The declared precision and accuracy profile determine the verdict."""

import injected_faults
import numpy as np
import pytest
from reference_kernels import BFLOAT16, round_significand
from support import draw_normal, judge_outputs, make_single_node_case

import studykit
from studykit.providers import make_provider
from studykit.reporting.explanation_text import format_explanation
from studykit.verdict import CaseJudge
from studykit.verdicts import FLAGGED

f32 = np.float32
f16 = np.float16


def test_wgsl_allows_faithful_rounding_and_unspecified_special_values():
    a = draw_normal(3000, dtype=np.float16)
    b = draw_normal(3000, dtype=np.float16, seed=1)
    truncated = round_significand(a.astype(float) * b, 11, np.trunc).astype(np.float16)
    case = make_single_node_case("Mul", a, b)
    assert judge_outputs(case, truncated, precision="native", profile="wgsl").verdict == "rounding"
    assert judge_outputs(make_single_node_case("Mul", a, b), truncated, precision="native").verdict == "inaccurate"
    x = np.array([np.nan, 1, np.inf], np.float32)
    assert judge_outputs(make_single_node_case("Neg", x), np.float32([0, -1, 5]), profile="wgsl").verdict == "undecided"
    assert judge_outputs(make_single_node_case("Neg", x), np.float32([0, 1, 5]), profile="wgsl").verdict == "wrong"
    assert judge_outputs(make_single_node_case("Neg", x), np.float32([0, -1, 5])).verdict == "wrong"


def test_a_result_beyond_a_declared_float16_is_an_overflow():
    a = np.float32([1, 2, 1e5, 3e6])
    result = judge_outputs(make_single_node_case("Add", a, a), np.float32([2, 4, 131008, 131008]), precision="float16")
    assert (result.verdict, result.mechanism) == ("inaccurate", "overflow")
    case = make_single_node_case("Add", a, a)
    assert judge_outputs(case, np.float32([2, 5, 131008, 131008]), precision="float16").verdict == "wrong"


@pytest.mark.parametrize(
    "dtype, verdict", [(BFLOAT16, "inaccurate"), (np.float16, "inaccurate"), (np.float32, "rounding")]
)
def test_statistics_stored_in_the_tensors_type_lose_precision_only_in_16_bits(dtype, verdict):
    x = draw_normal(1, 4, 600, dtype=dtype)
    scale = draw_normal(4, dtype=dtype)
    bias = draw_normal(4, dtype=dtype, seed=1)
    x_float32 = x.astype(np.float32)
    mean = x_float32.mean(2, keepdims=True)
    inverse = 1 / np.sqrt(x_float32.var(2, keepdims=True) + np.float32(1e-5))
    factor = inverse.astype(dtype).astype(np.float32) * scale.astype(np.float32)[:, None]
    y = x_float32 * factor + (bias.astype(np.float32)[:, None] - mean.astype(dtype).astype(np.float32) * factor)
    case = make_single_node_case("GroupNormalization", x, scale, bias, num_groups=4)
    assert judge_outputs(case, y.astype(dtype)).verdict == verdict


def test_16_bit_arithmetic_may_widen_with_a_spurious_last_bit():
    x = (8 * draw_normal(500)).astype(np.float16).astype(np.float32)
    y = np.nextafter(np.floor(x), 2 * np.floor(x))
    assert judge_outputs(make_single_node_case("Floor", x), y, precision="float16").verdict == "rounding"
    assert judge_outputs(make_single_node_case("Floor", x), y).verdict == "wrong"


def test_a_spurious_bit_does_not_mask_biased_errors():
    a, b = (draw_normal(4000, dtype=np.float16, seed=seed).astype(np.float32) for seed in (0, 1))
    y = (a / b * (1 - 2.0**-12)).astype(np.float16).astype(np.float32)
    case = make_single_node_case("Div", a, b)
    assert judge_outputs(case, np.nextafter(y, 2 * y), precision="float16").verdict in FLAGGED


def test_the_declared_precision_determines_the_verdict():
    x = np.random.default_rng(0).uniform(0, 1, (8, 300)).astype(f16)
    case = make_single_node_case("ReduceSum", x, np.array([1]), keepdims=0)
    y = injected_faults.sum_sequentially(x)
    assert judge_outputs(case, y).verdict == "inaccurate"
    assert judge_outputs(case, y, precision="float16").verdict == "rounding"


def test_the_accuracy_profile_determines_the_verdict():
    x = np.linspace(0.5, 3, 300, dtype=f32)
    y = np.sin(x) + f32(1e-4) * np.cos(50 * x)
    assert judge_outputs(make_single_node_case("Sin", x), y).verdict == "inaccurate"
    assert judge_outputs(make_single_node_case("Sin", x), y, profile="wgsl").verdict == "rounding"


def test_operands_and_accumulator_are_separate_provider_options():
    model = make_provider("recorded:operands=bfloat16,accumulator=float16").arithmetic_model
    assert (model.precision, model.operands, model.accumulator) == ("float32", "bfloat16", "float16")
    with pytest.raises(studykit.InputError, match="accumulator"):
        make_provider("recorded:accumulator=tf32")


def test_a_cause_names_tf32_only_where_a_matrix_unit_is_possible():
    a, b = draw_normal(8, 64), draw_normal(64, 8)
    case = make_single_node_case("MatMul", a, b)
    outputs = make_provider("emulated:precision=tf32,unit=hopper").run(case).outputs
    causes = {
        name: format_explanation(CaseJudge(case)(outputs, make_provider(name).arithmetic_model).explanation)
        for name in ("recorded", "cpu")
    }
    assert "tf32" in causes["recorded"]
    assert "tf32" not in causes["cpu"]
    assert "tensor core" not in causes["cpu"]
