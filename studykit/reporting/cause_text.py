"""The text of the `cause` column, from a record's explanation and details."""

import math
from collections.abc import Sequence

from ..errors import format_name_list
from ..providers import OptimizerAttribution
from ..results.clipped_bias import ClippedBias
from ..results.extra_columns import (
    ComparisonDetails,
    ConversionCheck,
    DeterminismDetails,
    ExhaustiveDetails,
    FingerprintDetails,
    LayerEffectDetails,
    OutputDistance,
    PartialDiagnosisDetails,
    QdqOutcomeDetails,
    ReportedFailureDetails,
    Stability,
    WptVectorDetails,
)
from ..results.record import Details, Record, Unjudged
from ..verdicts import Verdict
from .explanation_text import format_count, format_explanation, format_option_suggestion
from .tables import format_cell, format_percentage


def format_cause(record: Record) -> str:
    """Return the text of the `cause` column of `record`.

    It is the explanation's sentence, extended with any suggested provider option, the nodes that fell back to the CPU,
    the graph optimizer pass that causes the failure, and the sentences of `record.details`.
    """
    explanation = record.explanation
    text = explanation.message if isinstance(explanation, Unjudged) else format_explanation(explanation)
    if record.suggested_option:
        text = f"{text} {format_option_suggestion(record.suggested_option)}"
    if record.cpu_fallback_nodes:
        text = f"{text} The provider left {format_count(len(record.cpu_fallback_nodes), 'node')} to the CPU: {format_name_list(record.cpu_fallback_nodes)}."
    if record.optimizer_attribution:
        text = f"Flagged only with graph optimisation on, because of {_describe_optimizer(record.optimizer_attribution)}. {text}"
    for details in record.details:
        text = _add_details_to_cause(details, text, record)
    return text


def _add_details_to_cause(details: Details, text: str, record: Record) -> str:
    """Return the cause `text` of `record` with the sentence that `details` adds before or after it, if any."""
    match details:
        case DeterminismDetails(Stability.RUN_TO_RUN):
            return f"The result changes from run to run. {text}"
        case DeterminismDetails(Stability.ORDER, prerequisite_cases):
            prerequisite_text = (
                f": it changes after {format_name_list(prerequisite_cases)}" if prerequisite_cases else ""
            )
            return f"The result depends on what ran before it{prerequisite_text}. {text}"
        case ExhaustiveDetails(block_size=block) if block > 1 and record.verdict is not Verdict.ROUNDING:
            return f"Among the worst of every {block:,} neighbouring inputs: {text}"
        case PartialDiagnosisDetails(element_count) if record.bound_statistics and record.summary:
            violation_text = (
                f"{record.bound_statistics.outside:,} of {record.summary.elements:,} elements are outside the budget"
            )
            return f"{violation_text}. In the {element_count:,} around the worst: {text}"
        case WptVectorDetails(_, metric, False, distance) if distance:
            return f"{text} WPT's own expected values are up to {format_cell(distance)} {metric} from the exact result."
        case QdqOutcomeDetails(baseline_error=reason) if reason:
            return f"{text} cpu gives no result to compare with: {reason}"
        case LayerEffectDetails(overflow=max_result) if max_result is not None:
            return f"An infinity or a NaN starts here, where the exact results reach {format_cell(max_result)}. {text}"
        case ConversionCheck(clipped_biases=biases) if biases:
            return f"{describe_clipped_biases(biases)} {text}"
        case ConversionCheck(_, explanation) if explanation:
            return f"{text} Judged as an output of the original, its exact result is {explanation.verdict}: {format_explanation(explanation)}"
        case ComparisonDetails(distances=distances):
            return f"{text} Unjudged, it {'; it '.join(map(_describe_distance, distances))}."
        case FingerprintDetails() if not isinstance(record.explanation, Unjudged):
            return f"{_describe_fingerprint(details)} {text}"
        case ReportedFailureDetails(distance, replay_name, has_values, emulated_range) if emulated_range:
            return f"{_describe_reconstruction(distance, replay_name, has_values, emulated_range)} {text}"
    return text


def describe_clipped_biases(biases: Sequence[ClippedBias]) -> str:
    """Return a sentence on the first of `biases` and its worst element, and one that names any others."""
    bias, *other_biases = biases
    text = (
        f"The model's bias {bias.name!r} is clipped to the {bias.dtype} range in {bias.clipped_count:,} of "
        f"{format_count(bias.element_count, 'element')}, because its scale of {format_cell(bias.scale)} is too small: "
        f"it holds {format_cell(bias.value)} where the original's {bias.original_name!r} has {format_cell(bias.original_value)}."
    )
    if not other_biases:
        return text
    return f"{text} Also clipped: {format_name_list([repr(other.name) for other in other_biases])}."


def _describe_optimizer(attribution: OptimizerAttribution) -> str:
    """Return a phrase that names the optimizer pass of `attribution` and the nodes that it replaces."""
    equivalent_text = (
        f" (with it off, {format_name_list(attribution.equivalent_passes)} does the same)"
        if attribution.equivalent_passes
        else ""
    )
    if not attribution.removed_nodes:
        return f"{attribution.name}{equivalent_text}"
    return f"{attribution.name}{equivalent_text}, which replaces {format_name_list(attribution.removed_nodes)} with {format_name_list(attribution.added_nodes) or 'nothing'}"


def _describe_distance(distance: OutputDistance) -> str:
    """Return a verb phrase for `distance`, such as "equals the expected output"."""
    reference_text = f"{distance.other}'s" if distance.other else "the expected output"
    if not distance.comparable:
        return f"differs from {reference_text} in shape or type"
    if not distance.absolute:
        return f"equals {reference_text}"
    if distance.absolute == math.inf:
        return f"differs from {reference_text} in its NaNs or infinities"
    return f"is {format_cell(distance.relative)} from {reference_text} in relative RMS (at most {format_cell(distance.absolute)}, or {format_cell(distance.ulp)} ULP)"


def _describe_fingerprint(fingerprint: FingerprintDetails) -> str:
    """Return a sentence on whether the arithmetic model in `fingerprint` reproduces new inputs bit for bit."""
    if fingerprint.reproduced < 1:
        known_text = (
            "the probes show only the facts given"
            if fingerprint.operands or fingerprint.order
            else "the probes show no fact"
        )
        return f"No known arithmetic model reproduces it: the nearest gives {format_percentage(fingerprint.reproduced)} of fresh elements, and {known_text}."
    alternative_text = f" So would unit={' or unit='.join(fingerprint.alike)}." if fingerprint.alike else ""
    return f"The arithmetic model that the probes show gives every fresh element bit for bit.{alternative_text}"


def _describe_reconstruction(
    distance: float | None, replay_name: str | None, has_values: bool, emulated_range: tuple[float, float]
) -> str:
    """Return a sentence on how the output behind a failure in a WPT report was reconstructed without the device.

    `distance` is the reported ULP distance, or None if the report gives only values. `replay_name` names the emulation
    that matches the report exactly, or is None. `has_values` tells whether the report has the element's value, and
    `emulated_range` holds the smallest and largest distance that correct emulations give.
    """
    reported_text = "the reported values" if distance is None else f"the reported distance of {distance:,.0f}"
    if has_values and distance is not None:
        reported_text += " and its values"
    range_text = " to ".join(dict.fromkeys(map(format_cell, emulated_range)))
    if replay_name:
        return f"Replaying {replay_name} gives exactly {reported_text}; correct emulations give {range_text}."
    judged_element = "the reported element" if has_values else "the element that it suits best"
    return f"No replay gives {reported_text}, and correct emulations give {range_text}; so {judged_element} is judged alone."
