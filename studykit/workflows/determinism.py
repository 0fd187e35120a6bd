"""Find results that depend on what ran before them, or that change from run to run."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from ..case import Case
from ..execution.progress import make_progress_bar
from ..execution.runner import ProgressCallback, Runner
from ..formats import are_tensors_equal
from ..generators.attribute_variants import make_attribute_variants
from ..generators.study import Study
from ..ops import OPS
from ..providers import Outcome, Provider, ProviderUnavailableError, make_providers
from ..reproduce.order_dependence import find_prerequisite_cases
from ..results.extra_columns import DeterminismDetails, Stability
from ..results.kind import ResultKind
from ..results.record import Record
from ..verdict import CaseJudge
from .facades.results import Results
from .fallback import load_fallback_results

DEFAULT_OPS = (
    "BatchNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "Softmax",
    "LeakyRelu",
    "Gemm",
    "Conv",
)


def history(
    ops: str | Sequence[str] = DEFAULT_OPS,
    provider: Any = "cpu",
    dtypes: str | Sequence[str] = "float32",
    seed: int = 0,
    *,
    fallback: str | PathLike[str] | None = None,
) -> Results:
    """Find results that depend on earlier cases or vary between runs.

    Related cases run in one process in forward order (twice each) and backward order, and in new processes. Raises
    `ProviderUnavailableError` if a provider cannot run and `fallback` does not cover it.

    Args:
        ops: The ops to test. By default a set of ops with attributes.
        provider: The providers to test.
        dtypes: The dtypes to test.
        seed: The seed of the random inputs.
        fallback: A result directory whose rows of these cases are used if a provider cannot run here.

    Returns:
        Results whose column `history` is "stable", "order", "run to run" or "no result". A row's verdict is that
        of its worst run.
    """
    study = Study().with_(ops=ops, dtypes=dtypes, seed=seed)
    families = [make_attribute_variants(OPS[name], study.dtypes, seed) for name in study.ops]
    providers, records = make_providers(provider), []
    try:
        with make_progress_bar(sum(map(len, families)) * len(providers)) as progress_bar, Runner(providers) as runner:
            for current_provider in runner.providers:
                for cases in families:
                    records += _check_determinism(runner, current_provider, cases, progress_bar.update)
    except ProviderUnavailableError as error:
        names = [case.name for cases in families for case in cases]
        return load_fallback_results(
            ResultKind.HISTORY, error, fallback, providers, case_names=names, op_names=study.ops
        )
    return Results.from_records(
        ResultKind.HISTORY,
        records,
        lambda _: (family_case for cases in families for family_case in cases),
        (),
        providers,
    )


def _is_attribute_variant(case: Case) -> bool:
    """Return True if `case` is the base configuration of its op, or differs from it in one attribute."""
    return "varies" in case.labels


def _is_same_outcome(a: Outcome, b: Outcome) -> bool:
    """Return True if the outcomes `a` and `b` have the same status, and outputs of equal shapes and values.

    Any NaN equals any other, and +0 equals −0.
    """
    return a.status == b.status and len(a.outputs) == len(b.outputs) and are_tensors_equal(a.outputs, b.outputs)


def _restart_and_run(provider: Provider, cases: Sequence[Case]) -> list[Outcome]:
    """Restart the worker of `provider`, run `cases` in order, and return their outcomes."""
    provider.restart()
    return [provider.run(case) for case in cases]


def _check_determinism(
    runner: Runner, provider: Provider, cases: Sequence[Case], report_progress: ProgressCallback
) -> list[Record]:
    """Return a record with determinism details for each of `cases` on `provider`; call `report_progress(1)` for each.

    The cases run twice each in forward order in one process, and once in reverse order in another. An unstable case
    gets the record of its run with the most severe verdict.
    """

    def run_in_new_process(*sequence: Case) -> list[Outcome]:
        """Run the cases in `sequence` in order in a new worker process, and return their outcomes."""
        return list(runner.submit_call(provider, _restart_and_run, provider, sequence).result())

    def classify_stability(index: int, runs: list[Outcome]) -> DeterminismDetails:
        """Return whether the result of case `index` is stable, depends on order, varies between runs, or is missing.

        `runs` holds its two forward outcomes and its backward one. A run alone in a new process is appended to it if
        those disagree or the case is an attribute variant. For a dependence on order, the details name the earlier
        cases that change the result, if they are found.
        """
        case = cases[index]
        # A process is slow to start, so the grid's shapes get their own only if the orders disagree.
        if _is_attribute_variant(case) or not all(_is_same_outcome(runs[0], other) for other in runs):
            runs.append(run_in_new_process(case)[0])
        isolated_outcome = runs[-1]
        if all(_is_same_outcome(isolated_outcome, other) for other in runs):
            return DeterminismDetails(Stability.STABLE if isolated_outcome.succeeded else Stability.NO_RESULT)
        is_repeatable = _is_same_outcome(runs[0], runs[1])
        if not is_repeatable or not _is_same_outcome(isolated_outcome, run_in_new_process(case)[0]):
            return DeterminismDetails(Stability.RUN_TO_RUN)
        preceding_cases = cases[:index:-1] if _is_same_outcome(isolated_outcome, runs[0]) else cases[:index]
        prerequisite_cases = find_prerequisite_cases(
            preceding_cases,
            lambda candidates: not _is_same_outcome(isolated_outcome, run_in_new_process(*candidates, case)[-1]),
        )
        return DeterminismDetails(
            Stability.ORDER, [other.name for other in prerequisite_cases] if prerequisite_cases else None
        )

    forward_outcomes = run_in_new_process(*(case for case in cases for _ in range(2)))
    backward_outcomes = run_in_new_process(*cases[::-1])[::-1]
    case_records = []
    for index, case in enumerate(cases):
        runs = [forward_outcomes[2 * index], forward_outcomes[2 * index + 1], backward_outcomes[index]]
        details, judge = classify_stability(index, runs), CaseJudge(case)
        runs_to_judge = runs if details.history in (Stability.ORDER, Stability.RUN_TO_RUN) else runs[:1]
        records = [runner.build_records(judge, {provider: run})[0] for run in runs_to_judge]
        case_records.append(replace(max(records, key=lambda record: record.verdict.severity_rank), details=(details,)))
        report_progress(1)
    return case_records
