"""Winograd and FFT convolutions are accepted in float32, and their bounds admit no other error."""

from functools import partial

import numpy as np
import pytest
from reference_kernels import convolve_by_fft, convolve_by_winograd, extract_windows
from support import draw_normal, draw_positive, judge_outputs, make_single_node_case

from studykit.verdicts import FLAGGED

F2, F4, F6 = (0, 1, -1), (0, 1, -1, 2, -2), (0, 1, -1, 2, -2, 0.5, -0.5)
F9 = (*F6, 1.5, -1.5, 2 / 3, -2 / 3, 0.25)


def draw_striped_image(*shape):
    """Return an image with a bright stripe, near which a transform's error far exceeds the direct sum's."""
    x = draw_positive(*shape)
    x[..., 5] *= 300
    return x


@pytest.mark.parametrize("draw", [draw_normal, draw_positive, draw_striped_image])
@pytest.mark.parametrize("points, shift, channels", [(F2, 1, 1), (F4, 0, 3), (F4, 2, 32), (F6, 0, 8), (F6, 3, 2)])
def test_winograd_is_accepted_in_float32(draw, points, shift, channels):
    x, w = draw(1, channels, 21, 19), draw_normal(4, channels, 3, 3)
    case = make_single_node_case("Conv", x, w)
    assert judge_outputs(case, convolve_by_winograd(x, w, points, shift)).verdict == "rounding"


@pytest.mark.parametrize("draw", [draw_normal, draw_positive, draw_striped_image])
@pytest.mark.parametrize(
    "input_shape, kernel_shape", [((2, 3, 40, 40), (3, 3)), ((1, 1, 30, 17), (7, 2)), ((1, 2, 500), (9,))]
)
def test_the_fft_is_accepted_in_float32(draw, input_shape, kernel_shape):
    x, w = draw(*input_shape), draw_positive(4, input_shape[1], *kernel_shape)
    assert judge_outputs(make_single_node_case("Conv", x, w), convolve_by_fft(x, w)).verdict == "rounding"


def make_conv_transpose_case(x, w):
    """Return the ConvTranspose case that has the result of an unpadded Conv of `x` with `w`."""
    return make_single_node_case("ConvTranspose", x, w[..., ::-1, ::-1].swapaxes(0, 1), pads=[w.shape[-1] - 1] * 4)


def make_fused_conv_case(x, w):
    """Return the FusedConv case that has the result of an unpadded Conv of `x` with `w`."""
    return make_single_node_case("com.microsoft.FusedConv", x, w, activation="Clip", activation_params=[-1e9, 1e9])


@pytest.mark.parametrize("make_case", [make_conv_transpose_case, make_fused_conv_case])
def test_other_convolutions_may_use_the_transforms_too(make_case):
    x, w = draw_striped_image(1, 8, 21, 19), draw_normal(4, 8, 3, 3)
    for y in (convolve_by_winograd(x, w, F4), convolve_by_winograd(x, w, F6, 3), convolve_by_fft(x, w)):
        assert judge_outputs(make_case(x, w), y).verdict == "rounding"


@pytest.mark.parametrize("points, kernel_size, dtype", [(F9, 5, np.float32), (F4, 3, np.float16)])
def test_a_winograd_that_loses_precision_is_named(points, kernel_size, dtype):
    x = draw_normal(1, 8, 24, 24, dtype=dtype)
    w = draw_normal(4, 8, kernel_size, kernel_size, dtype=dtype)
    case = make_single_node_case("Conv", x, w)
    result = judge_outputs(case, convolve_by_winograd(x, w, points, tile_dtype=dtype).astype(dtype))
    assert result.verdict == "inaccurate"
    assert "Winograd" in result.cause


@pytest.mark.parametrize(
    "make_case", [partial(make_single_node_case, "Conv"), make_conv_transpose_case, make_fused_conv_case]
)
@pytest.mark.parametrize("kernel_size", [3, 5])
def test_transform_bounds_admit_no_other_error(kernel_size, make_case):
    x, w = draw_normal(1, 8, 24, 24), draw_normal(4, 8, kernel_size, kernel_size)
    exact = np.einsum("nchwrs,kcrs->nkhw", extract_windows(x.astype(float), kernel_size), w)
    striped = exact.copy()
    striped[..., ::9, :] *= 1.001
    for y in (
        exact + 0.003 * draw_normal(*exact.shape),
        exact + 6e-5 * draw_normal(*exact.shape),
        striped,
    ):
        result = judge_outputs(make_case(x, w), y.astype(np.float32))
        assert result.verdict in FLAGGED
        assert "Winograd" not in result.cause
