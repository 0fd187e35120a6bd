"""onnxruntime's ops on low-bit weights that are quantized in blocks."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..formats import BLOCK_INT8, Array, round_to_dtype, widen_array
from . import tiling_rules
from .definition import (
    Config,
    Formula,
    Op,
    Shape,
    define_accepted_variant,
    define_faulty_variant,
    define_lossy_variant,
    round_to_storage_dtype,
    set_dtype,
)
from .signature import MissingFormulaError
from .tiling_rules import NodeLayout, Tile, Window

_INT8_LEVEL = 4
# The format of A that each accuracy_level allows.
_LEVEL_FORMATS = {2: "float16", 3: "bfloat16", _INT8_LEVEL: BLOCK_INT8}
_INT8_MAX = 127  # quantization steps on each side of zero
_WEBGPU_GROUP_SIZE = 128  # the activations that share a scale in WebGPU's integer kernel, whatever the block size
_FULL_ROW_GROUP_SIZE = 2**30


class _ZeroPointKind(Enum):
    """How a MatMulNBits configuration stores its zero points."""

    NONE = auto()
    PACKED = auto()
    FLOAT = auto()


@dataclass(frozen=True)
class MatMulNBitsAlgorithm:
    """How a kernel computes MatMulNBits. The first three fields are correct choices, and the others are faults."""

    min_group_size: int = 1  # int8 activations that share a scale; with 0, A is never quantized
    rounds_weights: bool = False  # the dequantized weights are rounded to the tensor's type
    sums_zero_points_separately: bool = False  # their contribution is then subtracted
    forced_accuracy_level: int | None = None  # in place of accuracy_level
    unpacks_high_bits_first: bool = False
    uses_zero_points: bool = True
    scale_block_shift: int = 0


def unpack_bits(packed: Array, bits: int, high_bits_first: bool = False) -> Array:
    """Unpack the `bits`-bit integers in each byte of `packed` along the last axis, by default low bits first.

    Raises MissingFormulaError unless `bits` is 2, 4 or 8.
    """
    if bits not in (2, 4, 8):
        raise MissingFormulaError(f"weights of {bits} bits")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:: -1 if high_bits_first else 1]
    return ((packed[..., None] >> shifts) & np.uint8(2**bits - 1)).reshape(*packed.shape[:-1], -1)


def _quantize_to_int8(arithmetic: Arithmetic, a: Value, group_size: int) -> Value:
    """Return `a` quantized to int8 and dequantized again, with one scale per `group_size` elements of a row.

    A group's scale is its largest magnitude divided by `_INT8_MAX`.
    """
    starts = np.arange(0, a.shape[-1], group_size)
    group_maxima = np.maximum.reduceat(np.abs(a.data), starts, -1)
    return arithmetic.round_to_step(a, group_maxima[..., np.arange(a.shape[-1]) // group_size] / _INT8_MAX)


def _make_matmul_nbits_formula(algorithm: MatMulNBitsAlgorithm) -> Formula:
    """Return the formula of MatMulNBits, computed with `algorithm`."""

    def compute_output(
        arithmetic: Arithmetic,
        A: Value,
        B: Value,
        scales: Value,
        zero_points: Value | None = None,
        g_idx: Value | None = None,
        bias: Value | None = None,
        *,
        K: int,
        N: int,
        block_size: int,
        bits: int = 4,
        accuracy_level: int = 0,
        weight_prepacked: int = 0,
    ) -> Value:
        """Multiply `A` by the weights dequantized from `B`, `scales` and `zero_points`, and add `bias`.

        The operands may first be rounded to the format that `accuracy_level` allows, which is recorded in `arithmetic`
        unless `algorithm` forces a level. Raises MissingFormulaError if `weight_prepacked` is set or `B` is empty.
        """
        if weight_prepacked or not B.data.size:
            raise MissingFormulaError("MatMulNBits with weights that are prepacked or left out")
        effective_level = accuracy_level if algorithm.forced_accuracy_level is None else algorithm.forced_accuracy_level
        activation_format = _LEVEL_FORMATS.get(effective_level)
        if activation_format and algorithm.forced_accuracy_level is None:
            arithmetic.record_compute_format(activation_format)
        group_size = max(algorithm.min_group_size, block_size)
        if (
            algorithm.forced_accuracy_level
            and accuracy_level == _INT8_LEVEL
            and min(group_size, K) <= max(block_size, _WEBGPU_GROUP_SIZE)
        ):
            activation_format = None  # accuracy_level allows this, so it must not match as a fault
        block_indices = np.arange(K) // block_size if g_idx is None else g_idx.data[:K]
        scale = scales.reshape(N, -1)
        scale = scale[:, (block_indices + algorithm.scale_block_shift) % scale.shape[1]]
        zero_point: Any = 2.0 ** (bits - 1)
        if zero_points is not None and algorithm.uses_zero_points:
            zero_point_rows = zero_points.data.reshape(N, -1)
            if zero_points.is_integer:
                zero_point_rows = unpack_bits(zero_point_rows, bits)
            zero_point = zero_point_rows[:, block_indices] * 1.0
        quantized_values = unpack_bits(B.data.reshape(N, -1), bits, algorithm.unpacks_high_bits_first)[:, :K] * 1.0
        if not algorithm.sums_zero_points_separately:
            quantized_values = quantized_values - zero_point
        weights = Value(arithmetic, quantized_values) * scale
        weights = round_to_storage_dtype(arithmetic, weights, arithmetic.dtype) if algorithm.rounds_weights else weights
        a = A.reshape(math.prod(A.shape[:-1]), A.shape[-1])
        if algorithm.min_group_size and activation_format == BLOCK_INT8:
            a = _quantize_to_int8(arithmetic, a, group_size)
        elif algorithm.min_group_size and activation_format:
            a = arithmetic.round(a, activation_format)
            weights = arithmetic.round(weights, activation_format)
        y = arithmetic.dot(a, weights.transpose(1, 0), bias)
        if algorithm.sums_zero_points_separately:
            y = y - arithmetic.dot(a, (scale * Value(arithmetic, np.asarray(zero_point))).transpose(1, 0))
        return y.reshape(*A.shape[:-1], N)

    return compute_output


def _make_matmul_nbits_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the MatMulNBits tile that computes the output `window`.

    Each weight tensor stores its columns consecutively, whether or not it has an axis for them.
    """
    a, *parameter_shapes = layout.shapes
    columns = window[-1]

    def get_parameter_window(input_index: int, shape: tuple[int, ...]) -> Window:
        """Return the window of the input at `input_index`, of `shape`, that holds the tile's output columns.

        Input 4, `g_idx`, is taken whole.
        """
        if not shape or input_index == 4:
            return tiling_rules.make_full_window(shape)
        rows_per_column = shape[0] // layout.attrs["N"]
        return (
            range(columns.start * rows_per_column, columns.stop * rows_per_column),
            *tiling_rules.make_full_window(shape[1:]),
        )

    inputs = [
        (*window[:-1], range(a[-1])),
        *(get_parameter_window(input_index, shape) for input_index, shape in enumerate(parameter_shapes, 1)),
    ]
    return Tile(inputs, window, {"N": len(columns)})


def _compute_gather_block_quantized(
    arithmetic: Arithmetic,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Gather `indices` from the block-quantized `data` along `gather_axis`, and dequantize only those rows.

    An index that is out of range gives zeros.
    """
    is_packed = data.dtype == np.uint8
    gather_dim, quantize_dim = gather_axis % data.ndim, quantize_axis % data.ndim
    length = data.shape[gather_dim]
    in_range_mask = ((indices.data >= -length) & (indices.data < length)).ravel()
    rows = np.where(in_range_mask, indices.data.ravel(), 0) % length
    quantized_values = data.data.take(rows, gather_dim)
    quantized_values = unpack_bits(quantized_values, bits) if is_packed else quantized_values
    axis_indices = [np.arange(n) for n in quantized_values.shape]
    axis_indices[gather_dim] = rows
    axis_indices[quantize_dim] = axis_indices[quantize_dim] // (block_size or data.data.size)

    def expand_block_table(table: Array) -> Array:
        """Return the per-block `table` of scales or zero points with one value for each gathered element."""
        table_indices = [
            index_array if n > 1 else index_array * 0 for index_array, n in zip(axis_indices, table.shape, strict=True)
        ]
        return table[np.ix_(*table_indices)]

    zero_point: Any = 2 ** (bits - 1) if is_packed else 0
    if zero_points is not None:
        zero_point = expand_block_table(unpack_bits(zero_points.data, bits) if is_packed else zero_points.data)
    y = Value(arithmetic, quantized_values * 1.0 - zero_point) * scales.map_arrays(expand_block_table)
    y = arithmetic.where(Value(arithmetic, in_range_mask.reshape(-1, *[1] * (data.ndim - 1 - gather_dim))), y, 0.0)
    output_shape = (*quantized_values.shape[:gather_dim], *indices.shape, *quantized_values.shape[gather_dim + 1 :])
    return set_dtype(y.reshape(*output_shape), scales.dtype)


def _make_matmul_nbits_config(
    batch_shape: Shape,
    k: int,
    n: int,
    zero_point_kind: _ZeroPointKind = _ZeroPointKind.NONE,
    *,
    is_core: bool = False,
    has_bias: bool = False,
    **attrs: int,
) -> Config:
    """Return a MatMulNBits configuration with A of shape (*`batch_shape`, `k`) and `n` output columns."""
    attrs = {"K": k, "N": n, "block_size": 32, "bits": 4} | attrs
    block_count, bits = -(-k // attrs["block_size"]), attrs["bits"]
    zero_point_shape = {
        _ZeroPointKind.NONE: None,
        _ZeroPointKind.PACKED: [n, -(-block_count * bits // 8)],
        _ZeroPointKind.FLOAT: [n, block_count],
    }[zero_point_kind]
    shapes = [
        [*batch_shape, k],
        [n, block_count, attrs["block_size"] * bits // 8],
        [n, block_count],
        zero_point_shape,
        None,
        [n] if has_bias else None,
    ]
    zero_point_dtype = "uint8" if zero_point_kind is _ZeroPointKind.PACKED else ""
    return Config(shapes, attrs, is_core, constant=True, types=("", "uint8", "", zero_point_dtype))


def _prepare_zero_points(inputs: list[Any], config: Config, _: str) -> None:
    """Map generated float zero points, `inputs[3]`, in place to integer values below 2^bits, keeping their dtype.

    Does nothing if they are absent or packed as uint8.
    """
    if len(inputs) > 3 and inputs[3].dtype != np.uint8:
        integers = np.rint(np.log1p(np.abs(widen_array(inputs[3]))))
        inputs[3] = round_to_dtype(integers % 2 ** config.attrs["bits"], inputs[3].dtype)


def _get_required_attributes(shapes: Any) -> dict[str, int]:
    """Return the `K`, `N` and `block_size` that fit the `shapes` of A and of 4-bit packed weights."""
    return {"K": shapes[0][-1], "N": shapes[1][0], "block_size": 2 * shapes[1][-1]}


def _make_gather_config(
    storage_dtype: str, has_zero_points: bool, shape: Shape = (20, 64), is_core: bool = False, **attrs: int
) -> Config:
    """Return a GatherBlockQuantized configuration for a table of `shape`, stored as `storage_dtype`."""
    attrs = {"block_size": 16} | attrs
    scales_shape = [
        -(-n // attrs["block_size"]) if axis == attrs.get("quantize_axis", 1) else n for axis, n in enumerate(shape)
    ]
    values_per_byte = 8 // attrs.get("bits", 4) if storage_dtype == "uint8" else 1
    data_shape, zero_point_shape = (
        [*lengths[:-1], -(-lengths[-1] // values_per_byte)] for lengths in (shape, scales_shape)
    )
    shapes = [data_shape, [2, 7], scales_shape, zero_point_shape if has_zero_points else None]
    return Config(shapes, attrs, is_core, types=(storage_dtype, "int64", "", storage_dtype))


_SCALE_DOMAIN = "loguniform(0.004, 0.06)"
_INT8_DESCRIPTION = "activations rounded to int8"

OPS = [
    Op(
        "com.microsoft.MatMulNBits",
        _make_matmul_nbits_formula(MatMulNBitsAlgorithm()),
        [
            *(
                _make_matmul_nbits_config([8], k, 32, is_core=True, accuracy_level=level)
                for k in (256, 2048)
                for level in (0, _INT8_LEVEL)
            ),
            *(
                config
                for level in (0, _INT8_LEVEL)
                for config in (
                    *(_make_matmul_nbits_config([rows], 128, 16, accuracy_level=level) for rows in (1, 2, 5, 33)),
                    *(
                        _make_matmul_nbits_config([2, 3], k, n, accuracy_level=level)
                        for k, n in ((16, 1), (40, 7), (96, 17))
                    ),
                    *(
                        _make_matmul_nbits_config(
                            [4], 256, 16, _ZeroPointKind.PACKED, block_size=size, accuracy_level=level
                        )
                        for size in (16, 64, 256)
                    ),
                    *(
                        _make_matmul_nbits_config([4], 96, 8, zero_point_kind, bits=bits, accuracy_level=level)
                        for zero_point_kind in (_ZeroPointKind.NONE, _ZeroPointKind.PACKED)
                        for bits in (2, 4, 8)
                    ),
                    _make_matmul_nbits_config([4], 64, 8, _ZeroPointKind.FLOAT, accuracy_level=level),
                    _make_matmul_nbits_config([4], 64, 8, has_bias=True, accuracy_level=level),
                )
            ),
        ],
        tuple(f"{a}; full; {_SCALE_DOMAIN}; full; full; normal(0, 1)" for a in ("normal(0, 1)", "uniform(0, 1)")),
        [
            define_accepted_variant(
                "full activations",
                "the form that leaves A as it is",
                _make_matmul_nbits_formula(MatMulNBitsAlgorithm(min_group_size=0)),
            ),
            define_accepted_variant(
                "level by runs",
                f"the activations that accuracy_level allows, with a scale for each {_WEBGPU_GROUP_SIZE}",
                _make_matmul_nbits_formula(MatMulNBitsAlgorithm(min_group_size=_WEBGPU_GROUP_SIZE)),
            ),
            define_accepted_variant(
                "stored weights",
                "weights dequantized into the tensor's type",
                _make_matmul_nbits_formula(MatMulNBitsAlgorithm(rounds_weights=True)),
            ),
            define_accepted_variant(
                "offset",
                "the form that subtracts the zero points' sum",
                _make_matmul_nbits_formula(MatMulNBitsAlgorithm(sums_zero_points_separately=True)),
            ),
            define_lossy_variant(
                "int8",
                f"{_INT8_DESCRIPTION}, which only accuracy_level 4 allows",
                _make_matmul_nbits_formula(MatMulNBitsAlgorithm(forced_accuracy_level=_INT8_LEVEL)),
            ),
            define_lossy_variant(
                "int8 rows",
                f"{_INT8_DESCRIPTION} with one scale for a whole row",
                _make_matmul_nbits_formula(
                    MatMulNBitsAlgorithm(min_group_size=_FULL_ROW_GROUP_SIZE, forced_accuracy_level=_INT8_LEVEL)
                ),
            ),
            define_faulty_variant(
                "bit order",
                "weights unpacked from the high bits first",
                _make_matmul_nbits_formula(MatMulNBitsAlgorithm(unpacks_high_bits_first=True)),
                is_tile_local=True,
            ),
            define_faulty_variant(
                "zero points",
                "weights with their zero points ignored",
                _make_matmul_nbits_formula(MatMulNBitsAlgorithm(uses_zero_points=False)),
                is_tile_local=True,
            ),
            define_faulty_variant(
                "next scale",
                "each block using the next block's scale",
                _make_matmul_nbits_formula(MatMulNBitsAlgorithm(scale_block_shift=1)),
                is_tile_local=True,
            ),
            define_faulty_variant(
                "last scale",
                "each block using the previous block's scale",
                _make_matmul_nbits_formula(MatMulNBitsAlgorithm(scale_block_shift=-1)),
                is_tile_local=True,
            ),
        ],
        description="the definition, with A as narrow as accuracy_level allows",
        tiling=_make_matmul_nbits_tile,
        workspace_size=lambda layout: tiling_rules.WorkspaceSize(
            computed_count=layout.shapes[0][-1] * layout.output_shape[-1]
        ),
        infer_output_shape=lambda layout: (*layout.shapes[0][:-1], layout.attrs["N"]),
        prepare_inputs=_prepare_zero_points,
        required_attributes=_get_required_attributes,
        is_matrix_product=True,
        index_inputs=(4,),
    ),
    Op(
        "com.microsoft.GatherBlockQuantized",
        _compute_gather_block_quantized,
        [
            _make_gather_config("uint8", has_zero_points=True, is_core=True),
            *(
                _make_gather_config(storage_dtype, has_zero_points)
                for storage_dtype in ("uint8", "int4", "uint4")
                for has_zero_points in (False, True)
            ),
            *(
                _make_gather_config("uint8", has_zero_points, (20, 48), bits=bits)
                for has_zero_points in (False, True)
                for bits in (4, 8)
            ),
            _make_gather_config("int4", True, (32, 20), quantize_axis=0),
            _make_gather_config("int4", True, (3, 20, 32), gather_axis=1, quantize_axis=2),
        ],
        (f"full; uniform(-20, 19); {_SCALE_DOMAIN}; full",),
        index_inputs=(1,),
    ),
]
