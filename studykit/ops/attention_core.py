"""Scaled dot-product attention: the computation shared by all attention ops, and the algorithms of kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, concatenate, stack
from ..formats import Array, get_float_format
from .definition import (
    AlgorithmVariant,
    Formula,
    Shape,
    define_accepted_variant,
    define_faulty_variant,
    define_spec_alternative,
    round_to_storage_dtype,
)

_KEY_BLOCK_SIZE = 64  # the number of keys that a flash kernel processes in one step
_MAX_KEY_BLOCKS = 16  # simulated per row; longer rows get longer blocks, whose sums err more than the omitted rescaling
_ABSORBING_MASK_MAGNITUDE = 1e30  # a larger mask value absorbs the score entirely, in any format that can represent it
# A score with a larger error bound can take all the weight, unless it is as far below the maximum.
_MAX_SCORE_ERROR = 200.0
_MAX_SCORE_COUNT = 2**21  # in memory at once
_BLOCK_SCORE_COUNT = 2**17  # per block of queries, so that a block fits the CPU cache
CAUSAL_END_FAULT = "causal end"  # the name of the variant that aligns the causal mask with the last key
UNBOUNDED = -1


class QueryAlignment(Enum):
    """The key position with which the first query is aligned."""

    AS_SPECIFIED = "as given"
    FIRST_KEY = "first key"
    LAST_KEYS = "last keys"


@dataclass(frozen=True)
class AttentionProblem:
    """The inputs of one attention node.

    Tensors are batch × heads × positions × head size, and masks broadcast to the scores.
    """

    q: Value
    k: Value
    v: Value
    dtype: np.dtype
    scale: float | None = None  # None means 1 / sqrt(head size)
    softcap: float = 0.0  # 0 or a negative value disables it
    bias: Value | None = None
    visible_mask: Any = True  # true for the keys that a query may attend to
    query_offset: Any = 0  # the position of the first query
    left_window_size: int = UNBOUNDED  # the number of keys before its own position that a query attends to
    right_window_size: int = UNBOUNDED  # the number of keys after it; 0 is causal
    sink: Value | None = None  # a score that joins the softmax, but has no value
    softmax_dtype: np.dtype | None = None


@dataclass(frozen=True)
class AttentionResult:
    """The attention output `y`, the scores after each stage, and a function that computes the softmax weights."""

    y: Value
    scaled_scores: Value
    capped_scores: Value
    masked_scores: Value
    compute_weights: Callable[[], Value]


SoftmaxProduct = Callable[[Arithmetic, AttentionProblem, Value], Value]  # from the masked scores to the result


def _compute_row_max(scores: Value, sink: Value | None) -> Array:
    """Return the maximum of each row of `scores` and of `sink`, if any; −∞ for an empty row."""
    row_max = scores.data.max(-1, keepdims=True, initial=-np.inf)
    return row_max if sink is None else np.maximum(row_max, sink.data)


def _make_softmax_shift(arithmetic: Arithmetic, row_max: Array) -> Value:
    """Return the value to subtract from the scores before exp: `row_max`, or 0 where it is not finite."""
    return Value(arithmetic, np.where(np.isfinite(row_max), row_max, 0))


def _compute_denominator(arithmetic: Arithmetic, exponentials: Value, sink: Value | None, shift: Value) -> Value:
    """Sum each row of `exponentials`, and add exp(`sink` − `shift`) if there is a sink."""
    denominator = arithmetic.sum(exponentials, -1)
    return denominator if sink is None else denominator + arithmetic.exp(sink - shift)


def _normalize_rows(arithmetic: Arithmetic, x: Value, denominator: Value) -> Value:
    """Divide `x` by `denominator`, using 1 where that is 0, so that a fully masked row gives zeros."""
    return x / arithmetic.where(Value(arithmetic, denominator.data == 0), 1.0, denominator)


def _compute_weights(arithmetic: Arithmetic, problem: AttentionProblem, scores: Value) -> Value:
    """Compute the softmax of `scores`, rounding each step to `problem.softmax_dtype` if that is set."""

    def round_to_softmax_dtype(x: Value) -> Value:
        """Round `x` to `problem.softmax_dtype`, or return it unchanged if that is None."""
        return x if problem.softmax_dtype is None else round_to_storage_dtype(arithmetic, x, problem.softmax_dtype)

    shift = _make_softmax_shift(arithmetic, _compute_row_max(scores, problem.sink))
    exponentials = round_to_softmax_dtype(arithmetic.exp(round_to_softmax_dtype(scores - shift)))
    denominator = round_to_softmax_dtype(_compute_denominator(arithmetic, exponentials, problem.sink, shift))
    return round_to_softmax_dtype(_normalize_rows(arithmetic, exponentials, denominator))


def _multiply_then_normalize(arithmetic: Arithmetic, problem: AttentionProblem, scores: Value) -> Value:
    """Compute softmax(`scores`)·V, dividing by the softmax denominator after the matrix product.

    If `problem.softmax_dtype` is set, the weights are normalized first, in that type.
    """
    if problem.softmax_dtype is not None:
        return arithmetic.dot(_compute_weights(arithmetic, problem, scores), problem.v)
    shift = _make_softmax_shift(arithmetic, _compute_row_max(scores, problem.sink))
    exponentials = arithmetic.exp(scores - shift)
    weighted_sum = arithmetic.dot(exponentials, problem.v)
    denominator = _compute_denominator(arithmetic, exponentials, problem.sink, shift)
    return _normalize_rows(arithmetic, weighted_sum, denominator)


def _normalize_then_multiply(arithmetic: Arithmetic, problem: AttentionProblem, scores: Value) -> Value:
    """Compute softmax(`scores`)·V, with the weights normalized and rounded to the tensor's type first."""
    weights = round_to_storage_dtype(arithmetic, _compute_weights(arithmetic, problem, scores), problem.dtype)
    return arithmetic.dot(weights, problem.v)


def _split_key_blocks(key_count: int) -> Iterator[slice]:
    """Return slices that divide `key_count` keys into at most `_MAX_KEY_BLOCKS` consecutive blocks.

    Every block but the last has at least `_KEY_BLOCK_SIZE` keys. A `key_count` of 0 gives one empty block.
    """
    block_size = max(_KEY_BLOCK_SIZE, math.ceil(key_count / _MAX_KEY_BLOCKS))
    return (slice(start, start + block_size) for start in range(0, max(key_count, 1), block_size))


def _compute_flash_attention(arithmetic: Arithmetic, problem: AttentionProblem, scores: Value) -> Value:
    """Compute softmax(`scores`)·V in one pass over key blocks, rescaling the accumulators at each new maximum.

    Each block's exponentials are rounded to `problem.dtype` before the product.
    """
    row_max = _compute_row_max(scores[..., :0], problem.sink)
    denominator = _compute_denominator(
        arithmetic, scores[..., :0], problem.sink, _make_softmax_shift(arithmetic, row_max)
    )
    result = arithmetic.to_value(0.0)
    for block in _split_key_blocks(scores.shape[-1]):
        previous_max = row_max
        row_max = np.maximum(row_max, _compute_row_max(scores[..., block], None))
        shift = _make_softmax_shift(arithmetic, row_max)
        rescale_factor = arithmetic.exp(Value(arithmetic, previous_max) - shift)
        factor = arithmetic.where(Value(arithmetic, previous_max == row_max), 1.0, rescale_factor)
        exponentials = arithmetic.exp(scores[..., block] - shift)
        denominator = denominator * factor + arithmetic.sum(exponentials, -1)
        weights = round_to_storage_dtype(arithmetic, exponentials, problem.dtype)
        result = arithmetic.dot(weights, problem.v[:, :, block], result * factor)
    return _normalize_rows(arithmetic, result, denominator)


def _compute_split_key_attention(arithmetic: Arithmetic, problem: AttentionProblem, scores: Value) -> Value:
    """Compute softmax(`scores`)·V for each key block separately, and return a weighted sum of the results.

    The weights are the softmax of the blocks' log-sum-exps. Each block's exponentials and result are rounded to
    `problem.dtype`.
    """
    results, log_sum_exps = [], []
    for block in _split_key_blocks(scores.shape[-1]):
        shift = _make_softmax_shift(arithmetic, _compute_row_max(scores[..., block], None))
        exponentials = arithmetic.exp(scores[..., block] - shift)
        denominator = arithmetic.sum(exponentials, -1)
        block_weights = round_to_storage_dtype(arithmetic, exponentials, problem.dtype)
        block_result = _normalize_rows(arithmetic, arithmetic.dot(block_weights, problem.v[:, :, block]), denominator)
        results.append(round_to_storage_dtype(arithmetic, block_result, problem.dtype))
        is_fully_masked = Value(arithmetic, denominator.data == 0)
        log_sum_exp = arithmetic.where(is_fully_masked, -np.inf, arithmetic.log(denominator) + shift)
        log_sum_exps.append(log_sum_exp[..., 0])
    weights = _compute_weights(arithmetic, replace(problem, softmax_dtype=None), stack(log_sum_exps, -1))
    return arithmetic.dot(weights[..., None, :], stack(results, -2))[..., 0, :]


@dataclass(frozen=True)
class AttentionAlgorithm:
    """How a kernel computes attention. The first three fields are correct choices, and the others are faults."""

    softmax_product: SoftmaxProduct = _multiply_then_normalize
    rounds_each_step: bool = False  # every tensor of ONNX's function body is rounded to the inputs' type
    masks_at_lowest_value: bool = False  # a mask equal to the type's lowest value excludes a key, as −∞ does
    tiles_heads: bool = False
    dropped_key: int | None = None
    scale_power: float | None = None  # the scale is the head size to this power
    alignment: QueryAlignment = QueryAlignment.AS_SPECIFIED
    causal_shift: int = 0  # added to the right edge of the window
    window_widening: int = 0  # added to the left window size
    caps_after_mask: bool = False
    ignores_mask: bool = False


def compute_attention(
    arithmetic: Arithmetic, problem: AttentionProblem, algorithm: AttentionAlgorithm, with_scores: bool = False
) -> AttentionResult:
    """Return the attention output and the intermediate scores of `problem`, computed with `algorithm`.

    Unless `with_scores` is true, a problem with more than `_MAX_SCORE_COUNT` scores is computed in blocks of queries.
    The result's `y` is then complete, but its scores and weights are those of the last block.
    """
    problem = _repeat_kv_heads(problem, algorithm)
    visible_mask = _compute_visible_mask(problem, algorithm)
    batch_size, head_count, query_count = problem.q.shape[:3]
    key_count = problem.k.shape[2]
    if with_scores or batch_size * head_count * query_count * key_count <= _MAX_SCORE_COUNT:
        return _compute_attention_block(arithmetic, problem, algorithm, visible_mask)
    queries_per_block, results = max(_BLOCK_SCORE_COUNT // key_count, 1), []
    block_starts = product(range(batch_size), range(head_count), range(0, query_count, queries_per_block))
    for batch_index, head, first_query in block_starts:
        block = (
            slice(batch_index, batch_index + 1),
            slice(head, head + 1),
            slice(first_query, first_query + queries_per_block),
        )
        slice_block = partial(_slice_score_block, block)
        bias, sink = (None if x is None else x.map_arrays(slice_block) for x in (problem.bias, problem.sink))
        block_problem = replace(
            problem, q=problem.q[block], k=problem.k[block[:2]], v=problem.v[block[:2]], bias=bias, sink=sink
        )
        block_result = _compute_attention_block(arithmetic, block_problem, algorithm, slice_block(visible_mask))
        results.append(block_result.y)
    y = concatenate(results, 2).reshape(batch_size, head_count, query_count, problem.v.shape[-1])
    return replace(block_result, y=y)


def _slice_score_block(block: tuple[slice, ...], array: Array) -> Array:
    """Return the slice of `array` that broadcasts to `block` of the scores."""
    array = array.reshape((1,) * (4 - array.ndim) + array.shape)
    slices = [axis_slice if length > 1 else slice(None) for axis_slice, length in zip(block, array.shape, strict=False)]
    return array[tuple(slices)]


def _compute_attention_block(
    arithmetic: Arithmetic, problem: AttentionProblem, algorithm: AttentionAlgorithm, visible_mask: Array
) -> AttentionResult:
    """Return the attention output of `problem` over the keys in `visible_mask`, with the scores of each stage.

    The stages are the scaled Q·Kᵀ, the softcap, and the bias and mask. An output row is unspecified if it has a NaN or
    +∞ score, or if a key that it excludes has a non-finite element in V.
    """

    def round_intermediate(x: Value) -> Value:
        """Round `x` to the tensor's type if `algorithm` rounds each step."""
        return round_to_storage_dtype(arithmetic, x, problem.dtype) if algorithm.rounds_each_step else x

    def apply_softcap(x: Value) -> Value:
        """Compute softcap·tanh(x / softcap), or return `x` if the softcap is disabled."""
        if problem.softcap > 0:
            tanh = arithmetic.call("tanh", round_intermediate(x / problem.softcap))
            return round_intermediate(problem.softcap * round_intermediate(tanh))
        return x

    problem, unspecified_mask = _zero_masked_nonfinite_values(arithmetic, problem, visible_mask)
    scale = problem.q.shape[-1] ** -0.5 if problem.scale is None else problem.scale
    scale = scale if algorithm.scale_power is None else problem.q.shape[-1] ** algorithm.scale_power
    transposed_keys = problem.k.transpose(0, 1, 3, 2)
    if algorithm.rounds_each_step:
        sqrt_scale = round_intermediate(arithmetic.to_value(math.sqrt(abs(scale))))
        scaled_queries = round_intermediate(problem.q * sqrt_scale)
        scaled_keys = round_intermediate(transposed_keys * (sqrt_scale if scale >= 0 else -sqrt_scale))
        scaled_scores = round_intermediate(arithmetic.dot(scaled_queries, scaled_keys))
    else:
        scaled_scores = arithmetic.dot(problem.q, transposed_keys) * scale
    scores = capped_scores = scaled_scores if algorithm.caps_after_mask else apply_softcap(scaled_scores)
    if problem.bias is not None and not algorithm.ignores_mask:
        huge_bias_mask = np.abs(problem.bias.data) >= _ABSORBING_MASK_MAGNITUDE
        absorbed_mask = huge_bias_mask & (scores.data + problem.bias.data == problem.bias.data)
        biased_scores = round_intermediate(scores + problem.bias)
        scores = arithmetic.where(Value(arithmetic, absorbed_mask), problem.bias, biased_scores)
    scores = arithmetic.where(Value(arithmetic, np.broadcast_to(visible_mask, scaled_scores.shape)), scores, -np.inf)
    scores = apply_softcap(scores) if algorithm.caps_after_mask else scores
    if problem.softmax_dtype is not None:
        scores = round_to_storage_dtype(arithmetic, scores, problem.softmax_dtype)
    elif algorithm.rounds_each_step:
        problem = replace(problem, softmax_dtype=problem.dtype)
    unspecified_mask = unspecified_mask | ~(scores.data < np.inf).all(-1, keepdims=True)  # as in Softmax
    y = algorithm.softmax_product(arithmetic, problem, scores.without_error())
    y = _propagate_score_errors(arithmetic, problem, scores, y)
    y = arithmetic.mark_unspecified(y, unspecified_mask)
    return AttentionResult(
        y,
        scaled_scores,
        capped_scores,
        scores,
        lambda: arithmetic.mark_unspecified(_compute_weights(arithmetic, problem, scores), unspecified_mask),
    )


def _propagate_score_errors(arithmetic: Arithmetic, problem: AttentionProblem, scores: Value, y: Value) -> Value:
    """Return the attention output `y` with the error that it inherits from `scores` added.

    An error δ in a key's score changes the result by about weight·δ·(value − result). So a key that has all the
    weight changes nothing, which separate bounds on the numerator and the denominator would miss. Returns `y` unchanged
    if `scores` has no error terms. A row with an unbounded score is unspecified.
    """
    if scores.error_bound is None or scores.error_variance is None:
        return y
    score_bound = np.where(scores.data > -np.inf, scores.error_bound, 0)
    exact_arithmetic = Arithmetic()
    exact_problem = replace(
        problem, sink=problem.sink and Value(exact_arithmetic, problem.sink.data), softmax_dtype=None
    )
    weights = _compute_weights(exact_arithmetic, exact_problem, Value(exact_arithmetic, scores.data)).data
    weight_change = np.minimum(weights * np.expm1(np.minimum(score_bound, _MAX_SCORE_ERROR)), 1)
    variance_weights = np.where(score_bound > 0, (weight_change / score_bound) ** 2 * scores.error_variance, 0)

    def compute_variance() -> Array:
        """Return the output's error variance: the sum over keys of `variance_weights`·(value − result)².

        Non-finite values count as 0.
        """
        values = np.nan_to_num(problem.v.data, posinf=0, neginf=0)
        # The mean is subtracted to avoid cancellation in the squares.
        value_mean = values.mean(2, keepdims=True) if values.shape[2] else 0
        values, result = values - value_mean, y.data - value_mean
        variance = (
            variance_weights @ values**2
            - 2 * result * (variance_weights @ values)
            + result**2 * variance_weights.sum(-1, keepdims=True)
        )
        return np.maximum(variance, 0)

    # Whatever the weights are, the result is a mean of the values, or of them and a zero.
    min_value = problem.v.data.min(2, keepdims=True, initial=0)
    max_value = problem.v.data.max(2, keepdims=True, initial=0)
    max_deviation = np.maximum(max_value - y.data, y.data - min_value)
    negligible_mask = scores.data + score_bound < _compute_row_max(scores, problem.sink) - _MAX_SCORE_ERROR
    uncertain_scores = (score_bound > _MAX_SCORE_ERROR) & ~negligible_mask
    uncertain_rows = np.any(uncertain_scores, axis=-1, keepdims=True)
    y = arithmetic.add_error_variance(y, compute_variance, max_error=np.where(uncertain_rows, 0, max_deviation))
    y = arithmetic.add_error_bound(y, np.where(uncertain_rows, max_deviation, 0))
    return arithmetic.mark_unspecified(y, (score_bound == np.inf).any(-1, keepdims=True))


def _repeat_kv_heads(problem: AttentionProblem, algorithm: AttentionAlgorithm) -> AttentionProblem:
    """Return `problem` with its key and value heads repeated to match the number of query heads.

    Two heads repeat as 0, 0, 1, 1, or as 0, 1, 0, 1 with the fault `algorithm.tiles_heads`. Raises ValueError if their
    count does not divide that of the query heads.
    """
    head_count, kv_head_count = problem.q.shape[1], problem.k.shape[1]
    if head_count % kv_head_count:
        raise ValueError(f"{head_count} heads of queries cannot share {kv_head_count} heads of keys")
    if head_count == kv_head_count:
        return problem
    if algorithm.tiles_heads:
        kv_head_indices = np.arange(head_count) % kv_head_count
    else:
        kv_head_indices = np.arange(head_count) // (head_count // kv_head_count)
    return replace(problem, k=problem.k[:, kv_head_indices], v=problem.v[:, kv_head_indices])


def _compute_visible_mask(problem: AttentionProblem, algorithm: AttentionAlgorithm) -> Array:
    """Return a mask, broadcastable to the scores, of the keys that each query attends to under `algorithm`."""
    query_count, key_count = problem.q.shape[2], problem.k.shape[2]
    offset = {
        QueryAlignment.AS_SPECIFIED: problem.query_offset,
        QueryAlignment.FIRST_KEY: 0,
        QueryAlignment.LAST_KEYS: key_count - query_count,
    }[algorithm.alignment]
    key_distance = np.arange(key_count) - (np.arange(query_count)[:, None] + offset)
    visible_mask = np.ones((1, 1, 1, key_count), bool) & (problem.visible_mask | algorithm.ignores_mask)
    if algorithm.masks_at_lowest_value and problem.bias is not None:
        visible_mask = visible_mask & (problem.bias.data > -get_float_format(problem.dtype).max_finite)
    if problem.right_window_size != UNBOUNDED:
        visible_mask = visible_mask & (key_distance <= problem.right_window_size + algorithm.causal_shift)
    if problem.left_window_size != UNBOUNDED:
        visible_mask = visible_mask & (-key_distance <= problem.left_window_size + algorithm.window_widening)
    if algorithm.dropped_key is not None and key_count > 1:
        visible_mask = visible_mask & (np.arange(key_count) != algorithm.dropped_key % key_count)
    return visible_mask


def _zero_masked_nonfinite_values(
    arithmetic: Arithmetic, problem: AttentionProblem, visible_mask: Array
) -> tuple[AttentionProblem, Any]:
    """Zero the non-finite elements of `problem.v` at keys that no query attends to; return (problem, row mask).

    The row mask is true for each query that excludes a key with a non-finite value, and is False if V is all finite.
    Such a row is unspecified, because it is corrupted only in kernels that multiply the value by a zero weight.
    """
    finite_mask = np.isfinite(problem.v.data)
    if finite_mask.all():
        return problem, False
    never_visible_mask = ~np.expand_dims(visible_mask.any(2), -1)
    unspecified_mask = (~np.expand_dims(finite_mask.all(-1), 2) & ~visible_mask).any(-1, keepdims=True)
    values = arithmetic.where(Value(arithmetic, ~finite_mask & never_visible_mask), 0.0, problem.v)
    return replace(problem, v=values), unspecified_mask


def split_heads(x: Value, head_count: int) -> Value:
    """Reshape `x` from batch × positions × (heads · head size) to batch × heads × positions × head size.

    Raises ValueError if `head_count` is 0 or does not divide the last axis.
    """
    if not head_count or x.shape[-1] % head_count:
        raise ValueError(f"a last axis of {x.shape[-1]} cannot be split into {head_count} heads")
    return x.reshape(*x.shape[:2], head_count, x.shape[-1] // head_count).transpose(0, 2, 1, 3)


def merge_heads(x: Value) -> Value:
    """Reshape `x` from batch × heads × positions × head size to batch × positions × (heads · head size)."""
    batch_size, head_count, position_count, head_size = x.shape
    return x.rearrange_elements(
        lambda array: array.transpose(0, 2, 1, 3).reshape(batch_size, position_count, head_count * head_size)
    )


def reshape_per_batch(numbers: Array) -> Array:
    """Return `numbers`, one per batch entry, as int64 in a shape that broadcasts to the scores."""
    return numbers.astype(np.int64).reshape(-1, 1, 1, 1)


def make_implied_scale_getter(get_head_size: Callable[[Sequence[Shape], dict[str, Any]], int]) -> Any:
    """Return a function of (shapes, attrs) that returns a dictionary with the effective `scale` attribute.

    That is `attrs["scale"]` or, if it is 0, 1 / sqrt(`get_head_size(shapes, attrs)`).
    """
    return lambda shapes, attrs: {"scale": attrs["scale"] or get_head_size(shapes, attrs) ** -0.5}


def make_attention_variants(make_formula: Callable[[AttentionAlgorithm], Formula]) -> Sequence[AlgorithmVariant]:
    """Return the accepted and faulty variants of an op whose formula is `make_formula(AttentionAlgorithm())`."""
    correct_algorithms = [
        (
            "probabilities",
            "the form with probabilities in the tensor's type",
            AttentionAlgorithm(_normalize_then_multiply),
        ),
        (
            "flash",
            "a flash kernel's running softmax, with probabilities in the tensor's type",
            AttentionAlgorithm(_compute_flash_attention),
        ),
        (
            "split keys",
            "the form that splits the keys, and weighs the parts' results",
            AttentionAlgorithm(_compute_split_key_attention),
        ),
        (
            "staged",
            "ONNX's function body, with each step in the tensor's type",
            AttentionAlgorithm(_normalize_then_multiply, rounds_each_step=True),
        ),
    ]
    faulty_algorithms = [
        ("last key", "attention that drops its last key", AttentionAlgorithm(dropped_key=-1)),
        ("first key", "attention that drops its first key", AttentionAlgorithm(dropped_key=0)),
        (
            "tiled heads",
            "key and value heads that are tiled instead of interleaved",
            AttentionAlgorithm(tiles_heads=True),
        ),
        ("no scale", "attention with a scale of 1", AttentionAlgorithm(scale_power=0)),
        ("scale squared", "attention with a scale of one over the head size", AttentionAlgorithm(scale_power=-1)),
        (
            "causal start",
            "a causal mask that starts at the first key, whatever the past",
            AttentionAlgorithm(alignment=QueryAlignment.FIRST_KEY),
        ),
        (
            CAUSAL_END_FAULT,
            "a causal mask that is aligned with the last key",
            AttentionAlgorithm(alignment=QueryAlignment.LAST_KEYS),
        ),
        ("causal late", "a causal offset that is one too large", AttentionAlgorithm(causal_shift=1)),
        ("causal early", "a causal offset that is one too small", AttentionAlgorithm(causal_shift=-1)),
        ("wide window", "a window that is one key too wide", AttentionAlgorithm(window_widening=1)),
        ("narrow window", "a window that is one key too narrow", AttentionAlgorithm(window_widening=-1)),
        ("softcap last", "a softcap that is applied after the mask", AttentionAlgorithm(caps_after_mask=True)),
        ("no mask", "attention with its mask ignored", AttentionAlgorithm(ignores_mask=True)),
    ]
    return [
        *(
            define_accepted_variant(name, description, make_formula(algorithm))
            for name, description, algorithm in correct_algorithms
        ),
        define_spec_alternative(
            "lowest",
            "zeros in the rows that the lowest number masks",
            make_formula(AttentionAlgorithm(masks_at_lowest_value=True)),
        ),
        *(
            define_faulty_variant(
                name,
                description,
                make_formula(algorithm),
                is_tile_local=not algorithm.tiles_heads and algorithm.alignment is QueryAlignment.AS_SPECIFIED,
            )
            for name, description, algorithm in faulty_algorithms
        ),
    ]
