"""A verdict in one line of a test. The result is judged in this process, as a recorded one would be."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..diagnosis.explanation import OutputElement
from ..errors import InputError
from ..formats import get_dtype_name
from ..frontends.declaration import make_call_case, make_declared_model
from ..frontends.tensor_conversion import is_python_literal, to_array
from ..reporting.explanation_text import format_argument_suggestion, format_element, format_explanation
from ..reporting.tables import format_cell
from ..verdict import CaseJudge, Judgement
from ..verdicts import Verdict


def assert_rounding(
    actual: Any,
    op: str | Callable[..., Any],
    *inputs: Any,
    precision: Any = None,
    operands: Any = None,
    accumulator: Any = None,
    unit: str | None = None,
    **attributes: Any,
) -> None:
    """Assert that rounding explains how a result differs from the exact one.

    Args:
        actual: The result, as an array or a tensor; a tuple for several outputs.
        op: The name of an op, or a function of the inputs that is written with numpy.
        *inputs: The inputs of the op.
        precision: The format that the kernel computes in, by default float32. "unfused" means that each step
            of a formula is rounded to the tensors' dtype.
        operands: The format to which matrix products round their operands, such as "float16" or "tf32".
        accumulator: The format of running sums, by default that of `precision`.
        unit: The matrix unit, such as "hopper" or "none". By default it may be any.
        **attributes: The attributes of the op.

    Raises:
        AssertionError: If the verdict is not `rounding`, or the declared precision is too low to decide.
        InputError: If the arguments are invalid, or the result is empty.
    """
    __tracebackhide__ = True
    if isinstance(actual, str) or not (isinstance(op, str) or callable(op)):
        raise InputError("assert_rounding takes the result, then an op's name or a formula, and then the inputs")
    if is_python_literal(actual):
        raise InputError("the result needs a type of its own; pass an array or a tensor, not a Python number")
    actuals = [to_array(y, "the result") for y in (actual if isinstance(actual, tuple | list) else [actual])]
    case = make_call_case(op, inputs, attributes, [y.dtype for y in actuals])
    if not any(y.size for y in actuals):
        raise InputError("the result has no elements, so nothing can be judged")
    case.options = replace(case.options, is_assertion=True)
    dtypes = [tensor.dtype for tensor in (*actuals, *case.inputs.values())]
    arithmetic_model = make_declared_model(dtypes, precision, operands, accumulator, unit)
    judgement = CaseJudge(case)(actuals, arithmetic_model)
    if judgement.verdict is not Verdict.ROUNDING:
        description = f"{case.op} in {get_dtype_name(actuals[0].dtype)}"
        raise AssertionError(f"{description}: {_format_failure_message(judgement, len(actuals))}")


def _format_failure_message(judgement: Judgement, output_count: int) -> str:
    """Return the verdict and cause of `judgement` and its worst element, naming the output if `output_count` > 1."""
    lines = [f"{judgement.verdict}. {format_explanation(judgement.explanation)}"]
    comparison = judgement.comparisons.get(judgement.output_index)
    if comparison and comparison.actual.size:
        output_text = f" of output {judgement.output_index}" if output_count > 1 else ""
        worst_element = OutputElement.from_comparison(comparison, comparison.worst_index)
        if judgement.diagnosed_tile is not None:
            coordinates = judgement.diagnosed_tile.get_output_coordinates(comparison.worst_index)
            worst_element = replace(worst_element, coordinates=coordinates)
        ratio_text = format_cell(float(comparison.error_ratio[comparison.worst_index]))
        lines.append(f"The worst{output_text}: {format_element(worst_element)}, which is {ratio_text} of its budget.")
    if judgement.suggested_option:
        lines.append(format_argument_suggestion(judgement.suggested_option))
    return "\n".join(lines)
