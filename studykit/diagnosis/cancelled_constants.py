"""Diagnose constants that a kernel derives from a float32 β near 1, such as Adam's 1 − β and 1 − βᵗ."""

from dataclasses import dataclass, replace

import numpy as np

from ..bounds.comparison import IN_STATISTICS, compare_output
from ..formats import FORMATS
from ..verdicts import Verdict
from .context import DiagnosisContext
from .explanation import Explanation
from .parameters import FormulaParameter, ParameterKind, compute_output_slope, list_parameters, standardize_errors

_FLOAT32_EPS = FORMATS["float32"].eps
_MAX_COMPLEMENT = 1 / 8  # of a β whose complement loses three bits or more
_COMPLEMENT_TOLERANCE = 1e-3  # relative; a constant that is this near 1 − β was written as that difference
_MIN_ELEMENTS_PER_CONSTANT = 4  # fewer results could fit any error


@dataclass(frozen=True)
class CancelledConstants(Explanation):
    """The output is correct for constants that are off by no more than rounding `beta` to float32 can cause."""

    VERDICT = Verdict.INACCURATE
    MECHANISM = "cancelled constants"
    beta: float


def diagnose_cancelled_constants(context: DiagnosisContext) -> CancelledConstants | None:
    """Return an explanation if the graph has constants β and 1 − β, and small changes of its constants explain the error.

    Rounding β changes 1 − β, and anything else that is derived from it, by up to β/(1 − β) roundings. Constants near 1
    are not derived so, and are kept.
    """
    from scipy.optimize import lsq_linear

    constants = [parameter for parameter in list_parameters(context) if parameter.kind is ParameterKind.CONSTANT]
    beta = max((constant.value for constant in constants if _has_complement(constant, constants)), default=None)
    if (
        beta is None
        or not context.is_float
        or context.comparison.sample_count < _MIN_ELEMENTS_PER_CONSTANT * len(constants)
    ):
        return None
    max_relative_change = _FLOAT32_EPS * beta / (1 - beta)
    slopes = {constant: compute_output_slope(context, constant, constant.value) for constant in constants}
    changes = [
        slope * constant.value * max_relative_change
        for constant, slope in slopes.items()
        if slope is not None and slope.any() and abs(constant.value - 1) > _MAX_COMPLEMENT
    ]
    if not changes:
        return None
    comparison, directions = context.comparison, np.transpose(changes)
    coefficients = lsq_linear(directions, standardize_errors(context, comparison.actual), bounds=(-1, 1)).x
    mask = comparison.get_mask(IN_STATISTICS)
    shifted = comparison.exact.copy()
    shifted[mask] += directions @ coefficients * comparison.deviation[mask]
    expected = replace(comparison.expected, exact=shifted.reshape(comparison.expected.shape), centre_range=None)
    return CancelledConstants(beta) if compare_output(comparison.observed, expected).is_within_bound else None


def _has_complement(beta: FormulaParameter, constants: list[FormulaParameter]) -> bool:
    """Return True if `beta` is a little below 1, and 1 − `beta` is among `constants`."""
    complement = 1 - beta.value
    return 0 < complement <= _MAX_COMPLEMENT and any(
        abs(constant.value - complement) <= _COMPLEMENT_TOLERANCE * complement for constant in constants
    )
