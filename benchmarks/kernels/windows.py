"""Convolutions and pools, over one image."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .arithmetic import KernelArithmetic
from .assembly import ProblemSpec, make_node
from .draws import ProblemSampler

# The transforms of Winograd's F(2×2, 3×3), for the data, the filter and the result.
WINOGRAD_TRANSFORMS = (
    [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
    [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
    [[1, 1, 1, 0], [0, 1, -1, -1]],
)


def extract_patches(
    x: np.ndarray, size: int = 3, stride: int = 1, pads: tuple[int, int] = (1, 1), pad_mode: str = "constant"
) -> np.ndarray:
    """Return the `size`×`size` windows of the padded image `x`, as [channel, row, column, tap]."""
    padded = np.pad(x[0], [(0, 0), pads, pads], mode=pad_mode)
    view = sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::stride, ::stride]
    return view.reshape(*view.shape[:3], -1)


def convolve_patches(arithmetic: KernelArithmetic, windows: np.ndarray, w: np.ndarray, groups: int = 1) -> np.ndarray:
    """Return the convolution of the patches `windows` with `w`, as one matrix product per group."""
    _, height, width, _ = windows.shape
    columns = windows.transpose(0, 3, 1, 2).reshape(groups, -1, height * width)
    filters = w.reshape(groups, len(w) // groups, -1)
    return arithmetic.dot(filters, columns).reshape(1, -1, height, width)


def convolve_by_winograd(arithmetic: KernelArithmetic, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Return the padded 3×3 convolution of `x`, whose sides are even, with `w` by Winograd's F(2×2, 3×3)."""
    data_transform, filter_transform, output_transform = (
        np.array(matrix, arithmetic.dtype) for matrix in WINOGRAD_TRANSFORMS
    )
    tiles = extract_patches(x, size=4, stride=2)
    tiles = data_transform @ tiles.reshape(*tiles.shape[:3], 4, 4) @ data_transform.T
    filters = filter_transform @ w @ filter_transform.T
    products = filters[:, :, None, None] * tiles
    blocks = output_transform @ arithmetic.sum(np.moveaxis(products, 1, -1)) @ output_transform.T
    return blocks.transpose(0, 1, 3, 2, 4).reshape(1, len(w), *x.shape[2:])


def make_conv_spec(sampler: ProblemSampler, depthwise: bool = False) -> ProblemSpec:
    """Return a random 3×3 Conv problem, optionally `depthwise`, with its kernel variants."""
    channels_per_group = 1 if depthwise else sampler.draw_length(64, min_length=2, max_float16_length=28)
    groups = 6 if depthwise else sampler.choose_option([1, 1, 2])
    stride = sampler.choose_option([1, 1, 2])
    x = sampler.draw_data(1, channels_per_group * groups, 6, 6)
    w = sampler.draw_weights(6 if depthwise else 4, channels_per_group, 3, 3, fan_in=9 * channels_per_group)
    b = sampler.draw_bias(len(w))

    def compute_conv(
        arithmetic: KernelArithmetic, filters: np.ndarray = w, bias: np.ndarray = b, **padding: Any
    ) -> np.ndarray:
        """Return the input convolved with `filters`, plus `bias`; `padding` is passed to `extract_patches`."""
        windows = extract_patches(arithmetic.load_data(x), stride=stride, **padding)
        convolved = convolve_patches(arithmetic, windows, arithmetic.load_weight(filters), groups)
        return convolved + arithmetic.load_weight(bias)[:, None, None]

    correct = {}
    if groups == stride == 1:
        correct["Winograd"] = lambda arithmetic: (
            convolve_by_winograd(arithmetic, arithmetic.load_data(x), arithmetic.load_weight(w))
            + arithmetic.load_weight(b)[:, None, None]
        )
    return ProblemSpec(
        f"{'depthwise ' if depthwise else ''}Conv of {9 * channels_per_group}",
        [make_node("Conv", "x w b", pads=[1] * 4, strides=[stride] * 2, group=groups)],
        {"x": x},
        compute_conv,
        ["sum", "dot", "weight"],
        {"w": w, "b": b},
        correct=correct,
        wrong={
            "pads with the edge": partial(compute_conv, pad_mode="edge"),
            "pads one side only": partial(compute_conv, pads=(0, 2)),
            "filter flipped": partial(compute_conv, filters=w[..., ::-1, ::-1]),
            "last channel has no bias": partial(compute_conv, bias=np.append(b[:-1], np.zeros(1, b.dtype))),
        },
    )


def make_average_pool_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random AveragePool problem with its kernel variants."""
    size = sampler.choose_option([3, 5, 7])
    stride = sampler.choose_option([1, 2])
    count_include_pad = sampler.choose_option([0, 1])
    x = sampler.draw_data(1, 3, 11, 11)
    extract_windows = partial(extract_patches, size=size, stride=stride, pads=(size // 2, size // 2))

    def compute_average_pool(
        arithmetic: KernelArithmetic, count_pads: int = count_include_pad, pad_mode: str = "constant"
    ) -> np.ndarray:
        """Return the window means of the input, padded by `pad_mode`; `count_pads` counts padding in the divisor."""
        is_counted = extract_windows(np.ones(x.shape, arithmetic.dtype), pad_mode="edge" if count_pads else "constant")
        counts = is_counted.sum(axis=-1)
        return arithmetic.divide(arithmetic.sum(extract_windows(arithmetic.load_data(x), pad_mode=pad_mode)), counts)[
            None
        ]

    window_attributes = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
    nodes = [make_node("AveragePool", "x", count_include_pad=count_include_pad, **window_attributes)]
    wrong = {
        "count_include_pad inverted": partial(compute_average_pool, count_pads=1 - count_include_pad),
        "clamps its coordinates": partial(compute_average_pool, count_pads=1, pad_mode="edge"),
    }
    return ProblemSpec(
        f"AveragePool of {size**2}", nodes, {"x": x}, compute_average_pool, ["sum", "divide"], wrong=wrong
    )


def make_max_pool_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random MaxPool problem with its kernel variants."""
    x = sampler.draw_data(1, 3, 11, 11)

    def compute_max_pool(arithmetic: KernelArithmetic, pad_mode: str = "edge", tap_count: int = 9) -> np.ndarray:
        """Return the maximum of the first `tap_count` elements of each window of the input, padded by `pad_mode`."""
        return extract_patches(arithmetic.load_data(x), stride=2, pad_mode=pad_mode)[..., :tap_count].max(axis=-1)[None]

    nodes = [make_node("MaxPool", "x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)]
    wrong = {
        "pads with zero": partial(compute_max_pool, pad_mode="constant"),
        "last tap skipped": partial(compute_max_pool, tap_count=8),
    }
    return ProblemSpec("MaxPool", nodes, {"x": x}, compute_max_pool, wrong=wrong)


def make_global_average_pool_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random GlobalAveragePool problem with its kernel variants."""
    side = sampler.draw_length(160, min_length=2, max_float16_length=16)
    channel_count = sampler.get_row_count(side**2)
    x = sampler.draw_data(1, channel_count, side, side)

    def compute_channel_means(arithmetic: KernelArithmetic, count_offset: int = 0) -> np.ndarray:
        """Return the mean of each input channel, with `count_offset` added to the divisor."""
        return arithmetic.mean(arithmetic.load_data(x).reshape(1, channel_count, 1, -1), count_offset)

    correct = {
        "mean of row means": lambda arithmetic: arithmetic.mean(
            arithmetic.mean(arithmetic.load_data(x)).swapaxes(-1, -2)
        )
    }
    wrong = {"divides by n + 1": partial(compute_channel_means, count_offset=1)}
    nodes = [make_node("GlobalAveragePool", "x")]
    name = f"GlobalAveragePool of {side**2}"
    return ProblemSpec(name, nodes, {"x": x}, compute_channel_means, ["sum", "divide"], correct=correct, wrong=wrong)
