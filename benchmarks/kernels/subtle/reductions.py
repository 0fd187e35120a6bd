"""ReduceSum and ReduceMean over the last axis."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..assembly import make_node
from .arithmetic import Arithmetic, Kernel, make_reduction_variants
from .assembly import SubtleSpec
from .faults import TERM_COUNTS, AnyFault, ParametricFault, Region, make_sum_carry_fault, scale_tail
from .sampler import Sampler


@dataclass(frozen=True)
class ReductionKernel:
    """Computes the row sums of `data`, divided by `divisor`."""

    data: np.ndarray
    divisor: int

    def __call__(self, arithmetic: Arithmetic) -> np.ndarray:
        """Return the output under `arithmetic`."""
        total = arithmetic.sum(arithmetic.load(self.data))
        return arithmetic.divide_by_count(total, self.divisor)


def make_reduction_faults(kernel: ReductionKernel, dtype: np.dtype) -> list[AnyFault]:
    """Return the faults of `kernel`, whose tensors are of `dtype`."""
    data = kernel.data

    def scale_terms(count: int, factor: float) -> Kernel:
        """Return the kernel with its last `count` terms multiplied by `factor`."""
        return replace(kernel, data=scale_tail(data, count, factor))

    def overrun_rows(count: int) -> Kernel:
        """Return the kernel that also adds the first `count` terms of the next row."""
        overrun = np.roll(data[:, :count], -1, axis=0)
        return replace(kernel, data=np.concatenate([data, overrun], axis=1))

    def pad_divisor(count: int) -> Kernel:
        """Return the kernel that counts `count` padding elements in its divisor."""
        return replace(kernel, divisor=kernel.divisor + count)

    faults: list[AnyFault] = [
        ParametricFault("tail terms dropped", partial(scale_terms, factor=0), TERM_COUNTS),
        ParametricFault("tail terms dropped", partial(scale_terms, factor=0), TERM_COUNTS, Region.TILE),
        ParametricFault("tail terms repeated", partial(scale_terms, factor=2), TERM_COUNTS, Region.LANE),
        ParametricFault("sum overruns the row", overrun_rows, TERM_COUNTS),
        make_sum_carry_fault(kernel, dtype, data.shape[1]),
    ]
    if kernel.divisor > 1:
        faults.append(ParametricFault("divisor counts padding", pad_divisor, TERM_COUNTS))
    return faults


def make_reduction_spec(sampler: Sampler, is_mean: bool, min_length: int, max_length: int) -> SubtleSpec:
    """Return a ReduceMean if `is_mean` and otherwise a ReduceSum, of `min_length` to `max_length` terms."""
    length = sampler.draw_length(min_length, max_length)
    data = sampler.draw_data(sampler.draw_length(500, 640), length, scale=sampler.draw_scale(0.1, 2))
    kernel = ReductionKernel(data, length if is_mean else 1)
    op = "ReduceMean" if is_mean else "ReduceSum"
    return SubtleSpec(
        name=f"{op}, n={length}",
        nodes=[make_node(op, "x axes", keepdims=0)],
        inputs={"x": data},
        kernel=kernel,
        variants=make_reduction_variants(sampler.dtype),
        faults=make_reduction_faults(kernel, sampler.dtype),
        constants={"axes": np.array([-1], np.int64)},
    )
