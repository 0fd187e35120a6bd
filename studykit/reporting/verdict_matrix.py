"""A matrix of ops by providers with the verdict counts of each pair."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ..results.table import ResultTable
from ..verdicts import FLAGGED, JUDGED, Verdict


@dataclass(frozen=True)
class VerdictCell:
    """The verdict counts of one op on one provider."""

    verdicts: Counter[str]

    def _count_verdicts(self, *verdicts: str) -> int:
        """Return the number of cases that have one of `verdicts`."""
        return sum(self.verdicts[verdict] for verdict in verdicts)

    @property
    def flagged_count(self) -> int:
        """The number of cases that are `inaccurate` or `wrong`."""
        return self._count_verdicts(*FLAGGED)

    @property
    def judged_count(self) -> int:
        """The number of cases that are `rounding` or flagged."""
        return self._count_verdicts(*JUDGED)

    @property
    def error_count(self) -> int:
        """The number of cases that ended in a crash, a timeout or an error."""
        return self._count_verdicts(Verdict.CRASHED, Verdict.TIMEOUT, Verdict.FAILED)

    @property
    def unjudged_count(self) -> int:
        """The number of cases that are `undecided` or `unsupported`."""
        return self._count_verdicts(Verdict.UNDECIDED, Verdict.UNSUPPORTED)

    @property
    def flagged_fraction(self) -> float:
        """The fraction of the judged cases that are flagged; NaN if none was judged."""
        return self.flagged_count / self.judged_count if self.judged_count else float("nan")

    @property
    def label(self) -> str:
        """The text of the cell, such as "2 of 10, crash"; the most common verdict if no case was judged.

        It is "not run" if there is no case.
        """
        if not self.judged_count:
            return self.verdicts.most_common(1)[0][0] if self.verdicts else "not run"
        count_text = f"{self.flagged_count} of {self.judged_count}"
        if self._count_verdicts(Verdict.CRASHED, Verdict.TIMEOUT):
            return f"{count_text}, crash"
        return f"{count_text}, error" if self.error_count else count_text


@dataclass(frozen=True)
class VerdictMatrix:
    """The verdict counts of each (op, provider) pair."""

    ops: list[str]
    providers: list[str]
    cells: dict[tuple[str, str], VerdictCell]


def build_verdict_matrix(results: ResultTable) -> VerdictMatrix:
    """Count the verdicts of `results` for each op and provider."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in results.columns("op", "provider", "verdict"):
        counts[row.op, row.provider][row.verdict] += 1
    ops, providers = results.values("op"), results.values("provider")
    return VerdictMatrix(
        ops, providers, {(op, provider): VerdictCell(counts[op, provider]) for op in ops for provider in providers}
    )
