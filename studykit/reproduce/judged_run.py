"""A judged run of one case, and whether two such runs show the same failure."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arithmetic import ArithmeticModel
from ..bounds.comparison import VIOLATION, Comparison
from ..case import Case
from ..diagnosis.approximation import CoarseApproximation
from ..diagnosis.explanation import ShapeMismatch
from ..diagnosis.overflow import IntermediateOverflow
from ..diagnosis.statistical_match import StatisticalMatch
from ..formats import round_to_dtype
from ..providers import Outcome, Provider
from ..results.findings import strip_variable_text
from ..results.record import Unjudged
from ..verdict import CaseJudge, Judgement
from ..verdicts import FAILING, FLAGGED, Verdict
from .order_dependence import find_prerequisite_cases

REPRODUCTION_RUN_COUNT = 3  # in one process, before a failure counts as gone; a race does not show in every run
# These identify an approximation by its error statistics, which change with the elements that remain.
_STATISTICAL_EXPLANATIONS = (CoarseApproximation, StatisticalMatch)
_CONCLUSIVE_ERROR_RATIO = 10  # error over bound: an error this large is convincing, and recurs on another processor


@dataclass(frozen=True)
class JudgedRun:
    """One run of a case on a provider, with its verdict."""

    judge: CaseJudge
    arithmetic_model: ArithmeticModel
    outcome: Outcome
    prerequisite_cases: Sequence[Case] = ()  # what ran before it in its process

    @property
    def case(self) -> Case:
        """The case that was run."""
        return self.judge.case

    @cached_property
    def judgement(self) -> Judgement:
        """The judgement of the run's outputs, or of its failure to produce any."""
        if not self.outcome.succeeded:
            return Judgement(Unjudged(Verdict(self.outcome.status), self.outcome.message, self.outcome.stage))
        return self.judge(self.outcome.outputs, self.arithmetic_model)

    @property
    def verdict(self) -> Verdict:
        """The verdict of `judgement`."""
        return self.judgement.verdict

    @property
    def is_failing(self) -> bool:
        """Whether the verdict is in `FAILING`: inaccurate, wrong, failed, crashed or timeout."""
        return self.verdict in FAILING

    @property
    def comparison(self) -> Comparison | None:
        """The element-wise comparison of the output that the judgement explains; None if there is none."""
        return self.judgement.comparisons.get(self.judgement.output_index)

    def reproduces_verdict(self, verdict: str) -> bool:
        """Return True if this run has `verdict`, or if both `verdict` and its own are `inaccurate` or `wrong`."""
        return self.verdict == verdict or (verdict in FLAGGED and self.verdict in FLAGGED)

    @cached_property
    def is_well_defined(self) -> bool:
        """Whether every exact result and its error bound are finite, so that ONNX leaves none unspecified.

        Of a tiled case, only the first tile is checked.
        """
        outputs = self.judge.first_tile_judge.get_oracle(self.arithmetic_model).baseline_bounds
        return all(
            np.isfinite(expectation.exact).all() and np.isfinite(expectation.bound).all() for expectation in outputs
        )

    @property
    def _worst_element_finiteness(self) -> tuple[bool, bool]:
        """Whether the worst element's actual value is finite, and whether its expected value is.

        Both are True if there is no comparison or no element exceeds its bound.
        """
        comparison = self.comparison
        if comparison is None or not comparison.has_flag(VIOLATION):
            return True, True
        expected = round_to_dtype(comparison.exact[comparison.worst_index], comparison.expected.dtype)
        return bool(np.isfinite(comparison.actual[comparison.worst_index])), bool(np.isfinite(expected.astype(float)))

    def has_same_symptom(self, other: "JudgedRun") -> bool:
        """Return True if `other` has the same verdict and the same normalized error message."""
        if other.verdict is not self.verdict:
            return False
        return strip_variable_text(other.outcome.message) == strip_variable_text(self.outcome.message)

    def has_same_failure(self, other: "JudgedRun") -> bool:
        """Return True if `other`, a simpler case's run, fails as this one does, and not by another or a marginal fault.

        Both must have the same verdict and normalized error message. Without outputs, it then suffices that `other` is
        well defined, or this run is not. If either has a shape mismatch, both must. Otherwise all of these must hold:

        `other` has this run's diagnosed mechanism and attribute, if any; for one of `_STATISTICAL_EXPLANATIONS`, it may
        have any explanation but an intermediate overflow. Its largest ratio of error to bound reaches half this run's,
        or `_CONCLUSIVE_ERROR_RATIO`. Its `_worst_element_finiteness` is the same.
        """
        if not self.has_same_symptom(other):
            return False
        if not self.outcome.succeeded:
            return other.is_well_defined or not self.is_well_defined
        explanation = self.judgement.explanation
        other_explanation = other.judgement.explanation
        if isinstance(explanation, ShapeMismatch) or isinstance(other_explanation, ShapeMismatch):
            return type(explanation) is type(other_explanation)
        if isinstance(explanation, _STATISTICAL_EXPLANATIONS):
            if isinstance(other_explanation, IntermediateOverflow):
                return False
        elif explanation.mechanism and (
            explanation.mechanism != other_explanation.mechanism or explanation.attribute != other_explanation.attribute
        ):
            return False
        assert self.comparison
        assert other.comparison
        required_ratio = min(self.comparison.max_error_ratio / 2, _CONCLUSIVE_ERROR_RATIO)
        is_conclusive = other.comparison.max_error_ratio >= required_ratio
        return is_conclusive and other._worst_element_finiteness == self._worst_element_finiteness


def run_and_judge(
    provider: Provider, judge: CaseJudge, prerequisite_cases: Sequence[Case] = (), restart_worker: bool = False
) -> JudgedRun:
    """Run `prerequisite_cases`, then `judge.case`, on `provider`, and return the judged run.

    The worker is restarted first if `restart_worker` is true or `prerequisite_cases` is not empty.
    """
    if restart_worker or prerequisite_cases:
        provider.restart()
    for case in prerequisite_cases:
        provider.run(case)
    arithmetic_model = provider.get_arithmetic_model(judge.case)
    return JudgedRun(judge, arithmetic_model, provider.run(judge.case), tuple(prerequisite_cases))


def reproduce_failure(
    provider: Provider, judge: CaseJudge, verdict: str, prerequisite_cases: Sequence[Case] = ()
) -> JudgedRun | None:
    """Run `judge.case` in a new process, after `prerequisite_cases`; return the run that shows `verdict`, or None.

    The case runs up to `REPRODUCTION_RUN_COUNT` times in that process. `inaccurate` and `wrong` match each other.
    """
    judged_run = run_and_judge(provider, judge, prerequisite_cases, restart_worker=True)
    for _ in range(REPRODUCTION_RUN_COUNT - 1):
        if judged_run.reproduces_verdict(verdict):
            return judged_run
        judged_run = JudgedRun(
            judge, judged_run.arithmetic_model, provider.run(judge.case), judged_run.prerequisite_cases
        )
    return judged_run if judged_run.reproduces_verdict(verdict) else None


def reproduce_with_prerequisites(
    provider: Provider, judge: CaseJudge, verdict: str, candidate_cases: Sequence[Case]
) -> JudgedRun | None:
    """Return a run that shows `verdict` after a small subsequence of `candidate_cases`, found by repeated halving.

    This is for a failure that does not recur when `judge.case` runs by itself. Returns None if `candidate_cases` is
    empty, or if the failure does not recur after all of them.
    """
    failing_runs: list[JudgedRun] = []

    def causes_failure(cases: Sequence[Case]) -> bool:
        """Return True, and retain the run, if the failure recurs after `cases` in a new process."""
        judged_run = reproduce_failure(provider, judge, verdict, cases)
        if judged_run is not None:
            failing_runs.append(judged_run)
        return judged_run is not None

    return failing_runs[-1] if find_prerequisite_cases(candidate_cases, causes_failure) else None
