"""Tolerances for tests in ONNX's layout, each fitted on that test's own inputs and expected outputs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...arithmetic import ArithmeticModel
from ...arithmetic.arithmetic_model import PRECISIONS
from ...bounds.accepted_algorithms import compare_with_bounds
from ...bounds.comparison import compare_output
from ...bounds.expectation import Observation
from ...bounds.oracle import Oracle
from ...case import Case
from ...errors import InputError, format_name_list
from ...formats import get_dtype_name, is_float, round_to_dtype, widen_array
from ...ops.data_movement import DATA_MOVEMENT_OPS
from ...results.binade_bounds import ErrorBoundByBinade, compute_binade_bounds
from ..model_outputs import fit_output_tolerance
from ..node_tests import generate_node_test_cases
from ..tolerance import Tolerance, merge_tolerances
from .series import ToleranceSeries


@dataclass
class TestVectorFit:
    """The tolerances that were fitted on the vectors of individual tests."""

    tolerances: dict[str, Tolerance] = field(default_factory=dict)  # by the test's name
    unchanged_tests: list[str] = field(default_factory=list)  # the tests that get no tolerance

    def format_notes(self) -> list[str]:
        """Return sentences that report how many tests got a tolerance, and which did not."""
        notes = [f"Tolerances that are fitted on a test's own vectors: {len(self.tolerances):,}."]
        if self.unchanged_tests:
            reason = "their expected values are not rounding, or zeros would pass"
            notes.append(
                f"{len(self.unchanged_tests)} keep their own, since {reason}: {format_name_list(self.unchanged_tests)}."
            )
        return notes


def get_node_test_cases(all_series: Sequence[ToleranceSeries]) -> Iterator[Case]:
    """Return the cases of ONNX's node tests for the ops of `all_series`."""
    return (case for case, _, _ in generate_node_test_cases({series.op for series in all_series}))


def fit_test_tolerances(tests: Iterable[Case], all_series: Sequence[ToleranceSeries]) -> TestVectorFit:
    """Fit a tolerance for each of `tests` whose ops all have a series in `all_series` for the output's dtype.

    Cases with the same name are data sets of one test, and get one tolerance that covers them all. Data-movement ops
    need no series. Cases without a float first recorded output are skipped, and a test with a case that cannot be
    fitted is listed in `unchanged_tests`.
    """
    series_by_key = {series.key: series for series in all_series}
    tolerances_by_test = dict[str, list[Tolerance | None]]()
    for case in tests:
        dtype = case.recorded_outputs[0].dtype if case.recorded_outputs else np.dtype(bool)
        node_series = [
            series_by_key.get((node.op, get_dtype_name(dtype)))
            for node in case.nodes
            if node.op not in DATA_MOVEMENT_OPS
        ]
        if node_series and all(node_series) and is_float(dtype):
            with np.errstate(all="ignore"):
                tolerances_by_test.setdefault(case.name, []).append(
                    _fit_case_tolerance(case, list(filter(None, node_series)))
                )
    fit_result = TestVectorFit(
        unchanged_tests=[name for name, tolerances in tolerances_by_test.items() if not all(tolerances)]
    )
    fit_result.tolerances = {
        name: merge_tolerances(list(filter(None, tolerances)))
        for name, tolerances in tolerances_by_test.items()
        if all(tolerances)
    }
    return fit_result


def _fit_case_tolerance(case: Case, node_series: Sequence[ToleranceSeries]) -> Tolerance | None:
    """Return a tolerance for `case` that admits the accepted algorithms and the error of its expected values.

    `node_series` holds the series of its nodes. Return None if the case cannot be judged, its expected values are
    not explained by rounding, or no tolerance can be derived. The result also covers the elementwise series, unless an
    all-zero output would then pass.
    """
    precision = node_series[0].rows[0].precision
    try:
        oracle = Oracle(case, ArithmeticModel().apply_options(precision if precision in PRECISIONS else None))
    except InputError:
        return None
    if (
        oracle.missing_references
        or not case.recorded_outputs
        or len(case.recorded_outputs) != len(oracle.baseline_bounds)
    ):
        return None
    binade_bounds: list[ErrorBoundByBinade] = []
    for output_index, (expected, recorded) in enumerate(zip(oracle.widest_bounds, case.recorded_outputs, strict=True)):
        if (
            not expected.matches_shape_and_dtype(recorded)
            or not compare_with_bounds(oracle, output_index, Observation(recorded)).comparison.is_within_bound
        ):
            return None
        exact_comparison = compare_output(Observation(round_to_dtype(expected.exact, expected.dtype)), expected)
        if is_float(recorded.dtype) and (
            output_bounds := compute_binade_bounds(exact_comparison, widen_array(recorded))
        ):
            binade_bounds.append(output_bounds)
    details = fit_output_tolerance("", binade_bounds) if binade_bounds else None
    if details is None or details.atol is None or details.rtol is None:
        return None
    fitted_tolerance = Tolerance(details.atol, details.rtol)
    # An elementwise op's row also covers the math library functions of the providers that were measured.
    elementwise_tolerances = [series.loosest_tolerance for series in node_series if not series.is_reduction]
    merged_tolerance = merge_tolerances([fitted_tolerance, *elementwise_tolerances])
    accepts_zeros = any(merged_tolerance.accepts_zeros(bounds.max_magnitude) for bounds in binade_bounds)
    return fitted_tolerance if accepts_zeros else merged_tolerance
