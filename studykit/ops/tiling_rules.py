"""Tiling rules: which part of an op's inputs is needed to compute a part of its output.

An op without a rule needs all of every input, which is always correct but slower.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..formats import Array

TILE_ATTRIBUTE_PREFIX = "tile."  # of attributes that only tiles have, and no runtime knows
Shape = tuple[int, ...]
Window = tuple[range, ...]  # the indices along each axis


@dataclass(frozen=True)
class NodeLayout:
    """The shapes and attributes of one node, as a tiling rule sees it. An omitted input has the shape ()."""

    shapes: Sequence[Shape]
    values: Sequence[Array | None]  # of the small inputs that hold indices or shapes
    output_shape: Shape
    attrs: dict[str, Any]  # with ONNX's defaults
    opset: int


@dataclass(frozen=True)
class Tile:
    """The input windows from which a node computes the window `output`, which contains the requested window."""

    inputs: Sequence[Window]
    output: Window
    attrs: dict[str, Any] = field(default_factory=dict)  # the attributes that must change
    input_overrides: dict[int, Array] = field(default_factory=dict)  # the inputs whose values must change, by index


@dataclass(frozen=True)
class WorkspaceSize:
    """The number of elements that a formula holds besides its inputs and outputs. It determines the tile size."""

    copied_count: int = 0  # such as a convolution's windows
    computed_count: int = 0  # each with an error bound, such as attention's scores


TilingRule = Callable[[NodeLayout, Window], Tile]


def get_empty_workspace(_: NodeLayout) -> WorkspaceSize:
    """Return a workspace size of zero, for an op without intermediate tensors."""
    return WorkspaceSize()


def compute_reduction_workspace(layout: NodeLayout) -> WorkspaceSize:
    """Return the workspace size of a reduction, which may compute one term from each input element.

    It counts half of the first input's elements.
    """
    return WorkspaceSize(computed_count=math.prod(layout.shapes[0]) // 2)


def get_first_input_shape(layout: NodeLayout) -> Shape:
    """Return the shape of the node's first input, for an op whose output has that shape."""
    return layout.shapes[0]


def make_full_window(shape: Sequence[int]) -> Window:
    """Return the window that covers a whole tensor of `shape`."""
    return tuple(range(length) for length in shape)


def make_full_tile(layout: NodeLayout, _: Window) -> Tile:
    """Return the tile with all of every input and the whole output: the rule of an op that cannot be tiled."""
    return Tile([make_full_window(shape) for shape in layout.shapes], make_full_window(layout.output_shape))


def broadcast_window(shape: Shape, window: Window) -> Window:
    """Return the window of an input of `shape` that broadcasts to the output `window`."""
    extra_rank = max(len(shape) - len(window), 0)
    aligned_ranges = (*make_full_window(shape[:extra_rank]), *window[max(len(window) - len(shape), 0) :])
    return tuple(
        range(1) if length == 1 else axis_range for length, axis_range in zip(shape, aligned_ranges, strict=True)
    )


def widen_window(window: Window, shape: Shape, axes: Collection[int]) -> Window:
    """Return `window`, widened to the full extent of `shape` along `axes`."""
    full_axes = {axis % len(shape) for axis in axes}
    return tuple(range(shape[axis]) if axis in full_axes else axis_range for axis, axis_range in enumerate(window))


def make_pointwise_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the tile for `window` of an op whose results depend only on the inputs that broadcast to them."""
    return Tile([broadcast_window(shape, window) for shape in layout.shapes], window)


def make_full_axes_rule(get_axes: Callable[[NodeLayout], Collection[int]]) -> TilingRule:
    """Return the tiling rule of an op that is pointwise except that it needs all of the axes `get_axes(layout)`."""

    def make_tile(layout: NodeLayout, window: Window) -> Tile:
        """Return the pointwise tile for `window`, widened along `get_axes(layout)`."""
        return make_pointwise_tile(layout, widen_window(window, layout.output_shape, get_axes(layout)))

    return make_tile


def make_per_channel_rule(get_axes: Callable[[NodeLayout], Collection[int]]) -> TilingRule:
    """Return the tiling rule of an op that needs all of the axes `get_axes(layout)`, and has per-channel parameters.

    The rule widens the window along those axes, and slices each input after the first to the window's channels. If the
    output's rank is below 2, it returns the whole node.
    """

    def make_tile(layout: NodeLayout, window: Window) -> Tile:
        """Return the tile for `window`, widened along `get_axes(layout)`, with the matching per-channel parameters.

        If the output's rank is below 2, the tile is the whole node.
        """
        if len(layout.output_shape) < 2:
            return make_full_tile(layout, window)
        window = widen_window(window, layout.output_shape, get_axes(layout))
        parameter_windows = [window[1 : 1 + len(shape)] for shape in layout.shapes[1:]]
        return Tile([window, *parameter_windows], window)

    return make_tile


def make_reduction_rule(get_axes: Callable[[NodeLayout], Collection[int]]) -> TilingRule:
    """Return the tiling rule of an op that reduces its first input over `get_axes(layout)`, kept or dropped."""

    def make_tile(layout: NodeLayout, window: Window) -> Tile:
        """Return the tile for `window`, with the full extent of the first input along the reduced axes."""
        shape = layout.shapes[0]
        reduced_axes = {axis % len(shape) for axis in get_axes(layout)}
        axis_ranges = list(window)
        if len(window) < len(shape):
            for axis in sorted(reduced_axes):
                axis_ranges.insert(axis, range(1))
        data_window = widen_window(tuple(axis_ranges), shape, reduced_axes)
        return Tile([data_window, *map(make_full_window, layout.shapes[1:])], window)

    return make_tile


def get_axes_from_attribute(layout: NodeLayout) -> range:
    """Return the axis that the node's `axis` attribute names, and all later axes."""
    rank = len(layout.output_shape)
    return range(layout.attrs["axis"] % rank, rank)


def get_spatial_axes(layout: NodeLayout) -> range:
    """Return the axes of the node's first input after the batch and channel axes."""
    return range(2, len(layout.shapes[0]))
