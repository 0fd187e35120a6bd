"""The headline, summary and problems of some results, selected by their `ResultKind`."""

from collections.abc import Callable
from typing import Any

from ..results.kind import ResultKind
from ..results.row import ResultRow
from ..results.schema import Row
from ..results.table import ResultTable
from . import (
    bisect,
    determinism,
    error_measure,
    exhaustive,
    finding_text,
    fingerprint,
    layers,
    model_outputs,
    qdq,
    verdict_counts,
    wpt,
)
from .tables import COLUMN_TITLES, SummaryPart, format_cell, render_html_table, render_text_table

_MAX_LISTED_ROWS = 30  # more rows are shown as counts
KIND_TITLES = {
    ResultKind.STUDY: "Tolerance study",
    ResultKind.CHECK: "Your own cases",
    ResultKind.LAYERS: "A model's layers",
    ResultKind.WPT: "WebNN conformance",
    ResultKind.PASSING_WPT_REPORT: "WebNN conformance",
    ResultKind.QDQ: "Quantized ops, three ways",
    ResultKind.HISTORY: "Results that depend on history",
    ResultKind.FINGERPRINT: "Fingerprints",
    ResultKind.BISECT: "Releases",
    ResultKind.EXHAUSTIVE: "Every input of an op",
    ResultKind.SHRINK: "Tolerance study",
}
# The kinds whose report shows the tolerances that are fitted to their rows.
KINDS_WITH_TOLERANCES = frozenset({ResultKind.STUDY, ResultKind.QDQ, ResultKind.EXHAUSTIVE, ResultKind.SHRINK})


class RowView(dict[str, Any]):
    """One result row with its summaries, which displays as a table of its main columns."""

    def _get_display_rows(self) -> list[Row]:
        """Return a (title, value) table row for each main column that has a value, except a misleading ULP error."""
        displayed_columns = (
            "case dataset output provider device verdict cause max_ulp over_budget outside elements precision"
        )
        row = ResultRow.from_items(self.items())
        hidden_column = error_measure.ULP_COLUMN if error_measure.is_ulp_misleading(row) else None
        return [
            {"": COLUMN_TITLES.get(key) or key.replace("_", " "), "value": self[key]}
            for key in displayed_columns.split()
            if self.get(key) is not None and key != hidden_column
        ]

    def __repr__(self) -> str:
        """Return the main columns as a text table without a header line."""
        return render_text_table(self._get_display_rows(), ("", "value")).partition("\n")[2]

    def _repr_html_(self) -> str:
        """Return the main columns as an HTML table, for Jupyter."""
        return render_html_table(self._get_display_rows(), ("", "value"))


def list_problems(results: ResultTable) -> list[str]:
    """Return a sentence for each failure of `results` that no verdict shows, such as a target that is not met."""
    if results.kind is ResultKind.CHECK:
        return model_outputs.list_problems(results)
    return layers.list_problems(results) if results.kind is ResultKind.LAYERS else []


def format_headline(results: ResultTable) -> str:
    """Return the first sentences of the summary of `results`, which say how many rows were judged and flagged."""
    formatter = _HEADLINE_FORMATTERS.get(results.kind)
    return formatter(results) if formatter else verdict_counts.format_headline(results.verdict_counts)


def format_answer(results: ResultTable) -> str:
    """Return the headline of `results`, and what was found on each provider."""
    if results.kind is ResultKind.LAYERS:
        return layers.format_answer(results)
    return " ".join(
        [
            format_headline(results),
            *finding_text.summarize_findings_by_provider(results),
            *verdict_counts.describe_unavailable_providers(results),
        ]
    )


def build_summary(results: ResultTable) -> list[SummaryPart]:
    """Return the sentences and tables that a terminal, a notebook and the report show of `results`."""
    return _SUMMARY_BUILDERS[results.kind](results)


def _build_study_summary(results: ResultTable) -> list[SummaryPart]:
    """Return the headline, the rows (their verdict counts if there are over `_MAX_LISTED_ROWS`), and the notes."""
    table = (
        model_outputs.build_row_table(results)
        if len(results) <= _MAX_LISTED_ROWS
        else verdict_counts.build_verdict_count_table(results)
    )
    return [format_headline(results), table, *verdict_counts.list_notes(results)]


def _build_shrink_summary(results: ResultTable) -> list[SummaryPart]:
    """Return the verdict of the shrunk case, the outcome of shrinking, and the notes."""
    row = results.find_worst_row()
    verdict_line = f"{format_cell(row.op)} on {format_cell(row.provider)}: {row.verdict}. {format_cell(row.cause)}"
    return [verdict_line, results.outcome_message, *verdict_counts.list_notes(results)]


_HEADLINE_FORMATTERS: dict[ResultKind, Callable[[ResultTable], str]] = {
    ResultKind.CHECK: model_outputs.format_headline,
    ResultKind.LAYERS: layers.format_headline,
    ResultKind.WPT: wpt.format_headline,
    ResultKind.PASSING_WPT_REPORT: wpt.format_headline,
    ResultKind.QDQ: qdq.format_headline,
    ResultKind.HISTORY: determinism.format_headline,
}
_SUMMARY_BUILDERS: dict[ResultKind, Callable[[ResultTable], list[SummaryPart]]] = {
    ResultKind.STUDY: _build_study_summary,
    ResultKind.CHECK: model_outputs.build_summary,
    ResultKind.LAYERS: layers.build_summary,
    ResultKind.WPT: wpt.build_summary,
    ResultKind.PASSING_WPT_REPORT: wpt.build_summary,
    ResultKind.QDQ: qdq.build_summary,
    ResultKind.HISTORY: determinism.build_summary,
    ResultKind.FINGERPRINT: fingerprint.build_summary,
    ResultKind.BISECT: bisect.build_summary,
    ResultKind.EXHAUSTIVE: exhaustive.build_summary,
    ResultKind.SHRINK: _build_shrink_summary,
}
