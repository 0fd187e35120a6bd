"""Ops that scatter elements to indices. Updates with the same target are reduced in any order."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, concatenate
from ..errors import check_size
from ..formats import Array
from .definition import Config, Op, Shape, define_spec_alternative
from .reductions import compute_max, compute_mean, compute_min
from .sliding_windows import SlidingWindows


def _take_last_update(arithmetic: Arithmetic, rows: Value, _: Any) -> Value:
    """Return the last update in each of `rows`, whose first column is the original element.

    Where the updates differ the result is unspecified: without a reduction, ONNX does not say which one remains.
    """
    updates = rows.data[:, 1:]
    conflict_mask = (updates != updates[:, -1:]).any(-1, keepdims=True) & (updates.shape[1] > 1)
    return arithmetic.mark_unspecified(rows[:, -1:], conflict_mask)


def _compute_scatter_mean(arithmetic: Arithmetic, rows: Value, axes: Any) -> Value:
    """Compute the mean of `rows` over `axes`, rounded down for integers."""
    if not rows.is_integer:
        return compute_mean(arithmetic, rows, axes)
    total = arithmetic.sum(rows, axes)
    return Value(arithmetic, total.data // rows.shape[-1], total.error_bound, total.error_variance)


_REDUCTIONS: dict[str, Callable[[Arithmetic, Value, Any], Value]] = {
    "none": _take_last_update,
    "add": lambda arithmetic, rows, axes: arithmetic.sum(rows, axes),
    "mul": lambda arithmetic, rows, axes: arithmetic.prod(rows, axes),
    "max": compute_max,
    "min": compute_min,
    "mean": _compute_scatter_mean,
}


def scatter_updates(arithmetic: Arithmetic, data: Value, flat_indices: Array, updates: Value, reduction: str) -> Value:
    """Return a copy of `data` with each of `updates` combined into the element at its index in `flat_indices`.

    `reduction` is a key of `_REDUCTIONS`. It applies to the original element and all its updates, except that "none"
    keeps the last update, and is unspecified if the updates differ.
    """
    size, flat_indices = data.data.size, flat_indices.ravel()
    all_values = concatenate([data.reshape(-1), updates.reshape(-1)], 0)
    order = np.argsort(flat_indices, stable=True)
    targets, starts, counts = np.unique(flat_indices[order], return_index=True, return_counts=True)
    segments, source_indices, filled_count = [data.reshape(-1)], np.arange(size), size
    for count in np.unique(counts):
        group_mask = counts == count
        update_indices = size + order[starts[group_mask, None] + np.arange(count)]
        rows = all_values[np.column_stack([targets[group_mask], update_indices])]
        segments.append(_REDUCTIONS[reduction](arithmetic, rows, (-1,))[:, 0])
        source_indices[targets[group_mask]] = filled_count + np.arange(len(update_indices))
        filled_count += len(update_indices)
    return concatenate(segments, 0)[source_indices].reshape(*data.shape)


def _make_flat_indices(shape: Shape) -> Array:
    """Return an array of `shape` in which each element is its own flat index.

    Raises InputError if it exceeds the size limit.
    """
    check_size("a tensor of the graph", shape)
    return np.arange(math.prod(shape)).reshape(shape)


def compute_flat_indices(op: str, shape: Shape, indices: Array, axis: int = 0) -> Array:
    """Return the flat index, in data of `shape`, that each update of the scatter op `op` targets."""
    if op == "ScatterND":
        return np.asarray(_make_flat_indices(shape)[tuple(np.moveaxis(indices, -1, 0))])
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = indices
    return _make_flat_indices(shape)[tuple(coordinates)]


def _compute_scatter_elements(
    arithmetic: Arithmetic, data: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    """Compute ONNX's ScatterElements of `updates` into `data` along `axis`."""
    flat_indices = compute_flat_indices("ScatterElements", data.shape, indices.data, axis)
    return scatter_updates(arithmetic, data, flat_indices, updates[tuple(map(slice, indices.shape))], reduction)


def _compute_scatter_nd(
    arithmetic: Arithmetic, data: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    """Compute ONNX's ScatterND of `updates` into `data`."""
    flat_indices = compute_flat_indices("ScatterND", data.shape, indices.data)
    return scatter_updates(arithmetic, data, flat_indices, updates.reshape(*flat_indices.shape), reduction)


def _compute_col2im(
    arithmetic: Arithmetic, x: Value, image_shape: Value, block_shape: Value, **attrs: Sequence[int]
) -> Value:
    """Compute ONNX's Col2Im: add the column blocks `x` into an image of `image_shape`."""
    sizes, kernel = image_shape.data.tolist(), block_shape.data.tolist()
    shape = (x.shape[0], x.shape[1] // math.prod(kernel), *sizes)
    windows = SlidingWindows.from_attributes(sizes, kernel, **attrs)  # type: ignore[arg-type]
    flat_indices = windows.gather_patches(Value(arithmetic, _make_flat_indices(shape)), -1).data
    flat_indices = flat_indices.reshape(*shape[:2], -1, math.prod(kernel)).swapaxes(2, 3).reshape(x.shape)
    image = Value(arithmetic, np.zeros(shape, x.data.dtype))
    in_image_mask = flat_indices >= 0
    return scatter_updates(arithmetic, image, flat_indices[in_image_mask], x[in_image_mask], "add")


def _compute_max_unpool(
    arithmetic: Arithmetic,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    pads_to_output_shape: bool = False,
    **attrs: Any,
) -> Value:
    """Compute ONNX's MaxUnpool: scatter `x` into zeros at the flat `indices`.

    With `pads_to_output_shape`, the indices refer to the shape that the attributes give, as in ONNX's earlier
    tests, and the result is then padded to `output_shape`.
    """
    rank = x.ndim - 2
    strides = attrs.get("strides") or [1] * rank
    pads = np.reshape(attrs.get("pads") or [0] * 2 * rank, (2, -1))
    sizes = (np.array(x.shape[2:]) - 1) * strides + attrs["kernel_shape"] - pads.sum(0)
    if output_shape is None or pads_to_output_shape:
        shape = [*x.shape[:2], *sizes.tolist()]
    else:
        shape = output_shape.data.tolist()
    zeros = Value(arithmetic, np.zeros(shape))
    y = scatter_updates(arithmetic, zeros, _make_flat_indices(shape).ravel()[indices.data], x, "none")
    if output_shape is None:
        return y
    return y.pad([(0, int(output_length - n)) for output_length, n in zip(output_shape.data, shape, strict=True)])


def _make_index_preparer(get_axis_lengths: Callable[[Shape, Config], Any]) -> Callable[[list[Any], Config, str], None]:
    """Return a function of (inputs, config, domain) that makes a scatter op's generated inputs valid, in place.

    It wraps the indices into [−n, n), where n is `get_axis_lengths(data shape, config)`. For the "mul" reduction, it
    also maps float updates to 1 ± 1/8, so that their product stays in range.
    """

    def prepare_inputs(inputs: list[Any], config: Config, _: str) -> None:
        """Wrap the indices `inputs[1]` into [−n, n) and, for "mul", map float updates to 1 ± 1/8, in place."""
        axis_lengths = np.array(get_axis_lengths(inputs[0].shape, config))
        inputs[1] = inputs[1] % (2 * axis_lengths) - axis_lengths
        if config.attrs.get("reduction") == "mul" and inputs[2].dtype.kind != "i":
            inputs[2] = (1 + np.tanh(inputs[2].astype(float)) / 8).astype(inputs[2].dtype)

    return prepare_inputs


def _make_reduction_configs(*shapes: Shape, is_core: bool = False, **attrs: Any) -> list[Config]:
    """Return a scatter configuration with `shapes` for each reduction, or only for "add" if `is_core` is true."""
    reductions = ["add"] if is_core else ["add", "mul", "max", "min"]
    return [
        Config(
            shapes,
            attrs | {"reduction": reduction},
            is_core,
            types=("", "int64"),
            integers=False if reduction == "mul" else None,
        )
        for reduction in reductions
    ]


_DOMAINS = tuple(f"{values}; uniform(0, 9999); {values}" for values in ("normal(0, 1)", "uniform(0, 1)"))
_INTEGER_DOMAINS = ("uniform(-100, 100); uniform(0, 9999); uniform(-100, 100)",)
_ATTRIBUTE_CHOICES = {"reduction": tuple(_REDUCTIONS)}

OPS = [
    Op(
        "ScatterElements",
        _compute_scatter_elements,
        [
            *_make_reduction_configs([256], [1024], [1024], is_core=True),
            *_make_reduction_configs([4, 8], [4, 512], [4, 512], is_core=True, axis=1),
            *(
                config
                for axis in (0, 1, -1)
                for config in _make_reduction_configs([4, 4, 4], [4, 4, 4], [4, 4, 4], axis=axis)
            ),
            *_make_reduction_configs([5, 7], [9, 3], [9, 3]),
        ],
        _DOMAINS,
        integer_domains=_INTEGER_DOMAINS,
        prepare_inputs=_make_index_preparer(lambda shape, config: shape[config.attrs.get("axis", 0)]),
        index_inputs=(1,),
        attribute_choices=_ATTRIBUTE_CHOICES,
    ),
    Op(
        "ScatterND",
        _compute_scatter_nd,
        [
            *_make_reduction_configs([32, 8], [128, 1], [128, 8], is_core=True),
            *_make_reduction_configs([8, 8], [512, 1], [512, 8], is_core=True),
            *_make_reduction_configs([4, 4, 4], [9, 2], [9, 4]),
            *_make_reduction_configs([5, 7], [2, 17, 2], [2, 17]),
        ],
        _DOMAINS,
        integer_domains=_INTEGER_DOMAINS,
        prepare_inputs=_make_index_preparer(lambda shape, config: shape[: (config.shapes[1] or [1])[-1]]),
        index_inputs=(1,),
        attribute_choices=_ATTRIBUTE_CHOICES,
    ),
    Op("Scatter", _compute_scatter_elements, index_inputs=(1,)),
    Op("Col2Im", _compute_col2im, index_inputs=(1, 2)),
    Op(
        "MaxUnpool",
        _compute_max_unpool,
        variants=[
            define_spec_alternative(
                "padded",
                "a result that is padded to output_shape",
                partial(_compute_max_unpool, pads_to_output_shape=True),
            )
        ],
        index_inputs=(1, 2),
    ),
]
