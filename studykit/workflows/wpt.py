"""Run WPT's WebNN suites on a provider."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ..case import Case, compute_digest
from ..errors import InputError
from ..execution.progress import make_progress_bar
from ..execution.runner import MeasuredRows, Runner
from ..file_writer import expand_user_path
from ..formats import round_to_dtype
from ..providers import Outcome, Provider, RunStatus, make_providers
from ..reporting.tables import format_cell
from ..results.extra_columns import (
    PRECISION_CATEGORY,
    UNMAPPED_MECHANISM,
    WptMetric,
    WptOutcomeDetails,
    WptVectorDetails,
)
from ..results.kind import ResultKind
from ..results.record import CaseMetadata, Details, Record, Unjudged
from ..verdict import CaseJudge
from ..verdicts import Verdict
from ..webnn import Subtest, find_first_failure, read_suites
from ..webnn.builder import UnmappedSubtestError
from ..webnn.subtest import TranslatedSubtest
from .facades.results import Results

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


def to_path_list(paths: Paths) -> list[Path]:
    """Return `paths`, one path or a sequence of them, as a list of `Path` objects. A leading `~` is expanded."""
    return (
        [expand_user_path(paths)] if isinstance(paths, str | PathLike) else [expand_user_path(path) for path in paths]
    )


def wpt(suites: Paths, provider: Any = "cpu", *, precision: str | None = None) -> Results:
    """Run the subtests of WPT's WebNN suites.

    Args:
        suites: A WPT checkout, some of its suite files, or their JSON form.
        provider: The providers to run.
        precision: The format that the provider is declared to compute in.

    Returns:
        Results with a row per subtest and provider, with WPT's own `passed` in addition to the verdict.

    Raises:
        InputError: If the suites have no subtests.
    """
    paths = to_path_list(suites)
    all_records: MeasuredRows = []
    subtest_order: dict[tuple[str, str], int] = {}
    pending_tests: dict[Case, TranslatedSubtest] = {}

    def build_details(judge: CaseJudge, provider: Provider, outcome: Outcome) -> tuple[Details, ...]:
        """Return the WPT details of the `outcome` of `provider` on `judge.case`.

        For the last provider, the case is removed from `pending_tests`.
        """
        test = pending_tests.pop(judge.case) if provider is runner.providers[-1] else pending_tests[judge.case]
        wpt_outcome = _evaluate_wpt_criterion(test, outcome)
        failed_on_precision = wpt_outcome.distance is not None and not wpt_outcome.passed
        return wpt_outcome, _check_test_vectors(test, judge, provider, failed_on_precision)

    def generate_cases(subtests: Sequence[Subtest]) -> Iterator[Case]:
        """Yield the ONNX case of each of `subtests`; those without an ONNX form get `unsupported` records instead."""
        for subtest in subtests:
            subtest_order[subtest.suite, subtest.name] = len(subtest_order)
            try:
                test = subtest.translate_to_onnx()
            except UnmappedSubtestError as reason:
                runner.wait_until_ready()
                all_records.extend(
                    _make_unmapped_record(subtest, run_provider, str(reason)) for run_provider in runner.providers
                )
                continue
            pending_tests[test.case] = test
            yield test.case

    with Runner(make_providers(provider, precision), wait_on_enter=False) as runner, read_suites(paths) as subtests:
        if not subtests:
            raise InputError(f"{paths[0]}: the suites have no subtests")
        with make_progress_bar(len(subtests), "subtest") as progress_bar:
            for records in runner.measure_cases(
                generate_cases(subtests), get_details=build_details, report_progress=progress_bar.update
            ):
                all_records.extend(records)
    all_records.sort(key=lambda record: subtest_order[record.metadata.labels["suite"], record.metadata.case])

    def reload_cases(names: Collection[str]) -> Iterator[Case]:
        """Read the suites again, and yield the cases of the subtests in `names`."""
        with read_suites(paths) as subtests:
            for subtest in (subtest for subtest in subtests if subtest.name in names):
                with contextlib.suppress(UnmappedSubtestError):
                    yield subtest.translate_to_onnx().case

    return Results.from_records(ResultKind.WPT, all_records, reload_cases, providers=runner.providers)


def _make_unmapped_record(subtest: Subtest, provider: Provider, reason: str) -> Record:
    """Return the `unsupported` record on `provider` of a `subtest` that has no ONNX form because of `reason`."""
    labels = {"suite": subtest.suite, "required": subtest.required}
    metadata = CaseMetadata(
        subtest.name, subtest.op, subtest.dtype, "WPT", compute_digest(repr((subtest.name, labels))), labels
    )
    explanation = Unjudged(Verdict.UNSUPPORTED, f"Not mapped. {reason}", name=UNMAPPED_MECHANISM)
    return Record(
        metadata,
        provider.platform,
        provider.arithmetic_model,
        explanation,
        details=(WptOutcomeDetails(False, "API gap", reason),),
    )


def _check_test_vectors(
    test: TranslatedSubtest, judge: CaseJudge, provider: Provider, failed_on_precision: bool
) -> WptVectorDetails:
    """Return details whose `oracle_passed` says if the rounded exact result of `judge.case` passes `test`.

    It is None if some output has no exact result. `failed_on_precision` tells that `provider` exceeded the tolerance of
    `test`. The exact result's distance from WPT's expected values is then included, since it may be the cause.
    """
    results = judge.compute_exact_outputs(provider.arithmetic_model)
    if len(results) < len(judge.case.outputs):
        return WptVectorDetails(test.subtest.dtype, test.metric, None)
    dtypes = []
    for output_index in range(len(results)):
        oracle = judge.get_metadata_judge(output_index).get_oracle(provider.arithmetic_model)
        dtypes.append(oracle.baseline_bounds[0 if judge.tile_plan else output_index].dtype)
    exact_comparison = find_first_failure(test, list(map(round_to_dtype, results.values(), dtypes)))
    return WptVectorDetails(
        test.subtest.dtype,
        test.metric,
        exact_comparison.distance is None,
        exact_comparison.max_distance if failed_on_precision else None,
    )


def _evaluate_wpt_criterion(test: TranslatedSubtest, outcome: Outcome) -> WptOutcomeDetails:
    """Return whether `outcome` passes `test`, with the category and message that WPT's harness would report."""
    if outcome.status is RunStatus.UNSUPPORTED:
        return WptOutcomeDetails(
            False, "data type support", f"Unsupported data type or operator: {outcome.message}", test.tolerance
        )
    if outcome.status in (RunStatus.CRASHED, RunStatus.TIMEOUT) or "context is lost" in outcome.message.lower():
        return WptOutcomeDetails(False, "context lost", f"Context is lost: {outcome.message}", test.tolerance)
    if not outcome.succeeded:
        return WptOutcomeDetails(
            False, "session creation", f"Failed to create session: {outcome.message}", test.tolerance
        )
    result = find_first_failure(test, outcome.outputs)
    if result.distance is None:
        return WptOutcomeDetails(True, "", "", test.tolerance, result.max_distance)
    values_text = f"actual {result.actual!r} should be close enough to expected {result.expected!r}"
    message = f"assert_array_approx_equals: {values_text}, within {format_cell(test.tolerance)}"
    if test.metric == WptMetric.ULP:
        tolerance_text = f"expected a number less than or equal to {test.tolerance:.0f} but got {result.distance:.0f}"
        message = f"{values_text} by ULP distance: {tolerance_text}"
    return WptOutcomeDetails(False, PRECISION_CATEGORY, message, test.tolerance, result.distance)
