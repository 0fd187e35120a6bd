"""Ops that sample an image between its pixels. The rounding error of a coordinate counts, and often dominates."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, stack
from ..formats import Array, compute_abs_difference
from . import tiling_rules
from .definition import (
    FLAG_VALUES,
    Config,
    Op,
    define_accepted_variant,
    define_faulty_variant,
    define_spec_alternative,
    make_config,
    make_core_config,
    round_to_storage_dtype,
)
from .signature import MissingFormulaError
from .tiling_rules import NodeLayout, Tile, Window

_CUBIC_COEFFICIENT = -0.75  # Keys' parameter, as ONNX fixes it
_MAX_COORDINATE = 2.0**30  # pixels; a coordinate beyond this has no fraction left, and may not fit an index
_REFLECTION_ULPS = 2.0  # of the coordinate and the length together: a difference, a product and two more sums


@dataclass(frozen=True)
class Tap:
    """One of the pixels along an axis that each sample reads: its index and its interpolation weight."""

    index: Array
    weight: Value


def _convert_to_index(x: Array) -> Array:
    """Convert the integer-valued floats `x` to int64, with NaN as 0 and clamped to ±`_MAX_COORDINATE`."""
    return np.clip(np.nan_to_num(x), -_MAX_COORDINATE, _MAX_COORDINATE).astype(np.int64)


def _compute_linear_taps(arithmetic: Arithmetic, x: Value) -> list[Tap]:
    """Return the (pixel index, weight) taps of linear interpolation at the coordinates `x`.

    There are three, for the nearest pixel and both its neighbours. One has zero weight, but is needed because rounding
    may move a coordinate past the nearest pixel.
    """
    nearest = _convert_to_index(np.rint(x.data))
    return [
        Tap(index, arithmetic.maximum(1 - abs(x - Value(arithmetic, index * 1.0)), 0.0))
        for index in (nearest - 1, nearest, nearest + 1)
    ]


def _compute_cubic_taps(arithmetic: Arithmetic, x: Value) -> list[Tap]:
    """Return the four cubic interpolation taps for the coordinates `x`, with the error of `x` in their weights."""
    first_index = _convert_to_index(np.floor(x.data)) - 1
    a = _CUBIC_COEFFICIENT
    taps = []
    for offset in range(4):
        d = abs(x.without_error() - Value(arithmetic, first_index + float(offset)))
        if offset in (1, 2):
            weight = ((a + 2) * d - (a + 3)) * d * d + 1
            slope = (3 * (a + 2) * d.data - 2 * (a + 3)) * d.data
        else:
            weight = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
            slope = (3 * a * d.data - 10 * a) * d.data + 8 * a
        taps.append(Tap(first_index + offset, arithmetic.propagate_error(weight, x, slope)))
    return taps


def _map_padded_index(index: Array, length: int, padding_mode: str, align_corners: int) -> Array:
    """Map each of `index`, which may be out of range, to a pixel of an axis of `length` under `padding_mode`.

    For "zeros", an out-of-range index maps to `length`, where the caller appends a zero. "border" clamps. Any other
    mode reflects: at the outer pixels' centers if `align_corners` is set, otherwise at their outer edges.
    """
    if padding_mode == "zeros":
        return np.where((index >= 0) & (index < length), index, length)
    if padding_mode == "border" or length == 1:
        return np.clip(index, 0, length - 1)
    period = 2 * (length - 1) if align_corners else 2 * length
    wrapped_index = index % period
    return np.where(wrapped_index < length, wrapped_index, period - wrapped_index - (0 if align_corners else 1))


def _gather_pixels(
    image: Value, indices: Sequence[Array], padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    """Gather from `image` (batch × channels × …) at `indices`, one array (batch × …) per spatial axis.

    Out-of-range indices follow `padding_mode`, and by default give 0.
    """
    pixel_indices = [
        _map_padded_index(index, length, padding_mode, align_corners)
        for index, length in zip(indices, image.shape[2:], strict=True)
    ]
    batch_indices = np.arange(image.shape[0]).reshape(-1, *[1] * (pixel_indices[0].ndim - 1))
    padded_image = image.pad([(0, 0), (0, 0), *[(0, 1)] * len(pixel_indices)])
    index: Any = (batch_indices, slice(None), *pixel_indices)
    return padded_image.map_arrays(lambda array: np.moveaxis(array[index], -1, 1))


def _compute_weighted_pixels(
    arithmetic: Arithmetic, image: Value, taps: Sequence[Sequence[Tap]], *padding_args: Any
) -> Value:
    """Return each pixel that `taps` select from `image` times its weight, stacked along a new last axis.

    `taps` has one list per spatial axis, and each combination gives a term. `padding_args` are the padding mode and
    `align_corners`. A non-finite pixel with zero weight makes its term unspecified, since a kernel may or may not read
    it.
    """
    terms = []
    for corner_taps in itertools.product(*taps):
        weight = functools.reduce(operator.mul, (tap.weight for tap in corner_taps))[:, None]
        pixels = _gather_pixels(image, [tap.index for tap in corner_taps], *padding_args)
        skipped_mask = (weight.data == 0) & ~np.isfinite(pixels.data)
        term = weight * arithmetic.where(Value(arithmetic, skipped_mask), 0.0, pixels)
        terms.append(arithmetic.mark_unspecified(term, skipped_mask))
    return stack(terms, -1)


def _sample_nearest(arithmetic: Arithmetic, image: Value, coordinates: Sequence[Value], *padding_args: Any) -> Value:
    """Return the pixels of `image` nearest to `coordinates`, with a bound that covers the coordinates' errors."""
    y = _gather_pixels(image, [_convert_to_index(np.rint(x.data)) for x in coordinates], *padding_args)
    error_bound: Any = 0.0
    has_error = coordinates[0].error_bound is not None
    sign_combinations = itertools.product((-1, 1), repeat=len(coordinates)) if has_error else ()
    for signs in sign_combinations:
        perturbed_indices = [
            _convert_to_index(np.rint(x.data + sign * x.error_terms[0]))
            for x, sign in zip(coordinates, signs, strict=True)
        ]
        perturbed_pixels = _gather_pixels(image, perturbed_indices, *padding_args)
        error_bound = np.maximum(error_bound, compute_abs_difference(perturbed_pixels.data, y.data))
    return arithmetic.add_error_bound(y, error_bound)


def _compute_grid_sample(
    arithmetic: Arithmetic,
    x: Value,
    grid: Value,
    *,
    mode: str,
    padding_mode: str,
    align_corners: int,
    clamps_coordinates: bool = True,
    uses_affine_form: bool = False,
    swaps_axes: bool = False,
) -> Value:
    """Compute ONNX's GridSample of `x` at the normalized coordinates in `grid`.

    With "border" padding, `clamps_coordinates` clamps a coordinate outside the image before its pixels are chosen;
    otherwise only the pixel indices are clamped. `uses_affine_form` computes a coordinate with one product and one sum.
    `swaps_axes` is the fault of reading the grid's coordinates in reverse order. A sample is unspecified if its
    coordinate is NaN, reaches `_MAX_COORDINATE` or has an error bound above half a pixel. Raises MissingFormulaError
    for an integer `x` unless `mode` is "nearest".
    """
    mode = mode.removeprefix("bi")
    if x.is_integer and mode != "nearest":
        raise MissingFormulaError("interpolating GridSample of integers")
    coordinates = []
    for axis, length in enumerate(x.shape[2:]):
        g = grid[..., axis if swaps_axes else -1 - axis]
        if uses_affine_form:
            coordinate = g * ((length - align_corners) / 2) + (length - 1) / 2
        else:
            coordinate = (g + 1) / 2 * (length - 1.0) if align_corners else ((g + 1) * float(length) - 1) / 2
        out_of_range_mask = np.abs(g.data) > 1
        if padding_mode == "reflection":
            reflection_error = _REFLECTION_ULPS * arithmetic.fmt.eps * (np.abs(coordinate.data) + length)
            coordinate = arithmetic.add_error_bound(coordinate, np.where(out_of_range_mask, reflection_error, 0))
        if padding_mode == "border" and clamps_coordinates:
            clamped = arithmetic.minimum(arithmetic.maximum(coordinate, 0.0), length - 1.0)
            coordinate = arithmetic.where(Value(arithmetic, out_of_range_mask), clamped, coordinate)
        coordinates.append(coordinate)
    if mode == "nearest":
        y = _sample_nearest(arithmetic, x, coordinates, padding_mode, align_corners)
    else:
        compute_taps = {"linear": _compute_linear_taps, "cubic": _compute_cubic_taps}[mode]
        taps = [compute_taps(arithmetic, coordinate) for coordinate in coordinates]
        y = arithmetic.sum(_compute_weighted_pixels(arithmetic, x, taps, padding_mode, align_corners), -1)[..., 0]
    unspecified_masks = [
        ~(np.abs(coordinate.data) < _MAX_COORDINATE) | (coordinate.error_terms[0] > 1 / 2) for coordinate in coordinates
    ]
    return arithmetic.mark_unspecified(y, np.any(unspecified_masks, axis=0)[:, None])


def _make_grid_sample_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the GridSample tile for `window`: the matching part of the grid, and whole image planes."""
    image_shape, grid_shape = layout.shapes
    image_window = (*window[:2], *tiling_rules.make_full_window(image_shape[2:]))
    grid_window = (window[0], *window[2:], range(grid_shape[-1]))
    return Tile([image_window, grid_window], window)


@dataclass(frozen=True)
class _RegionAxisSamples:
    """The sampling taps of a region along one axis, with shape bins × samples."""

    taps: list[Tap]
    has_uncertain_count: bool  # whether the number of samples depends on rounding


def _sample_region_axis(
    arithmetic: Arithmetic, region_bounds: Value, bin_count: int, length: int, attrs: dict[str, Any]
) -> _RegionAxisSamples:
    """Return the taps that sample `bin_count` bins between `region_bounds`, on an image axis of `length`.

    Samples below −1 or above `length` have zero weight. Each bin has `attrs["sampling_ratio"]` samples or, if that is
    not positive, its size rounded up. The result's `has_uncertain_count` is true if float32 gives another count.
    """
    shift = 0.5 if attrs.get("coordinate_transformation_mode") == "half_pixel" else 0.0
    start, end = (region_bounds[i] * attrs["spatial_scale"] - shift for i in range(2))
    bin_size = (end - start if shift else arithmetic.maximum(end - start, 1.0)) / float(bin_count)
    sample_count, has_uncertain_count = attrs["sampling_ratio"], False
    if sample_count <= 0:
        float32_bounds = region_bounds.data.astype(np.float32) * np.float32(attrs["spatial_scale"]) - np.float32(shift)
        sample_count = max(math.ceil(bin_size.data), 0)
        float32_extent = max(float32_bounds[1] - float32_bounds[0], 0 if shift else 1)
        has_uncertain_count = sample_count != max(math.ceil(float32_extent / np.float32(bin_count)), 0)
    sample_offsets = Value(arithmetic, np.arange(sample_count) + 0.5) * bin_size / float(sample_count)
    bin_starts = start + Value(arithmetic, np.arange(bin_count)[:, None] * 1.0) * bin_size
    coordinate = (bin_starts + sample_offsets).reshape(1, bin_count, sample_count)
    taps = _compute_linear_taps(arithmetic, arithmetic.minimum(arithmetic.maximum(coordinate, 0.0), length - 1.0))
    # A sample more than one pixel outside the image has zero weight.
    masked_taps = [
        Tap(tap.index, arithmetic.where(coordinate < -1, 0.0, arithmetic.where(coordinate > length, 0.0, tap.weight)))
        for tap in taps
    ]
    return _RegionAxisSamples(masked_taps, has_uncertain_count)


def _compute_roi_align(
    arithmetic: Arithmetic,
    x: Value,
    regions: Value,
    batch_indices: Value,
    takes_max_of_samples: bool = False,
    **attrs: Any,
) -> Value:
    """Compute ONNX's RoiAlign of `regions` in the images of `x` at `batch_indices`.

    In "max" mode, a bin's result is the largest product of a pixel and its interpolation weight, as in ONNX. With
    `takes_max_of_samples` it is the largest interpolated sample instead. A region without samples gives zeros, and one
    whose sample count depends on rounding is unspecified.
    """
    shape, results = (x.shape[1], attrs["output_height"], attrs["output_width"]), []
    for region_index, batch_index in enumerate(batch_indices.data.tolist()):
        rows = _sample_region_axis(arithmetic, regions[region_index, 1::2], shape[1], x.shape[2], attrs)
        columns = _sample_region_axis(arithmetic, regions[region_index, 0::2], shape[2], x.shape[3], attrs)
        row_taps = [Tap(tap.index[:, :, None, :, None], tap.weight[:, :, None, :, None]) for tap in rows.taps]
        column_taps = [Tap(tap.index[:, None, :, None, :], tap.weight[:, None, :, None, :]) for tap in columns.taps]
        terms = _compute_weighted_pixels(arithmetic, x[batch_index][None], [row_taps, column_taps])[0]
        sample_count = terms.shape[3] * terms.shape[4]
        if not sample_count:
            y = Value(arithmetic, np.zeros(shape))
        elif attrs["mode"] == "avg":
            y = arithmetic.sum(arithmetic.sum(terms, -1), (3, 4, 5)) / float(sample_count)
        elif takes_max_of_samples:
            y = arithmetic.amax(arithmetic.sum(terms, -1), (3, 4, 5))
        else:
            y = _compute_max_weighted_pixel(arithmetic, terms, row_taps, column_taps)
        has_uncertain_count = rows.has_uncertain_count or columns.has_uncertain_count
        results.append(arithmetic.mark_unspecified(y.reshape(*shape), has_uncertain_count))
    return stack(results) if results else Value(arithmetic, np.zeros((0, *shape)))


def _compute_max_weighted_pixel(
    arithmetic: Arithmetic, terms: Value, row_taps: Sequence[Tap], column_taps: Sequence[Tap]
) -> Value:
    """Return the maximum of the weighted pixels `terms` in each bin of a region.

    A sample has four pixels. If it lies on a pixel row or column, some have zero weight and contribute 0. If a weight
    is within its error bound of zero, the bound of a negative maximum is widened to reach 0.
    """
    weights = [a.weight * b.weight for a, b in itertools.product(row_taps, column_taps)]
    stacked_weights = stack(weights, -1)[0]
    included_mask = stacked_weights.data > 0
    included_mask |= included_mask.sum(-1, keepdims=True) < 4
    maximum = arithmetic.amax(arithmetic.where(Value(arithmetic, included_mask), terms, -np.inf), (3, 4, 5))
    weight_bound = stacked_weights.error_terms[0]
    uncertain_mask = ((weight_bound > 0) & (stacked_weights.data <= weight_bound)).any((2, 3, 4), keepdims=True)
    return arithmetic.add_error_bound(maximum, np.where(uncertain_mask, np.maximum(-maximum.data, 0), 0))


def _compute_deform_conv(
    arithmetic: Arithmetic,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    **attrs: Any,
) -> Value:
    """Compute DeformConv: sample `x` linearly at the kernel positions plus `offsets`, and multiply by `w`.

    The samples are multiplied by `mask`, if given, and rounded to the tensor's type; `bias` is added last.
    """
    rank = x.ndim - 2
    batch_size, channel_count = x.shape[:2]
    output_sizes = offsets.shape[2:]
    offset_group_count, tap_count = attrs["offset_group"], math.prod(w.shape[2:])
    strides = attrs.get("strides") or [1] * rank
    dilations = attrs.get("dilations") or [1] * rank
    pads = attrs.get("pads") or [0] * rank
    kernel_positions = np.indices(w.shape[2:]).reshape(rank, tap_count, 1)
    output_positions = np.indices(output_sizes).reshape(rank, 1, -1)
    grouped_offsets = offsets.reshape(batch_size * offset_group_count, tap_count, rank, -1)
    coordinates = []
    for axis in range(rank):
        positions = (
            output_positions[axis] * strides[axis] + kernel_positions[axis] * dilations[axis] - float(pads[axis])
        )
        coordinates.append(grouped_offsets[:, :, axis] + Value(arithmetic, positions))
    image = x.reshape(batch_size * offset_group_count, channel_count // offset_group_count, *x.shape[2:])
    taps = [_compute_linear_taps(arithmetic, coordinate) for coordinate in coordinates]
    columns = arithmetic.sum(_compute_weighted_pixels(arithmetic, image, taps), -1)[..., 0]
    if mask is not None:
        columns = columns * mask.reshape(batch_size * offset_group_count, 1, tap_count, -1)
    columns = round_to_storage_dtype(arithmetic, columns, arithmetic.dtype)
    columns = columns.reshape(batch_size, attrs["group"], -1, math.prod(output_sizes))
    grouped_bias = None if bias is None else bias.reshape(attrs["group"], -1, 1)
    y = arithmetic.dot(w.reshape(attrs["group"], -1, columns.shape[2]), columns, grouped_bias)
    return y.reshape(batch_size, w.shape[0], *output_sizes)


def _prepare_regions(inputs: list[Any], *_: Any) -> None:
    """Make RoiAlign's generated regions and batch indices in `inputs` valid, in place.

    `inputs[1]` holds fractions of the image size, which are scaled to pixels and sorted so that each start precedes its
    end. `inputs[2]` is reduced modulo the batch size.
    """
    corners = np.sort(inputs[1].astype(float).reshape(-1, 2, 2), 1) * inputs[0].shape[:1:-1]
    inputs[1] = corners.reshape(-1, 4).astype(inputs[1].dtype)
    inputs[2] = inputs[2] % len(inputs[0])


def _make_roi_align_config(region_count: int, is_core: bool = False, **attrs: Any) -> Config:
    """Return a RoiAlign configuration with `region_count` regions."""
    attrs = {"output_height": 3, "output_width": 4} | attrs
    return Config(
        [[2, 8 if is_core else 3, 12, 14], [region_count, 4], [region_count]], attrs, is_core, types=("", "", "int64")
    )


_MODES = ("linear", "nearest", "cubic")
_PADDING_MODES = ("zeros", "border", "reflection")
_COORDINATE_MODES = ("half_pixel", "output_half_pixel")

OPS = [
    Op(
        "GridSample",
        _compute_grid_sample,
        [
            make_core_config([1, 4, 16, 16], [1, 12, 12, 2]),
            make_core_config([1, 4, 16, 16], [1, 12, 12, 2], mode="cubic"),
            *(
                make_config([2, 3, 5, 7], [2, 6, 4, 2], mode=mode, padding_mode=padding, align_corners=align_corners)
                for mode in _MODES
                for padding in _PADDING_MODES
                for align_corners in FLAG_VALUES
            ),
            make_config([4, 4, 4, 4], [4, 4, 4, 2]),
            *(make_config([1, 2, 4, 5, 6], [1, 3, 4, 2, 3], mode=mode) for mode in _MODES[:2]),
            Config([[1, 2, 5, 7], [1, 6, 4, 2]], {"mode": "bilinear"}, opset=16),
        ],
        ("normal(0, 1); uniform(-1.3, 1.3)", "uniform(0, 1); uniform(-1, 1)"),
        [
            define_accepted_variant(
                "scaled grid",
                "coordinates as one product and one sum",
                partial(_compute_grid_sample, uses_affine_form=True),
            ),
            define_spec_alternative(
                "clamped taps", "a border that clamps each tap", partial(_compute_grid_sample, clamps_coordinates=False)
            ),
            define_faulty_variant(
                "swapped grid", "a grid whose coordinates are swapped", partial(_compute_grid_sample, swaps_axes=True)
            ),
        ],
        integer_domains=(),
        tiling=_make_grid_sample_tile,
        attribute_choices={"align_corners": FLAG_VALUES, "mode": _MODES, "padding_mode": _PADDING_MODES},
    ),
    Op(
        "RoiAlign",
        _compute_roi_align,
        [
            _make_roi_align_config(4, is_core=True, sampling_ratio=2),
            *(
                _make_roi_align_config(3, mode=mode, sampling_ratio=ratio)
                for mode in ("avg", "max")
                for ratio in (0, 1, 3)
            ),
            _make_roi_align_config(3, coordinate_transformation_mode="output_half_pixel"),
            _make_roi_align_config(3, spatial_scale=0.5),
            _make_roi_align_config(1, output_height=1, output_width=1),
        ],
        ("normal(0, 1); uniform(-0.1, 1.1); uniform(0, 9)", "uniform(0, 1); uniform(0, 1); uniform(0, 9)"),
        [
            define_spec_alternative(
                "samples",
                "the maximum of the interpolated samples",
                partial(_compute_roi_align, takes_max_of_samples=True),
            )
        ],
        prepare_inputs=_prepare_regions,
        index_inputs=(2,),
        attribute_choices={"mode": ("avg", "max"), "coordinate_transformation_mode": _COORDINATE_MODES},
    ),
    Op("DeformConv", _compute_deform_conv, is_matrix_product=True),
]
