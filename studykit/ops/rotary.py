"""Rotary position embeddings, in ONNX's form and in onnxruntime's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, concatenate, stack
from ..formats import Array, round_to_dtype, widen_array
from .attention_core import merge_heads, split_heads
from .definition import (
    FLAG_VALUES,
    AlgorithmVariant,
    Config,
    Formula,
    Op,
    Shape,
    define_accepted_variant,
    define_faulty_variant,
    round_to_storage_dtype,
)
from .signature import MissingFormulaError


@dataclass(frozen=True)
class RotaryAlgorithm:
    """How a kernel computes the rotation. All fields but the first are faults."""

    rounds_products: bool = False
    reverses_rotation: bool = False
    position_offset: int = 0


DEFAULT_ROTARY_ALGORITHM = RotaryAlgorithm()


def apply_rotary_embedding(
    arithmetic: Arithmetic,
    x: Value,
    cos: Value,
    sin: Value,
    interleaved: int,
    algorithm: RotaryAlgorithm = DEFAULT_ROTARY_ALGORITHM,
) -> Value:
    """Rotate pairs of elements in each head of `x` by the angles of `cos` and `sin`.

    `x` is batch × heads × positions × head size, and the tables are batch × positions × pairs. A pair is two
    adjacent elements if `interleaved` is set, otherwise one element from each half. Elements beyond the tables' pairs
    are unchanged. Raises ValueError if the pairs exceed the head size.
    """
    pair_count = cos.shape[-1]
    if 2 * pair_count > x.shape[-1]:
        raise ValueError(f"{pair_count} pairs do not fit a head size of {x.shape[-1]}")
    cos = cos[:, None]
    sin = -sin[:, None] if algorithm.reverses_rotation else sin[:, None]
    rotated, unrotated = x[..., : 2 * pair_count], x[..., 2 * pair_count :]
    if interleaved:
        first, second = rotated[..., 0::2], rotated[..., 1::2]
    else:
        first, second = rotated[..., :pair_count], rotated[..., pair_count:]

    def multiply_terms(a: Value, b: Value) -> Value:
        """Multiply `a` by `b`, rounding to the tensor's type if `algorithm` rounds its products."""
        return round_to_storage_dtype(arithmetic, a * b, arithmetic.dtype) if algorithm.rounds_products else a * b

    rotated_components = [
        multiply_terms(cos, first) - multiply_terms(sin, second),
        multiply_terms(sin, first) + multiply_terms(cos, second),
    ]
    if interleaved:
        rotated = stack(rotated_components, -1).reshape(*rotated.shape)
    else:
        rotated = concatenate(rotated_components, -1)
    return concatenate([rotated, unrotated], -1)


def _rotate_heads(
    arithmetic: Arithmetic,
    x: Value,
    tables: list[Value],
    head_count: int,
    rotary_dim: int,
    interleaved: int,
    algorithm: RotaryAlgorithm,
) -> Value:
    """Rotate the first `rotary_dim` elements (0 for all) of each head of `x` by the cosine and sine `tables`.

    An `x` of rank 3 is split into `head_count` heads, and merged again afterwards.
    """
    per_head = x if x.ndim == 4 else split_heads(x, head_count)
    cos, sin = (table[..., : (rotary_dim or per_head.shape[-1]) // 2] for table in tables)
    y = apply_rotary_embedding(arithmetic, per_head, cos, sin, interleaved, algorithm)
    return y if x.ndim == 4 else merge_heads(y)


def _gather_table_rows(table: Value, positions: Array, algorithm: RotaryAlgorithm) -> Value:
    """Return the rows of `table` at `positions`, shifted by the position offset of a faulty `algorithm`.

    Shifted positions wrap around.
    """
    return table[(positions + algorithm.position_offset) % table.shape[0] if algorithm.position_offset else positions]


def _make_onnx_formula(algorithm: RotaryAlgorithm) -> Formula:
    """Return the formula of ONNX's RotaryEmbedding, computed with `algorithm`."""

    def compute_output(
        arithmetic: Arithmetic,
        x: Value,
        cos: Value,
        sin: Value,
        positions: Value | None = None,
        *,
        interleaved: int,
        rotary_embedding_dim: int,
        num_heads: int = 0,
    ) -> Value:
        """Rotate `x` by the tables `cos` and `sin`, which are indexed by `positions` if that is given."""
        tables = [
            table if positions is None else _gather_table_rows(table, positions.data, algorithm) for table in (cos, sin)
        ]
        return _rotate_heads(arithmetic, x, tables, num_heads, rotary_embedding_dim, interleaved, algorithm)

    return compute_output


def _make_onnxruntime_formula(algorithm: RotaryAlgorithm) -> Formula:
    """Return the formula of com.microsoft.RotaryEmbedding, computed with `algorithm`."""

    def compute_output(
        arithmetic: Arithmetic,
        input: Value,
        position_ids: Value,
        cos_cache: Value,
        sin_cache: Value,
        *,
        interleaved: int = 0,
        rotary_embedding_dim: int = 0,
        num_heads: int = 0,
        is_packed_batching: int = 0,
        scale: float = 1.0,
    ) -> Value:
        """Rotate `input` by the rows of `cos_cache` and `sin_cache` at `position_ids`.

        Below rank 2, `position_ids` holds only the first token's position, and the others follow consecutively. Raises
        MissingFormulaError if `scale` is not 1 or `is_packed_batching` is set.
        """
        if scale != 1 or is_packed_batching:
            raise MissingFormulaError("RotaryEmbedding with a scale or with packed batches")
        positions = position_ids.data
        if positions.ndim < 2:
            positions = positions.item() + np.arange(input.shape[-2])[None]
        head_count = num_heads or input.shape[-1] // (2 * cos_cache.shape[-1])
        tables = [_gather_table_rows(table, positions, algorithm) for table in (cos_cache, sin_cache)]
        return _rotate_heads(arithmetic, input, tables, head_count, rotary_embedding_dim, interleaved, algorithm)

    return compute_output


def _make_variants(make_formula: Callable[[RotaryAlgorithm], Formula]) -> list[AlgorithmVariant]:
    """Return the variants of a rotary op whose formula for an algorithm is `make_formula(algorithm)`."""
    return [
        define_accepted_variant(
            "staged",
            "the form with each product in the tensor's type",
            make_formula(RotaryAlgorithm(rounds_products=True)),
        ),
        define_faulty_variant(
            "backwards", "a rotation the other way", make_formula(RotaryAlgorithm(reverses_rotation=True))
        ),
        define_faulty_variant(
            "late position", "positions that are one too large", make_formula(RotaryAlgorithm(position_offset=1))
        ),
        define_faulty_variant(
            "early position", "positions that are one too small", make_formula(RotaryAlgorithm(position_offset=-1))
        ),
    ]


def prepare_rotary_tables(inputs: list[Any], cos_index: int) -> None:
    """Replace the generated inputs at `cos_index` and the next index with cosines and sines of the same angles."""
    angles, dtype = np.pi * widen_array(inputs[cos_index]), inputs[cos_index].dtype
    inputs[cos_index] = round_to_dtype(np.cos(angles), dtype)
    inputs[cos_index + 1] = round_to_dtype(np.sin(angles), dtype)


_TABLE_LENGTH = 32


def _make_input_preparer(cos_index: int, positions_index: int) -> Callable[[list[Any], Config, str], None]:
    """Return a function of (inputs, config, domain) that makes a rotary op's generated inputs valid, in place.

    It sets the inputs at `cos_index` and the next index to cosines and sines of the same angles. It spreads the
    position ids at `positions_index`, if present, over the first half of those tables.
    """

    def prepare_inputs(inputs: list[Any], *_: Any) -> None:
        """Make the rotary tables in `inputs` valid, and spread the position ids over the tables' first half."""
        prepare_rotary_tables(inputs, cos_index)
        if len(inputs) > positions_index:
            sampled_positions = inputs[positions_index]
            offsets = 3 * np.arange(sampled_positions.size).reshape(sampled_positions.shape)
            inputs[positions_index] = (sampled_positions + offsets + 3) % (len(inputs[cos_index]) // 2)

    return prepare_inputs


_LAYOUTS: list[tuple[Shape, int, dict[str, Any]]] = [
    ([2, 4, 8, 32], 16, {}),
    ([2, 4, 8, 32], 16, {"interleaved": 1}),
    *(([1, 2, 3, size], size // 2, {"interleaved": flag}) for size in (2, 6, 8, 18, 34) for flag in FLAG_VALUES),
    *(([4, 4, 4, 4], 2, {"interleaved": flag}) for flag in FLAG_VALUES),
    *(([2, 3, 32], 4, {"num_heads": 4, "interleaved": flag}) for flag in FLAG_VALUES),
    *(([2, 3, 32], 2, {"num_heads": 4, "rotary_embedding_dim": 4, "interleaved": flag}) for flag in FLAG_VALUES),
]

OPS = [
    Op(
        "RotaryEmbedding",
        _make_onnx_formula(DEFAULT_ROTARY_ALGORITHM),
        [
            *(
                Config(
                    [x, *[[_TABLE_LENGTH, pairs]] * 2, [x[0], x[-2]]], attrs, core=i < 2, types=("", "", "", "int64")
                )
                for i, (x, pairs, attrs) in enumerate(_LAYOUTS)
            ),
            *(Config([[2, 2, 3, 8], [2, 3, 4], [2, 3, 4]], {"interleaved": flag}) for flag in FLAG_VALUES),
        ],
        ("normal(0, 1)", "uniform(-100, 100); normal(0, 1)"),
        _make_variants(_make_onnx_formula),
        opset=23,
        prepare_inputs=_make_input_preparer(1, 3),
        index_inputs=(3,),
        attribute_choices={"interleaved": FLAG_VALUES},
    ),
    Op(
        "com.microsoft.RotaryEmbedding",
        _make_onnxruntime_formula(DEFAULT_ROTARY_ALGORITHM),
        [
            *(
                Config([x, [x[0], x[-2]], *[[_TABLE_LENGTH, pairs]] * 2], attrs, core=i < 2, types=("", "int64"))
                for i, (x, pairs, attrs) in enumerate(_LAYOUTS)
            ),
            Config([[2, 3, 32], [1], *[[_TABLE_LENGTH, 4]] * 2], types=("", "int64")),
        ],
        ("normal(0, 1)", "uniform(-100, 100); normal(0, 1)"),
        _make_variants(_make_onnxruntime_formula),
        prepare_inputs=_make_input_preparer(2, 1),
        index_inputs=(1,),
        attribute_choices={"interleaved": FLAG_VALUES},
    ),
]
