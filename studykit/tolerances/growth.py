"""How the error of an op grows with its reduction length."""

import math
from collections.abc import Sequence

import numpy as np

from ..results.row import SummaryRow


def describe_error_growth(rows: Sequence[SummaryRow]) -> str:
    """Return the text of a power law fitted to the RMS errors of `rows` against their reduction lengths.

    Return "" unless at least 6 usable rows span a factor of 8 in length, and the exponent is at least 0.15 and 4
    standard errors.
    """
    usable_rows = [row for row in rows if row.error_squares and row.length > 1 and row.elements >= 4]
    log_lengths = np.log([row.length for row in usable_rows])
    if len(usable_rows) < 6 or np.ptp(log_lengths) < math.log(8):
        return ""
    with np.errstate(all="ignore"):
        log_errors = np.log([(row.error_squares or 0) / row.elements for row in usable_rows]) / 2
    if not np.isfinite(log_errors).all():
        return ""
    exponent, intercept = np.polyfit(log_lengths, log_errors, 1)
    exponent_error = np.std(log_errors - exponent * log_lengths) / (np.std(log_lengths) * math.sqrt(len(usable_rows)))
    if exponent < max(0.15, 4 * exponent_error):
        return ""
    min_length, max_length = (round(math.exp(extremum(log_lengths))) for extremum in (min, max))
    return f"RMS error = {math.exp(intercept):.2g} * K^{exponent:.2f} for K from {min_length} to {max_length}"
