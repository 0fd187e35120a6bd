"""Explain a WebNN failure report without the device."""

from dataclasses import replace
from os import PathLike

import numpy as np

from ..case import compute_digest
from ..execution.runner import judge_outcome
from ..file_writer import expand_user_path
from ..formats import DTYPES
from ..providers import Outcome, Platform, Provider, make_provider
from ..results import schema
from ..results.extra_columns import PRECISION_CATEGORY, ReportedFailureDetails, WptMetric, WptOutcomeDetails
from ..results.kind import ResultKind
from ..results.record import CaseMetadata, Record, Unjudged
from ..results.row import REPORT_PROVIDER, REPORT_RELEASE
from ..verdict import CaseJudge
from ..verdicts import Verdict
from ..webnn import ReportedFailure, Subtest, read_report, read_suites
from ..webnn.builder import UnmappedSubtestError
from ..webnn.output_reconstruction import reconstruct_output
from .facades.results import Results
from .wpt import Paths, to_path_list

_PLATFORM = Platform(REPORT_PROVIDER, REPORT_RELEASE, "not run here")
_VERDICT_BY_CATEGORY = {
    "context lost": Verdict.CRASHED,
    "session creation": Verdict.FAILED,
    "not stated": Verdict.UNDECIDED,
}
_NOTE = "The device was not run: a verdict here is that of the output which the report and the subtest's vectors imply."


def triage(report: str | PathLike[str], suites: Paths | None = None, *, precision: str | None = None) -> Results:
    """Explain the failures in a WebNN conformance report, without the device.

    Args:
        report: The path of the report.
        suites: WPT's suites, as for `wpt`. With them, precision failures are reconstructed and judged like a run.
        precision: The format that the device computes in. By default float16 is assumed to be computed in
            float16, as WebNN allows.

    Returns:
        Results with a row per failing subtest.
    """
    failures = read_report(expand_user_path(report))
    device = make_provider("recorded")
    device.arithmetic_model = device.arithmetic_model.apply_options(precision or "native")
    with read_suites(to_path_list(suites or ())) as subtests, np.errstate(all="ignore"):
        subtests_by_name = {
            (suite, suite_subtest.name.lower()): suite_subtest
            for suite_subtest in subtests
            for suite in ("", suite_subtest.suite.lower())
        }
        records = []
        for failure in failures:
            name = failure.name.lower()
            subtest = subtests_by_name.get((failure.suite.lower(), name)) or subtests_by_name.get(("", name))
            records.append(_build_failure_record(failure, subtest, device, bool(precision), bool(suites)))
    if not records:
        columns = dict.fromkeys(("suite", "required", "passed", "category", "message", "limit"))
        return Results(schema.to_table([columns]).slice(0, 0), kind=ResultKind.PASSING_WPT_REPORT)
    return Results.from_records(ResultKind.WPT, records, notes=[_NOTE])


def _make_failure_metadata(failure: ReportedFailure, subtest: Subtest | None) -> CaseMetadata:
    """Return the case metadata of the reported `failure`, from its `subtest` or, if that is None, from its name."""
    if subtest:
        suite, op, dtype = failure.suite or subtest.suite, subtest.op, subtest.dtype
    else:
        suite = op = failure.suite
        dtype = next((word for word in failure.name.split() if word in DTYPES), "")
    labels = {"suite": suite, "required": failure.required}
    return CaseMetadata(failure.name, op, dtype, "WPT", compute_digest(repr(failure)), labels)


def _build_failure_record(
    failure: ReportedFailure, subtest: Subtest | None, device: Provider, is_precision_declared: bool, has_suites: bool
) -> Record:
    """Return the record of the reported `failure`, judged by reconstructing its output from `subtest` if possible.

    A failure that is not one of precision gets its verdict from `_VERDICT_BY_CATEGORY`, by default `unsupported`. One
    whose output cannot be reconstructed is `undecided`. `device` supplies the arithmetic model. `is_precision_declared`
    and `has_suites` tell whether the user gave a precision and the suites.
    """
    metadata = _make_failure_metadata(failure, subtest)
    wpt_outcome = WptOutcomeDetails(False, failure.category, failure.message, failure.tolerance, failure.distance)

    def make_unjudged_record(message: str, verdict: Verdict = Verdict.UNDECIDED) -> Record:
        """Return a record of the failure with `verdict` and the cause `message`, without any statistics."""
        details = wpt_outcome, ReportedFailureDetails(failure.distance)
        return Record(metadata, _PLATFORM, device.arithmetic_model, Unjudged(verdict, message), details=details)

    if failure.category != PRECISION_CATEGORY:
        cause = f"Reported: {failure.message}" if failure.message else "The report gives no message."
        return make_unjudged_record(cause, _VERDICT_BY_CATEGORY.get(failure.category, Verdict.UNSUPPORTED))
    if not subtest:
        return make_unjudged_record(
            "The suites lack this subtest." if has_suites else "Give the suites to replay this subtest."
        )
    if failure.distance is None and None in (failure.actual, failure.expected):
        return make_unjudged_record("The report gives neither a ULP distance nor the values.")
    try:
        test = subtest.translate_to_onnx()
    except UnmappedSubtestError as reason:
        return make_unjudged_record(f"Not mapped. {reason}")
    if test.metric != WptMetric.ULP and failure.distance is not None:
        return make_unjudged_record("The report counts ULP, but these suites give this subtest an absolute tolerance.")
    reconstruction = reconstruct_output(failure, test, device.arithmetic_model, is_precision_declared)
    if reconstruction.case is None or reconstruction.case.recorded_outputs is None:
        return make_unjudged_record("No element of this subtest fits the report; are the suites of another version?")
    (record,) = judge_outcome(CaseJudge(reconstruction.case), device, Outcome(reconstruction.case.recorded_outputs))
    replay = reconstruction.matching_emulation
    replay_description = f"{replay.variant.full_description}, in {replay.internal_precision}," if replay else None
    details = (
        wpt_outcome,
        ReportedFailureDetails(
            failure.distance, replay_description, failure.actual is not None, reconstruction.correct_distance_range
        ),
    )
    # A replay is not a measurement of the device, so it contributes no statistics to a tolerance.
    metadata = replace(metadata, precision=record.metadata.precision)
    return Record(metadata, _PLATFORM, device.arithmetic_model, record.explanation, details=details)
