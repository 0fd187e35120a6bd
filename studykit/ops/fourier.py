"""DFT and STFT. An FFT's error scales with the norm of the whole signal, not with each result's magnitude."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, concatenate, stack
from ..formats import Array
from .definition import (
    FLAG_VALUES,
    AlgorithmVariant,
    Config,
    Formula,
    Op,
    define_accepted_variant,
    define_faulty_variant,
    define_lossy_variant,
    make_config,
    make_core_config,
)

# What a pass of butterflies adds to the variance of a real or an imaginary part, in u² times the signal's energy.
# Its addition and its product give 1/2, and a twiddle whose angle is rounded twice 1/2 more. As in a sum, it is doubled.
_PASS_VARIANCE = 2.0
_MAX_DIRECT_LENGTH = 2048  # a longer transform as one matrix product is too slow for any kernel


@dataclass(frozen=True)
class Complex:
    """A complex tensor, as separate real and imaginary values."""

    real: Value
    imaginary: Value

    def __mul__(self, other: "Complex") -> "Complex":
        return Complex(
            self.real * other.real - self.imaginary * other.imaginary,
            self.real * other.imaginary + self.imaginary * other.real,
        )

    def map_components(self, function: Callable[[Value], Value]) -> "Complex":
        """Apply `function` to the real part and to the imaginary part."""
        return Complex(function(self.real), function(self.imaginary))

    def conjugate(self) -> "Complex":
        """Return the complex conjugate."""
        return Complex(self.real, -self.imaginary)

    @property
    def length(self) -> int:
        """The length of the last axis."""
        return self.real.shape[-1]

    def resize_last_axis(self, length: int) -> "Complex":
        """Return the tensor truncated or zero-padded to `length` along the last axis."""
        pad_widths = [(0, 0)] * (self.real.ndim - 1) + [(0, max(length - self.length, 0))]
        return self.map_components(lambda component: component[..., :length].pad(pad_widths))


FourierTransform = Callable[[Arithmetic, Complex], Complex]  # forward, along the last axis


def _compute_fft(arithmetic: Arithmetic, z: Complex) -> Complex:
    """Compute the DFT of `z` along its last axis, with an error bound that covers any FFT algorithm.

    The rounding error of a dominant frequency lands on a few other results; which ones depends on the radices. A row
    with a non-finite or unbounded input is unspecified. Updates `reduction_length`, `summed_term_count` and
    `has_normwise_error` of `arithmetic`.
    """
    y = np.fft.fft(z.real.data + 1j * z.imaginary.data)
    u, pass_count = arithmetic.fmt.eps / 2, math.ceil(math.log2(z.length))
    arithmetic.reduction_length = max(arithmetic.reduction_length, z.length)
    arithmetic.summed_term_count += y.size * pass_count
    arithmetic.has_normwise_error = True
    finite_masks = [np.isfinite(component.data + component.error_terms[0]) for component in (z.real, z.imaginary)]
    unbounded_mask = ~np.all(finite_masks, axis=(0, -1))[..., None]

    def compute_variance(_: Arithmetic) -> Array:
        """Return the error variance of each result: that of the butterfly passes plus that of the input."""
        energy = np.sum(z.real.data**2 + z.imaginary.data**2, -1, keepdims=True)
        input_variance = np.maximum(z.real.error_terms[1], z.imaginary.error_terms[1]) + np.zeros(y.shape)
        return _PASS_VARIANCE * pass_count * u * u * energy + input_variance.sum(-1, keepdims=True)

    peak_error = pass_count * u * np.abs(y).max(-1, keepdims=True)

    def make_bounded_value(component: Array) -> Value:
        """Return the exact `component` of the spectrum as a value with the FFT's error bound."""
        bounded = arithmetic.add_modelled_error(Value(arithmetic, component), compute_variance, peak_error)
        rounded = arithmetic.round(bounded, arithmetic.internal_precision)
        return arithmetic.mark_unspecified(rounded, unbounded_mask)

    return Complex(make_bounded_value(y.real.copy()), make_bounded_value(y.imag.copy()))


def _compute_twiddle_factors(arithmetic: Arithmetic, numerators: Array, period: int, reduces_phase: bool) -> Complex:
    """Compute exp(−2πi·numerators/period) with the rounding errors of the angle, the cosine and the sine.

    With `reduces_phase`, `numerators` are first reduced modulo `period`, which keeps the angle's error small.
    """
    phases = arithmetic.to_float(Value(arithmetic, numerators % period if reduces_phase else numerators))
    angles = phases * (-2 * math.pi) / float(period)
    return Complex(arithmetic.call("cos", angles), arithmetic.call("sin", angles))


def _compute_direct_dft(arithmetic: Arithmetic, z: Complex, reduces_phase: bool = True) -> Complex:
    """Compute the DFT of `z` as a matrix product, or as an FFT if it is longer than `_MAX_DIRECT_LENGTH`.

    `reduces_phase` reduces each twiddle factor's angle to one turn before its sine and cosine are computed.
    """
    if z.length > _MAX_DIRECT_LENGTH:
        return _compute_fft(arithmetic, z)
    indices = np.arange(z.length)
    index_products = np.outer(indices, indices)
    if reduces_phase:
        roots = _compute_twiddle_factors(arithmetic, indices, z.length, reduces_phase)
        twiddles = roots.map_components(lambda component: component[index_products % z.length])
    else:
        twiddles = _compute_twiddle_factors(arithmetic, index_products, z.length, reduces_phase)
    stacked_components = concatenate([z.real, z.imaginary], -1).reshape(-1, 2 * z.length)
    y = Complex(
        arithmetic.dot(stacked_components, concatenate([twiddles.real, -twiddles.imaginary], 0)),
        arithmetic.dot(stacked_components, concatenate([twiddles.imaginary, twiddles.real], 0)),
    )
    return y.map_components(lambda component: component.reshape(*z.real.shape))


def _compute_bluestein_dft(arithmetic: Arithmetic, z: Complex, reduces_phase: bool = True) -> Complex:
    """Compute the DFT of `z` as a convolution with a chirp, or as an FFT if its length is a power of two.

    `reduces_phase` reduces each angle of the chirp to one turn before its sine and cosine are computed.
    """
    length = z.length
    if not length & (length - 1):
        return _compute_fft(arithmetic, z)
    padded_length = 2 ** math.ceil(math.log2(2 * length - 1))
    chirp = _compute_twiddle_factors(arithmetic, np.arange(length) ** 2, 2 * length, reduces_phase)
    distance = np.minimum(np.arange(padded_length), padded_length - np.arange(padded_length))
    kernel = chirp.conjugate().resize_last_axis(padded_length).map_components(lambda component: component[distance])
    spectrum = _compute_fft(arithmetic, (z * chirp).resize_last_axis(padded_length)) * _compute_fft(arithmetic, kernel)
    return _compute_inverse_dft(arithmetic, _compute_fft, spectrum).resize_last_axis(length) * chirp


def _compute_inverse_dft(arithmetic: Arithmetic, transform: FourierTransform, z: Complex) -> Complex:
    """Compute the inverse DFT of `z` by conjugating around the forward `transform` and dividing by the length."""
    unscaled = transform(arithmetic, z.conjugate()).conjugate()
    return unscaled.map_components(lambda component: component / float(z.length))


def _convert_to_complex(arithmetic: Arithmetic, x: Value) -> Complex:
    """Convert `x`, whose last axis holds a real value or a (real, imaginary) pair, to a complex tensor.

    Raises ValueError if that axis has another length.
    """
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis has length {x.shape[-1]}, and must hold one real or two complex parts")
    return Complex(x[..., 0], x[..., 1] if x.shape[-1] == 2 else Value(arithmetic, np.zeros(x.shape[:-1])))


def _expand_half_spectrum(arithmetic: Arithmetic, half_spectrum: Complex, length: int) -> Complex:
    """Return the full spectrum of a real signal of `length` samples from its one-sided `half_spectrum`.

    It has no imaginary part at frequency zero or at the Nyquist frequency.
    """
    indices = np.arange(length)
    z = half_spectrum.resize_last_axis(length // 2 + 1)
    z = z.map_components(lambda component: component[..., np.minimum(indices, length - indices)])
    mirrored_imaginary = arithmetic.where(Value(arithmetic, 2 * indices > length), -z.imaginary, z.imaginary)
    return Complex(z.real, arithmetic.where(Value(arithmetic, 2 * indices % length == 0), 0.0, mirrored_imaginary))


def _make_dft_formula(transform: FourierTransform) -> Formula:
    """Return the formula of ONNX's DFT, computed with the forward `transform`."""

    def compute_output(
        arithmetic: Arithmetic, x: Value, length: Value | None = None, axis_input: Value | None = None, **attrs: int
    ) -> Value:
        """Compute the DFT or inverse DFT of `x`, resized to `length`, along `axis_input` or `attrs["axis"]`.

        With `onesided`, the forward transform returns half the spectrum, and the inverse turns such a half into a real
        signal.
        """
        axis = attrs.get("axis", -2) if axis_input is None else int(axis_input.data.item())
        z = _convert_to_complex(arithmetic, x.map_arrays(lambda component: np.moveaxis(component, axis, -2)))
        has_real_output = attrs["inverse"] and attrs["onesided"]
        default_length = 2 * (z.length - 1) if has_real_output else z.length
        transform_length = default_length if length is None else int(length.data.item())
        if has_real_output:
            spectrum = _expand_half_spectrum(arithmetic, z, transform_length)
            components = [_compute_inverse_dft(arithmetic, transform, spectrum).real]
        else:
            z = z.resize_last_axis(transform_length)
            y = _compute_inverse_dft(arithmetic, transform, z) if attrs["inverse"] else transform(arithmetic, z)
            y = y.resize_last_axis(transform_length // 2 + 1) if attrs["onesided"] else y
            components = [y.real, y.imaginary]
        return stack(components, -1).map_arrays(lambda component: np.moveaxis(component, -2, axis))

    return compute_output


def _make_stft_formula(transform: FourierTransform, applies_window: bool = True) -> Formula:
    """Return the formula of ONNX's STFT, computed with `transform`.

    A false `applies_window` injects the fault of not multiplying the frames by the window input.
    """

    def compute_output(
        arithmetic: Arithmetic,
        x: Value,
        frame_step: Value,
        window: Value | None = None,
        length: Value | None = None,
        *,
        onesided: int,
    ) -> Value:
        """Compute the DFT of each windowed frame of `x`; frames have `length` samples and start `frame_step` apart.

        `length` defaults to that of `window`, or else of `x`. With `onesided`, only half the spectrum is returned.
        """
        z = _convert_to_complex(arithmetic, x if x.ndim == 3 else x[..., None])
        default_length = z.length if window is None else window.shape[0]
        transform_length = default_length if length is None else int(length.data.item())
        frame_starts = np.arange(0, z.length - transform_length + 1, frame_step.data.item())
        indices = frame_starts[:, None] + np.arange(transform_length)
        frames = z.map_components(lambda component: component[:, indices])
        if window is not None and applies_window:
            frames = frames.map_components(lambda component: component * window)
        y = transform(arithmetic, frames).resize_last_axis(transform_length // 2 + 1 if onesided else transform_length)
        return stack([y.real, y.imaginary], -1)

    return compute_output


def _make_variants(make_formula: Callable[[FourierTransform], Formula]) -> list[AlgorithmVariant]:
    """Return the algorithm variants of a Fourier op whose formula for a transform is `make_formula(transform)`."""
    return [
        define_accepted_variant("direct", "the direct sum", make_formula(_compute_direct_dft)),
        define_accepted_variant("bluestein", "Bluestein's algorithm", make_formula(_compute_bluestein_dft)),
        define_lossy_variant(
            "phase",
            "a phase that is formed without reducing it to one turn",
            make_formula(partial(_compute_direct_dft, reduces_phase=False)),
        ),
        define_lossy_variant(
            "chirp",
            "Bluestein's algorithm with a phase that is not reduced to one turn",
            make_formula(partial(_compute_bluestein_dft, reduces_phase=False)),
        ),
        define_faulty_variant(
            "sign",
            "a transform with the other sign in its exponent",
            make_formula(lambda arithmetic, z: _compute_fft(arithmetic, z.conjugate()).conjugate()),
        ),
    ]


def _make_stft_config(
    frame_length: int,
    frame_step: int,
    frame_count: int = 4,
    component_count: int = 1,
    is_core: bool = False,
    **attrs: Any,
) -> Config:
    """Return an STFT configuration with `frame_count` windowed frames; `component_count` is 2 for complex input.

    With `is_core`, it runs on every input domain.
    """
    attrs |= {"frame_step": frame_step, "frame_length": frame_length}
    signal_length = frame_length + frame_step * (frame_count - 1)
    return Config([[2, signal_length, component_count], None, [frame_length]], attrs, core=is_core)


_FFT_DESCRIPTION = "a fast transform"
_DOMAINS = ("normal(0, 1)", "uniform(0, 1)")

OPS = [
    Op(
        "DFT",
        _make_dft_formula(_compute_fft),
        [
            *(make_core_config([rows, n, 2]) for rows, n in ((32, 16), (4, 256), (1, 400))),
            *(make_config([3, n, 1]) for n in (1, 2, 3, 4, 5, 7, 8, 17)),
            *(make_config([2, n, 2], inverse=1) for n in (8, 12)),
            *(make_config([2, n, 1], onesided=1) for n in (8, 9)),
            *(make_config([2, 5, 2], onesided=1, inverse=1, dft_length=n) for n in (8, 9)),
            *(make_config([2, 8, 2], dft_length=n) for n in (5, 16)),
            *(make_config([4, 4, 4, 2], axis=axis) for axis in (1, 2, -3)),
            Config([[2, 4, 6, 1]], opset=17),
        ],
        _DOMAINS,
        _make_variants(_make_dft_formula),
        description=_FFT_DESCRIPTION,
        index_inputs=(1, 2),
        attribute_choices={"inverse": FLAG_VALUES},
    ),
    Op(
        "STFT",
        _make_stft_formula(_compute_fft),
        [
            _make_stft_config(256, 128, is_core=True),
            _make_stft_config(400, 160, frame_count=2, is_core=True),
            *(_make_stft_config(length, 3) for length in (4, 7, 16)),
            _make_stft_config(16, 8, onesided=0),
            _make_stft_config(16, 8, component_count=2, onesided=0),
            make_config([1, 41, 1], frame_step=8, frame_length=16),
        ],
        tuple(f"{domain}; uniform(0, 1)" for domain in _DOMAINS),
        [
            *_make_variants(_make_stft_formula),
            define_faulty_variant(
                "window", "frames without their window", _make_stft_formula(_compute_fft, applies_window=False)
            ),
        ],
        description=_FFT_DESCRIPTION,
        index_inputs=(1, 3),
    ),
]
