"""The extra columns of a QDQ study's rows: the `QDQTolerance` of onnxruntime's three-way check."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

from ..preferred_numbers import round_up_preferred
from ..results.row import QdqRow, ResultRow, has_qdq_excess
from ..verdicts import FLAGGED
from .tolerance import compute_failure_rate_bound

DEFAULT_QDQ_TOLERANCE = 0.004  # of the output's range


class QdqColumns(TypedDict, total=False):
    """The arguments of `ToleranceRow` that only a QDQ study gives."""

    qdq_tolerance: float
    qdq_needed: float
    qdq_held_out: int
    qdq_false_alarms: int
    qdq_false_alarm_bound: float
    qdq_caught: str
    qdq_missed: str
    qdq_vs_default: str


def _fit_qdq_tolerance(rows: Sequence[QdqRow]) -> float:
    """Return the largest `excess` (the provider's) or `honest_excess` (the accepted algorithms') in `rows`, rounded up.

    This `QDQTolerance` is also just over the largest quantization `step`, since a tie may round either way on either
    provider.
    """
    return round_up_preferred(max(max(row.excess, row.honest_excess, row.step * 1.001) for row in rows))


def build_qdq_columns(measured_rows: Sequence[ResultRow]) -> QdqColumns:
    """Return the `qdq_*` tolerance columns for `measured_rows`; an empty dictionary unless they are from a QDQ study."""
    rows = [row for row in measured_rows if has_qdq_excess(row)]
    if not rows:
        return {}
    # A flagged result contributes what the accepted algorithms need on its inputs, but not its own error.
    correct_rows = [row.replace_columns(excess=0) if row.verdict in FLAGGED else row for row in rows]
    tolerance = _fit_qdq_tolerance(correct_rows)
    held_out_indices = [i for i, row in enumerate(rows) if row.verdict not in FLAGGED and len(rows) > 1]
    false_alarm_count = sum(
        rows[i].excess
        > _fit_qdq_tolerance([row for row in correct_rows if row.digest != rows[i].digest] or correct_rows)
        for i in held_out_indices
    )
    excess_by_fault = defaultdict(list)
    for row in rows:
        for name, excess in zip(row.fault_names, row.fault_excess, strict=True):
            excess_by_fault[name].append(excess)

    def find_caught_faults(threshold: float) -> set[str]:
        """Return the names of the faults whose excess is above `threshold` on at least half of the cases."""
        return {
            name
            for name, values in excess_by_fault.items()
            if 2 * sum(value > threshold for value in values) >= len(values)
        }

    max_excess = max(row.excess for row in rows)
    missed_by_default = sorted(find_caught_faults(tolerance) - find_caught_faults(DEFAULT_QDQ_TOLERANCE))
    if tolerance > DEFAULT_QDQ_TOLERANCE:
        assessment = "too tight"
    elif missed_by_default or 4 * tolerance < DEFAULT_QDQ_TOLERANCE:
        assessment = "too loose"
    else:
        assessment = "about right"
    return {
        "qdq_tolerance": tolerance,
        "qdq_needed": float(f"{max_excess:.3g}"),
        "qdq_held_out": len(held_out_indices),
        "qdq_false_alarms": false_alarm_count,
        "qdq_false_alarm_bound": round(compute_failure_rate_bound(false_alarm_count, len(held_out_indices)), 3),
        "qdq_caught": "; ".join(sorted(find_caught_faults(tolerance))),
        "qdq_missed": "; ".join(sorted(excess_by_fault.keys() - find_caught_faults(tolerance))),
        "qdq_vs_default": f"{assessment} ({DEFAULT_QDQ_TOLERANCE}): {DEFAULT_QDQ_TOLERANCE / tolerance:.3g}x this tolerance"
        + f", misses {'; '.join(missed_by_default)}" * bool(missed_by_default),
    }
