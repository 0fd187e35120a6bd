"""Matrix products."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..formats import FORMATS
from . import tiling_rules
from .definition import VECTOR_TAIL_LENGTHS, Op, add_initializer_configs, make_config, make_core_config
from .tiling_rules import NodeLayout, Tile, Window

DOMAINS = ("uniform(-1, 1)", "uniform(0, 1)", "normal(0, 1)", "special; uniform(-1, 1)")


def compute_matmul(arithmetic: Arithmetic, a: Value, b: Value) -> Value:
    """Compute `a` @ `b` by numpy's rules: a vector gets an axis for the product, which is then removed."""
    product = arithmetic.dot(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    product = product if b.ndim > 1 else product[..., 0]
    if a.ndim > 1:
        return product
    return product[..., 0, :] if b.ndim > 1 else product[..., 0]


def make_matmul_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the tile that computes the output `window` of a MatMul, with the full reduction axis."""
    a, b = layout.shapes
    batch_ranges = list(window)
    columns = [batch_ranges.pop()] if len(b) > 1 else []
    rows = [batch_ranges.pop()] if len(a) > 1 else []
    reduction_range = range(a[-1])
    left_window = (*tiling_rules.broadcast_window(a[:-2], tuple(batch_ranges)), *rows, reduction_range)
    right_window = (*tiling_rules.broadcast_window(b[:-2], tuple(batch_ranges)), reduction_range, *columns)
    return Tile([left_window, right_window], window)


def make_quantized_matmul_tile(
    layout: NodeLayout, window: Window, right_index: int, right_parameter_indices: Collection[int]
) -> Tile:
    """Return the tile that computes the output `window` of a quantized matrix product.

    `right_index` is the input index of the second operand, and `right_parameter_indices` those of its scale and
    zero point. If any parameter is neither a scalar nor per column, the tile is the whole node.
    """
    operand_shapes = [layout.shapes[0], layout.shapes[right_index]]
    per_column_indices = {
        input_index
        for input_index in right_parameter_indices
        if layout.shapes[input_index : input_index + 1] == [operand_shapes[1][-1:]] and len(operand_shapes[1]) > 1
    }
    other_shapes = [
        shape
        for input_index, shape in enumerate(layout.shapes)
        if input_index not in (0, right_index, *per_column_indices)
    ]
    if any(math.prod(shape) > 1 for shape in other_shapes):
        return tiling_rules.make_full_tile(layout, window)
    inputs = [
        window[-1:] if input_index in per_column_indices else tiling_rules.make_full_window(shape)
        for input_index, shape in enumerate(layout.shapes)
    ]
    inputs[0], inputs[right_index] = make_matmul_tile(replace(layout, shapes=operand_shapes), window).inputs
    return Tile(inputs, window)


def infer_gemm_shape(layout: NodeLayout) -> tiling_rules.Shape:
    """Return the output shape of the Gemm that `layout` describes."""
    a, b = layout.shapes[:2]
    return a[1 if layout.attrs.get("transA") else 0], b[0 if layout.attrs.get("transB") else 1]


def make_gemm_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the tile that computes the output `window` of a Gemm, with the full reduction axis.

    If the first input is not a matrix, the tile is the whole node.
    """
    a, _, *bias_shapes = layout.shapes
    if len(a) != 2:
        return tiling_rules.make_full_tile(layout, window)
    rows, columns = window
    reduction_range = range(a[0] if layout.attrs.get("transA") else a[1])
    left_window = (reduction_range, rows) if layout.attrs.get("transA") else (rows, reduction_range)
    right_window = (columns, reduction_range) if layout.attrs.get("transB") else (reduction_range, columns)
    bias_windows = [tiling_rules.broadcast_window(shape, window) for shape in bias_shapes]
    return Tile([left_window, right_window, *bias_windows], window)


def _scale_integer_gemm(arithmetic: Arithmetic, product: Value, c: Value | None, alpha: float, beta: float) -> Value:
    """Compute `alpha`·`product` + `beta`·`c` for integer tensors and fractional factors, truncated toward zero.

    ONNX does not specify the rounding, so the error bound lets each term round up or down. The result is unspecified
    where it overflows, is too large to be exact in float64, or `product` has a nonzero error bound.
    """
    terms = [alpha * product.data, 0.0 if c is None else beta * c.data]
    low = np.floor(terms[0]) + np.floor(terms[1])
    high = np.ceil(terms[0]) + np.ceil(terms[1])
    exact = np.trunc(terms[0] + terms[1])
    error_bound = np.maximum(high - exact, exact - low)
    y = arithmetic.add_error_bound(Value(arithmetic, exact.astype(product.data.dtype)), error_bound)
    y.result_range = low, high
    unspecified_mask = (product.error_terms[0] > 0) | (np.abs(exact) >= 2 / FORMATS["float64"].eps)
    return arithmetic.mark_unspecified(arithmetic.mark_integer_overflow(y, exact), unspecified_mask)


def _compute_gemm(
    arithmetic: Arithmetic, a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, **flags: int
) -> Value:
    """Compute `alpha`·A·B + `beta`·C, transposing `a` and `b` as `transA` and `transB` in `flags` specify.

    `c` is ignored if `beta` is 0. For integers with a fractional `alpha` or `beta`, each term may round either way.
    """
    a, b = (
        x.map_arrays(lambda array: array.mT) if flags.get(flag) and x.ndim > 1 else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    output_shape = (*a.shape[:-1], b.shape[1])
    a = a if a.ndim > 1 else a[None]
    if a.is_integer and (alpha % 1 or beta % 1):
        return _scale_integer_gemm(arithmetic, arithmetic.dot(a, b).reshape(*output_shape), c, alpha, beta)
    if a.is_integer:
        alpha, beta = (np.int64(factor).astype(a.data.dtype)[()] for factor in (alpha, beta))
    if c is not None and beta != 0 and c.ndim and c.data.size == c.shape[-1]:
        c = arithmetic.broadcast_along_axis("C", c, output_shape, -1)
    bias = None
    if c is not None and beta != 0:
        bias = c if beta == 1 else beta * c
    if alpha == 1:
        return arithmetic.dot_with_bias(a, b, bias).reshape(*output_shape)
    if arithmetic.may_round_operands or (
        arithmetic.operand_formats
        and arithmetic.arithmetic_model.matrix_units
        and arithmetic.internal_precision == "float32"
    ):
        scaled = alpha * arithmetic.dot(a, b)  # a matrix unit takes the operands unscaled
        return (scaled if bias is None else arithmetic.add_bias(scaled, bias)).reshape(*output_shape)
    # Scaling each term errs at least as much as scaling their sum.
    return arithmetic.dot_with_bias(alpha * a, b, bias).reshape(*output_shape)


OPS = [
    Op(
        "MatMul",
        compute_matmul,
        [
            *add_initializer_configs(
                *(make_core_config([16, k], [k, 16]) for k in (16, 256)), make_core_config([8, 4096], [4096, 8])
            ),
            *(make_config([3, k], [k, 5]) for k in (0, *VECTOR_TAIL_LENGTHS)),
            *(make_config([n, 8], [8, n]) for n in (1, 2, 4, 7, 8, 17)),
            *add_initializer_configs(make_config([2, 3, 4, 5], [5, 6]), make_config([2, 4, 4], [2, 4, 4])),
            make_config([2, 1, 4, 5], [3, 5, 6]),
            make_config([2, 1, 3, 4, 5], [1, 2, 1, 5, 6]),
            make_config([7], [7, 3]),
            make_config([3, 7], [7]),
            make_config([7], [7]),
        ],
        DOMAINS,
        integer_domains=("uniform(-100, 100)", "wide; uniform(-1, 1)"),
        tiling=make_matmul_tile,
        is_matrix_product=True,
    ),
    Op(
        "Gemm",
        _compute_gemm,
        [
            *add_initializer_configs(*(make_core_config([16, k], [k, 16], [16]) for k in (15, 255))),
            *(make_config([3, k], [k, 5]) for k in VECTOR_TAIL_LENGTHS),
            *(make_config([8, 8], [8, 8], [8], transA=a, transB=b) for a in (0, 1) for b in (0, 1)),
            *(make_config([5, 9], [9, 4], c, alpha=0.3, beta=-1.7) for c in ([], [4], [5, 1], [5, 4])),
            *add_initializer_configs(make_config([9, 5], [4, 9], [1, 4], transA=1, transB=1, beta=0.0)),
        ],
        DOMAINS,
        integer_domains=(),
        tiling=make_gemm_tile,
        is_matrix_product=True,
    ),
]
