"""The typed form of a row of a WPT audit. docs/wpt.md describes each column."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class AuditRow:
    """The audit of WPT's tolerance for one WebNN operator and dtype."""

    op: str
    dtype: str
    vectors: str
    subtests: int
    metric: str
    limit: str
    honest: float
    honest_failures: int
    honest_algorithm: str | None
    audit: str
    proposed: float | None
    factor: float | None
    passing_faults: str
    evidence: str

    def to_dict(self) -> dict[str, Any]:
        """Return the value of each column."""
        return dict(vars(self))
