"""Load or regenerate the case of a result row, whatever produced the row and wherever it is stored."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from ..case import Case
from ..errors import MAX_TENSOR_BYTES, InputError
from ..formats import Array
from ..generators.study import regenerate_cases
from ..generators.study_cases import regenerate_from_spec
from ..providers import Provider
from ..results.provenance import Provenance
from ..results.row import ResultRow
from ..results.table import ResultTable
from ..verdict import CaseJudge
from ..verdicts import FAILING
from . import case_store, provider_restore
from .judged_run import reproduce_failure

CaseSource = Callable[[Collection[str]], Iterable[Case]]  # regenerates the cases with these names, and perhaps others
# The total size of stored cases that are no finding's example, so that results stay small enough to share.
_MAX_EXTRA_CASE_BYTES = 2**26


class CaseLoader(ResultTable):
    """A result table that can load or regenerate the cases of its rows, from a source or result directories."""

    def __init__(
        self,
        table: pa.Table,
        origins: Sequence[Provenance] = (),
        source: CaseSource | None = None,
        providers: Iterable[Provider] = (),
        directories: Sequence[Path] = (),
    ) -> None:
        """Initialize the table, with the `source` that regenerates its cases and its `providers` indexed by label."""
        super().__init__(table, origins, directories=directories)
        self.source = source
        self.providers = {provider.label: provider for provider in providers}


def load_cases(results: CaseLoader, rows: Sequence[ResultRow]) -> Iterator[tuple[ResultRow, Case]]:
    """Yield (row, case) for each of `rows` whose case can be loaded or regenerated, in any order.

    The source of `results` is read once for all of them.
    """
    if results.source:
        return _load_from_source(results.source, rows)
    return ((row, case) for row in rows for case in _load_or_regenerate(results, row))


def _load_from_source(source: CaseSource, rows: Sequence[ResultRow]) -> Iterator[tuple[ResultRow, Case]]:
    """Yield (row, case) for each of `rows` whose digest matches a case that `source` generates."""
    rows_by_digest = defaultdict(list)
    for row in rows:
        rows_by_digest[row.digest].append(row)
    for case in source({row.case for row in rows}) if rows else ():
        yield from ((row, case) for row in rows_by_digest.pop(case.digest, ()))
        if not rows_by_digest:
            return


def _load_or_regenerate(results: CaseLoader, row: ResultRow) -> Iterable[Case]:
    """Return the cases matching `row`: the stored one, or else those regenerated with the row's digest, if any.

    They are regenerated from the generator parameters in `row.recipe` or, without those, from the studies of `results`.
    """
    for directory in results.directories:
        if case_store.has_case(directory, row):
            return [case_store.load_case(directory, row)]
    studies = [origin.study for origin in results.provenances if origin.study]
    regenerated_cases = [regenerate_from_spec(row.recipe)] if row.recipe else regenerate_cases(studies, row.case)
    return (case for case in regenerated_cases if case.digest == row.digest)


def load_case(results: CaseLoader, row: ResultRow) -> Case:
    """Return the case of `row` in `results`; raise InputError if it cannot be loaded or regenerated."""
    for _, case in load_cases(results, [row]):
        return case
    raise InputError(describe_missing_case(row))


def describe_missing_case(row: ResultRow) -> str:
    """Return the error message that says why the case of `row` cannot be regenerated, and what to do."""
    if row.is_from_report:
        reason = "a report holds no outputs; run its suite with `studykit wpt SUITES --provider P --out DIR`"
    elif row.recipe:
        reason = "its inputs are no longer drawn so; run the study again"
    else:
        reason = "the directory keeps only a study's cases and failing ones; run the command that made it again"
    return f"cannot make {row.case!r} again: {reason}"


def get_prerequisite_rows(results: CaseLoader, row: ResultRow) -> list[ResultRow]:
    """Return the rows of `results` whose cases must run before that of `row`, in order.

    A name in `row.after` without a row for the same provider is skipped.
    """
    if not row.after:
        return []
    rows_by_case = {
        summary_row.case: summary_row for summary_row in results.summary_rows if summary_row.provider == row.provider
    }
    return [rows_by_case[name] for name in row.after if name in rows_by_case]


def load_cases_in_order(results: CaseLoader, rows: Sequence[ResultRow]) -> list[Case]:
    """Return the cases of `rows` in the same order, omitting those that cannot be loaded."""
    cases = {row.row_index: case for row, case in load_cases(results, rows)}
    return [cases[row.row_index] for row in rows if row.row_index in cases]


def store_failing_cases(results: CaseLoader, directory: Path) -> list[str]:
    """Store in `directory` the failing cases of `results` that `studykit save` needs and cannot regenerate.

    The first example of each finding and its prerequisite cases count too. On a Python function provider those are
    always stored, and rerun to store their outputs. Cases of `MAX_TENSOR_BYTES` or more are skipped, and those that no
    such example needs are capped at `_MAX_EXTRA_CASE_BYTES` in total. Also caches the providers' specifications, and
    copies already stored cases.

    Returns a list with one note if a newly stored case has a `dataset`, which is a user's data, or else an empty list.
    """
    for provider in results.providers.values():
        provider_restore.cache_provider_spec(provider)
    example_rows = {finding.example_rows[0].row_index: finding.example_rows[0] for finding in results.all_findings}
    example_rows |= {
        prerequisite.row_index: prerequisite
        for row in example_rows.values()
        for prerequisite in get_prerequisite_rows(results, row)
    }
    failing_rows = {row.row_index: row for row in results.summary_rows if row.verdict in FAILING}

    def is_function_example(row: ResultRow) -> bool:
        """Return True if `row` is a finding's example, or its prerequisite, on a Python function provider."""
        provider = results.providers.get(row.provider)
        return row.row_index in example_rows and provider is not None and provider.is_user_function

    candidate_rows = list((example_rows | failing_rows).values())
    rows = [row for row in candidate_rows if not row.recipe or is_function_example(row)]
    for source_directory in () if results.source else results.directories:
        for row in candidate_rows:
            if case_store.has_case(source_directory, row):
                case_store.copy_case(source_directory, directory, row)
    remaining_bytes, user_case_count = _MAX_EXTRA_CASE_BYTES, 0
    for row, case in load_cases(results, rows) if results.providers or results.source else ():
        case_bytes = sum(tensor.nbytes for tensor in case.tensors.values())
        remaining_bytes -= 0 if row.row_index in example_rows else case_bytes
        if case_bytes < MAX_TENSOR_BYTES and (row.row_index in example_rows or remaining_bytes >= 0):
            outputs = _get_outputs_to_store(results, row, case, is_function_example(row))
            case_store.store_case(directory, row, case, outputs)
            user_case_count += case.dataset is not None
    if not user_case_count:
        return []
    return [
        f"The directory {case_store.CASES_DIRECTORY} among the results has the models and inputs that failed, "
        "for `studykit save`."
    ]


def _get_outputs_to_store(results: CaseLoader, row: ResultRow, case: Case, should_rerun: bool) -> Sequence[Array]:
    """Return the provider's outputs to store with `case`, since the provider may be unavailable later.

    For a provider that returns stored outputs, they are the recorded ones of `case`. Otherwise, if `should_rerun` is
    true and `row` failed, the provider is reopened, the failure reproduced, and the provider closed. The result is
    empty in any other case, or if the failure does not recur.
    """
    provider = results.providers.get(row.provider)
    if provider is not None and provider.returns_stored_outputs:
        return case.recorded_outputs or ()
    if provider is None or not should_rerun or row.verdict not in FAILING:
        return ()
    with closing(provider.reopen()):
        judge = CaseJudge(case)
        prerequisite_cases = load_cases_in_order(results, get_prerequisite_rows(results, row))
        judged_run = reproduce_failure(provider, judge, row.verdict, prerequisite_cases)
    return judged_run.outcome.outputs if judged_run else ()
