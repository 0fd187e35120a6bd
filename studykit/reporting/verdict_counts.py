"""Counts of what was judged. Every summary starts with them, so that unjudged results do not look clean."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from ..errors import format_name_list
from ..results.judge_version import get_common_version
from ..results.provenance import UNFINISHED_WARNING
from ..results.table import ResultTable
from ..verdicts import FLAGGED, JUDGED, Verdict
from .explanation_text import format_count
from .tables import Table


def format_headline(
    verdict_counts: Mapping[str, int], noun: str = "result", unflagged_text: str = "none flagged"
) -> str:
    """Summarize `verdict_counts`, as in "Judged 12 of 15 results: 1 flagged. Not judged: 3 unsupported."

    `noun` names what is counted. `unflagged_text` replaces the flagged count when that is 0.
    """
    total_count = sum(verdict_counts.values())
    judged_count = sum(verdict_counts.get(verdict, 0) for verdict in JUDGED)
    flagged_count = sum(verdict_counts.get(verdict, 0) for verdict in FLAGGED)
    if not total_count:
        return f"There is no {noun}, so nothing was judged."
    flagged_text = f"{flagged_count:,} flagged" if flagged_count else unflagged_text
    outcome = f": {flagged_text}" if judged_count else ""
    judged_sentence = f"Judged {judged_count:,} of {format_count(total_count, noun)}{outcome}."
    unjudged_parts = [
        f"{verdict_counts[verdict]:,} {verdict}"
        for verdict in Verdict
        if verdict not in JUDGED and verdict_counts.get(verdict)
    ]
    return f"{judged_sentence} Not judged: {', '.join(unjudged_parts)}." if unjudged_parts else judged_sentence


def build_verdict_count_table(results: ResultTable) -> Table:
    """Return a table with a row per provider of `results`: its count of each verdict, its release and its device.

    A provider that ran on several releases or devices has a row for each.
    """
    rows = results.columns("provider", "verdict", "release", "device")
    counts = Counter((row.provider, row.release, row.device, row.verdict) for row in rows)
    verdicts = [verdict.value for verdict in Verdict if results.verdict_counts[verdict]]
    lines = [
        {
            "provider": key[0],
            **{verdict_name: counts[(*key, verdict_name)] for verdict_name in verdicts},
            "ran on": f"{key[1]}; {key[2]}",
        }
        for key in dict.fromkeys(key[:3] for key in counts)
    ]
    return Table(lines, ("provider", *verdicts, "ran on"))


def describe_unavailable_providers(results: ResultTable) -> list[str]:
    """Return a sentence for each provider that the study of `results` requested but could not start.

    Providers that nevertheless have rows are omitted.
    """
    providers_with_rows = set(results.table["provider"].unique().to_pylist())
    reason_by_provider = {
        name: reason
        for provenance in results.provenances
        for name, reason in provenance.missing.items()
        if name not in providers_with_rows
    }
    return [f"Not run: {reason}." for reason in reason_by_provider.values()]


def describe_unjudged_ops(results: ResultTable, ops: Sequence[str]) -> list[str]:
    """Return a sentence for each of `ops` that has no judged row, or only `undecided` rows on some provider."""
    verdicts: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in results.columns("op", "provider", "verdict"):
        verdicts[row.op, row.provider].add(row.verdict)
    judged_ops = {op for (op, _), op_verdicts in verdicts.items() if op_verdicts.intersection(JUDGED)}
    sentences = [f"No case of {op} was judged." for op in ops if op not in judged_ops]
    for (op, provider), op_verdicts in verdicts.items():
        if op in ops and op in judged_ops and op_verdicts == {Verdict.UNDECIDED}:
            sentences.append(f"No case of {op} was judged on {provider}.")
    return sentences


def describe_unsupported_rows(results: ResultTable) -> list[str]:
    """Return a sentence for each provider that has `unsupported` rows, with their ops and types."""
    groups = defaultdict(list)
    for row in results.columns("op", "dtype", "provider", "verdict"):
        if row.verdict == Verdict.UNSUPPORTED:
            groups[row.provider].append(f"{row.op} in {row.dtype}")
    return [
        f"{provider} does not support {format_count(len(cases), 'case')}, of {format_name_list(list(dict.fromkeys(cases)))}. "
        "To allow that, list them with --expect FILE.toml --update."
        for provider, cases in groups.items()
    ]


def list_caveats(results: ResultTable) -> list[str]:
    """Return warnings about `results` as a whole.

    They cover unfinished studies, providers without judged rows, failures that did not recur, and mixed judge
    versions.
    """
    caveats = [] if results.finished else [UNFINISHED_WARNING]
    caveats += describe_unavailable_providers(results)
    if results.judged:
        caveats += [f"Nothing was judged on {provider}." for provider in results.find_unjudged_providers()]
    rerun_findings = results.all_findings if results.has("confirmed") else []
    if unconfirmed_findings := [finding for finding in rerun_findings if finding.is_confirmed is False]:
        descriptions = [
            f"{finding.example_rows[0].op} on {finding.root_cause.provider}" for finding in unconfirmed_findings
        ]
        locations = format_name_list(list(dict.fromkeys(descriptions)))
        failure_text = format_count(sum(len(finding.failing_rows) for finding in unconfirmed_findings), "failure")
        caveats.append(f"{failure_text} did not recur in a fresh process, and so made no finding: {locations}.")
    if len({get_common_version(judge_version) for judge_version in results.values("method") if judge_version}) > 1:
        caveats.append("Several versions of the kit judged these rows. Running a study again renews its own.")
    return caveats


def list_notes(results: ResultTable) -> list[str]:
    """Return the caveats of `results`, and then the notes of the command that produced them."""
    return [*list_caveats(results), *results.own_notes]
