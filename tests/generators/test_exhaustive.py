"""Exhaustive evaluation of unary ops, and its piecewise reference."""

import kernels
import numpy as np
import pytest
from support import make_single_node_case, run_cli_json

import studykit
from studykit.arithmetic import Arithmetic
from studykit.generators.piecewise_reference import PiecewiseReference
from studykit.generators.study_cases import GridPoint
from studykit.graph import evaluate_graph
from studykit.ops import OPS, Config


@pytest.mark.parametrize(
    "op",
    [
        name
        for name, op_definition in OPS.items()
        if op_definition.is_unary and not op_definition.required_attributes and op_definition.select_opset("float32")
    ],
)
def test_a_piecewise_reference_gives_the_oracles_errors(op):
    point, rng = GridPoint(OPS[op], "float32", Config([[1]])), np.random.default_rng(0)
    critical_inputs = np.float32([0, 1, 3, -3, np.pi, np.pi / 2, 88.72, -87.3, -103.9, 2**14, 2**22, 1e9, 3e38]).view(
        np.uint32
    )
    for middle in (*critical_inputs.tolist(), *rng.integers(2**12, 2**32 - 2**12, 40).tolist()):
        start = max(middle - 3000, 0)
        x = np.arange(start, start + 4096, dtype=np.uint32).view(np.float32)
        with np.errstate(all="ignore"):
            exact = evaluate_graph(point.make_case("x", [x]), Arithmetic())[0].value.data
            actual = (exact * (1 + rng.normal(size=x.size) * 1e-7)).astype(np.float32)
            errors = PiecewiseReference(point, (start, start + x.size)).compute_ulp_errors(start, x, actual)
        np.testing.assert_allclose(errors, studykit.ulp_error(actual, exact), atol=2.0**-12)


def test_a_fault_is_flagged_despite_larger_errors_within_a_wider_budget():
    """Near HardSigmoid's root, 0.2·x + 0.5 cancels, so correct errors in the same block are thousands of ULP."""

    def run_hard_sigmoid(model, inputs):
        """Return HardSigmoid of the input, 0.2% too large at `corrupted_input`."""
        (x,) = inputs.values()
        y = np.clip(np.float32(0.2) * x + np.float32(0.5), 0, 1)
        return [np.where(x == corrupted_input, y * np.float32(1.002), y)]

    corrupted_input = np.float32(np.nan)
    assert studykit.exhaustive("HardSigmoid", "float32", run_hard_sigmoid, low=-2.5, high=-2.4961).clean
    corrupted_input = np.float32(-2.4962)
    assert studykit.exhaustive("HardSigmoid", "float32", run_hard_sigmoid, low=-2.5, high=-2.4961).flagged


def test_a_fault_on_all_inputs_has_the_severity_wrong_result():
    def run_with_offset(model, inputs):
        """Run correctly, then add 0.25 to each output."""
        return [y + np.float16(0.25) for y in kernels.run_correct(model, inputs)]

    assert studykit.exhaustive("Tanh", "float16", run_with_offset).findings()[0]["harm"] == "wrong result"


def test_exhaustive_gives_the_true_maximum():
    (row,) = run_cli_json("exhaustive", "Tanh", "--dtype", "float16", expected_status=0)
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        (y,) = kernels.run_correct(make_single_node_case("Tanh", x).to_model(), {"x0": x})
        errors = np.abs(studykit.ulp_error(y, np.tanh(x.astype(float))))
    assert (row["elements"], row["max_ulp"], abs(row["worst_input"])) == (65536, errors.max(), abs(x[errors.argmax()]))
    assert max(binade["max_ulp"] for binade in row["by_binade"]) == row["max_ulp"]


def test_exhaustive_float32_finds_one_bad_input_among_millions():
    def run_exp_with_one_fault(model, inputs):
        """Return the correctly rounded Exp of the input, except at 2.7."""
        (x,) = inputs.values()
        return np.where(x == np.float32(2.7), np.float32(15), np.exp(x.astype(float)).astype(np.float32))

    row = studykit.exhaustive("Exp", "float32", run_exp_with_one_fault, low=1, high=8).verdict()
    assert (row["elements"], row["worst_input"]) == (3 * 2**23 + 1, float(np.float32(2.7)))
    assert row["verdict"] != "rounding"
    assert row["histogram"][0] == row["elements"] - 1
    assert studykit.exhaustive("Abs", "float32", low=-1e-44, high=3e-45).verdict()["elements"] == 8 + 3
