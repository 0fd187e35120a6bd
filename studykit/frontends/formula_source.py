"""Describe the tensors of a traced formula in the user's terms: parameter names, values and source lines."""

import dis
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np

from ..formats import Array, get_dtype_name, widen_array

_LIBRARY_PACKAGES = ("studykit", "numpy")  # their frames lie between a formula's statement and the graph builder
_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_INSTRUCTION_BYTES = 2  # CPython's code unit; `co_positions` has an entry for each
_LABEL_DIGITS = 7  # the significant digits of float32; more would show the binary rounding of a decimal literal


@dataclass(frozen=True)
class Argument:
    """A value that a function receives, and the name of its parameter."""

    name: str
    value: Any


class FormulaSource:
    """A call of a user's formula. While it runs, this tells which line and argument a traced operation comes from."""

    def __init__(self, formula: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """Bind the positional `inputs` and the `keywords` to the parameters of `formula`."""
        parameters = _list_parameters(formula)
        self.formula = formula
        self.input_names = _name_positional_inputs(parameters, len(inputs))
        defaults = {
            parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
        }
        values = defaults | dict(zip(self.input_names, inputs, strict=True)) | dict(keywords)
        self._arguments = [Argument(name, value) for name, value in values.items()]
        self._calling_frame: FrameType | None = None

    def call_formula(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Return the result of the formula on `inputs` and `keywords`."""
        self._calling_frame = inspect.currentframe()
        try:
            return self.formula(*inputs, **keywords)
        finally:
            self._calling_frame = None

    def add_location(self, description: str) -> str:
        """Return `description` with the formula's current source line, and its file if that is not the formula's own.

        Return `description` unchanged if none of the user's code is running, as when the formula is numpy's function.
        """
        frames = self._list_user_frames()
        if not frames:
            return description
        text = f"{description} in line {frames[0].f_lineno}"
        file_name = frames[0].f_code.co_filename
        return text if file_name == frames[-1].f_code.co_filename else f"{text} of {Path(file_name).name}"

    def find_argument_name(self, value: Any) -> str | None:
        """Return the name of the argument that the operand `value` comes from, or None if that is absent or ambiguous.

        The formula's arguments are tried first, and then those of each function that it has called and that is running.
        """
        frames = self._list_user_frames()
        if name := _find_unique_source(value, self._arguments, frames):
            return name
        for depth in reversed(range(len(frames))):
            if name := _find_unique_source(value, _list_frame_arguments(frames[depth]), frames[: depth + 1]):
                return name
        return None

    def _list_user_frames(self) -> list[FrameType]:
        """Return the running frames of the user's code, from the innermost to the formula's own."""
        frames = []
        frame = inspect.currentframe() if self._calling_frame else None
        while frame is not None and frame is not self._calling_frame:
            package_name = frame.f_globals.get("__name__", "").partition(".")[0]
            if package_name not in _LIBRARY_PACKAGES:
                frames.append(frame)
            frame = frame.f_back
        return frames


def describe_constant(array: Array) -> str:
    """Return the value of `array` if it is a scalar, as in "0.044715", or else its type and shape."""
    if array.ndim:
        return f"{get_dtype_name(array.dtype)}{list(array.shape)} array"
    value = widen_array(array).item()
    return f"{value:.{_LABEL_DIGITS}g}" if isinstance(value, float) else str(value)


def _list_parameters(formula: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of `formula`; none if it has no signature, like some built-in functions."""
    try:
        return list(inspect.signature(formula).parameters.values())
    except (TypeError, ValueError):
        return []


def _name_positional_inputs(parameters: Sequence[inspect.Parameter], input_count: int) -> list[str]:
    """Return the names of `input_count` positional arguments. Those that `*tensors` takes are "tensors[0]" and so on."""
    names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL_KINDS][:input_count]
    variadic_names = (parameter.name for parameter in parameters if parameter.kind is parameter.VAR_POSITIONAL)
    variadic_name = next(variadic_names, "inputs")
    return [*names, *(f"{variadic_name}[{index}]" for index in range(input_count - len(names)))]


def _list_frame_arguments(frame: FrameType) -> list[Argument]:
    """Return the current values of the named parameters of the function that runs in `frame`."""
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    local_values = frame.f_locals
    return [Argument(name, local_values[name]) for name in names if name in local_values]


def _find_unique_source(value: Any, arguments: Iterable[Argument], frames: Sequence[FrameType]) -> str | None:
    """Return the name of the only one of `arguments` that `value` comes from, or None.

    Python shares one object between equal literals, so the result is None too if `value` may come from a literal in the
    code of `frames`. A small integer or a converted scalar may equal an argument by coincidence, as √64 equals a head
    count of 8, so the running expression of one of `frames` must also read that argument.
    """
    names = [argument.name for argument in arguments if _is_derived_from(value, argument.value)]
    if names and isinstance(value, int | np.generic):
        read_names = {name for frame in frames for name in _list_read_names(frame.f_code, frame.f_lasti)}
        names = [name for name in names if name in read_names]
    if len(names) != 1:
        return None
    literals = (literal for frame in frames for literal in frame.f_code.co_consts)
    return None if any(_is_derived_from(value, literal) for literal in literals) else names[0]


@lru_cache
def _list_read_names(code: CodeType, offset: int) -> tuple[str, ...]:
    """Return the variables that `code` reads in the source lines of its instruction at the byte `offset`."""
    first_line, last_line, *_ = list(code.co_positions())[offset // _INSTRUCTION_BYTES]
    lines = range(first_line or 0, (last_line or 0) + 1)
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        reads_variable = instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        if reads_variable and instruction.positions and instruction.positions.lineno in lines:
            names += instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return tuple(names)


def _is_derived_from(value: Any, source: Any) -> bool:
    """Return True if `value` is the object `source`, or a numpy scalar converted from it, as by `np.float32(source)`."""
    if value is source:
        return True
    is_number = isinstance(source, int | float | np.floating) and not isinstance(source, bool)
    return is_number and isinstance(value, np.floating) and bool(type(value)(source) == value)
