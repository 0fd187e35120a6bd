"""Convolutions, as one matrix product over the gathered windows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, concatenate
from ..formats import Array
from . import fast_convolution, tiling_rules
from .definition import (
    Formula,
    Op,
    adapt_variants,
    add_initializer_configs,
    define_accepted_variant,
    define_faulty_variant,
    make_config,
    make_core_config,
)
from .matmul import DOMAINS
from .sliding_windows import SlidingWindows, make_sliding_window_tile
from .tiling_rules import NodeLayout, Tile, Window, WorkspaceSize

_CHANNEL_BLOCK_BYTES = 128  # bytes of channels that cuDNN's Hopper kernels load for each tap
_ALL_CHANNELS_BYTES = 2**40
_MAX_PATCH_ELEMENTS = 2**24


def compute_conv(
    arithmetic: Arithmetic,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    pads_with_edge: bool = False,
    channel_block_bytes: int = 0,
    allows_fast_algorithms: bool = True,
    **attrs: Any,
) -> Value:
    """Compute the convolution of `x` with the weights `w`, plus `bias`, over any number of spatial axes.

    `pads_with_edge` injects the fault of padding with the edge's values. A nonzero `channel_block_bytes` orders the
    summed terms as for channels-last tensors: by block of channels of that size, then by kernel position, then by
    channel. If `allows_fast_algorithms` is true and `x` is a float, the names of the applicable Winograd and FFT
    primitives are added to `arithmetic.used_primitives`; the result is the same. Raises ValueError if `w` and `group`
    do not fit `x`.
    """
    if x.ndim != w.ndim or x.shape[1] != w.shape[1] * group or w.shape[0] % group:
        raise ValueError(f"weights {list(w.shape)} in {group} group(s) do not fit the input {list(x.shape)}")
    rank, batch_size, output_channels = x.ndim - 2, x.shape[0], w.shape[0]
    attrs["kernel_shape"] = w.shape[2:]
    windows = SlidingWindows.from_attributes(x.shape[2:], **attrs)
    patches = windows.gather_edge_padded_patches(x) if pads_with_edge else windows.gather_patches(x)
    output_shape = (batch_size, output_channels, *patches.shape[2 : 2 + rank])
    term_count = math.prod(w.shape[1:])
    columns = patches.transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    if allows_fast_algorithms and not x.is_integer:
        arithmetic.used_primitives |= fast_convolution.get_applicable_primitives(windows)
    term_order: Any = slice(None)
    if channel_block_bytes and term_count:
        channels_per_block = channel_block_bytes // arithmetic.dtype.itemsize
        channel, tap = np.divmod(np.arange(term_count), math.prod(windows.kernel))
        term_order = np.lexsort((channel, tap, channel // channels_per_block))
    filters = w.reshape(group, output_channels // group, term_count)[..., term_order]
    if bias is not None:
        bias = arithmetic.broadcast_along_axis("the bias", bias, output_shape, 1)
        bias = bias.map_arrays(lambda array: np.broadcast_to(array, output_shape))

    def compute_band(rows: slice) -> Value:
        """Compute the outputs at the slice `rows` of the first spatial axis."""
        band_columns = columns[(*[slice(None)] * (2 + rank), rows)]
        lengths = band_columns.shape[2 + rank :]
        position_count = math.prod(lengths)
        band_bias = None
        if bias is not None:
            band_bias = bias[:, :, rows].reshape(batch_size, group, output_channels // group, position_count)
        patch_matrix = band_columns.reshape(batch_size, group, term_count, position_count)[:, :, term_order]
        product = arithmetic.dot_with_bias(filters, patch_matrix, band_bias)
        return product.reshape(batch_size, output_channels, *lengths)

    # Each output position has a copy of its window, so a large image is computed in bands.
    rows_per_band = max(_MAX_PATCH_ELEMENTS * output_shape[2] // max(columns.data.size, 1), 1)
    if rows_per_band >= output_shape[2]:
        return compute_band(slice(None))
    first_rows = range(0, output_shape[2], rows_per_band)
    return concatenate([compute_band(slice(first_row, first_row + rows_per_band)) for first_row in first_rows], 2)


def make_conv_tile(layout: NodeLayout, window: Window, weights_index: int = 1) -> Tile:
    """Return the tile that computes the output `window` of a convolution whose weights are input `weights_index`.

    Any other input is a scalar, has one value per output channel, or has the output's shape. A grouped convolution's
    tile covers all output channels.
    """
    input_shape, weights_shape = layout.shapes[0], layout.shapes[weights_index]
    if layout.attrs.get("group", 1) > 1:
        window = tiling_rules.widen_window(window, layout.output_shape, [1])
    tile = make_sliding_window_tile(replace(layout, attrs=layout.attrs | {"kernel_shape": weights_shape[2:]}), window)
    batch, _, *spatial_ranges = tile.inputs[0]
    output_channels = tile.output[1]
    inputs = [
        (output_channels,) if shape == weights_shape[:1] else tiling_rules.broadcast_window(shape, tile.output)
        for shape in layout.shapes
    ]
    inputs[0] = (batch, range(input_shape[1]), *spatial_ranges)
    inputs[weights_index] = (output_channels, *tiling_rules.make_full_window(weights_shape[1:]))
    return replace(tile, inputs=inputs)


def compute_patch_workspace(layout: NodeLayout, weights_index: int = 1) -> WorkspaceSize:
    """Return a convolution's workspace size: one copy of the window, over all channels, per output position."""
    position_count = layout.output_shape[0] * math.prod(layout.output_shape[2:])
    return WorkspaceSize(
        copied_count=position_count * layout.shapes[0][1] * math.prod(layout.shapes[weights_index][2:])
    )


def infer_conv_shape(layout: NodeLayout) -> tiling_rules.Shape:
    """Return the output shape of the convolution that `layout` describes."""
    input_shape, weights_shape = layout.shapes[:2]
    keys = ("strides", "dilations", "pads", "auto_pad")
    windows = SlidingWindows.from_attributes(
        input_shape[2:], weights_shape[2:], **{key: layout.attrs[key] for key in keys if key in layout.attrs}
    )
    axis_parameters = zip(
        input_shape[2:], windows.kernel, windows.strides, windows.dilations, windows.pads, strict=True
    )
    spatial_lengths = [
        (length + sum(pads) - (kernel_size - 1) * dilation - 1) // stride + 1
        for length, kernel_size, stride, dilation, pads in axis_parameters
    ]
    return (input_shape[0], weights_shape[0], *spatial_lengths)


def _make_conv_transpose_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the ConvTranspose tile for `window`: the input ranges that contribute to it, and pads that crop to it.

    It covers all channels if `group` exceeds 1, and all spatial positions if `output_shape` or `auto_pad` is set.
    """
    input_shape, weights_shape, *bias_shapes = layout.shapes
    rank = len(input_shape) - 2
    weights_window = (range(weights_shape[0]), window[1], *tiling_rules.make_full_window(weights_shape[2:]))
    if layout.attrs["group"] > 1:
        window = tiling_rules.widen_window(window, layout.output_shape, [1])
        weights_window = tiling_rules.make_full_window(weights_shape)
    strides, dilations = (layout.attrs.get(key) or [1] * rank for key in ("strides", "dilations"))
    pads = layout.attrs.get("pads") or [0] * 2 * rank
    input_ranges, pads_before, pads_after, output_padding = [], [], [], []
    for axis, output_range in enumerate(window[2:]):
        stride = strides[axis]
        kernel_extent = (weights_shape[2 + axis] - 1) * dilations[axis]
        # `start` and `stop` index the result before it is cropped.
        start = output_range.start + pads[axis]
        stop = output_range.stop + pads[axis]
        first = min(max((start - kernel_extent) // stride, 0), input_shape[2 + axis] - 1)
        last = min((stop - 1) // stride, input_shape[2 + axis] - 1)
        input_ranges.append(range(first, last + 1))
        pads_before.append(start - first * stride)
        overhang = last * stride + kernel_extent + 1 - stop
        pads_after.append(max(overhang, 0))
        output_padding.append(max(-overhang, 0))
    attrs = {"pads": pads_before + pads_after, "output_padding": output_padding}
    if layout.attrs.get("output_shape") or layout.attrs["auto_pad"] not in ("NOTSET", ""):
        window = tiling_rules.widen_window(window, layout.output_shape, tiling_rules.get_spatial_axes(layout))
        input_ranges = list(tiling_rules.make_full_window(input_shape[2:]))
        attrs = {}
    inputs = [(window[0], range(input_shape[1]), *input_ranges), weights_window]
    return Tile(inputs + [window[1 : 1 + len(shape)] for shape in bias_shapes], window, attrs)


def _compute_conv_transpose(
    arithmetic: Arithmetic,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    convolve: Formula = compute_conv,
) -> Value:
    """Compute ConvTranspose as a convolution of `x`, dilated by its strides, with the flipped kernel.

    `convolve` is used only if all `strides` are 1; otherwise `compute_conv` is, without fast algorithms.
    """
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads, output_padding = pads or [0] * 2 * rank, output_padding or [0] * rank
    dilated_shape, input_slices, crop_slices = list(x.shape[:2]), [], []
    for i, size in enumerate(x.shape[2:]):
        kernel_extent = (w.shape[2 + i] - 1) * dilations[i]
        span = (size - 1) * strides[i] + 1
        uncropped_length = span + kernel_extent + output_padding[i]
        pad_before, length = pads[i], uncropped_length - pads[i] - pads[rank + i]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[i - rank] if output_shape else size * strides[i]
            total_padding = max(uncropped_length - length, 0)
            pad_before = total_padding // 2 if auto_pad == "SAME_UPPER" else total_padding - total_padding // 2
        dilated_shape.append(max(kernel_extent + span, pad_before + length + kernel_extent))
        input_slices.append(slice(kernel_extent, kernel_extent + span, strides[i]))
        crop_slices.append(slice(pad_before, pad_before + length + kernel_extent))

    def dilate_input(array: Array) -> Array:
        """Return `array` with zeros inserted between and around its elements, cropped by the pads."""
        dilated = np.zeros(dilated_shape, array.dtype)
        dilated[:, :, *input_slices] = array
        return dilated[:, :, *crop_slices]

    kernel = w.shape[2:]
    flipped_weights = w[(..., *[slice(None, None, -1)] * rank)].reshape(group, -1, w.shape[1], *kernel)
    weights = flipped_weights.transpose(0, 2, 1, *range(3, 3 + rank)).reshape(group * w.shape[1], -1, *kernel)
    if any(stride != 1 for stride in strides):  # libraries use no fast algorithm on an input that is mostly zeros
        convolve = partial(compute_conv, allows_fast_algorithms=False)
    return convolve(arithmetic, x.map_arrays(dilate_input), weights, bias, group=group, dilations=dilations)


OPS = [
    Op(
        "Conv",
        compute_conv,
        [
            *add_initializer_configs(make_core_config([1, 8, 8, 8], [8, 8, 3, 3], [8], pads=[1, 1, 1, 1])),
            *add_initializer_configs(make_core_config([1, 64, 6, 6], [8, 64, 3, 3], [8])),
            *(make_config([1, c, 5, 5], [c, c, 3, 3], [c]) for c in (1, 2, 3, 4, 5, 16, 17)),
            *add_initializer_configs(
                make_config([2, 4, 4, 4], [4, 4, 1, 1], [4]), make_config([1, 8, 7, 7], [8, 1, 3, 3], [8], group=8)
            ),
            make_config([1, 6, 9, 7], [4, 3, 3, 2], group=2, strides=[2, 1]),
            make_config([1, 3, 9, 9], [5, 3, 3, 3], dilations=[2, 3], pads=[0, 1, 2, 3]),
            *(
                make_config([1, 2, 6, 7], [3, 2, 2, 4], auto_pad=p, strides=[1, 2])
                for p in ("SAME_UPPER", "SAME_LOWER")
            ),
            make_config([2, 3, 17], [4, 3, 5], [4], pads=[2, 1], strides=[2]),
            make_config([1, 2, 4, 5, 6], [3, 2, 2, 3, 2], [3]),
        ],
        DOMAINS,
        [define_faulty_variant("edge", "padding that repeats the edge", partial(compute_conv, pads_with_edge=True))],
        tiling=make_conv_tile,
        workspace_size=compute_patch_workspace,
        is_matrix_product=True,
        fast_algorithms=fast_convolution.make_fast_algorithms(compute_conv),
        term_orders=[
            define_accepted_variant(
                "channels last",
                "the channels innermost",
                partial(compute_conv, channel_block_bytes=_ALL_CHANNELS_BYTES),
            ),
            define_accepted_variant(
                "channel runs",
                "runs of channels innermost",
                partial(compute_conv, channel_block_bytes=_CHANNEL_BLOCK_BYTES),
            ),
        ],
    ),
    Op(
        "ConvTranspose",
        _compute_conv_transpose,
        [
            *add_initializer_configs(make_core_config([1, 8, 6, 6], [8, 4, 3, 3], [4], strides=[2, 2])),
            *(make_config([1, c, 4, 4], [c, c, 3, 3], [c]) for c in (1, 2, 3, 4, 5, 16, 17)),
            *add_initializer_configs(make_config([1, 4, 5, 4], [4, 3, 3, 2], [6], group=2)),
            make_config([2, 3, 4, 4], [3, 2, 3, 3], strides=[3, 2], pads=[1, 0, 2, 1], output_padding=[1, 1]),
            make_config([1, 2, 4, 4], [2, 2, 2, 2], dilations=[2, 3]),
            make_config([1, 2, 3, 3], [2, 2, 3, 3], strides=[2, 2], output_shape=[6, 6]),
            *(
                make_config([1, 2, 3, 4], [2, 3, 3, 3], auto_pad=p, strides=[2, 2])
                for p in ("SAME_UPPER", "SAME_LOWER")
            ),
            make_config([2, 3, 9], [3, 4, 5], [4], strides=[2]),
            make_config([1, 2, 3, 4, 3], [2, 3, 2, 3, 2], [3]),
        ],
        DOMAINS,
        tiling=_make_conv_transpose_tile,
        workspace_size=compute_patch_workspace,
        is_matrix_product=True,
        fast_algorithms=adapt_variants(
            fast_convolution.make_fast_algorithms(compute_conv),
            lambda formula: partial(_compute_conv_transpose, convolve=formula),
        ),
    ),
]
