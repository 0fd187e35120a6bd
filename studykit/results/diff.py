"""Compare two sets of results, and list what got worse by more than sampling noise."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np

from ..ops.input_distributions import is_edge_domain
from ..verdicts import JUDGED, Verdict
from .extra_columns import Stability
from .row import ResultRow

_GROUP_COLUMNS = ("provider", "op", "dtype", "domain")
COLUMNS = ("change", *_GROUP_COLUMNS, "cases", "verdict", "cause")
_VERDICT_RANK: dict[str, int] = {
    Verdict.ROUNDING: 0,
    Verdict.UNDECIDED: 0,
    Verdict.INACCURATE: 1,
    Verdict.UNSUPPORTED: 2,
    Verdict.FAILED: 2,
    Verdict.WRONG: 3,
    Verdict.TIMEOUT: 3,
    Verdict.CRASHED: 3,
}
_MIN_ERROR_GROWTH = 1.5  # the smallest growth factor of the RMS error that is reported


class ChangeKind(StrEnum):
    """The values of the column `change`."""

    VERDICT = "verdict"
    ERROR = "error"
    RULE = "rule"
    MISSING = "missing"
    UNJUDGED = "unjudged"


@dataclass(frozen=True, kw_only=True)
class ChangeRow:
    """One regression. `provider`, `op`, `dtype` and `domain` are None if it concerns the whole comparison."""

    provider: str | None = None
    op: str | None = None
    dtype: str | None = None
    domain: str | None = None
    change: ChangeKind
    cases: int
    case: str | None
    verdict: str
    max_ulp: float | None
    cause: str

    def to_dict(self) -> dict[str, Any]:
        """Return the value of each column."""
        return vars(self) | {"change": self.change.value}


@dataclass(frozen=True)
class ResultDiff:
    """The regressions between two sets of results, and how many cases could be compared."""

    changes: list[ChangeRow]
    old_case_count: int
    compared_count: int  # the old cases that are judged in both sets


def diff_results(old_rows: Sequence[ResultRow], new_rows: Sequence[ResultRow], is_finished: bool = True) -> ResultDiff:
    """Return the regressions from `old_rows` to `new_rows`, by provider, op, dtype and domain.

    A change is a result that is worse, no longer judged, or missing. `is_finished` tells whether the study of
    `new_rows` ran to its end. If nothing else changed, an unfinished study or the lack of any comparable case gives one
    `unjudged` change.
    """
    provider_mapping = _match_provider_labels({row.provider for row in old_rows}, {row.provider for row in new_rows})
    new_rows_by_case: dict[Any, list[ResultRow]] = defaultdict(list)
    for row in new_rows:
        new_rows_by_case[row.provider, row.case, row.suite].append(row)
    digests = {row.digest for row in old_rows}
    groups: dict[Any, list[tuple[ResultRow, ResultRow | None]]] = defaultdict(list)
    for row in old_rows:
        provider = provider_mapping.get(row.provider, row.provider)
        matching_rows = [
            other
            for other in new_rows_by_case[provider, row.case, row.suite]
            if _is_same_dataset_and_output(row, other)
        ]
        # Of several rows under one name, the worst counts, unless the baseline has that very row too.
        candidates = [other for other in matching_rows if other.digest == row.digest or other.digest not in digests]
        matching_row = max(
            candidates, key=lambda other: (_VERDICT_RANK[other.verdict], other.digest == row.digest), default=None
        )
        groups[provider, row.op, row.dtype, row.domain].append((row, matching_row))
    all_changes, compared_count = [], 0
    for key, group in groups.items():
        pairs = [(old_row, new_row) for old_row, new_row in group if new_row]
        compared_count += sum(old_row.verdict in JUDGED and new_row.verdict in JUDGED for old_row, new_row in pairs)
        regression = None
        if pairs:
            regression = _find_verdict_change(pairs) or _find_error_growth(pairs) or _find_source_rule_change(pairs)
        changes = [regression, _find_unjudged_change(pairs)]
        if missing_rows := [old_row for old_row, new_row in group if not new_row]:
            changes.append(_make_absence_change(ChangeKind.MISSING, missing_rows, "The new results lack these cases."))
        provider, op, dtype, domain = key
        all_changes += [
            replace(change, provider=provider, op=op, dtype=dtype, domain=domain) for change in changes if change
        ]
    if not is_finished and not all_changes:
        unfinished_change = _make_absence_change(
            ChangeKind.UNJUDGED, new_rows, "The new study is unfinished, or has rows of an earlier build."
        )
        all_changes.append(unfinished_change)
    if not compared_count and not all_changes:
        no_overlap_change = _make_absence_change(
            ChangeKind.UNJUDGED, old_rows, "No case is judged in both, so nothing was compared."
        )
        all_changes.append(no_overlap_change)
    return ResultDiff(
        sorted(all_changes, key=lambda row: row.change in (ChangeKind.MISSING, ChangeKind.UNJUDGED)),
        len(old_rows),
        compared_count,
    )


def _is_same_dataset_and_output(old_row: ResultRow, new_row: ResultRow) -> bool:
    """Return True if two rows of one case have the same dataset and output. None matches any value."""
    return all(
        None in pair or pair[0] == pair[1]
        for pair in ((old_row.dataset, new_row.dataset), (old_row.output, new_row.output))
    )


def _make_absence_change(change: ChangeKind, rows: Sequence[ResultRow], cause: str) -> ChangeRow:
    """Return a change row of kind `change` for `rows` that could not be compared, with the message `cause`.

    Its verdict is `undecided`, and it names the case of the first row, if there is one.
    """
    case = rows[0].case if rows else None
    return ChangeRow(
        change=change, cases=len(rows), case=case, verdict=Verdict.UNDECIDED.value, max_ulp=None, cause=cause
    )


def _find_unjudged_change(pairs: Sequence[tuple[ResultRow, ResultRow]]) -> ChangeRow | None:
    """Return a change row if some (old, new) `pairs` with identical inputs are no longer judged, else None.

    Pairs whose verdict became worse are left to `_find_verdict_change`.
    """
    unjudged_pairs = [
        (old_row, new_row) for old_row, new_row in pairs if old_row.verdict in JUDGED and new_row.verdict not in JUDGED
    ]
    unjudged_pairs = [
        (old_row, new_row)
        for old_row, new_row in unjudged_pairs
        if old_row.digest == new_row.digest and _VERDICT_RANK[new_row.verdict] <= _VERDICT_RANK[old_row.verdict]
    ]
    if not unjudged_pairs:
        return None
    first_old_row, first_new_row = unjudged_pairs[0]
    return _make_change_row(ChangeKind.UNJUDGED, unjudged_pairs, f"Was {first_old_row.verdict}. {first_new_row.cause}")


def _find_source_rule_change(pairs: Sequence[tuple[ResultRow, ResultRow]]) -> ChangeRow | None:
    """Return a change row if some (old, new) `pairs` newly fail their source's pass criterion, else None.

    That criterion is WPT's, onnxruntime's for QDQ, or determinism. Only pairs with identical inputs count.
    """

    def passes_source_rule(row: ResultRow) -> bool:
        """Return True unless `row` fails its source's pass criterion or is nondeterministic."""
        return row.passed is not False and row.history in (None, Stability.STABLE)

    failing_pairs = [
        (old_row, new_row)
        for old_row, new_row in pairs
        if passes_source_rule(old_row) and not passes_source_rule(new_row) and old_row.digest == new_row.digest
    ]
    if not failing_pairs:
        return None
    return _make_change_row(
        ChangeKind.RULE, failing_pairs, f"It passed its own rule before. {failing_pairs[0][1].cause}"
    )


def _match_provider_labels(old_labels: set[str], new_labels: set[str]) -> dict[str, str]:
    """Map provider labels that are only in `old_labels` to their counterparts that are only in `new_labels`.

    Labels match by name (`cpu@1.26.0` with `cpu`), or because each side has only one unmatched label.
    """
    removed_labels, added_labels = old_labels - new_labels, new_labels - old_labels
    if len(removed_labels) == len(added_labels) == 1:
        return {removed_labels.pop(): added_labels.pop()}

    def get_provider_name(label: str) -> str:
        """Return `label` without its version and options."""
        return label.partition(":")[0].partition("@")[0]

    matches = {
        label: [other for other in added_labels if get_provider_name(other) == get_provider_name(label)]
        for label in removed_labels
    }
    return {label: candidates[0] for label, candidates in matches.items() if len(candidates) == 1}


def _make_change_row(change: ChangeKind, pairs: Sequence[tuple[ResultRow, ResultRow]], cause: str) -> ChangeRow:
    """Return a change row of kind `change` that counts `pairs` and cites the new row of the first pair."""
    row = pairs[0][1]
    return ChangeRow(
        change=change, cases=len(pairs), case=row.case, verdict=row.verdict, max_ulp=row.max_ulp, cause=cause
    )


def _find_verdict_change(pairs: Sequence[tuple[ResultRow, ResultRow]]) -> ChangeRow | None:
    """Return a change row if verdicts of the (old, new) `pairs` got worse by more than chance, else None.

    A verdict is worse if its `_VERDICT_RANK` is higher, or if a crash or timeout became `wrong`. On identical inputs,
    any worse verdict counts. On other inputs, one beyond `inaccurate` counts if all old rows were `rounding` or
    `undecided` and their domain is not one of extreme inputs. If none counts so, all do if a sign test of worse against
    better verdicts gives p < 0.005.
    """
    worse_pairs = [
        (old_row, new_row)
        for old_row, new_row in pairs
        if _VERDICT_RANK[new_row.verdict] > _VERDICT_RANK[old_row.verdict]
    ]
    # A crash or a timeout that becomes a wrong result counts as worse, although it has the same rank.
    worse_pairs += [
        (old_row, new_row)
        for old_row, new_row in pairs
        if new_row.verdict == Verdict.WRONG and old_row.verdict in (Verdict.CRASHED, Verdict.TIMEOUT)
    ]
    improved_count = sum(_VERDICT_RANK[new_row.verdict] < _VERDICT_RANK[old_row.verdict] for old_row, new_row in pairs)
    # On the same inputs any change is real. On fresh ones, a borderline verdict can flip by chance.
    had_no_failures = all(not _VERDICT_RANK[old_row.verdict] for old_row, _ in pairs)
    was_clean = had_no_failures and not is_edge_domain(pairs[0][0].domain)
    significant_pairs = [
        (old_row, new_row)
        for old_row, new_row in worse_pairs
        if old_row.digest == new_row.digest or (was_clean and _VERDICT_RANK[new_row.verdict] > 1)
    ]
    # A one-sided sign test of whether more verdicts got worse than better.
    changed_count = len(worse_pairs) + improved_count
    p_value = sum(math.comb(changed_count, k) for k in range(improved_count + 1)) / 2**changed_count
    significant_pairs = significant_pairs or (worse_pairs if p_value < 0.005 else [])
    if not significant_pairs:
        return None
    first_old_row, first_new_row = significant_pairs[0]
    return _make_change_row(
        ChangeKind.VERDICT, significant_pairs, f"Was {first_old_row.verdict}. {first_new_row.cause}"
    )


def _find_error_growth(pairs: Sequence[tuple[ResultRow, ResultRow]]) -> ChangeRow | None:
    """Return a change row if the pooled RMS error of the (old, new) `pairs` grew significantly, else None.

    RMS error is compared in units of the oracle's standard deviation, so tensors of any scale can be pooled. Only pairs
    with an unchanged verdict and an RMS error count. They need at least 256 elements in total, and growth by more than
    the factor `_MIN_ERROR_GROWTH`. Unless all inputs are identical, there must also be at least 6 pairs, whose mean log
    ratio exceeds 8 standard errors.
    """
    pairs = [
        (old_row, new_row)
        for old_row, new_row in pairs
        if old_row.verdict == new_row.verdict and old_row.rms is not None and new_row.rms is not None
    ]
    if not pairs:
        return None
    weights = np.array([old_row.elements for old_row, _ in pairs], float)
    old_rms, new_rms = (np.array([pair[i].rms for pair in pairs], float) for i in (0, 1))
    with np.errstate(all="ignore"):
        growth = math.sqrt((weights @ new_rms**2) / (weights @ old_rms**2))
        log_ratios = np.log((new_rms + 0.01) / (old_rms + 0.01))
        is_significant = len(pairs) >= 6 and log_ratios.mean() > 8 * log_ratios.std(ddof=1) / math.sqrt(len(pairs))
    has_same_inputs = all(old_row.digest == new_row.digest for old_row, new_row in pairs)
    if growth > _MIN_ERROR_GROWTH and weights.sum() >= 256 and (has_same_inputs or is_significant):
        return _make_change_row(ChangeKind.ERROR, pairs, f"The RMS error is {growth:.2g} times what it was.")
    return None
