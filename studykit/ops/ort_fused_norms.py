"""onnxruntime's layer and RMS normalizations, some fused with a skip connection or an embedding lookup."""

from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..case import to_onnx_type
from . import norms, tiling_rules
from .definition import (
    VECTOR_TAIL_LENGTHS,
    Config,
    Formula,
    define_accepted_variant,
    round_to_float32,
    round_to_storage_dtype,
    set_dtype,
)
from .fusion import BASE_OPS, ROUNDED_SUM_DESCRIPTION, add_optional, define_fused_bias_op, define_fused_op
from .reductions import compute_mean

_SKIP_EPSILON = round_to_float32(1e-12)
_EPSILON = round_to_float32(1e-5)
_FLOAT32_ELEMENT_TYPE = to_onnx_type(np.dtype(np.float32))


def _normalize_sum(
    arithmetic: Arithmetic,
    normalize: Formula,
    total: Value,
    rounds_sum: bool,
    *affine_parameters: Value | None,
    epsilon: float,
) -> Any:
    """Apply the formula `normalize` to `total` over its last axis, rounding `total` first if `rounds_sum`."""
    if rounds_sum:
        total = round_to_storage_dtype(arithmetic, total, arithmetic.dtype)
    x = set_dtype(total, arithmetic.dtype)
    return normalize(arithmetic, x, *affine_parameters, axis=-1, epsilon=epsilon, stash_type=_FLOAT32_ELEMENT_TYPE)


def _make_skip_layer_norm_formula(normalize: Formula, rounds_sum: bool = False, adds_bias: bool = True) -> Formula:
    """Return SkipLayerNormalization's formula from the LayerNormalization formula `normalize`.

    `rounds_sum` rounds the sum to the tensor's type before it is normalized. A false `adds_bias` omits the bias.
    """

    def compute_outputs(
        arithmetic: Arithmetic,
        input: Value,
        skip: Value,
        gamma: Value,
        beta: Value | None = None,
        bias: Value | None = None,
        *,
        epsilon: float = _SKIP_EPSILON,
    ) -> list[Value]:
        """Return the layer normalization of `input` + `skip` + `bias`, any requested statistics, and that sum."""
        total = add_optional(input, skip, bias if adds_bias else None)
        return [*_normalize_sum(arithmetic, normalize, total, rounds_sum, gamma, beta, epsilon=epsilon), total]

    return compute_outputs


def _compute_inverse_rms(arithmetic: Arithmetic, x: Value, axis: int, epsilon: float) -> Value:
    """Compute 1 / sqrt(mean(x²) + `epsilon`) over the axes from `axis`, typed as float32."""
    mean_square = compute_mean(arithmetic, arithmetic.square(x), norms.get_trailing_axes(axis, x))
    return set_dtype(1 / arithmetic.sqrt(mean_square + epsilon), np.float32)


def _make_skip_rms_norm_formula(normalize: Formula, rounds_sum: bool = False, adds_bias: bool = True) -> Formula:
    """Return SkipSimplifiedLayerNormalization's formula from the RMSNormalization formula `normalize`.

    `rounds_sum` rounds the sum to the tensor's type before it is normalized. A false `adds_bias` omits the bias.
    """

    def compute_outputs(
        arithmetic: Arithmetic,
        input: Value,
        skip: Value,
        gamma: Value,
        bias: Value | None = None,
        *,
        epsilon: float = _SKIP_EPSILON,
    ) -> list[Value]:
        """Return the RMS normalization of `input` + `skip` + `bias`, an unspecified mean, 1 / RMS, and that sum."""
        total = add_optional(input, skip, bias if adds_bias else None)
        y = _normalize_sum(arithmetic, normalize, total, rounds_sum, gamma, epsilon=epsilon)
        inverse_rms = _compute_inverse_rms(arithmetic, total, -1, epsilon)
        unspecified_mean = arithmetic.mark_unspecified(Value(arithmetic, np.zeros(inverse_rms.shape)), True)
        return [y, set_dtype(unspecified_mean, np.float32), inverse_rms, total]

    return compute_outputs


def _make_simplified_norm_formula(normalize: Formula) -> Formula:
    """Return SimplifiedLayerNormalization's formula from the RMSNormalization formula `normalize`."""

    def compute_outputs(
        arithmetic: Arithmetic,
        X: Value,
        scale: Value,
        *,
        axis: int = -1,
        epsilon: float = _EPSILON,
        stash_type: int = _FLOAT32_ELEMENT_TYPE,
    ) -> list[Value]:
        """Return the RMS normalization of `X` and, if requested, 1 / RMS."""
        y = normalize(arithmetic, X, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
        return [y, _compute_inverse_rms(arithmetic, X, axis, epsilon)] if arithmetic.output_count > 1 else [y]

    return compute_outputs


def _make_embed_layer_norm_formula(normalize: Formula, rounds_sum: bool = False) -> Formula:
    """Return EmbedLayerNormalization's formula from the LayerNormalization formula `normalize`.

    `rounds_sum` rounds the embeddings' sum to the tensor's type before it is normalized.
    """

    def compute_outputs(
        arithmetic: Arithmetic,
        input_ids: Value,
        segment_ids: Value | None,
        word_embedding: Value,
        position_embedding: Value,
        segment_embedding: Value | None,
        gamma: Value,
        beta: Value,
        mask: Value | None = None,
        position_ids: Value | None = None,
        *,
        epsilon: float = _SKIP_EPSILON,
        mask_index_type: int = 1,
    ) -> list[Value]:
        """Return the normalized sum of the word, position and segment embeddings, the mask lengths, and that sum.

        The lengths are 0 if `mask` is None. Segments are added only if both their ids and their table are given.
        """
        positions = np.arange(input_ids.shape[1]) if position_ids is None else position_ids.data
        segments = segment_embedding[segment_ids.data] if segment_embedding and segment_ids else None
        total = add_optional(word_embedding[input_ids.data], position_embedding[positions], segments)
        y, *_ = _normalize_sum(arithmetic, normalize, total, rounds_sum, gamma, beta, epsilon=epsilon)
        lengths = np.zeros(input_ids.shape[0], np.int32) if mask is None else (mask.data == 1).sum(1, dtype=np.int32)
        return [
            set_dtype(y, arithmetic.dtype),
            set_dtype(Value(arithmetic, lengths), np.int32),
            set_dtype(total, arithmetic.dtype),
        ]

    return compute_outputs


def _prepare_embedding_ids(inputs: list[Any], config: Config, _: str) -> None:
    """Wrap the generated token and segment ids in `inputs`, in place, into the range of their embedding tables."""
    for ids_index, table_index in (0, 2), (1, 4):
        if config.shapes[ids_index] is not None:
            inputs[ids_index] = inputs[ids_index] % len(inputs[table_index])


def _make_skip_norm_grid(parameter_count: int) -> list[Config]:
    """Return the grid of a Skip normalization op that takes up to `parameter_count` parameter vectors."""

    def make_skip_config(
        shape: list[int],
        vector_count: int,
        is_core: bool = False,
        skip_shape: list[int] | None = None,
        **config_fields: Any,
    ) -> Config:
        """Return a configuration with an input of `shape`, a skip input and `vector_count` parameter vectors."""
        return Config([shape, skip_shape or shape, *[shape[-1:]] * vector_count], core=is_core, **config_fields)

    return [
        *(make_skip_config([2, 1024 // n, n], parameter_count, is_core=True) for n in (16, 256)),
        *(make_skip_config([1, 3, n], parameter_count) for n in VECTOR_TAIL_LENGTHS[1:]),
        *(make_skip_config([4, 4, 4], count) for count in range(1, parameter_count + 1)),
        *(make_skip_config([2, 3, 8], 1, skip_shape=skip) for skip in ([1, 3, 8], [3, 8])),
        make_skip_config([2, 3, 8], parameter_count, attrs={"epsilon": 0.1}),
        make_skip_config([2, 3, 8], parameter_count, outputs=4, left_out=(1, 2)),
    ]


def _make_embedding_config(hidden_size: int, has_segments: bool = True, is_core: bool = False, **attrs: Any) -> Config:
    """Return an EmbedLayerNormalization configuration with embeddings of `hidden_size`."""
    shapes = [
        [2, 8],
        [2, 8] if has_segments else None,
        [30, hidden_size],
        [12, hidden_size],
        [2, hidden_size] if has_segments else None,
    ]
    return Config([*shapes, [hidden_size], [hidden_size]], attrs, is_core, types=("int32", "int32"), outputs=2)


_NORM_DOMAINS = (
    "normal(0, 1)",
    "uniform(-100, 100)",
    "normal(100, 1); normal(0, 1)",
    "normal(0, 0.001); normal(0, 0.001); normal(0, 1)",
)

OPS = [
    define_fused_bias_op(
        "com.microsoft.SkipLayerNormalization",
        "LayerNormalization",
        _make_skip_layer_norm_formula,
        _make_skip_norm_grid(3),
        _NORM_DOMAINS,
        tiling=tiling_rules.make_full_axes_rule(lambda layout: [-1]),
    ),
    define_fused_bias_op(
        "com.microsoft.SkipSimplifiedLayerNormalization",
        "RMSNormalization",
        _make_skip_rms_norm_formula,
        _make_skip_norm_grid(2),
        _NORM_DOMAINS,
        tiling=tiling_rules.make_full_axes_rule(lambda layout: [-1]),
    ),
    define_fused_op(
        "SimplifiedLayerNormalization",
        "RMSNormalization",
        _make_simplified_norm_formula,
        BASE_OPS["RMSNormalization"].grid,
        BASE_OPS["RMSNormalization"].domains,
        tiling=tiling_rules.make_full_axes_rule(tiling_rules.get_axes_from_attribute),
    ),
    define_fused_op(
        "com.microsoft.EmbedLayerNormalization",
        "LayerNormalization",
        _make_embed_layer_norm_formula,
        [
            _make_embedding_config(128, is_core=True),
            *(_make_embedding_config(width) for width in (4, 7, 17)),
            _make_embedding_config(16, has_segments=False),
            _make_embedding_config(16, epsilon=0.1, mask=[[1] * 8, [1] * 5 + [0] * 3]),
        ],
        ("uniform(0, 999); uniform(0, 999); normal(0, 1)",),
        variants=[
            define_accepted_variant(
                "stored sum",
                ROUNDED_SUM_DESCRIPTION,
                _make_embed_layer_norm_formula(BASE_OPS["LayerNormalization"].formula, rounds_sum=True),
            )
        ],
        prepare_inputs=_prepare_embedding_ids,
        index_inputs=(0, 1, 7, 8),
    ),
]
