"""Translate each WebNN operator to ONNX."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..formats import DTYPES
from . import recurrent
from .builder import SubtestGraphBuilder, Translator, UnmappedSubtestError, parse_float32, parse_number
from .normalization import translate_batch_norm, translate_instance_norm, translate_layer_norm
from .quantization import make_quantization_translator
from .windows import make_conv_translator, make_pool_translator

_OPERAND_OPTIONS = ("c", "scale", *recurrent.OPERAND_OPTIONS)


def translate_operator(builder: SubtestGraphBuilder, operator: dict[str, Any]) -> None:
    """Add the ONNX nodes for one WebNN `operator` of a subtest to `builder`.

    Its outputs are recorded in `builder.aliases`. Raise `UnmappedSubtestError` if it is unknown.
    """
    name = operator["name"]
    if name not in OPERATORS:
        raise UnmappedSubtestError(f"The unknown operator {name} is not mapped to ONNX.")

    def resolve_argument(value: Any) -> Any:
        """Return `value` with operand names, also inside lists, replaced by graph tensor names."""
        if isinstance(value, list):
            return [resolve_argument(item) for item in value]
        is_operand = isinstance(value, str) and (value in builder.known_arrays or value in builder.aliases)
        return builder.resolve_operand(value) if is_operand else value

    arguments = [(key, value) for argument in operator["arguments"] for key, value in argument.items()]
    options: dict[str, Any] = next((value for key, value in arguments if key == "options"), {})
    options = {
        key: builder.resolve_operand(value) if key in _OPERAND_OPTIONS else value
        for key, value in options.items()
        if key != "label"
    }
    positional_arguments = [resolve_argument(value) for key, value in arguments if key != "options"]
    results = OPERATORS[name](builder, *positional_arguments, **options)
    outputs = operator["outputs"]
    operand_names = [outputs] if isinstance(outputs, str) else outputs
    tensor_names = [results] if isinstance(results, str) else results
    builder.aliases |= zip(operand_names, tensor_names, strict=True)


def _make_direct_translator(op: str, **defaults: float) -> Translator:
    """Return a translator to the ONNX `op` that passes options, with `defaults`, as float attributes."""

    def translate_direct(builder: SubtestGraphBuilder, *operands: str, **options: Any) -> str:
        """Add one `op` node on `operands`, with `options` as float attributes."""
        attrs = {key: parse_float32(value) for key, value in (defaults | options).items()}
        return builder.add_node(op, *operands, **attrs)

    return translate_direct


def _make_logical_translator(op: str, has_boolean_inputs: bool = False, negate_result: bool = False) -> Translator:
    """Return a translator that applies the boolean-valued `op` and casts the result to uint8, WebNN's boolean type.

    `has_boolean_inputs` casts the operands to bool first, and `negate_result` adds a Not before the final cast.
    """

    def translate_logical(builder: SubtestGraphBuilder, *operands: str) -> str:
        """Add the nodes that apply `op` to `operands` and cast its result to uint8."""
        result = builder.add_node(op, *(builder.add_cast(x, bool) if has_boolean_inputs else x for x in operands))
        return builder.add_cast(builder.add_node("Not", result) if negate_result else result, np.uint8)

    return translate_logical


def _make_reduce_translator(op: str) -> Translator:
    """Return a translator to the ONNX reduction `op`."""

    def translate_reduce(
        builder: SubtestGraphBuilder, x: str, axes: Sequence[int] | None = None, keepDimensions: bool = False
    ) -> str:
        """Add the nodes that reduce `x` over `axes`; None means all axes, and an empty list none."""
        if axes == [] or not builder.get_shape(x):
            # Each element is reduced alone. Runtimes disagree on ONNX's form of that, so reduce a new axis of length 1.
            unsqueezed = builder.add_node("Unsqueeze", x, builder.add_constant([-1]))
            return builder.add_node(op, unsqueezed, builder.add_constant([-1]), keepdims=0)
        axes_inputs = [builder.add_constant(axes)] if axes else []
        return builder.add_node(op, x, *axes_inputs, keepdims=int(keepDimensions))

    return translate_reduce


def _make_arg_reduce_translator(op: str) -> Translator:
    """Return a translator to `op`, which is ArgMax or ArgMin."""

    def translate_arg_reduce(
        builder: SubtestGraphBuilder, x: str, axis: int, keepDimensions: bool = False, outputDataType: str = "int32"
    ) -> str:
        """Add the nodes that find the extremum's index along `axis` of `x`, as `outputDataType`."""
        indices = builder.add_node(op, x, axis=axis, keepdims=int(keepDimensions))
        return builder.add_cast(indices, DTYPES[outputDataType])

    return translate_arg_reduce


def _clamp_indices(builder: SubtestGraphBuilder, indices: str, lengths: Any) -> str:
    """Return the name of the tensor `indices` as int64, clamped to [-`lengths`, `lengths` - 1] as WebNN requires."""
    lengths = np.asarray(lengths)
    if indices in builder.known_arrays:
        clamped = np.clip(builder.known_arrays[indices].astype(np.int64), -lengths, lengths - 1)
        return builder.add_constant(clamped, replaces=indices)
    bounded_below = builder.add_node("Max", builder.add_cast(indices, np.int64), builder.add_constant(-lengths))
    return builder.add_node("Min", bounded_below, builder.add_constant(lengths - 1))


def _make_axis_index_translator(op: str) -> Translator:
    """Return a translator to the gather or scatter `op` that indexes along one axis."""

    def translate_axis_index(builder: SubtestGraphBuilder, x: str, indices: str, *updates: str, axis: int = 0) -> str:
        """Add the `op` node that reads or writes `x` at the clamped `indices` along `axis`."""
        indices = _clamp_indices(builder, indices, builder.get_shape(x)[axis])
        return builder.add_node(op, x, indices, *updates, axis=axis)

    return translate_axis_index


def _make_nd_index_translator(op: str) -> Translator:
    """Return a translator to the gather or scatter `op` that takes N-dimensional coordinates."""

    def translate_nd_index(builder: SubtestGraphBuilder, x: str, indices: str, *updates: str) -> str:
        """Add the `op` node that reads or writes `x` at the clamped coordinates `indices`."""
        lengths = builder.get_shape(x)[: builder.get_shape(indices)[-1]]
        return builder.add_node(op, x, _clamp_indices(builder, indices, lengths), *updates)

    return translate_nd_index


def _translate_clamp(
    builder: SubtestGraphBuilder, x: str, minValue: Any = "-Infinity", maxValue: Any = "Infinity"
) -> str:
    """Add the Clip node for WebNN's clamp of `x`; a NaN bound means unbounded."""
    bound_names = []
    for bound, default in (minValue, -math.inf), (maxValue, math.inf):
        is_nan = parse_number(bound) != parse_number(bound)
        bound_names.append(builder.add_scalar(default if is_nan else bound, x))
    return builder.add_node("Clip", x, *bound_names)


def _translate_gemm(
    builder: SubtestGraphBuilder, x: str, w: str, c: Any = None, alpha: float = 1, beta: float = 1, **flags: bool
) -> str:
    """Add the Gemm node for `alpha * x @ w + beta * c`; `flags` holds WebNN's transpose options."""
    attrs = {
        "alpha": parse_float32(alpha),
        "beta": parse_float32(beta),
        "transA": int(flags.get("aTranspose", False)),
        "transB": int(flags.get("bTranspose", False)),
    }
    return builder.add_node("Gemm", x, w, *filter(None, [c]), **attrs)


def _translate_pad(
    builder: SubtestGraphBuilder,
    x: str,
    before: Sequence[int],
    after: Sequence[int],
    mode: str = "constant",
    value: Any = 0,
) -> str:
    """Add the nodes that pad each axis of `x` by `before` and `after` in WebNN's `mode`.

    Return `x` if `before` is empty.
    """
    if not before:
        return x
    if mode == "symmetric":
        for axis, widths in enumerate(zip(before, after, strict=True)):
            indices = np.pad(np.arange(builder.get_shape(x)[axis]), widths, "symmetric")
            x = builder.add_node("Gather", x, builder.add_constant(indices), axis=axis)
        return x
    fill = [builder.add_scalar(value, x)] if mode == "constant" else []
    return builder.add_node("Pad", x, builder.add_constant([*before, *after]), *fill, mode=mode.removesuffix("ion"))


def _translate_prelu(builder: SubtestGraphBuilder, x: str, slope: str) -> str:
    """Add the PRelu node, first expanding `x` if `slope` has the larger shape."""
    shape = np.broadcast_shapes(builder.get_shape(x), builder.get_shape(slope))  # ONNX broadcasts only the slope
    if shape != builder.get_shape(x):
        x = builder.add_node("Expand", x, builder.add_constant(shape))
    return builder.add_node("PRelu", x, slope)


def _translate_resample(
    builder: SubtestGraphBuilder,
    x: str,
    mode: str = "nearest-neighbor",
    scales: Any = (1, 1),
    sizes: Any = None,
    axes: Any = (2, 3),
) -> str:
    """Add the Resize node for WebNN's resample2d of `x` over `axes`, to `sizes` or else by `scales`."""
    permutation = [axis for axis in range(4) if axis not in axes] + list(axes)
    x = builder.add_transpose(x, permutation)
    if sizes:
        size_inputs = ["", "", builder.add_constant([*builder.get_shape(x)[:2], *sizes])]
    else:
        size_inputs = ["", builder.add_constant([1, 1, *scales], np.float32)]
    y = builder.add_node("Resize", x, *size_inputs, mode=mode.removesuffix("-neighbor"))
    return builder.add_transpose(y, np.argsort(permutation).tolist())


def _translate_slice(
    builder: SubtestGraphBuilder, x: str, starts: Sequence[int], sizes: Sequence[int], strides: Any = None
) -> str:
    """Add the Slice node over `x` from `starts` to `starts + sizes`, in steps of `strides` (default 1).

    Return `x` if `starts` is empty.
    """
    bounds = starts, np.add(starts, sizes), range(len(starts)), strides or [1] * len(starts)
    return builder.add_node("Slice", x, *(builder.add_constant(list(bound)) for bound in bounds)) if starts else x


def _translate_reverse(builder: SubtestGraphBuilder, x: str, axes: Any = None) -> str:
    """Add the Slice node that reverses `x` along `axes`; None means all axes.

    Return `x` if there is no axis to reverse.
    """
    axes = list(range(len(builder.get_shape(x)))) if axes is None else axes
    bounds = [-1] * len(axes), [-(2**31)] * len(axes), axes, [-1] * len(axes)
    return builder.add_node("Slice", x, *map(builder.add_constant, bounds)) if axes else x


def _translate_split(builder: SubtestGraphBuilder, x: str, splits: Any, axis: int = 0) -> list[str]:
    """Add the Split node for `x` along `axis`; `splits` is a part count or a list of sizes."""
    sizes = splits if isinstance(splits, list) else [builder.get_shape(x)[axis] // splits] * splits
    return builder.add_multi_output_node("Split", len(sizes), x, builder.add_constant(sizes), axis=axis)


_SAME_NAME_OPERATORS = (
    "abs add ceil cos div erf exp floor gelu identity log max min mul neg pow reciprocal relu sigmoid sign "
    "sin softplus softsign sqrt sub tan tanh hardSwish"
)
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Sum SumSquare"

OPERATORS: dict[str, Translator] = {
    **{name: _make_direct_translator(name[0].upper() + name[1:]) for name in _SAME_NAME_OPERATORS.split()},
    **{f"reduce{name}": _make_reduce_translator(f"Reduce{name}") for name in _REDUCTIONS.split()},
    **{
        f"logical{name}": _make_logical_translator(name, has_boolean_inputs=True)
        for name in ("And", "Not", "Or", "Xor")
    },
    **recurrent.OPERATORS,
    "argMax": _make_arg_reduce_translator("ArgMax"),
    "argMin": _make_arg_reduce_translator("ArgMin"),
    "averagePool2d": make_pool_translator("AveragePool"),
    "batchNormalization": translate_batch_norm,
    "cast": lambda builder, x, dtype_name: builder.add_cast(x, DTYPES[dtype_name]),
    "clamp": _translate_clamp,
    "concat": lambda builder, xs, axis: builder.add_node("Concat", *xs, axis=axis),
    "conv2d": make_conv_translator("Conv", "oihw"),
    "convTranspose2d": make_conv_translator("ConvTranspose", "iohw"),
    "cumulativeSum": lambda builder, x, axis, exclusive=False, reversed=False: builder.add_node(
        "CumSum", x, builder.add_constant(axis), exclusive=int(exclusive), reverse=int(reversed)
    ),
    "dequantizeLinear": make_quantization_translator("DequantizeLinear"),
    "elu": _make_direct_translator("Elu", alpha=1),
    "equal": _make_logical_translator("Equal"),
    "expand": lambda builder, x, shape: builder.add_node("Expand", x, builder.add_constant(shape)),
    "gather": _make_axis_index_translator("Gather"),
    "gatherElements": _make_axis_index_translator("GatherElements"),
    "gatherND": _make_nd_index_translator("GatherND"),
    "gemm": _translate_gemm,
    "greater": _make_logical_translator("Greater"),
    "greaterOrEqual": _make_logical_translator("GreaterOrEqual"),
    "hardSigmoid": _make_direct_translator("HardSigmoid", alpha=0.2, beta=0.5),
    "instanceNormalization": translate_instance_norm,
    "isInfinite": _make_logical_translator("IsInf"),
    "isNaN": _make_logical_translator("IsNaN"),
    "l2Pool2d": make_pool_translator("LpPool"),
    "layerNormalization": translate_layer_norm,
    "leakyRelu": _make_direct_translator("LeakyRelu", alpha=0.01),
    "lesser": _make_logical_translator("Less"),
    "lesserOrEqual": _make_logical_translator("LessOrEqual"),
    "linear": lambda builder, x, alpha=1, beta=0: builder.add_node(
        "Add", builder.add_node("Mul", x, builder.add_scalar(alpha, x)), builder.add_scalar(beta, x)
    ),
    "matmul": _make_direct_translator("MatMul"),
    "maxPool2d": make_pool_translator("MaxPool"),
    "notEqual": _make_logical_translator("Equal", negate_result=True),
    "pad": _translate_pad,
    "prelu": _translate_prelu,
    "quantizeLinear": make_quantization_translator("QuantizeLinear"),
    "reduceProduct": _make_reduce_translator("ReduceProd"),
    "resample2d": _translate_resample,
    "reshape": lambda builder, x, shape: builder.add_node("Reshape", x, builder.add_constant(shape)),
    "reverse": _translate_reverse,
    "roundEven": _make_direct_translator("Round"),
    "scatterElements": _make_axis_index_translator("ScatterElements"),
    "scatterND": _make_nd_index_translator("ScatterND"),
    "slice": _translate_slice,
    "softmax": lambda builder, x, axis=1: builder.add_node("Softmax", x, axis=axis),
    "split": _translate_split,
    "tile": lambda builder, x, repeats: builder.add_node("Tile", x, builder.add_constant(repeats)) if repeats else x,
    "transpose": lambda builder, x, permutation=None: builder.add_node("Transpose", x, perm=permutation or None),
    "triangular": lambda builder, x, upper=True, diagonal=0: builder.add_node(
        "Trilu", x, builder.add_constant(diagonal), upper=int(upper)
    ),
    "where": lambda builder, condition, x, y: builder.add_node("Where", builder.add_cast(condition, bool), x, y),
}
