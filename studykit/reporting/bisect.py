"""The results of a bisection of releases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import format_name_list
from ..results.table import ResultTable
from ..verdicts import FAILING, Verdict
from .tables import SummaryPart, Table, format_cell


@dataclass(frozen=True)
class VerdictChange:
    """The last release with `old_verdict`, and the first with `new_verdict`."""

    old_release: str
    new_release: str
    old_verdict: str
    new_verdict: str

    def to_dict(self) -> dict[str, Any]:
        """Return the columns of `Results.changes`."""
        return {"from": self.old_release, "to": self.new_release, "was": self.old_verdict, "is": self.new_verdict}


def list_changes(results: ResultTable) -> list[VerdictChange]:
    """Return each change of verdict between the releases of `results`, from the oldest."""
    rows = results.columns("version", "verdict", "changed_from")
    verdicts = {row.version: row.verdict for row in rows}
    return [
        VerdictChange(row.changed_from, row.version, verdicts[row.changed_from], row.verdict)
        for row in rows
        if row.changed_from and row.version
    ]


def build_summary(results: ResultTable) -> list[SummaryPart]:
    """Return a sentence for each verdict change, and a row for each release that was tried."""
    rows = results.columns("version", "verdict", "cause")
    versions = [row.version or "" for row in rows]
    lines = [_describe_change(change, versions) for change in list_changes(results)]
    verdicts = {row.verdict for row in rows if row.verdict in (*FAILING, Verdict.ROUNDING)}
    if not verdicts:
        lines.append("No release that was tried gave a result that could be judged.")
    elif not lines:
        lines.append(f"No change was found: each release that could be judged is {verdicts.pop()}.")
    return [*lines, Table(rows).whole(), *results.own_notes]


def _describe_change(change: VerdictChange, versions: Sequence[str]) -> str:
    """Return a sentence on the verdict `change`, such as "Fixed in 1.20: 1.19 is wrong, and 1.20 is rounding."

    The entries of `versions` that lie between its two releases are named as releases that could not be judged.
    """
    if change.new_verdict == Verdict.ROUNDING:
        change_kind = "Fixed"
    elif change.old_verdict == Verdict.ROUNDING:
        change_kind = "Broken"
    else:
        change_kind = "Changed"
    skipped_versions = versions[versions.index(change.old_release) + 1 : versions.index(change.new_release)]
    skipped_text = (
        f", or in {format_name_list(skipped_versions)}, which could not be judged" if skipped_versions else ""
    )
    return f"{change_kind} in {format_cell(change.new_release)}{skipped_text}: {change.old_release} is {change.old_verdict}, and {change.new_release} is {change.new_verdict}."
