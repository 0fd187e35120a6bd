"""The oracle's exact results, compared with mpmath, integer arithmetic and ONNX's node tests."""

import re

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import draw_normal, make_single_node_case

from benchmarks import node_tests
from studykit import Study
from studykit.arithmetic import Arithmetic, ArithmeticModel
from studykit.diagnosis.emulations import list_emulations
from studykit.diagnosis.fault_catalogue import FAULT_NAMES, generate_faults
from studykit.formats import widen_array
from studykit.generators.study_cases import StudyCaseGenerator
from studykit.graph import evaluate_graph, round_outputs
from studykit.ops import OPS, MissingFormulaError
from studykit.ops.data_movement import DATA_MOVEMENT_OPS
from studykit.ops.signature import has_onnx_schema
from studykit.tolerances.node_tests import generate_node_test_cases
from studykit.verdict import CaseJudge

mp.mp.dps = 400
POSITIVE_INPUTS = np.float32([1e-30, 1e-8, 0.01, 0.5, 0.999, 1.001, 3, 20, 80])
SIGNED_INPUTS = np.concatenate([POSITIVE_INPUTS, -POSITIVE_INPUTS])
MPMATH_REFERENCES = {
    **{
        name: (getattr(mp, name.lower()), SIGNED_INPUTS)
        for name in ["Exp", "Erf", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Tanh", "Asinh"]
    },
    **{name: (getattr(mp, name.lower()), SIGNED_INPUTS[abs(SIGNED_INPUTS) < 1]) for name in ("Asin", "Acos", "Atanh")},
    "Acosh": (mp.acosh, POSITIVE_INPUTS[POSITIVE_INPUTS > 1]),
    "Log": (mp.log, POSITIVE_INPUTS),
    "Sqrt": (mp.sqrt, POSITIVE_INPUTS),
    "Sigmoid": (lambda x: 1 / (1 + mp.exp(-x)), SIGNED_INPUTS),
    "Softplus": (lambda x: mp.log(1 + mp.exp(x)), SIGNED_INPUTS),
    "Gelu": (lambda x: x * (1 + mp.erf(x / mp.sqrt(2))) / 2, SIGNED_INPUTS[abs(SIGNED_INPUTS) < 30]),
    "Mish": (lambda x: x * mp.tanh(mp.log(1 + mp.exp(x))), SIGNED_INPUTS),
    "Elu": (lambda x: x if x > 0 else mp.exp(x) - 1, SIGNED_INPUTS),
    "HardSwish": (lambda x: x * min(max(x / 6 + 0.5, 0), 1), SIGNED_INPUTS),
}


def evaluate_exact(case):
    """Return the oracle's float64 result for the first output of `case`."""
    return evaluate_graph(case, Arithmetic())[0].value.data


@pytest.mark.parametrize("op", MPMATH_REFERENCES)
def test_elementwise_references_match_mpmath(op):
    function, x = MPMATH_REFERENCES[op]
    np.testing.assert_allclose(
        evaluate_exact(make_single_node_case(op, x)), [float(function(mp.mpf(float(v)))) for v in x], rtol=1e-12
    )


def test_references_match_mpmath_where_formulas_cancel():
    x = np.float32([0, -40, -41, -60])
    total = mp.fsum(mp.exp(float(v)) for v in x)
    np.testing.assert_allclose(
        evaluate_exact(make_single_node_case("LogSoftmax", x)), [float(float(v) - mp.log(total)) for v in x], rtol=1e-13
    )
    x = 150000 + draw_normal(64)
    mean = mp.fsum(map(float, x)) / 64
    deviation = mp.sqrt(mp.fsum((float(v) - mean) ** 2 for v in x) / 64 + float(np.float32(1e-5)))
    actual = evaluate_exact(make_single_node_case("LayerNormalization", x, np.ones(64, np.float32)))
    np.testing.assert_allclose(actual, [float((float(v) - mean) / deviation) for v in x], rtol=1e-12)
    a, b = draw_normal(999), draw_normal(999, seed=1)
    expected = float(mp.fdot(map(float, a), map(float, b)))
    assert evaluate_exact(make_single_node_case("MatMul", a, b)) == pytest.approx(expected, rel=1e-12)


@given(st.lists(st.integers(-(2**58), 2**58), min_size=1, max_size=8))
def test_integers_never_pass_through_floats(values):
    x = np.array(values, np.int64)
    assert evaluate_exact(make_single_node_case("ReduceSum", x)).item() == sum(values)
    assert evaluate_exact(make_single_node_case("MatMul", x, np.ones_like(x))).item() == sum(values)
    truncated_quotients = [abs(v) // 7 * (1 if v > 0 else -1) for v in values]
    assert evaluate_exact(make_single_node_case("Div", x, np.int64(7))).tolist() == truncated_quotients


# ONNX's node tests with a float result whose own expected output is not `rounding`. docs/benchmarks.md says why.
EXCEPTIONS = {
    "wrong": r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True|gridsample_bicubic$|roialign_aligned",
    "inaccurate": r"averagepool_2d_ceil_last_window_starts_on_pad|(mish|selu|softplus)\w*_expanded_ver29",
    "undecided": r"cast_e8m0|dequantizepacked|scan_sum",
}


@pytest.mark.slow
@pytest.mark.extended
def test_onnx_node_tests_are_rounding_on_their_own_outputs():
    verdict_by_name = node_tests.judge_node_tests()
    for name, verdict in verdict_by_name.items():
        if verdict != "rounding" and verdict != node_tests.NON_TENSOR_VERDICT:
            assert re.match(f"test_({EXCEPTIONS[verdict]})", name), (name, verdict)
    assert len(verdict_by_name) > 1000
    assert list(verdict_by_name.values()).count("rounding") >= 0.97 * len(verdict_by_name)


def test_exact_results_agree_with_onnx_node_tests():
    """Compare the exact result under each test's own tolerance, so that no wide budget hides a misread spec."""
    covered = set()
    for case, rtol, atol in generate_node_test_cases(OPS.keys() | DATA_MOVEMENT_OPS.keys()):
        if len(case.nodes) > 1 or re.match(f"test_({'|'.join(EXCEPTIONS.values())}|training_dropout)", case.name):
            continue
        try:
            outputs = round_outputs(evaluate_graph(case, Arithmetic()))
        except MissingFormulaError:
            assert case.op not in OPS, case.name
            continue
        covered.add(case.op)
        for actual, expected in zip(outputs, case.recorded_outputs, strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case.name
            effective_rtol = max(rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(actual.dtype.name, 0))
            effective_atol = max(atol, 1e-4) if case.op in ("DFT", "STFT") else atol  # their results cancel to zero
            if not np.allclose(
                widen_array(actual) * 1.0, widen_array(expected) * 1.0, effective_rtol, effective_atol, equal_nan=True
            ):
                assert case.op == "DynamicQuantizeLinear", case.name  # an input lies within rounding of a tie
    assert {name for name in OPS.keys() - covered if has_onnx_schema(name)} <= {"GlobalLpPool"}


@pytest.mark.parametrize("dtype, precision", [("float32", "float32"), ("float16", "float32"), ("float16", "native")])
@pytest.mark.slow
def test_no_emulation_is_wrong_on_any_grid(dtype, precision):
    names = set()
    for index, case in enumerate(StudyCaseGenerator(Study(ops="all", dtypes=dtype, draws=1, seed=5))):
        if index % 3 or case.size > 20000:
            continue
        case_judge = CaseJudge(case)
        oracle = case_judge.get_oracle(ArithmeticModel(precision))
        variants = list_emulations(oracle)
        variant = variants[index % len(variants)]
        emulated = oracle.emulate_variant(variant)
        if emulated.overflow_format and emulated.outputs[0].dtype.kind in "iu":
            continue  # an integer out of range is wrong, whatever the reason
        result = case_judge(emulated.outputs, ArithmeticModel(precision))
        assert result.verdict != "wrong", (case.name, variant.name, result.explanation)
        names |= {fault.name for fault in generate_faults(oracle)}
    assert names <= set(FAULT_NAMES)
