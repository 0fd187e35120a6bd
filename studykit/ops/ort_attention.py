"""onnxruntime's MultiHeadAttention and Attention: their heads, caches and masks, arranged for `attention_core`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, concatenate, stack
from ..formats import Array, round_to_dtype, widen_array
from .attention import DOMAINS
from .attention_core import (
    CAUSAL_END_FAULT,
    UNBOUNDED,
    AttentionAlgorithm,
    AttentionProblem,
    QueryAlignment,
    compute_attention,
    make_attention_variants,
    make_implied_scale_getter,
    merge_heads,
    reshape_per_batch,
    split_heads,
)
from .definition import (
    FLAG_VALUES,
    AlgorithmVariant,
    Config,
    Formula,
    Op,
    Shape,
    define_faulty_variant,
    define_spec_alternative,
    round_to_storage_dtype,
    set_dtype,
)
from .signature import MissingFormulaError

_DEFAULT_MASK_FILTER_VALUE = -10000.0  # added to the score of a masked key


def _decode_key_mask(mask: Array, batch_size: int, query_count: int, key_count: int) -> Array:
    """Return a boolean mask of the keys to attend to, broadcastable to the scores.

    A `mask` of rank 1 holds each batch entry's end index, optionally followed by each entry's start index. One of rank
    2 or 3 is positive at the keys to attend to. Raises MissingFormulaError for any other length at rank 1, which means
    cumulative lengths, or for a rank above 3.
    """
    if mask.ndim == 1:
        if mask.size not in (batch_size, 2 * batch_size):
            raise MissingFormulaError("a mask of cumulative lengths")
        ends = reshape_per_batch(mask[:batch_size])
        starts = reshape_per_batch(mask[batch_size:]) if mask.size > batch_size else 0
        return (np.arange(key_count) < ends) & (np.arange(key_count) >= starts)
    if mask.ndim > 3:
        raise MissingFormulaError("an attention mask of rank 4")
    return mask.reshape(mask.shape[0], 1, query_count if mask.ndim == 3 else 1, -1) > 0


def _make_problem(
    arithmetic: Arithmetic,
    qkv: Sequence[Value],
    scale: float,
    bias: Value | None,
    past_length: int,
    unidirectional: int,
) -> AttentionProblem:
    """Return the attention problem for `qkv`, rounded to the tensor's type as kernels store them.

    `past_length` is the number of keys from a cache. `unidirectional` applies a causal mask, which aligns the last
    query with the last key or, if there are more queries than new keys, the first query with the first new key. A
    `scale` of 0 means 1 / sqrt(head size).
    """
    q, k, v = (round_to_storage_dtype(arithmetic, x, arithmetic.dtype) for x in qkv)
    offset = max(past_length, k.shape[2] - q.shape[2])
    return AttentionProblem(
        q,
        k,
        v,
        arithmetic.dtype,
        scale or None,
        bias=bias,
        query_offset=offset,
        right_window_size=0 if unidirectional else UNBOUNDED,
    )


def _apply_key_mask(
    arithmetic: Arithmetic, problem: AttentionProblem, mask: Value | None, filter_value: float
) -> AttentionProblem:
    """Return `problem` with `filter_value` added to the bias of each key that `mask` excludes.

    Returns `problem` unchanged if `mask` is None.
    """
    batch_size, _, query_count, _ = problem.q.shape
    if mask is None:
        return problem
    visible_mask = _decode_key_mask(mask.data, batch_size, query_count, problem.k.shape[2])
    mask_bias = Value(arithmetic, np.where(visible_mask, 0, filter_value))
    return replace(problem, bias=mask_bias if problem.bias is None else problem.bias + mask_bias)


def _make_multi_head_formula(algorithm: AttentionAlgorithm, aligns_only_last_query: bool = False) -> Formula:
    """Return the formula of MultiHeadAttention, computed with `algorithm`.

    `aligns_only_last_query` is the fault of aligning only the last query with the last key.
    """

    def compute_outputs(
        arithmetic: Arithmetic,
        query: Value,
        key: Value | None = None,
        value: Value | None = None,
        bias: Value | None = None,
        key_padding_mask: Value | None = None,
        attention_bias: Value | None = None,
        past_key: Value | None = None,
        past_value: Value | None = None,
        *,
        num_heads: int,
        scale: float = 0.0,
        mask_filter_value: float = _DEFAULT_MASK_FILTER_VALUE,
        unidirectional: int = 0,
    ) -> list[Value]:
        """Return MultiHeadAttention's output and its present key and value.

        Without `key`, `query` packs Q, K and V; without `value`, `key` packs K and V. If `key` has rank 4, `bias`
        applies only to the query.
        """
        is_kv_projected = key is not None and key.ndim == 4  # keys and values from a cache have their bias already
        if key is None:
            q, k, v = (query[:, :, :, qkv_index].transpose(0, 2, 1, 3) for qkv_index in range(3))
        elif value is None:
            q = split_heads(query, num_heads)
            k, v = (key[:, :, :, kv_index].transpose(0, 2, 1, 3) for kv_index in range(2))
        else:
            q, k, v = (x if x.ndim == 4 else split_heads(x, num_heads) for x in (query, key, value))
        if bias is not None:
            hidden_size = num_heads * q.shape[-1]
            bias_parts = (
                part.reshape(num_heads, 1, -1)
                for part in (bias[:hidden_size], bias[hidden_size : 2 * hidden_size], bias[2 * hidden_size :])
            )
            biased_qkv = [x + part for x, part in zip((q, k, v), bias_parts, strict=True)]
            q, k, v = (biased_qkv[0], k, v) if is_kv_projected else biased_qkv
        offset = 0
        if past_key is not None and past_value is not None:
            offset = past_key.shape[2]
            k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
        problem = _make_problem(arithmetic, (q, k, v), scale, attention_bias, offset, unidirectional)
        if aligns_only_last_query:
            is_last_query = np.arange(q.shape[2])[:, None] == q.shape[2] - 1
            problem = replace(problem, query_offset=np.where(is_last_query, problem.query_offset, offset))
        problem = _apply_key_mask(arithmetic, problem, key_padding_mask, mask_filter_value)
        return [
            merge_heads(compute_attention(arithmetic, problem, algorithm).y),
            set_dtype(k, arithmetic.dtype),
            set_dtype(v, arithmetic.dtype),
        ]

    return compute_outputs


def _make_multi_head_variants() -> list[AlgorithmVariant]:
    """Return MultiHeadAttention's variants: those of `make_attention_variants`, with two changes to causal masks.

    Aligning the mask with the last key is accepted instead of faulty, since CUDA does so with more queries than new
    keys. Aligning only the last query that way is added as a fault.
    """
    last_key_formula = _make_multi_head_formula(AttentionAlgorithm(alignment=QueryAlignment.LAST_KEYS))
    mixed_formula = _make_multi_head_formula(AttentionAlgorithm(), aligns_only_last_query=True)
    common_variants = make_attention_variants(_make_multi_head_formula)
    return [
        *(variant for variant in common_variants if variant.name != CAUSAL_END_FAULT),
        define_spec_alternative(
            "last key alignment", "a causal mask that is aligned with the last key", last_key_formula
        ),
        define_faulty_variant(
            "causal mixed", "a causal mask that aligns only the last query with the last key", mixed_formula
        ),
    ]


def _make_projected_attention_formula(algorithm: AttentionAlgorithm) -> Formula:
    """Return the formula of com.microsoft.Attention, which includes the QKV projection, using `algorithm`."""

    def compute_outputs(
        arithmetic: Arithmetic,
        input: Value,
        weights: Value,
        bias: Value | None = None,
        mask_index: Value | None = None,
        past: Value | None = None,
        attention_bias: Value | None = None,
        *,
        num_heads: int,
        scale: float = 0.0,
        mask_filter_value: float = _DEFAULT_MASK_FILTER_VALUE,
        unidirectional: int = 0,
        qkv_hidden_sizes: Sequence[int] = (),
        do_rotary: int = 0,
        past_present_share_buffer: int = 0,
    ) -> list[Value]:
        """Project `input` to Q, K and V; return the attention output and, if requested, the present cache.

        Raises MissingFormulaError if `do_rotary` or `past_present_share_buffer` is set.
        """
        if do_rotary or past_present_share_buffer:
            raise MissingFormulaError("com.microsoft.Attention with a rotary embedding or a shared buffer")
        hidden_size = qkv_hidden_sizes[0] if qkv_hidden_sizes else weights.shape[1] // 3
        projected = arithmetic.dot(input, weights, bias)
        projections = (
            projected[..., :hidden_size],
            projected[..., hidden_size : 2 * hidden_size],
            projected[..., 2 * hidden_size :],
        )
        q, k, v = (split_heads(projection, num_heads) for projection in projections)
        offset = 0
        if past is not None:
            offset = past.shape[3]
            k, v = concatenate([past[0], k], 2), concatenate([past[1], v], 2)
        problem = _make_problem(arithmetic, (q, k, v), scale, attention_bias, offset, unidirectional)
        problem = _apply_key_mask(arithmetic, problem, mask_index, mask_filter_value)
        y = compute_attention(arithmetic, problem, algorithm).y
        return [merge_heads(y), stack([k, v])] if arithmetic.output_count > 1 else [merge_heads(y)]

    return compute_outputs


def _get_multi_head_size(shapes: Sequence[Shape], attrs: dict[str, Any]) -> int:
    """Return the head size of a MultiHeadAttention node with these input `shapes`."""
    return int(shapes[0][-1] // (attrs["num_heads"] if len(shapes[0]) == 3 else 1))


def _get_projected_head_size(shapes: Sequence[Shape], attrs: dict[str, Any]) -> int:
    """Return the query head size of a com.microsoft.Attention node with these input `shapes`."""
    query_hidden_size = (attrs.get("qkv_hidden_sizes") or [shapes[1][1] // 3])[0]
    return int(query_hidden_size // attrs["num_heads"])


def _prepare_projection_weights(inputs: list[Any], *_: Any) -> None:
    """Divide the weights, `inputs[1]`, by sqrt(fan-in) in place, so that they preserve scale as trained ones do."""
    inputs[1] = round_to_dtype(widen_array(inputs[1]) / np.sqrt(len(inputs[1])), inputs[1].dtype)


def _make_multi_head_config(
    query_count: int,
    key_count: int,
    *extra_shapes: Shape | None,
    head_size: int = 8,
    is_core: bool = False,
    **attrs: Any,
) -> Config:
    """Return a MultiHeadAttention configuration with two heads; `extra_shapes` are the inputs after the value."""
    shapes = [[2, count, 2 * head_size] for count in (query_count, key_count, key_count)]
    return Config(
        [*shapes, *extra_shapes], {"num_heads": 2} | attrs, core=is_core, outputs=3 if len(extra_shapes) > 3 else 0
    )


def _make_projected_attention_config(
    token_count: int, *extra_shapes: Shape | None, hidden_size: int = 16, is_core: bool = False, **attrs: Any
) -> Config:
    """Return a com.microsoft.Attention configuration; `extra_shapes` are the inputs after the bias.

    Without `extra_shapes`, the weights and the bias are initializers.
    """
    projection_width = sum(attrs.get("qkv_hidden_sizes", [hidden_size] * 3))
    shapes = [[2, token_count, hidden_size], [hidden_size, projection_width], [projection_width], *extra_shapes]
    return Config(
        shapes,
        {"num_heads": 2} | attrs,
        core=is_core,
        constant=not extra_shapes,
        outputs=2 if any(extra_shapes[1:2]) else 0,
    )


_PADDING_MASK = [[1, 1, 1, 1, 0], [0, 1, 1, 0, 1]]

OPS = [
    Op(
        "com.microsoft.MultiHeadAttention",
        _make_multi_head_formula(AttentionAlgorithm()),
        [
            _make_multi_head_config(16, 16, head_size=16, is_core=True),
            _make_multi_head_config(4, 256, head_size=64, is_core=True),
            *(_make_multi_head_config(3, keys) for keys in (1, 2, 7, 17, 65)),
            *(_make_multi_head_config(3, 5, head_size=size) for size in (1, 3, 4, 17)),
            _make_multi_head_config(40, 40, head_size=32),
            _make_multi_head_config(3, 5, [48]),
            _make_multi_head_config(3, 5, scale=0.2),
            *(_make_multi_head_config(query_count, keys, unidirectional=1) for query_count, keys in ((5, 5), (1, 7))),
            *(_make_multi_head_config(3, 5, key_padding_mask=mask) for mask in ([5, 3], _PADDING_MASK)),
            *(_make_multi_head_config(3, 5, None, None, bias) for bias in ([2, 2, 3, 5], [1, 1, 3, 5])),
            *(
                _make_multi_head_config(n, n, None, None, None, *[[2, 2, 6, 8]] * 2, unidirectional=flag)
                for n in (1, 3)
                for flag in FLAG_VALUES
            ),
            Config([[2, 3, 16], [2, 2, 5, 8], [2, 2, 5, 8]], {"num_heads": 2}),
            Config([[2, 3, 16], [2, 5, 16], [2, 5, 24]], {"num_heads": 2}),
        ],
        DOMAINS,
        _make_multi_head_variants(),
        is_matrix_product=True,
        index_inputs=(4,),
        attribute_choices={"unidirectional": FLAG_VALUES},
        implied_attributes=make_implied_scale_getter(_get_multi_head_size),
    ),
    Op(
        "com.microsoft.Attention",
        _make_projected_attention_formula(AttentionAlgorithm()),
        [
            _make_projected_attention_config(16, is_core=True),
            _make_projected_attention_config(32, hidden_size=128, is_core=True),
            *(_make_projected_attention_config(tokens) for tokens in (1, 2, 7, 17)),
            _make_projected_attention_config(5, scale=0.2),
            _make_projected_attention_config(5, unidirectional=1),
            _make_projected_attention_config(5, qkv_hidden_sizes=[16, 16, 24]),
            *(_make_projected_attention_config(5, mask_index=mask) for mask in ([5, 3], [5, 4, 0, 1], _PADDING_MASK)),
            _make_projected_attention_config(5, None, None, [2, 2, 5, 5]),
            *(_make_projected_attention_config(tokens, None, [2, 2, 2, 6, 8], unidirectional=1) for tokens in (1, 3)),
        ],
        ("normal(0, 1)", "normal(0, 3); normal(0, 1)"),
        make_attention_variants(_make_projected_attention_formula),
        prepare_inputs=_prepare_projection_weights,
        is_matrix_product=True,
        index_inputs=(3,),
        attribute_choices={"unidirectional": FLAG_VALUES},
        implied_attributes=make_implied_scale_getter(_get_projected_head_size),
    ),
]
