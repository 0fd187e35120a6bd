"""Error of truncated accumulation in GPU and NPU matrix products. docs/method.md derives the terms."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ..formats import Array, RoundingMode
from .matrix_units import Datapath
from .split_sums import SplitSum
from .summation_bounds import (
    DEPENDENT_VARIANCE_RATIO,
    MAX_DRIFT_FRACTION,
    PartialSumStatistics,
    estimate_partial_mean_square,
)

_BOUND_VARIANCE_DIVISOR = 3  # a bias of unknown sign contributes bound² / 3, as a uniform error does


@dataclass(frozen=True)
class MatmulBoundOptions:
    """Hardware behaviour that a matrix product's error bound allows, beyond round-to-nearest sums."""

    use_matrix_unit: bool = False  # a matrix unit truncates the sums
    operand_rounding: RoundingMode | None = None  # the reference uses operands rounded to tf32 in this mode
    block_size: int = 1  # a narrow accumulator rounds once for this many terms
    split_sum: SplitSum | None = None  # parts of the sum pass through a 16-bit format
    separate_bias: bool = False  # the product is stored in the tensor's 16-bit type before the bias is added


@dataclass(frozen=True)
class TruncationErrorEstimate:
    """The mean and variance of the error that truncation adds to a sum."""

    mean: Array  # the largest expected shift of the sum, signed
    variance: Array


def compute_excess_mean_square(
    total: Array, sum_of_squares: Array, term_count: int, partial_sums: PartialSumStatistics | None
) -> Array:
    """Return the simulated mean square of the partial sums where the order of the terms makes it unusually large.

    That means over DEPENDENT_VARIANCE_RATIO times `estimate_partial_mean_square`. The result is the whole mean square,
    not the difference. It is 0 elsewhere, or if `partial_sums` is None.
    """
    if partial_sums is None:
        return np.zeros(total.shape)
    modelled_mean_square = estimate_partial_mean_square(total, sum_of_squares)
    simulated_mean_square = partial_sums.partial_squares / max(term_count, 1)
    return np.where(simulated_mean_square > DEPENDENT_VARIANCE_RATIO * modelled_mean_square, simulated_mean_square, 0)


def estimate_truncation_error(
    total: Array,
    sum_of_squares: Array,
    sign_surplus: Array,
    term_count: int,
    datapaths: Collection[Datapath],
    excess_mean_square: Array,
) -> TruncationErrorEstimate:
    """Return the truncation error of a sum of `term_count` terms on the least accurate of `datapaths`.

    `sign_surplus` is the number of positive terms minus the number of negative ones. `excess_mean_square` comes
    from `compute_excess_mean_square`. A truncation loses half a step on average, and a step is at most 2^−bits
    times the larger of the running sum and a term. The mean is capped at MAX_DRIFT_FRACTION of the terms' magnitudes.
    """
    term_step = max(2.0**-datapath.aligned_bits for datapath in datapaths)
    sum_step = max(2.0**-datapath.accumulator_bits for datapath in datapaths)
    block_count = max(
        -(-term_count // datapath.block_size) for datapath in datapaths if 2.0**-datapath.accumulator_bits == sum_step
    )
    # `sum_of_squares` is doubled, so that the result is no less than any term's square.
    mean_square = estimate_partial_mean_square(total, 2 * sum_of_squares)
    max_drift = MAX_DRIFT_FRACTION * np.sqrt(term_count * sum_of_squares)

    # Each term is truncated toward zero, so the losses of terms with opposite signs cancel.
    term_loss = np.clip(sign_surplus * term_step / 2 * np.sqrt(mean_square), -max_drift, max_drift)
    has_sign_of_total = term_loss * total > 0
    # The running sum is truncated too. Its RMS is `total`/√3, and it deviates as a Brownian bridge.
    relative_loss = min(block_count * sum_step / 2, MAX_DRIFT_FRACTION)
    loss = relative_loss * total / np.sqrt(3) + np.where(has_sign_of_total, term_loss, 0)

    path_variance = relative_loss * relative_loss * sum_of_squares / 12
    step_variance = (term_count * term_step**2 + block_count * sum_step**2) * mean_square / 12
    opposing_loss_squared = np.where(has_sign_of_total, 0, term_loss) ** 2
    # The losses within a run of terms of one sign need not cancel.
    run_loss_squared = min(relative_loss + term_count * term_step / 2, MAX_DRIFT_FRACTION) ** 2 * excess_mean_square
    return TruncationErrorEstimate(
        -np.clip(loss, -max_drift, max_drift),
        path_variance + step_variance + (opposing_loss_squared + run_loss_squared) / _BOUND_VARIANCE_DIVISOR,
    )
