"""Diagnose a race in a scatter, which loses some of the updates that target the same element."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ..bounds.comparison import VIOLATION
from ..formats import Array, widen_array
from ..ops.scatter import compute_flat_indices
from ..verdicts import Verdict
from .context import DiagnosisContext
from .error_summary import Discrepancy
from .explanation import Explanation
from .thresholds import ATTRIBUTION_BITS, DIAGNOSIS_TILE_SIZE

_MIN_ELEMENT_BITS = 5  # an element counts if chance would give its match no more than once in 32 times
_MAX_PAIRED_UPDATES = 256  # with more updates to one element, only single losses are tried, not pairs


@dataclass(frozen=True)
class LostUpdates(Explanation):
    """A scatter with additive reduction has lost some updates."""

    VERDICT = Verdict.WRONG
    MECHANISM = "lost updates"
    discrepancy: Discrepancy


def diagnose_lost_updates(context: DiagnosisContext) -> LostUpdates | None:
    """Return an explanation if most failing elements of a scatter-add lack one or two of their updates, else None.

    The matches must be too many to be chance. The case must be a single node, and only the first DIAGNOSIS_TILE_SIZE
    failing elements are examined.
    """
    case, comparison = context.oracle.case, context.comparison
    node, *other_nodes = case.nodes
    if other_nodes or node.op not in ("ScatterElements", "ScatterND") or node.attrs.get("reduction") != "add":
        return None
    data, indices, updates = (case.tensors[name] for name in node.inputs)
    target_indices = compute_flat_indices(node.op, data.shape, indices, node.attrs.get("axis", 0)).ravel()
    if target_indices.size != updates.size:
        return None
    failing_indices = np.flatnonzero(comparison.get_mask(VIOLATION))[:DIAGNOSIS_TILE_SIZE]
    order, terms = np.argsort(target_indices), widen_array(updates).ravel() * 1.0
    starts, ends = (np.searchsorted(target_indices[order], failing_indices, side) for side in ("left", "right"))
    bits = [
        _compute_loss_evidence(
            terms[order[start:end]],
            float(comparison.exact[index]) - float(comparison.actual[index]),
            comparison.budget[index],
        )
        for index, start, end in zip(failing_indices, starts, ends, strict=True)
    ]
    significant_bits = [
        element_bits for element_bits in bits if element_bits is not None and element_bits >= _MIN_ELEMENT_BITS
    ]
    unmatched_count = len(bits) - len(significant_bits)
    if 2 * len(significant_bits) <= len(bits) or sum(significant_bits) < ATTRIBUTION_BITS + unmatched_count:
        return None
    return LostUpdates(Discrepancy.from_comparison(comparison))


def _compute_loss_evidence(terms: Array, deficit: float, budget: float) -> float | None:
    """Return the bits of evidence that `deficit` equals one or two of `terms`, or None if none is within `budget`.

    The evidence is −log2 of the probability of so close a match by chance. Pairs are tried only for up to
    _MAX_PAIRED_UPDATES terms.
    """
    pairs = [a + b for a, b in itertools.combinations(terms, 2)] if terms.size <= _MAX_PAIRED_UPDATES else []
    for candidates in terms, np.array(pairs):
        if np.any(np.abs(candidates - deficit) <= budget):
            candidate_range = max(float(np.abs(candidates).max()), budget)
            match_probability = max(budget / candidate_range, float(np.finfo(np.float32).eps))
            return max(-math.log2(candidates.size * match_probability), 0.0)
    return None
