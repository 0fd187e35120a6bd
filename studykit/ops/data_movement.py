"""Ops that only move or compare data. They add no error, so they have no grid, but graphs may contain them."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, checker, defs, helper, numpy_helper, shape_inference

from ..arithmetic import Arithmetic, Value, concatenate
from ..case import Node, to_numpy_dtype, to_onnx_type
from ..errors import check_size
from ..formats import DTYPES, Array, round_to_dtype, widen_array
from . import topk
from .cast import compute_cast
from .definition import Formula, set_dtype
from .signature import MissingFormulaError

# The indices of the inputs whose elements each op moves. The other inputs control which elements go where.
_FIRST_INPUT_DATA_OPS = "Compress CenterCropPad DepthToSpace GatherElements GatherND ReverseSequence SpaceToDepth"
_FIRST_INPUT_DATA_OPS += " Split Tile Trilu"
_NO_DATA_INPUT_OPS = "And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor ConstantOfShape EyeLike IsInf IsNaN"
_NO_DATA_INPUT_OPS += " NonMaxSuppression NonZero Not Or Size TfIdfVectorizer Unique Xor"
_DATA_INPUT_INDICES: dict[str, Sequence[int]] = {
    **dict.fromkeys(_FIRST_INPUT_DATA_OPS.split(), (0,)),
    **dict.fromkeys(_NO_DATA_INPUT_OPS.split(), ()),
    "Pad": (0, 2),
    "TensorScatter": (0, 1),
}
_EXPANDING_OPS = ("CenterCropPad", "ConstantOfShape", "Pad", "Tile")  # small inputs can give these a huge output
_ERROR_INSENSITIVE_OPS = ("Size", "EyeLike", "IsNaN", "IsInf")


@dataclass(frozen=True)
class DataMovementOp:
    """An op that adds no rounding error."""

    formula: Formula
    data_inputs: Container[int] = ()  # the inputs whose elements it copies unchanged; it only inspects the others
    is_reshape: bool = False  # it keeps every element, in the same order


def _is_uncertain(x: Value) -> bool:
    """Return True if any element of `x` has a nonzero error bound."""
    return x.error_bound is not None and bool(x.error_bound.any())


def _check_output_size(
    node: Node, opset: int, shapes: dict[str, tuple[int, ...]], index_inputs: dict[str, Array]
) -> None:
    """Infer the output shapes of `node`, and raise InputError if one exceeds the size limit, before it is allocated.

    `shapes` are those of the data inputs, and `index_inputs` the values of the other inputs, both by name. Does nothing
    if shape inference fails.
    """
    input_data = {name: numpy_helper.from_array(x) for name, x in index_inputs.items()}
    types = {name: helper.make_tensor_type_proto(TensorProto.FLOAT, shape) for name, shape in shapes.items()}
    types |= {name: helper.make_tensor_type_proto(x.data_type, x.dims) for name, x in input_data.items()}
    try:
        output_types = shape_inference.infer_node_outputs(
            defs.get_schema(node.op, opset), node.to_proto(), types, input_data
        )
    except (shape_inference.InferenceError, checker.ValidationError):
        return  # the evaluator reports the error
    for output_type in output_types.values():
        check_size("a tensor of the graph", [axis.dim_value for axis in output_type.tensor_type.shape.dim])


def _make_reference_formula(op: str) -> Formula:
    """Return a formula that computes `op` with onnx's reference evaluator.

    The formula also runs `op` on the data inputs' error bounds and variances, so that they move with their elements.
    """

    def compute_outputs(arithmetic: Arithmetic, *inputs: Value | None, **attrs: Any) -> list[Value]:
        """Evaluate `op` on `inputs`, and on the error terms of those in `_DATA_INPUT_INDICES`; return its outputs.

        If any other input has a nonzero error bound, the outputs get infinite bounds, unless `op` is in
        `_ERROR_INSENSITIVE_OPS`. Raises MissingFormulaError if the evaluator lacks `op` at this opset, and InputError
        if an output of one of `_EXPANDING_OPS` exceeds the size limit.
        """
        from onnx.reference import ReferenceEvaluator  # slow to import, and most cases never need it

        present_inputs = {str(i): x for i, x in enumerate(inputs) if x is not None}
        data_inputs = {name: x for name, x in present_inputs.items() if int(name) in _DATA_INPUT_INDICES[op]}
        names = [str(i) if str(i) in present_inputs else "" for i in range(len(inputs))]
        node = Node(op, names, [f"y{i}" for i in range(arithmetic.output_count)], attrs)
        input_infos, output_infos = (
            [helper.make_empty_tensor_value_info(name) for name in value_names]
            for value_names in (present_inputs, node.outputs)
        )
        try:
            evaluator = ReferenceEvaluator(
                helper.make_graph([node.to_proto()], op, input_infos, output_infos), opsets={"": arithmetic.opset}
            )
        except RuntimeError as error:
            raise MissingFormulaError(f"{op} at opset {arithmetic.opset}") from error
        index_inputs = {name: x.data.astype(x.dtype) for name, x in present_inputs.items() if name not in data_inputs}
        if op in _EXPANDING_OPS:
            _check_output_size(node, arithmetic.opset, {name: x.shape for name, x in data_inputs.items()}, index_inputs)

        def evaluate_component(get_component: Callable[[Value], Array]) -> list[Array]:
            """Run the evaluator with `get_component(x)` for each data input `x`, and return the outputs."""
            feeds = index_inputs | {name: get_component(x) for name, x in data_inputs.items()}
            return [np.asarray(y) for y in evaluator.run(None, feeds)]

        if not data_inputs:
            results = [arithmetic.load_tensor(y) for y in evaluate_component(lambda x: x.data)]
        elif all(x.error_bound is None for x in data_inputs.values()):
            results = [Value(arithmetic, y) for y in evaluate_component(lambda x: x.data)]
        else:
            error_bounds = evaluate_component(lambda x: np.zeros(x.shape) if x.error_bound is None else x.error_bound)
            error_variances = evaluate_component(
                lambda x: np.zeros(x.shape) if x.error_variance is None else x.error_variance
            )
            output_data = evaluate_component(lambda x: x.data)
            results = [
                Value(arithmetic, *components)
                for components in zip(output_data, error_bounds, error_variances, strict=True)
            ]
        has_uncertain_indices = any(_is_uncertain(x) for name, x in present_inputs.items() if name in index_inputs)
        if has_uncertain_indices and op not in _ERROR_INSENSITIVE_OPS:
            return [
                set_dtype(arithmetic.add_error_bound(y, np.inf), y.dtype or present_inputs["0"].dtype) for y in results
            ]
        return results

    return compute_outputs


def _make_numpy_formula(move_elements: Callable[..., Array]) -> Formula:
    """Return a formula that applies `move_elements(data, *index_inputs, **attributes)` to values and errors.

    The most common data-movement ops are written this way, so that they need not import the evaluator.
    """

    def compute_output(arithmetic: Arithmetic, x: Value, *index_inputs: Value | None, **attrs: Any) -> Value:
        """Rearrange `x` with `move_elements`; raise InputError if the result exceeds the size limit.

        The result has an infinite error bound if any of `index_inputs` has a nonzero one.
        """
        present_inputs = [index_input for index_input in index_inputs if index_input is not None]
        index_arrays = [None if index_input is None else index_input.data for index_input in index_inputs]
        y = x.rearrange_elements(lambda array: move_elements(array, *index_arrays, **attrs))
        check_size("a tensor of the graph", y.shape)
        return arithmetic.add_error_bound(y, np.inf) if any(map(_is_uncertain, present_inputs)) else y

    return compute_output


def _reshape_array(x: Array, shape: Any, allowzero: int = 0) -> Array:
    """Reshape `x` as ONNX does: a 0 in `shape` copies the input's length, unless `allowzero` is set."""
    lengths = np.ravel(shape).tolist()
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(lengths)])


def _convert_to_tuple(values: Any) -> Any:
    """Return the scalar or array `values` as a flat tuple, or None for None."""
    return None if values is None else tuple(np.ravel(values).tolist())


def _flatten_array(x: Array, axis: int = 1) -> Array:
    """Reshape `x` to a matrix whose rows cover the axes before `axis`."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _slice_array(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    """Slice `x` as ONNX's Slice does.

    ONNX clamps a start before the first element to that element, where Python may give an empty slice.
    """
    starts, ends = np.ravel(starts).tolist(), np.ravel(ends).tolist()
    axes = _convert_to_tuple(axes) or range(len(starts))
    steps = _convert_to_tuple(steps) or [1] * len(starts)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _compute_one_hot(arithmetic: Arithmetic, indices: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    """Compute ONNX's OneHot. `indices` and `depth` of a float type are cast to integers.

    The result has an infinite error bound if `indices` has a nonzero one. Raises MissingFormulaError for a negative
    index before opset 11, and InputError if the result exceeds the size limit.
    """
    class_indices, class_count = indices.data.astype(np.int64), int(depth.data.item())
    if arithmetic.opset < 11 and (class_indices < 0).any():
        raise MissingFormulaError("OneHot of a negative index before opset 11")
    check_size("a tensor of the graph", (*class_indices.shape, class_count))
    class_indices = np.where(class_indices < 0, class_indices + class_count, class_indices)
    is_on = np.moveaxis(class_indices[..., None] == np.arange(class_count), -1, axis)
    y = set_dtype(values.rearrange_elements(lambda array: array[is_on.astype(np.intp)]), values.dtype)
    return arithmetic.add_error_bound(y, np.inf) if _is_uncertain(indices) else y


def _make_comparison_formula(relation: Callable[..., Any]) -> Formula:
    """Return the formula of an op that compares two inputs with `relation` and gives booleans."""
    return lambda arithmetic, a, b: set_dtype(arithmetic.compare(relation, a, b), bool)


def _compute_dropout(arithmetic: Arithmetic, x: Value, rate: Any = None, training: Any = None, **_: Any) -> list[Value]:
    """Return the outputs of Dropout in inference mode: `x` and the mask, which is unspecified before opset 12.

    Raises MissingFormulaError if `training` is true.
    """
    if training is not None and training.data.any():
        raise MissingFormulaError("Dropout in training mode")
    mask = Value(arithmetic, np.ones(x.shape, bool))
    if arithmetic.opset >= 12:
        return [x, set_dtype(mask, bool)]
    # Before opset 12 ONNX does not say what the mask holds outside training. Before 10 it has the data's type.
    dtype = x.dtype if arithmetic.opset < 10 else np.dtype(bool)
    typed_mask = Value(arithmetic, widen_array(mask.data.astype(dtype)))
    return [x, set_dtype(arithmetic.mark_unspecified(typed_mask, True), dtype)]


def _load_constant(arithmetic: Arithmetic, **attrs: Any) -> Value:
    """Return the value of a Constant node from its one attribute in `attrs`.

    Raises MissingFormulaError if it is sparse or holds text.
    """
    ((key, value),) = attrs.items()
    types = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
    array = np.asarray(value, types[key]) if key in types else value
    if not isinstance(array, np.ndarray) or array.dtype not in DTYPES.values():
        raise MissingFormulaError("constants that are sparse or hold text")
    return arithmetic.load_tensor(array)


def _compute_bit_cast(arithmetic: Arithmetic, x: Value, *, to: int) -> Value:
    """Reinterpret the bits of `x` as the element type `to`. Elements with a rounding error are unspecified."""
    y = arithmetic.load_tensor(round_to_dtype(x.data, x.dtype).view(to_numpy_dtype(to)))
    return y if x.error_bound is None else set_dtype(arithmetic.mark_unspecified(y, x.error_bound > 0), y.dtype)


def _compute_hardmax(arithmetic: Arithmetic, x: Value, *, axis: int | None = None) -> Value:
    """Compute Hardmax: 1 at the maximum along `axis`, else 0. Ties within the error bounds are unspecified.

    Before opset 13, `axis` and all later axes count as one.
    """
    if arithmetic.opset < 13:
        rows = x.map_arrays(lambda array: _flatten_array(array, 1 if axis is None else axis))
        reduction_axis = 1
    else:
        rows = x
        reduction_axis = -1 if axis is None else axis
    argmax = topk.make_arg_extremum_formula(1)(arithmetic, rows, axis=reduction_axis)
    y = Value(arithmetic, np.zeros(rows.shape))
    np.put_along_axis(y.data, argmax.data, 1, reduction_axis)
    max_lower_bound = np.max(rows.data - rows.error_terms[0], reduction_axis, keepdims=True)
    candidate_mask = rows.data + rows.error_terms[0] >= max_lower_bound
    unspecified_mask = (argmax.error_terms[0] > 0) & (candidate_mask | np.isnan(rows.data))
    return arithmetic.mark_unspecified(y, unspecified_mask).reshape(*x.shape)


_FIRST_INPUT = (0,)
DATA_MOVEMENT_OPS: dict[str, DataMovementOp] = {
    **{op: DataMovementOp(_make_reference_formula(op), indices) for op, indices in _DATA_INPUT_INDICES.items()},
    "BitCast": DataMovementOp(_compute_bit_cast),
    "Concat": DataMovementOp(lambda arithmetic, *parts, axis: concatenate(parts, axis), range(2**31)),
    "Constant": DataMovementOp(_load_constant),
    "Hardmax": DataMovementOp(_compute_hardmax),
    "Expand": DataMovementOp(
        _make_numpy_formula(
            lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, _convert_to_tuple(shape)))
        ),
        _FIRST_INPUT,
    ),
    "Flatten": DataMovementOp(_make_numpy_formula(_flatten_array), _FIRST_INPUT, is_reshape=True),
    "Gather": DataMovementOp(_make_numpy_formula(lambda x, indices, axis=0: x.take(indices, axis)), _FIRST_INPUT),
    "Identity": DataMovementOp(lambda arithmetic, x: x, _FIRST_INPUT, is_reshape=True),
    "OneHot": DataMovementOp(_compute_one_hot, (2,)),
    "Reshape": DataMovementOp(_make_numpy_formula(_reshape_array), _FIRST_INPUT, is_reshape=True),
    "Shape": DataMovementOp(
        lambda arithmetic, x, start=0, end=None: arithmetic.load_tensor(np.array(x.shape[start:end], np.int64))
    ),
    "Slice": DataMovementOp(_make_numpy_formula(_slice_array), _FIRST_INPUT),
    "Squeeze": DataMovementOp(
        _make_numpy_formula(lambda x, axes=None: x.squeeze(_convert_to_tuple(axes))), _FIRST_INPUT, is_reshape=True
    ),
    "Transpose": DataMovementOp(_make_numpy_formula(lambda x, perm=None: x.transpose(perm)), _FIRST_INPUT),
    "Unsqueeze": DataMovementOp(
        _make_numpy_formula(lambda x, axes: np.expand_dims(x, _convert_to_tuple(axes))), _FIRST_INPUT, is_reshape=True
    ),
    "ArgMax": DataMovementOp(topk.make_arg_extremum_formula(1)),
    "ArgMin": DataMovementOp(topk.make_arg_extremum_formula(-1)),
    "TopK": DataMovementOp(topk.compute_top_k),
    "CastLike": DataMovementOp(
        lambda arithmetic, x, like, **attrs: compute_cast(arithmetic, x, to=to_onnx_type(like.dtype), **attrs)
    ),
    "Dropout": DataMovementOp(_compute_dropout, _FIRST_INPUT, is_reshape=True),
    "Equal": DataMovementOp(_make_comparison_formula(np.equal)),
    "Greater": DataMovementOp(_make_comparison_formula(np.greater)),
    "GreaterOrEqual": DataMovementOp(_make_comparison_formula(np.greater_equal)),
    "Less": DataMovementOp(_make_comparison_formula(np.less)),
    "LessOrEqual": DataMovementOp(_make_comparison_formula(np.less_equal)),
    "Where": DataMovementOp(
        lambda arithmetic, condition, a, b: set_dtype(arithmetic.where(condition, a, b), a.dtype), (1, 2)
    ),
}
