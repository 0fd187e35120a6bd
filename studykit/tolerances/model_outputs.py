"""Fit a tolerance for a test of one output of a user's graph, over the supplied input sets."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..preferred_numbers import round_up_preferred, round_up_to_two_digits
from ..results.binade_bounds import FALSE_ALARM_PROBABILITY, ErrorBoundByBinade
from ..results.extra_columns import Conversion, ConversionCheck, NoToleranceReason, OutputToleranceDetails
from ..results.record import Details, EmulationSample, Record
from ..results.summary import BIN_RATIO
from .tolerance import ENVELOPE_ROUNDING_FACTOR, Tolerance

_REFERENCE_MARGIN = 1.5  # over a conversion's own error, for other inputs of the same kind


def add_output_tolerances(records: Sequence[Record | EmulationSample]) -> list[Record | EmulationSample]:
    """Return `records` with the tolerance of their output and provider added to those that have per-binade bounds.

    An output with a different or undecided conversion check gets the reason `NOT_A_CONVERSION` instead.
    """

    def get_output_key(record: Record) -> tuple[str, str, str]:
        """Return the (case, output, provider) of `record`."""
        return record.metadata.case, record.metadata.labels["output"], record.platform.provider

    bounds_by_output = defaultdict(list)
    for record in records:
        if isinstance(record, Record) and record.binade_bounds:
            bounds_by_output[get_output_key(record)].append(record.binade_bounds)
    tolerances = {
        output_key: fit_output_tolerance(output_key[1], output_bounds)
        for output_key, output_bounds in bounds_by_output.items()
    }
    for record in records:
        if isinstance(record, Record) and record.binade_bounds and any(map(_is_unexplained_conversion, record.details)):
            tolerances[get_output_key(record)] = OutputToleranceDetails(
                len(bounds_by_output[get_output_key(record)]), no_limit=NoToleranceReason.NOT_A_CONVERSION
            )
    return [
        replace(item, details=(*item.details, _check_record(item, tolerances[get_output_key(item)])))
        if isinstance(item, Record) and item.binade_bounds
        else item
        for item in records
    ]


def _check_record(record: Record, tolerance: OutputToleranceDetails) -> OutputToleranceDetails:
    """Return `tolerance` with whether the output of `record` passes it, if its summary can tell."""
    summary, bounds = record.summary, record.binade_bounds
    if tolerance.atol is None or tolerance.rtol is None or not summary or not bounds or bounds.reference_error_squares:
        return tolerance
    magnitudes, errors = summary.envelope.reshape(-1, 2).T
    allowed_errors = ENVELOPE_ROUNDING_FACTOR * (tolerance.atol + tolerance.rtol * BIN_RATIO * magnitudes)
    allowed_squares = (tolerance.rms_limit or math.inf) ** 2 * (summary.exact_squares or math.inf)
    is_failed = summary.mismatched or np.any(errors > allowed_errors) or (summary.error_squares or 0) > allowed_squares
    return replace(tolerance, within_tolerance=not is_failed)


def _compute_rms_limit(binade_bounds: Sequence[ErrorBoundByBinade]) -> float | None:
    """Return the limit on the relative RMS error that holds for each of `binade_bounds`, or None if one has none."""
    limits = [
        (math.sqrt(bounds.allowed_error_squares) + _REFERENCE_MARGIN * math.sqrt(bounds.reference_error_squares))
        / (bounds.rms * math.sqrt(bounds.counts.sum()) or math.nan)
        for bounds in binade_bounds
    ]
    return round_up_to_two_digits(max(limits)) if all(map(math.isfinite, limits)) else None


def _is_unexplained_conversion(details: Details) -> bool:
    """Return True if `details` is a conversion check whose outcome is different or undecided."""
    return isinstance(details, ConversionCheck) and details.conversion in (Conversion.DIFFERENT, Conversion.UNDECIDED)


def fit_output_tolerance(output_name: str, binade_bounds: Sequence[ErrorBoundByBinade]) -> OutputToleranceDetails:
    """Return a test tolerance and assertion line for `output_name` that cover `binade_bounds` (one per input set).

    The result has only a `no_limit` reason if any element is unspecified (`OPEN`), or an all-zero output would pass
    (`ZEROS_PASS`).
    """
    tolerance = _fit_to_binade_bounds(binade_bounds)
    rms = float(np.sqrt(np.mean([bounds.rms**2 for bounds in binade_bounds])))
    if any(bounds.unspecified_count for bounds in binade_bounds):
        return OutputToleranceDetails(len(binade_bounds), no_limit=NoToleranceReason.OPEN)
    if any(tolerance.accepts_zeros(bounds.max_magnitude) for bounds in binade_bounds):
        return OutputToleranceDetails(len(binade_bounds), no_limit=NoToleranceReason.ZEROS_PASS)
    rms_limit = _compute_rms_limit(binade_bounds)
    actual, expected = (f"{name}[{output_name!a}]" for name in ("actual", "expected"))
    assertion_line = (
        f"np.testing.assert_allclose({actual}, {expected}, atol={tolerance.atol:g}, rtol={tolerance.rtol:g})"
    )
    if rms_limit:
        difference_norm, norm = (
            f"np.linalg.norm({text})" for text in (f"np.float64({actual}) - {expected}", f"np.float64({expected})")
        )
        assertion_line += f"; assert not {difference_norm} > {rms_limit:g} * {norm}"  # a NaN is left to the first test
    return OutputToleranceDetails(
        len(binade_bounds),
        tolerance.atol,
        tolerance.rtol,
        FALSE_ALARM_PROBABILITY,
        float(tolerance.compute_allowed_error(rms)),
        assertion_line,
        rms_limit=rms_limit,
    )


def _fit_to_binade_bounds(binade_bounds: Sequence[ErrorBoundByBinade]) -> Tolerance:
    """Return the tolerance that covers all `binade_bounds` and allows the smallest geometric mean error.

    Tolerances that would accept an all-zero output are considered only if there is no other. An integer or error-free
    output gets a whole-number `atol` and `rtol` 0.
    """
    min_magnitudes, mean_magnitudes, counts, max_errors = (
        np.concatenate([getattr(bounds, field_name) for bounds in binade_bounds])
        for field_name in ("min_magnitudes", "mean_magnitudes", "counts", "max_errors")
    )
    if binade_bounds[0].is_integer or not max_errors.any():
        return Tolerance(float(np.ceil(max_errors.max())), 0.0)
    ratios = (max_errors[min_magnitudes > 0] / min_magnitudes[min_magnitudes > 0]).tolist()
    slopes = sorted({0.0, *(round_up_preferred(ratio) for ratio in ratios if ratio < 1)})
    tolerances = [
        Tolerance(round_up_to_two_digits(max(float(np.max(max_errors - slope * min_magnitudes)), 0.0)), slope)
        for slope in slopes
    ]
    tolerances = [
        tolerance
        for tolerance in tolerances
        if not any(tolerance.accepts_zeros(bounds.max_magnitude) for bounds in binade_bounds)
    ] or tolerances
    return min(
        tolerances,
        key=lambda tolerance: float(
            counts @ np.log(tolerance.compute_allowed_error(mean_magnitudes) + np.finfo(float).tiny)
        ),
    )
