"""The summary of a determinism check, which the command `history` runs."""

from ..results.extra_columns import Stability
from ..results.table import ResultTable
from . import verdict_counts
from .tables import SummaryPart, Table

_COLUMNS = ("case", "provider", "history", "verdict", "cause")


def _build_unstable_table(results: ResultTable) -> Table:
    """Return the rows whose result depends on the execution order or varies between runs."""
    rows = results.columns(*_COLUMNS)
    return Table([row for row in rows if row.history in (Stability.ORDER, Stability.RUN_TO_RUN)], _COLUMNS)


def format_headline(results: ResultTable) -> str:
    """Return sentences that count the cases that gave results to compare, are unstable, and were judged."""
    compared_count = sum(row.history != Stability.NO_RESULT for row in results.columns("history"))
    unstable_text = (
        f" Of them, {len(_build_unstable_table(results)):,} depend on order or vary from run to run."
        if compared_count
        else ""
    )
    return f"{compared_count:,} of {len(results):,} cases gave results to compare.{unstable_text} {verdict_counts.format_headline(results.verdict_counts)}"


def build_summary(results: ResultTable) -> list[SummaryPart]:
    """Return the headline, the unstable rows, the verdict counts and the notes."""
    return [
        format_headline(results),
        _build_unstable_table(results),
        verdict_counts.build_verdict_count_table(results),
        *verdict_counts.list_notes(results),
    ]
