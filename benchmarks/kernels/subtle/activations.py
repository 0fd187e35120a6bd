"""Activation functions, and their faulty forms."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..arithmetic import erf
from .arithmetic import Arithmetic, Kernel
from .faults import AnyFault, Fault, ParametricFault

Activation = Callable[[np.ndarray, Arithmetic], np.ndarray]

GELU_CUBIC_COEFFICIENT = 0.044715
GELU_SIGMOID_SLOPE = 1.702
# In order of increasing error.
WRONG_CUBIC_COEFFICIENTS = (0.044, 0.047, 0.04, 0.035677, 0.0044715, 0.0)
SATURATION_THRESHOLDS = (8.0, 7.0, 6.0, 5.0, 4.0, 3.5, 3.0, 2.5, 2.0)


def compute_gelu(x: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    """Return the GELU of `x` in its erf form."""
    scaled = arithmetic.store_step(x * math.sqrt(0.5))
    error_function = arithmetic.store_step(erf(scaled))
    return arithmetic.store_step(0.5 * x) * arithmetic.store_step(1 + error_function)


def compute_tanh_gelu(x: np.ndarray, arithmetic: Arithmetic, coefficient: float = GELU_CUBIC_COEFFICIENT) -> np.ndarray:
    """Return the GELU of `x` in its tanh form, with the cubic `coefficient`."""
    cube = arithmetic.store_step(x * x * x)
    polynomial = arithmetic.store_step(x + arithmetic.store_step(coefficient * cube))
    argument = arithmetic.store_step(math.sqrt(2 / math.pi) * polynomial)
    tangent = arithmetic.store_step(np.tanh(argument))
    return arithmetic.store_step(0.5 * x) * arithmetic.store_step(1 + tangent)


def compute_silu(x: np.ndarray, arithmetic: Arithmetic, slope: float = 1.0) -> np.ndarray:
    """Return `x` * sigmoid(`slope` * `x`), as a Sigmoid node and a Mul node."""
    decay = arithmetic.exp(-np.abs(slope * x))
    sigmoid = arithmetic.divide(np.where(x < 0, decay, 1), 1 + decay)
    return x * arithmetic.store_node(sigmoid)


def compute_relu(x: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    """Return max(`x`, 0), which is exact under any `arithmetic`."""
    return np.maximum(x, 0)


def make_saturation_fault(make_kernel: Callable[[Activation], Kernel], activation: Activation) -> ParametricFault:
    """Return the fault in which `activation` switches to its asymptotes too early."""

    def saturate_activation(threshold: float) -> Kernel:
        """Return the kernel whose activation is a ReLU beyond ±`threshold`."""
        return make_kernel(
            lambda x, arithmetic: np.where(np.abs(x) > threshold, np.maximum(x, 0), activation(x, arithmetic))
        )

    return ParametricFault("activation saturates early", saturate_activation, SATURATION_THRESHOLDS)


def make_gelu_faults(make_kernel: Callable[[Activation], Kernel], uses_tanh: bool) -> list[AnyFault]:
    """Return the faults of a GELU, of the tanh form if `uses_tanh`. `make_kernel` takes the activation."""

    def change_coefficient(coefficient: float) -> Kernel:
        """Return the kernel with the tanh form and the cubic `coefficient`."""
        return make_kernel(partial(compute_tanh_gelu, coefficient=coefficient))

    return [
        Fault("GELU: erf and tanh forms confused", make_kernel(compute_gelu if uses_tanh else compute_tanh_gelu)),
        Fault("GELU: sigmoid form", make_kernel(partial(compute_silu, slope=GELU_SIGMOID_SLOPE))),
        ParametricFault("GELU: wrong cubic coefficient", change_coefficient, WRONG_CUBIC_COEFFICIENTS),
        make_saturation_fault(make_kernel, compute_tanh_gelu if uses_tanh else compute_gelu),
    ]
