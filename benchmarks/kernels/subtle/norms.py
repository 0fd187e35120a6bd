"""LayerNormalization and RMSNormalization: as single nodes, after a residual addition, and written out."""

from dataclasses import dataclass, replace

import numpy as np

from ..assembly import make_node, round_float_attribute
from ..problem import BFLOAT16
from .accumulation import round_through
from .arithmetic import Arithmetic, Kernel, Storage, make_layer_norm_variants, make_reduction_variants
from .assembly import SubtleSpec
from .faults import (
    TERM_COUNTS,
    AnyFault,
    Fault,
    ParametricFault,
    Region,
    make_sum_carry_fault,
    scale_tail,
    shift_columns,
)
from .products import make_bias_faults
from .sampler import Sampler

EPSILON_FACTORS = (2, 5, 10, 30, 100, 300, 1000)
# Normal in float16, so that a graph can hold it in a tensor.
TENSOR_EPSILON = 1e-4
# Keeps MIN_ROW_COUNT rows within 16,000 output elements.
MAX_ROW_LENGTH = 2000


@dataclass(frozen=True)
class NormKernel:
    """Computes a layer norm of `data` + `branch`, or an RMS norm if `bias` is None.

    Attributes:
        is_written_out: Whether each elementary op is a node of its own.
        dropped_term_count: A fault: this many tail terms are missing from the statistics.
        variance_count_offset: A fault: this is added to the divisor of the variance.
        adds_epsilon_to_deviation: A fault: `epsilon` is added after the square root.
    """

    data: np.ndarray
    gain: np.ndarray
    bias: np.ndarray | None
    epsilon: float
    branch: np.ndarray | None = None
    is_written_out: bool = False
    dropped_term_count: int = 0
    variance_count_offset: int = 0
    adds_epsilon_to_deviation: bool = False

    def __call__(self, arithmetic: Arithmetic) -> np.ndarray:
        """Return the output under `arithmetic`."""
        if self.is_written_out and arithmetic.storage is Storage.NODES:
            arithmetic = replace(arithmetic, storage=Storage.STEPS)
        data = arithmetic.load(self.data)
        if self.branch is not None:
            data = arithmetic.store_node(data + arithmetic.load(self.branch))
        centered, variance = self.compute_moments(data, arithmetic)
        if self.adds_epsilon_to_deviation:
            deviation = arithmetic.store_step(np.sqrt(variance)) + self.epsilon
        else:
            deviation = np.sqrt(arithmetic.store_step(variance + self.epsilon))
        normalized = arithmetic.divide(centered, arithmetic.store_step(deviation))
        scaled = arithmetic.store_step(normalized) * arithmetic.load(self.gain)
        if self.bias is None:
            return scaled
        return arithmetic.store_step(scaled) + arithmetic.load(self.bias)

    def compute_moments(self, data: np.ndarray, arithmetic: Arithmetic) -> tuple[np.ndarray, np.ndarray]:
        """Return `data` minus its row means, and its row variances. An RMS norm takes the mean to be zero."""
        length = data.shape[-1]

        def compute_mean(terms: np.ndarray, count: int) -> np.ndarray:
            """Return the row sums of `terms` divided by `count`."""
            total = arithmetic.sum_rows(terms[..., : length - self.dropped_term_count])
            return arithmetic.store_step(arithmetic.divide_by_count(total, count))

        mean = arithmetic.load(0) if self.bias is None else compute_mean(data, length)
        centered = arithmetic.store_step(data - mean)
        variance_count = length + self.variance_count_offset
        if arithmetic.uses_raw_moments:
            variance = compute_mean(data * data, length) - mean * mean
            return centered, variance * (length / variance_count)
        squares = arithmetic.store_step(centered * centered)
        return centered, compute_mean(squares, variance_count)


def make_norm_faults(kernel: NormKernel, dtype: np.dtype) -> list[AnyFault]:
    """Return the faults of `kernel`, whose tensors are of `dtype`."""

    def drop_terms(count: int) -> Kernel:
        """Return the kernel whose statistics lack the last `count` terms."""
        return replace(kernel, dropped_term_count=count)

    def pad_divisor(count: int) -> Kernel:
        """Return the kernel that counts `count` padding elements in the divisor of its variance."""
        return replace(kernel, variance_count_offset=count)

    def scale_epsilon(factor: float) -> Kernel:
        """Return the kernel whose epsilon is `factor` times too large."""
        return replace(kernel, epsilon=kernel.epsilon * factor)

    misindexed = replace(kernel, gain=shift_columns(kernel.gain))
    faults: list[AnyFault] = [
        ParametricFault("statistics drop tail terms", drop_terms, TERM_COUNTS),
        ParametricFault("statistics drop tail terms", drop_terms, TERM_COUNTS, Region.LAST_ROW),
        ParametricFault("divisor counts padding", pad_divisor, TERM_COUNTS),
        ParametricFault("epsilon too large", scale_epsilon, EPSILON_FACTORS),
        Fault("epsilon missing", replace(kernel, epsilon=0.0)),
        Fault("epsilon outside the square root", replace(kernel, adds_epsilon_to_deviation=True)),
        Fault("variance divided by n - 1", replace(kernel, variance_count_offset=-1)),
        Fault("gain index off by one", misindexed, Region.LANE),
        Fault("gain index off by one", misindexed, Region.TILE),
        Fault("operand converted to bfloat16", replace(kernel, gain=round_through(kernel.gain, BFLOAT16))),
        make_sum_carry_fault(kernel, dtype, kernel.data.shape[-1]),
    ]
    if kernel.bias is not None:
        faults += make_bias_faults(lambda bias: replace(kernel, bias=bias), kernel.bias)
    return faults


def draw_norm_kernel(sampler: Sampler, has_bias: bool, epsilon: float) -> NormKernel:
    """Return a norm with `epsilon`.

    The row length, data scale, gain spread and bias are each, half the time, of a size at which a fault in them is
    subtle: for example, n − 1 in place of n changes the output by 1/(2n).
    """
    sensitive_length = int(np.clip(1 / (2 * sampler.draw_perturbation()), 48, MAX_ROW_LENGTH))
    length = sampler.choose_option([sensitive_length, sampler.draw_length(128, MAX_ROW_LENGTH)])
    sensitive_scale = np.sqrt(epsilon / (2 * sampler.draw_perturbation()))
    data_scale = sampler.choose_option([sensitive_scale, sampler.draw_scale(0.2, 2)])
    data = sampler.draw_data(sampler.draw_row_count(length), length, scale=data_scale)
    gain_spread = sampler.choose_option([2 * sampler.draw_perturbation(), 0.2])
    gain = sampler.draw_normal(length, scale=gain_spread, mean=1)
    bias_scale = sampler.choose_option([sampler.draw_perturbation(), 0.2])
    bias = sampler.draw_normal(length, scale=bias_scale) if has_bias else None
    return NormKernel(data, gain, bias, epsilon)


def make_norm_spec(sampler: Sampler, is_layer_norm: bool, has_residual: bool = False) -> SubtleSpec:
    """Return a layer norm or an RMS norm. If `has_residual`, a small branch output is added to its input first."""
    epsilon = round_float_attribute(sampler.choose_option([1e-5, 1e-5, 1e-6]))
    kernel = draw_norm_kernel(sampler, is_layer_norm, epsilon)
    op = "LayerNormalization" if is_layer_norm else "RMSNormalization"
    name = f"{op}, n={len(kernel.gain)}"
    parameters = {"gain": kernel.gain} if kernel.bias is None else {"gain": kernel.gain, "bias": kernel.bias}
    parameter_names = " ".join(parameters)
    make_variants = make_layer_norm_variants if is_layer_norm else make_reduction_variants
    if not has_residual:
        nodes = [make_node(op, f"x {parameter_names}", epsilon=epsilon)]
        faults = make_norm_faults(kernel, sampler.dtype)
        return SubtleSpec(name, nodes, {"x": kernel.data, **parameters}, kernel, make_variants(sampler.dtype), faults)

    branch_scale = float(kernel.data.std()) * sampler.draw_perturbation() * sampler.draw_scale(1, 6)
    branch = sampler.draw_normal(*kernel.data.shape, scale=branch_scale)
    kernel = replace(kernel, branch=branch)

    def skip_columns(count: int) -> Kernel:
        """Return the kernel that skips the addition in the last `count` columns."""
        return replace(kernel, branch=scale_tail(branch, count, 0))

    return SubtleSpec(
        name=f"Add + {name}",
        nodes=[make_node("Add", "x branch", "sum"), make_node(op, f"sum {parameter_names}", epsilon=epsilon)],
        inputs={"x": kernel.data, "branch": branch, **parameters},
        kernel=kernel,
        variants=make_variants(sampler.dtype),
        faults=[
            *make_norm_faults(kernel, sampler.dtype),
            Fault("residual skipped", replace(kernel, branch=None), Region.LAST_ROW),
            ParametricFault("residual skipped in tail columns", skip_columns, TERM_COUNTS),
        ],
    )


def make_written_out_rms_norm_spec(sampler: Sampler) -> SubtleSpec:
    """Return an RMS norm as a graph of six elementary nodes."""
    epsilon = sampler.quantize(TENSOR_EPSILON)
    kernel = draw_norm_kernel(sampler, has_bias=False, epsilon=float(epsilon))
    kernel = replace(kernel, is_written_out=True)
    return SubtleSpec(
        name=f"written-out RMS norm, n={len(kernel.gain)}",
        nodes=[
            make_node("Mul", "x x", "squares"),
            make_node("ReduceMean", "squares axes", "mean_square"),
            make_node("Add", "mean_square epsilon", "variance"),
            make_node("Sqrt", "variance", "deviation"),
            make_node("Div", "x deviation", "normalized"),
            make_node("Mul", "normalized gain"),
        ],
        inputs={"x": kernel.data, "gain": kernel.gain},
        kernel=kernel,
        variants=make_reduction_variants(sampler.dtype),
        faults=make_norm_faults(kernel, sampler.dtype),
        constants={"axes": np.array([-1], np.int64), "epsilon": epsilon},
    )
