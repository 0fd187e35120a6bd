"""Diagnose a Winograd convolution that loses precision. Its error is periodic with the size of its tiles."""

from dataclasses import dataclass, replace

from ..bounds import periodicity
from ..bounds.oracle import BoundAssumptions
from ..bounds.periodicity import Periodicity
from ..formats import get_dtype_name
from ..graph import EvaluationOptions
from ..verdicts import Verdict
from .context import DiagnosisContext
from .error_summary import Discrepancy
from .explanation import Explanation

_MIN_PERIODIC_FRACTION = 3 / 4  # of the error's dependence on position; a fault at the borders gives half
_MAX_PHASE_ERROR_RATIO = 1000  # between the typical errors of a tile's best and worst row; a fault's is far wider


@dataclass(frozen=True)
class WinogradPrecisionLoss(Explanation):
    """The error has the period and the size expected of an inaccurate Winograd transform."""

    VERDICT = Verdict.INACCURATE
    name: str
    description: str
    tile_size: int  # the side of its output tiles
    format_name: str  # in which its tiles are computed
    discrepancy: Discrepancy

    @property
    def mechanism(self) -> str:
        """The name of the transform."""
        return self.name


def diagnose_winograd(context: DiagnosisContext) -> WinogradPrecisionLoss | None:
    """Return a transform whose period the error has along both image axes and whose budget admits it, or None.

    Always None unless the output is a 4-dimensional float tensor.
    """
    oracle, comparison = context.oracle, context.comparison
    if not context.is_float or not oracle.fast_algorithms or context.values.ndim != 4:
        return None
    log_errors = periodicity.compute_log_errors(comparison)
    formats = dict.fromkeys([oracle.internal_precision, get_dtype_name(context.values.dtype)])
    for transform in oracle.fast_algorithms:
        if not transform.period or not all(
            _is_periodic(periodicity.measure_periodicity(log_errors, axis, transform.period)) for axis in (2, 3)
        ):
            continue
        for format_name in formats:
            arithmetic_model = (
                oracle.arithmetic_model
                if format_name == oracle.internal_precision
                else replace(oracle.arithmetic_model, precision=format_name)
            )
            transform_comparison = context.compare_under_assumptions(
                BoundAssumptions(EvaluationOptions(transform.name), arithmetic_model=arithmetic_model),
                allows_variants=False,
            )
            if transform_comparison and transform_comparison.is_within_bound:
                return WinogradPrecisionLoss(
                    transform.name,
                    transform.description,
                    transform.period,
                    format_name,
                    Discrepancy.from_comparison(comparison),
                )
    return None


def _is_periodic(periodicity: Periodicity) -> bool:
    """Return True if `periodicity` is significant and has the strength expected of a Winograd transform.

    Its `periodic_fraction` must be at least _MIN_PERIODIC_FRACTION, and its `phase_error_ratio` at most
    _MAX_PHASE_ERROR_RATIO.
    """
    return (
        periodicity.is_significant
        and periodicity.periodic_fraction >= _MIN_PERIODIC_FRACTION
        and periodicity.phase_error_ratio <= _MAX_PHASE_ERROR_RATIO
    )
