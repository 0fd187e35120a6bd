"""Export arguments for `polygraphy run`, which fails an element only if it exceeds both atol and rtol."""

from collections.abc import Sequence
from functools import partial

from ...preferred_numbers import round_up_to_two_digits
from ..tolerance import Tolerance
from .series import ZEROS_PASS_REASON, RenderedExport, ToleranceSeries


def _convert_to_polygraphy_tolerance(series: ToleranceSeries, reduction_length: int) -> Tolerance:
    """Return the tolerance of `series` at `reduction_length`, converted to Polygraphy's max(atol, rtol·|x|) form.

    If both terms are nonzero they are doubled, since the larger of two terms is at least half their sum. A length
    beyond the last size class uses that class.
    """
    tolerance = next((step for step in series.steps if reduction_length <= step.max_length), series.steps[-1]).tolerance
    factor = 2 if tolerance.atol and tolerance.rtol else 1
    return Tolerance(
        round_up_to_two_digits(factor * tolerance.atol), round_up_to_two_digits(factor * tolerance.rtol), uses_max=True
    )


def render_polygraphy_arguments(all_series: Sequence[ToleranceSeries]) -> RenderedExport:
    """Return a line of `--atol` and `--rtol` arguments for each size class of `all_series`, the longest first.

    A series is omitted if an all-zero output would pass its converted tolerance.
    """
    export = RenderedExport("")
    for series in all_series:
        rule = partial(_convert_to_polygraphy_tolerance, series)
        if series.accepts_zeros(rule):
            export.omitted[series.key] = ZEROS_PASS_REASON
            continue
        export.rules[series.key] = rule
        for step in reversed(series.steps):
            tolerance = rule(step.max_length)
            export.text += (
                f"# {series.format_comment(step.max_length)}\n--atol {tolerance.atol!r} --rtol {tolerance.rtol!r}\n"
            )
    return export
