"""The sliding windows of convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..arithmetic import Value
from ..formats import Array
from .tiling_rules import NodeLayout, Tile, Window, make_full_tile


@dataclass(frozen=True)
class SlidingWindows:
    """The geometry of the sliding windows along the spatial axes of an N×C×… tensor."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]
    overhang: Sequence[int]  # how far ceil_mode takes the last window past the padding

    @classmethod
    def from_attributes(
        cls,
        sizes: Sequence[int],
        kernel_shape: Sequence[int],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> "SlidingWindows":
        """Return the windows that ONNX's convolution or pool attributes define on the spatial `sizes`.

        `pads` is ignored if `auto_pad` is set. Raises ValueError if an attribute's length does not fit `sizes`.
        """
        rank = len(sizes)
        strides, dilations = strides or [1] * rank, dilations or [1] * rank
        pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
        if not len(kernel_shape) == len(strides) == len(dilations) == len(pads) / 2 == rank:
            raise ValueError(f"the kernel, strides, dilations and pads must each cover {rank} spatial axes")
        pad_widths, overhang = [], []
        for i, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            kernel_extent = (kernel_shape[i] - 1) * dilations[i] + 1
            pad_before = pads[i]
            pad_after = pads[rank + i]
            if auto_pad.startswith("SAME"):
                total_padding = max((-(-size // stride) - 1) * stride + kernel_extent - size, 0)
                pad_before = total_padding // 2 if auto_pad == "SAME_UPPER" else total_padding - total_padding // 2
                pad_after = total_padding - pad_before
            max_start = size + pad_before + pad_after - kernel_extent
            last_start = -(-max_start // stride) * stride
            # ceil_mode adds a window unless it would start in the padding.
            overhang.append(last_start - max_start if ceil_mode and last_start < size + pad_before else 0)
            pad_widths.append((pad_before, pad_after))
        return cls(kernel_shape, strides, dilations, pad_widths, overhang)

    @property
    def kernel_axes(self) -> tuple[int, ...]:
        """The axes of `gather_patches`'s result that index the elements of one window."""
        return tuple(range(-len(self.kernel), 0))

    def gather_patches(self, x: Value, fill_value: float = 0, pad_value: float | None = None) -> Value:
        """Return every window of `x`, with shape N×C×(positions)×(kernel).

        `fill_value` fills the overhang, and also the pads unless `pad_value` is given.
        """
        x = x.pad([(0, 0), (0, 0), *self.pads], fill_value if pad_value is None else pad_value)
        return x.pad([(0, 0), (0, 0), *((0, n) for n in self.overhang)], fill_value).map_arrays(self._make_window_view)

    def gather_edge_padded_patches(self, x: Value) -> Value:
        """Return every window of `x` as `gather_patches` does, but padded with the edge's values."""
        pad_widths = [
            (pad_before, pad_after + overhang)
            for (pad_before, pad_after), overhang in zip(self.pads, self.overhang, strict=True)
        ]
        return x.map_arrays(lambda array: self._make_window_view(np.pad(array, [(0, 0), (0, 0), *pad_widths], "edge")))

    def _make_window_view(self, padded: Array) -> Array:
        """Return a view of the array `padded` with every strided, dilated window: N×C×(positions)×(kernel)."""
        kernel_extent = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        view = sliding_window_view(padded, kernel_extent, self.kernel_axes)
        return view[:, :, *(slice(None, None, n) for n in (*self.strides, *self.dilations))]


def make_sliding_window_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return a pool's tile for the output `window`: the input range that it reads, and the remaining padding.

    If `window` reads only padding, the tile is the whole node.
    """
    keys = ("kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode")
    sizes = layout.shapes[0][2:]
    windows = SlidingWindows.from_attributes(sizes, **{key: layout.attrs[key] for key in keys if key in layout.attrs})
    input_ranges, pads_before, pads_after = [], [], []
    for axis, output_range in enumerate(window[2:]):
        kernel_extent = (windows.kernel[axis] - 1) * windows.dilations[axis] + 1
        start = output_range.start * windows.strides[axis] - windows.pads[axis][0]
        end = start + (len(output_range) - 1) * windows.strides[axis] + kernel_extent
        input_ranges.append(range(max(start, 0), min(end, sizes[axis])))
        pads_before.append(max(-start, 0))
        pads_after.append(min(max(end - sizes[axis], 0), windows.pads[axis][1]))
    if not all(input_ranges):  # the windows hold only padding
        return make_full_tile(layout, window)
    return Tile([(*window[:2], *input_ranges)], window, {"pads": pads_before + pads_after, "auto_pad": "NOTSET"})
