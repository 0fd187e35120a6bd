"""Kernels and hardware arithmetic in plain numpy, independent of studykit's own emulations."""

import ml_dtypes
import numpy as np

BFLOAT16 = ml_dtypes.bfloat16


def round_significand(x, bits, rounding=np.rint):
    """Round `x` to `bits` significant bits with `rounding`, with no limit on the exponent."""
    fraction, exponent = np.frexp(np.asarray(x, float))
    return np.ldexp(rounding(fraction * 2.0**bits), exponent - bits)


def round_half_away(x):
    """Round `x` to an integer, with ties away from zero."""
    return np.trunc(x + np.copysign(0.5, x))


def emulate_tensor_core(a, b, block_size=16, alignment_bits=25, accumulator_bits=24, min_exponent=-126):
    """Return `a @ b` as a tensor core (Hopper's by default); `min_exponent` is the operands' least normal one."""

    def get_exponent(x, min_exponent):
        """Return the binary exponent of `x`, at least `min_exponent`, or -1000 for zero."""
        return np.where(x == 0, -1000, np.maximum(np.frexp(x)[1] - 1, min_exponent))

    a, b = a.astype(float), b.astype(float)
    total = np.zeros((len(a), b.shape[1]))
    for k in range(0, len(b), block_size):
        left, right = a[:, k : k + block_size, None], b[None, k : k + block_size]
        product_exponents = get_exponent(left, min_exponent) + get_exponent(right, min_exponent)
        max_exponent = np.maximum(product_exponents.max(1), get_exponent(total, -126))
        step = np.ldexp(1.0, np.maximum(max_exponent, -500) - alignment_bits)
        aligned_sum = np.trunc(left * right / step[:, None]).sum(1) + np.trunc(total / step)
        total = round_significand(aligned_sum * step, accumulator_bits, np.trunc)
    return total


def sum_sequentially(terms, add):
    """Sum `terms` in order with the addition function `add`."""
    total = 0.0
    for term in terms:
        total = add(total, term)
    return total


def compute_matmul_in_lanes(a, b, dtype, lane_count=1):
    """Return `a @ b` in `dtype`, summed in `lane_count` lanes that are then reduced by halves."""
    sums = np.zeros((lane_count, len(a), b.shape[1]), dtype)
    for k in range(len(b)):
        sums[k % lane_count] += (a[:, k, None] * b[k]).astype(dtype)
    while len(sums) > 1:
        sums = sums[: len(sums) // 2] + sums[len(sums) // 2 :]
    return sums[0]


def make_function_provider(function):
    """Return a function provider that applies `function` to the input arrays."""

    def run_function(model, inputs):
        """Return `function` of `inputs`, in the first input's dtype."""
        arrays = list(inputs.values())
        with np.errstate(all="ignore"):
            return np.asarray(function(*arrays)).astype(arrays[0].dtype)

    return run_function


def extract_windows(x, size, stride=1):
    """Return the `size`×`size` windows of the NCHW tensor `x`, `stride` apart."""
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


def convolve_by_winograd(x, w, points, shift=0, tile_dtype=np.float32):
    """Return an unpadded Winograd convolution whose tiles start `shift` before `x` and are stored as `tile_dtype`."""
    tile_size, kernel_size = len(points) + 1, w.shape[-1]
    output_tile_size = tile_size - kernel_size + 1

    def make_vandermonde(count):
        """Return the `count`-column Vandermonde matrix of `points` and infinity."""
        return np.array([[p**n for n in range(count)] for p in points] + [[0] * (count - 1) + [1]], float)

    data_transform = np.linalg.inv(make_vandermonde(tile_size)).T.astype(np.float32)
    filter_transform = make_vandermonde(kernel_size).astype(np.float32)
    output_transform = make_vandermonde(output_tile_size).T.astype(np.float32)
    height, width = x.shape[2] - kernel_size + 1, x.shape[3] - kernel_size + 1
    spatial_pads = [(shift, -(length + shift) % output_tile_size) for length in (height, width)]
    x = np.pad(x.astype(np.float32), [(0, 0), (0, 0), *spatial_pads])
    windows = extract_windows(x, tile_size, output_tile_size)
    tiles = (data_transform @ windows @ data_transform.T).astype(tile_dtype).astype(np.float32)
    filters = (filter_transform @ w.astype(np.float32) @ filter_transform.T).astype(tile_dtype).astype(np.float32)
    products = sum(tiles[:, None, c] * filters[None, :, c, None, None] for c in range(w.shape[1]))
    output_tiles = output_transform @ products.astype(tile_dtype).astype(np.float32) @ output_transform.T
    y = output_tiles.transpose(0, 1, 2, 4, 3, 5)
    padded_output = y.reshape(*y.shape[:2], y.shape[2] * output_tile_size, -1)
    return padded_output[:, :, shift : shift + height, shift : shift + width]


def convolve_by_fft(x, w):
    """Return the unpadded convolution of `x` with `w` by FFT, in complex64."""
    axes, shape = tuple(range(2, x.ndim)), x.shape[2:]
    data, filters = np.fft.rfftn(x, shape, axes), np.fft.rfftn(w, shape, axes).conj()
    y = np.fft.irfftn(sum(data[:, None, c] * filters[None, :, c] for c in range(w.shape[1])), shape, axes)
    return y[(..., *(slice(n - k + 1) for n, k in zip(shape, w.shape[2:], strict=True)))]


def compute_softmax(x):
    """Return the softmax of `x` along its last axis."""
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
