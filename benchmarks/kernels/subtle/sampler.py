"""Random sizes and tensors for one subtle problem."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import ml_dtypes
import numpy as np

from ..draws import DISTRIBUTIONS as SHARED_DISTRIBUTIONS
from ..draws import Shape
from ..problem import FLOAT32
from .accumulation import round_through

T = TypeVar("T")

# The relative RMS error of rounding to nearest, in machine epsilons, for log-uniform significands.
ROUNDING_RMS_IN_EPSILONS = 0.21
# A perturbation of this many times the rounding error gives a total error of about 2 to 8 times.
PERTURBATION_FACTOR_RANGE = (2.0, 7.5)
# Leaves 500 to 16,000 output elements after rounding down to whole rows.
OUTPUT_SIZE_RANGE = (800, 16000)
# With this many rows, a fault in one row is confined to a small part of the output.
MIN_ROW_COUNT = 8


def draw_scaled_rows(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Return normal values of `shape` whose rows differ in scale by a factor of up to 16."""
    row_scales = 2 ** rng.uniform(-2, 2, (*shape[:-1], 1))
    return rng.normal(size=shape) * row_scales


DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "normal": SHARED_DISTRIBUTIONS["normal"],
    "positive": lambda rng, shape: np.abs(rng.normal(size=shape)),
    "offset": SHARED_DISTRIBUTIONS["offset"],
    "row scales": draw_scaled_rows,
    "heavy-tailed": SHARED_DISTRIBUTIONS["heavy-tailed"],
}


def compute_rms(values: np.ndarray) -> float:
    """Return the root mean square of `values`."""
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))


class Sampler:
    """Draws sizes, and float32 tensors whose values are exactly representable in the 16-bit `dtype`."""

    def __init__(self, rng: np.random.Generator, dtype: np.dtype, distribution: str) -> None:
        """Draw from `rng`; `distribution` is a key of `DISTRIBUTIONS`."""
        self.rng = rng
        self.dtype = dtype
        self.distribution = distribution

    def choose_option(self, options: Sequence[T]) -> T:
        """Return a random element of `options`."""
        return options[int(self.rng.integers(len(options)))]

    def draw_scale(self, minimum: float, maximum: float) -> float:
        """Return a log-uniform value from `minimum` to `maximum`."""
        return float(np.exp(self.rng.uniform(np.log(minimum), np.log(maximum))))

    def draw_length(self, minimum: int, maximum: int) -> int:
        """Return a log-uniform length from `minimum` to `maximum`, half the time rounded to a multiple of 16."""
        length = self.draw_scale(minimum, maximum)
        multiple = self.choose_option([1, 16])
        return int(np.clip(round(length / multiple) * multiple, minimum, maximum))

    def draw_row_count(self, row_length: int, max_output_size: int = OUTPUT_SIZE_RANGE[1]) -> int:
        """Return how many rows of `row_length` give up to `max_output_size` elements, but at least MIN_ROW_COUNT."""
        output_size = self.draw_length(OUTPUT_SIZE_RANGE[0], max_output_size)
        return max(MIN_ROW_COUNT, output_size // row_length)

    def draw_perturbation(self) -> float:
        """Return a relative change that raises the error of a correctly rounded result about 2 to 8 times."""
        rounding_rms = ROUNDING_RMS_IN_EPSILONS * float(ml_dtypes.finfo(self.dtype).eps)
        return rounding_rms * self.draw_scale(*PERTURBATION_FACTOR_RANGE)

    def quantize(self, values: np.ndarray | float) -> np.ndarray:
        """Return `values` rounded to the tensor dtype, as float32."""
        return round_through(np.asarray(values, FLOAT32), self.dtype)

    def draw_data(self, *shape: int, scale: np.ndarray | float = 1.0) -> np.ndarray:
        """Return a tensor of `shape` from the input distribution, with unit RMS before multiplication by `scale`."""
        values = DISTRIBUTIONS[self.distribution](self.rng, shape)
        return self.quantize(values / compute_rms(values) * scale)

    def draw_normal(self, *shape: int, scale: np.ndarray | float = 1.0, mean: float = 0.0) -> np.ndarray:
        """Return a normal tensor of `shape` with `mean` and the standard deviation `scale`."""
        return self.quantize(mean + self.rng.normal(size=shape) * scale)

    def draw_decay(self, length: int) -> np.ndarray:
        """Return `length` geometrically decaying channel scales, as in a low-rank factor.

        In a sum of zero-mean terms with these scales, the last few terms contribute about one perturbation.
        """
        # The squared scales sum to about length / 8, and the perturbation is shared by the last 2 terms.
        final_scale = min(1.0, self.draw_perturbation() * np.sqrt(length / 8 / 2))
        return np.geomspace(1, final_scale, length)
