"""A product whose sum is split into parts that pass through a 16-bit format, reproduced up to float32 rounding."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from ..formats import FORMATS, Array, round_to_precision
from .summation_bounds import SIGMAS, estimate_partial_mean_square, estimate_sum_error

_FLOAT32_ROUNDOFF = FORMATS["float32"].eps / 2


class PartReduction(Enum):
    """How the parts of a sum are added. Each value completes the phrase "parts that are …" for a format."""

    WIDE = "stored in {} and added in float32"
    NARROW = "stored and added in {}"
    CARRIED = "added to a {} accumulator"
    CARRIED_FROM_BIAS = "added to a {} accumulator that starts at the bias"


@dataclass(frozen=True)
class SplitSum:
    """A split of each sum of `term_count` terms into parts of `part_length` terms, which are summed in float32."""

    term_count: int
    part_length: int
    reduction: PartReduction
    format_name: str
    is_interleaved: bool = False  # the parts take the terms in turn, as the taps of a convolution do

    @property
    def part_count(self) -> int:
        """The number of parts. The last one may be shorter than `part_length`."""
        return -(-self.term_count // self.part_length)

    def compute_range(self, a: Array, b: Array, bias: Array | float) -> Array:
        """Return the least, the nominal and the greatest result of `a @ b + bias`, on a new first axis.

        They differ only where the float32 error of a part can change how it, or a sum of parts, is rounded.
        """
        fmt = FORMATS[self.format_name]
        starts_at_bias = self.reduction is PartReduction.CARRIED_FROM_BIAS
        total = np.asarray(bias if starts_at_bias else 0.0)
        for part_index in range(self.part_count):
            terms = self._get_terms(part_index)
            part = _compute_part_range(a[..., terms], b[..., terms, :])
            if self.reduction in (PartReduction.WIDE, PartReduction.NARROW):
                part = round_to_precision(part, fmt)
            total = total + part
            if self.reduction is not PartReduction.WIDE:
                total = round_to_precision(total, fmt)
        return total if starts_at_bias else total + bias

    def _get_terms(self, part_index: int) -> slice:
        """Return the slice of the terms that the part `part_index` adds."""
        if self.is_interleaved:
            return slice(part_index, None, self.part_count)
        return slice(part_index * self.part_length, (part_index + 1) * self.part_length)


def _compute_part_range(a: Array, b: Array) -> Array:
    """Return `a @ b` less its float32 error bound, itself, and plus that bound, on a new first axis.

    The bound covers any order of the terms, and a matrix unit that truncates once for every four of them.
    """
    term_count = a.shape[-1]
    total, sum_of_squares = a @ b, (a * a) @ (b * b)
    variance = estimate_sum_error(total, sum_of_squares, term_count, _FLOAT32_ROUNDOFF, 0.0).variance
    truncation = term_count / 4 * _FLOAT32_ROUNDOFF * np.sqrt(estimate_partial_mean_square(total, sum_of_squares))
    bound = SIGMAS * np.sqrt(variance) + truncation
    return np.stack([total - bound, total, total + bound])
