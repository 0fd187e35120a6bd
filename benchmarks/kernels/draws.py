"""Random sizes and tensors for one problem."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from .problem import FLOAT16, FLOAT32, FLOAT64, MODES

Shape = tuple[int, ...]
T = TypeVar("T")

# A sequential float16 sum of one sign keeps a correct digit up to about this length.
MAX_FLOAT16_LENGTH = 256


def draw_smooth_wave(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Return an array of `shape` with a few periods of a raised sine along the last axis."""
    angle = np.linspace(0, rng.uniform(3, 20), shape[-1])
    phase = rng.uniform(0, 2 * np.pi, (*shape[:-1], 1))
    return np.sin(angle + phase) + rng.uniform(0, 1)


DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.uniform(size=shape) * rng.choice([1, 1, -1]),
    "offset": lambda rng, shape: rng.normal(rng.uniform(2, 5), size=shape),
    "sparse": lambda rng, shape: np.maximum(rng.normal(-0.3, size=shape), 0),
    "heavy-tailed": lambda rng, shape: np.clip(rng.standard_t(2.5, shape), -30, 30),
    "smooth": draw_smooth_wave,
    "sorted": lambda rng, shape: np.sort(rng.normal(size=shape)),
    "few values": lambda rng, shape: rng.choice(np.array([-0.8, 0.3, 1.4]) * rng.uniform(0.7, 1.3, 3), shape),
    "constant": lambda rng, shape: np.full(shape, rng.uniform(0.1, 2)),
}


class ProblemSampler:
    """Draws the random sizes and tensors of one problem, for one precision mode and one input distribution."""

    def __init__(self, rng: np.random.Generator, mode: str, distribution: str) -> None:
        """Draw from `rng`; `mode` is a key of `MODES`, and `distribution` a key of `DISTRIBUTIONS`."""
        self.rng = rng
        self.tensor_dtype, self.internal_dtype = MODES[mode]
        self.distribution = distribution

    def choose_option(self, options: Sequence[T]) -> T:
        """Return a random element of `options`."""
        return options[self.rng.integers(len(options))]

    def draw_length(self, max_length: int, min_length: int = 3, max_float16_length: int = MAX_FLOAT16_LENGTH) -> int:
        """Return a log-uniform length from `min_length` to `max_length`, a power of two one time in three.

        With float16 arithmetic it is at most `max_float16_length`.
        """
        if self.internal_dtype == FLOAT16:
            max_length = min(max_length, max_float16_length)
            min_length = min(min_length, max_length // 2)
        exponent = self.rng.uniform(np.log2(min_length), np.log2(max_length))
        if self.rng.random() < 1 / 3:
            exponent = np.ceil(exponent)
        return int(np.clip(round(2**exponent), min_length, max_length))

    def get_row_count(self, length: int) -> int:
        """Return how many rows of `length` elements to generate: from 48 for short rows to 4 for long ones."""
        return int(np.clip(4096 // length, 4, 48))

    def cast_to_tensor_dtype(self, values: np.ndarray | float) -> np.ndarray:
        """Return `values` rounded to the problem's tensor dtype."""
        return np.asarray(values).astype(self.tensor_dtype)

    def draw_float64(self, *shape: int) -> np.ndarray:
        """Return float64 values of `shape` from the input distribution."""
        return DISTRIBUTIONS[self.distribution](self.rng, shape)

    def draw_data(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        """Return a tensor of `shape` from the input distribution, multiplied by `scale`."""
        return self.cast_to_tensor_dtype(self.draw_float64(*shape) * scale)

    def draw_unit_rms_data(self, *shape: int) -> np.ndarray:
        """Return a tensor of `shape` from the input distribution, scaled to a root mean square of one."""
        values = self.draw_float64(*shape)
        rms = np.sqrt(np.mean(values**2)) or 1.0
        return self.cast_to_tensor_dtype(values / rms)

    def draw_nonconstant_rows(self, *shape: int) -> np.ndarray:
        """Return a tensor of `shape` whose rows can be normalized.

        On a nearly constant row, even a correct kernel would lose every significant digit.
        """
        if self.distribution == "constant":
            self.distribution = "offset"
        values = self.draw_float64(*shape)
        is_flat = values.std(axis=-1, keepdims=True) < 0.1
        values = values + is_flat * np.linspace(-1, 1, shape[-1])
        if self.distribution == "offset" and self.tensor_dtype == FLOAT32:
            values = values + self.choose_option([0, 30, 300])
        return self.cast_to_tensor_dtype(values * self.choose_option([1, 1, 0.1]))

    def draw_weights(self, *shape: int, fan_in: int) -> np.ndarray:
        """Return weights of `shape` scaled by 1/sqrt(`fan_in`): normal, or one time in four the input distribution."""
        if self.rng.random() < 0.25:
            values = self.draw_unit_rms_data(*shape).astype(FLOAT64)
        else:
            values = self.rng.normal(size=shape)
        return self.cast_to_tensor_dtype(values / np.sqrt(fan_in))

    def draw_bias(self, *shape: int) -> np.ndarray:
        """Return a tensor of `shape` from normal(0, 0.3)."""
        return self.cast_to_tensor_dtype(self.rng.normal(0, 0.3, shape))

    def draw_gain(self, *shape: int) -> np.ndarray:
        """Return a tensor of `shape` from uniform(0.5, 1.5)."""
        return self.cast_to_tensor_dtype(self.rng.uniform(0.5, 1.5, shape))
