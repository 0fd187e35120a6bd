"""What the commands print when they are done."""

from typing import Any

from ..results.table import ResultTable
from . import finding_text, model_outputs, verdict_counts
from .tables import Table

_MAX_TOLERANCE_LINES = 16  # more would push the findings off the screen


def _join_sections(*sections: Any) -> str:
    """Join the non-empty `sections` with blank lines, using `repr` for those that are not strings."""
    return "\n\n".join(section if isinstance(section, str) else repr(section) for section in sections if section)


def format_study_summary(results: ResultTable) -> str:
    """Return the console summary of study `results`: verdict counts, notes, top findings and portable tolerances.

    If the tolerances take more than `_MAX_TOLERANCE_LINES` lines, the command that exports them is shown instead.
    """
    from ..tolerances.table import get_fitted_table  # slow to import, and a check never needs it
    from .tolerance_tables import list_overview_rows

    overview = list_overview_rows(get_fitted_table(results))
    tolerance_table = Table(
        overview, ("op", "dtype", "size", "precision", "ulp", "atol", "rtol", "rms", "failing", "beside")
    )
    tolerance_text = (
        f"Portable tolerances on ordinary inputs, |actual - expected| <= atol + rtol * |expected|:\n{tolerance_table!r}"
    )
    if len(overview) > _MAX_TOLERANCE_LINES:
        tolerance_text = f"Portable tolerances, {len(overview):,} lines: {finding_text.format_command('export', results.directories)}"
    return _join_sections(
        verdict_counts.format_headline(results.verdict_counts),
        verdict_counts.build_verdict_count_table(results),
        "\n".join(verdict_counts.list_notes(results)),
        finding_text.format_top_findings(results, results.directories),
        overview and tolerance_text,
    )


def format_check_summary(results: ResultTable) -> str:
    """Return the console summary of the `results` of `check`, with its tables untruncated."""
    return _join_sections(*model_outputs.build_summary(results, whole=True))
