"""Softmax over the last axis."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..arithmetic import compute_exp_by_polynomial
from ..assembly import make_node
from .arithmetic import Arithmetic, Kernel, make_softmax_variants
from .assembly import SubtleSpec
from .faults import TERM_COUNTS, AnyFault, ParametricFault, Region, make_sum_carry_fault, override_arithmetic
from .sampler import Sampler

# In order of increasing error.
SHORT_LOG2_E_VALUES = (1.4427, 1.443, 1.442, 1.4453125, 1.44, 1.4375, 1.45, 1.4)
EXP_POLYNOMIAL_DEGREES = (4, 3, 2, 1)


@dataclass(frozen=True)
class SoftmaxKernel:
    """Computes the softmax of `logits`. The maximum and the sum are those of `reduced_logits`, normally the same."""

    logits: np.ndarray
    reduced_logits: np.ndarray

    def __call__(self, arithmetic: Arithmetic) -> np.ndarray:
        """Return the output under `arithmetic`."""
        maximum, total = compute_normalizer(arithmetic.load(self.reduced_logits), arithmetic)
        exponentials = compute_exponentials(arithmetic.load(self.logits), maximum, arithmetic)
        return arithmetic.divide(exponentials, arithmetic.store_step(total))


def compute_exponentials(logits: np.ndarray, maximum: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    """Return exp(`logits` − `maximum`) under `arithmetic`."""
    shifted = arithmetic.store_step(logits - maximum)
    return arithmetic.store_step(arithmetic.exp(shifted))


def compute_normalizer(logits: np.ndarray, arithmetic: Arithmetic) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's maximum of `logits` and its sum of exponentials, by tiles if `arithmetic` has a tile size."""
    length = logits.shape[-1]
    tile_size = arithmetic.tile_size or length
    maximum = logits[..., :tile_size].max(axis=-1, keepdims=True)
    total = np.zeros_like(maximum)
    for start in range(0, length, tile_size):
        tile = logits[..., start : start + tile_size]
        new_maximum = np.maximum(maximum, tile.max(axis=-1, keepdims=True))
        exponentials = compute_exponentials(tile, new_maximum, arithmetic)
        total = total * arithmetic.exp(maximum - new_maximum) + arithmetic.sum_rows(exponentials)
        maximum = new_maximum
    return maximum, total


def make_log2_e_fault(kernel: Kernel) -> ParametricFault:
    """Return the fault of `kernel` whose exp is an exp2 with a constant log2(e) of too few digits."""

    def make_kernel(log2_e: float) -> Kernel:
        """Return `kernel` with the constant `log2_e`."""
        return override_arithmetic(kernel, exp=lambda x: np.exp2(x * log2_e))

    return ParametricFault("log2(e) with too few digits", make_kernel, SHORT_LOG2_E_VALUES)


def make_softmax_faults(kernel: SoftmaxKernel, dtype: np.dtype) -> list[AnyFault]:
    """Return the faults of `kernel`, whose tensors are of `dtype`."""
    logits = kernel.logits

    def drop_terms(count: int) -> Kernel:
        """Return the kernel whose denominator lacks the last `count` terms."""
        return replace(kernel, reduced_logits=logits[:, :-count])

    def repeat_terms(count: int) -> Kernel:
        """Return the kernel whose denominator has the last `count` terms twice."""
        return replace(kernel, reduced_logits=np.concatenate([logits, logits[:, -count:]], axis=1))

    def include_padding(count: int) -> Kernel:
        """Return the kernel that loads `count` padding logits as 0 in place of −inf."""
        return replace(kernel, reduced_logits=np.pad(logits, ((0, 0), (0, count))))

    def shorten_polynomial(degree: int) -> Kernel:
        """Return the kernel whose exp is a polynomial of `degree`."""
        return override_arithmetic(kernel, exp=partial(compute_exp_by_polynomial, degree=degree))

    return [
        ParametricFault("denominator drops tail terms", drop_terms, TERM_COUNTS),
        ParametricFault("denominator drops tail terms", drop_terms, TERM_COUNTS, Region.LAST_ROW),
        ParametricFault("denominator repeats tail terms", repeat_terms, TERM_COUNTS),
        ParametricFault("padding not masked", include_padding, TERM_COUNTS),
        ParametricFault("exp polynomial too short", shorten_polynomial, EXP_POLYNOMIAL_DEGREES),
        make_log2_e_fault(kernel),
        make_sum_carry_fault(override_arithmetic(kernel, tile_size=None), dtype, logits.shape[1]),
    ]


def make_softmax_spec(sampler: Sampler, min_length: int, max_length: int) -> SubtleSpec:
    """Return a Softmax of rows of `min_length` to `max_length` logits."""
    length = sampler.draw_length(min_length, max_length)
    logits = sampler.draw_data(sampler.draw_row_count(length), length, scale=sampler.draw_scale(0.5, 3))
    kernel = SoftmaxKernel(logits, logits)
    return SubtleSpec(
        name=f"Softmax, n={length}",
        nodes=[make_node("Softmax", "x", axis=-1)],
        inputs={"x": logits},
        kernel=kernel,
        variants=make_softmax_variants(sampler.dtype),
        faults=make_softmax_faults(kernel, sampler.dtype),
    )
