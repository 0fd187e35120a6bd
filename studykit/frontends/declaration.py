"""What a test declares about a kernel: the op or formula that it computes, and its arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arithmetic import ArithmeticModel
from ..arithmetic.arithmetic_model import ALL_MATRIX_UNITS, HALF_FORMATS, NATIVE, PRECISIONS, UNFUSED
from ..case import Case
from ..errors import resolve_choice
from ..formats import get_dtype_name
from .numpy import make_formula_case
from .op_call import count_required_outputs, make_op_call_case, resolve_op_name
from .tensor_conversion import get_framework_dtype_name


def make_call_case(
    op: str | Callable[..., Any],
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    output_dtypes: Sequence[np.dtype] | np.dtype,
) -> Case:
    """Return the case of the op or formula `op` on `inputs` and `keywords`, whose outputs have `output_dtypes`.

    A single dtype serves every float result of a formula, and every required output of an op.
    """
    if not isinstance(op, str):
        return make_formula_case(op, inputs, keywords, output_dtypes)
    if isinstance(output_dtypes, np.dtype):
        output_dtypes = [output_dtypes] * count_required_outputs(resolve_op_name(op), inputs, keywords)
    return make_op_call_case(op, inputs, keywords, output_dtypes)


def make_declared_model(
    dtypes: Sequence[np.dtype], precision: Any, operands: Any, accumulator: Any, unit: str | None
) -> ArithmeticModel:
    """Return the arithmetic model that the options declare; without any, one that computes in float32.

    It admits a separately added bias and, by default, all matrix units. "unfused" stores each step's result in, and
    "native" computes in, the first float16 or bfloat16 among `dtypes` (results, then inputs), since a formula's own
    tensors are all wide.
    """
    precision, operands, accumulator = (
        name and get_framework_dtype_name(name) for name in (precision, operands, accumulator)
    )
    arithmetic_model = ArithmeticModel(matrix_units=ALL_MATRIX_UNITS, separate_bias=True)
    precision = precision and resolve_choice("precision", precision, (*PRECISIONS, UNFUSED))
    narrow_dtype = next((name for name in map(get_dtype_name, dtypes) if name in HALF_FORMATS), "")
    if precision == UNFUSED:
        arithmetic_model, precision = replace(arithmetic_model, storage=narrow_dtype), None
    precision = narrow_dtype if precision == NATIVE else precision
    return arithmetic_model.apply_options(precision, unit=unit, operands=operands, accumulator=accumulator)
