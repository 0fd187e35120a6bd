"""Build the case for one op call in a test, from the op's name, inputs and output types."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx

from ..case import Case, Node, to_onnx_type
from ..errors import InputError, resolve_choice
from ..formats import DTYPES, Array, is_float, round_to_dtype, widen_array
from ..ops import OPS, Op, get_op, get_op_signature
from ..ops.signature import Signature, get_onnx_schema, has_onnx_schema
from .tensor_conversion import is_python_literal, to_array

OPSET = onnx.defs.onnx_opset_version()
_KEYWORD_ALIASES = {"axis": "axes", "dim": "axis", "keepdim": "keepdims", "eps": "epsilon"}  # numpy's and PyTorch's


@cache
def resolve_op_name(name: str) -> str:
    """Return the canonical op name for `name`.

    Any ONNX op is accepted: if it is not in the catalogue, its function body provides the oracle.
    """
    return name if name in OPS or has_onnx_schema(name) else get_op(name).name


def make_op_call_case(
    name: str, inputs: Sequence[Any], keywords: Mapping[str, Any], output_dtypes: Sequence[np.dtype]
) -> Case:
    """Return a case that applies the op `name` to `inputs`, whose outputs have `output_dtypes`.

    `keywords` holds the op's attributes, or inputs passed by name. A Cast is inserted for a float input that
    should have the output's type but does not. An input of None is omitted. Raise `InputError` for an unknown op or
    keyword, or a wrong number of inputs or outputs.
    """
    op = resolve_op_name(name)
    signature = get_op_signature(op, OPSET)
    attrs, named_inputs = _split_keywords(op, signature, keywords, len(inputs))
    input_values = [named_inputs.get(input_name, value) for input_name, value in zip_longest(signature.inputs, inputs)]
    while input_values and input_values[-1] is None:
        input_values.pop()
    if not signature.min_input_count <= len(input_values) <= signature.max_input_count:
        raise InputError(f"{op} takes the inputs {', '.join(signature.inputs)}, but {len(input_values)} are given")
    if op == "Cast":
        attrs.setdefault("to", to_onnx_type(output_dtypes[0]))
    # The signature of a non-ONNX op does not list its outputs, and Split has any number of them.
    if signature.is_onnx_schema and len(output_dtypes) > len(signature.outputs) and op != "Split":
        raise InputError(f"{op} has the outputs {', '.join(signature.outputs)}, but {len(output_dtypes)} are given")

    tensors: dict[str, Array] = {}
    output_dtype, casts, input_names = output_dtypes[0], [], []
    for index, value in enumerate(input_values):
        label = _get_input_label(signature, index)
        input_names.append("" if value is None else label)
        if value is None:
            continue
        has_output_type = _input_has_output_type(op, index) and is_float(output_dtype) and output_dtype.itemsize > 1
        array = to_array(value, f"the input {label}")
        if is_python_literal(value) and has_output_type:
            array = _convert_python_numbers(array, output_dtype)
        elif is_python_literal(value):
            array = round_to_dtype(array, _infer_literal_dtype(op, index, array, tensors))
        tensors[label] = array
        if has_output_type and array.dtype != output_dtype:  # the kernel has converted it, or may have
            input_names[-1] = f"{label} as {output_dtype}"
            casts.append(Node("Cast", [label], [input_names[-1]], {"to": to_onnx_type(output_dtype)}))
    outputs = [f"result {i}" for i in range(len(output_dtypes))]
    return Case(op, [*casts, Node(op, input_names, outputs, attrs)], tensors, outputs, opset=OPSET, op=op)


def infer_output_dtype(op: str, inputs: Sequence[Any]) -> np.dtype | None:
    """Return the dtype of the first tensor among `inputs` that has the type of the output of `op`, or None."""
    tensors = (x for index, x in enumerate(inputs) if hasattr(x, "shape") and _input_has_output_type(op, index))
    return next((to_array(tensor, "an input").dtype for tensor in tensors), None)


def count_required_outputs(op: str, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> int:
    """Return how many outputs `op` has at least, on `inputs` and `keywords`."""
    if op != "Split":
        return get_op_signature(op, OPSET).required_output_count
    sizes = inputs[1] if len(inputs) > 1 else keywords.get("split")
    output_count = keywords.get("num_outputs") if sizes is None else np.size(sizes)
    return output_count if isinstance(output_count, int) and output_count > 0 else 1


def _get_input_label(signature: Signature, index: int) -> str:
    """Return the name of input `index` in `signature`; a variadic one is numbered, as in "inputs[1]"."""
    last_index = len(signature.inputs) - 1
    is_variadic = signature.max_input_count > len(signature.inputs) and index >= last_index
    return f"{signature.inputs[-1]}[{index - last_index}]" if is_variadic else signature.inputs[index]


def _split_keywords(
    op: str, signature: Signature, keywords: Mapping[str, Any], positional_count: int
) -> tuple[dict[str, Any], ...]:
    """Split `keywords` into (the attributes of `op`, its inputs passed by name), resolving aliases.

    Values of None are dropped, and float attributes are rounded to float32. An unknown keyword raises `InputError`.
    """
    valid_names = [*signature.attributes, *signature.inputs[positional_count:]]
    attrs, named_inputs = {}, {}
    for keyword, value in keywords.items():
        key = keyword
        while key not in valid_names and key in _KEYWORD_ALIASES:
            key = _KEYWORD_ALIASES[key]
        key = key if key in valid_names else resolve_choice(f"attribute of {op}", keyword, valid_names)
        if value is None:
            continue
        value = [value] if key == "axes" and np.ndim(value) == 0 else value
        if key in signature.float_attributes:
            attrs[key] = np.asarray(value, np.float32).tolist()
        elif key in signature.attributes:
            python_value = np.asarray(value).tolist()
            attrs[key] = int(python_value) if isinstance(python_value, bool) else python_value
        else:
            named_inputs[key] = value
    return attrs, named_inputs


def _get_formal_input(op: str, index: int) -> Any:
    """Return the ONNX schema parameter for input `index` of `op`; the last one covers variadic inputs."""
    inputs = get_onnx_schema(op, OPSET).inputs
    return inputs[min(index, len(inputs) - 1)]


@cache
def _input_has_output_type(op: str, index: int) -> bool:
    """Return True if input `index` of `op` has the same type as its first output."""
    if not has_onnx_schema(op):
        return not _has_independent_type(OPS[op], index)
    return bool(_get_formal_input(op, index).type_str == get_onnx_schema(op, OPSET).outputs[0].type_str)


def _has_independent_type(op: Op, index: int) -> bool:
    """Return True if input `index` of the non-ONNX `op` holds indices or packed weights, or has a fixed type."""
    is_typed_in_grid = any(index < len(config.types) and config.types[index] for config in op.grid)
    return op.is_quantized or index in op.index_inputs or is_typed_in_grid


def _convert_python_numbers(numbers: Array, dtype: np.dtype) -> Array:
    """Return `numbers` as `dtype` if that gives the same values as rounding to float32, otherwise as float32.

    For an 8-byte `dtype`, float64 replaces float32. Some kernels round Python scalars to the tensor's type and others
    keep them in float32. Raise `InputError` if a finite number overflows `dtype`.
    """
    rounded = round_to_dtype(numbers, dtype)
    widened = round_to_dtype(numbers, np.float64 if dtype.itemsize == 8 else np.float32)
    if np.any(np.isinf(widen_array(rounded)) & np.isfinite(numbers)):
        raise InputError(f"a number among the inputs is too large for {dtype}; give the op as a formula instead")
    return rounded if np.array_equal(widen_array(rounded), widen_array(widened)) else widened


def _infer_literal_dtype(op: str, index: int, array: Array, previous_inputs: Mapping[str, Array]) -> np.dtype:
    """Return the dtype for the Python numbers `array`, passed as input `index` of `op`.

    It is that of a previous input with the same type constraint; or else float32 for floats and for a float32-only
    input, and the dtype of `array` otherwise.
    """
    if has_onnx_schema(op):
        formal_input = _get_formal_input(op, index)
        for other_input in get_onnx_schema(op, OPSET).inputs:
            if other_input.type_str == formal_input.type_str and other_input.name in previous_inputs:
                return previous_inputs[other_input.name].dtype
        if set(formal_input.types) == {"tensor(float)"}:
            return DTYPES["float32"]
    return DTYPES["float32"] if is_float(array.dtype) else array.dtype
