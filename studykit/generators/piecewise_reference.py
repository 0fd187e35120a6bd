"""Piecewise cubic approximation of a unary op's exact results over a span of float32 inputs.

A thousand adjacent floats differ by 1 part in 8,000, and over such a piece a smooth function equals a cubic
to far under a ULP. The oracle evaluates a few points of each piece: four determine the cubic and the others
validate it. A piece that fails validation, or whose results change binade, uses the oracle for every input.
"""

import numpy as np

from ..arithmetic import Arithmetic
from ..formats import FORMATS, Array, compare_equal, compute_ulps, round_to_dtype
from ..graph import evaluate_graph
from ..jit import compile_cached
from ..ops import FAMILY_OF
from ..ulp import ulp_error
from .study_cases import GridPoint

PIECE_SIZE = 1024
_FIT_OFFSETS = np.array([0, 251, 769, PIECE_SIZE - 1])
# The gaps are uneven and one is a single step, so that neither a step function nor a fast oscillation fits.
_VALIDATION_OFFSETS = np.array([1, 113, 509, 907])
_FIT_TOLERANCE_ULP = 2.0**-16
_TO_COEFFICIENTS = np.linalg.inv(np.vander(_FIT_OFFSETS / PIECE_SIZE, increasing=True)).T


@compile_cached(nogil=True, fastmath={"contract"}, error_model="numpy")
def _compute_piece_errors(actual: Array, coefficients: Array, scales: Array, out: Array, needs_oracle: Array) -> None:
    """Write the ULP errors of `actual` against each piece's cubic to `out`, and set `needs_oracle` for each piece.

    Each of `scales` is 1 / the piece's ULP, NaN for an invalid fit, or 0 if every result should be the NaN or infinity
    in the constant term. `needs_oracle` is true if a result differs from that term, or an error is not finite.
    """
    for piece_index in range(needs_oracle.size):
        y = actual[piece_index * PIECE_SIZE : (piece_index + 1) * PIECE_SIZE]
        errors = out[piece_index * PIECE_SIZE : (piece_index + 1) * PIECE_SIZE]
        c0, c1, c2, c3 = coefficients[piece_index]
        scale, mismatch_count = scales[piece_index], 0
        if scale == 0:
            for i in range(PIECE_SIZE):
                errors[i] = 0.0
                mismatch_count += not ((y[i] == c0) | ((y[i] != y[i]) & (c0 != c0)))
        else:
            for i in range(PIECE_SIZE):
                t = np.int32(i) * (1 / PIECE_SIZE)
                errors[i] = (y[i] - c0 - t * (c1 + t * (c2 + t * c3))) * scale
                mismatch_count += not abs(errors[i]) < np.inf
        needs_oracle[piece_index] = mismatch_count > 0


class PiecewiseReference:
    """Cubic fits for the complete pieces of a span.

    Only built-in ops are fitted, since only they are known to have no feature narrower than a piece.
    """

    def __init__(self, point: GridPoint, span: tuple[int, int]) -> None:
        """Fit a cubic to each complete piece of the bit-pattern range `span` for the op of `point`.

        Nothing is fitted unless `point` is a built-in op in float32.
        """
        self.point, self.first_bit_pattern = point, span[0]
        is_fittable = point.dtype == "float32" and point.op.name in FAMILY_OF
        piece_count = (span[1] - span[0]) // PIECE_SIZE if is_fittable else 0
        offsets = np.concatenate([_FIT_OFFSETS, _VALIDATION_OFFSETS])
        bits = span[0] + PIECE_SIZE * np.arange(piece_count)[:, None] + offsets
        self.coefficients = self.scales = np.empty(0)
        if piece_count:
            with np.errstate(all="ignore"):
                samples = self._compute_exact(bits.astype(np.uint32).view(np.float32))
                self.coefficients, self.scales = _fit_cubics(samples)
        self._out = np.empty(0)

    def _compute_exact(self, x: Array) -> Array:
        """Return the op's float64 reference results for the inputs `x`."""
        return evaluate_graph(self.point.make_case("exact", [x], op=self.point.op.name), Arithmetic())[0].value.data

    def compute_ulp_errors(self, start: int, x: Array, actual: Array) -> Array:
        """Return the ULP errors of `actual` for the consecutive inputs `x`, which begin at bit pattern `start`.

        The next call overwrites the returned array.
        """
        if not len(self.scales) or x.size % PIECE_SIZE:
            return ulp_error(actual, self._compute_exact(x))
        self._out = self._out if self._out.size == x.size else np.empty(x.size)
        first_piece = (start - self.first_bit_pattern) // PIECE_SIZE
        needs_oracle = np.empty(x.size // PIECE_SIZE, bool)
        _compute_piece_errors(
            actual, self.coefficients[first_piece:], self.scales[first_piece:], self._out, needs_oracle
        )
        if needs_oracle.any():
            inputs, outputs = (array.reshape(-1, PIECE_SIZE)[needs_oracle] for array in (x, actual))
            self._out.reshape(-1, PIECE_SIZE)[needs_oracle] = ulp_error(outputs, self._compute_exact(inputs))
        return self._out


def _fit_cubics(samples: Array) -> tuple[Array, Array]:
    """Return (cubic coefficients, scale) for each row of `samples`, the exact results at one piece's sample offsets.

    The scale is 1 / the row's ULP, or 0 if all samples round to the same infinity or to NaN. It is NaN for an invalid
    fit: the samples differ in ULP size, are not finite, or miss the cubic by over `_FIT_TOLERANCE_ULP`.
    """
    fit_samples = samples[:, : _FIT_OFFSETS.size]
    validation_samples = samples[:, _FIT_OFFSETS.size :]
    coefficients = (fit_samples - fit_samples[:, :1]) @ _TO_COEFFICIENTS
    validation_powers = np.vander(_VALIDATION_OFFSETS / PIECE_SIZE, _FIT_OFFSETS.size, increasing=True)
    residuals = np.abs(coefficients @ validation_powers.T - (validation_samples - fit_samples[:, :1]))
    coefficients[:, 0] = fit_samples[:, 0]
    ulps = compute_ulps(samples, FORMATS["float32"])
    rounded = round_to_dtype(samples, np.float32)
    is_single_binade = (ulps == ulps[:, :1]).all(1) & np.isfinite(rounded).all(1)
    scales = np.where(is_single_binade & (residuals.max(1) <= _FIT_TOLERANCE_ULP * ulps[:, 0]), 1 / ulps[:, 0], np.nan)
    is_non_finite = ~np.isfinite(rounded[:, 0]) & compare_equal(rounded, rounded[:, :1]).all(1)
    coefficients[is_non_finite, 0], scales[is_non_finite] = rounded[is_non_finite, 0], 0
    return coefficients, scales
