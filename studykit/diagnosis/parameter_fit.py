"""Fit another value for a formula parameter: a stale attribute, a wrong constant or a scale factor."""

import math
from dataclasses import dataclass

import numpy as np

from ..bounds.comparison import IN_STATISTICS
from ..bounds.oracle import BoundAssumptions
from ..formats import FORMATS, round_to_precision
from ..verdicts import Verdict
from .context import DiagnosisContext
from .explanation import Explanation
from .fault_catalogue import NARROW_FORMATS
from .match_score import MatchEvidence, measure_candidate_errors
from .parameters import (
    FormulaParameter,
    ParameterKind,
    compute_output_shift,
    compute_output_slope,
    list_parameters,
    standardize_errors,
)
from .thresholds import (
    ATTRIBUTION_BITS,
    CLOSE_MATCH_FRACTION,
    MAX_UNEXPLAINED_FRACTION,
    SIMILARITY_FACTOR,
)

_MAX_ITERATIONS = 20  # of Gauss–Newton; near a solution each doubles the correct digits
_CONVERGENCE_RATIO = 0.999  # iteration stops once a step leaves more than this fraction of the squared residual
_DIGIT_COUNTS = (1, 2, 3, 4, 5, 7)  # the shortest number that fits is the likeliest to have been written


@dataclass(frozen=True)
class ParameterMismatch(Explanation):
    """The output is correct for `fitted_value` instead of the true value of `parameter`."""

    parameter: FormulaParameter
    fitted_value: float
    evidence: MatchEvidence
    rounded_format: str | None = None  # set if the value is merely the correct one rounded to this format

    @property
    def verdict(self) -> Verdict:
        """`inaccurate` if the parameter was only rounded, else `wrong`."""
        return Verdict.INACCURATE if self.rounded_format else Verdict.WRONG

    @property
    def mechanism(self) -> str:
        """The name "<format> inputs" for a rounded parameter, "attribute" for an attribute, else "scale"."""
        if self.rounded_format:
            return f"{self.rounded_format} inputs"
        return "attribute" if self.parameter.kind is ParameterKind.ATTRIBUTE else "scale"

    @property
    def attribute(self) -> str | None:
        """The parameter's name if it is an attribute, else None."""
        return self.parameter.name if self.parameter.kind is ParameterKind.ATTRIBUTE else None


def diagnose_parameter_mismatch(context: DiagnosisContext) -> ParameterMismatch | None:
    """Fit each parameter in turn, and return the first mismatch that leaves only rounding error, or None.

    The values tried are the true one rounded to NARROW_FORMATS, then 0, then the fitted one with increasing numbers of
    digits. Only `context.tile_context` is checked. Return None for an integer output, or a pointwise one whose results
    span under 1/SIMILARITY_FACTOR of their largest magnitude.
    """
    tile_context = context.tile_context
    if not context.is_float or not tile_context.comparison.has_flag(IN_STATISTICS):
        return None
    exact = tile_context.comparison.exact[tile_context.comparison.get_mask(IN_STATISTICS)]
    if tile_context.oracle.is_pointwise and np.ptp(exact) < np.abs(exact).max() / SIMILARITY_FACTOR:
        return None  # over so narrow a range, any approximation looks like a factor
    for parameter in list_parameters(tile_context):
        fitted_value = _fit_parameter(tile_context, parameter)
        if fitted_value is None:
            continue
        for format_name in NARROW_FORMATS:
            value = float(round_to_precision(np.array(parameter.value), FORMATS[format_name]))
            if evidence := _verify_parameter_value(tile_context, parameter, value, 1):
                is_left_out = value in (0, 1)  # as a factor such as 1 − lr·decay is, whatever format rounds it so
                return ParameterMismatch(parameter, value, evidence, None if is_left_out else format_name)
        if evidence := _verify_parameter_value(tile_context, parameter, 0.0, 1):
            return ParameterMismatch(parameter, 0.0, evidence)
        for digit_count in _DIGIT_COUNTS:
            value = float(f"{fitted_value:.{digit_count}g}")
            if evidence := _verify_parameter_value(tile_context, parameter, value, digit_count):
                return ParameterMismatch(parameter, value, evidence)
    return None


def _fit_parameter(tile_context: DiagnosisContext, parameter: FormulaParameter) -> float | None:
    """Return the value of `parameter` that best fits the output, by Gauss–Newton iteration.

    Return None if it leaves over MAX_UNEXPLAINED_FRACTION of the squared error, if an evaluation fails or if the slope
    is zero. A parameter named "epsilon" is clamped to at least 0.
    """
    target = standardize_errors(tile_context, tile_context.comparison.actual)
    value, current_shift = parameter.value, np.zeros(target.size)
    squared_residual = squared_error = float(target @ target)
    for iteration in range(_MAX_ITERATIONS):
        direction = compute_output_slope(tile_context, parameter, value, current_shift)
        if direction is None or not 0 < direction @ direction < np.inf:
            return None
        value += float(direction @ (target - current_shift) / (direction @ direction))
        if parameter.name == "epsilon":
            value = max(value, 0.0)
        next_shift = compute_output_shift(tile_context, parameter, value)
        if next_shift is None:
            return None
        current_shift, previous_residual = next_shift, squared_residual
        squared_residual = float((target - current_shift) @ (target - current_shift))
        if iteration and not squared_residual < _CONVERGENCE_RATIO * previous_residual:  # the first step may overshoot
            break
    return value if squared_residual <= MAX_UNEXPLAINED_FRACTION * squared_error else None


def _verify_parameter_value(
    tile_context: DiagnosisContext, parameter: FormulaParameter, value: float, digit_count: int
) -> MatchEvidence | None:
    """Return the evidence that the kernel used `value` for `parameter`, or None if it is insufficient.

    `value` must differ from the true value, have a budget that admits the output, leave at most √CLOSE_MATCH_FRACTION
    of the squared error, and give ATTRIBUTION_BITS of evidence. The last is waived if `digit_count`, its number of
    significant digits, is 1 and it leaves at most CLOSE_MATCH_FRACTION².
    """
    comparison = tile_context.compare_under_assumptions(BoundAssumptions(parameter.make_options(value)))
    if value == parameter.value or comparison is None or not comparison.is_within_bound or comparison.unspecified_count:
        return None
    candidate_errors = measure_candidate_errors(tile_context.comparison, comparison.expected.exact)
    evidence = candidate_errors.compute_evidence(
        tile_context.comparison.expected.effective_sample_size, fitted_parameter_count=1
    )
    # With one or two rows, any error in their sums fits some value. Only a short one is then no coincidence.
    is_short_exact_fit = digit_count == 1 and evidence.unexplained_fraction <= CLOSE_MATCH_FRACTION**2
    if evidence.unexplained_fraction <= math.sqrt(CLOSE_MATCH_FRACTION) and (
        evidence.bits >= ATTRIBUTION_BITS or is_short_exact_fit
    ):
        return evidence
    return None
