"""The primitives that kernels are written in, so that one formula runs as many implementations."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import sums
from .problem import FLOAT64

UnaryFunction = Callable[[np.ndarray], np.ndarray]
BinaryFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class KernelArithmetic:
    """How a kernel loads, adds, divides and exponentiates. `intermediate_dtype` is that of tensors between nodes."""

    dtype: np.dtype
    intermediate_dtype: np.dtype
    read_data: UnaryFunction = np.asarray
    read_weight: UnaryFunction = np.asarray
    sum: UnaryFunction = sums.sum_pairwise
    matmul: BinaryFunction | None = None
    exp: UnaryFunction = np.exp
    divide: BinaryFunction = np.divide

    def load_data(self, tensor: np.ndarray) -> np.ndarray:
        """Return the data `tensor` as the kernel reads it, in the compute dtype."""
        return self.read_data(tensor.astype(self.dtype))

    def load_weight(self, tensor: np.ndarray) -> np.ndarray:
        """Return the weight `tensor` as the kernel reads it, in the compute dtype."""
        return self.read_weight(tensor.astype(self.dtype))

    def store_intermediate(self, values: np.ndarray) -> np.ndarray:
        """Return `values` rounded to `intermediate_dtype`, as when passed from one node to the next."""
        return values.astype(self.intermediate_dtype).astype(self.dtype)

    def mean(self, terms: np.ndarray, count_offset: int = 0) -> np.ndarray:
        """Return the mean of `terms` over the last axis, which is kept; `count_offset` is added to the divisor."""
        count = np.asarray(terms.shape[-1] + count_offset, self.dtype)
        return self.divide(self.sum(terms)[..., None], count)

    def dot(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the matrix product of `left` and `right`, by `matmul` if it is set and otherwise by `sum`."""
        if self.matmul is not None:
            return self.matmul(left, right)
        return self.sum(sums.compute_product_terms(left, right))

    def sigmoid(self, x: np.ndarray) -> np.ndarray:
        """Return the logistic function of `x`, in the form that cannot overflow."""
        decay = self.exp(-np.abs(x))
        return self.divide(np.where(x < 0, decay, 1), 1 + decay)


def erf(x: np.ndarray) -> np.ndarray:
    """Return the error function of `x`, computed in float64 and rounded to its dtype."""
    return np.vectorize(math.erf)(x.astype(FLOAT64)).astype(x.dtype)


def divide_by_reciprocal(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator` times the rounded reciprocal of `denominator`."""
    return numerator * (1 / denominator)


def compute_exp_by_exp2(x: np.ndarray) -> np.ndarray:
    """Return exp(`x`) as 2 to the power of `x` * log2(e)."""
    return np.exp2(x * math.log2(math.e))


def compute_exp_by_polynomial(x: np.ndarray, degree: int) -> np.ndarray:
    """Return exp(`x`) by range reduction with a split log(2), then a Taylor series of `degree` in Horner form."""
    exponent = np.rint(x * math.log2(math.e))
    remainder = x - exponent * 0.6875
    remainder = remainder - exponent * (math.log(2) - 0.6875)
    series = np.zeros_like(x)
    for order in range(degree, -1, -1):
        series = series * remainder + 1 / math.factorial(order)
    return np.ldexp(series, exponent.astype(np.int32))


def round_significand(x: np.ndarray, bits: int, rounding: UnaryFunction = np.rint) -> np.ndarray:
    """Return `x` with its significand reduced to `bits` bits by `rounding`."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(rounding(fraction * 2**bits), exponent - bits)
