"""The columns that each source of cases adds to its records. docs/ describes them with their source."""

from dataclasses import dataclass, field
from enum import StrEnum

from ..diagnosis.explanation import Explanation
from ..formats import RoundingMode
from .clipped_bias import ClippedBias
from .record import Details

NO_COLUMN = {"column": False}  # marks a field that is used only in messages and is not stored as a column


class Stability(StrEnum):
    """Whether a result depends on the order of the cases, or varies between runs."""

    STABLE = "stable"
    ORDER = "order"
    RUN_TO_RUN = "run to run"
    NO_RESULT = "no result"


@dataclass(frozen=True)
class DeterminismDetails(Details):
    """The outcome of the determinism check of one case."""

    history: Stability
    after: list[str] | None = None  # the cases after which the result changes


@dataclass(frozen=True)
class ShrinkDetails(Details):
    """The size of a shrunk case and of the original case."""

    nodes: int
    input_elements: int  # in its inputs and constants
    original_nodes: int
    original_elements: int
    reproducer: str  # the outcome of running it: "reproduced", "not reproduced" or "cannot run"


@dataclass(frozen=True)
class BisectDetails(Details):
    """The release that produced a row during bisection."""

    version: str
    changed_from: str | None  # the last release before it that could be judged, if that one's verdict differs


@dataclass(frozen=True)
class PartialDiagnosisDetails(Details):
    """Marks a cause that was diagnosed on one tile of a large output."""

    tile_element_count: int = field(metadata=NO_COLUMN)  # the element count of that tile


@dataclass(frozen=True)
class ExhaustiveDetails(Details):
    """The coverage and the worst input of an exhaustive test of a unary op."""

    exhaustive: bool
    elements: int
    worst_input: float | None = None
    worst_input_hex: str | None = None
    # The number of adjacent inputs of which only the worst was judged.
    block_size: int = field(default=1, metadata=NO_COLUMN)


@dataclass(frozen=True)
class FingerprintDetails(Details):
    """The arithmetic model inferred from probes. A field is None if the probes do not determine it."""

    operands: str | None
    operand_rounding: RoundingMode | None
    accumulator: str | None
    rounding: RoundingMode | None
    fma: bool | None
    flush: bool | None
    order: str | None
    unit: str | None
    form: str | None
    reproduced: float
    alike: tuple[str, ...] = field(metadata=NO_COLUMN)  # the other matrix units that fit


@dataclass(frozen=True)
class OutputDistance:
    """The distance between outputs without a reference formula and the corresponding outputs of another source."""

    other: str | None  # a provider's label, or None for the expected outputs in the case's directory
    relative: float  # RMS; infinite where the shapes, the types, or the NaNs and infinities differ
    absolute: float = 0.0  # the maximum absolute difference
    ulp: float = 0.0  # the maximum ULP distance
    comparable: bool = True  # whether the shapes and the types agree


@dataclass(frozen=True)
class ComparisonDetails(Details):
    """The distances of a result that cannot be judged from the expected outputs and from other providers."""

    from_expected: float | None  # relative RMS distance
    from_others: float | None  # the largest among the command's other providers
    distances: tuple[OutputDistance, ...] = field(metadata=NO_COLUMN)


class NoToleranceReason(StrEnum):
    """The reason why no tolerance can be derived for a test."""

    NO_ELEMENTS = "no element was compared"
    ALL_ZERO = "no expected result is a finite number other than zero"
    NO_DIGITS = "no accepted algorithm keeps the digits of these results"
    UNDECIDED = "every result was undecided"
    OPEN = "some elements may be anything, as at a near tie or where ONNX defines no result"
    ZEROS_PASS = "honest errors are as large as the results, so zeros would pass it"
    NOT_A_CONVERSION = "a change of type is not shown to explain the distance from the original"


@dataclass(frozen=True)
class OutputToleranceDetails(Details):
    """A tolerance for a test of one output."""

    input_sets: int  # the number of input sets for which the tolerance holds
    atol: float | None = None
    rtol: float | None = None
    false_alarm: float | None = None  # the probability that a correct run fails the tolerance
    detects: float | None = None  # the smallest error that fails it, in an element of the output's RMS magnitude
    test_line: str | None = None
    no_limit: NoToleranceReason | None = None
    rms_limit: float | None = None  # on the norm of the error over that of the expected output
    within_tolerance: bool | None = None  # whether this run passes both limits; None against an original model


class Conversion(StrEnum):
    """How a converted model's exact result relates to its original's, from the best case to the worst."""

    TYPE_ONLY = "type only"  # a change of type explains the difference
    QUANTIZED = "quantized"  # the difference is measured, but it has no budget
    UNDECIDED = "undecided"
    DIFFERENT = "different"


@dataclass(frozen=True)
class ConversionCheck(Details):
    """The classification of a model conversion, with the reason if it is different or undecided."""

    conversion: Conversion
    conversion_explanation: Explanation | None = field(metadata=NO_COLUMN)
    clipped_biases: tuple[ClippedBias, ...] = field(default=(), metadata=NO_COLUMN)


@dataclass(frozen=True)
class ConversionErrorDetails(Details):
    """Relative RMS distances between an output, its model's exact result and the original model's exact result."""

    from_original: float  # the output's, from the original's exact result
    conversion_error: float  # of the converted model's exact result, from the same
    from_exact: float  # the output's, from the converted model's exact result


@dataclass(frozen=True)
class LayerEffectDetails(Details):
    """A layer's share of the final error of its model, and the error accumulated up to that layer."""

    effect: float | None
    drift: float | None
    overflow: float | None  # if an unexpected infinity or NaN originates here: the largest exact result among them


class GraphVariant(StrEnum):
    """Whether a graph is the original or the one after the provider's optimizations."""

    AS_WRITTEN = "as written"
    OPTIMISED = "optimised"


@dataclass(frozen=True)
class GraphVariantDetails(Details):
    """The variant of the graph that a row belongs to."""

    graph: GraphVariant


@dataclass(frozen=True)
class KeepFloat32Details(Details):
    """Whether a node is excluded from conversion to float16."""

    keep: bool  # whether the node stays in float32, to meet the target


@dataclass(frozen=True)
class AccuracyTargetDetails(Details):
    """The accuracy target of a float16 conversion, and what the converted model achieves."""

    target: float
    target_error: float  # the largest over the outputs and the sets of inputs
    float16_share: float  # of the arithmetic


class Float16Hazard(StrEnum):
    """The problem that a node has when it runs in float16."""

    NONE = ""
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    ACCURACY = "accuracy"
    UNTESTED = "untested"


@dataclass(frozen=True)
class Float16Details(Details):
    """The hazard and the error of a node that runs in float16."""

    float16: Float16Hazard
    float16_error: float | None = None


@dataclass(frozen=True)
class LayerGridDetails(Details):
    """The parameter grid and value statistics that a study needs to generate cases like one layer."""

    layer_grid: str
    layer_values: list[float]


class WptMetric(StrEnum):
    """The unit of a WPT subtest's tolerance."""

    ULP = "ULP"
    ATOL = "ATOL"


PRECISION_CATEGORY = "precision"  # the `category` of a subtest whose output exceeds its tolerance
UNMAPPED_MECHANISM = "unmapped"  # the `mechanism` of a subtest that has no ONNX form


@dataclass(frozen=True)
class WptOutcomeDetails(Details):
    """The outcome of a subtest under WPT's pass criterion."""

    passed: bool
    category: str
    message: str
    limit: float | None = None
    distance: float | None = None


@dataclass(frozen=True)
class WptVectorDetails(Details):
    """The dtype and metric of a WPT subtest, and whether the oracle's result passes it."""

    dtype: str  # WebNN's, which has uint8 where ONNX has bool
    metric: str
    oracle_passed: bool | None
    oracle_distance: float | None = field(default=None, metadata=NO_COLUMN)


@dataclass(frozen=True)
class ReportedFailureDetails(Details):
    """A failure from a WPT report, and how the output that caused it was reconstructed."""

    max_ulp: float | None
    replay_description: str | None = field(default=None, metadata=NO_COLUMN)  # what gives exactly the reported failure
    has_values: bool = field(default=False, metadata=NO_COLUMN)  # whether the report has the element's value
    correct_distance_range: tuple[float, float] | None = field(
        default=None, metadata=NO_COLUMN
    )  # the emulations' distances


@dataclass(frozen=True)
class QdqOutcomeDetails(Details):
    """The outcome of a QDQ case under onnxruntime's three-way pass criterion."""

    passed: bool
    excess: float | None = None
    step: float | None = None
    scale: float | None = None  # the output's largest step, in its own units
    honest_excess: float = 0.0
    fault_names: list[str] = field(default_factory=list)
    fault_excess: list[float] = field(default_factory=list)
    baseline_error: str | None = field(default=None, metadata=NO_COLUMN)  # why cpu gave no result


@dataclass(frozen=True)
class QdqErrorDetails(Details):
    """The errors of a QDQ case against the exact results, in quantization steps."""

    steps: float
    cpu_steps: float
    cpu_verdict: str
    float_verdict: str
    float_error: float
    noise: float
    kernel_error: float
    cpu_kernel_error: float
    sqnr_db: float
    cpu_sqnr_db: float
    ideal_sqnr_db: float
