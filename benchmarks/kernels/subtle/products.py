"""MatMul and Gemm."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..assembly import make_node, round_float_attribute
from ..problem import BFLOAT16
from .accumulation import round_through
from .arithmetic import Arithmetic, Kernel, make_biased_product_variants, make_product_variants
from .assembly import SubtleSpec
from .faults import (
    SCALE_ERRORS,
    TERM_COUNTS,
    AnyFault,
    Fault,
    ParametricFault,
    Region,
    make_product_carry_fault,
    scale_tail,
    shift_columns,
)
from .sampler import OUTPUT_SIZE_RANGE, Sampler, compute_rms

# Limits the generation time, since each fault reruns the product several times.
MAX_MULTIPLY_ADD_COUNT = 2**24


@dataclass(frozen=True)
class LinearKernel:
    """Computes `alpha` * `data` @ `weight` + `bias`."""

    data: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None = None
    alpha: float = 1.0

    def __call__(self, arithmetic: Arithmetic) -> np.ndarray:
        """Return the output under `arithmetic`."""
        product = arithmetic.matmul(arithmetic.load(self.data), arithmetic.load(self.weight))
        product = arithmetic.store_step(product) * self.alpha
        if self.bias is None:
            return product
        product = arithmetic.store(product) if arithmetic.stores_product else arithmetic.store_step(product)
        return product + arithmetic.load(self.bias)


def draw_linear_kernel(sampler: Sampler, min_length: int, max_length: int, is_coherent: bool = False) -> LinearKernel:
    """Return a product without a bias, whose reduction length is from `min_length` to `max_length`.

    If `is_coherent`, all terms are positive. Otherwise the weights are normal, and half the time decay along the sum.
    """
    length = sampler.draw_length(min_length, max_length)
    column_count = sampler.draw_length(24, 96)
    row_count = sampler.draw_row_count(column_count, min(OUTPUT_SIZE_RANGE[1], MAX_MULTIPLY_ADD_COUNT // length))
    data = sampler.draw_data(row_count, length)
    if is_coherent:
        weight = sampler.draw_normal(length, column_count, scale=length**-0.5)
        return LinearKernel(np.abs(data), np.abs(weight))
    channel_scales = sampler.choose_option([np.ones(length), sampler.draw_decay(length)])
    channel_scales = channel_scales / np.linalg.norm(channel_scales)
    weight = sampler.draw_normal(length, column_count, scale=channel_scales[:, None])
    return LinearKernel(data, weight)


def make_tail_faults(make_kernel: Callable[[np.ndarray], Kernel], weight: np.ndarray) -> list[AnyFault]:
    """Return the faults in the remainder loop of a product. `make_kernel` takes a replacement for `weight`."""

    def scale_terms(count: int, factor: float) -> Kernel:
        """Return the kernel with its last `count` terms multiplied by `factor`."""
        return make_kernel(scale_tail(weight, count, factor, axis=-2))

    def misindex_weights(count: int) -> Kernel:
        """Return the kernel whose last `count` terms read the weights of the next column."""
        misread_weight = weight.copy()
        misread_weight[..., -count:, :] = shift_columns(weight[..., -count:, :])
        return make_kernel(misread_weight)

    drop_terms = partial(scale_terms, factor=0)
    repeat_terms = partial(scale_terms, factor=2)
    return [
        ParametricFault("tail terms dropped", drop_terms, TERM_COUNTS),
        ParametricFault("tail terms dropped", drop_terms, TERM_COUNTS, Region.LAST_ROW),
        ParametricFault("tail terms dropped", drop_terms, TERM_COUNTS, Region.COLUMN_BLOCK),
        ParametricFault("tail terms repeated", repeat_terms, TERM_COUNTS),
        ParametricFault("tail terms repeated", repeat_terms, TERM_COUNTS, Region.TILE),
        ParametricFault("tail weights misindexed", misindex_weights, TERM_COUNTS, Region.LANE),
    ]


def make_bias_faults(make_kernel: Callable[[np.ndarray], Kernel], bias: np.ndarray) -> list[AnyFault]:
    """Return the faults in adding `bias`. `make_kernel` takes a replacement for it."""
    missing = make_kernel(np.zeros_like(bias))
    doubled = make_kernel(2 * bias)
    shifted = make_kernel(shift_columns(bias.ravel()).reshape(bias.shape))
    return [
        Fault("bias missing", missing),
        Fault("bias missing", missing, Region.LAST_ROW),
        Fault("bias added twice", doubled),
        Fault("bias added twice", doubled, Region.TILE),
        Fault("bias index off by one", shifted),
        Fault("bias index off by one", shifted, Region.COLUMN_BLOCK),
    ]


def make_product_faults(kernel: LinearKernel, dtype: np.dtype) -> list[AnyFault]:
    """Return the faults in the product of `kernel`, whose tensors are of `dtype`."""
    return [
        *make_tail_faults(lambda weight: replace(kernel, weight=weight), kernel.weight),
        make_product_carry_fault(kernel, dtype, kernel.data.shape[-1]),
        Fault("operand converted to bfloat16", replace(kernel, data=round_through(kernel.data, BFLOAT16))),
    ]


def make_matmul_spec(sampler: Sampler, min_length: int, max_length: int, is_coherent: bool = False) -> SubtleSpec:
    """Return a MatMul; the parameters are those of `draw_linear_kernel`."""
    kernel = draw_linear_kernel(sampler, min_length, max_length, is_coherent)
    return SubtleSpec(
        name=f"MatMul, K={len(kernel.weight)}" + (", absolute values" if is_coherent else ""),
        nodes=[make_node("MatMul", "a b")],
        inputs={"a": kernel.data, "b": kernel.weight},
        kernel=kernel,
        variants=make_product_variants(sampler.dtype),
        faults=make_product_faults(kernel, sampler.dtype),
    )


def make_gemm_spec(sampler: Sampler, min_length: int, max_length: int, has_small_bias: bool) -> SubtleSpec:
    """Return a Gemm with transposed weights. A small bias is a few times the output's rounding error."""
    product = draw_linear_kernel(sampler, min_length, max_length)
    alpha = 1.0 if has_small_bias else round_float_attribute(sampler.draw_scale(0.2, 2))
    relative_bias = sampler.draw_perturbation() if has_small_bias else sampler.draw_scale(0.02, 0.5)
    bias_scale = relative_bias * alpha * compute_rms(product.data @ product.weight)
    bias = sampler.draw_normal(product.weight.shape[1], scale=bias_scale)
    kernel = replace(product, bias=bias, alpha=alpha)
    faults = make_product_faults(kernel, sampler.dtype)
    faults += make_bias_faults(lambda bias: replace(kernel, bias=bias), bias)
    if not has_small_bias:
        faults += [
            ParametricFault("wrong alpha", lambda error: replace(kernel, alpha=alpha * (1 + error)), SCALE_ERRORS),
            ParametricFault("wrong beta", lambda error: replace(kernel, bias=bias * (1 - error)), SCALE_ERRORS),
            Fault("alpha applied to the bias", replace(kernel, bias=bias * alpha)),
        ]
    return SubtleSpec(
        name=f"Gemm, K={len(kernel.weight)}",
        nodes=[make_node("Gemm", "a b c", alpha=alpha, transB=1)],
        inputs={"a": kernel.data, "b": kernel.weight.T, "c": bias},
        kernel=kernel,
        variants=make_biased_product_variants(sampler.dtype),
        faults=faults,
    )
