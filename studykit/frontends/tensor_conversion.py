"""Convert numpy, PyTorch or JAX tensors to numpy arrays, without importing either framework."""

from typing import Any

import numpy as np

from ..errors import InputError, summarize_error
from ..formats import DTYPES, Array

_NUMERIC_DTYPES = frozenset(DTYPES.values())


def to_array(tensor: Any, description: str) -> Array:
    """Return `tensor` as a numpy array of the same dtype; `description` names it in error messages.

    The byte order becomes native. Raise `InputError` if conversion fails or the dtype is not in `DTYPES`.
    """
    try:
        array = _convert_torch_tensor(tensor) if hasattr(tensor, "detach") else np.asarray(tensor)
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise InputError(f"{description} cannot be read as an array: {summarize_error(error)}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in _NUMERIC_DTYPES:
        raise InputError(f"{description} has the type {array.dtype}, and needs one of ONNX's real or integer types")
    return array


def _convert_torch_tensor(tensor: Any) -> Array:
    """Return the PyTorch `tensor` as a numpy array; bfloat16 and float8 pass exactly through float32."""
    tensor = tensor.detach().cpu()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8"):
        return np.asarray(tensor.float().numpy().astype(DTYPES[name]))
    return np.asarray(tensor.resolve_neg().numpy())


def get_framework_dtype_name(dtype: Any) -> str:
    """Return the name of `dtype`, which is a string or a numpy, JAX or PyTorch type."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def is_python_literal(value: Any) -> bool:
    """Return True if `value` is a Python number or a nested list of them, and so has no dtype."""
    if isinstance(value, list | tuple):
        return all(map(is_python_literal, value))
    return isinstance(value, int | float) and not isinstance(value, np.generic)
