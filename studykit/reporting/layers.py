"""The summary of a check of a model's layers."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ..diagnosis.explanation import EmptyOutput
from ..errors import format_name_list
from ..results.extra_columns import GraphVariant
from ..results.row import LayerRow, ResultRow, has_target, is_layer
from ..results.table import ResultTable
from ..verdicts import FAILING, FLAGGED, JUDGED, Verdict
from . import model_outputs, tolerance_text, verdict_counts
from .explanation_text import format_count
from .tables import SummaryPart, Table, format_cell, format_percentage

_MAX_LISTED_NODES = 6  # in each list of the summary
_MAX_NAMED_OUTPUTS = 2  # in an answer of a few sentences
_MIN_REPORTED_EFFECT = 0.01
_UNJUDGED_VERDICTS = (Verdict.UNDECIDED, Verdict.UNSUPPORTED)


def is_target_met(results: ResultTable) -> bool:
    """Return whether the converted model's error is within the target, and none of its outputs is `wrong`.

    It is False if `results` has no target.
    """
    rows = [row for row in results.columns("target", "target_error", "verdict") if has_target(row)]
    return bool(rows) and all(row.target_error <= row.target and row.verdict != Verdict.WRONG for row in rows)


def list_problems(results: ResultTable) -> list[str]:
    """Return a list with a sentence if the accuracy target of `results` is not met; otherwise an empty list.

    Without a target, the sentence is instead on a converted model that is not shown to compute what its original does.
    """
    if results.has("target"):
        return [] if is_target_met(results) else ["The target is not met."]
    return model_outputs.describe_conversion_problems(results.columns(*model_outputs.CONVERSION_COLUMNS))


def is_clean(results: ResultTable) -> bool:
    """Return whether every row is `rounding` and there is no other problem. Nodes with empty outputs are ignored.

    It is False if no other row remains.
    """
    rows = [row for row in results.columns("verdict", "mechanism", "layer") if not _is_empty_node(row)]
    return {row.verdict for row in rows} == {Verdict.ROUNDING} and not list_problems(results)


def format_answer(results: ResultTable) -> str:
    """Return sentences on each provider: its headline, its first flagged node and its final outputs.

    They also name the node with the largest share of the final error. At most `_MAX_NAMED_OUTPUTS` outputs are named
    per provider, those that are not `rounding` first.
    """
    sentences = []
    for provider in results.values("provider"):
        provider_results = results.select(provider=provider)
        layer_rows, original_rows, final_rows = _partition_rows(provider_results)
        sentences.append(f"On {provider}: {format_headline(provider_results)}")
        sentences += [part for part in _describe_flagged_nodes(layer_rows)[:1] if isinstance(part, str)]
        for (case, op), effect in _compute_node_effects(original_rows).most_common(1):
            sentences.append(f"The largest effect is that of {case} ({op}), {effect:.0%}.")
        for row in sorted(final_rows, key=lambda row: row.verdict == Verdict.ROUNDING)[:_MAX_NAMED_OUTPUTS]:
            tolerance_suffix = (
                "" if row.atol is None else f", with a tolerance of {tolerance_text.format_tolerance(row)}"
            )
            sentences.append(f"The output {row.output} of set {row.dataset} is {row.verdict}{tolerance_suffix}.")
    return " ".join(sentences)


def _partition_rows(results: ResultTable) -> tuple[list[LayerRow], list[LayerRow], list[ResultRow]]:
    """Return the rows of all nodes, of the nodes of the unoptimized graph, and of the final outputs."""
    rows = results.read_scalar_rows()
    layer_rows = [row for row in rows if is_layer(row)]
    original_rows = sorted(
        (row for row in layer_rows if row.graph != GraphVariant.OPTIMISED), key=lambda row: row.layer
    )
    return layer_rows, original_rows, [row for row in rows if row.layer is None]


def format_headline(results: ResultTable) -> str:
    """Return sentences on any problems, the numbers of judged and flagged nodes, and the final outputs' verdicts.

    Final outputs that are `rounding` are not mentioned. Nodes that the graph optimizer created are counted separately.
    """
    layer_rows, original_rows, final_rows = _partition_rows(results)
    final_problems = _describe_final_outputs(final_rows, FAILING)
    unflagged_text = "each passes alone" if final_problems or list_problems(results) else "none flagged"
    has_one_run_per_node = len({(row.domain, row.layer) for row in original_rows}) == len(original_rows)
    original_counts = Counter(row.verdict for row in original_rows)
    headline = verdict_counts.format_headline(
        original_counts, "node" if has_one_run_per_node else "node run", unflagged_text
    )
    if optimised_counts := Counter(row.verdict for row in layer_rows if row.graph == GraphVariant.OPTIMISED):
        headline += f" The optimiser makes others. {verdict_counts.format_headline(optimised_counts, 'such node', unflagged_text)}"
    return " ".join(
        [*list_problems(results), *final_problems, headline, *_describe_final_outputs(final_rows, _UNJUDGED_VERDICTS)]
    )


def build_summary(results: ResultTable) -> list[SummaryPart]:
    """Return the sentences and tables that summarize a check of a model's layers.

    They cover the verdict counts, the flagged nodes, where overflows start, each node's share of the final error, the
    accumulated error, any float16 hazards or accuracy target, the final outputs with their tolerances, and the notes.
    """
    layer_rows, original_rows, final_rows = _partition_rows(results)
    parts: list[SummaryPart] = [format_headline(results), verdict_counts.build_verdict_count_table(results)]
    model_names = format_cell(format_name_list(list(dict.fromkeys(row.domain for row in layer_rows))))
    parts.append(
        f"The nodes are those of {model_names}. The counts include {format_count(len(final_rows), 'final output')}."
    )
    if unjudged_ops := sorted({row.op for row in layer_rows if row.verdict not in JUDGED}):
        parts.append(f"Not judged: some nodes of {format_cell(', '.join(unjudged_ops))}.")
    parts += [
        *_describe_flagged_nodes(layer_rows),
        *_describe_overflows(original_rows, final_rows),
        *_describe_effects(original_rows),
        *_describe_drift(original_rows),
    ]
    if results.has("target"):
        parts += _describe_target(original_rows, final_rows)
    elif results.has("float16"):
        parts += _describe_float16_hazards(original_rows)
    return [
        *parts,
        *_describe_final_verdicts(final_rows),
        *model_outputs.describe_conversion_errors(final_rows),
        *model_outputs.describe_output_tolerances(final_rows),
        *verdict_counts.list_notes(results),
    ]


def _describe_final_outputs(final_rows: Sequence[ResultRow], verdicts: Sequence[Verdict]) -> list[str]:
    """Return a sentence that counts the `final_rows` with one of `verdicts`; an empty list if there are none."""
    counts = Counter(row.verdict for row in final_rows if row.verdict in verdicts)
    if not counts:
        return []
    if len(final_rows) == 1:
        return [f"The final output's verdict is {final_rows[0].verdict}."]
    counts_text = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
    return [f"Among the {len(final_rows):,} final outputs: {counts_text}."]


def _describe_flagged_nodes(layer_rows: Sequence[LayerRow]) -> list[SummaryPart]:
    """Return a sentence on the first flagged node of `layer_rows` and a table of all; an empty list if none is."""
    flagged_rows = [row for row in layer_rows if row.verdict in FLAGGED]
    if not flagged_rows:
        return []
    first_row = min(flagged_rows, key=lambda row: (row.graph == GraphVariant.OPTIMISED, row.layer))
    return [
        f"First flagged node: {format_cell(first_row.case)} ({format_cell(first_row.op)}). {format_cell(first_row.cause)}",
        Table(flagged_rows, ("case", "op", "verdict", "over_budget", "effect"), most=_MAX_LISTED_NODES),
    ]


def _is_empty_node(row: ResultRow) -> bool:
    """Return True if `row` is that of a layer whose output has no elements."""
    return row.layer is not None and row.mechanism == EmptyOutput.MECHANISM


def _describe_overflows(layer_rows: Sequence[LayerRow], final_rows: Sequence[ResultRow]) -> list[SummaryPart]:
    """Return a sentence for each node of `layer_rows` at which an infinity or a NaN originates.

    Nodes whose share of the final error is below `_MIN_REPORTED_EFFECT` are skipped: an infinity in a mask, for
    example, vanishes again. A note is added if all `final_rows` are nevertheless `rounding`. At most
    `_MAX_LISTED_NODES` nodes are described.
    """
    overflow_rows = [
        row
        for row in layer_rows
        if row.overflow is not None and (row.effect is None or row.effect >= _MIN_REPORTED_EFFECT)
    ]
    masked_overflow_note = (
        "The provider's ordinary run avoids that, by keeping wider numbers between nodes. Another device may not."
    )
    lines: list[SummaryPart] = [
        f"An infinity or a NaN starts at {format_cell(row.case)} ({format_cell(row.op)}), whose exact results reach {format_cell(row.overflow)}."
        for row in overflow_rows[:_MAX_LISTED_NODES]
    ]
    if lines and final_rows and all(row.verdict == Verdict.ROUNDING for row in final_rows):
        lines.append(masked_overflow_note)
    return lines


def _compute_node_effects(layer_rows: Sequence[LayerRow]) -> Counter[tuple[str, str]]:
    """Return each (node name, op)'s share of the final squared error, averaged over the input sets.

    `layer_rows` are those of one provider. Rows whose `effect` is zero or None are ignored.
    """
    measured_rows = [row for row in layer_rows if row.effect]
    effects = defaultdict[tuple[str, str], float](float)
    input_set_count = len({row.dataset for row in measured_rows})
    for row in measured_rows:
        effects[row.case, row.op] += (row.effect or 0) / input_set_count
    return Counter(effects)


def _describe_effects(layer_rows: Sequence[LayerRow]) -> list[SummaryPart]:
    """Return, for each provider in `layer_rows`, the ops' shares of the final error and a table of the top nodes.

    A leading sentence counts the nodes whose effect is None, if there are any.
    """
    measured_rows = [row for row in layer_rows if row.effect]
    unmeasured_count = sum(row.effect is None for row in layer_rows)
    parts: list[SummaryPart] = (
        [f"An op that the oracle lacks hides the effects of {format_count(unmeasured_count, 'node')}."]
        if unmeasured_count
        else []
    )
    for provider in dict.fromkeys(row.provider for row in measured_rows):
        effect_by_op = Counter[str]()
        effect_by_node = _compute_node_effects([row for row in measured_rows if row.provider == provider])
        for (_, op), effect in effect_by_node.items():
            effect_by_op[op] += effect
        op_share_text = ", ".join(
            f"{format_cell(op)} {effect:.0%}"
            for op, effect in effect_by_op.most_common(_MAX_LISTED_NODES)
            if effect >= _MIN_REPORTED_EFFECT
        )
        top_node_rows = [
            {"case": case, "op": op, "effect": effect}
            for (case, op), effect in effect_by_node.most_common(_MAX_LISTED_NODES)
        ]
        parts += [
            f"Shares of the final squared error on {format_cell(provider)}: {op_share_text}. The largest effects:",
            Table(top_node_rows),
        ]
    return parts


def _describe_drift(layer_rows: Sequence[LayerRow]) -> list[SummaryPart]:
    """Return a sentence with the accumulated error (`drift`) at up to `_MAX_LISTED_NODES` evenly spaced nodes.

    Only the first provider and input set in `layer_rows` is described. The list is empty if no row has a nonzero
    `drift`.
    """
    drift_rows = [row for row in layer_rows if row.drift]
    if not drift_rows:
        return []
    runs = list(dict.fromkeys((row.provider, row.dataset) for row in drift_rows))
    drift_rows = [row for row in drift_rows if (row.provider, row.dataset) == runs[0]]
    run_text = " on {}, set {}".format(*map(format_cell, runs[0])) if len(runs) > 1 else ""
    sampled_rows = [drift_rows[(len(drift_rows) - 1) * i // (_MAX_LISTED_NODES - 1)] for i in range(_MAX_LISTED_NODES)]
    descriptions = dict.fromkeys(f"{format_cell(row.drift)} at node {row.layer}" for row in sampled_rows)
    return [f"Error built up{run_text} (relative RMS): {', '.join(descriptions)}."]


def _describe_float16_hazards(layer_rows: Sequence[LayerRow]) -> list[SummaryPart]:
    """Return a sentence, and a table if needed, on which nodes of `layer_rows` should stay in float32."""
    hazard_rows = [row for row in layer_rows if row.float16]
    replayed_count = sum(row.float16_error is not None for row in layer_rows)
    introduction = f"Replayed {format_count(replayed_count, 'node')} with float32 tensors in float16"
    if not hazard_rows:
        return [f"{introduction}; none needs to stay in float32."]
    return [
        f"{introduction}; {len(hazard_rows)} node(s) should stay in float32:",
        Table(hazard_rows, ("case", "op", "float16", "float16_error"), most=_MAX_LISTED_NODES),
    ]


def _describe_target(layer_rows: Sequence[LayerRow], final_rows: Sequence[ResultRow]) -> list[SummaryPart]:
    """Return a sentence on whether the accuracy target in `final_rows` is met, and with which nodes in float32."""
    row = next(row for row in final_rows if has_target(row))
    run_text = f"The converted model ran on {format_cell(row.provider)} with a relative error of {format_cell(row.target_error)}"
    if not row.target_error <= row.target:
        return [f"The target of {format_cell(row.target)} is not met, even with every node in float32. {run_text}."]
    if any(final_row.verdict == Verdict.WRONG for final_row in final_rows if final_row.target):
        return [f"The target of {format_cell(row.target)} is not met, because an output is wrong. {run_text}."]
    float32_nodes = {(layer_row.layer, layer_row.op) for layer_row in layer_rows if layer_row.keep}
    float32_op_counts = Counter(op for _, op in float32_nodes)
    sorted_counts = sorted(float32_op_counts.items(), key=lambda item: (-item[1], item[0]))
    counts_text = ", ".join(f"{count} {format_cell(op)}" for op, count in sorted_counts)
    op_text = f" ({counts_text})" if float32_op_counts else ""
    return [
        f"The target of {format_cell(row.target)} is met with {format_count(len(float32_nodes), 'node')} in float32{op_text}. "
        f"{run_text}, and {format_percentage(row.float16_share)} of its arithmetic is in float16."
    ]


def _describe_final_verdicts(final_rows: Sequence[ResultRow]) -> list[SummaryPart]:
    """Return a sentence with the verdict and cause of each of `final_rows`, those that are not `rounding` first.

    At most `_MAX_LISTED_NODES` rows are described; if there are more, a last sentence counts the verdicts of all.
    """
    parts: list[SummaryPart] = []
    for row in sorted(final_rows, key=lambda row: row.verdict == Verdict.ROUNDING)[:_MAX_LISTED_NODES]:
        description = (
            f"The final output {format_cell(row.output)} of set {format_cell(row.dataset)}"
            if row.op
            else format_cell(row.case)
        )
        parts.append(f"{description} on {format_cell(row.provider)}: {row.verdict}. {format_cell(row.cause)}")
    if len(final_rows) > _MAX_LISTED_NODES:
        parts.append(verdict_counts.format_headline(Counter(row.verdict for row in final_rows), "final output"))
    return parts
