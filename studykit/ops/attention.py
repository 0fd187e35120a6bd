"""ONNX's Attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, concatenate
from ..case import to_numpy_dtype
from . import tiling_rules
from .attention_core import (
    UNBOUNDED,
    AttentionAlgorithm,
    AttentionProblem,
    compute_attention,
    make_attention_variants,
    merge_heads,
    reshape_per_batch,
    split_heads,
)
from .definition import FLAG_VALUES, Config, Formula, Op, Shape, make_config, make_core_config, set_dtype
from .tiling_rules import NodeLayout, Tile, Window

# The index of a tile's first query among the node's queries.
_FIRST_QUERY = f"{tiling_rules.TILE_ATTRIBUTE_PREFIX}first_query"
_OUTPUT_COUNT_WITHOUT_SCORES = 3
DOMAINS = ("normal(0, 1)", "normal(0, 3); normal(0, 3); normal(0, 1)", "uniform(0, 1)")


def _make_attention_formula(algorithm: AttentionAlgorithm) -> Formula:
    """Return the formula of ONNX's Attention, computed with `algorithm`."""

    def compute_outputs(
        arithmetic: Arithmetic,
        q: Value,
        k: Value,
        v: Value,
        mask: Value | None = None,
        past_key: Value | None = None,
        past_value: Value | None = None,
        lengths: Value | None = None,
        **attrs: Any,
    ) -> list[Value]:
        """Return the attention output, the present key and value and, if requested, the scores or softmax weights.

        `lengths` is each batch entry's number of valid keys; it is ignored if `past_key` and `past_value` are given. A
        boolean `mask` selects keys, and any other is added to the scores. Keys beyond its last axis are excluded.
        """
        dtype, value_dtype, has_merged_heads = q.dtype, v.dtype, q.ndim == 3
        if has_merged_heads:
            q = split_heads(q, attrs.get("q_num_heads", 0))
            k, v = (split_heads(x, attrs.get("kv_num_heads", 0)) for x in (k, v))
        offset: Any = 0
        visible_mask: Any = True
        if past_key is not None and past_value is not None:
            offset = past_key.shape[2]
            k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
        elif lengths is not None:
            offset = reshape_per_batch(lengths.data) - q.shape[2]
            visible_mask = np.arange(k.shape[2]) < reshape_per_batch(lengths.data)
        bias = None
        if mask is not None:
            pad_widths = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])]
            if mask.data.dtype == bool:
                visible_mask = visible_mask & mask.pad(pad_widths, False).data
            else:
                bias = arithmetic.to_float(mask).pad(pad_widths, -np.inf)
                visible_mask = visible_mask & (bias.data != -np.inf)
        problem = AttentionProblem(
            q,
            k,
            v,
            dtype,
            scale=attrs.get("scale"),
            softcap=attrs["softcap"],
            bias=bias,
            visible_mask=visible_mask,
            query_offset=offset + attrs.get(_FIRST_QUERY, 0),
            left_window_size=attrs.get("left_window_size", UNBOUNDED),
            right_window_size=0 if attrs["is_causal"] else attrs.get("right_window_size", UNBOUNDED),
            softmax_dtype=to_numpy_dtype(attrs["softmax_precision"]) if attrs.get("softmax_precision") else None,
        )
        attention = compute_attention(
            arithmetic, problem, algorithm, with_scores=arithmetic.output_count > _OUTPUT_COUNT_WITHOUT_SCORES
        )
        results = [
            merge_heads(attention.y) if has_merged_heads else attention.y,
            set_dtype(k, dtype),
            set_dtype(v, value_dtype),
        ]
        if arithmetic.output_count > len(results):
            mode = attrs["qk_matmul_output_mode"]
            stage_scores = (attention.scaled_scores, attention.capped_scores, attention.masked_scores)
            results.append(attention.compute_weights() if mode == 3 else stage_scores[mode])
        return results

    return compute_outputs


def _get_implied_attributes(shapes: Sequence[Shape], attrs: dict[str, Any]) -> dict[str, float]:
    """Return the effective `scale`: the attribute in `attrs`, or else 1 / sqrt(head size)."""
    head_size = shapes[0][-1] // (attrs["q_num_heads"] if len(shapes[0]) == 3 else 1)
    return {"scale": attrs.get("scale", head_size**-0.5)}


def _make_attention_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the tile that computes the output `window` of an Attention node.

    For rank-4 inputs, `window` is widened to all query heads that share a key head. The last axis is never split, nor
    is the query axis if the node has the input `nonpad_kv_seqlen`.
    """
    q, k, *_ = layout.shapes
    query_axis = len(q) - 2
    window = tiling_rules.widen_window(window, layout.output_shape, [-1])
    if any(layout.shapes[6:]):  # with key lengths, the number of queries determines their positions
        window = tiling_rules.widen_window(window, layout.output_shape, [query_axis])
    query_heads = range(layout.attrs.get("q_num_heads", 1))
    kv_heads = range(layout.attrs.get("kv_num_heads", 1))
    if len(q) == 4:
        group_size = q[1] // k[1]
        kv_heads = range(window[1].start // group_size, -(-window[1].stop // group_size))
        query_heads = range(kv_heads.start * group_size, kv_heads.stop * group_size)
        window = (window[0], query_heads, *window[2:])

    def get_input_window(input_index: int, shape: tuple[int, ...]) -> Window:
        """Return the window that the tile needs of the input at `input_index`, which has `shape`."""
        if not shape:
            return ()
        if input_index == 0:
            return (*window[:-1], range(shape[-1]))
        if input_index == 3:
            return tiling_rules.broadcast_window(shape, (window[0], query_heads, window[query_axis], range(shape[-1])))
        if len(shape) == 4:
            return (window[0], kv_heads, *tiling_rules.make_full_window(shape[2:]))
        return (window[0], *tiling_rules.make_full_window(shape[1:]))

    tile_attrs = {_FIRST_QUERY: layout.attrs.get(_FIRST_QUERY, 0) + window[query_axis].start}
    input_windows = [get_input_window(input_index, shape) for input_index, shape in enumerate(layout.shapes)]
    return Tile(input_windows, window, tile_attrs)


def _compute_score_workspace(layout: NodeLayout) -> tiling_rules.WorkspaceSize:
    """Return the workspace size of an Attention node: the number of scores that it computes."""
    q, k, *other_shapes = layout.shapes
    past_length = other_shapes[2][2] if other_shapes[2:3] and other_shapes[2] else 0
    head_count = q[1] if len(q) == 4 else layout.attrs["q_num_heads"]
    return tiling_rules.WorkspaceSize(computed_count=q[0] * head_count * q[-2] * (k[-2] + past_length))


def make_qkv_shapes(
    head_count: int, query_count: int, key_count: int, head_size: int, kv_head_count: int = 0, batch_size: int = 1
) -> list[Shape | None]:
    """Return the shapes of Q, K and V. A `kv_head_count` of 0 means `head_count`."""
    return [
        [batch_size, head_count, query_count, head_size],
        *[[batch_size, kv_head_count or head_count, key_count, head_size]] * 2,
    ]


def _make_masked_config(mask_shape: Shape, mask_dtype: str = "", **attrs: Any) -> Config:
    """Return an Attention configuration with a mask of `mask_shape`. An empty `mask_dtype` is the study's dtype."""
    return Config([*make_qkv_shapes(2, 5, 7, 8, batch_size=2), mask_shape], attrs, types=("", "", "", mask_dtype))


def _make_config_with_past(query_count: int, past_length: int, **attrs: Any) -> Config:
    """Return an Attention configuration with `query_count` queries and `past_length` cached keys and values."""
    return Config(
        [*make_qkv_shapes(4, query_count, query_count, 8, 2), None, *[[1, 2, past_length, 8]] * 2], attrs, outputs=3
    )


def _prepare_mask(inputs: list[Any], config: Config, _: str) -> None:
    """Edit the generated mask in `inputs` in place, so that it excludes some keys.

    In a mask of rank 2, the second query attends to no key. In a float mask, values below −1 become −∞. Does nothing if
    `inputs` has no mask.
    """
    if len(inputs) < 4 or not inputs[3].ndim:
        return
    mask = inputs[3]
    if mask.ndim == 2:
        mask[1] = False if mask.dtype == bool else -np.inf
    if mask.dtype != bool:
        mask[mask < -1] = -np.inf


OPS = [
    Op(
        "Attention",
        _make_attention_formula(AttentionAlgorithm()),
        [
            make_core_config(*make_qkv_shapes(2, 16, 16, 16), is_causal=1),
            make_core_config(*make_qkv_shapes(2, 8, 256, 64)),
            make_core_config(*make_qkv_shapes(1, 4, 1024, 32)),
            *(make_config(*make_qkv_shapes(2, 3, key_count, 8)) for key_count in (1, 2, 7, 17, 65)),
            *(make_config(*make_qkv_shapes(2, 3, 5, head_size)) for head_size in (1, 3, 4, 17)),
            *(make_config(*make_qkv_shapes(4, 4, 4, 4, kv_head_count, batch_size=2)) for kv_head_count in (1, 2, 4)),
            *(make_config(*make_qkv_shapes(2, query_count, 6, 8), is_causal=1) for query_count in (1, 3, 6, 9)),
            make_config(*make_qkv_shapes(2, 40, 40, 32), is_causal=1),
            make_config([2, 2, 3, 8], [2, 2, 5, 8], [2, 2, 5, 12]),
            make_config([2, 5, 48], [2, 7, 16], [2, 7, 16], q_num_heads=6, kv_num_heads=2),
            make_config(*make_qkv_shapes(2, 5, 7, 8), scale=0.2),
            make_config(*make_qkv_shapes(2, 5, 7, 8), softcap=1.5),
            *(
                _make_masked_config(shape, mask_dtype)
                for shape in ([5, 7], [2, 1, 5, 7], [2, 2, 5, 7])
                for mask_dtype in ("", "bool")
            ),
            _make_masked_config([5, 7], is_causal=1),
            _make_masked_config([2, 1, 5, 7], softcap=1.5),
            *(
                _make_config_with_past(query_count, 6, is_causal=causal)
                for query_count in (1, 3)
                for causal in FLAG_VALUES
            ),
            *(
                Config(make_qkv_shapes(2, 3, 5, 8), {"softcap": 2.0, "qk_matmul_output_mode": mode}, outputs=4)
                for mode in range(4)
            ),
            *(
                Config(
                    make_qkv_shapes(2, 2, 8, 8, batch_size=2),
                    {"nonpad_kv_seqlen": [5, 8], "is_causal": causal},
                    opset=24,
                )
                for causal in FLAG_VALUES
            ),
            Config(make_qkv_shapes(2, 9, 9, 8), {"left_window_size": 2, "is_causal": 1}, opset=25),
            Config(make_qkv_shapes(2, 9, 9, 8), {"left_window_size": 2, "right_window_size": 1}, opset=25),
        ],
        DOMAINS,
        make_attention_variants(_make_attention_formula),
        opset=23,
        tiling=_make_attention_tile,
        workspace_size=_compute_score_workspace,
        prepare_inputs=_prepare_mask,
        is_matrix_product=True,
        index_inputs=(3, 6),
        attribute_choices={"is_causal": FLAG_VALUES},
        implied_attributes=_get_implied_attributes,
    )
]
