"""Diagnose a lower precision or a lossy variant whose error statistics match, although no emulation does.

A kernel's own summation order makes its error another sample of the same noise. So the output must match one
emulation in every statistic that is independent of the sample, and be within that emulation's budget.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..arithmetic import KernelConfig
from ..arithmetic.arithmetic_model import HALF_FORMATS
from ..bounds.comparison import Comparison, compare_output
from ..bounds.oracle import BoundAssumptions, NarrowPart, Variant
from ..formats import (
    FORMATS,
    Array,
    RoundingMode,
    compute_abs_difference,
    compute_ulps,
    get_dtype_name,
    get_float_format,
    round_to_dtype,
    round_to_precision,
    widen_array,
)
from ..graph import EvaluationOptions
from ..verdicts import Verdict
from . import fault_catalogue
from .context import DiagnosisContext
from .error_summary import Discrepancy
from .explanation import Explanation
from .match_score import get_comparable_mask
from .parameters import is_as_unstructured_as
from .thresholds import SIMILARITY_FACTOR

_ORDER_ERROR_FACTOR = 2.0  # the factor by which an order's error may differ from the nearest emulated order's
_MAX_STANDARD_ERRORS = 3.0  # by which two samples of one noise may differ


@dataclass(frozen=True)
class StatisticalMatch(Explanation):
    """The output's error statistics match those of a lower precision or a lossy algorithm."""

    VERDICT = Verdict.INACCURATE
    name: str
    description: str
    discrepancy: Discrepancy
    format_name: str | None  # the narrower format that it uses
    part: NarrowPart = NarrowPart.STEPS  # what has that format

    @property
    def narrow_part(self) -> NarrowPart:
        """The part of the computation that has the narrower format."""
        return self.part

    @property
    def narrower_format(self) -> str | None:
        """The narrower format that the matching variant uses, or None."""
        return self.format_name

    @property
    def mechanism(self) -> str:
        """The short name of the matching variant."""
        return self.name


@dataclass(frozen=True)
class _ErrorStatistics:
    """Summary statistics of an error, in standard deviations of correct rounding."""

    median: float
    mean: float
    maximum: float
    sign_bias: float  # signed mean over mean magnitude: +1 if every result is too large, −1 if too small
    shared_fraction: float  # the fraction of the squared error common to all elements along some axis
    narrow_format: str | None  # the narrowest format that holds every result, if it is narrower than their type

    @classmethod
    def from_result(cls, comparison: Comparison, result: Array) -> Self | None:
        """Return the statistics of the error of `result` in `comparison`, or None if it is zero or not finite.

        Only comparable elements with a finite exact result count, and each error is capped at the largest exact
        magnitude, so a NaN or an infinity in `result` counts as that.
        """
        is_usable = get_comparable_mask(comparison) & np.isfinite(comparison.exact) & (comparison.deviation > 0)
        exact = comparison.exact[is_usable]
        values = widen_array(result).ravel()[is_usable]
        # A NaN or an infinity counts as the loss of a whole result.
        absolute_errors = np.minimum(compute_abs_difference(values, exact), np.abs(exact).max(initial=0))
        error_magnitudes = absolute_errors / comparison.deviation[is_usable]
        if not 0 < error_magnitudes.sum() < np.inf:
            return None
        sign_bias = np.nan_to_num(np.sign((values - exact) * exact)) @ error_magnitudes / error_magnitudes.sum()
        # Exact results that fit a narrow format anyway, such as integers, are no evidence of that format.
        narrow_format = (
            None if find_narrowest_format(round_to_dtype(exact, result.dtype)) else find_narrowest_format(result)
        )
        summary = (
            float(np.median(error_magnitudes)),
            float(error_magnitudes.mean()),
            float(error_magnitudes.max()),
            float(sign_bias),
        )
        return cls(*summary, _compute_shared_fraction(widen_array(result) - comparison.expected.exact), narrow_format)

    def is_similar_to(self, other: Self, sample_count: float) -> bool:
        """Return True if these statistics and `other` could be two samples of `sample_count` errors from one source.

        The means and sign biases must agree in both directions. The other tests are one-sided: this median must not be
        far below that of `other`, nor this maximum or shared fraction far above, and any `narrow_format` of `other`
        must match.
        """
        sampling_margin = _MAX_STANDARD_ERRORS / math.sqrt(sample_count)
        factor = _ORDER_ERROR_FACTOR * (1 + sampling_margin)
        has_similar_size = other.mean / factor <= self.mean <= other.mean * factor
        has_similar_spread = (
            self.median >= other.median / factor
            and self.maximum <= other.maximum * SIMILARITY_FACTOR * (1 + sampling_margin)
        )
        has_similar_bias = abs(self.sign_bias - other.sign_bias) <= 1 / _ORDER_ERROR_FACTOR + sampling_margin
        has_similar_pattern = (
            self.shared_fraction <= other.shared_fraction + 1 / _ORDER_ERROR_FACTOR
            and other.narrow_format in (None, self.narrow_format)
        )
        return has_similar_size and has_similar_spread and has_similar_bias and has_similar_pattern


def _compute_shared_fraction(error: Array) -> float:
    """Return the largest fraction of the mean square of `error` that is common to the elements along one axis.

    Non-finite errors count as 0. The result is 0 if `error` is all zero or has one element.
    """
    error = np.nan_to_num(error, posinf=0, neginf=0)
    mean_square = np.mean(error**2)
    if not mean_square:
        return 0.0
    axes = [axis for axis, length in enumerate(error.shape) if length > 1]
    return max((float(np.mean(error.mean(axis) ** 2) / mean_square) for axis in axes), default=0.0)


def find_narrowest_format(values: Array) -> str | None:
    """Return the least precise of NARROW_FORMATS that represents all `values` and is narrower than their dtype.

    Return None if there is none. Values wider than 16 bits may differ from that format by one of their own ULP.
    """
    float64_values, value_format = widen_array(values), get_float_format(values.dtype)
    # Some devices set a stray last bit when they widen a result; ignore it in a much wider type.
    stray_bit_tolerance = compute_ulps(float64_values, value_format) if values.itemsize > 2 else 0
    for format_name in reversed(fault_catalogue.NARROW_FORMATS):
        if FORMATS[format_name].eps <= value_format.eps:
            continue
        rounded = round_to_precision(float64_values, FORMATS[format_name])
        if np.all(compute_abs_difference(rounded, float64_values) <= stray_bit_tolerance):
            return format_name
    return None


def diagnose_statistical_match(context: DiagnosisContext) -> StatisticalMatch | None:
    """Return the lossy emulation with similar error statistics that is nearest the output in magnitude, or None.

    The emulation must itself fail the budget, and its own budget must admit the output. Always None for integers.
    """
    tile_context = context.tile_context
    actual_statistics = (
        _ErrorStatistics.from_result(tile_context.comparison, tile_context.values) if context.is_float else None
    )
    if actual_statistics is None:
        return None
    comparison = tile_context.comparison
    sample_count = min(
        np.unique(comparison.exact[get_comparable_mask(comparison)]).size, comparison.expected.effective_sample_size
    )
    matches = []
    for variant in (*fault_catalogue.generate_precision_faults(context.oracle), *_generate_underflow_variants(context)):
        result = tile_context.compute_variant_output(variant)
        emulated_statistics = None if result is None else _ErrorStatistics.from_result(comparison, result)
        if (
            result is None
            or emulated_statistics is None
            or not _is_plausible_variant(context, variant, emulated_statistics)
            or not actual_statistics.is_similar_to(emulated_statistics, sample_count)
        ):
            continue
        # An emulation that is within the budget cannot explain a violation.
        if not compare_output(replace(comparison.observed, values=result), comparison.expected).is_within_bound:
            matches.append((actual_statistics.mean / emulated_statistics.mean, variant, result))
    for _, variant, result in sorted(matches, key=lambda match: abs(math.log(match[0]))):
        if is_as_unstructured_as(tile_context, result) and _is_within_variant_budget(context, variant):
            return StatisticalMatch(
                variant.name,
                variant.description,
                Discrepancy.from_comparison(context.comparison),
                variant.narrower_format,
                variant.narrow_part,
            )
    return None


def diagnose_16_bit_arithmetic(context: DiagnosisContext) -> StatisticalMatch | None:
    """Return an explanation if every result is a 16-bit float and that format's budget admits them, else None.

    Also None if the exact results fit a narrower format too, or if the declared precision is no finer than that format.
    """
    if not context.is_float:
        return None
    format_name = find_narrowest_format(context.values)
    exact = round_to_dtype(context.comparison.exact, context.values.dtype)
    if (
        format_name not in ("float16", "bfloat16")
        or find_narrowest_format(exact)
        or FORMATS[context.oracle.internal_precision].eps >= FORMATS[format_name].eps
    ):
        return None
    arithmetic_model = replace(context.oracle.arithmetic_model, precision=format_name)
    narrow_comparison = context.compare_under_assumptions(
        BoundAssumptions(arithmetic_model=arithmetic_model, flush_subnormals=arithmetic_model.flush_subnormals)
    )
    if narrow_comparison is None or not narrow_comparison.is_conclusive_pass:
        return None
    return StatisticalMatch(
        f"{format_name} inside",
        f"{format_name} arithmetic at every step",
        Discrepancy.from_comparison(context.comparison),
        format_name,
    )


def _generate_underflow_variants(context: DiagnosisContext) -> Iterator[Variant]:
    """Yield an emulation of each accepted algorithm variant, labelled as an `inaccurate` "underflow" fault.

    Underflow is the only reason why such an emulation would be outside the budget.
    """
    for algorithm in context.oracle.accepted_variants:
        description = f"an intermediate underflow in {algorithm.description}"
        yield Variant(
            "underflow",
            Verdict.INACCURATE,
            description,
            EvaluationOptions(algorithm.name),
            kernel_config=KernelConfig(),
        )


def _is_plausible_variant(context: DiagnosisContext, variant: Variant, emulated_statistics: _ErrorStatistics) -> bool:
    """Return True if error magnitude alone may count as evidence for `variant`.

    True if it has no arithmetic model of its own, or if `emulated_statistics.narrow_format` is set. Otherwise its model
    must be that of real hardware, since some model matches any magnitude: it must round to nearest, and use the
    16-bit type of the case's tensors. Without such tensors it may use float16.
    """
    arithmetic_model = variant.arithmetic_model
    if arithmetic_model is None or emulated_statistics.narrow_format:
        return True
    formats = {
        arithmetic_model.precision,
        arithmetic_model.products,
        arithmetic_model.accumulator,
        arithmetic_model.storage,
    }
    tensor_formats = {get_dtype_name(dtype) for dtype in context.oracle.trace.dtypes.values()} & {*HALF_FORMATS}
    possible_formats = tensor_formats or {"float16"}
    return (
        formats & {*HALF_FORMATS} <= possible_formats
        and arithmetic_model.rounding is arithmetic_model.sum_rounding is RoundingMode.NEAREST
    )


def _is_within_variant_budget(context: DiagnosisContext, variant: Variant) -> bool:
    """Return True if the output is within the budget of the algorithm and arithmetic model of `variant`."""
    assumptions = BoundAssumptions(
        variant.options,
        arithmetic_model=variant.arithmetic_model,
        flush_subnormals=context.oracle.arithmetic_model.flush_subnormals,
    )
    for allows_dependent_errors in False, True:
        comparison = context.compare_under_assumptions(assumptions, allows_dependent_errors)
        if comparison and comparison.is_within_bound:
            return True
    return False
