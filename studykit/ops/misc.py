"""Ops of ONNX that have no function body, and too little arithmetic for a grid of their own."""

import numpy as np

from ..arithmetic import Arithmetic, Value, stack
from ..case import to_numpy_dtype
from ..errors import check_size
from .definition import Op, set_dtype


def _compute_range(arithmetic: Arithmetic, start: Value, limit: Value, delta: Value, **_: int) -> Value:
    """Compute ONNX's Range from `start` to `limit` in steps of `delta`.

    ONNX's text multiplies the step and its function body accumulates it. The bound covers the latter, which is worse.
    Raises InputError if the result exceeds the size limit.
    """
    span, step = limit.data.item() - start.data.item(), delta.data.item()
    count = max(-(-span // step) if start.is_integer else int(np.ceil(span / step)), 0)
    check_size("a tensor of the graph", [count])
    is_integral = start.is_integer or all(x.error_bound is None and x.data % 1 == 0 for x in (start, delta))
    y = Value(arithmetic, start.data.reshape(()) + np.arange(count, dtype=start.data.dtype) * delta.data.reshape(()))
    if is_integral and (start.is_integer or np.abs(y.data).max(initial=0) <= 2 / arithmetic.fmt.eps):
        return y
    rounding_bound = np.cumsum(np.abs(y.data)) * arithmetic.fmt.eps / 2
    error_bound = rounding_bound + start.error_terms[0] + np.arange(count) * delta.error_terms[0]
    return arithmetic.add_error_bound(y, error_bound)


def _compute_cumprod(arithmetic: Arithmetic, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    """Compute the cumulative product of `x` along `axis`, with ONNX's `exclusive` and `reverse` options."""
    axis_index = int(axis.data.item())
    direction_slice = slice(None, None, -1 if reverse else 1)
    rows = x.map_arrays(lambda array: np.moveaxis(array, axis_index, 0)[direction_slice])
    products = [Value(arithmetic, np.ones(rows.shape[1:], x.data.dtype))]
    for index in range(rows.shape[0]):
        products.append(products[-1] * rows[index] if index else rows[index])
    y = stack(products)[:-1] if exclusive else stack(products)[1:]
    return y.map_arrays(lambda array: np.moveaxis(array[direction_slice], 0, axis_index))


def _compute_determinant(arithmetic: Arithmetic, x: Value) -> Value:
    """Compute the determinant of each matrix in `x`, with the error of elimination with partial pivoting.

    Elimination gives the determinant of a nearby matrix, and each cofactor weights one entry's perturbation. The result
    is unspecified for a matrix with a non-finite or unbounded entry.
    """
    size, is_finite = x.shape[-1], np.isfinite(x.data).all((-2, -1))
    matrix = np.nan_to_num(x.data, posinf=0, neginf=0)
    left, singular_values, right = np.linalg.svd(matrix)
    other_singular_products = np.where(np.eye(size, dtype=bool), 1, singular_values[..., None, :]).prod(-1)
    cofactors = np.abs((left * other_singular_products[..., None, :]) @ right)
    # Each entry is rounded once in each step, at about the size of the largest in its column.
    entry_variances = size * (arithmetic.fmt.eps * np.abs(matrix).max(-2, keepdims=True)) ** 2 / 3 + x.error_terms[1]
    y = Value(arithmetic, np.asarray(np.linalg.det(matrix)))
    y = arithmetic.add_modelled_error(y, lambda _: np.sum(cofactors**2 * entry_variances, (-2, -1)))
    unspecified_mask = ~is_finite | np.any(np.isinf(x.error_terms[0] + matrix), (-2, -1))
    return arithmetic.mark_unspecified(arithmetic.round(y, arithmetic.internal_precision), unspecified_mask)


def _compute_mel_weight_matrix(arithmetic: Arithmetic, *inputs: Value, output_datatype: int) -> Value:
    """Compute ONNX's MelWeightMatrix: triangular filters whose corners are at integer frequency bins.

    The edges are evenly spaced in mels, with a step that ends one step below the upper frequency.
    """
    band_count, dft_length, sample_rate, low_hertz, high_hertz = (x.data.item() for x in inputs)
    low_mel, high_mel = (2595 * np.log10(1 + hertz / 700) for hertz in (low_hertz, high_hertz))
    mels = low_mel + np.arange(band_count + 2) * (high_mel - low_mel) / (band_count + 2)
    edges = ((dft_length + 1) * 700 * (10 ** (mels / 2595) - 1)) // sample_rate
    bins = np.arange(dft_length // 2 + 1)[:, None]
    start = edges[:-2]
    peak = edges[1:-1]
    end = edges[2:]
    rising = Value(arithmetic, np.maximum(bins - start, 0)) / np.maximum(peak - start, 1)
    falling = Value(arithmetic, np.maximum(end - bins, 0)) / np.maximum(end - peak, 1)
    slopes = arithmetic.where(Value(arithmetic, bins < peak), rising, falling)
    y = arithmetic.where(Value(arithmetic, bins == peak), 1.0, slopes)
    return set_dtype(y, to_numpy_dtype(output_datatype))


OPS = [
    Op("CumProd", _compute_cumprod, opset=26, index_inputs=(1,)),
    Op("Det", _compute_determinant),
    Op("MelWeightMatrix", _compute_mel_weight_matrix),
    Op("Range", _compute_range, index_inputs=(0, 1, 2)),
]
