"""Text descriptions of findings."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..errors import format_name_list
from ..results.findings import LIST_SEPARATOR, FindingRow
from ..results.schema import Row
from ..results.severity import Severity
from ..results.table import ResultTable
from ..verdicts import FAILING, JUDGED
from .explanation_text import format_count
from .tables import format_cell

COLUMNS = ("id", "harm", "provider", "op", "dtype", "cases", "shared", "cause")
SEVERITY_DESCRIPTIONS = {
    Severity.CRASH: "The process dies or hangs.",
    Severity.WRONG: "No correct arithmetic gives it, on ordinary inputs.",
    Severity.LOST_DIGITS: "The formula is right, but digits are lost or a step overflows.",
    Severity.ERROR: "A valid model raises one.",
    Severity.SMALL_RESULTS: "Digits are lost only where the error is tiny relative to the largest result.",
    Severity.EXTREME_INPUTS: "It takes NaN, infinities, or numbers at the ends of the range.",
}
_LINE_WIDTH = 120
_MAX_SUMMARY_FINDINGS = 8  # each takes two lines
_MAX_NAMED_OPS = 3


def format_command(subcommand: str, directories: Sequence[Path], *arguments: str) -> str:
    """Return the shell-quoted line `studykit <subcommand> <directory> <arguments>`.

    The directory is the placeholder RESULTS unless `directories` has exactly one.
    """
    directory = str(directories[0]) if len(directories) == 1 else "RESULTS"
    return shlex.join(
        ["studykit", subcommand, f"./{directory}" if directory.startswith("-") else directory, *arguments]
    )


def add_save_commands(rows: Sequence[FindingRow], directories: Sequence[Path]) -> list[Row]:
    """Return the finding `rows`, each with a `command` that saves its reproducer from `directories`."""
    return [row.to_dict() | {"command": format_command("save", directories, row.id)} for row in rows]


def format_ops_and_dtypes(row: FindingRow) -> str:
    """Return a short phrase with the ops and dtypes of the finding `row`, or its example case if it has no op."""
    ops = row.op.split(LIST_SEPARATOR)
    op_text = (
        row.op
        if len(ops) <= _MAX_NAMED_OPS
        else f"{LIST_SEPARATOR.join(ops[:_MAX_NAMED_OPS])} and {len(ops) - _MAX_NAMED_OPS} more"
    )
    return f"{op_text or row.example} in {row.dtype}" if row.dtype else op_text or row.example


def format_case_counts(row: FindingRow) -> str:
    """Return a phrase with how many cases of the finding `row` fail, and their common features."""
    feature_suffix = f"; {row.shared}" if row.shared else ""
    return f"{row.cases:,} of {format_count(row.of, 'case')}{feature_suffix}"


def format_finding(row: FindingRow, full_cause: bool = True) -> str:
    """Return a heading and the cause of the finding `row`: wrapped if `full_cause` is true, else truncated to one line."""
    heading = f"{row.id}  {row.harm} on {format_cell(row.provider)}: {format_cell(format_ops_and_dtypes(row))} ({format_cell(format_case_counts(row))})"
    indent = " " * (len(row.id) + 2)
    if full_cause:
        return f"{heading}\n{textwrap.fill(format_cell(row.cause), _LINE_WIDTH, initial_indent=indent, subsequent_indent=indent)}"
    return (
        f"{heading}\n{indent}{textwrap.shorten(format_cell(row.cause), _LINE_WIDTH - len(indent), placeholder=' ...')}"
    )


def select_top_findings(rows: Sequence[FindingRow], target_count: int) -> list[FindingRow]:
    """Return every crash and each provider's most severe other finding among `rows`, which are sorted by severity.

    Further findings, except those of severity `SMALL_RESULTS` or `EXTREME_INPUTS`, are added until there are
    `target_count`. The result keeps the order of `rows`, and may exceed `target_count`.
    """
    worst_id_by_provider = {row.provider: row.id for row in reversed(rows) if row.harm != Severity.CRASH}
    selected_ids = {row.id for row in rows if row.harm == Severity.CRASH} | set(worst_id_by_provider.values())
    candidate_ids = [row.id for row in rows if row.id not in selected_ids and not Severity(row.harm).is_collapsed]
    selected_ids.update(candidate_ids[: max(target_count - len(selected_ids), 0)])
    return [row for row in rows if row.id in selected_ids]


def _format_severity_counts(rows: Sequence[FindingRow]) -> str:
    """Return the number of finding `rows` of each severity, as in "2 crash, 1 wrong result"."""
    return ", ".join(f"{count:,} {severity}" for severity, count in Counter(row.harm for row in rows).items())


def _format_no_findings(results: ResultTable) -> str:
    """Return the message for `results` without findings; "" if nothing was judged."""
    return "No findings among the results that were judged." if results.judged else ""


def format_top_findings(results: ResultTable, directories: Sequence[Path]) -> str:
    """Return a short listing of the most severe findings of `results`, with follow-up commands on `directories`.

    Without findings, return a sentence that says so, or "" if nothing was judged.
    """
    rows = results.finding_rows
    if not rows:
        return _format_no_findings(results)
    displayed_rows = select_top_findings(rows, _MAX_SUMMARY_FINDINGS)
    selection_note = "" if len(displayed_rows) == len(rows) else " Every crash, and each provider's worst:"
    lines = [
        f"{format_count(len(rows), 'finding')}: {_format_severity_counts(rows)}.{selection_note}",
        *(format_finding(row, full_cause=False) for row in displayed_rows),
    ]
    lines.append(f"To save one as a reproducer: {format_command('save', directories, displayed_rows[0].id)}")
    if len(displayed_rows) < len(rows):
        lines.append(f"To list the others: {format_command('findings', directories)}")
    return "\n".join(lines)


def format_finding_list(
    results: ResultTable, rows: Sequence[FindingRow], directories: Sequence[Path], show_all: bool
) -> str:
    """Return the full listing of the finding `rows` of `results`, with a `save` command on `directories`.

    Unless `show_all` is true, findings of severity `SMALL_RESULTS` or `EXTREME_INPUTS` are only counted, provided that
    there are others. If `rows` is empty, return a sentence that there is no finding, or that nothing was judged.
    """
    if not rows:
        return _format_no_findings(results) or "Nothing was judged."
    displayed_rows = [row for row in rows if show_all or not Severity(row.harm).is_collapsed] or list(rows)
    lines = [
        f"{format_count(len(rows), 'finding')}: {_format_severity_counts(rows)}.",
        *map(format_finding, displayed_rows),
    ]
    if collapsed_rows := rows[len(displayed_rows) :]:
        providers = format_name_list(list(dict.fromkeys(format_cell(row.provider) for row in collapsed_rows)))
        lines.append(f"--all adds {_format_severity_counts(collapsed_rows)}, on {providers}.")
    return "\n".join(
        [*lines, f"To save one as a reproducer: {format_command('save', directories, displayed_rows[0].id)}"]
    )


def summarize_findings_by_provider(results: ResultTable) -> list[str]:
    """Return a sentence for each provider of `results`: its finding count and worst finding, or that it has none.

    For a provider without findings, the sentence says so if its failures did not recur or nothing was judged.
    """
    sentences = []
    counts = Counter((row.provider, row.verdict) for row in results.columns("provider", "verdict"))
    for provider in results.values("provider"):
        provider_findings = [row for row in results.finding_rows if row.provider == provider]
        judged_count = sum(counts[provider, verdict] for verdict in JUDGED)
        if provider_findings:
            introduction = "the worst is" if len(provider_findings) > 1 else "it is"
            worst_text = f"{format_ops_and_dtypes(provider_findings[0])} ({provider_findings[0].harm}; {format_case_counts(provider_findings[0])})"
            sentences.append(
                f"{provider} has {format_count(len(provider_findings), 'finding')}; {introduction} {worst_text}."
            )
        elif any(counts[provider, verdict] for verdict in FAILING):
            sentences.append(f"{provider} has failures that did not recur in a fresh process.")
        elif judged_count:
            sentences.append(f"{provider} has no finding in {format_count(judged_count, 'judged result')}.")
        else:
            sentences.append(f"Nothing was judged on {provider}.")
    return sentences
