"""Distances from expected outputs and from other providers' outputs, for ops without a reference formula."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..case import Case
from ..formats import DTYPES, Array, compare_equal, compute_abs_difference, widen_array
from ..ulp import ulp_distance
from .extra_columns import ComparisonDetails, OutputDistance


def compare_unjudged_outputs(
    case: Case,
    output_names: Collection[str],
    outputs: Sequence[Array],
    reference_outputs: Mapping[str | None, Sequence[Array]],
) -> ComparisonDetails | None:
    """Return the distances of `outputs` from each entry of `reference_outputs`, or None if none can be compared.

    Only the outputs of `case` in `output_names` are compared. `reference_outputs` is keyed by provider label;
    the key None holds the expected outputs from the case's directory. Entries whose length differs from that of
    `outputs` are skipped.
    """
    indices = [index for index, name in enumerate(case.outputs) if name in output_names and index < len(outputs)]
    distances = [
        _compute_max_distance(label, [(outputs[index], references[index]) for index in indices])
        for label, references in reference_outputs.items()
        if indices and len(references) == len(outputs)
    ]
    if not distances:
        return None
    expected_distance = next((distance.relative for distance in distances if distance.other is None), None)
    return ComparisonDetails(
        expected_distance,
        max((distance.relative for distance in distances if distance.other), default=None),
        tuple(distances),
    )


def _compute_max_distance(label: str | None, pairs: Sequence[tuple[Array, Array]]) -> OutputDistance:
    """Return the distance, tagged with `label`, of the (actual, reference) pair whose relative RMS is largest.

    If any pair differs in shape or dtype, the distance is infinite and marked as not comparable.
    """
    if any((actual.shape, actual.dtype) != (reference.shape, reference.dtype) for actual, reference in pairs):
        return OutputDistance(label, math.inf, comparable=False)
    return max(
        (_compute_distance(label, actual, reference) for actual, reference in pairs),
        key=lambda distance: distance.relative,
    )


def _compute_distance(label: str | None, actual: Array, reference: Array) -> OutputDistance:
    """Return the relative RMS, maximum absolute and maximum ULP distance of `actual` from `reference`.

    A mismatched NaN or infinity is an infinite error, and the relative distance from a differing `reference` of zeros
    is infinite. Arrays of a dtype outside `DTYPES` are either equal or not comparable.
    """
    if actual.dtype not in DTYPES.values():
        return (
            OutputDistance(label, 0.0)
            if np.array_equal(actual, reference)
            else OutputDistance(label, math.inf, comparable=False)
        )
    if compare_equal(actual, reference).all():
        return OutputDistance(label, 0.0)
    widened_reference = widen_array(reference) * 1.0
    absolute_errors = np.where(
        compare_equal(actual, reference),
        0,
        np.nan_to_num(compute_abs_difference(widen_array(actual) * 1.0, widened_reference), nan=np.inf, posinf=np.inf),
    )
    reference_norm = float(np.linalg.norm(widened_reference[np.isfinite(widened_reference)]))
    relative = float(np.linalg.norm(absolute_errors.ravel())) / reference_norm if reference_norm else math.inf
    return OutputDistance(label, relative, float(absolute_errors.max()), float(np.max(ulp_distance(actual, reference))))
