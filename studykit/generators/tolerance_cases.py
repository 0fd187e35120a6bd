"""Random cases of one op at one reduction length, from which a tolerance is derived."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..formats import DTYPES, is_float
from ..ops import Op
from .reduction_configs import has_reduction_length, make_length_configs
from .study_cases import GridPoint, generate_grid_points

DEFAULT_LENGTH = 1024


def parse_count(name: str, value: Any) -> int:
    """Return `value`, the argument `name`, as a positive integer; raise `InputError` if it is not one."""
    try:
        count = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None
    if count < 1:
        raise InputError(f"{name} must be at least 1, not {count}")
    return count


def select_grid_points(op: Op, dtype: str, length: int | None, attributes: Mapping[str, Any]) -> list[GridPoint]:
    """Return the configurations of `op` in `dtype` to sample: sums of `length` terms if `op` has a reduction length.

    Otherwise they are those of its grid that are marked `core`. `attributes` replace their own. A `length` of None means
    `DEFAULT_LENGTH`. A float `dtype` that ONNX does not list is accepted unless `op` is quantized. Raises `InputError`
    if there are none, or `length` is not a positive integer.
    """
    length = DEFAULT_LENGTH if length is None else parse_count("the length", length)
    configs = (
        make_length_configs(op, length)
        if has_reduction_length(op.name)
        else [config for config in op.grid if config.core]
    )
    configs = [replace(config, attrs=config.attrs | dict(attributes)) for config in configs]
    grid_points = list(
        generate_grid_points(op, ["float32" if op.is_quantized and not is_float(DTYPES[dtype]) else dtype], configs)
    )
    # Kernels support dtypes that ONNX does not list.
    if not grid_points and is_float(DTYPES[dtype]) and not op.is_quantized:
        grid_points = [
            GridPoint(op, dtype, replace(config, opset=config.opset or op.opset))
            for config in configs
            if not config.integers
        ]
    if not grid_points:
        raise InputError(f"{op.name} has no case in {dtype}")
    return grid_points
