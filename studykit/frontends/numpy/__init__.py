"""Build the case for a user's numpy formula by tracing its calls into graph nodes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...case import Case
from ...errors import InputError, summarize_error
from ...formats import is_float
from ..formula_source import FormulaSource
from ..graph_builder import GraphBuilder
from ..tensor_conversion import to_array
from .tracer import TracedArray, unwrap_traced


def make_formula_case(
    formula: Callable[..., Any],
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    output_dtypes: Sequence[np.dtype] | np.dtype,
) -> Case:
    """Trace `formula` on `inputs` and `keywords`, and return its graph as a case whose outputs have `output_dtypes`.

    A single dtype serves every float result. Tensor arguments become graph inputs, named after their parameters. Others, such as an axis, are passed to `formula`
    unchanged. Raise `InputError` if tracing fails, a result is not traced, or the result count differs from
    `output_dtypes`.
    """
    source = FormulaSource(formula, inputs, keywords)
    declared_dtypes = [output_dtypes] if isinstance(output_dtypes, np.dtype) else output_dtypes
    working_dtype = np.dtype(np.float64 if np.dtype(np.float64) in declared_dtypes else np.float32)
    builder = GraphBuilder(working_dtype, source)

    def wrap_argument(name: str, value: Any) -> Any:
        """Return `value` as a traced graph input called `name` if it is a tensor, otherwise unchanged."""
        if not hasattr(value, "shape") or isinstance(value, np.generic):
            return value
        return TracedArray(builder, builder.add_input(name, to_array(value, f"the input {name}")))

    arguments = list(map(wrap_argument, source.input_names, inputs))
    keyword_arguments = {key: wrap_argument(key, value) for key, value in keywords.items()}
    try:
        with np.errstate(all="ignore"):
            return_value = source.call_formula(arguments, keyword_arguments)
    except InputError:
        raise
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(f"the formula cannot be traced: {type(error).__name__}: {summarize_error(error)}") from error
    results = return_value if isinstance(return_value, tuple | list) else [return_value]
    if not all(isinstance(result, TracedArray) for result in results):
        raise InputError("the formula's result does not come from its arguments; pass each tensor after the formula")
    if isinstance(output_dtypes, np.dtype):
        output_dtypes = [output_dtypes if is_float(result.dtype) else result.dtype for result in results]
    if len(results) != len(output_dtypes):
        raise InputError(f"the formula gives {len(results)} result(s), but {len(output_dtypes)} are to be judged")
    outputs = [
        builder.add_output(f"result {index}", unwrap_traced(result), output_dtypes[index])
        for index, result in enumerate(results)
    ]
    name = formula.__name__ if inspect.isfunction(formula) and formula.__name__.isidentifier() else "the formula"
    return builder.build_case(name, outputs)
