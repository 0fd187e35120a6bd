"""Rerun a case of each of a study's findings in a new process. A failure that does not recur is no finding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..case import Case
from ..generators.study_cases import regenerate_from_spec
from ..providers import Provider
from ..results.findings import Finding
from ..results.record import Role
from ..results.row import ResultRow
from ..results.table import ResultTable
from ..verdict import CaseJudge
from .judged_run import reproduce_failure, reproduce_with_prerequisites

_MAX_EXAMPLE_COUNT = 3  # of one finding, tried before it counts as unconfirmed
_RECENT_CASE_COUNT = 16  # cases of any op; a stale buffer holds what the last few left there
_MAX_SAME_OP_CANDIDATES = 128  # a cache may confuse their kernels with the failing case's


@dataclass(frozen=True)
class _ConfirmationTask:
    """A failure to reproduce: its case, its verdict, and the cases that may have to run before it."""

    case: Case
    verdict: str
    candidate_cases: Sequence[Case]  # empty to run the case by itself


def _attempt_reproduction(provider: Provider, task: _ConfirmationTask) -> list[str] | None:
    """Rerun `task` on `provider` in a new process; return None if its failure does not recur.

    Otherwise return the names of those of `task.candidate_cases` that ran before it, which is an empty list if it has
    none.
    """
    judge = CaseJudge(task.case)
    if task.candidate_cases:
        judged_run = reproduce_with_prerequisites(provider, judge, task.verdict, task.candidate_cases)
    else:
        judged_run = reproduce_failure(provider, judge, task.verdict)
    return None if judged_run is None else [case.name for case in judged_run.prerequisite_cases]


def _regenerate_case(row: ResultRow) -> Case:
    """Return the case of `row`, a row of a study, from its generator parameters."""
    assert row.recipe is not None
    return regenerate_from_spec(row.recipe)


def find_candidate_rows(rows: Sequence[ResultRow], row: ResultRow) -> list[ResultRow]:
    """Return those of `rows` whose cases may have left the state that the failure in `row` needs, in run order.

    They are earlier rows of the same provider: the last `_RECENT_CASE_COUNT`, and the first of each of up to
    `_MAX_SAME_OP_CANDIDATES` configurations of the same op.
    """
    earlier_rows = [earlier_row for earlier_row in rows[: row.row_index] if earlier_row.provider == row.provider]
    configurations: dict[tuple[str, ...], ResultRow] = {}
    for earlier_row in earlier_rows:
        if earlier_row.op == row.op:
            configurations.setdefault((str(earlier_row.shape), *(earlier_row.traits or ())), earlier_row)
    candidates = [*list(configurations.values())[:_MAX_SAME_OP_CANDIDATES], *earlier_rows[-_RECENT_CASE_COUNT:]]
    candidates_by_index = {candidate.row_index: candidate for candidate in candidates}
    return sorted(candidates_by_index.values(), key=lambda candidate: candidate.row_index)


def confirm_findings(table: pa.Table, runner: Any) -> pa.Table:
    """Rerun the unconfirmed findings of `table` on the providers of `runner`.

    Returns `table` with the columns `confirmed` and `after` set in the rows that were rerun. Up to `_MAX_EXAMPLE_COUNT`
    examples of a finding run alone, and then after earlier cases. Findings of other providers are skipped.
    """
    results, platforms = ResultTable(table), runner.get_platforms()
    pending_findings = [
        finding
        for finding in results.all_findings
        if not finding.is_confirmed and finding.root_cause.provider in platforms
    ]
    outcomes: dict[int, list[str] | None] = {}

    def rerun_examples(findings: Sequence[Finding], example_index: int, uses_history: bool) -> list[Finding]:
        """Rerun example `example_index` of each of `findings`, and return the findings that remain unconfirmed.

        With `uses_history`, the candidate earlier cases run first. Each result is recorded in `outcomes`. A finding
        without that example is not rerun.
        """
        rows = [
            finding.example_rows[example_index] for finding in findings if example_index < len(finding.example_rows)
        ]
        tasks = []
        for row in rows:
            candidate_rows = find_candidate_rows(results.summary_rows, row) if uses_history else []
            candidate_cases = [_regenerate_case(candidate_row) for candidate_row in candidate_rows]
            tasks.append((row.provider, _ConfirmationTask(_regenerate_case(row), row.verdict, candidate_cases)))
        for row, prerequisite_names in zip(rows, runner.run_labelled_tasks(_attempt_reproduction, tasks), strict=True):
            outcomes[row.row_index] = prerequisite_names
        return [
            finding
            for finding in findings
            if all(outcomes.get(row.row_index) is None for row in finding.example_rows[:_MAX_EXAMPLE_COUNT])
        ]

    for uses_history in False, True:
        for example_index in range(_MAX_EXAMPLE_COUNT):
            pending_findings = rerun_examples(pending_findings, example_index, uses_history)
    if not outcomes:
        return table
    measured_indices = np.flatnonzero(np.array(table["role"].to_pylist()) == Role.MEASURED)
    prerequisites = {measured_indices[row_index]: case_names for row_index, case_names in outcomes.items()}
    confirmed_changes = {table_index: case_names is not None for table_index, case_names in prerequisites.items()}
    after_changes = {table_index: case_names for table_index, case_names in prerequisites.items() if case_names}
    table = _update_column(table, "confirmed", pa.bool_(), confirmed_changes)
    return _update_column(table, "after", pa.list_(pa.string()), after_changes)


def _update_column(table: pa.Table, name: str, data_type: pa.DataType, changes: dict[Any, Any]) -> pa.Table:
    """Return `table` with `changes`, by row index, applied to the column `name`, which is created if necessary.

    That column becomes the last. If `changes` is empty, `table` is returned unchanged.
    """
    if not changes:
        return table
    values = [None] * len(table)
    if name in table.column_names:
        values, table = table[name].to_pylist(), table.drop_columns(name)
    for row_index, value in changes.items():
        values[row_index] = value
    return table.append_column(name, pa.array(values, data_type))
