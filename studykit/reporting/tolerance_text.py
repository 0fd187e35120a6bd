"""The tolerance and the evidence of a tolerance row, as labelled sentences."""

from collections.abc import Sequence

from ..formats import FORMATS
from ..results.row import ResultRow
from ..tolerances.row import ToleranceRow, split_names
from .tables import format_cell


def format_tolerance(row: ToleranceRow | ResultRow) -> str:
    """Return the atol, the rtol and any RMS limit of the tolerance `row` as text, or the reason why it has none."""
    if row.atol is None:
        return f"none, because {row.no_limit}"
    rms = row.rms if isinstance(row, ToleranceRow) else row.rms_limit
    return f"atol {format_cell(row.atol)}, rtol {format_cell(row.rtol)}" + (f", rms {format_cell(rms)}" if rms else "")


def format_advice(row: ToleranceRow) -> str:
    """Return a few sentences on the tolerance of `row`, its false alarms on held-out cases, and the faults it misses."""
    size_text = f" with {row.size}" if row.has_reduction else ""
    precision_text = f", with {row.precision} inside" if row.dtype in FORMATS else ""
    description = f"{row.op} in {row.dtype} on {row.domain}{size_text}{precision_text}"
    description += f" and {row.declare}" if row.declare else ""
    if row.atol is None:
        return f"No tolerance holds for {description}, because {row.no_limit}."
    ulp_text = "no ULP tolerance holds" if row.ulp is None else f"or a ULP distance of {row.ulp:,}"
    sentences = [f"For {description}, the tolerance is {format_tolerance(row)} ({ulp_text})."]
    if row.held_out:
        sentences.append(f"It failed {row.false_alarms:,} of {row.held_out:,} cases that its fit never saw.")
    caught_faults, missed_faults = split_names(row.caught), split_names(row.missed)
    if caught_faults or missed_faults:
        missed_text = f", and misses these: {', '.join(missed_faults)}" if missed_faults else ""
        sentences.append(
            f"It catches {len(caught_faults)} of {len(caught_faults) + len(missed_faults)} injected faults{missed_text}."
        )
    return " ".join(sentences)


def format_evidence(row: ToleranceRow, other_rows: Sequence[ToleranceRow] = ()) -> list[tuple[str, str]]:
    """Return (label, text) pairs with the tolerance of `row` and its evidence. Absent or empty columns are skipped.

    `other_rows` have the tolerances of other algorithms.
    """
    sampling = "every input" if row.exhaustive else "sampled"
    tolerance_parts = [format_tolerance(row)]
    if row.atol is not None:
        tolerance_parts.append(
            "no ULP tolerance holds" if row.ulp is None else f"or a ULP distance of {format_cell(row.ulp)}"
        )
    if row.precision is not None:
        tolerance_parts.append(f"{format_cell(row.precision)} inside")
    if row.declare:
        tolerance_parts.append(f"for {row.declare}")
    rate_text = (
        f"at most {row.false_alarm_rate or 0:g} of correct tensors with up to {row.max_elements or 0:,} elements"
    )
    qdq_text = f"{format_cell(row.qdq_tolerance)} (observed {format_cell(row.qdq_needed)}); the default is {format_cell(row.qdq_vs_default)}"
    sample_text = f"{format_cell(row.elements)} elements in {format_cell(row.tensors)} tensors ({sampling})"
    distance_text = f"ULP distance p50 {format_cell(row.p50)}, p99 {format_cell(row.p99)}, p99.9 {format_cell(row.p999)}; largest ULP error {format_cell(row.max_ulp)}"
    bound_text = f"atol {format_cell(row.bound_atol)}, rtol {format_cell(row.bound_rtol)}"
    if format_cell(row.bound_ulp) != "-":
        bound_text += f"; {format_cell(row.bound_ulp)} ULP"
    held_out_text = f"{format_cell(row.false_alarms)} of {format_cell(row.held_out)} cases that the fit never saw"
    confidence = f"under {row.false_alarm_bound or 0:.1%} with 95% confidence"
    lines = [
        ("tolerance", "; ".join(tolerance_parts)),
        *(("beside", f"{other_row.declare}: {format_tolerance(other_row)}") for other_row in other_rows),
        ("fitted to fail", row.atol is not None and not row.exhaustive and row.false_alarm_rate and rate_text),
        ("QDQTolerance", row.qdq_tolerance and qdq_text),
        ("observed", row.tensors and f"{sample_text}; {distance_text}"),
        ("worst", row.worst_input and f"{format_cell(row.worst_input)}, in {format_cell(row.worst_case)}"),
        ("derived bound", row.bound_atol is not None and bound_text),
        ("growth", row.law),
        ("false alarms", row.held_out and f"{held_out_text}; {confidence}"),
        ("catches", row.caught),
        ("misses", row.missed),
        ("WPT", row.vs_wpt),
        ("onnxruntime", row.vs_onnxruntime),
        ("ONNX", row.vs_onnx),
        ("PyTorch", row.vs_pytorch),
        ("note", row.note),
        ("measured on", row.measured_on),
    ]
    return [(key, str(text)) for key, text in lines if text]
