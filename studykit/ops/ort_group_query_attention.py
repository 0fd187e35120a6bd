"""onnxruntime's GroupQueryAttention: its cache, rotary embedding and masks, arranged for `attention_core`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, concatenate
from ..formats import Array
from .attention import DOMAINS
from .attention_core import (
    UNBOUNDED,
    AttentionAlgorithm,
    AttentionProblem,
    compute_attention,
    make_attention_variants,
    make_implied_scale_getter,
    merge_heads,
    reshape_per_batch,
    split_heads,
)
from .definition import (
    FLAG_VALUES,
    Config,
    Formula,
    Op,
    Shape,
    define_faulty_variant,
    define_spec_alternative,
    round_to_float32,
    round_to_storage_dtype,
)
from .reductions import compute_mean
from .rotary import apply_rotary_embedding, prepare_rotary_tables
from .signature import MissingFormulaError

_DEFAULT_NORM_EPSILON = round_to_float32(1e-6)


def _normalize_heads(arithmetic: Arithmetic, x: Value, weight: Value | None, epsilon: float) -> Value:
    """Apply RMS normalization with `weight` to each head of `x`; return `x` if `weight` is None."""
    if weight is None:
        return x
    normalized = x / arithmetic.sqrt(compute_mean(arithmetic, arithmetic.square(x), (-1,)) + epsilon)
    return round_to_storage_dtype(arithmetic, normalized, arithmetic.dtype) * weight


def _build_kv_cache(arithmetic: Arithmetic, past: Value | None, new_tokens: Value, starts: Array, length: int) -> Value:
    """Return a cache of `length` positions: each batch entry's first `starts` of `past`, `new_tokens`, then zeros.

    Raises ValueError if one of `starts` is negative or exceeds the length of `past`, which is 0 for None.
    """
    batch_size, head_count, token_count, head_size = new_tokens.shape
    past_length = 0 if past is None else past.shape[2]
    if starts.max() > past_length or starts.min() < 0:
        raise ValueError(f"seqlens_k needs {starts.max()} past tokens, but the cache holds {past_length}")
    zero_token = Value(arithmetic, np.zeros((batch_size, head_count, 1, head_size)))
    candidates = concatenate([new_tokens, zero_token] if past is None else [past, new_tokens, zero_token], 2)
    positions = np.arange(length).reshape(1, 1, -1, 1)
    new_token_indices = np.minimum(past_length + positions - starts, past_length + token_count)
    source_indices = np.where(positions < starts, positions, new_token_indices)
    return candidates.map_arrays(lambda array: np.take_along_axis(array, source_indices, 2))


def _select_position_ids(position_ids: Array, positions: Array, is_prompt: bool, read_contiguously: bool) -> Array:
    """Return each token's rotary position. `positions` has the default ones, with shape (batch, sequence length).

    With `read_contiguously`, and at least one id per token, the tokens take the flattened `position_ids` in order, as
    on CUDA and, after the first prompt, on the CPU. Otherwise, if `is_prompt` (there are no past tokens), the result is
    `positions` plus the first id, as the schema says. Otherwise it is the leading ids of each row.
    """
    if read_contiguously and position_ids.size >= positions.size:
        return position_ids.ravel()[: positions.size].reshape(positions.shape)
    if is_prompt:
        return position_ids.flat[0] + positions
    return position_ids[..., : positions.shape[1]]


def _make_gqa_formula(
    algorithm: AttentionAlgorithm,
    ignores_past_positions: bool = False,
    reads_ids_contiguously: bool = False,
    ignores_ids: bool = False,
) -> Formula:
    """Return the formula of GroupQueryAttention, computed with `algorithm`.

    The flags change the rotary positions: `ignores_past_positions` starts them at 0, `reads_ids_contiguously`
    reads position_ids as CUDA does, and `ignores_ids` disregards position_ids.
    """

    def compute_outputs(
        arithmetic: Arithmetic,
        query: Value,
        key: Value | None,
        value: Value | None,
        past_key: Value | None,
        past_value: Value | None,
        seqlens_k: Value,
        total_sequence_length: Value,
        cos_cache: Value | None = None,
        sin_cache: Value | None = None,
        position_ids: Value | None = None,
        attention_bias: Value | None = None,
        head_sink: Value | None = None,
        k_scale: Value | None = None,
        v_scale: Value | None = None,
        q_norm_weight: Value | None = None,
        k_norm_weight: Value | None = None,
        *,
        num_heads: int,
        kv_num_heads: int,
        scale: float = 0.0,
        softcap: float = 0.0,
        causal: int = 1,
        local_window_size: int = UNBOUNDED,
        do_rotary: int = 0,
        rotary_interleaved: int = 0,
        smooth_softmax: int = 0,
        qk_output: int = 0,
        qk_norm_epsilon: float = _DEFAULT_NORM_EPSILON,
        sliding_window_cache: int = 0,
        k_quant_type: str = "NONE",
        v_quant_type: str = "NONE",
    ) -> list[Value]:
        """Return GroupQueryAttention's output and its updated key and value caches.

        Positions beyond an entry's length are marked as padding. Without `key` or `value`, `query` packs Q, K and V.
        Raises MissingFormulaError for `k_scale`, `v_scale`, `sliding_window_cache` or `qk_output`, or if the numbers of
        new keys and queries differ.
        """
        if k_scale is not None or v_scale is not None or sliding_window_cache or qk_output:
            raise MissingFormulaError("GroupQueryAttention with a quantized or sliding cache, or with qk_output")
        if key is None or value is None:
            packed = split_heads(query, num_heads + 2 * kv_num_heads)
            q = packed[:, :num_heads]
            k = packed[:, num_heads:-kv_num_heads]
            v = packed[:, -kv_num_heads:]
        else:
            q = split_heads(query, num_heads)
            k = split_heads(key, kv_num_heads)
            v = split_heads(value, kv_num_heads)
        query_count, lengths = q.shape[2], reshape_per_batch(seqlens_k.data) + 1
        if k.shape[2] != query_count:
            raise MissingFormulaError("GroupQueryAttention with another number of keys than of queries")
        is_prompt = query_count == total_sequence_length.data.item()  # then shorter entries are padded at their end
        starts = np.zeros_like(lengths) if is_prompt else np.maximum(lengths - query_count, 0)
        positions = starts[:, 0, 0] + np.arange(query_count)

        q = _normalize_heads(arithmetic, q, q_norm_weight, qk_norm_epsilon)
        k = _normalize_heads(arithmetic, k, k_norm_weight, qk_norm_epsilon)
        if do_rotary and cos_cache is not None and sin_cache is not None:
            rotary_positions = positions - starts[:, 0, 0] if ignores_past_positions else positions
            if position_ids is not None and not ignores_ids:
                rotary_positions = _select_position_ids(position_ids.data, positions, is_prompt, reads_ids_contiguously)
            q, k = (
                apply_rotary_embedding(
                    arithmetic, x, cos_cache[rotary_positions], sin_cache[rotary_positions], rotary_interleaved
                )
                for x in (q, k)
            )

        cache_length = max(total_sequence_length.data.item(), 0 if past_key is None else past_key.shape[2])
        keys = _build_kv_cache(arithmetic, past_key, k, starts, cache_length)
        values = _build_kv_cache(arithmetic, past_value, v, starts, cache_length)
        used_length = min(int(lengths.max()), cache_length)
        sink = arithmetic.to_value(0.0) if smooth_softmax == 1 else None
        problem = AttentionProblem(
            round_to_storage_dtype(arithmetic, q, arithmetic.dtype),
            round_to_storage_dtype(arithmetic, keys[:, :, :used_length], arithmetic.dtype),
            values[:, :, :used_length],
            arithmetic.dtype,
            scale=scale or None,
            softcap=softcap,
            bias=None if attention_bias is None else attention_bias[..., :used_length],
            visible_mask=np.arange(used_length) < lengths,
            query_offset=starts,
            left_window_size=local_window_size - 1 if local_window_size > 0 else UNBOUNDED,
            right_window_size=0 if causal else UNBOUNDED,
            sink=sink if head_sink is None else head_sink.reshape(-1, 1, 1),
        )
        y = compute_attention(arithmetic, problem, algorithm).y
        y = arithmetic.mark_padding(y, positions[:, None, :, None] >= lengths)
        unused_mask = np.arange(cache_length)[:, None] >= lengths
        return [
            merge_heads(y),
            arithmetic.mark_padding(keys, unused_mask),
            arithmetic.mark_padding(values, unused_mask),
        ]

    return compute_outputs


def _get_gqa_head_size(shapes: Sequence[Shape], attrs: dict[str, Any]) -> int:
    """Return the head size of a GroupQueryAttention node with these input `shapes`, packed or not."""
    return int(shapes[0][-1] // (attrs["num_heads"] + (0 if shapes[1] else 2 * attrs["kv_num_heads"])))


def _make_gqa_config(
    new_token_count: int,
    total_lengths: Sequence[int],
    cache_length: int = 0,
    head_size: int = 16,
    *,
    is_packed: bool = False,
    is_core: bool = False,
    extra_shapes: Sequence[Shape | None] = (),
    **attrs: Any,
) -> Config:
    """Return a GroupQueryAttention configuration that appends `new_token_count` tokens to each batch entry.

    `total_lengths` are the entries' lengths afterwards, `cache_length` is the length of the past cache (0 for
    none), and `extra_shapes` are the shapes of the inputs from cos_cache on.
    """
    batch_size, attrs = len(total_lengths), {"num_heads": 4, "kv_num_heads": 2} | attrs
    q_width, kv_width = attrs["num_heads"] * head_size, attrs["kv_num_heads"] * head_size
    token_shapes: list[Shape | None]
    if is_packed:
        token_shapes = [[batch_size, new_token_count, q_width + 2 * kv_width], None, None]
    else:
        token_shapes = [[batch_size, new_token_count, width] for width in (q_width, kv_width, kv_width)]
    past_shape = [batch_size, attrs["kv_num_heads"], cache_length, head_size] if cache_length else None
    attrs |= {"seqlens_k": [length - 1 for length in total_lengths], "total_sequence_length": max(total_lengths)}
    return Config([*token_shapes, past_shape, past_shape, None, None, *extra_shapes], attrs, core=is_core, outputs=3)


def _get_gqa_required_attributes(shapes: Sequence[Any]) -> dict[str, Any]:
    """Return the `seqlens_k` and `total_sequence_length` that fit GroupQueryAttention's input `shapes`."""
    batch_size, new_token_count, _ = shapes[0]
    total_length = new_token_count + (shapes[3][2] if len(shapes) > 3 else 0)
    return {"seqlens_k": [total_length - 1] * batch_size, "total_sequence_length": total_length}


def _prepare_gqa_inputs(inputs: list[Any], config: Config, _: str) -> None:
    """Replace the generated rotary tables in `inputs` with valid cosines and sines, if `config` uses them."""
    if config.attrs.get("do_rotary"):
        prepare_rotary_tables(inputs, 7)


_ROTARY_TABLE_SHAPES = [[64, 8]] * 2

OPS = [
    Op(
        "com.microsoft.GroupQueryAttention",
        _make_gqa_formula(AttentionAlgorithm()),
        [
            _make_gqa_config(16, [16], is_core=True),
            _make_gqa_config(1, [256, 256], 255, 64, is_core=True),
            *(_make_gqa_config(token_count, [token_count]) for token_count in (1, 2, 7, 17, 40)),
            *(_make_gqa_config(4, [4, 4], kv_num_heads=kv_head_count) for kv_head_count in (1, 4)),
            *(_make_gqa_config(3, [3], head_size=size) for size in (8, 24, 128)),
            *(_make_gqa_config(token_count, [6 + token_count], 6) for token_count in (1, 3)),
            _make_gqa_config(5, [5, 3]),
            _make_gqa_config(1, [7, 4], 6),
            _make_gqa_config(1, [5, 7], 12),
            _make_gqa_config(5, [5], is_packed=True),
            _make_gqa_config(5, [5], scale=0.1),
            _make_gqa_config(5, [5], softcap=1.5),
            _make_gqa_config(5, [5], smooth_softmax=1),
            _make_gqa_config(9, [9], local_window_size=3),
            _make_gqa_config(1, [9], 8, local_window_size=3),
            *(
                _make_gqa_config(
                    token_count,
                    [token_count + past_length],
                    past_length,
                    extra_shapes=_ROTARY_TABLE_SHAPES,
                    is_packed=packed,
                    do_rotary=1,
                    rotary_interleaved=flag,
                )
                for token_count, past_length, packed in ((5, 0, False), (1, 6, False), (3, 6, True))
                for flag in FLAG_VALUES
            ),
            _make_gqa_config(5, [5], head_size=32, extra_shapes=_ROTARY_TABLE_SHAPES, do_rotary=1),
            _make_gqa_config(5, [5], extra_shapes=[None, None, None, [1, 4, 5, 5]]),
            _make_gqa_config(5, [5], extra_shapes=[None, None, None, None, [4]]),
        ],
        DOMAINS,
        [
            *make_attention_variants(_make_gqa_formula),
            define_spec_alternative(
                "contiguous ids",
                "rotary positions read contiguously from position_ids",
                _make_gqa_formula(AttentionAlgorithm(), reads_ids_contiguously=True),
            ),
            define_faulty_variant(
                "position ids",
                "rotary positions that ignore position_ids",
                _make_gqa_formula(AttentionAlgorithm(), ignores_ids=True),
            ),
            define_faulty_variant(
                "positions",
                "rotary positions that ignore the past",
                _make_gqa_formula(AttentionAlgorithm(), ignores_past_positions=True),
            ),
        ],
        prepare_inputs=_prepare_gqa_inputs,
        required_attributes=_get_gqa_required_attributes,
        is_matrix_product=True,
        index_inputs=(5, 6, 9),
        attribute_choices={"rotary_interleaved": FLAG_VALUES, "causal": FLAG_VALUES},
        implied_attributes=make_implied_scale_getter(_get_gqa_head_size),
    ),
]
