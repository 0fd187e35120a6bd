"""WebNN's 2-D convolutions and pools, as ONNX nodes."""

import math
from collections.abc import Sequence
from typing import Any

from .builder import SubtestGraphBuilder, Translator, get_layout_permutation


def _make_window_attributes(
    padding: Sequence[int] = (0,) * 4, strides: Any = None, dilations: Any = None
) -> dict[str, Any]:
    """Return ONNX's `pads`, `strides` and `dilations` for WebNN's 2-D window options."""
    return {
        "pads": [padding[i] for i in (0, 2, 1, 3)],
        "strides": strides or [1, 1],
        "dilations": dilations or [1, 1],
    }


def make_conv_translator(op: str, onnx_filter_layout: str) -> Translator:
    """Return a translator to the convolution `op`, whose weights have `onnx_filter_layout`."""

    def translate_conv(
        builder: SubtestGraphBuilder,
        x: str,
        w: str,
        inputLayout: str = "nchw",
        filterLayout: str = onnx_filter_layout,
        groups: int = 1,
        **options: Any,
    ) -> str:
        """Add the nodes that convolve `x` with `w`, with transposes to and from ONNX's layouts."""
        x = builder.add_transpose(x, get_layout_permutation(inputLayout, "nchw"))
        w = builder.add_transpose(w, get_layout_permutation(filterLayout, onnx_filter_layout))
        bias = options.pop("bias", None)
        output_padding = options.pop("outputPadding", None)
        output_sizes = options.pop("outputSizes", None)
        attrs = _make_window_attributes(**options)
        if output_sizes:
            axis_parameters = zip(
                builder.get_shape(x)[2:], builder.get_shape(w)[2:], attrs["strides"], attrs["dilations"], strict=True
            )
            pads = attrs["pads"]
            default_sizes = [
                (length - 1) * stride + (kernel_size - 1) * dilation + 1 - pads[i] - pads[i + 2]
                for i, (length, kernel_size, stride, dilation) in enumerate(axis_parameters)
            ]
            output_padding = [size - default for size, default in zip(output_sizes, default_sizes, strict=True)]
        y = builder.add_node(op, x, w, *filter(None, [bias]), group=groups, output_padding=output_padding, **attrs)
        return builder.add_transpose(y, get_layout_permutation("nchw", inputLayout))

    return translate_conv


def make_pool_translator(op: str) -> Translator:
    """Return a translator to the 2-D pooling `op`."""

    def translate_pool(
        builder: SubtestGraphBuilder, x: str, layout: str = "nchw", windowDimensions: Any = None, **options: Any
    ) -> str:
        """Add the nodes that pool `x`, with padding that reproduces WebNN's output size."""
        x = builder.add_transpose(x, get_layout_permutation(layout, "nchw"))
        output_sizes = options.pop("outputSizes", None)
        kernel = list(windowDimensions or builder.get_shape(x)[2:])
        rounds_up = "ceil" in (options.pop("roundingType", None), options.pop("outputShapeRounding", None))
        attrs = _make_window_attributes(**options)
        pads = attrs["pads"]
        empty_window_counts = [0, 0]
        axis_parameters = zip(builder.get_shape(x)[2:], kernel, attrs["strides"], attrs["dilations"], strict=True)
        for i, (length, kernel_size, stride, dilation) in enumerate(axis_parameters):
            last_start = length + pads[i] + pads[i + 2] - (kernel_size - 1) * dilation - 1
            if output_sizes:
                window_count = output_sizes[i]
            elif rounds_up:
                window_count = math.ceil(last_start / stride) + 1
            else:
                window_count = last_start // stride + 1
            # WebNN outputs 0 for a window that starts past the input. ONNX omits such windows.
            empty_window_counts[i] = max(window_count - math.ceil((length + pads[i]) / stride), 0)
            pads[i + 2] = max(pads[i + 2] + (window_count - empty_window_counts[i] - 1) * stride - last_start, 0)
        y = builder.add_node(op, x, kernel_shape=kernel, **attrs)
        if any(empty_window_counts):
            y = builder.add_node("Pad", y, builder.add_constant([0] * 6 + empty_window_counts))
        return builder.add_transpose(y, get_layout_permutation("nchw", layout))

    return translate_pool
