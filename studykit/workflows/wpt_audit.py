"""Audit WPT's tolerances on WPT's own vectors: too tight for correct kernels, or so loose that faults pass."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..bounds.comparison import VIOLATION, compare_output
from ..bounds.expectation import Observation
from ..execution.progress import make_progress_bar
from ..formats import round_to_dtype
from ..preferred_numbers import round_up_preferred, round_up_preferred_integer
from ..reporting.explanation_text import format_count
from ..reporting.tables import Table
from ..results.extra_columns import WptMetric
from ..webnn import find_first_failure, read_suites, recurrent_tolerances, tolerance_patch
from ..webnn.audit_row import AuditRow
from ..webnn.builder import UnmappedSubtestError
from ..webnn.replay import SubtestEmulator
from ..webnn.subtest import ToleranceScript
from .wpt import Paths, to_path_list

_COLUMNS = ("op", "dtype", "vectors", "subtests", "metric", "limit", "honest", "audit", "proposed", "passing_faults")
_MAX_ELEMENTS = 2**22  # the larger subtests repeat one value, so they add nothing
_MAX_EMULATIONS = 12  # of each subtest, the simplest first
_MAX_RECURRENT_EMULATIONS = 96  # a cell has several forms, and its vectors are tiny
_MARGIN = 1.25  # over the emulations, for the orders that they lack
_MIN_TIGHTENING_FACTOR = 2  # nobody would change a tolerance for less
_LIBRARY_ULPS = 2  # allowed for a real math library function, which an emulation rounds perfectly


@dataclass(frozen=True)
class _SubtestMeasurement:
    """The distances of emulations and faults from one subtest's expected values, in the subtest's own metric."""

    script: ToleranceScript | None
    tolerance: float
    max_correct_distance: float  # the largest of any emulation
    worst_algorithm: str  # the description of that emulation
    emulation_count: int
    required_tolerance: float  # by the emulations, with a margin for a real math library
    bound_distance: float  # the furthest that any accepted algorithm may be
    zeros_distance: float  # of an output of zeros
    fault_distances: dict[str, float]


class AuditTable(Table):
    """The audit of WPT's tolerances, with a row per WebNN operator and dtype."""

    proposals: Sequence[tolerance_patch.ToleranceProposal] = ()

    def patch(self) -> str:
        """Return the proposals as a patch, for `git apply` in the root of the checkout that was audited.

        Raises:
            InputError: If the suites were given in their JSON form, and not as a checkout.
        """
        return tolerance_patch.render_patch(self.proposals)


def wpt_audit(suites: Paths) -> AuditTable:
    """Audit WPT's tolerances by replaying the float subtests through the accepted algorithms and the faults.

    A subtest is skipped if it has no ONNX form, over 2**22 input elements, no rounding error, or expected values far
    from every emulation. Recurrent operators get additional rows on generated vectors.

    Args:
        suites: A WPT checkout, some of its suite files, or their JSON form.

    Returns:
        A table with a row per WebNN operator and dtype. Its `patch()` gives the proposed tolerances.
    """
    groups = defaultdict(list)
    with (
        read_suites(to_path_list(suites)) as subtests,
        make_progress_bar(len(subtests), "subtest") as progress_bar,
        np.errstate(all="ignore"),
    ):
        for subtest in subtests:
            progress_bar.update()
            try:
                test = subtest.translate_to_onnx()
            except UnmappedSubtestError:
                continue
            if sum(tensor.size for tensor in test.case.tensors.values()) <= _MAX_ELEMENTS:
                replay = SubtestEmulator(test)
                expectations = replay.oracles[0].baseline_bounds
                can_round = any(expected.has_final_rounding or expected.bound.any() for expected in expectations)
                if can_round and (measurement := _measure_subtest(replay)):
                    groups[subtest.op, subtest.dtype, test.metric].append(measurement)
        rows_and_proposals = [_audit_operator(*key, measurements) for key, measurements in groups.items()]
        rows = [row for row, _ in rows_and_proposals]
        for operator in recurrent_tolerances.OPERATORS.keys() & {row.op for row in rows}:
            rows += recurrent_tolerances.generate_audit_rows(operator)
    audit = AuditTable(sorted(rows, key=lambda row: (row.op, row.vectors, row.dtype)), _COLUMNS, most=200)
    audit.proposals = [proposal for _, proposal in rows_and_proposals if proposal]
    return audit


def _measure_subtest(replay: SubtestEmulator) -> _SubtestMeasurement | None:
    """Return how far the correct emulations and the faults are from the expected values of `replay.subtest`.

    Only faults that exceed the widest error bound are included. Return None if no emulation applies, or if even the
    nearest is further than 64 times max(tolerance, 1), which means that WPT's expected values are wrong.
    """
    test = replay.subtest
    is_recurrent = test.subtest.op in recurrent_tolerances.OPERATORS
    correct_emulations = (
        emulation
        for emulation in replay.emulate_correct_variants(_MAX_RECURRENT_EMULATIONS if is_recurrent else _MAX_EMULATIONS)
        if not emulation.is_corrupted
    )
    correct_distances = [
        (
            find_first_failure(test, emulation.outputs).max_distance,
            f"{emulation.variant.description}, in {emulation.internal_precision}",
        )
        for emulation in correct_emulations
    ]
    # A large distance from every emulation means that WPT's own expected values are wrong.
    if not correct_distances or min(correct_distances)[0] > max(test.tolerance, 1) * 64:
        return None
    fault_distances: dict[str, float] = {}
    oracle = replay.oracles[-1]
    for emulation in replay.emulate_faults():
        pairs = list(zip(emulation.outputs, oracle.widest_bounds, strict=True))
        has_expected_shapes = all(expected.matches_shape_and_dtype(y) for y, expected in pairs)
        # A tolerance can only catch a fault that rounding cannot explain on these vectors.
        if has_expected_shapes and any(
            compare_output(Observation(y), expected).has_flag(VIOLATION) for y, expected in pairs
        ):
            distance = find_first_failure(test, emulation.outputs).max_distance
            fault_distances[emulation.variant.name] = max(distance, fault_distances.get(emulation.variant.name, 0))
    uses_math_library = bool(oracle.graph_statistics.used_primitives - {"div", "dot", "sum", "cumsum", "quantize"})
    max_distance, worst_algorithm = max(correct_distances, key=lambda pair: pair[0])
    # A tolerance is never below one step: WebNN leaves the rounding mode to the device.
    step = 1 if test.metric == WptMetric.ULP else float(np.nanmax(np.spacing(np.abs(test.expected_outputs[0][0]))))
    required_tolerance = max(max_distance * _MARGIN + step * _LIBRARY_ULPS * uses_math_library, step)
    extreme_outputs = (
        [
            round_to_dtype(expectation.exact + sign * expectation.bound, expectation.dtype)
            for expectation in oracle.widest_bounds
        ]
        for sign in (1, -1)
    )
    bound_distance = max(
        required_tolerance, *(find_first_failure(test, outputs).max_distance for outputs in extreme_outputs)
    )
    zeros_distance = find_first_failure(
        test, [np.zeros(baseline.shape, baseline.dtype) for baseline in oracle.baseline_bounds]
    ).max_distance
    return _SubtestMeasurement(
        test.subtest.script,
        test.tolerance,
        max_distance,
        worst_algorithm,
        len(correct_distances),
        required_tolerance,
        bound_distance,
        zeros_distance,
        fault_distances,
    )


def _make_proposal(
    op: str, dtype: str, metric: str, measurements: Sequence[_SubtestMeasurement], required_tolerances: Sequence[float]
) -> tolerance_patch.ToleranceProposal:
    """Return a tolerance for `op` and `dtype` in `metric` that is at least each of `required_tolerances`.

    Those correspond to `measurements`. If the subtests have several ULP tolerances, all positive and finite, WPT's
    tolerance is a function of their lengths, and the proposal is a factor on it. Otherwise it is one value. Either is
    rounded up to a preferred number.
    """
    scripts = frozenset(filter(None, (measurement.script for measurement in measurements)))
    tolerances = {measurement.tolerance for measurement in measurements}
    if metric == WptMetric.ULP and len(tolerances) > 1 and all(0 < tolerance < np.inf for tolerance in tolerances):
        factor = round_up_preferred(
            max(
                required_tolerance / measurement.tolerance
                for measurement, required_tolerance in zip(measurements, required_tolerances, strict=True)
            )
        )
        return tolerance_patch.ToleranceProposal(op, dtype, metric, factor, True, scripts)
    value = (
        round_up_preferred_integer(max(required_tolerances))
        if metric == WptMetric.ULP and max(required_tolerances) < np.inf
        else round_up_preferred(max(required_tolerances))
    )
    return tolerance_patch.ToleranceProposal(op, dtype, metric, value, False, scripts)


def _find_caught_faults(
    measurements: Sequence[_SubtestMeasurement], adjust_tolerance: Callable[[float], float]
) -> set[str]:
    """Return the faults that any subtest in `measurements` catches when `adjust_tolerance` maps its tolerance."""
    return {
        name
        for measurement in measurements
        for name, distance in measurement.fault_distances.items()
        if distance > adjust_tolerance(measurement.tolerance)
    }


def _audit_operator(
    op: str, dtype: str, metric: str, measurements: Sequence[_SubtestMeasurement]
) -> tuple[AuditRow, tolerance_patch.ToleranceProposal | None]:
    """Return the audit row of `op` and `dtype` from its subtests' `measurements`, and a proposed tolerance or None.

    WPT's tolerance is too tight if a correct emulation exceeds it. It is too loose if one smaller by at least
    `_MIN_TIGHTENING_FACTOR` would catch another fault. It is loosened only as far as the emulations need, and tightened
    only as far as the error bounds allow. The proposal is None if the tolerance is neither, or if the new one would be
    infinite or newly admit an output of zeros.
    """
    worst_measurement = max(measurements, key=lambda measurement: measurement.max_correct_distance)
    failing_count = sum(measurement.max_correct_distance > measurement.tolerance for measurement in measurements)
    required_tolerances = [
        max(measurement.required_tolerance, min(measurement.bound_distance, measurement.tolerance))
        if failing_count
        else measurement.bound_distance
        for measurement in measurements
    ]
    proposal = _make_proposal(op, dtype, metric, measurements, required_tolerances)
    currently_caught = _find_caught_faults(measurements, float)
    tightened_subtests = [
        measurement
        for measurement in measurements
        if proposal.apply_to(measurement.tolerance) <= measurement.tolerance / _MIN_TIGHTENING_FACTOR
    ]
    newly_caught = sorted(_find_caught_faults(tightened_subtests, proposal.apply_to) - currently_caught)
    assessments = [
        assessment for assessment, applies in (("too tight", failing_count), ("too loose", newly_caught)) if applies
    ]
    vacuous_subtests = [
        measurement
        for measurement in measurements
        if measurement.tolerance < measurement.zeros_distance <= proposal.apply_to(measurement.tolerance)
    ]
    has_proposal = bool(assessments) and not vacuous_subtests and proposal.value < np.inf
    tolerances = sorted({measurement.tolerance for measurement in measurements})
    current_tolerance = (
        int(tolerances[-1]) if metric == WptMetric.ULP and tolerances[-1] < np.inf else min(tolerances[-1], 1e300)
    )
    proposed_tolerance: float | None = None
    if has_proposal:
        proposed_tolerance = proposal.apply_to(tolerances[-1])
    elif not assessments:
        proposed_tolerance = current_tolerance
    fault_count = len({name for measurement in measurements for name in measurement.fault_distances})
    caught_count = len(_find_caught_faults(measurements, proposal.apply_to) if has_proposal else currently_caught)
    outcome_text = f"The {'proposed' if has_proposal else 'present'} tolerance catches {caught_count} of the {fault_count} faults that these vectors can show."
    if assessments and not has_proposal:
        outcome_text = (
            "There is no proposal: zeros would pass a tolerance that admits them, so the vectors need changing."
        )
    evidence = (
        f"{sum(measurement.emulation_count for measurement in measurements):,} correct emulations of {format_count(len(measurements), 'subtest')} reach "
        f"{worst_measurement.max_correct_distance:.3g} ({worst_measurement.worst_algorithm}), and {failing_count} subtest(s) can fail the present tolerance. {outcome_text}"
    )
    row = AuditRow(
        op=op,
        dtype=dtype,
        vectors="WPT",
        subtests=len(measurements),
        metric=metric,
        limit=" to ".join(dict.fromkeys(f"{tolerance:g}" for tolerance in (tolerances[0], tolerances[-1]))),
        honest=worst_measurement.max_correct_distance,
        honest_failures=failing_count,
        honest_algorithm=worst_measurement.worst_algorithm,
        audit=" and ".join(assessments) or "sound",
        proposed=proposed_tolerance,
        factor=proposal.value if has_proposal and proposal.is_factor else None,
        passing_faults="; ".join(newly_caught),
        evidence=evidence,
    )
    return row, proposal if has_proposal else None
