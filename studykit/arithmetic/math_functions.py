"""Math library functions: their float64 implementations and the accuracy required of a provider's versions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..formats import FORMATS, Array, FloatFormat, flatten_readonly
from ..jit import compile_cached
from .arithmetic_model import MathLibrary

_EXP_RANGE = 746  # beyond it, float64's exp is 0 or infinite
_TYPICAL_ERROR_FRACTION = 1 / 2  # a tolerance is for the worst input; errors uniform up to it would violate it
_WGSL_TANH_ABSOLUTE_ERROR = 1e-5  # from WGSL's accuracy table
_TANH_ULPS = 3  # in ULP of 1: an exp, a subtraction and a division
_MIN_RANGE_CHECK_SIZE = 4096  # element count from which a range check is relatively cheap


@compile_cached(nogil=True)
def _erf_kernel(x: Array, complement: bool, out: Array) -> None:
    """Write erf(`x`), or erfc(`x`) if `complement`, to `out`. Both arrays are one-dimensional."""
    for i in range(x.size):
        out[i] = math.erfc(x[i]) if complement else math.erf(x[i])


def erf(x: Array, complement: bool = False) -> Array:
    """Return the error function of `x`, or the complementary error function if `complement` is true."""
    out = np.empty(np.shape(x))
    _erf_kernel(flatten_readonly(x), complement, out.reshape(-1))
    return out


def exp(x: Array) -> Array:
    """Return `np.exp(x)`, skipping the computation for a large array that entirely overflows or underflows.

    numpy's exp is ten times slower on such inputs.
    """
    if x.size < _MIN_RANGE_CHECK_SIZE or abs(x.flat[0]) < _EXP_RANGE:
        return np.exp(x)
    if x.min() > _EXP_RANGE or x.max() < -_EXP_RANGE:
        return np.full(x.shape, np.inf if x.flat[0] > 0 else 0.0)
    return np.exp(x)


@dataclass(frozen=True)
class MathFunction:
    """A function's float64 implementation, the ULP errors that OpenCL's full profile allows it, and its real error."""

    reference: Callable[..., Any]
    float32_ulps: float
    float16_ulps: float
    # The largest relative error in float32 among the libraries of CUDA, XLA, onnxruntime, PyTorch and numpy, in eps.
    usual_error: float = 2


MATH_FUNCTIONS = {
    "acos": MathFunction(np.arccos, 4, 2, 2.5),
    "acosh": MathFunction(np.arccosh, 4, 2),
    "asin": MathFunction(np.arcsin, 4, 2, 4.25),
    "asinh": MathFunction(np.arcsinh, 4, 2),
    "atan": MathFunction(np.arctan, 5, 2, 2.25),
    "atanh": MathFunction(np.arctanh, 5, 2),
    "cos": MathFunction(np.cos, 4, 2, 1.5),
    "cosh": MathFunction(np.cosh, 4, 2),
    "erf": MathFunction(erf, 16, 4, 5),  # that of the polynomial in PyTorch's Gelu
    "erfc": MathFunction(lambda x: erf(x, complement=True), 16, 4, 3),
    "exp": MathFunction(exp, 3, 2),
    "expm1": MathFunction(np.expm1, 3, 2),
    "log": MathFunction(np.log, 3, 2, 2.25),
    "log1p": MathFunction(np.log1p, 2, 2),
    "pow": MathFunction(np.power, 16, 4, 3),
    "sin": MathFunction(np.sin, 4, 2, 1.5),
    "sinh": MathFunction(np.sinh, 4, 2),
    "sqrt": MathFunction(np.sqrt, 3, 1.5, 1),
    "tan": MathFunction(np.tan, 5, 2.5, 3),
    "tanh": MathFunction(np.tanh, 5, 2, 2.5),
}


@dataclass(frozen=True)
class FunctionTolerance:
    """The allowed error of a function's result: a number of ULP plus an absolute error."""

    ulps: Any
    absolute_error: Any = 0.0


def compute_function_tolerance(
    name: str, x: Array, y: Array, fmt: FloatFormat, library: MathLibrary
) -> FunctionTolerance:
    """Return the error that `library` allows in `y = name(x)`, with ULP counted in the compute format `fmt`.

    It comes from WGSL's table if `library` uses that and it lists `name`; otherwise from MATH_FUNCTIONS, plus |x| ULP
    for exp. `library.use_typical_errors` scales it by _TYPICAL_ERROR_FRACTION, and `library.has_absolute_error` adds
    the error allowed for a result of 1.
    """
    library_format = FORMATS[library.format] if library.format else fmt
    is_half_precision = library_format.eps >= FORMATS["float16"].eps
    ulps: Any = MATH_FUNCTIONS[name].float16_ulps if is_half_precision else MATH_FUNCTIONS[name].float32_ulps
    if library.is_wgsl:
        wgsl_tolerance = _compute_wgsl_tolerance(name, x, y, library_format.eps, is_half_precision)
        tolerance = wgsl_tolerance or FunctionTolerance(ulps)
    elif name == "exp":
        tolerance = FunctionTolerance(ulps + np.abs(x))  # through exp2: log2(e) and its product with x are each rounded
    else:
        tolerance = FunctionTolerance(ulps)
    if library.use_typical_errors:
        typical_absolute_error = tolerance.absolute_error
        if name == "tanh":
            # A real tanh is one division of one exp, whose error decays as the result approaches 1.
            max_tanh_error = _TANH_ULPS * library_format.eps + _WGSL_TANH_ABSOLUTE_ERROR
            typical_absolute_error = np.minimum(typical_absolute_error, max_tanh_error)
        tolerance = FunctionTolerance(
            tolerance.ulps * _TYPICAL_ERROR_FRACTION, typical_absolute_error * _TYPICAL_ERROR_FRACTION
        )
    absolute_error = tolerance.absolute_error
    if library.has_absolute_error:
        absolute_error = absolute_error + ulps * library_format.eps
    return FunctionTolerance(tolerance.ulps * (library_format.eps / fmt.eps), absolute_error)


def _compute_wgsl_tolerance(
    name: str, x: Array, y: Array, eps: float, is_half_precision: bool
) -> FunctionTolerance | None:
    """Return the tolerance of `y = name(x)` from WGSL's accuracy table, or None if `name` is not in it.

    An accuracy that WGSL calls 'inherited' is derived to first order, with machine epsilon `eps`.
    """
    abs_x = np.where(np.isfinite(x), np.abs(x), 0)
    exp_ulps = (1 if is_half_precision else 3) + 2 * abs_x
    log_error = 2.0**-7 if is_half_precision else 2.0**-21
    # WGSL guarantees nothing outside ±π. There, add the rounding error of a naive range reduction.
    trig_error = (2.0**-7 if is_half_precision else 2.0**-11) + np.where(abs_x > np.pi, abs_x * eps, 0)
    atan_ulps = 5 if is_half_precision else 4096
    sqrt_ulps = 2 + 2.5  # 1 / inverseSqrt(x)
    match name:
        case "exp":
            return FunctionTolerance(exp_ulps)
        case "cosh":
            return FunctionTolerance(exp_ulps + 0.5)
        case "sinh":
            return FunctionTolerance(0.5, exp_ulps * eps * np.cosh(x))
        case "tanh":
            return FunctionTolerance(2.5, np.maximum(_WGSL_TANH_ABSOLUTE_ERROR, (2 * exp_ulps + 1) * eps))
        case "log":
            return FunctionTolerance(3, np.where((x >= 0.5) & (x <= 2), log_error, 0))
        case "sin" | "cos":
            return FunctionTolerance(0.5, trig_error)
        case "tan":
            return FunctionTolerance(2.5, trig_error * (1 + np.abs(y)) / np.maximum(np.abs(np.cos(x)) - trig_error, 0))
        case "atan":
            return FunctionTolerance(atan_ulps)
        case "asin" | "acos":
            return FunctionTolerance(atan_ulps + sqrt_ulps, 3.91e-3 if is_half_precision else 6.81e-5)
        case "asinh":
            root = np.hypot(x, 1)  # x + root cancels when x is negative
            return FunctionTolerance(
                3, log_error + (sqrt_ulps + 1) * eps * root * np.where(x < 0, root + abs_x, 1 / (root + abs_x))
            )
        case "acosh":
            return FunctionTolerance(
                3, log_error + eps * (sqrt_ulps + 1 + np.where(abs_x > 1, 1 / np.sqrt(1 - abs_x**-2), 0))
            )
        case "atanh":
            return FunctionTolerance(3, (log_error + 3.5 * eps) / 2)
        case "sqrt":
            return FunctionTolerance(sqrt_ulps)
    return None
