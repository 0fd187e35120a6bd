"""Save a failure: reproduce it, shrink it, write its reproducer, and run that."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from ..arithmetic.arithmetic_model import PRECISIONS
from ..case import Case
from ..errors import InputError, format_name_list, resolve_choice
from ..execution.progress import make_progress_bar
from ..execution.runner import Runner
from ..providers import Outcome, Provider, ProviderUnavailableError, RunStatus, make_provider
from ..providers.launch import LaunchConfig, LaunchKind, ReproductionResult, ReproductionStatus
from ..providers.spec import make_public_label
from ..reporting import bug_report
from ..reporting.cause_text import format_cause
from ..reporting.explanation_text import format_count
from ..reporting.tables import format_cell
from ..reproduce import case_loader, provider_restore
from ..reproduce import reproducer_writer as reproducer
from ..reproduce.case_loader import CaseLoader
from ..reproduce.confirm import find_candidate_rows
from ..reproduce.judged_run import JudgedRun, reproduce_failure, reproduce_with_prerequisites, run_and_judge
from ..reproduce.reproducer_runner import ReproducerRunner
from ..reproduce.reproducer_writer import FailureDescription
from ..reproduce.shrink import shrink_failure
from ..results.extra_columns import ShrinkDetails
from ..results.record import Record
from ..results.row import ResultRow
from ..results.schema import Row
from ..verdict import CaseJudge
from ..verdicts import FAILING, FLAGGED, Verdict

_MAX_DIRECTORY_NAME_LENGTH = 60


@dataclass(frozen=True)
class SaveJob:
    """A case to save as a reproducer, with its provider and its recorded outcome."""

    case: Case
    provider: Provider
    failure: FailureDescription
    prerequisite_cases: Sequence[Case] = ()  # cases that are known to have to run first
    load_candidate_cases: Callable[[], Sequence[Case]] = tuple  # possible prerequisites, if it does not fail alone


@dataclass(frozen=True)
class SaveOutcome:
    """What was written for a job, and the result of running that reproducer."""

    job: SaveJob
    test_result: ReproductionResult
    directory: Path | None = None  # None if nothing was written
    judged_run: JudgedRun | None = None
    record: Record | None = None  # of the shrunk case
    launch_kind: LaunchKind | None = None

    @property
    def is_reproduced(self) -> bool:
        """Whether running the reproducer showed the failure."""
        return self.test_result.status is ReproductionStatus.REPRODUCED

    @property
    def is_successful(self) -> bool:
        """Whether a reproducer was written, and it fails or passes as its case did."""
        passes_as_expected = (
            self.test_result.status is ReproductionStatus.NOT_REPRODUCED and self.job.failure.verdict not in FAILING
        )
        return self.directory is not None and (self.is_reproduced or passes_as_expected)

    @property
    def shrink_details(self) -> ShrinkDetails:
        """The node and element counts of the saved case and of the original one."""
        case = self.judged_run.case if self.judged_run else self.job.case
        original_case = self.job.case
        return ShrinkDetails(
            len(case.nodes), case.size, len(original_case.nodes), original_case.size, self.test_result.status.value
        )

    def to_row(self) -> Row:
        """Return the failure, the sizes and the directory as one row, with the shrunk case's verdict if there is one."""
        shrunk_verdict = (
            {"verdict": self.record.verdict.value, "cause": format_cause(self.record)} if self.record else {}
        )
        return (
            vars(self.job.failure)
            | shrunk_verdict
            | vars(self.shrink_details)
            | {"folder": self.directory and str(self.directory)}
        )

    @property
    def size_description(self) -> str:
        """A phrase with the size of the saved case, that of the original, and the number of prerequisite cases."""
        sizes = self.shrink_details
        size = f"{format_count(sizes.nodes, 'node')} and {format_count(sizes.input_elements, 'input element')}"
        if self.record:
            size += f", from {sizes.original_nodes:,} and {sizes.original_elements:,}"
        if self.judged_run and self.judged_run.prerequisite_cases:
            size += f", after {format_count(len(self.judged_run.prerequisite_cases), 'earlier case')}"
        return size

    def format_message(self) -> str:
        """Return a message on what was written and whether it reproduces, or why nothing was written."""
        description = f"{format_cell(self.job.failure.case)} on {format_cell(self.job.failure.provider)}"
        if self.directory is None:
            return f"Nothing was written for {description}: {self.test_result.reason}"
        status_text = {
            ReproductionStatus.REPRODUCED: "It reproduces in a fresh process, and issue.md is ready to paste.",
            ReproductionStatus.NOT_REPRODUCED: "It does not fail.",
            ReproductionStatus.CANNOT_RUN: f"It could not be run here, so it is untested: {format_cell(self.test_result.reason)}",
        }[self.test_result.status]
        if self.is_reproduced and self.launch_kind is LaunchKind.RECORDED:
            status_text = (
                "Its script cannot start this provider, so it checks the faulty outputs, which the directory contains."
            )
        return f"Wrote {self.directory} for {description}: {self.size_description}. {status_text}"


def make_directory_name(name: str) -> str:
    """Return the case `name` as a directory name of at most `_MAX_DIRECTORY_NAME_LENGTH` characters.

    Each run of characters other than ASCII letters and digits becomes one underscore, or is dropped at either end.
    """
    return re.sub(r"[^A-Za-z0-9]+", "_", name)[:_MAX_DIRECTORY_NAME_LENGTH].strip("_")


def check_directory_is_empty(directory: Path) -> None:
    """Raise `InputError` if `directory` is a file or a directory that is not empty."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty; name a new directory")


class ReproducerSaver:
    """A context manager that saves reproducers, and keeps its providers running from one case to the next."""

    def __init__(self) -> None:
        """Create the reproducer runner. Providers start on first use."""
        self._reproducer_runner = ReproducerRunner()
        self._runners: dict[Provider, Runner] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Close the reproducer runner and all providers."""
        self._reproducer_runner.close()
        for runner in self._runners.values():
            runner.close()

    def get_runner(self, provider: Provider) -> Runner:
        """Return a ready runner for `provider`, creating it on first use. Raises if the provider is unavailable."""
        if provider not in self._runners:
            self._runners[provider] = Runner([provider.reopen()])
        self._runners[provider].wait_until_ready()
        return self._runners[provider]

    def save_reproducer(
        self, job: SaveJob, directory: Path, shrink: bool, initial_run: JudgedRun | None = None
    ) -> SaveOutcome:
        """Write and test a reproducer for `job` in the empty `directory`, shrinking the case if `shrink` is true.

        `initial_run` is a run of the case that was already judged. If it is given, only a failure is written. Nothing
        is written if the failure does not recur, and the outcome's `directory` is then None. Raises `InputError` if
        `directory` is not empty.
        """
        check_directory_is_empty(directory)
        with tempfile.TemporaryDirectory() as temporary_directory, np.errstate(all="ignore"):
            outcome = self._write_first_reproducing(job, Path(temporary_directory) / "reproducer", shrink, initial_run)
            if outcome.directory:
                shutil.copytree(
                    outcome.directory, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
                )
        return replace(outcome, directory=outcome.directory and directory)

    def _write_first_reproducing(
        self, job: SaveJob, directory: Path, shrink: bool, initial_run: JudgedRun | None
    ) -> SaveOutcome:
        """Write and test each candidate run of `job` in `directory` until one reproduces; return the outcome.

        A run that does not fail also ends the search. If none ends it, the outcome's `directory` is None, unless the
        last reproducer could not be run. If the provider is unavailable, the case of `job` is written as it is,
        untested. `shrink` and `initial_run` are as for `save_reproducer`. A case with recorded outputs is never shrunk.
        """
        try:
            self.get_runner(job.provider).submit_call(job.provider, job.provider.start).result()
        except ProviderUnavailableError as error:
            placeholder_run = JudgedRun(
                CaseJudge(job.case), job.provider.get_arithmetic_model(job.case), Outcome(status=RunStatus.UNSUPPORTED)
            )
            launch_config = job.provider.get_launch_config(job.case, job.failure.release)
            _write_reproducer_files(
                directory,
                job,
                replace(placeholder_run, prerequisite_cases=job.prerequisite_cases),
                job.failure,
                launch_config,
            )
            return SaveOutcome(job, ReproductionResult(ReproductionStatus.CANNOT_RUN, str(error)), directory)
        outcome = SaveOutcome(
            job, ReproductionResult(ReproductionStatus.NOT_REPRODUCED, "the failure does not recur in a fresh process.")
        )
        should_shrink = shrink and not job.provider.returns_stored_outputs
        for judged_run in self._generate_candidate_runs(job, should_shrink, initial_run):
            attempt = self._write_and_test(job, judged_run, directory)
            if attempt.is_reproduced or not judged_run.is_failing:
                return attempt
            outcome = (
                attempt
                if attempt.test_result.status is ReproductionStatus.CANNOT_RUN
                else replace(outcome, directory=None)
            )
        return outcome

    def _generate_candidate_runs(
        self, job: SaveJob, shrink: bool, initial_run: JudgedRun | None
    ) -> Iterator[JudgedRun]:
        """Yield judged runs of `job` to save, from the cheapest to find to the most reliable.

        The first is a run in the current worker (`initial_run` if given), if it reproduces the verdict of `job`; it is
        shrunk if `shrink` is true. Then the failure is sought in a new process, if need be after other cases, which a
        provider with state between cases needs. That run is yielded shrunk if `shrink` is true, and then unshrunk.

        If the verdict of `job` is not a failure, only the first run is yielded. With `initial_run`, it is yielded only
        if it fails after any shrinking, as one node of a passing model can.
        """
        provider, verdict = job.provider, job.failure.verdict
        judge = initial_run.judge if initial_run else CaseJudge(job.case)

        def shrink_run(judged_run: JudgedRun, restart_worker: bool) -> JudgedRun:
            """Shrink the case of `judged_run`, with a new process for each attempt if `restart_worker` is true."""
            with make_progress_bar(None, "attempt") as progress_bar:
                return shrink_failure(provider, judged_run, restart_worker, progress_bar.update)

        warm_run = initial_run or run_and_judge(provider, judge, job.prerequisite_cases)
        if verdict not in FAILING:
            judged_run = shrink_run(warm_run, False) if shrink and initial_run else warm_run
            if judged_run.is_failing or not initial_run:
                yield judged_run
            return
        if warm_run.reproduces_verdict(verdict):
            yield shrink_run(warm_run, False) if shrink else warm_run
        confirmed_run = reproduce_failure(provider, judge, verdict, job.prerequisite_cases)
        if not confirmed_run:
            confirmed_run = reproduce_with_prerequisites(provider, judge, verdict, job.load_candidate_cases())
        if confirmed_run and shrink:
            yield shrink_run(confirmed_run, True)
        if confirmed_run:
            yield confirmed_run

    def _write_and_test(self, job: SaveJob, judged_run: JudgedRun, directory: Path) -> SaveOutcome:
        """Write the reproducer of `judged_run` for `job` to `directory`, run it, and return the outcome.

        If a function provider's script cannot run, fall back to a reproducer with recorded outputs. Such a reproducer
        counts as reproduced only if the failure recurs in a new process, where the provider runs in one.
        """
        provider, failure, record = job.provider, job.failure, None
        if judged_run.case is not job.case:
            record = self.build_most_severe_record(provider, judged_run)
            failure = replace(failure, verdict=record.verdict.value, cause=format_cause(record))
        launch_config = provider.get_launch_config(judged_run.case, failure.release)
        _write_reproducer_files(directory, job, judged_run, failure, launch_config)
        test_result = self._reproducer_runner.run_reproducer(directory, provider, launch_config)
        if (
            launch_config.kind is LaunchKind.FUNCTION
            and test_result.status is ReproductionStatus.CANNOT_RUN
            and judged_run.verdict in FLAGGED
        ):
            launch_config = LaunchConfig(LaunchKind.RECORDED)  # its file needs others that the directory lacks
            _write_reproducer_files(directory, job, judged_run, failure, launch_config)
            test_result = self._reproducer_runner.run_reproducer(directory, provider, launch_config)
        needs_confirmation = (
            launch_config.kind is LaunchKind.RECORDED and judged_run.is_failing and provider.runs_in_subprocess
        )
        if needs_confirmation and not reproduce_failure(
            provider, judged_run.judge, failure.verdict, judged_run.prerequisite_cases
        ):
            test_result = ReproductionResult(ReproductionStatus.NOT_REPRODUCED, "")
        return SaveOutcome(job, test_result, directory, judged_run, record, launch_config.kind)

    def build_most_severe_record(self, provider: Provider, judged_run: JudgedRun) -> Record:
        """Build the records of `judged_run` on `provider`, and return the one with the most severe verdict."""
        records = self.get_runner(provider).build_records(judged_run.judge, {provider: judged_run.outcome})
        return max(records, key=lambda record: record.verdict.severity_rank)


def _write_reproducer_files(
    directory: Path, job: SaveJob, judged_run: JudgedRun, failure: FailureDescription, launch_config: LaunchConfig
) -> None:
    """Replace `directory` with the reproducer files and the issue.md for the `failure` in `judged_run` of `job`."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    reference_outputs = reproducer.compute_expected_outputs(judged_run)
    reproducer.write_reproducer(directory, judged_run, reference_outputs, failure, launch_config, job.provider.timeout)
    original_failure = None if judged_run.case is job.case else job.failure
    (directory / "issue.md").write_text(
        bug_report.render_bug_report(judged_run, reference_outputs, failure, launch_config, original_failure),
        encoding="utf-8",
    )


class _JobFactory:
    """Creates the save job of a row, with one provider instance for all the rows that share it."""

    def __init__(self, results: CaseLoader, saver: ReproducerSaver, provider_spec: str | None = None) -> None:
        """Create jobs for rows of `results`. `provider_spec` is the provider as the user wrote it in full, if given."""
        self.results, self.saver, self.provider_spec = results, saver, provider_spec
        self._providers: dict[tuple[str | None, ...], Provider | None] = {}

    def make_job(self, row: ResultRow, case: Case) -> SaveJob:
        """Return the save job for `row` and its `case`, restoring the row's provider if it is not live.

        If the provider's code is unavailable, the recorded outputs of `case` are replayed; without them, raises
        `InputError`.
        """
        results = self.results
        key = row.provider, row.release, row.declared
        if key not in self._providers:
            self._providers[key] = results.providers.get(row.provider) or self._restore_provider(row)
        provider = self._providers[key] or _make_recorded_provider(row, case)
        failure = FailureDescription(row.case, row.provider, row.release, row.device, row.verdict, row.cause)
        prerequisite_cases = case_loader.load_cases_in_order(results, case_loader.get_prerequisite_rows(results, row))
        return SaveJob(
            case,
            provider,
            failure,
            prerequisite_cases,
            lambda: case_loader.load_cases_in_order(results, find_candidate_rows(results.summary_rows, row)),
        )

    def _restore_provider(self, row: ResultRow) -> Provider | None:
        """Rebuild the provider of `row` from its label and release; return None if its code is not available.

        The provider is started. One that cannot start is returned without the pinned release, unless it is a user's
        function.
        """
        provider = provider_restore.restore_provider(row.provider, self.provider_spec)
        if provider is None:
            return None
        provider.set_requested_precision(row.declared)
        try:
            self.saver.get_runner(provider)
        except ProviderUnavailableError:
            return None if provider.is_user_function else provider
        return provider_restore.pin_provider_release(provider, row.release)


def _make_recorded_provider(row: ResultRow, case: Case) -> Provider:
    """Return a provider that replays the stored outputs of `case`, in place of the unavailable user code of `row`.

    Raises `InputError` if `case` has no recorded outputs.
    """
    if not case.recorded_outputs:
        raise InputError(f"{row.provider} names files or code; to run it, give it in full with --provider")
    provider = make_provider("recorded")
    precision = row.precision if row.precision in PRECISIONS else None  # any other follows from the case
    provider.arithmetic_model = provider.arithmetic_model.apply_options(precision, row.profile)
    return provider


def find_row_by_name(results: CaseLoader, name: str, provider: str | None) -> ResultRow:
    """Return the example row of the finding whose id is `name`, or else a row of the case `name`.

    Among a case's rows, a finding's example is preferred, and then the worst verdict; the row need not be failing.
    `provider`, if given, restricts the rows. If the finding is another provider's, return the row of its example case
    on `provider`. Raises `InputError` if `results` has no such finding or case.
    """
    examples = {finding.root_cause.id: finding.example_rows[0] for finding in results.all_findings}
    if example := examples.get(name.strip().lower()):
        if provider is None or example.provider in (provider, make_public_label(provider)):
            return example
        name = example.case
    rows = [row for row in results.summary_rows if row.case == name]
    if (
        not rows
        and re.fullmatch(r"\w{1,8}", name)
        and examples
        and name.lower() not in map(str.lower, results.values("case"))
    ):
        raise InputError(
            f"no finding has the id {name!r}; there {'are' if len(examples) > 1 else 'is'} {format_name_list(list(examples))}"
        )
    if not rows:
        return find_row_by_name(
            results, resolve_choice("finding or case", name, [*examples, *results.values("case")]), provider
        )
    if provider is not None:
        labels = [row.provider for row in rows]
        public_label = make_public_label(provider)
        label = public_label if public_label in labels else resolve_choice("provider", provider, labels)
        rows = [row for row in rows if row.provider == label]
    ranks = {row.row_index: rank for rank, row in enumerate(examples.values())}

    def compute_row_priority(row: ResultRow) -> tuple[float, ...]:
        """Return a sort key that prefers the examples of findings, then flagged rows, worse verdicts and larger errors."""
        severity_rank = FAILING.index(Verdict(row.verdict)) if row.verdict in FAILING else -1
        return -ranks.get(row.row_index, len(ranks)), row.verdict in FLAGGED, severity_rank, row.max_ulp or 0

    return max(rows, key=compute_row_priority)


def save_named_reproducer(
    results: CaseLoader, name: str, directory: Path, provider: str | None, shrink: bool
) -> SaveOutcome:
    """Save a reproducer for the finding or case `name` of `results` to `directory`, shrunk if `shrink` is true.

    `provider`, if given, selects among the rows of that case. Raises `InputError` if `name` is unknown or `directory`
    is not empty.
    """
    row = find_row_by_name(results, name, provider)
    check_directory_is_empty(directory)
    with ReproducerSaver() as saver:
        job = _JobFactory(results, saver, provider).make_job(row, case_loader.load_case(results, row))
        return saver.save_reproducer(job, directory, shrink)


def save_row_reproducers(
    results: CaseLoader, rows: Sequence[ResultRow], directory_by_index: Mapping[int, Path]
) -> list[SaveOutcome]:
    """Save an unshrunk reproducer for each of `rows` to `directory_by_index[row.row_index]`; return the outcomes.

    A case that cannot be loaded gets no reproducer. The outcomes are in row order, without tensors or `judged_run`.
    """
    outcome_by_index = {}
    with ReproducerSaver() as saver, make_progress_bar(len(rows), "reproducer") as progress_bar:
        job_factory = _JobFactory(results, saver)
        for row, case in case_loader.load_cases(results, rows):
            outcome = saver.save_reproducer(
                job_factory.make_job(row, case), directory_by_index[row.row_index], shrink=False
            )
            outcome_by_index[row.row_index] = replace(
                outcome, judged_run=None, job=replace(outcome.job, case=_strip_tensors(case))
            )
            progress_bar.update()
    return [outcome_by_index[index] for index in sorted(outcome_by_index)]


def _strip_tensors(case: Case) -> Case:
    """Return `case` without its tensors but with their element count, so that saving many holds one at a time."""
    stripped_case = Case(case.name, case.nodes, {}, case.outputs)
    stripped_case.size = case.size
    return stripped_case
