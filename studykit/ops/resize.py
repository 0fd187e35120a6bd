"""Resize, computed one axis at a time.

Kernels compute source coordinates in float32. Where that is inexact, the error bound admits the result of a
coordinate a few roundings away: either neighbour at a tie, or a slightly different weight.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..errors import check_size
from ..formats import Array
from . import tiling_rules
from .definition import Op, define_spec_alternative, make_config, make_core_config
from .signature import MissingFormulaError
from .tiling_rules import NodeLayout, Tile, Window

_COORDINATE_RELATIVE_ERROR = 4 * 2.0**-24  # a coordinate takes a reciprocal, a product and two sums in float32
# A tile's window along the resized axes
_TILE_STARTS = f"{tiling_rules.TILE_ATTRIBUTE_PREFIX}firsts"
_TILE_STOPS = f"{tiling_rules.TILE_ATTRIBUTE_PREFIX}stops"
_NEAREST_MODES: dict[str, Any] = {
    "round_prefer_floor": lambda c: np.ceil(c - 0.5),
    "round_prefer_ceil": lambda c: np.floor(c + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _compute_source_coordinates(
    mode: str, input_length: int, output_length: int, scale: float, roi: Sequence[float]
) -> tuple[Array, Array]:
    """Return each output element's coordinate in the input under `mode`, and a bound on its float32 error.

    For "align_corners", the bound also covers an output length that is not rounded down. Raises MissingFormulaError for
    an unknown `mode`.
    """
    i, step, origin = np.arange(output_length), 1 / scale, 0.0
    if mode in ("half_pixel", "half_pixel_symmetric") or (mode == "pytorch_half_pixel" and output_length > 1):
        symmetric_shift = input_length / 2 * (1 - output_length / (scale * input_length)) if "symmetric" in mode else 0
        origin = 0.5 * step - 0.5 + symmetric_shift
    elif mode == "tf_half_pixel_for_nn":
        origin = 0.5 * step
    elif mode in ("align_corners", "tf_crop_and_resize"):
        low, high = roi if mode == "tf_crop_and_resize" else (0, 1)
        step = (high - low) * (input_length - 1) / max(output_length - 1, 1)
        origin = (low if output_length > 1 or mode == "align_corners" else (low + high) / 2) * (input_length - 1)
    elif mode not in ("asymmetric", "pytorch_half_pixel"):
        raise MissingFormulaError(f"Resize with {mode}")
    coordinates = origin + i * step
    is_exact = math.frexp(step)[0] in (0, 0.5) and origin * 256 % 1 == 0
    if is_exact:
        coordinate_error = np.zeros(output_length)
    else:
        coordinate_error = _COORDINATE_RELATIVE_ERROR * (np.abs(coordinates) + abs(origin) + 0.5 * bool(origin))
    if mode == "align_corners" and scale * input_length != output_length and scale * input_length > 1:
        # ONNX's text divides by the output's length, and its tests by that length before rounding down.
        coordinate_error = coordinate_error + np.abs(i * (input_length - 1) / (scale * input_length - 1) - coordinates)
    return coordinates, coordinate_error


def _compute_taps(
    coordinates: Array, input_length: int, filter_scale: float, attrs: dict[str, Any]
) -> tuple[Array, Array]:
    """Return the input indices that interpolation at `coordinates` reads, and their normalized weights.

    `filter_scale` widens the filter for antialiasing. Out-of-range indices are clamped, and have zero weight if `attrs`
    sets `exclude_outside`.
    """
    radius = math.ceil((2 if attrs["mode"] == "cubic" else 1) * filter_scale)
    index = np.floor(coordinates)[:, None] + np.arange(1 - radius, radius + 1)
    d = np.abs(index - coordinates[:, None]) / filter_scale
    a = attrs.get("cubic_coeff_a", -0.75)
    weights = np.maximum(1 - d, 0)
    if attrs["mode"] == "cubic":
        outer_weights = np.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0)
        weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, outer_weights)
    if attrs.get("exclude_outside"):
        weights = np.where((index >= 0) & (index < input_length), weights, 0)
    return np.clip(index, 0, input_length - 1).astype(int), weights / weights.sum(-1, keepdims=True)


def _sample_last_axis(
    arithmetic: Arithmetic, x: Value, coordinates: Array, filter_scale: float, attrs: dict[str, Any]
) -> Value:
    """Interpolate the last axis of `x` at `coordinates`, with the mode in `attrs`.

    Except in nearest mode, a result with a non-finite tap is unspecified.
    """
    input_length = x.shape[-1]
    if attrs["mode"] == "nearest":
        index = _NEAREST_MODES[attrs["nearest_mode"]](coordinates)
        return x[..., np.clip(index, 0, input_length - 1).astype(int)]
    index, weights = _compute_taps(coordinates, input_length, filter_scale, attrs)
    taps = x[..., index]
    y = arithmetic.sum(arithmetic.where(Value(arithmetic, weights == 0), 0.0, taps * weights), -1)[..., 0]
    # Weights come from a polynomial or a difference, so their error is absolute; a + w·(b − a) is alike.
    error_factor = 16 if attrs["mode"] == "cubic" else 1
    tap_magnitude = np.abs(np.nan_to_num(taps.data, posinf=0, neginf=0)).sum(-1)
    y = arithmetic.add_error_bound(y, error_factor * arithmetic.fmt.eps / 2 * tap_magnitude)
    # A kernel may or may not multiply a non-finite tap by a zero weight.
    return arithmetic.mark_unspecified(y, ~np.isfinite(taps.data).all(-1))


def _compute_resize(
    arithmetic: Arithmetic,
    x: Value,
    *optional_inputs: Value | None,
    axes: Sequence[int] = (),
    downsample_rounding: str = "ceil",
    **attrs: Any,
) -> Value:
    """Compute ONNX's Resize of `x`. `optional_inputs` are roi, scales and sizes, or only scales before opset 11.

    `downsample_rounding` is the nearest mode for downsampling before opset 11, which ONNX does not specify. Raises
    ValueError without scales or sizes, MissingFormulaError for an integer `x` unless the mode is "nearest", and
    InputError if the result exceeds the size limit.
    """
    optional_inputs = (None, *optional_inputs) if arithmetic.opset < 11 else optional_inputs
    roi, scales, sizes = (
        v.data if v is not None and v.data.size else None for v in (*optional_inputs, None, None, None)[:3]
    )
    if x.is_integer and attrs["mode"] != "nearest":
        raise MissingFormulaError("interpolating Resize of integers")
    axes = axes or range(x.ndim)
    input_lengths = np.array([x.shape[axis] for axis in axes])
    policy = attrs.get("keep_aspect_ratio_policy", "stretch")
    if sizes is not None:
        scales = sizes / input_lengths
        if policy != "stretch":
            scales = np.full(len(input_lengths), scales.min() if policy == "not_larger" else scales.max())
            sizes = np.floor(scales * input_lengths + 0.5)
    elif scales is not None:
        sizes = np.floor(scales.astype(np.float32) * input_lengths.astype(np.float32))
    else:
        raise ValueError("Resize needs scales or sizes")
    mode = attrs.get("coordinate_transformation_mode", "asymmetric")
    lengths = {axis % x.ndim: output_length for axis, output_length in zip(axes, sizes, strict=False)}
    check_size("the result of Resize", [int(lengths.get(axis, n)) for axis, n in enumerate(x.shape)])
    extrapolation_mask = np.zeros([1] * x.ndim, bool)
    for i, axis in enumerate(axes):
        if scales[i] == 1 and mode != "tf_crop_and_resize":
            continue
        bounds = (0, 1) if roi is None else (roi[i], roi[len(axes) + i])
        coordinates, coordinate_error = _compute_source_coordinates(
            mode, int(input_lengths[i]), int(sizes[i]), float(scales[i]), bounds
        )
        if _TILE_STARTS in attrs:
            tile_slice = slice(attrs[_TILE_STARTS][axis], attrs[_TILE_STOPS][axis])
            coordinates = coordinates[tile_slice]
            coordinate_error = coordinate_error[tile_slice]
        filter_scale = max(1 / scales[i], 1) if attrs.get("antialias") else 1
        if arithmetic.opset < 11:  # the text does not say which neighbour; ONNX's tests take the later when shrinking
            attrs["nearest_mode"] = downsample_rounding if scales[i] < 1 else "floor"
        rows = x.map_arrays(lambda array, axis=axis: np.swapaxes(array, axis, -1))  # type: ignore[misc]
        y = _sample_last_axis(arithmetic, rows, coordinates, filter_scale, attrs)
        if coordinate_error.any():
            exact_arithmetic = Arithmetic()
            exact_rows = Value(exact_arithmetic, rows.data)
            perturbed_coordinates = [coordinates + sign * coordinate_error for sign in (0, -1, 1)]
            nominal, *perturbed_samples = (
                _sample_last_axis(exact_arithmetic, exact_rows, sample_coordinates, filter_scale, attrs).data
                for sample_coordinates in perturbed_coordinates
            )
            deviations = [
                np.where(perturbed == nominal, 0, np.abs(perturbed * 1.0 - nominal)) for perturbed in perturbed_samples
            ]
            y = arithmetic.add_error_bound(y, np.nan_to_num(np.maximum(*deviations), nan=np.inf, posinf=np.inf))
        x = y.map_arrays(lambda array, axis=axis: np.swapaxes(array, axis, -1))  # type: ignore[misc]
        out_of_range_mask = (coordinates < -coordinate_error) | (coordinates > input_lengths[i] - 1 + coordinate_error)
        axis_mask = np.swapaxes(out_of_range_mask.reshape([1] * (x.ndim - 1) + [-1]), axis, -1)
        extrapolation_mask = extrapolation_mask | axis_mask
    if mode == "tf_crop_and_resize":
        extrapolation_value = np.array(attrs["extrapolation_value"], x.data.dtype)
        return arithmetic.where(Value(arithmetic, extrapolation_mask), extrapolation_value, x)
    return x


def _compute_upsample(
    arithmetic: Arithmetic, x: Value, scales_input: Value | None = None, *, mode: str, scales: Sequence[float] = ()
) -> Value:
    """Compute Upsample, the predecessor of Resize, from `scales_input` or, if that is None, the attribute `scales`."""
    return _compute_resize(arithmetic, x, scales_input or Value(arithmetic, np.array(scales)), mode=mode)


def _make_resize_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the Resize tile that computes the output `window`.

    The input is sliced along the axes that are not resized, and taken whole along the others. The tile is the whole
    node if the node uses "tf_crop_and_resize", has an `axes` attribute or keeps the aspect ratio.
    """
    input_shape = layout.shapes[0]
    is_cropping = layout.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropping or "axes" in layout.attrs or layout.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return tiling_rules.make_full_tile(layout, window)
    sizes = layout.values[3] if len(layout.values) > 3 else None
    if sizes is not None and not sizes.size:
        sizes = None
    output_lengths = layout.output_shape if sizes is None else sizes
    resized_axes = [axis for axis, length in enumerate(output_lengths) if length != input_shape[axis]]
    scales = layout.values[1 if layout.opset < 11 else 2]
    if scales is not None and scales.size:
        resized_axes = np.flatnonzero(scales != 1).tolist()
    inputs = [
        tiling_rules.widen_window(window, input_shape, resized_axes),
        *map(tiling_rules.make_full_window, layout.shapes[1:]),
    ]
    parent_starts = layout.attrs.get(_TILE_STARTS, [0] * len(input_shape))  # the node may be a tile itself
    starts = [start + axis_range.start for start, axis_range in zip(parent_starts, window, strict=True)]
    attrs = {
        _TILE_STARTS: starts,
        _TILE_STOPS: [start + len(axis_range) for start, axis_range in zip(starts, window, strict=True)],
    }
    if sizes is not None:
        lengths = [sizes[axis] if axis in resized_axes else len(axis_range) for axis, axis_range in enumerate(window)]
        return Tile(inputs, window, attrs, {3: np.array(lengths)})
    return Tile(inputs, window, attrs)


_TAP_COUNTS = {"linear": 2, "cubic": 4}  # along one axis
_COORDINATE_MODES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")

OPS = [
    Op(
        "Resize",
        _compute_resize,
        [
            make_core_config([1, 4, 8, 8], mode="linear", scales=[1.0, 1.0, 2.0, 2.0]),
            make_core_config([1, 4, 12, 12], mode="linear", sizes=[1, 4, 17, 7]),
            *(
                make_config([1, 2, 5, 8], mode=mode, sizes=sizes, coordinate_transformation_mode=transform)
                for mode in ("nearest", "linear", "cubic")
                for transform in _COORDINATE_MODES
                for sizes in ([1, 2, 9, 16], [1, 2, 3, 1])
            ),
            *(make_config([1, 3, 4, 8], scales=[1.0, 1.0, 2.0, 0.5], nearest_mode=mode) for mode in _NEAREST_MODES),
            *(make_config([1, c, 4, 4], mode="linear", scales=[1.0, 1.0, 1.5, 1.5]) for c in (1, 2, 3, 4, 5)),
            make_config([1, 4, 4, 3], mode="linear", scales=[1.0, 2.0, 2.0, 1.0]),
            make_config([1, 2, 9, 9], mode="linear", antialias=1, sizes=[1, 2, 4, 3]),
        ],
        ("uniform(-1, 1)", "uniform(0, 1)", "normal(100, 1)"),
        [
            define_spec_alternative(
                "floor", "the earlier neighbour at opset 10", partial(_compute_resize, downsample_rounding="floor")
            )
        ],
        integer_domains=(),
        tiling=_make_resize_tile,
        workspace_size=lambda layout: tiling_rules.WorkspaceSize(
            computed_count=_TAP_COUNTS.get(layout.attrs["mode"], 0) * math.prod(layout.output_shape)
        ),
        required_attributes=lambda shapes: {"mode": "linear", "scales": [1.0] * (len(shapes[0]) - 2) + [2.0, 2.0]},
    ),
    Op("Upsample", _compute_upsample),
]
