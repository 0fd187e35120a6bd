"""A reproducer's bug report, in Markdown that is ready to paste."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from ..case import Case
from ..formats import Array, compute_abs_difference, get_dtype_name, is_float, widen_array
from ..providers import get_processor_name
from ..providers.launch import LaunchConfig, LaunchKind
from ..reproduce.judged_run import JudgedRun
from ..reproduce.reproducer_writer import (
    ExpectedOutput,
    FailureDescription,
    build_model,
    find_violations,
    is_comparable,
)
from ..ulp import ulp_distance
from ..verdicts import FLAGGED, Verdict
from ..version import __version__
from .explanation_text import format_count
from .tables import escape_markdown, format_cell, render_markdown_table

_MAX_PRINTED_ELEMENTS = 64  # a larger tensor is only in its file
_MAX_PRINTED_NODES = 40
_MAX_TABLE_ROWS = 8  # of the table of results
_TITLE_BY_VERDICT = {
    Verdict.WRONG: "gives a wrong result",
    Verdict.INACCURATE: "loses accuracy",
    Verdict.CRASHED: "crashes",
    Verdict.TIMEOUT: "hangs",
    Verdict.FAILED: "raises an error",
}
_INSTRUCTIONS_BY_KIND = {
    LaunchKind.BROWSER: "Open `reproduce.html` in the attached directory; it says how to serve it.",
    LaunchKind.RECORDED: "The directory `actual` has the outputs that the provider gave. `uv run reproduce.py` compares them with "
    "the right ones, and runs no model.",
}
_SCRIPT_INSTRUCTIONS = (
    "In the attached directory, `uv run reproduce.py` installs these releases and runs the model. It exits with 1 if the "
    "failure is there, with 0 if it is not, and with 2 if it cannot run."
)


def render_bug_report(
    judged_run: JudgedRun,
    reference_outputs: Sequence[ExpectedOutput],
    failure: FailureDescription,
    launch_config: LaunchConfig,
    original_failure: FailureDescription | None,
) -> str:
    """Return the Markdown bug report for the `failure` in `judged_run`: versions, steps, model and differences.

    `reference_outputs` holds the expected and actual outputs, and `launch_config` says how the reproducer runs.
    `original_failure` is that of the case from which this one was shrunk, or None.
    """
    case = judged_run.case
    dtype = get_dtype_name(reference_outputs[0].expected.dtype) if reference_outputs else ""
    title_phrase = _TITLE_BY_VERDICT.get(Verdict(failure.verdict), f"is judged {failure.verdict}")
    subject = f"{case.op} in {dtype}" if dtype else case.op
    provider_label = format_cell(failure.provider).replace("`", "")
    parts = [f"# {escape_markdown(subject)} {title_phrase} on `{provider_label}`", escape_markdown(failure.cause)]
    if original_failure:
        original_cause_text = (
            "" if original_failure.cause == failure.cause else f" There: {escape_markdown(original_failure.cause)}"
        )
        parts.append(f"This case was shrunk from {escape_markdown(original_failure.case)}.{original_cause_text}")
    versions = {
        "provider": failure.provider,
        "release": failure.release,
        "device": failure.device,
        "host": get_processor_name(),
        "graph optimisation": launch_config.settings.get("level"),
        "judged by": f"studykit {__version__}",
    }
    parts += [
        "## Versions",
        "\n".join(f"- {key}: {escape_markdown(value)}" for key, value in versions.items() if value),
    ]
    parts += ["## To reproduce", _INSTRUCTIONS_BY_KIND.get(launch_config.kind, _SCRIPT_INSTRUCTIONS)]
    for prerequisite_case in judged_run.prerequisite_cases:
        parts += [
            "It fails only after this model has run in the same process:",
            _format_code_block(_format_graph(prerequisite_case, ())),
        ]
    parts += ["The model that then fails:"] if judged_run.prerequisite_cases else []
    parts.append(_format_code_block(_format_graph(case, reference_outputs)))
    if case.inputs:
        parts += [
            "Its inputs:",
            _format_code_block("\n".join(_format_tensor(name, x) for name, x in case.inputs.items())),
        ]
    parts.append("## Expected and actual")
    for reference_output in reference_outputs:
        parts += _format_output_differences(reference_output, failure)
    if not reference_outputs:
        parts.append("The model should run. The kit has no formula for its outputs.")
    if failure.verdict in FLAGGED and judged_run.comparison:
        parts += ["## Why this is not rounding", _explain_rejection(judged_run, reference_outputs)]
    return "\n\n".join(parts) + "\n"


def _format_code_block(content: str) -> str:
    """Return `content` as a fenced Markdown code block, with a fence that does not occur in it."""
    fence = "```"
    while fence in content:
        fence += "`"
    return f"{fence}\n{content}\n{fence}"


def _format_graph(case: Case, reference_outputs: Sequence[ExpectedOutput]) -> str:
    """Return the model of `case` in ONNX's text syntax; only its node count if that exceeds `_MAX_PRINTED_NODES`.

    Constants of over `_MAX_PRINTED_ELEMENTS` elements appear as inputs, without their values. `reference_outputs` gives
    the output types.
    """
    if len(case.nodes) > _MAX_PRINTED_NODES:
        return f"{format_count(len(case.nodes), 'node')}, in model.onnx"
    large_constants = {name: x for name, x in case.constants.items() if x.size > _MAX_PRINTED_ELEMENTS}
    small_constants = {name: x for name, x in case.constants.items() if name not in large_constants}
    model = build_model(
        replace(case, inputs=case.inputs | large_constants, constants=small_constants, source_model=None),
        reference_outputs,
    )
    return str(onnx.printer.to_text(onnx.shape_inference.infer_shapes(model)))


def _format_scalar(value: Array) -> str:
    """Format the numpy scalar `value` as numpy prints it; an ml_dtypes type, such as bfloat16, with 5 digits."""
    return str(value) if value.dtype.kind != "V" else f"{widen_array(np.asarray(value)).item():.5g}"


def _format_tensor(name: str, x: Array) -> str:
    """Return a line with the `name`, dtype and shape of `x`, and its values if at most `_MAX_PRINTED_ELEMENTS`."""
    values = f"[{', '.join(map(_format_scalar, x.ravel()))}]" if x.size <= _MAX_PRINTED_ELEMENTS else "in its .pb file"
    return f"{format_cell(name)}: {get_dtype_name(x.dtype)}{list(x.shape)} = {values}"


def _format_output_differences(reference_output: ExpectedOutput, failure: FailureDescription) -> list[str]:
    """Return Markdown paragraphs that compare the expected and actual values of `reference_output`.

    They tabulate up to `_MAX_TABLE_ROWS` elements, largest relative error first: those outside their error bound, or
    all that differ if none is outside. If no element differs, one sentence says so. If the tensors cannot be compared
    element by element, both are printed, with the verdict of `failure` for a missing actual output.
    """
    if not is_comparable(reference_output):
        actual_text = (
            _format_tensor(reference_output.name, reference_output.actual)
            if reference_output.actual is not None
            else f"none ({failure.verdict})"
        )
        return [
            _format_code_block(
                f"expected {_format_tensor(reference_output.name, reference_output.expected)}\nactual   {actual_text}"
            )
        ]
    assert reference_output.actual is not None
    actual = reference_output.actual.ravel()
    expected = reference_output.expected.ravel()
    budget = reference_output.budget.ravel()
    errors = compute_abs_difference(widen_array(actual) * 1.0, widen_array(expected) * 1.0)
    violation_indices = find_violations(reference_output)
    with np.errstate(all="ignore"):
        displayed_indices = violation_indices if violation_indices.size else np.flatnonzero(errors)
        magnitudes = np.maximum(np.abs(widen_array(expected)[displayed_indices]), 1e-300)
        displayed_indices = displayed_indices[np.argsort(-errors[displayed_indices] / magnitudes, kind="stable")]
    if not displayed_indices.size:
        return [f"{escape_markdown(reference_output.name)} is right."]
    rows = [
        {
            "element": str(
                [int(coordinate) for coordinate in np.unravel_index(index, reference_output.expected.shape)]
            ),
            "expected": _format_scalar(expected[index]),
            "actual": _format_scalar(actual[index]),
            "ULP distance": int(ulp_distance(actual[index], expected[index])) if errors[index] < np.inf else None,
            "rounding explains": f"±{format_cell(float(budget[index]))}",
        }
        for index in displayed_indices[:_MAX_TABLE_ROWS]
    ]
    count_text = f"{violation_indices.size:,} of {format_count(expected.size, 'element')} beyond what rounding explains"
    introduction = (
        f"{escape_markdown(reference_output.name)} has {count_text}."
        if violation_indices.size
        else f"The largest errors of {escape_markdown(reference_output.name)}:"
    )
    return [introduction, render_markdown_table(rows, list(rows[0]))]


def _explain_rejection(judged_run: JudgedRun, reference_outputs: Sequence[ExpectedOutput]) -> str:
    """Return a paragraph on how the error bound of `judged_run` was derived, and why rounding cannot explain it."""
    comparison = judged_run.comparison
    oracle = judged_run.judge.get_metadata_judge().get_oracle(judged_run.arithmetic_model)
    assert comparison
    if not is_float(comparison.expected.dtype):
        bound_description = "The expected values follow from ONNX's definition, with each step's rounding allowed for where the op has one."
    elif oracle.uses_sampled_bounds:
        bound_description = f"The expected values come from a pass in float64. The allowance is the noise that rounding each node to {oracle.internal_precision} gives."
    else:
        bound_description = (
            "The expected values are ONNX's definition computed in float64, and rounded once. The allowance covers the "
            f"rounding of every step in {oracle.internal_precision}, in the summation orders and the usual forms that kernels use."
        )
    if comparison.max_error_ratio == np.inf:
        return f"{bound_description} No such rounding turns a number into a NaN or an infinity here, or the reverse."
    if any(
        is_comparable(reference_output) and find_violations(reference_output).size
        for reference_output in reference_outputs
    ):
        return f"{bound_description} The worst error is {format_cell(comparison.max_error_ratio)} times its allowance."
    return f"{bound_description} No element alone is beyond it, but correct rounding does not give this result: see the cause above."
