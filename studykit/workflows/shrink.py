"""Shrink a user's failing case, or whole model, to a reproducer."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from ..errors import InputError
from ..file_writer import expand_user_path
from ..frontends.onnx.array_binding import ArraySource
from ..frontends.onnx.user_cases import CaseLocation, load_prerequisite_cases, make_single_case_source
from ..providers import make_providers
from ..reporting.cause_text import format_cause
from ..reproduce.judged_run import run_and_judge
from ..reproduce.reproducer_writer import FailureDescription
from ..results.kind import ResultKind
from ..verdict import CaseJudge
from ..verdicts import FAILING
from .facades.results import Results
from .save_reproducer import ReproducerSaver, SaveJob, check_directory_is_empty


def shrink(
    case: CaseLocation,
    provider: Any = "cpu",
    out: str | PathLike[str] | None = None,
    *,
    inputs: ArraySource | Sequence[ArraySource] | None = None,
    precision: str | None = None,
) -> Results:
    """Find the fewest nodes, the smallest shapes and the simplest values that preserve a case's failure.

    Of several input sets, the first that fails is used. A case with recorded outputs keeps its size.

    Args:
        case: A saved case directory or a model, as for `check`.
        provider: The provider on which it fails.
        out: An absent or empty directory, which receives the reproducer and issue.md.
        inputs: The inputs of a model, as for `check`.
        precision: The format that the provider is declared to compute in.

    Returns:
        Results with one row: the smallest case that fails, or the given case if nothing fails.

    Raises:
        InputError: If several providers are named, or `out` is not empty.
    """
    tested_provider, *other_providers = make_providers(provider, precision)
    if other_providers:
        raise InputError("a case is shrunk for one provider; name only one")
    if out:
        check_directory_is_empty(expand_user_path(out))
    case_source = make_single_case_source(case, inputs, tested_provider.returns_stored_outputs)
    prerequisite_cases = load_prerequisite_cases(case_source.locations[0])
    with ReproducerSaver() as saver, tempfile.TemporaryDirectory() as temporary_directory:
        saver.get_runner(tested_provider)
        for input_case in case_source.read_valid_cases():
            initial_run = run_and_judge(tested_provider, CaseJudge(input_case), prerequisite_cases, restart_worker=True)
            if initial_run.is_failing:
                break
        record = saver.build_most_severe_record(tested_provider, initial_run)
        failure = FailureDescription(
            initial_run.case.name,
            tested_provider.label,
            tested_provider.release,
            tested_provider.device,
            record.verdict.value,
            format_cause(record),
        )
        save_outcome = None
        if initial_run.is_failing or len(initial_run.case.nodes) > 1:
            save_outcome = saver.save_reproducer(
                SaveJob(initial_run.case, tested_provider, failure, prerequisite_cases),
                expand_user_path(out or temporary_directory),
                True,
                initial_run,
            )
    smallest_case = save_outcome.judged_run.case if save_outcome and save_outcome.judged_run else initial_run.case
    if save_outcome and save_outcome.directory:
        record = save_outcome.record or record
        record = replace(record, details=(*record.details, save_outcome.shrink_details))
    results = Results.from_records(
        ResultKind.SHRINK,
        [record],
        lambda _: [smallest_case, initial_run.case],
        case_source.notes.list_messages(),
        [tested_provider],
    )
    if save_outcome is None or (failure.verdict not in FAILING and save_outcome.directory is None):
        results.outcome_message = "Neither the case nor any of its nodes fails, so there is nothing to shrink."
    else:
        results.outcome_message = (
            save_outcome.format_message()
            if out or not save_outcome.directory
            else f"It shrinks to {save_outcome.size_description}."
        )
    if save_outcome and save_outcome.directory and failure.verdict not in FAILING:
        results.outcome_message += f" The whole model's verdict is {failure.verdict}: this node fails alone."
    if tested_provider.returns_stored_outputs and initial_run.is_failing:
        results.outcome_message += " Recorded outputs cannot be made again for a smaller case, so it keeps its size."
    return results
