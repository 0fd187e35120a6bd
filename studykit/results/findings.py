"""Group the failing rows by root cause, and rank the groups by severity."""

import base64
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from ..formats import FORMATS
from ..ops import OPS
from ..verdicts import FAILING, Verdict
from . import severity
from .common_features import describe_common_features
from .row import ResultRow
from .severity import Severity, classify_severity, compute_error_magnitude, is_extreme_case

LIST_SEPARATOR = ", "  # between the ops, or the types, of one finding
REQUIRED_COLUMNS = (
    *("case", "op", "provider", "cause", "mechanism", "attribute", "traits", "shape", "layer"),
    *("declare", "confirmed", "after", *severity.REQUIRED_COLUMNS),
)
_ID_LENGTH = 6  # 30 bits: among a thousand findings, two share an id once in 2,000 studies
_RANGE_MECHANISMS = ("overflow", "underflow")
_OP_INDEPENDENT_MECHANISMS = ("through int32",)  # mechanisms caused by how a provider stores a dtype, whatever the op


@dataclass(frozen=True)
class RootCause:
    """What the rows of one finding have in common. Its id comes from this alone, so more cases do not change it."""

    provider: str
    verdict: str
    op: str  # empty where the cause is the provider's arithmetic
    kind: str

    @property
    def id(self) -> str:
        """A short, stable hash of the provider, verdict, op and kind."""
        digest = hashlib.sha256("\n".join([self.provider, self.verdict, self.op, self.kind]).encode()).digest()
        return base64.b32encode(digest).decode().lower()[:_ID_LENGTH]


@dataclass(frozen=True, kw_only=True)
class FindingRow:
    """A finding as a row of `Results.findings`. docs/bugs.md describes each column."""

    id: str
    harm: str  # a `Severity` value
    verdict: str
    provider: str
    op: str
    dtype: str
    cases: int
    of: int
    shared: str
    mechanism: str
    cause: str
    example: str
    confirmed: bool | None

    def to_dict(self) -> dict[str, Any]:
        """Return the value of each column."""
        return dict(vars(self))


@dataclass
class Finding:
    """A group of failing rows that have the same root cause."""

    root_cause: RootCause
    failing_rows: list[ResultRow]  # the field `row_index` of each is its index among the measured rows
    other_rows: list[ResultRow]  # the provider's other rows of the same ops and types

    @cached_property
    def severity(self) -> Severity:
        """The highest severity among the failing rows."""
        return min(map(classify_severity, self.failing_rows), key=lambda severity: severity.rank)

    @cached_property
    def most_severe_rows(self) -> list[ResultRow]:
        """The failing rows whose severity equals that of the finding."""
        return [row for row in self.failing_rows if classify_severity(row) is self.severity]

    @cached_property
    def example_rows(self) -> list[ResultRow]:
        """The failing rows, best example first, as `compute_example_score` ranks them."""
        mechanism_counts = Counter(row.mechanism for row in self.most_severe_rows)

        def compute_example_score(row: ResultRow) -> tuple[float, ...]:
            """Return a sort key that is higher the better `row` demonstrates the finding.

            It prefers, in order: a failure that recurred in a new process, a one-node case, a higher severity, elements
            outside their bound, and a case that is not exhaustive. Ties go to the more common mechanism and then the
            larger error; for a `SMALL_RESULTS` finding, to the larger ULP error.
            """
            base_score = (
                bool(row.confirmed),
                bool(row.traits),
                -classify_severity(row).rank,
                bool(row.outside),
                not row.exhaustive,
            )
            if self.severity is Severity.SMALL_RESULTS:  # none of its errors is large, but some are many ULP
                return *base_score, row.max_ulp or 0
            return *base_score, mechanism_counts[row.mechanism], compute_error_magnitude(row)

        return sorted(self.failing_rows, key=compute_example_score, reverse=True)

    @property
    def is_confirmed(self) -> bool | None:
        """Whether any of the cases failed again in a new process. None if none was rerun."""
        outcomes = [row.confirmed for row in self.failing_rows if row.confirmed is not None]
        return any(outcomes) if outcomes else None

    @property
    def sort_key(self) -> tuple[float | str, ...]:
        """The key that orders findings: most severe first, then by largest error, then by most rows of that severity.

        The error is capped at 1, and ignored for `SMALL_RESULTS` and `EXTREME_INPUTS`. Provider, op and id break ties.
        """
        error_magnitude = (
            0.0 if self.severity.is_collapsed else min(max(map(compute_error_magnitude, self.most_severe_rows)), 1.0)
        )
        return (
            self.severity.rank,
            -error_magnitude,
            -len(self.most_severe_rows),
            self.root_cause.provider,
            self.root_cause.op,
            self.root_cause.id,
        )

    def to_row(self) -> FindingRow:
        """Return the finding as a row of the findings table."""
        example = self.example_rows[0]
        return FindingRow(
            id=self.root_cause.id,
            harm=self.severity.value,
            verdict=self.root_cause.verdict,
            provider=self.root_cause.provider,
            op=LIST_SEPARATOR.join(sorted({row.op for row in self.failing_rows})),
            dtype=LIST_SEPARATOR.join(sorted({row.dtype for row in self.failing_rows})),
            cases=len(self.failing_rows),
            of=len(self.failing_rows) + len(self.other_rows),
            shared=self._describe_common_features(example),
            mechanism=example.mechanism or "",
            cause=example.cause,
            example=example.case,
            confirmed=self.is_confirmed,
        )

    def _describe_common_features(self, example: ResultRow) -> str:
        """Return the text of the `shared` column.

        If `example` would be `rounding` with a provider option, it names that option; if `example` fails only after
        other cases, it says so. Otherwise it lists the features that distinguish the most severe rows from the
        `rounding` ones.
        """
        if example.declare:
            return f"rounding with {example.declare}"
        if example.after:
            return "only after an earlier case in the same process"
        passing_rows = [row for row in self.other_rows if row.verdict == Verdict.ROUNDING]
        return describe_common_features(self.most_severe_rows, passing_rows)


def group_findings(rows: Sequence[ResultRow]) -> list[Finding]:
    """Group the failing `rows` by root cause and return the findings, most severe first.

    Findings that did not recur in a new process are included.
    """
    rows_by_key = defaultdict(list)
    for row in rows:
        rows_by_key[row.provider, row.op, row.dtype].append(row)
    failing_rows = [row for row in rows if row.verdict in FAILING]
    ordinary_failure_configurations = {_get_configuration_key(row) for row in failing_rows if not is_extreme_case(row)}
    root_causes = []
    for row in failing_rows:
        fails_only_on_extremes = (
            is_extreme_case(row) and _get_configuration_key(row) not in ordinary_failure_configurations
        )
        root_causes.append(_determine_root_cause(row, fails_only_on_extremes))
    # A whole model that fails as one of its layers does is that layer's finding. A layer's domain is its model's name.
    model_root_causes = {
        (row.provider, row.domain, row.verdict): root_cause
        for row, root_cause in zip(failing_rows[::-1], root_causes[::-1], strict=True)
        if row.layer is not None
    }
    groups = defaultdict(list)
    for row, root_cause in zip(failing_rows, root_causes, strict=True):
        groups[model_root_causes.get((row.provider, row.case, row.verdict), root_cause)].append(row)

    findings = []
    for root_cause, group_rows in groups.items():
        row_indices = {row.row_index for row in group_rows}
        keys = dict.fromkeys((row.provider, row.op, row.dtype) for row in group_rows)
        other_rows = [row for key in keys for row in rows_by_key[key] if row.row_index not in row_indices]
        findings.append(Finding(root_cause, group_rows, other_rows))
    return sorted(findings, key=lambda finding: finding.sort_key)


def _get_configuration_key(row: ResultRow) -> tuple[object, ...]:
    """Return a key that identifies the failure in `row` apart from its input values."""
    shape = () if row.shape is None else tuple(row.shape)
    return row.provider, row.op, row.verdict, row.mechanism, shape, *(row.traits or ())


def _determine_root_cause(row: ResultRow, fails_only_on_extremes: bool) -> RootCause:
    """Return the root cause by which the failing `row` is grouped: its provider, its verdict, an op and a kind.

    The op is empty, so that ops are grouped together, if a provider option explains the row, its mechanism is in
    `_OP_INDEPENDENT_MECHANISMS`, or it leaves the range of a narrower compute format only on extreme inputs. For a
    user's graph of several nodes, it is the case name. The kind is the option, the words of the error message, "range",
    "accuracy", the mechanism, "extreme" or empty. `fails_only_on_extremes` is true if the configuration of the case
    fails only on extreme inputs.
    """
    provider, verdict, mechanism = row.provider, row.verdict, row.mechanism or ""
    # Two graphs of a user's have no more in common than their label.
    op_or_case = row.op if row.op in OPS or row.traits else row.case
    if row.declare:
        return RootCause(provider, verdict, "", row.declare)
    exceeds_narrowed_range = fails_only_on_extremes and mechanism in _RANGE_MECHANISMS and _has_narrowed_range(row)
    if mechanism in _OP_INDEPENDENT_MECHANISMS or exceeds_narrowed_range:
        return RootCause(provider, verdict, "", "range" if mechanism in _RANGE_MECHANISMS else mechanism)
    if verdict == Verdict.TIMEOUT:
        return RootCause(provider, verdict, op_or_case, "")
    if verdict in (Verdict.CRASHED, Verdict.FAILED):
        return RootCause(provider, verdict, op_or_case, strip_variable_text(row.cause))
    if verdict == Verdict.INACCURATE:
        # One approximation gets several names, as its error looks different on each range of inputs.
        return RootCause(provider, verdict, op_or_case, "range" if mechanism in _RANGE_MECHANISMS else "accuracy")
    if mechanism:
        return RootCause(provider, verdict, op_or_case, f"{mechanism} {row.attribute or ''}")
    return RootCause(provider, verdict, op_or_case, "extreme" if fails_only_on_extremes else "")


def _has_narrowed_range(row: ResultRow) -> bool:
    """Return True if the largest finite value of the compute format of `row` is under half that of its dtype."""
    output_format = FORMATS.get(row.dtype)
    compute_format = FORMATS.get(row.precision or "")
    return bool(output_format and compute_format and compute_format.max_finite < output_format.max_finite / 2)


def strip_variable_text(message: str) -> str:
    """Return the words of the error `message`, without the quoted names and numbers that vary between cases.

    Only runs of ASCII letters are kept, joined by spaces.
    """
    return " ".join(re.findall(r"[A-Za-z]+", re.sub(r"'[^']*'|\"[^\"]*\"|0x\w+", " ", message)))


def get_affected_groups(finding: FindingRow) -> set[tuple[str, str, str]]:
    """Return the (op, dtype, provider) of each group of cases that the row `finding` covers.

    Every listed op is paired with every listed dtype, whether or not that pair failed.
    """
    return set(product(finding.op.split(LIST_SEPARATOR), finding.dtype.split(LIST_SEPARATOR), [finding.provider]))
