"""The results of WPT's WebNN suites, from a run or from a report."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable

from ..errors import InputError
from ..results.extra_columns import PRECISION_CATEGORY, UNMAPPED_MECHANISM, WptMetric
from ..results.kind import ResultKind
from ..results.row import REPORT_PROVIDER, ResultRow
from ..results.schema import Row
from ..results.table import ResultTable
from ..verdicts import FLAGGED, Verdict
from . import verdict_counts
from .explanation_text import format_count
from .tables import SummaryPart, Table, escape_markdown, format_cell, render_markdown_table

_REQUIREMENT_LABELS = {True: "required", False: "optional", None: "unmarked"}
_REQUIRED_COLUMNS = (
    "suite",
    "case",
    "provider",
    "required",
    "passed",
    "category",
    "message",
    "verdict",
    "cause",
    "mechanism",
)


def build_category_table(results: ResultTable) -> Table:
    """Return the number of failing subtests for each provider and failure category."""
    failing_rows = [row for row in results.columns(*_REQUIRED_COLUMNS) if not row.passed]
    counts = Counter((row.provider, row.category, row.required) for row in failing_rows)
    requirements = [requirement for requirement in _REQUIREMENT_LABELS if any(key[2] is requirement for key in counts)]
    lines = [
        {
            "provider": provider,
            "category": category,
            **{
                _REQUIREMENT_LABELS[requirement]: counts[provider, category, requirement]
                for requirement in requirements
            },
        }
        for provider, category in sorted({key[:2] for key in counts})
    ]
    return Table(lines, ("provider", "category", *(_REQUIREMENT_LABELS[requirement] for requirement in requirements)))


def _build_sections(results: ResultTable) -> list[tuple[str, Table]]:
    """Return (title, table) pairs for four classes of subtests; empty tables are omitted.

    The four tables hold those that fail WPT but are `rounding`, fail WPT and are flagged, pass WPT but are flagged, and
    fail WPT on precision and are `undecided`.
    """
    rows = results.columns(*_REQUIRED_COLUMNS, "distance", "limit", "metric")
    columns = ("case", "distance", "limit", "verdict", "cause")
    predicate_by_title: dict[str, Callable[[ResultRow], object]] = {
        "Fails WPT, but is correct rounding": lambda row: not row.passed and row.verdict == Verdict.ROUNDING,
        "Fails WPT, and is flagged": lambda row: not row.passed and row.verdict in FLAGGED,
        "Passes WPT, but is flagged": lambda row: row.passed and row.verdict in FLAGGED,
        "Fails WPT on precision, and is undecided": lambda row: (
            row.category == PRECISION_CATEGORY and row.verdict == Verdict.UNDECIDED
        ),
    }
    tables = {
        title: Table([_format_distances(row) for row in rows if predicate(row)], columns, most=12)
        for title, predicate in predicate_by_title.items()
    }
    return [(f"{title} ({len(table)}):", table) for title, table in tables.items() if table]


def format_headline(results: ResultTable) -> str:
    """Return the numbers of subtests that pass WPT's rule and that were judged.

    For results read from a report, its failures are counted instead of the passes.
    """
    if results.kind is ResultKind.PASSING_WPT_REPORT:
        return "The report has no failure. Its passes were not judged, since it does not hold their outputs."
    if REPORT_PROVIDER in results.values("provider"):
        return f"{format_count(len(results), 'reported failure')}. {verdict_counts.format_headline(results.verdict_counts, 'failure')}"
    passed_count = sum(bool(row.passed) for row in results.columns("passed"))
    return f"{passed_count:,} of {len(results):,} subtests pass by WPT's rule. {verdict_counts.format_headline(results.verdict_counts, 'subtest')}"


def build_summary(results: ResultTable) -> list[SummaryPart]:
    """Return the headline, the failure counts by category, the tables of `_build_sections`, and the notes."""
    parts: list[SummaryPart] = [format_headline(results), build_category_table(results)]
    for title, table in _build_sections(results):
        parts += [title, table]
    return [*parts, *verdict_counts.list_notes(results)]


def _group_by_suite(results: ResultTable) -> dict[str, list[ResultRow]]:
    """Return the rows by suite. Raises `InputError` if they are of several providers."""
    if len(results.values("provider")) > 1:
        raise InputError("a report is of one provider; run them one at a time")
    suites = defaultdict(list)
    for row in results.columns(*_REQUIRED_COLUMNS):
        suites[row.suite or ""].append(row)
    return suites


def format_markdown(results: ResultTable) -> str:
    """Return a Markdown report, which `triage` can read. Raises `InputError` if `results` has several providers."""
    headline, categories = format_headline(results), build_category_table(results)
    parts = [
        "# WebNN conformance",
        f"{headline} {' '.join(escape_markdown(row['ran on']) for row in verdict_counts.build_verdict_count_table(results))}",
    ]
    if categories:
        parts.append(render_markdown_table(categories, categories.columns))
    for suite, rows in _group_by_suite(results).items():
        if failing_rows := [row for row in rows if not row.passed]:
            heading = f"## {escape_markdown(suite)} ({len(failing_rows)} failing / {len(rows)} total)"
            parts += [
                heading,
                render_markdown_table(
                    [_format_failure(row) for row in failing_rows], ("Subtest", "Error", "verdict", "cause")
                ),
            ]
    if flagged_passing_rows := [
        row for row in results.columns(*_REQUIRED_COLUMNS) if row.passed and row.verdict in FLAGGED
    ]:
        parts += [
            "## Passes WPT, but is flagged",
            render_markdown_table(Table(flagged_passing_rows), ("suite", "case", "verdict", "cause")),
        ]
    return "\n\n".join(parts) + "\n"


def format_wptreport(results: ResultTable) -> str:
    """Return the text of a wptreport.json. Raises `InputError` if `results` has several providers."""

    def make_subtest_entry(row: ResultRow) -> Row:
        """Return the wptreport.json entry of the subtest in `row`."""
        failure_status = "NOTRUN" if row.mechanism == UNMAPPED_MECHANISM else "FAIL"
        status = "PASS" if row.passed else failure_status
        return {"name": _format_subtest_name(row), "status": status, "message": row.message or None}

    suite_results = [
        {
            "test": f"/webnn/conformance_tests/{suite}.https.any.html",
            "status": "OK",
            "message": None,
            "subtests": list(map(make_subtest_entry, rows)),
        }
        for suite, rows in _group_by_suite(results).items()
    ]
    run_info = {"harness": "studykit", "product": "".join(results.values("provider"))}
    return json.dumps({"run_info": run_info, "results": suite_results}, indent=1) + "\n"


def _format_subtest_name(row: ResultRow) -> str:
    """Return the subtest's name as WPT's harness prints it, with its required or optional tag."""
    return row.case if row.required is None else f"[{_REQUIREMENT_LABELS[row.required]}] {row.case}"


def _format_failure(row: ResultRow) -> Row:
    """Return `row` with the columns `Subtest` and `Error` of a Markdown report."""
    return row.to_dict() | {"Subtest": _format_subtest_name(row), "Error": row.message or "(no message)"}


def _format_distances(row: ResultRow) -> Row:
    """Return `row` for display, with `limit` and `distance` labelled if they are absolute and not in ULP."""
    if row.metric != WptMetric.ATOL:
        return row.to_dict()
    return row.to_dict() | {
        "limit": f"atol {format_cell(row.limit)}",
        "distance": row.distance and f"off by {format_cell(row.distance)}",
    }
