"""The content of the HTML report: the summary, the providers, the findings, the tolerances and the verdict matrix."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ...results.findings import LIST_SEPARATOR, FindingRow
from ...results.kind import ResultKind
from ...results.row import REPORT_PROVIDER
from ...results.severity import Severity
from ...results.table import ResultTable
from ...tolerances.table import get_fitted_table
from ...verdicts import FAILING, JUDGED
from ...version import __version__
from .. import finding_text, summaries, verdict_counts
from ..explanation_text import format_count
from ..tables import SummaryPart, Table, format_cell, get_column_titles, is_numeric
from ..verdict_matrix import build_verdict_matrix
from . import tolerance_section

_TEMPLATE_DIRECTORY = Path(__file__).parent
_JINJA_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA_ENVIRONMENT.filters |= {
    "format_cell": format_cell,
    "get_column_titles": get_column_titles,
    "format_ops_and_dtypes": finding_text.format_ops_and_dtypes,
    "format_case_counts": finding_text.format_case_counts,
}
_JINJA_ENVIRONMENT.globals |= {
    "is_numeric": is_numeric,
    "format_count": format_count,
    "ratio_to_x": tolerance_section.ratio_to_x,
    "ticks": tolerance_section.TICKS,
}
_MAX_TABLE_ROWS = 500  # of one table in a command's summary
_TOP_FINDING_COUNT = 10


@dataclass(frozen=True)
class ProviderOverview:
    """The counts and the findings of one provider."""

    provider: str
    ran_on: str
    result_count: int
    judged_count: int
    failing_count: int
    unjudged_text: str  # how many have each other verdict
    findings: Sequence[FindingRow]

    @property
    def severity_counts(self) -> Counter[str]:
        """The number of findings of each severity."""
        return Counter(row.harm for row in self.findings)


@dataclass(frozen=True)
class CommandSummary:
    """The summary of the rows that one command produced."""

    title: str
    parts: Sequence[SummaryPart]


def _build_provider_overviews(results: ResultTable, findings: Sequence[FindingRow]) -> list[ProviderOverview]:
    """Return an overview of each provider of `results`, with its rows among `findings`.

    A provider that ran on several releases or devices has an overview for each.
    """
    overviews = []
    for row in verdict_counts.build_verdict_count_table(results):
        counts = {verdict: count for verdict, count in row.items() if verdict not in ("provider", "ran on")}
        unjudged_text = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count and name not in JUDGED)
        judged_count, failing_count = (
            sum(counts.get(verdict, 0) for verdict in verdict_group) for verdict_group in (JUDGED, FAILING)
        )
        provider_findings = [finding for finding in findings if finding.provider == row["provider"]]
        overviews.append(
            ProviderOverview(
                row["provider"],
                row["ran on"],
                sum(counts.values()),
                judged_count,
                failing_count,
                unjudged_text,
                provider_findings,
            )
        )
    return overviews


def _build_command_summaries(results_by_command: Sequence[ResultTable]) -> list[CommandSummary]:
    """Return a summary for each of `results_by_command`, except for a study, which the rest of the page describes."""

    def get_summary_parts(results: ResultTable) -> list[SummaryPart]:
        """Return the summary parts of `results` without the counts and the notes, which the page shows once.

        Tables display at most `_MAX_TABLE_ROWS` rows.
        """
        counts = verdict_counts.build_verdict_count_table(results)
        notes = verdict_counts.list_notes(results)
        summary_parts = [
            part for part in summaries.build_summary(results) if part and part != counts and part not in notes
        ]
        return [part if isinstance(part, str) else Table(part, part.columns, _MAX_TABLE_ROWS) for part in summary_parts]

    return [
        CommandSummary(summaries.KIND_TITLES[command_results.kind], get_summary_parts(command_results))
        for command_results in results_by_command
        if command_results.kind is not ResultKind.STUDY
    ]


def render_report(results: ResultTable) -> str:
    """Return the HTML report of `results` as one self-contained page."""
    results_by_command = results.split_by_kind()
    findings = results.finding_rows
    directories = [Path(directory.resolve().name) for directory in results.directories]
    rows_template = _JINJA_ENVIRONMENT.get_template("rows.html")
    has_tolerances = any(
        command_results.kind in summaries.KINDS_WITH_TOLERANCES for command_results in results_by_command
    )
    blocks = []
    if has_tolerances and (table := get_fitted_table(results)):
        blocks = tolerance_section.build_tolerance_blocks(table, lambda rows: rows_template.render(rows=rows))
    links = {(op, row.provider): f"#{row.id}" for row in reversed(findings) for op in row.op.split(LIST_SEPARATOR)}
    script = (_TEMPLATE_DIRECTORY / "report.js").read_text(encoding="utf-8")
    return _JINJA_ENVIRONMENT.get_template("report.html").render(
        title=summaries.KIND_TITLES[results_by_command[0].kind] if len(results_by_command) == 1 else "Results",
        version=__version__,
        headline=summaries.format_headline(results),
        command_summaries=_build_command_summaries(results_by_command),
        judged_count=results.judged,
        notes=verdict_counts.list_notes(results),
        provider_overviews=_build_provider_overviews(results, findings),
        findings=findings,
        save_commands={
            row.id: finding_text.format_command("save", directories, row.id)
            for row in findings
            if row.provider != REPORT_PROVIDER
        },
        top_findings=finding_text.select_top_findings(findings, _TOP_FINDING_COUNT),
        severity_descriptions={
            severity.value: finding_text.SEVERITY_DESCRIPTIONS[severity]
            for severity in Severity
            if any(row.harm == severity for row in findings)
        },
        collapsed_severities=[severity.value for severity in Severity if severity.is_collapsed],
        blocks=blocks,
        tolerance_links={block.op: f"#{block.anchor}" for block in reversed(blocks)},
        finding_links=links,
        verdict_matrix=build_verdict_matrix(results),
        processors=[name for name in results.values("cpu") if name],
        seeds=list(dict.fromkeys(provenance.study["seed"] for provenance in results.provenances if provenance.study)),
        style=(_TEMPLATE_DIRECTORY / "report.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
