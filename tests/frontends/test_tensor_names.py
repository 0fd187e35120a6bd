"""Causes name the tensors of a formula or an op call in the user's terms."""

from functools import partial

import numpy as np
import pytest
from support import draw_normal

from studykit import assert_rounding
from studykit.frontends.numpy import make_formula_case
from studykit.frontends.op_call import make_op_call_case

X, GAIN = draw_normal(8, 64), draw_normal(64)


def compute_rms_norm(x, gain, eps=1e-6):
    return x * gain / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def compute_cubic(x, coefficient=None):
    return x + 0.044715 * x**3 if coefficient is None else x + coefficient * x**3


class Scaler:
    def __call__(self, activations, factor=0.3):
        return activations * np.float32(factor)


def trace_formula(formula, *inputs, **keywords):
    """Return the case of `formula` on `inputs` and `keywords`."""
    return make_formula_case(formula, inputs, keywords, [X.dtype])


def list_scalar_names(case):
    """Return the names of the scalar constants of `case`, without their line numbers."""
    return [name.partition(" in line ")[0] for name, array in case.constants.items() if not array.ndim]


def test_a_cause_names_the_argument_with_the_wrong_value():
    with pytest.raises(AssertionError, match=r"0\.001 for 'eps' instead of 1e-06"):
        assert_rounding(compute_rms_norm(X, GAIN, 1e-3), compute_rms_norm, X, GAIN)


def test_a_cause_names_a_literal_by_its_value_and_line():
    line = compute_cubic.__code__.co_firstlineno + 1
    with pytest.raises(AssertionError, match=rf"0\.05 for '0\.044715 in line {line}'"):
        assert_rounding(compute_cubic(X, 0.05), compute_cubic, X)


@pytest.mark.parametrize(
    "formula, keywords, expected_names",
    [
        (compute_rms_norm, {}, ["x", "gain"]),
        (lambda first, *tensors, bias: first + tensors[0] + bias, {"bias": GAIN}, ["first", "tensors[0]", "bias"]),
        (lambda *x, **options: x[0] + options["x[0]"], {"x[0]": GAIN}, ["x[0]", "x[1]", "x[0] (2)"]),
        (partial(lambda scale, a, b: scale * a * b, 3.0), {}, ["a", "b"]),
    ],
)
def test_inputs_have_the_names_of_their_parameters(formula, keywords, expected_names):
    assert list(trace_formula(formula, X, GAIN, **keywords).inputs) == expected_names


@pytest.mark.parametrize(
    "formula, arguments, expected_names",
    [
        (compute_rms_norm, (GAIN, 0.01), ["eps"]),
        (partial(compute_rms_norm, gain=GAIN, eps=0.01), (), ["eps"]),
        (lambda x: compute_rms_norm(x, x), (), ["eps"]),
        (Scaler(), (), ["factor"]),
        (lambda x, count: x / count + count, (7,), ["count"]),
        (lambda x, beta: x * (1 - beta), (0.5,), ["0.5"]),
        (lambda x, axis=1: x.cumsum(axis) + 1, (), ["axis", "1"]),
        (lambda x, head_count: x / np.sqrt(x.shape[1]) / x.shape[0], (8,), ["8", "8"]),
        (lambda x, low=0.5, high=0.5: x.clip(low, high), (), ["0.5", "0.5"]),
        (lambda x: np.log2(x.var(ddof=1)), (), ["divisor of the variance", "ln 2 of log2"]),
    ],
)
def test_a_constant_has_the_name_of_an_argument_only_if_that_is_its_source(formula, arguments, expected_names):
    assert list_scalar_names(trace_formula(formula, X, *arguments)) == expected_names


def test_nodes_have_unique_names_with_their_lines():
    line = compute_rms_norm.__code__.co_firstlineno + 1
    names = [node.name for node in trace_formula(compute_rms_norm, X, GAIN).nodes]
    assert names[:2] == [f"Mul in line {line}", f"Mul in line {line} (2)"]
    assert len(set(names)) == len(names)


def test_a_function_of_numpy_has_no_source_line():
    assert [node.name for node in trace_formula(np.exp, X).nodes] == ["Exp", "result 0"]


@pytest.mark.parametrize("op, expected_names", [("Gemm", ["A", "B"]), ("Concat", ["inputs[0]", "inputs[1]"])])
def test_the_inputs_of_an_op_have_the_names_in_its_schema(op, expected_names):
    assert list(make_op_call_case(op, [X, X], {}, [X.dtype]).inputs) == expected_names
