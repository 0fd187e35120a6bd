"""Two-dimensional Conv with unit stride and an output of the input's size."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..assembly import make_node
from .arithmetic import Arithmetic, Kernel, make_biased_product_variants
from .assembly import SubtleSpec
from .faults import TERM_COUNTS, AnyFault, Fault, ParametricFault, Region, make_product_carry_fault, scale_tail
from .products import LinearKernel, make_bias_faults
from .sampler import Sampler, compute_rms


@dataclass(frozen=True)
class ConvKernel:
    """Computes a convolution as one matrix product per group.

    `patches` has the axes (height, width, input channel, tap row, tap column), and `weight` those of ONNX.
    """

    patches: np.ndarray
    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, arithmetic: Arithmetic) -> np.ndarray:
        """Return the NCHW output under `arithmetic`."""
        height, width, channel_count = self.patches.shape[:3]
        group_count = channel_count // self.weight.shape[1]
        length = self.weight[0].size
        data = self.patches.reshape(height * width, group_count, length).swapaxes(0, 1)
        weight = self.weight.reshape(group_count, -1, length).swapaxes(1, 2)
        bias = self.bias.reshape(group_count, 1, -1)
        output = LinearKernel(data, weight, bias)(arithmetic)
        return output.swapaxes(1, 2).reshape(1, -1, height, width)


def pad_image(image: np.ndarray, radius: int, replicates_edges: bool = False) -> np.ndarray:
    """Return the CHW `image` with `radius` elements of padding: zeros, or the edge values if `replicates_edges`."""
    padding = ((0, 0), (radius, radius), (radius, radius))
    return np.pad(image, padding, mode="edge") if replicates_edges else np.pad(image, padding)


def extract_patches(padded_image: np.ndarray, filter_size: int) -> np.ndarray:
    """Return the square patches of `filter_size` of the CHW `padded_image`, in the layout of `ConvKernel.patches`."""
    windows = sliding_window_view(padded_image, (filter_size, filter_size), axis=(1, 2))
    return np.ascontiguousarray(windows.transpose(1, 2, 0, 3, 4))


def make_conv_faults(kernel: ConvKernel, image: np.ndarray, dtype: np.dtype) -> list[AnyFault]:
    """Return the faults of `kernel`, which convolves the CHW `image` of `dtype`."""
    filter_size = kernel.weight.shape[-1]
    radius = filter_size // 2
    channel_counts = [count for count in TERM_COUNTS if count <= len(image)]
    tap_counts = [count for count in TERM_COUNTS if count < kernel.weight[0].size]

    def drop_taps(count: int) -> Kernel:
        """Return the kernel without the last `count` taps of each flattened filter."""
        filters = kernel.weight.reshape(len(kernel.weight), -1)
        return replace(kernel, weight=scale_tail(filters, count, 0).reshape(kernel.weight.shape))

    def drop_border_taps(channel_count: int) -> Kernel:
        """Return the kernel whose last tap column skips the last image column in the last `channel_count` channels."""
        patches = kernel.patches.copy()
        patches[:, -1 - radius, -channel_count:, :, -1] = 0
        return replace(kernel, patches=patches)

    def replicate_padding(channel_count: int) -> Kernel:
        """Return the kernel that clamps indices in place of zero padding in the last `channel_count` channels."""
        padded_image = pad_image(image, radius)
        padded_image[-channel_count:] = pad_image(image[-channel_count:], radius, replicates_edges=True)
        return replace(kernel, patches=extract_patches(padded_image, filter_size))

    def wrap_rows(channel_count: int) -> Kernel:
        """Return the kernel whose last tap column reads the next row in the last `channel_count` channels."""
        padded_image = pad_image(image, radius)
        padded_image[-channel_count:, :-1, -1] = padded_image[-channel_count:, 1:, 2 * radius - 1]
        return replace(kernel, patches=extract_patches(padded_image, filter_size))

    return [
        ParametricFault("last taps dropped", drop_taps, tap_counts),
        ParametricFault("last taps dropped", drop_taps, tap_counts, Region.LAST_ROW),
        ParametricFault("taps missing at a border", drop_border_taps, channel_counts),
        ParametricFault("padding replicates the edge", replicate_padding, channel_counts),
        ParametricFault("padding reads the next row", wrap_rows, channel_counts),
        Fault("last input channel dropped", replace(kernel, patches=scale_tail(kernel.patches, 1, 0, axis=2))),
        make_product_carry_fault(kernel, dtype, kernel.weight[0].size),
        *make_bias_faults(lambda bias: replace(kernel, bias=bias), kernel.bias),
    ]


def assemble_conv_spec(sampler: Sampler, name: str, image: np.ndarray, weight: np.ndarray) -> SubtleSpec:
    """Return the Conv of the CHW `image` with `weight`. Half the time its bias is a few times the rounding error."""
    filter_size = weight.shape[-1]
    radius = filter_size // 2
    patches = extract_patches(pad_image(image, radius), filter_size)
    unbiased = ConvKernel(patches, weight, np.zeros(len(weight), weight.dtype))
    output_rms = compute_rms(unbiased(Arithmetic(sampler.dtype)))
    relative_bias = sampler.choose_option([sampler.draw_perturbation(), sampler.draw_scale(0.02, 0.5)])
    kernel = replace(unbiased, bias=sampler.draw_normal(len(weight), scale=relative_bias * output_rms))
    return SubtleSpec(
        name=f"{name}, {filter_size}x{filter_size}",
        nodes=[make_node("Conv", "x w b", pads=[radius] * 4, group=len(image) // weight.shape[1])],
        inputs={"x": image[None], "w": weight, "b": kernel.bias},
        kernel=kernel,
        variants=make_biased_product_variants(sampler.dtype),
        faults=make_conv_faults(kernel, image, sampler.dtype),
    )


def make_dense_conv_spec(sampler: Sampler, is_coherent: bool) -> SubtleSpec:
    """Return a Conv of one group: with positive terms if `is_coherent`, and otherwise with decaying input channels."""
    channel_count = sampler.draw_length(64, 160) if is_coherent else sampler.draw_length(16, 64)
    image = sampler.draw_data(channel_count, sampler.draw_length(8, 14), sampler.draw_length(8, 14))
    channel_scales = np.ones(channel_count) if is_coherent else sampler.draw_decay(channel_count)
    weight_scales = channel_scales[:, None, None] / (3 * np.linalg.norm(channel_scales))
    weight = sampler.draw_normal(sampler.draw_length(8, 16), channel_count, 3, 3, scale=weight_scales)
    if is_coherent:
        return assemble_conv_spec(sampler, "Conv, absolute values", np.abs(image), np.abs(weight))
    return assemble_conv_spec(sampler, "Conv", image, weight)


def make_depthwise_conv_spec(sampler: Sampler) -> SubtleSpec:
    """Return a depthwise Conv whose filters have a Gaussian envelope, so that the outer taps are small."""
    channel_count = sampler.draw_length(4, 12)
    radius = sampler.choose_option([2, 3])
    edge_scale = sampler.draw_perturbation() * sampler.draw_scale(2, 12)
    profile = edge_scale ** (np.linspace(-1, 1, 2 * radius + 1) ** 2)
    envelope = np.outer(profile, profile)
    image = sampler.draw_data(channel_count, sampler.draw_length(12, 24), sampler.draw_length(12, 24))
    weight = sampler.draw_normal(channel_count, 1, *envelope.shape, scale=envelope)
    return assemble_conv_spec(sampler, "depthwise Conv", image, weight)
