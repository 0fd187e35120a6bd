"""Quantized ops. Sums are exact integers; only applying a scale rounds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..case import to_numpy_dtype
from ..formats import get_float_format, get_integer_range, is_float, round_to_dtype, widen_array
from . import pair_saturation, tiling_rules
from .cast import convert_to_float_type
from .conv import compute_conv, compute_patch_workspace, make_conv_tile
from .definition import (
    Config,
    Formula,
    Op,
    Shape,
    add_initializer_configs,
    define_lossy_variant,
    round_to_storage_dtype,
    set_dtype,
)
from .matmul import compute_matmul, make_quantized_matmul_tile
from .pair_saturation import define_pair_saturation
from .signature import get_onnx_signature
from .tiling_rules import NodeLayout, Tile, Window


def _broadcast_parameter(
    arithmetic: Arithmetic, name: str, parameter: Value, shape: Shape, axis: int, block_size: int = 0
) -> Value:
    """Return the scale or zero point `parameter`, shaped to broadcast to `shape`.

    It is per tensor, per index of `axis`, or per `block_size` indices of `axis`. `name` is for error messages. Raises
    ValueError if the shape of `parameter` does not fit `block_size`.
    """
    if parameter.data.size == 1 or not block_size:
        if parameter.ndim > 1 and parameter.data.size > 1:
            raise ValueError(f"{name} has shape {list(parameter.shape)}, but no block_size is set")
        return arithmetic.broadcast_along_axis(name, parameter, shape, axis)
    blocked_shape = [-(-n // block_size) if i == axis % len(shape) else n for i, n in enumerate(shape)]
    if list(parameter.shape) != blocked_shape:
        raise ValueError(f"{name} has shape {list(parameter.shape)}, but block_size {block_size} needs {blocked_shape}")
    if parameter.data.size == max(blocked_shape):  # it varies along one axis alone
        varying_axis = int(np.argmax(blocked_shape))
        varying_block_size = block_size if varying_axis == axis % len(shape) else 1
        axis_values = parameter.reshape(-1)[np.arange(shape[varying_axis]) // varying_block_size]
        return arithmetic.broadcast_along_axis(name, axis_values, shape, varying_axis)
    return parameter.map_arrays(lambda array: array.take(np.arange(shape[axis]) // block_size, axis))


def _widen_integers(x: Value, dtype: type = np.int64) -> Value:
    """Convert an integer `x` to the wider integer `dtype`; return a float `x` unchanged."""
    return Value(x.arithmetic, x.data.astype(dtype), x.error_bound, x.error_variance) if x.is_integer else x


def _make_dequantize_formula(folds_zero_point: bool) -> Formula:
    """Return DequantizeLinear's formula, (x − zero_point)·scale.

    With `folds_zero_point`, it computes x·scale − zero_point·scale instead.
    """

    def compute_output(
        arithmetic: Arithmetic,
        x: Value,
        scale: Value,
        zero_point: Value | None = None,
        *,
        axis: int = 1,
        block_size: int = 0,
        output_dtype: int = 0,
    ) -> Value:
        """Dequantize `x` to (x − `zero_point`)·`scale`, per tensor, per axis or per block."""
        factor = _broadcast_parameter(arithmetic, "the scale", scale, x.shape, axis, block_size)
        offset = zero_point and _widen_integers(
            _broadcast_parameter(arithmetic, "the zero point", zero_point, x.shape, axis, block_size)
        )
        if offset and folds_zero_point:
            y = arithmetic.to_float(_widen_integers(x)) * factor - arithmetic.to_float(offset) * factor
        else:
            y = arithmetic.to_float(_widen_integers(x) - offset if offset else _widen_integers(x)) * factor
        return set_dtype(y, to_numpy_dtype(output_dtype) if output_dtype else scale.dtype)

    return compute_output


def _divide_in_dtype(arithmetic: Arithmetic, x: Value, scale: Value, dtype: np.dtype) -> Value:
    """Compute `x` / `scale`, with both operands and the quotient rounded to `dtype`, as ONNX specifies.

    The result is unspecified where a finite `x` exceeds the range of `dtype`. If `dtype` is not a float type narrower
    than the arithmetic's format, this is a plain division.
    """
    if not is_float(dtype) or get_float_format(dtype).eps <= arithmetic.fmt.eps:
        return x / scale
    max_finite = get_float_format(dtype).max_finite
    overflow_mask = (np.abs(x.data) > max_finite) & np.isfinite(x.data)
    quotient = round_to_storage_dtype(arithmetic, x, dtype) / round_to_storage_dtype(arithmetic, scale, dtype)
    clamped_quotient = arithmetic.minimum(arithmetic.maximum(quotient, -max_finite), max_finite)
    rounded_quotient = round_to_storage_dtype(arithmetic, clamped_quotient, dtype)
    y = arithmetic.where(Value(arithmetic, np.abs(quotient.data) < max_finite), rounded_quotient, quotient)
    return arithmetic.mark_unspecified(y, overflow_mask)


def _get_division_dtype(scale_dtype: np.dtype, precision: int) -> np.dtype:
    """Return the type in which QuantizeLinear divides: the ONNX element type `precision`, or `scale_dtype` if it is 0.

    A one-byte type such as float8_e8m0fnu is only a storage format, so float32 is returned for it.
    """
    dtype = to_numpy_dtype(precision) if precision else scale_dtype
    return dtype if dtype.itemsize > 1 else np.dtype(np.float32)


def _make_quantization_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the QuantizeLinear or DequantizeLinear tile for `window`. An axis with blocks is not split."""
    axis = layout.attrs.get("axis", 1) % max(len(window), 1)
    block_size = layout.attrs.get("block_size", 0)
    if block_size:
        window = tiling_rules.widen_window(window, layout.output_shape, [axis])

    def get_parameter_window(shape: Shape) -> Window:
        """Return the window that the tile needs of a scale or zero point of `shape`."""
        if math.prod(shape) == 1:
            return tiling_rules.make_full_window(shape)
        return tiling_rules.widen_window(window, tuple(shape), [axis]) if block_size else (window[axis],)

    return Tile([window, *map(get_parameter_window, layout.shapes[1:])], window)


def _compute_quantize_linear(
    arithmetic: Arithmetic,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    **attrs: int,
) -> Value:
    """Quantize `x` to round(x / `scale`) + `zero_point`, saturated to the output type.

    That is the type of `zero_point`, or else `output_dtype`, or else uint8. A float type is converted as in Cast, with
    the attribute `saturate`.
    """
    dtype = zero_point.dtype if zero_point is not None else to_numpy_dtype(attrs.get("output_dtype") or 2)
    divisor = arithmetic.to_float(_broadcast_parameter(arithmetic, "the scale", scale, x.shape, axis, block_size))
    if zero_point is None:
        offset = arithmetic.to_value(0)
    else:
        offset = _broadcast_parameter(arithmetic, "the zero point", zero_point, x.shape, axis, block_size)
    division_dtype = _get_division_dtype(scale.dtype, attrs.get("precision", 0))
    scaled = _divide_in_dtype(arithmetic, arithmetic.to_float(x), divisor, division_dtype)
    if is_float(dtype):
        shifted = scaled + offset if offset.data.any() else scaled  # adding zero is exact, so a tie stays a tie
        return convert_to_float_type(arithmetic, shifted, dtype, attrs.get("saturate", 1))
    return set_dtype(arithmetic.quantize(scaled, offset, dtype), dtype)


def _compute_dynamic_quantize_linear(arithmetic: Arithmetic, x: Value) -> list[Value]:
    """Return `x` quantized to uint8 over its own range, with the scale and the zero point.

    The range always includes 0. The scale of an all-zero `x` is unspecified.
    """
    all_axes, uint8 = tuple(range(x.ndim)), np.dtype(np.uint8)
    positive_extent, negative_extent = (
        arithmetic.maximum(arithmetic.amax(signed_input, all_axes).reshape(), 0.0) for signed_input in (x, -x)
    )
    # Releases of ONNX differ on the scale of an all-zero input.
    is_all_zero = positive_extent.data + negative_extent.data == 0
    scale = arithmetic.where(Value(arithmetic, is_all_zero), 1.0, (positive_extent + negative_extent) / 255.0)
    zero_point = arithmetic.quantize(negative_extent / scale, arithmetic.to_value(0), uint8)
    y = arithmetic.quantize(x / scale, zero_point, uint8)
    y = y if zero_point.error_bound is None else arithmetic.add_error_bound(y, zero_point.error_bound)
    return [set_dtype(y, uint8), arithmetic.mark_unspecified(scale, is_all_zero), set_dtype(zero_point, uint8)]


def _subtract_zero_point(arithmetic: Arithmetic, name: str, x: Value, zero_point: Value | None, axis: int) -> Value:
    """Return `x` as int32 minus `zero_point`, which may be None or vary along `axis`. `name` is for errors."""
    if zero_point is None:
        return _widen_integers(x, np.int32)
    if zero_point.ndim <= 1:
        zero_point = arithmetic.broadcast_along_axis(name, zero_point, x.shape, axis)
    return _widen_integers(x, np.int32) - _widen_integers(zero_point, np.int32)


def _compute_matmul_integer(
    arithmetic: Arithmetic, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    """Compute the int32 matrix product (`a` − `a_zero`)·(`b` − `b_zero`)."""
    left = _subtract_zero_point(arithmetic, "a_zero_point", a, a_zero, -2)
    right = _subtract_zero_point(arithmetic, "b_zero_point", b, b_zero, -1)
    return set_dtype(compute_matmul(arithmetic, left, right), np.int32)


def _compute_conv_integer(
    arithmetic: Arithmetic,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
    **attrs: Any,
) -> Value:
    """Compute the int32 convolution of `x` − `x_zero` with `w` − `w_zero`, plus `bias`."""
    left = _subtract_zero_point(arithmetic, "x_zero_point", x, x_zero, 1)
    right = _subtract_zero_point(arithmetic, "w_zero_point", w, w_zero, 0)
    return set_dtype(compute_conv(arithmetic, left, right, bias, **attrs), np.int32)


def _compute_saturating_matmul(
    arithmetic: Arithmetic, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    """Compute MatMulInteger with the fault of `pair_saturation`."""
    sums = _compute_matmul_integer(arithmetic, a, b, a_zero, b_zero)
    if not pair_saturation.can_saturate(a, b):
        return sums
    return replace(sums, data=sums.data + pair_saturation.compute_matmul_saturation_error(a, b))


def _compute_saturating_conv(
    arithmetic: Arithmetic, x: Value, w: Value, *parameters: Value | None, **attrs: Any
) -> Value:
    """Compute `_compute_conv_integer` with the fault of `pair_saturation`. `parameters` are its other inputs."""
    sums = _compute_conv_integer(arithmetic, x, w, *parameters, **attrs)
    x_zero = parameters[0] if parameters else None
    if not pair_saturation.can_saturate(x, w) or (x_zero is not None and x_zero.data.size > 1):
        return sums
    padding_code = 0 if x_zero is None else x_zero.data.item()
    errors = pair_saturation.compute_conv_saturation_error(x, w, padding_code, **attrs)
    return replace(sums, data=sums.data + errors)


def _make_requantizing_formula(compute_product: Formula) -> Formula:
    """Return the formula of a QLinear product op, which scales integer sums and quantizes them to the output type.

    `compute_product(arithmetic, *inputs, **attrs)` returns those sums and the scale that dequantizes them.
    """

    def compute_output(arithmetic: Arithmetic, *inputs: Value, **attrs: Any) -> Value:
        """Quantize the result of `compute_product` with the output's scale and zero point, `inputs[6:8]`."""
        integer_sums, scale = compute_product(arithmetic, *inputs, **attrs)
        y_scale, y_zero = inputs[6:8]
        scaled = arithmetic.to_float(integer_sums) * (scale / y_scale.reshape())
        # This covers any order of applying the three scales.
        scaled = arithmetic.add_error_bound(scaled, np.abs(np.nan_to_num(scaled.data)) * arithmetic.fmt.eps)
        if is_float(y_zero.dtype):
            return convert_to_float_type(arithmetic, scaled + y_zero.reshape(), y_zero.dtype, 1)
        return set_dtype(arithmetic.quantize(scaled, y_zero.reshape(), y_zero.dtype), y_zero.dtype)

    return compute_output


def _compute_qlinear_matmul_sums(
    arithmetic: Arithmetic, *inputs: Value, multiply: Formula = _compute_matmul_integer
) -> tuple[Value, Value]:
    """Return the integer sums of QLinearMatMul on `inputs`, from `multiply`, and the scale that dequantizes them."""
    a, a_scale, a_zero, b, b_scale, b_zero, _, _ = inputs
    integer_sums = multiply(arithmetic, a, b, a_zero, b_zero)
    row_scales, column_scales = (
        scale if scale.ndim > 1 else arithmetic.broadcast_along_axis(name, scale, integer_sums.shape, axis)
        for name, scale, axis in (("a_scale", a_scale, -2), ("b_scale", b_scale, -1))
    )
    return integer_sums, row_scales * column_scales


def _compute_qlinear_conv_sums(
    arithmetic: Arithmetic, *inputs: Value, convolve: Formula = _compute_conv_integer, **attrs: Any
) -> tuple[Value, Value]:
    """Return the integer sums of QLinearConv on `inputs`, from `convolve`, and the scale that dequantizes them."""
    x, x_scale, x_zero, w, w_scale, w_zero, _, _, *bias = inputs
    integer_sums = convolve(arithmetic, x, w, x_zero, w_zero, *bias, **attrs)
    return integer_sums, x_scale.reshape() * arithmetic.broadcast_along_axis("w_scale", w_scale, integer_sums.shape, 1)


def _generate_quantization_grid(get_input_dtypes: Any, storage_dtypes: Sequence[str]) -> Iterator[Config]:
    """Yield per-tensor, per-axis and blocked configurations for each of `storage_dtypes`.

    `get_input_dtypes(storage_dtype)` returns the types of the op's inputs.
    """
    for storage_dtype in storage_dtypes:

        def make_quantization_config(
            shape: Shape, scale_shape: Shape, is_core: bool = False, dtype_name: str = storage_dtype, **attrs: int
        ) -> Config:
            """Return a configuration with data of `shape`, and a constant scale and zero point of `scale_shape`."""
            return Config(
                [shape, scale_shape, scale_shape],
                attrs,
                core=is_core,
                constant=True,
                types=get_input_dtypes(dtype_name),
            )

        yield make_quantization_config([1024], [], is_core=storage_dtype in ("int8", "uint8", "uint16"))
        yield from (make_quantization_config([n], []) for n in (1, 7, 17))
        yield from (make_quantization_config([3, 3, 3], [3], axis=axis) for axis in (0, 1, 2))
        yield from (make_quantization_config([2, 3, 5], [[2, 3, 5][axis]], axis=axis) for axis in (-3, -2, -1))
        yield make_quantization_config([4, 8], [4, 2], axis=1, block_size=4)
        yield make_quantization_config([5, 3], [3, 3], axis=0, block_size=2)
        if storage_dtype in ("int8", "uint8"):
            yield from (make_quantization_config([4, 4, 4, 4], [4], axis=axis) for axis in range(-4, 4))
            yield from (
                Config([[4, 4], [4], [4]], {"axis": axis}, types=get_input_dtypes(storage_dtype)) for axis in (0, 1)
            )
            yield Config([[17], []], types=get_input_dtypes(storage_dtype), constant=True)


def _prepare_scales(inputs: list[Any], _: Config, domain: str) -> None:
    """Make the generated (data, scale, zero point) `inputs` valid in place.

    The scale becomes its absolute value, and a float or int32 zero point becomes 0. int32 data with a float16 scale is
    shifted right by 15 bits, so that the results do not overflow.
    """
    inputs[1] = np.abs(inputs[1])
    if inputs[0].dtype == np.int32 and inputs[1].dtype == np.float16:
        inputs[0] = inputs[0] >> 15  # or every result would overflow
    if len(inputs) > 2 and (is_float(inputs[2].dtype) or inputs[2].dtype == np.int32):
        inputs[2] = np.zeros_like(inputs[2])  # these types have no zero point


def _prepare_quantize_inputs(inputs: list[Any], config: Config, domain: str) -> None:
    """Apply `_prepare_scales` to QuantizeLinear's `inputs`, then multiply the data by the scale, in place.

    The data is also multiplied by 1/256 of the number of values of the storage type, so that `domain` covers the same
    fraction of any integer type. That factor is 1 for a float storage type or a "halves" domain.
    """
    _prepare_scales(inputs, config, domain)
    storage_dtype = inputs[2].dtype if len(inputs) > 2 else np.dtype(np.uint8)
    uses_int8_range = is_float(storage_dtype) or domain.startswith("halves")
    low, high = (-128, 127) if uses_int8_range else get_integer_range(storage_dtype)
    arithmetic = Arithmetic()
    axis_and_block_size = config.attrs.get("axis", 1), config.attrs.get("block_size", 0)
    scale = _broadcast_parameter(
        arithmetic, "the scale", arithmetic.load_tensor(inputs[1]), inputs[0].shape, *axis_and_block_size
    ).data
    inputs[0] = round_to_dtype(widen_array(inputs[0]) * scale * ((high - low + 1) / 256), inputs[0].dtype)


def _make_output_calibrator(name: str, compute_product: Formula) -> Callable[[list[Any], Config, str], None]:
    """Return a function of (inputs, config, domain) that sets the scales and output zero point of the op `name`.

    It makes the operands' scales non-negative, in place. It then fits the output's scale and zero point to 0 and to the
    2% and 98% quantiles of the results of `compute_product`. So up to about 2% saturate at each end, on purpose; more
    would hide faults.
    """

    def calibrate_output(inputs: list[Any], config: Config, _: str) -> None:
        """Fit the output's scale and zero point in `inputs` to 0 and the results' 2% and 98% quantiles, in place.

        Also makes the operands' scales non-negative.
        """
        arithmetic = Arithmetic()
        inputs[1], inputs[4] = np.abs(inputs[1]), np.abs(inputs[4])
        integer_sums, scale = compute_product(
            arithmetic,
            *(arithmetic.load_tensor(np.asarray(x)) for x in inputs),
            **{**get_onnx_signature(name, 21).defaults, **config.attrs},
        )
        quantized_min, quantized_max = get_integer_range(inputs[7].dtype)
        low, high = np.quantile(np.append(integer_sums.data * scale.data, 0), [0.02, 0.98])
        low, high = min(low, 0), max(high, 0)
        step = (high - low) / (quantized_max - quantized_min) or 1
        inputs[6] = round_to_dtype(np.full(inputs[6].shape, step), inputs[6].dtype)
        inputs[7] = np.full(inputs[7].shape, quantized_min + round(-low / step), inputs[7].dtype)

    return calibrate_output


def _list_zero_point_shapes(channel_shape: Shape) -> list[list[Shape]]:
    """Return three lists of shapes for the two zero point inputs: none, two scalars, and a scalar and `channel_shape`."""
    return [[], [[], []], [[], channel_shape]]


_OPERAND_DTYPE_PAIRS = (("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8"))
_CONV_LAYOUTS: list[tuple[Shape, Shape, dict[str, Any]]] = [
    ([1, 4, 8, 8], [8, 4, 3, 3], {"pads": [1, 1, 1, 1]}),
    ([1, 3, 6, 6], [4, 3, 3, 3], {}),  # the output's width equals its channel count
    ([2, 3, 5, 7], [5, 3, 2, 3], {"strides": [2, 1], "dilations": [1, 2]}),
    ([1, 4, 6, 6], [6, 2, 3, 3], {"group": 2}),
    ([1, 8, 5, 5], [8, 1, 3, 3], {"group": 8}),
    ([1, 17, 3, 3], [1, 17, 1, 1], {}),
    ([2, 3, 9], [4, 3, 3], {"pads": [1, 0]}),
    ([1, 2, 3, 5, 6], [3, 2, 2, 2, 2], {}),
]
_MATMUL_SHAPES = [
    ([16, 64], [64, 16]),
    ([8, 8], [8, 8]),
    ([2, 3, 5], [5, 4]),
    *(([3, k], [k, 5]) for k in (1, 7, 17)),
]
_STORAGE_DTYPES = ("int8", "uint8", "int16", "uint16", "int4", "uint4", "float8_e4m3fn", "float8_e5m2")
_SCALE_DOMAIN = "loguniform(0.004, 0.06)"
_SMALL_ZERO_POINT_DOMAIN = "uniform(-4, 4)"
_REQUANTIZED_DOMAINS = (
    f"full; {_SCALE_DOMAIN}; full; full; {_SCALE_DOMAIN}; full; {_SCALE_DOMAIN}; full; uniform(-9999, 9999)",
    f"full; {_SCALE_DOMAIN}; full; full; {_SCALE_DOMAIN}; constant(0); {_SCALE_DOMAIN}; full; uniform(-9999, 9999)",
)

OPS = [
    Op(
        "DequantizeLinear",
        _make_dequantize_formula(folds_zero_point=False),
        list(
            _generate_quantization_grid(
                lambda storage_dtype: (storage_dtype, "", storage_dtype), (*_STORAGE_DTYPES, "int32")
            )
        ),
        (f"full; {_SCALE_DOMAIN}; full",),
        [
            define_lossy_variant(
                "distributed", "the form x·scale − zero_point·scale", _make_dequantize_formula(folds_zero_point=True)
            )
        ],
        prepare_inputs=_prepare_scales,
        tiling=_make_quantization_tile,
        is_quantized=True,
    ),
    Op(
        "QuantizeLinear",
        _compute_quantize_linear,
        list(_generate_quantization_grid(lambda storage_dtype: ("", "", storage_dtype), _STORAGE_DTYPES)),
        (
            f"uniform(-200, 200); {_SCALE_DOMAIN}; full",
            f"halves(-100, 100); constant(0.125); {_SMALL_ZERO_POINT_DOMAIN}",
            f"halves(-100, 100); {_SCALE_DOMAIN}; {_SMALL_ZERO_POINT_DOMAIN}",
            f"uniform(-2000, 2000); {_SCALE_DOMAIN}; full",
        ),
        prepare_inputs=_prepare_quantize_inputs,
        tiling=_make_quantization_tile,
        is_quantized=True,
    ),
    Op(
        "DynamicQuantizeLinear",
        _compute_dynamic_quantize_linear,
        [Config([[1024]], core=True), *(Config([shape]) for shape in ([1], [7], [17], [3, 4, 5]))],
        ("uniform(-4, 4)", "uniform(0, 1)", "uniform(-2, -1)", "halves(0, 255)"),
    ),
    Op(
        "QLinearConv",
        _make_requantizing_formula(_compute_qlinear_conv_sums),
        [
            Config(
                [x, [], [], w, scale, zero_point, [], [], w[:1]],
                attrs,
                core=i == 0 and scale == zero_point,
                constant=True,
                types=(a, "float32", a, b, "float32", b, "float32", a, "int32"),
            )
            for i, (x, w, attrs) in enumerate(_CONV_LAYOUTS)
            for a, b in _OPERAND_DTYPE_PAIRS
            for scale, zero_point in (([], []), (w[:1], []), (w[:1], w[:1]))
        ],
        _REQUANTIZED_DOMAINS[::-1],
        [
            define_pair_saturation(
                _make_requantizing_formula(partial(_compute_qlinear_conv_sums, convolve=_compute_saturating_conv))
            )
        ],
        prepare_inputs=_make_output_calibrator("QLinearConv", _compute_qlinear_conv_sums),
        is_quantized=True,
        tiling=partial(make_conv_tile, weights_index=3),
        workspace_size=partial(compute_patch_workspace, weights_index=3),
    ),
    Op(
        "QLinearMatMul",
        _make_requantizing_formula(_compute_qlinear_matmul_sums),
        [
            config
            for i, (left, right) in enumerate(_MATMUL_SHAPES)
            for a, b in _OPERAND_DTYPE_PAIRS
            for scale in ([], right[-1:])
            for config in add_initializer_configs(
                Config(
                    [left, [], [], right, scale, scale, [], []],
                    core=i == 0,
                    types=(a, "", a, b, "", b, "", a),
                )
            )
        ],
        _REQUANTIZED_DOMAINS,
        [
            define_pair_saturation(
                _make_requantizing_formula(partial(_compute_qlinear_matmul_sums, multiply=_compute_saturating_matmul))
            )
        ],
        prepare_inputs=_make_output_calibrator("QLinearMatMul", _compute_qlinear_matmul_sums),
        is_quantized=True,
        tiling=partial(make_quantized_matmul_tile, right_index=3, right_parameter_indices=(4, 5)),
    ),
    Op(
        "MatMulInteger",
        _compute_matmul_integer,
        [
            Config(
                [left, right, *zero_point_shapes],
                core=i == 0 and not zero_point_shapes,
                constant=bool(zero_point_shapes),
                types=(a, b, a, b),
            )
            for i, (left, right) in enumerate(_MATMUL_SHAPES)
            for a, b in _OPERAND_DTYPE_PAIRS
            for zero_point_shapes in _list_zero_point_shapes(right[-1:])
        ],
        ("full", "special"),
        [define_pair_saturation(_compute_saturating_matmul)],
        is_quantized=True,
        tiling=partial(make_quantized_matmul_tile, right_index=1, right_parameter_indices=(3,)),
    ),
    Op(
        "ConvInteger",
        _compute_conv_integer,
        [
            Config(
                [x, w, *zero_point_shapes],
                attrs,
                core=i == 0 and not zero_point_shapes,
                constant=bool(zero_point_shapes),
                types=(a, b, a, b),
            )
            for i, (x, w, attrs) in enumerate(_CONV_LAYOUTS)
            for a, b in _OPERAND_DTYPE_PAIRS
            for zero_point_shapes in _list_zero_point_shapes(w[:1])
        ],
        ("full", "special"),
        [define_pair_saturation(_compute_saturating_conv)],
        is_quantized=True,
        tiling=make_conv_tile,
        workspace_size=compute_patch_workspace,
    ),
]
