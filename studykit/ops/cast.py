"""Cast."""

from typing import Any

import numpy as np
from onnx import TensorProto

from ..arithmetic import Arithmetic, Value
from ..arithmetic.exact import FLOAT_QUANTIZATION
from ..arithmetic.fault_injection import IntegerRounding
from ..case import to_numpy_dtype
from ..formats import (
    DTYPES,
    Array,
    compute_ulps,
    get_float_format,
    get_integer_range,
    is_float,
    round_to_dtype,
    widen_array,
)
from . import tiling_rules
from .definition import Op, define_spec_alternative, make_config, make_core_config, set_dtype
from .elementwise import EDGE_DOMAINS
from .signature import MissingFormulaError


def convert_to_float_type(arithmetic: Arithmetic, x: Value, dtype: np.dtype, saturate: int) -> Value:
    """Return `x` with the declared float `dtype`, after the overflow rules of the 8-bit and narrower formats.

    The values are not rounded to `dtype` here, unless a rounding fault is injected for a one-byte `dtype`. With
    `saturate`, values beyond a float8 format's range are clamped; without it they become NaN if the format has no
    infinity. Narrower formats always clamp. NaN is unspecified in those, as is a saturated infinity in an fnuz format
    before opset 24. A one-byte `dtype` records `FLOAT_QUANTIZATION` in `arithmetic`. Raises MissingFormulaError for
    float8_e8m0fnu.
    """
    if dtype.name == "float8_e8m0fnu":
        raise MissingFormulaError("the rounding modes of float8_e8m0fnu")
    if dtype.itemsize == 1:
        max_finite, unclamped = get_float_format(dtype).max_finite, x
        if saturate or not dtype.name.startswith("float8"):
            x = arithmetic.minimum(arithmetic.maximum(x, -max_finite), max_finite)
        arithmetic.used_primitives.add(FLOAT_QUANTIZATION)
        if arithmetic.fault_injection.integer_rounding is not IntegerRounding.EVEN:
            x = _round_with_fault(arithmetic, x, dtype)
        if saturate and "fnuz" in dtype.name and arithmetic.opset < 24:
            # Before opset 24, the specification gives NaN for an infinity, and its tests the largest value.
            x = arithmetic.mark_unspecified(x, np.isinf(unclamped.data))
        if dtype.name.startswith("float8"):
            x = arithmetic.where(Value(arithmetic, np.isnan(widen_array(round_to_dtype(x.data, dtype)))), np.nan, x)
        else:
            without_nans = Value(arithmetic, np.nan_to_num(x.data), x.error_bound, x.error_variance)
            x = arithmetic.mark_unspecified(without_nans, np.isnan(unclamped.data))
    return set_dtype(x, dtype)


def _round_with_fault(arithmetic: Arithmetic, x: Value, dtype: np.dtype) -> Value:
    """Return `x` rounded to a multiple of its ULP in `dtype`, by the injected fault's integer rounding rule."""

    def round_to_ulps(values: Array) -> Array:
        """Round each of `values` to a multiple of its ULP in `dtype`, with the injected rounding rule."""
        ulps = compute_ulps(values, get_float_format(dtype))
        return arithmetic.fault_injection.integer_rounding.round_values(values / ulps) * ulps

    return arithmetic.apply_step_function(round_to_ulps, x)


def compute_cast(arithmetic: Arithmetic, x: Value, *, to: int, saturate: int = 1, **_: Any) -> Value:
    """Compute ONNX's Cast of `x` to the element type `to`.

    Floats convert to integers toward zero, and are undefined out of range. Integers keep their low bits. For 4-bit and
    2-bit integer types, the nearest integer is accepted too. Raises MissingFormulaError if `to` is not in `DTYPES`.
    """
    dtype = to_numpy_dtype(to)
    if dtype not in DTYPES.values():
        raise MissingFormulaError(f"Cast to {dtype}")
    if dtype.kind == "b":
        return set_dtype(arithmetic.compare(np.not_equal, x, arithmetic.to_value(0)), dtype)
    if is_float(dtype):
        return convert_to_float_type(arithmetic, arithmetic.to_float(x), dtype, saturate)
    if x.is_integer:
        low_bits = widen_array(x.data.astype(dtype))
        return set_dtype(Value(arithmetic, low_bits, x.error_bound, x.error_variance, ranked=x.ranked), dtype)
    low, high = get_integer_range(dtype)
    truncated = arithmetic.apply_step_function(np.trunc, x)
    in_range_mask = (truncated.data >= low) & (truncated.data < high + 1.0)
    integers = widen_array(np.where(in_range_mask, truncated.data, 0).astype(dtype))
    result = Value(arithmetic, integers, truncated.error_bound, truncated.error_variance)
    if dtype.kind == "V":
        # For the 4-bit and 2-bit types the op's text names no rounding. ONNX's tests truncate, its technical
        # notes round to even, and onnxruntime rounds ties away, so the nearest integer is accepted too.
        nearest = IntegerRounding.AWAY.round_values(x.data)
        in_range_mask &= (nearest >= low) & (nearest <= high)
        result = arithmetic.add_error_bound(result, (nearest != truncated.data).astype(float))
        if x.error_bound is None:
            result.result_range = np.minimum(nearest, truncated.data), np.maximum(nearest, truncated.data)
    return set_dtype(arithmetic.mark_unspecified(result, ~in_range_mask), dtype)


def _compute_overflowing_cast(arithmetic: Arithmetic, x: Value, **attrs: Any) -> Value:
    """Compute Cast, with ±∞ in place of each float result that rounds to infinity in the target type.

    That is the result unless a runtime removes the Cast and keeps the wider value. Integer results are unchanged.
    """
    y = compute_cast(arithmetic, x, **attrs)
    if y.is_integer:
        return y
    rounded = widen_array(round_to_dtype(y.data, y.dtype))
    return set_dtype(arithmetic.where(Value(arithmetic, np.isinf(rounded)), Value(arithmetic, rounded), y), y.dtype)


_TARGET_TYPES = "FLOAT16 FLOAT BFLOAT16 DOUBLE INT8 UINT8 INT32 INT64 BOOL FLOAT8E4M3FN FLOAT8E5M2"

OPS = [
    Op(
        "Cast",
        compute_cast,
        [
            make_core_config([1024], to=TensorProto.FLOAT16),
            make_core_config([1024], to=TensorProto.FLOAT),
            *(make_config([n], to=getattr(TensorProto, name)) for name in _TARGET_TYPES.split() for n in (7, 67)),
        ],
        ("uniform(0, 127)", "signed(0.0001, 1000)", *EDGE_DOMAINS),
        [define_spec_alternative("overflowing", "a Cast that overflows to infinity", _compute_overflowing_cast)],
        tiling=tiling_rules.make_pointwise_tile,
        required_attributes=lambda shapes: {"to": TensorProto.FLOAT16},
    )
]
