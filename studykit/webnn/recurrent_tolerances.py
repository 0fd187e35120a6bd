"""Tolerances for WebNN's recurrent operators as networks use them.

WPT's own vectors have few steps and nearly always relu gates, so they do not cover sigmoid, tanh or long
sequences. These cases are generated instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..arithmetic import ArithmeticModel
from ..arithmetic.summation_bounds import SIGMAS
from ..bounds.comparison import compare_output
from ..bounds.expectation import Observation
from ..bounds.oracle import Oracle
from ..diagnosis.emulations import list_emulations
from ..diagnosis.fault_catalogue import generate_logic_faults
from ..formats import Array, round_to_dtype, widen_array
from ..generators.study_cases import GridPoint
from ..ops import OPS, Config
from ..preferred_numbers import round_up_preferred
from ..results.extra_columns import WptMetric
from ..ulp import ulp_distance
from .audit_row import AuditRow

OPERATORS = {"gru": ("GRU", 50), "gruCell": ("GRU", 1), "lstm": ("LSTM", 50), "lstmCell": ("LSTM", 1)}  # (op, steps)
_HIDDEN_SIZE, _BATCH_SIZE = 16, 4  # the hidden size is also the input size
_MAX_EMULATIONS = 8  # the simplest ones; the tolerance itself comes from the budget, which covers all


@dataclass(frozen=True)
class _RecurrentEvidence:
    """The tolerance of a generated recurrent case, with the results of correct emulations and of faults on it."""

    tolerance: float  # the largest budget
    correct_outputs: list[Array]
    exact: Array
    fault_errors: dict[str, float]  # the largest error of each fault, by its description


def _collect_evidence(operator: str, dtype: str) -> _RecurrentEvidence:
    """Generate a case of the WebNN `operator` in `dtype`; return its tolerance, emulated outputs and fault errors.

    The tolerance is absolute: the largest error bound of any output element, rounded up.
    """
    name, step_count = OPERATORS[operator]
    gate_count, state_count = (3, 1) if name == "GRU" else (4, 2)
    gate_rows = gate_count * _HIDDEN_SIZE
    shapes = [
        [step_count, _BATCH_SIZE, _HIDDEN_SIZE],
        *[[1, gate_rows, _HIDDEN_SIZE]] * 2,
        [1, 2 * gate_rows],
        None,
        *[[1, _BATCH_SIZE, _HIDDEN_SIZE]] * state_count,
    ]
    attrs = {"hidden_size": _HIDDEN_SIZE} | ({"linear_before_reset": 1} if name == "GRU" else {})
    case = GridPoint(OPS[name], dtype, Config(shapes, attrs)).draw_case(OPS[name].domains[0], 0, 0)
    oracle = Oracle(case, ArithmeticModel("native"))  # WebNN lets a device compute float16 in float16
    expected = oracle.widest_bounds[0]
    comparison = compare_output(Observation(round_to_dtype(expected.exact, expected.dtype)), expected)
    budget = np.minimum(comparison.budget, SIGMAS * comparison.deviation)
    emulations = map(oracle.emulate_variant, list_emulations(oracle)[:_MAX_EMULATIONS])
    correct_outputs = [emulation.outputs[0] for emulation in emulations if emulation]
    fault_errors = {}
    for fault in generate_logic_faults(oracle):
        results = oracle.compute_exact_outputs(fault.options, fault.fault_injection)
        if results and results[0].shape == expected.shape and not np.allclose(results[0], expected.exact, 0, 1e-12):
            fault_errors[fault.description] = float(np.abs(results[0] - expected.exact).max())
    return _RecurrentEvidence(round_up_preferred(float(budget.max())), correct_outputs, expected.exact, fault_errors)


def generate_audit_rows(operator: str) -> Iterator[AuditRow]:
    """Yield the audit rows of the WebNN recurrent `operator`, for float16 and float32.

    The tolerances are absolute, because no ULP tolerance holds for results near zero.
    """
    for dtype in "float16", "float32":
        evidence = _collect_evidence(operator, dtype)
        outputs = evidence.correct_outputs
        fault_errors = evidence.fault_errors
        max_error = max(float(np.abs(widen_array(y) - evidence.exact).max()) for y in outputs)
        max_distance = max(int(ulp_distance(y, round_to_dtype(evidence.exact, y.dtype)).max()) for y in outputs)
        passing_faults = [description for description, error in fault_errors.items() if error <= evidence.tolerance]
        _, step_count = OPERATORS[operator]
        evidence_text = (
            f"The tolerance is the largest budget over {step_count} step(s) of {_HIDDEN_SIZE} units, "
            "with sigmoid and tanh. "
            f"{len(outputs)} correct emulations err by up to {max_error:.2g}, or {max_distance:,} ULP. "
            f"It catches {len(fault_errors) - len(passing_faults)} of {len(fault_errors)} faults, "
            f"the least of which errs by {min(fault_errors.values()):.2g}."
        )
        yield AuditRow(
            op=operator,
            dtype=dtype,
            vectors="drawn",
            subtests=0,
            metric=WptMetric.ATOL.value,
            limit="none",
            honest=max_error,
            honest_failures=0,
            honest_algorithm=None,
            audit="untested by WPT",
            proposed=evidence.tolerance,
            factor=None,
            passing_faults="; ".join(passing_faults),
            evidence=evidence_text,
        )
