"""The errors of real kernels on one case, element by element: drawn by emulation, and modelled by their variance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ..arithmetic import ArithmeticModel
from ..arithmetic.real_kernels import KernelBound, KernelEmulation
from ..errors import InputError
from ..formats import Array, compute_abs_difference
from ..graph import EvaluationOptions, evaluate_graph, round_outputs
from ..ops import MissingFormulaError
from .expectation import Expectation
from .kernel_algorithms import Kernel
from .oracle import Oracle
from .thresholds import PRECISION_LOSS_FRACTION

PrecisionCheck = Callable[[Sequence[Array], ArithmeticModel], bool]  # whether a verdict accepts these outputs


@dataclass(frozen=True)
class KernelErrors:
    """The errors of several kernels in one output."""

    expected: Expectation  # the exact result, with the largest bound and variance of any of the kernels
    kernels: Sequence[Kernel]
    outputs: Sequence[Array]  # of each kernel
    internal_errors: Sequence[Array]  # the magnitudes of each kernel's errors, before any final rounding
    overflow_format: str | None = None  # the format in which the ops' own formulas would overflow on the way


def model_kernel_errors(oracle: Oracle, kernel: Kernel) -> list[Expectation]:
    """Return each output's exact value, with the error bound and the mean square error of `kernel`.

    A graph with sampled bounds gets its baseline, since only the emulations decide the scale.
    """
    if oracle.uses_sampled_bounds:
        return oracle.with_arithmetic_model(kernel.arithmetic_model).baseline_bounds
    arithmetic = KernelBound(kernel.arithmetic_model, kernel.style)
    expectations = oracle.evaluate_bounds(arithmetic, EvaluationOptions(kernel.variant_name))
    return list(map(_centre_on_exact_result, expectations, oracle.baseline_bounds))


def _centre_on_exact_result(expected: Expectation, baseline: Expectation) -> Expectation:
    """Return `expected` with the exact values of `baseline`, and any offset from them added to its errors."""
    offset = np.nan_to_num(compute_abs_difference(expected.exact, baseline.exact), posinf=0)
    return replace(
        expected, exact=baseline.exact, bound=expected.bound + offset, variance=expected.variance + offset * offset
    )


def merge_expectations(first: Expectation, second: Expectation) -> Expectation:
    """Return `first` with the larger errors of the two. Where only `second` has no bound, `first` stands."""
    is_bounded = second.bound < np.inf
    return replace(
        first,
        bound=np.maximum(first.bound, np.where(is_bounded, second.bound, 0)),
        variance=np.maximum(first.variance, np.where(is_bounded, second.variance, 0)),
        has_final_rounding=first.has_final_rounding or second.has_final_rounding,
        has_cancellation=first.has_cancellation or second.has_cancellation,
        effective_sample_size=min(first.effective_sample_size, second.effective_sample_size),
    )


def sample_kernel_errors(
    oracle: Oracle,
    kernels: Sequence[Kernel],
    has_acceptable_precision: PrecisionCheck,
    max_emulated_work: float,
    uses_baseline: bool = False,
) -> list[KernelErrors]:
    """Return the errors of `kernels` in each output of `oracle`, or an empty list if no kernel is usable.

    A kernel is left out if it cannot be evaluated, or if it loses a result's digits and `has_acceptable_precision`
    refuses its outputs. `max_emulated_work` is that of `KernelEmulation`. With `uses_baseline`, the modelled errors
    are the baseline's and not the kernels' own, which saves an evaluation for each.
    """
    runs, usable_kernels, overflow_format = [], [], None
    for index, kernel in enumerate(kernels):
        arithmetic = KernelEmulation(kernel.arithmetic_model, kernel.style, oracle.case.size + index, max_emulated_work)
        try:
            tensors = evaluate_graph(oracle.case, arithmetic, EvaluationOptions(kernel.variant_name))
            outputs = round_outputs(tensors, arithmetic)
            if not all(map(Expectation.matches_shape_and_dtype, oracle.baseline_bounds, outputs)):
                continue
            expectations = oracle.baseline_bounds if uses_baseline else model_kernel_errors(oracle, kernel)
        except (InputError, MissingFormulaError):
            continue
        errors = [
            compute_abs_difference(tensor.value.data, expected.exact)
            for tensor, expected in zip(tensors, expectations, strict=True)
        ]
        may_be_flagged = not oracle.uses_sampled_bounds and any(map(_may_lose_digits, errors, expectations))
        if not may_be_flagged or has_acceptable_precision(outputs, kernel.arithmetic_model):
            runs.append((expectations, outputs, errors))
            usable_kernels.append(kernel)
            overflow_format = overflow_format or (None if kernel.variant_name else arithmetic.overflow_format)
    if not runs:
        return []
    expectations_by_output, outputs_by_output, errors_by_output = (
        zip(*column, strict=True) for column in zip(*runs, strict=True)
    )
    return [
        KernelErrors(reduce(merge_expectations, expectations), usable_kernels, outputs, errors, overflow_format)
        for expectations, outputs, errors in zip(
            expectations_by_output, outputs_by_output, errors_by_output, strict=True
        )
    ]


def _may_lose_digits(errors: Array, expected: Expectation) -> bool:
    """Return True if one of `errors` is not finite, or leaves its element of `expected` without a correct bit."""
    return not np.all((errors == 0) | (errors < PRECISION_LOSS_FRACTION * np.abs(expected.exact)))
