"""The typed record of one measurement. It holds no sentence; serialization.py turns it into a stored row."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from ..arithmetic import ArithmeticModel
from ..case import Case
from ..diagnosis.explanation import Explanation
from ..formats import Array
from ..providers import OptimizerAttribution, Platform
from ..verdict.option_suggestion import OptionSuggestion
from ..verdicts import Verdict
from .binade_bounds import ErrorBoundByBinade
from .error_profile import ErrorProfile
from .summary import Summary


class Role(StrEnum):
    """The kind of result that a stored row holds."""

    MEASURED = "measured"  # a provider's result
    CORRECT = "honest"  # one algorithm's emulated results, as evidence for a tolerance
    FAULT = "fault"  # the result of an injected fault


@dataclass(frozen=True)
class Unjudged(Explanation):
    """The explanation when nothing could be judged: the provider gave no result, or the case could not be loaded."""

    status: Verdict
    message: str
    stage: str = ""  # where a provider stopped: "session" or "run"
    name: str = ""

    @property
    def verdict(self) -> Verdict:
        """The verdict, which equals `status`."""
        return self.status

    @property
    def mechanism(self) -> str:
        """The value of the `mechanism` column, which equals `name`."""
        return self.name


@dataclass(frozen=True)
class CaseMetadata:
    """The case and output that a row describes. Each field is a column."""

    case: str
    op: str
    dtype: str  # of the output
    domain: str
    digest: int
    labels: dict[str, Any] = field(default_factory=dict)
    recipe: str | None = None
    precision: str | None = None  # the narrowest format that its nodes compute in
    length: int | None = None
    shape: tuple[int, ...] | None = None
    traits: list[str] | None = None

    @classmethod
    def from_case(cls, case: Case, dtype: str, output: str | None = None, **extra_fields: Any) -> Self:
        """Return the metadata of `case` for its output `output` of `dtype`; `extra_fields` sets the optional fields.

        `output` is recorded only if `case` has a dataset.
        """
        labels = case.labels | {"dataset": case.dataset, "output": output} if case.dataset else case.labels
        return cls(case.name, case.op, dtype, case.domain, case.digest, labels, case.generator_spec, **extra_fields)


def is_model_layer(case: Case | CaseMetadata) -> bool:
    """Return whether `case` is one node of a model, so that its label `layer` is the node's index."""
    return "layer" in case.labels


@dataclass(frozen=True)
class BoundStatistics:
    """Error statistics of the outputs relative to their error bounds. Each field is a column."""

    over_budget: float
    rms: float | None
    bias: float | None
    outside: int
    flushed: int
    open: int
    error_map: Array | None


@dataclass(frozen=True)
class Details:
    """The base class of the extra columns that a source of cases adds. Each field of a subclass is a column."""


@dataclass(frozen=True)
class Record:
    """The result of one provider on one case."""

    metadata: CaseMetadata
    platform: Platform
    arithmetic_model: ArithmeticModel
    explanation: Explanation
    summary: Summary | None = None
    bound_statistics: BoundStatistics | None = None
    optimizer_attribution: OptimizerAttribution | None = None  # the graph optimizer without which it is not flagged
    binade_bounds: ErrorBoundByBinade | None = None  # set if the output needs a tolerance for a test
    suggested_option: OptionSuggestion | None = None  # the option with which the verdict would be `rounding`
    requested_precision: str | None = None  # given to the command; the provider's label does not show it
    cpu_fallback_nodes: tuple[str, ...] = ()  # the nodes that fell back to the CPU, other than shape arithmetic
    has_evidence: bool = False  # whether the evidence for its case was measured too
    details: tuple[Details, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """The verdict of the explanation."""
        return self.explanation.verdict


@dataclass(frozen=True)
class EmulationSample:
    """The errors of emulations on one case: of the kernels of `algorithm`, or of the one with `fault`."""

    metadata: CaseMetadata
    summary: Summary
    fault: str | None = None
    algorithm: str | None = None
    profile: ErrorProfile | None = None  # of an algorithm
    overflow_format: str | None = None  # the format whose range an intermediate result exceeds; it is not stored
