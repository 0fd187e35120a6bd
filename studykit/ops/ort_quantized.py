"""onnxruntime's own 8-bit ops. A QLinear op dequantizes, applies one of ONNX's formulas, and quantizes again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, concatenate
from ..formats import get_integer_range, round_to_dtype, widen_array
from . import activations, pools, quantized, reductions, softmax
from .definition import (
    FLAG_VALUES,
    Config,
    Formula,
    Op,
    Shape,
    adapt_variants,
    add_initializer_configs,
    round_to_float32,
    set_dtype,
)

_ONNX_OPS = {op.name: op for family in (activations, pools, quantized, softmax) for op in family.OPS}
_DEFAULT_LEAKY_RELU_ALPHA = round_to_float32(0.01)
_FLOAT32 = np.dtype(np.float32)
OptionalInput = Value | None


def _dequantize_input(arithmetic: Arithmetic, x: Value, scale: Value, zero_point: OptionalInput) -> Value:
    """Dequantize `x` to float32 as x·scale − zero_point·scale.

    Kernels fold the zero point into a constant, which has more error than subtracting it first.
    """
    dequantize = _ONNX_OPS["DequantizeLinear"].get_formula("distributed")
    return set_dtype(dequantize(arithmetic, x, scale, zero_point), _FLOAT32)


def _quantize_output(
    arithmetic: Arithmetic, y: Value, scale: Value, zero_point: OptionalInput, dtype: np.dtype
) -> Value:
    """Quantize `y` with `scale` and `zero_point`, to the zero point's type, or to `dtype` if that is None.

    Kernels add the zero point before they round, so the bound includes the rounding of that sum.
    """
    offset = arithmetic.to_value(0) if zero_point is None else zero_point.reshape()
    dtype = dtype if zero_point is None else zero_point.dtype
    scaled = y / scale.reshape()
    sum_error = (np.abs(np.nan_to_num(scaled.data)) + np.abs(offset.data * 1.0)) * arithmetic.fmt.eps
    scaled = arithmetic.add_error_bound(scaled, sum_error)
    return set_dtype(arithmetic.quantize(scaled, offset, dtype), dtype)


def _make_qlinear_binary_formula(operation: Callable[[Value, Value], Value]) -> Formula:
    """Return the formula of the QLinear op that applies the binary `operation`."""

    def compute_output(
        arithmetic: Arithmetic,
        A: Value,
        A_scale: Value,
        A_zero_point: OptionalInput,
        B: Value,
        B_scale: Value,
        B_zero_point: OptionalInput,
        C_scale: Value,
        C_zero_point: OptionalInput = None,
    ) -> Value:
        """Dequantize `A` and `B`, apply `operation`, and quantize with `C_scale` and `C_zero_point`."""
        y = operation(
            _dequantize_input(arithmetic, A, A_scale, A_zero_point),
            _dequantize_input(arithmetic, B, B_scale, B_zero_point),
        )
        return _quantize_output(arithmetic, y, C_scale, C_zero_point, A.dtype)

    return compute_output


def _apply_op_dequantized(
    arithmetic: Arithmetic, name: str, quantized_inputs: Sequence[Any], channels_last: int = 0, **attrs: Any
) -> Value:
    """Dequantize a tensor, apply the ONNX op `name` with `attrs`, and quantize the result.

    `quantized_inputs` holds the tensor, its scale and zero point, and the output's scale and zero point.
    `channels_last` says that the tensor and the result have their channels on the last axis.
    """
    x, x_scale, x_zero, y_scale, y_zero = quantized_inputs
    dequantized = _dequantize_input(arithmetic, x, x_scale, x_zero)
    if channels_last:
        dequantized = dequantized.map_arrays(lambda array: np.moveaxis(array, -1, 1))
    y = _ONNX_OPS[name].formula(arithmetic, dequantized, **attrs)
    y = y.map_arrays(lambda array: np.moveaxis(array, 1, -1)) if channels_last else y
    return _quantize_output(arithmetic, y, y_scale, y_zero, x.dtype)


def _compute_qlinear_sigmoid(
    arithmetic: Arithmetic,
    X: Value,
    X_scale: Value,
    X_zero: OptionalInput,
    Y_scale: Value,
    Y_zero: OptionalInput = None,
) -> Value:
    """Dequantize `X`, apply Sigmoid, and quantize with `Y_scale` and `Y_zero`."""
    return _apply_op_dequantized(arithmetic, "Sigmoid", (X, X_scale, X_zero, Y_scale, Y_zero))


def _compute_qlinear_leaky_relu(
    arithmetic: Arithmetic,
    X: Value,
    X_scale: Value,
    X_zero: OptionalInput,
    Y_scale: Value,
    Y_zero: OptionalInput = None,
    *,
    alpha: float = _DEFAULT_LEAKY_RELU_ALPHA,
) -> Value:
    """Dequantize `X`, apply LeakyRelu with `alpha`, and quantize with `Y_scale` and `Y_zero`."""
    return _apply_op_dequantized(arithmetic, "LeakyRelu", (X, X_scale, X_zero, Y_scale, Y_zero), alpha=alpha)


def _compute_qlinear_softmax(
    arithmetic: Arithmetic,
    X: Value,
    X_scale: Value,
    X_zero: OptionalInput,
    Y_scale: Value,
    Y_zero: OptionalInput = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """Dequantize `X`, apply Softmax with the axis semantics of `opset`, and quantize the result."""
    graph_opset, arithmetic.opset = arithmetic.opset, opset
    try:
        return _apply_op_dequantized(arithmetic, "Softmax", (X, X_scale, X_zero, Y_scale, Y_zero), axis=axis)
    finally:
        arithmetic.opset = graph_opset


def _compute_qlinear_global_average_pool(
    arithmetic: Arithmetic,
    X: Value,
    X_scale: Value,
    X_zero: OptionalInput,
    Y_scale: Value,
    Y_zero: OptionalInput = None,
    *,
    channels_last: int = 0,
) -> Value:
    """Dequantize `X`, apply GlobalAveragePool, and quantize with `Y_scale` and `Y_zero`."""
    return _apply_op_dequantized(arithmetic, "GlobalAveragePool", (X, X_scale, X_zero, Y_scale, Y_zero), channels_last)


def _compute_qlinear_average_pool(
    arithmetic: Arithmetic,
    X: Value,
    X_scale: Value,
    X_zero: OptionalInput,
    Y_scale: Value,
    Y_zero: OptionalInput = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Value:
    """Dequantize `X`, apply AveragePool, and quantize with `Y_scale` and `Y_zero`."""
    window_attrs = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "auto_pad": auto_pad}
    divisor_attrs = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _apply_op_dequantized(
        arithmetic, "AveragePool", (X, X_scale, X_zero, Y_scale, Y_zero), channels_last, **window_attrs, **divisor_attrs
    )


def _compute_qlinear_reduce_mean(
    arithmetic: Arithmetic,
    X: Value,
    X_scale: Value,
    X_zero: OptionalInput,
    Y_scale: Value,
    Y_zero: OptionalInput = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Value:
    """Dequantize `X`, take its mean over `axes`, and quantize with `Y_scale` and `Y_zero`."""
    y = reductions.compute_mean(arithmetic, _dequantize_input(arithmetic, X, X_scale, X_zero), tuple(axes))
    if not keepdims:
        y = y.map_arrays(lambda array: array.squeeze(tuple(axes)))
    return _quantize_output(arithmetic, y, Y_scale, Y_zero, X.dtype)


def _compute_qlinear_concat(arithmetic: Arithmetic, Y_scale: Value, Y_zero: Value, *inputs: Value, axis: int) -> Value:
    """Dequantize each (tensor, scale, zero point) triple in `inputs`, concatenate, and quantize the result."""
    dequantized = [_dequantize_input(arithmetic, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _quantize_output(arithmetic, concatenate(dequantized, axis), Y_scale, Y_zero, Y_zero.dtype)


def _compute_qlinear_where(arithmetic: Arithmetic, condition: Value, *inputs: Value) -> Value:
    """Select between two dequantized tensors by `condition`, and quantize the result.

    `inputs` holds two (tensor, scale, zero point) triples, then the output's scale and zero point.
    """
    y = arithmetic.where(
        condition, _dequantize_input(arithmetic, *inputs[:3]), _dequantize_input(arithmetic, *inputs[3:6])
    )
    return _quantize_output(arithmetic, y, inputs[6], inputs[7], inputs[0].dtype)


def _define_product_op(name: str, formula: Formula, base_name: str, *fields: Any, **named_fields: Any) -> Op:
    """Define the op com.microsoft.`name`, which builds on the ONNX op `base_name` and has its variants.

    The first argument of `formula` is the formula of that op or variant. The other arguments are fields of `Op`.
    """
    base_op = _ONNX_OPS[base_name]
    variants = adapt_variants(base_op.variants, lambda base_formula: partial(formula, base_formula))
    op = Op(f"com.microsoft.{name}", partial(formula, base_op.formula), *fields, **named_fields)
    return replace(op, variants=variants)


def _compute_qlinear_conv(
    convolve: Formula,
    arithmetic: Arithmetic,
    x: Value,
    *inputs: Value,
    channels_last: int = 0,
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    """Compute QLinearConv by `convolve`, with the channels of `x` and the output last if `channels_last` is set."""
    x = set_dtype(x.map_arrays(lambda array: np.moveaxis(array, -1, 1)), x.dtype) if channels_last else x
    window_attrs = {"auto_pad": auto_pad, "strides": strides, "dilations": dilations, "pads": pads}
    y = convolve(arithmetic, x, *inputs, group=group, **window_attrs)
    return set_dtype(y.rearrange_elements(lambda array: np.moveaxis(array, 1, -1)) if channels_last else y, y.dtype)


def _make_conversion_formula(name: str) -> Formula:
    """Return the com.microsoft formula of `name`, which is QuantizeLinear or DequantizeLinear."""

    def compute_output(
        arithmetic: Arithmetic, x: Value, scale: Value, zero_point: OptionalInput = None, *, axis: int = 1
    ) -> Value:
        """Quantize or dequantize `x` with the formula of the ONNX op `name`."""
        return _ONNX_OPS[name].formula(arithmetic, x, scale, zero_point, axis=axis)

    return compute_output


def _compute_matmul_integer_to_float(
    multiply: Formula,
    arithmetic: Arithmetic,
    A: Value,
    B: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: OptionalInput = None,
    b_zero_point: OptionalInput = None,
    bias: OptionalInput = None,
) -> Value:
    """Compute the integer product of `A` and `B` less their zero points, scale it to float, and add `bias`."""
    integer_product = multiply(arithmetic, A, B, a_zero_point, b_zero_point)
    column_scales = b_scale
    if b_scale.ndim <= 1:
        column_scales = arithmetic.broadcast_along_axis("b_scale", b_scale, integer_product.shape, -1)
    y = arithmetic.to_float(integer_product) * (a_scale * column_scales)
    return set_dtype(y if bias is None else y + bias, b_scale.dtype)


def _compute_dynamic_quantize_matmul(
    multiply: Formula,
    arithmetic: Arithmetic,
    A: Value,
    B: Value,
    b_scale: Value,
    b_zero_point: OptionalInput = None,
    bias: OptionalInput = None,
) -> Value:
    """Quantize the float `A` dynamically to uint8, multiply by the quantized `B`, and return the float result."""
    a, scale, zero_point = _ONNX_OPS["DynamicQuantizeLinear"].formula(arithmetic, A)
    # For an all-zero A, any scale gives zeros.
    scale = arithmetic.where(Value(arithmetic, np.asarray(not A.data.any())), 1.0, scale)
    return _compute_matmul_integer_to_float(multiply, arithmetic, a, B, scale, b_scale, zero_point, b_zero_point, bias)


def _compute_qgemm(
    multiply: Formula,
    arithmetic: Arithmetic,
    A: Value,
    a_scale: Value,
    a_zero_point: Value,
    B: Value,
    b_scale: Value,
    b_zero_point: Value,
    C: OptionalInput = None,
    y_scale: OptionalInput = None,
    y_zero_point: OptionalInput = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """Compute `alpha`·(A·B + C) on quantized operands, in float32, or quantized if `y_scale` is given."""
    a = set_dtype(A.transpose(1, 0), A.dtype) if transA else A
    b = set_dtype(B.transpose(1, 0), B.dtype) if transB else B
    integer_product = multiply(arithmetic, a, b, a_zero_point, b_zero_point)
    integer_product = integer_product if C is None else integer_product + C
    float_product = arithmetic.to_float(integer_product)
    scale = a_scale.reshape() * alpha * arithmetic.broadcast_along_axis("b_scale", b_scale, integer_product.shape, -1)
    y = float_product * scale
    if y_scale is None:
        return set_dtype(y, _FLOAT32)
    return _quantize_output(arithmetic, y, y_scale, y_zero_point, A.dtype)


def _make_output_calibrator(formula: Formula, scale_index: int) -> Callable[[list[Any], Config, str], None]:
    """Return a function of (inputs, config, domain) that fits the output's scale and zero point to `formula`.

    It overwrites `inputs[scale_index]` and the next input, so that the quantized range spans 0 and all results of
    `formula`. It does nothing if `inputs` has no output scale.
    """

    def calibrate_output(inputs: list[Any], config: Config, _: str) -> None:
        """Set the output's scale and zero point in `inputs`, in place, so that the range spans 0 and all results.

        If that span is below 1, the scale is rounded down to the reciprocal of an integer, so the extremes may
        saturate. Does nothing if `inputs` has no output scale.
        """
        if len(inputs) <= scale_index:
            return
        arithmetic, probe_scale = Arithmetic(), 2.0**-16
        values = [
            None if shape is None else arithmetic.load_tensor(np.asarray(x))
            for x, shape in zip(inputs, config.shapes, strict=True)
        ]
        values[scale_index : scale_index + 2] = (
            arithmetic.load_tensor(np.array(probe_scale, np.float32)),
            arithmetic.load_tensor(np.zeros((), np.int32)),
        )
        results = widen_array(formula(arithmetic, *values, **config.attrs).data) * probe_scale
        low, high = min(results.min(), 0), max(results.max(), 0)
        quantized_min, quantized_max = get_integer_range(inputs[scale_index + 1].dtype)
        if high - low < 1:
            steps_per_unit = np.ceil(1 / ((high - low) / (quantized_max - quantized_min) or 1))
        else:
            steps_per_unit = (quantized_max - quantized_min) / (high - low)
        inputs[scale_index] = round_to_dtype(1 / steps_per_unit, np.float32)
        zero_point = min(quantized_min + round(-low * steps_per_unit), quantized_max)
        inputs[scale_index + 1] = np.array(zero_point, inputs[scale_index + 1].dtype)

    return calibrate_output


_STORAGE_DTYPES = ("uint8", "int8")
_OPERAND_DTYPE_PAIRS = (("uint8", "uint8"), ("uint8", "int8"))
_SCALE_DOMAIN = "loguniform(0.004, 0.06)"
_QUANTIZED_TENSOR_DOMAIN = f"full; {_SCALE_DOMAIN}; full"


def _define_qlinear_op(name: str, formula: Formula, *layouts: tuple[Sequence[Shape], dict[str, Any]]) -> Op:
    """Define the op com.microsoft.`name`, with a configuration for each of `layouts` in each of `_STORAGE_DTYPES`.

    Each layout is a pair: the shapes of the quantized tensors, and the attributes. The first gives the core
    configurations. The output's scale and zero point are fitted to the results of `formula`.
    """
    tensor_count = len(layouts[0][0])
    grid = [
        Config(
            [*(input_shape for shape in shapes for input_shape in (shape, [], [])), [], []],
            attrs,
            core=index == 0,
            constant=True,
            types=(storage_dtype, "float32", storage_dtype) * tensor_count + ("float32", storage_dtype),
        )
        for index, (shapes, attrs) in enumerate(layouts)
        for storage_dtype in _STORAGE_DTYPES
    ]
    domain = "; ".join([_QUANTIZED_TENSOR_DOMAIN] * tensor_count + [_SCALE_DOMAIN, "full"])
    return Op(
        f"com.microsoft.{name}",
        formula,
        grid,
        (domain,),
        prepare_inputs=_make_output_calibrator(formula, 3 * tensor_count),
        is_quantized=True,
    )


_ShapesAndAttributes = tuple[list[Shape], dict[str, Any]]
_BINARY_LAYOUTS: list[_ShapesAndAttributes] = [
    ([shape, other], {}) for shape, other in (([1024], [1024]), ([7], [7]), ([17], []), ([4, 4], [4]), ([4, 4], [4, 1]))
]
_UNARY_LAYOUTS: list[_ShapesAndAttributes] = [([shape], {}) for shape in ([1024], [7], [17])]
_MATMUL_SHAPES: list[tuple[Shape, Shape]] = [
    ([16, 64], [64, 16]),
    ([8, 8], [8, 8]),
    ([3, 17], [17, 5]),
    ([2, 3, 5], [5, 4]),
]
_OUTPUT_PARAMETER_SHAPES: list[list[Shape]] = [[], [[], []]]  # float32, or a scale and a zero point
_QGEMM = _define_product_op(
    "QGemm",
    _compute_qgemm,
    "MatMulInteger",
    [
        Config(
            [a, [], [], b[:: -1 if flag else 1], scale, scale, b[-1:], *output_parameter_shapes],
            {"transB": flag, "alpha": 0.5 if flag else 1.0},
            core=index == 0 and not flag,
            constant=True,
            types=(left, "float32", left, right, "float32", right, "int32", "float32", left),
        )
        for index, (a, b) in enumerate(_MATMUL_SHAPES[:3])
        for left, right in _OPERAND_DTYPE_PAIRS
        for flag, scale in zip(FLAG_VALUES, ([], b[-1:]), strict=True)
        for output_parameter_shapes in _OUTPUT_PARAMETER_SHAPES
    ],
    (f"{_QUANTIZED_TENSOR_DOMAIN}; {_QUANTIZED_TENSOR_DOMAIN}; uniform(-9999, 9999); {_SCALE_DOMAIN}; full",),
    prepare_inputs=_make_output_calibrator(partial(_compute_qgemm, _ONNX_OPS["MatMulInteger"].formula), 7),
    is_quantized=True,
)

OPS = [
    _define_qlinear_op("QLinearAdd", _make_qlinear_binary_formula(lambda a, b: a + b), *_BINARY_LAYOUTS),
    _define_qlinear_op("QLinearMul", _make_qlinear_binary_formula(lambda a, b: a * b), *_BINARY_LAYOUTS),
    _define_qlinear_op("QLinearSigmoid", _compute_qlinear_sigmoid, *_UNARY_LAYOUTS),
    _define_qlinear_op("QLinearLeakyRelu", _compute_qlinear_leaky_relu, *_UNARY_LAYOUTS, ([[64]], {"alpha": 0.25})),
    _define_qlinear_op(
        "QLinearSoftmax",
        _compute_qlinear_softmax,
        ([[64, 16]], {"opset": 13}),
        *(([[4, 4, 4]], {"opset": opset, "axis": 1}) for opset in (12, 13)),
    ),
    _define_qlinear_op(
        "QLinearGlobalAveragePool",
        _compute_qlinear_global_average_pool,
        *(
            ([shape], {"channels_last": flag})
            for shape in ([4, 64, 7, 7], [4, 4, 4, 4], [1, 17, 3, 5])
            for flag in FLAG_VALUES
        ),
    ),
    _define_qlinear_op(
        "QLinearAveragePool",
        _compute_qlinear_average_pool,
        ([[1, 8, 12, 12]], {"kernel_shape": [3, 3]}),
        ([[1, 6, 6, 5]], {"kernel_shape": [2, 2], "strides": [2, 2], "channels_last": 1}),
        *(
            ([[1, 3, 5, 5]], {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": flag})
            for flag in FLAG_VALUES
        ),
    ),
    Op("com.microsoft.QLinearReduceMean", _compute_qlinear_reduce_mean),
    Op("com.microsoft.QLinearConcat", _compute_qlinear_concat),
    Op("com.microsoft.QLinearWhere", _compute_qlinear_where),
    _define_product_op("QLinearConv", _compute_qlinear_conv, "QLinearConv"),
    *(
        replace(
            _ONNX_OPS[name], name=f"com.microsoft.{name}", formula=_make_conversion_formula(name), grid=(), variants=()
        )
        for name in ("QuantizeLinear", "DequantizeLinear")
    ),
    _QGEMM,
    _define_product_op(
        "MatMulIntegerToFloat",
        _compute_matmul_integer_to_float,
        "MatMulInteger",
        [
            Config(
                [a, b, [], scale, [], scale, b[-1:]],
                core=index == 0,
                constant=True,
                types=(left, right, "", "", left, right),
            )
            for index, (a, b) in enumerate(_MATMUL_SHAPES)
            for left, right in _OPERAND_DTYPE_PAIRS
            for scale in ([], b[-1:])
        ],
        (f"full; full; {_SCALE_DOMAIN}; {_SCALE_DOMAIN}; full; full; normal(0, 1)",),
        is_quantized=True,
    ),
    _define_product_op(
        "DynamicQuantizeMatMul",
        _compute_dynamic_quantize_matmul,
        "MatMulInteger",
        [
            config
            for index, (a, b) in enumerate(_MATMUL_SHAPES)
            for storage_dtype in _STORAGE_DTYPES
            for scale in ([], b[-1:])
            for config in add_initializer_configs(
                Config([a, b, scale, scale, b[-1:]], core=index == 0, types=("", storage_dtype, "", storage_dtype))
            )
        ],
        (f"normal(0, 1); full; {_SCALE_DOMAIN}; full; normal(0, 1)",),
        dtypes=("float32",),
    ),
]
