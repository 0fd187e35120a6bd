"""Winograd and FFT convolutions. Each returns the direct result, with the error of its own algorithm.

Libraries differ in where their tiles start, so each result gets the largest error of the positions near it.
"""

import math
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..arithmetic import Arithmetic, Value, stack
from ..formats import Array
from .definition import FastAlgorithm, Formula
from .sliding_windows import SlidingWindows

# The interpolation points, in the order in which they are usually taken. The last point is infinity.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 3, -3, 1 / 3, -1 / 3, 4)
_FFT_TILE_SIZE = 16  # the side of the smallest tile that a library transforms
_FFT_ROUNDINGS = 3  # in each stage of a transform: a twiddle factor, the product with it, and a sum
_SLIDING_FILTER_PRIMITIVE = "sliding filter"


def get_applicable_primitives(windows: SlidingWindows) -> set[str]:
    """Return the names by which fast algorithms recognize that they can compute a convolution with `windows`.

    They are `_SLIDING_FILTER_PRIMITIVE`, for the FFT, and the kernel's shape, such as "3×3 filter", for Winograd's
    algorithm. The set is empty for a strided or dilated convolution, and for a kernel with one element.
    """
    if any(step != 1 for step in (*windows.strides, *windows.dilations)) or math.prod(windows.kernel) == 1:
        return set()
    return {_SLIDING_FILTER_PRIMITIVE, _format_filter_primitive(*windows.kernel)}


def _format_filter_primitive(*kernel_shape: int) -> str:
    """Return the primitive name for a filter of `kernel_shape`, such as "3×3 filter"."""
    return "×".join(map(str, kernel_shape)) + " filter"


@cache
def compute_toom_cook_matrices(output_tile_size: int, filter_size: int) -> tuple[Array, Array, Array]:
    """Return Winograd's matrices (B, G, A) for the data, the filter and the output: y = A·(G·w ∘ B·x)."""
    input_tile_size = output_tile_size + filter_size - 1

    def make_vandermonde_matrix(column_count: int) -> Array:
        """Return the first `column_count` powers of each interpolation point, with a last row for infinity."""
        finite_rows = np.vander(_INTERPOLATION_POINTS[: input_tile_size - 1], column_count, increasing=True)
        return np.vstack([finite_rows, np.eye(column_count)[-1]])

    return (
        np.linalg.inv(make_vandermonde_matrix(input_tile_size)).T.round(12),
        make_vandermonde_matrix(filter_size),
        make_vandermonde_matrix(output_tile_size).T,
    )


def _transform_tiles(matrix: Array, tiles: Value) -> Value:
    """Compute matrix · tile · matrixᵀ for each tile in the last two axes of `tiles`, summing only nonzero terms."""
    for _ in range(2):
        rows = []
        for weights in matrix:
            terms = [tiles[..., int(k), :] * weights[k] for k in np.flatnonzero(weights)]
            rows.append(sum(terms[1:], terms[0]))
        tiles = stack(rows, -1)
    return tiles


def _compute_winograd_variance(
    arithmetic: Arithmetic, x: Value, w: Value, windows: SlidingWindows, group: int, output_tile_size: int
) -> Array:
    """Return each output's error variance in Winograd's convolution of `x` with `w`.

    It is the largest variance in the output's tile, of side `output_tile_size`, and in the adjacent tiles. A tile's NaN
    or infinite variance counts as 0.
    """
    filter_size = w.shape[-1]
    input_tile_size = output_tile_size + filter_size - 1
    data_transform, filter_transform, output_transform = compute_toom_cook_matrices(output_tile_size, filter_size)
    x = Value(arithmetic, x.data).pad([(0, 0), (0, 0), *windows.pads])
    lengths = [length - filter_size + 1 for length in x.shape[2:]]
    x = x.pad([(0, 0), (0, 0), *((0, -length % output_tile_size) for length in lengths)])
    tile_shape = (input_tile_size, input_tile_size)
    tile_starts = slice(None, None, output_tile_size)
    tiles = x.map_arrays(lambda array: sliding_window_view(array, tile_shape, (2, 3))[:, :, tile_starts, tile_starts])
    batch_size, _, tile_row_count, tile_column_count = tiles.shape[:4]
    data = _transform_tiles(data_transform, tiles)
    data = data.reshape(batch_size, group, w.shape[1], tile_row_count * tile_column_count, *tile_shape)
    filters = _transform_tiles(filter_transform, Value(arithmetic, w.data)).reshape(group, -1, w.shape[1], *tile_shape)
    products = arithmetic.dot(filters.transpose(3, 4, 0, 1, 2), data.transpose(0, 4, 5, 1, 2, 3))
    results = _transform_tiles(output_transform, products.transpose(0, 3, 4, 5, 1, 2))
    variance = results.error_terms[1].max((-2, -1)).reshape(batch_size, w.shape[0], tile_row_count, tile_column_count)
    variance = np.nan_to_num(variance, posinf=0)
    padded_variance = np.pad(variance, [(0, 0), (0, 0), (1, 1), (1, 1)])
    neighborhood_max = sliding_window_view(padded_variance, (3, 3), (2, 3)).max((-2, -1))
    return neighborhood_max.repeat(output_tile_size, 2).repeat(output_tile_size, 3)[:, :, : lengths[0], : lengths[1]]


def _compute_max_tile_mean_square(planes: Array) -> Array:
    """Return, for each (batch, channel) plane of `planes`, the largest mean square over tiles of `_FFT_TILE_SIZE`.

    A partial tile at the end of a longer axis counts as zero-padded. NaN and infinite squares count as 0.
    """
    squares = np.nan_to_num(planes * planes, posinf=0)
    for axis in range(2, planes.ndim):
        starts = np.arange(0, planes.shape[axis], _FFT_TILE_SIZE)
        squares = np.add.reduceat(squares, starts, axis) / min(_FFT_TILE_SIZE, planes.shape[axis])
    return squares.max(tuple(range(2, planes.ndim)))


def _compute_fft_variance(arithmetic: Arithmetic, x: Value, w: Value, y: Value, group: int) -> Array:
    """Return the error variance of each output plane of `y`, the convolution of `x` with `w`, through the FFT.

    By Parseval's theorem, a relative error of the spectrum is that of the tile's mean square. There are three
    transforms, and between them a complex sum over the channels.
    """
    channel_count = w.shape[1]
    filter_taps = w.data.reshape(group, -1, channel_count, math.prod(w.shape[2:]))
    # The filter's power gain for noise or for a constant plane, whichever is larger.
    gain = np.maximum((filter_taps * filter_taps).sum(-1), filter_taps.sum(-1) ** 2)
    input_power = _compute_max_tile_mean_square(x.data).reshape(x.shape[0], group, channel_count, 1)
    term_power = (gain @ input_power).reshape(y.shape[:2])
    output_power = _compute_max_tile_mean_square(y.data)
    stage_count = sum(math.ceil(math.log2(max(length, 2 * _FFT_TILE_SIZE))) for length in x.shape[2:])
    transform_variance = _FFT_ROUNDINGS * stage_count * (2 * term_power + output_power)
    sum_variance = 2 * channel_count * (output_power / 3 + term_power / 2)
    u = arithmetic.fmt.eps / 2
    return (u * u / 3 * (transform_variance + sum_variance)).reshape(*y.shape[:2], *[1] * (y.ndim - 2))


def _compute_fast_conv(
    direct_conv: Formula,
    required_primitive: str,
    output_tile_size: int,
    arithmetic: Arithmetic,
    x: Value,
    w: Value,
    bias: Any = None,
    **attrs: Any,
) -> Value:
    """Return `direct_conv`'s result, with the error variance of a fast convolution algorithm added.

    The algorithm is Winograd's with tiles of side `output_tile_size`, or the FFT if that is 0. Nothing is added if
    `required_primitive` is not among this convolution's `get_applicable_primitives`, or if the result or `w` is empty.
    """
    y = direct_conv(arithmetic, x, w, bias, **attrs)
    group = attrs.pop("group")
    attrs["kernel_shape"] = w.shape[2:]
    windows = SlidingWindows.from_attributes(x.shape[2:], **attrs)
    if required_primitive not in get_applicable_primitives(windows) or not y.data.size or not w.data.size:
        return y
    if output_tile_size:
        return arithmetic.add_modelled_error(
            y, lambda bounds: _compute_winograd_variance(bounds, x, w, windows, group, output_tile_size)
        )
    return arithmetic.add_modelled_error(y, lambda bounds: _compute_fft_variance(bounds, x, w, y, group))


def make_fast_algorithms(direct_conv: Formula) -> list[FastAlgorithm]:
    """Return the fast algorithms for the convolution formula `direct_conv`, from most to least accurate.

    The smallest Winograd tile has about the error of the direct sum. The others lose up to two digits, which
    float32 can spare and a 16-bit format cannot. The largest loses four.
    """

    def define_winograd(
        output_tile_size: int, filter_size: int, narrowest_accepted_format: str | None
    ) -> FastAlgorithm:
        """Define Winograd's algorithm for square output tiles of `output_tile_size` and filters of `filter_size`.

        `narrowest_accepted_format` is the least precise format in which it is accepted; None means that there is none.
        """
        description = f"Winograd's algorithm for {filter_size}×{filter_size} filters"
        primitive = _format_filter_primitive(filter_size, filter_size)
        formula = partial(_compute_fast_conv, direct_conv, primitive, output_tile_size)
        # The positions of a tile weight the interpolation points by their powers.
        has_uneven_error = max(_INTERPOLATION_POINTS[: output_tile_size + filter_size - 2]) > 1
        name = f"winograd {output_tile_size}x{filter_size}"
        return FastAlgorithm(
            name, description, formula, primitive, narrowest_accepted_format, output_tile_size, has_uneven_error
        )

    return [
        define_winograd(2, 3, "bfloat16"),
        FastAlgorithm(
            "fft",
            "a convolution through the FFT",
            partial(_compute_fast_conv, direct_conv, _SLIDING_FILTER_PRIMITIVE, 0),
            _SLIDING_FILTER_PRIMITIVE,
            "float32",
        ),
        define_winograd(4, 3, "float32"),
        define_winograd(6, 3, "float32"),
        define_winograd(2, 5, "float32"),
        define_winograd(4, 5, "float32"),
        define_winograd(9, 5, None),
    ]
