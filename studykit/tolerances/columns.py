"""The columns of a tolerance table: format version 3, and its JSON Schema."""

from typing import Any

FORMAT_VERSION = 3


# name: (JSON type, meaning). A type ending in ? may be null.
COLUMNS = {
    "op": ("string", "The ONNX op."),
    "dtype": ("string", "The output's type."),
    "provider": ("string", "The provider, or 'any' for the portable row."),
    "domain": ("string", "Where the inputs were drawn from."),
    "size": (
        "string",
        "The reduction lengths K that the row covers, or 'any' for an op that reduces nothing.",
    ),
    "ulp": ("integer?", "A tolerance on the ULP distance; null where none holds."),
    "atol": (
        "number?",
        "|actual - expected| <= atol + rtol * |expected|, with expected the exact result rounded to dtype.",
    ),
    "rtol": ("number?", "See atol."),
    "rms": ("number?", "A limit on the relative RMS error: the norm of actual - expected over the norm of expected."),
    "no_limit": ("string", "Why ulp, atol, rtol and rms are null, if they are."),
    "precision": ("string", "The internal precision that the row assumes."),
    "algorithm": ("string", "The algorithm that the row is for; 'usual' stands for those of the common libraries."),
    "declare": ("string", "The argument that selects this algorithm's tolerance; empty for the usual ones."),
    "false_alarm_rate": ("number", "The share of correct tensors that the tolerance was fitted to fail at most."),
    "max_elements": ("integer", "The size of the largest tensor for which that rate holds."),
    "shortest_length": ("integer", "The shortest reduction that the row covers."),
    "min_length": ("integer", "The shortest reduction measured."),
    "max_length": ("integer", "The longest reduction measured; the row covers none longer."),
    "largest": ("number", "The largest |expected| of a typical tensor. Zeros pass a tolerance that reaches it."),
    "law": ("string", "How the RMS error grows with K, where it does."),
    "tensors": ("integer", "How many unflagged tensors were observed."),
    "elements": ("integer", "How many elements they hold."),
    "exhaustive": ("boolean", "Whether every input of the domain was tried."),
    "p50": ("number?", "The median ULP distance."),
    "p99": ("number?", "The 99th percentile of the ULP distance."),
    "p999": ("number?", "The 99.9th percentile of the ULP distance."),
    "max_ulp": ("number?", "The largest error from the exact result, in ULP."),
    "max_abs": ("number?", "The largest absolute error."),
    "worst_case": ("string", "The case with the largest ULP error."),
    "worst_input": ("string", "That element, in hex floats."),
    "bound_atol": ("number?", "The bound derived from the op's formula; null if zeros would pass it."),
    "bound_rtol": ("number?", "See bound_atol."),
    "bound_ulp": ("integer?", "The derived bound in ULP, where one holds."),
    "held_out": ("integer", "How many cases were tried on a tolerance fitted without them."),
    "false_alarms": ("integer", "How many of those failed."),
    "false_alarm_bound": (
        "number",
        "The 95% upper confidence bound on the share of correct tensors that fail.",
    ),
    "caught": (
        "string",
        "Catalogue faults that the tolerance rejects on at least half the tensors that they change.",
    ),
    "missed": ("string", "The other catalogue faults that change these tensors."),
    "inseparable": (
        "string",
        "Missed faults that no tolerance of this shape separates from the error of correct results.",
    ),
    "vs_wpt": ("string", "How WebNN WPT's tolerance compares."),
    "vs_onnxruntime": ("string", "How the default of onnxruntime's C++ tests compares."),
    "vs_onnx": ("string", "How the default of ONNX's backend tests compares."),
    "vs_pytorch": ("string", "How PyTorch's default compares."),
    "flagged": ("integer", "How many tensors were flagged. They never widen the tolerance."),
    "failing": ("string", "The providers that were flagged."),
    "note": ("string", "What a reader must know before using the tolerance."),
    "measured_on": ("string", "Each provider's release and device."),
    "format_version": ("integer", "The version of this format."),
    "qdq_tolerance": ("number", "QDQ studies only: the QDQTolerance that correct kernels need."),
    "qdq_needed": ("number", "What the provider needed, flagged results included."),
    "qdq_held_out": ("integer", "As held_out, for qdq_tolerance."),
    "qdq_false_alarms": ("integer", "As false_alarms, for qdq_tolerance."),
    "qdq_false_alarm_bound": ("number", "As false_alarm_bound, for qdq_tolerance."),
    "qdq_caught": ("string", "As caught, for qdq_tolerance."),
    "qdq_missed": ("string", "As missed, for qdq_tolerance."),
    "qdq_vs_default": ("string", "How onnxruntime's default of 0.004 compares."),
}
REQUIRED_COLUMNS = ("op", "dtype", "provider", "domain", "ulp", "atol", "rtol")


def build_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of the exported tolerance table."""
    properties = {
        name: {"type": [json_type[:-1], "null"] if json_type.endswith("?") else json_type, "description": description}
        for name, (json_type, description) in COLUMNS.items()
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"studykit tolerance table, format version {FORMAT_VERSION}",
        "type": "array",
        "items": {"type": "object", "required": list(REQUIRED_COLUMNS), "properties": properties},
    }
