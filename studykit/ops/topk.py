"""TopK, ArgMax and ArgMin. Where scores are within rounding of each other, any of them may be chosen."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..arithmetic.ranking import RankedTensor, Ranking
from ..formats import Array
from .definition import Formula, set_dtype


def _argsort_scores(scores: Array, sign: int) -> Array:
    """Return each row's indices by descending score if `sign` is positive, otherwise by ascending score.

    The sort is stable, and a NaN ranks first.
    """
    if scores.dtype.kind != "f":
        return np.argsort(~scores if sign > 0 else scores, -1, stable=True)  # ~ reverses and never overflows
    return np.argsort(np.where(np.isnan(scores), -np.inf, -sign * scores), -1, stable=True)


def _select_top(
    arithmetic: Arithmetic, x: Value, axis: int, count: int, sign: int, is_sorted: bool
) -> tuple[Value, Value]:
    """Return the `count` largest (`sign` +1) or smallest (−1) elements of `x` along `axis`, and their indices.

    Both are unspecified in a row with a NaN, and everywhere if `is_sorted`, TopK's `sorted` attribute, is false. An
    index is also unspecified where the error intervals of adjacent ranks overlap. Raises ValueError if `count` is
    negative or exceeds the axis length.
    """
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"it chooses {count} of {x.shape[axis]} elements")
    other_lengths = [length for i, length in enumerate(x.shape) if i != axis]
    rows = x.map_arrays(lambda array: np.moveaxis(array, axis, -1).reshape(int(np.prod(other_lengths)), x.shape[axis]))
    order = _argsort_scores(rows.data, sign)[:, :count]
    scores = Value(arithmetic, np.take_along_axis(rows.data, order, -1))
    indices = Value(arithmetic, order)
    if rows.error_bound is not None or not is_sorted:
        scores, indices = _add_ranking_uncertainty(arithmetic, rows, scores, indices, sign, is_sorted)
    has_nan = (rows.data != rows.data).any(-1, keepdims=True)  # ONNX does not say where a NaN ranks
    if has_nan.any():
        scores = arithmetic.mark_unspecified(scores, has_nan)
        indices = arithmetic.mark_unspecified(indices, has_nan)

    def restore_axes(array: Array) -> Array:
        """Reshape `array` from one row per selection back to the input's axis order."""
        return np.moveaxis(array.reshape(*other_lengths, count), -1, axis)

    return scores.rearrange_elements(restore_axes), set_dtype(indices.rearrange_elements(restore_axes), np.int64)


def _add_ranking_uncertainty(
    arithmetic: Arithmetic, rows: Value, scores: Value, indices: Value, sign: int, is_sorted: bool
) -> tuple[Value, Value]:
    """Return the selected `scores` and `indices` with the uncertainty that the error bounds of `rows` imply.

    If `is_sorted`, each score's bound covers any value that its rank may have, and an index is unspecified where the
    error intervals of adjacent ranks overlap. Otherwise all scores and indices are unspecified. The indices, and
    unsorted scores, get the ranks' intervals in their `ranked` field. `sign` is +1 if the largest were selected, and −1
    if the smallest.
    """
    count = scores.shape[-1]
    error = rows.error_terms[0]
    signed_scores = sign * rows.data.astype(np.float64)
    low, high = signed_scores - error, signed_scores + error
    # The k-th best computed score lies between the k-th best lower and upper interval ends.
    sorted_low, sorted_high = -np.sort(-low, -1), -np.sort(-high, -1)
    rank_low, rank_high = sorted_low[:, :count], sorted_high[:, :count]
    ranking = Ranking(low, high, rank_low, rank_high, sign, is_sorted)
    flat_indices = np.arange(scores.data.size).reshape(scores.shape)
    ranked_indices = RankedTensor(ranking, flat_indices, holds_indices=True)
    if not is_sorted:
        full_mask = np.ones(scores.shape, bool)
        ranked_scores = RankedTensor(ranking, flat_indices, holds_indices=False)
        scores = replace(arithmetic.mark_unspecified(scores, full_mask), ranked=ranked_scores)
        return scores, replace(arithmetic.mark_unspecified(indices, full_mask), ranked=ranked_indices)
    selected_scores = sign * scores.data.astype(np.float64)
    max_deviation = np.maximum(selected_scores - rank_low, rank_high - selected_scores)
    score_bound = np.nan_to_num(max_deviation, nan=0, posinf=np.inf)
    # A rank is ambiguous if its interval overlaps that of the previous or next rank.
    overlaps_next = np.pad(sorted_high[:, 1:] >= sorted_low[:, :-1], [(0, 0), (1, 1)])
    ambiguous_mask = (overlaps_next[:, :count] | overlaps_next[:, 1 : count + 1]) & (score_bound > 0)
    indices = replace(arithmetic.mark_unspecified(indices, ambiguous_mask), ranked=ranked_indices)
    return arithmetic.add_error_bound(scores, score_bound), indices


def compute_top_k(
    arithmetic: Arithmetic, x: Value, count: Value | None = None, *, axis: int = -1, **attrs: Any
) -> tuple[Value, Value]:
    """Return ONNX's TopK values and indices of `x` along `axis`. Before opset 10, `k` is an attribute."""
    k = attrs["k"] if count is None else int(count.data.item())
    return _select_top(arithmetic, x, axis, k, 1 if attrs.get("largest", 1) else -1, bool(attrs.get("sorted", 1)))


def make_arg_extremum_formula(sign: int) -> Formula:
    """Return the formula of ArgMax if `sign` is +1, or of ArgMin if it is −1."""

    def compute_output(
        arithmetic: Arithmetic, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        """Return the index of the extremum of `x` along `axis`; of ties, the last if `select_last_index` is set."""
        _, index = _select_top(arithmetic, x, axis, 1, sign, is_sorted=True)
        if select_last_index:
            extremum = np.take_along_axis(x.data, index.data, axis)
            last_index = x.shape[axis] - 1 - np.flip(x.data == extremum, axis).argmax(axis, keepdims=True)
            index = replace(index, data=last_index)
        return set_dtype(index if keepdims else index.rearrange_elements(lambda array: array.squeeze(axis)), np.int64)

    return compute_output
