"""Attention: unmasked, causal, and with a sliding window and a linear distance bias."""

from dataclasses import dataclass, replace

import numpy as np

from ..assembly import make_node
from ..problem import FLOAT32
from .arithmetic import Arithmetic, Kernel, make_attention_variants
from .assembly import SubtleSpec
from .faults import SCALE_ERRORS, TERM_COUNTS, AnyFault, Fault, ParametricFault, Region, override_arithmetic, scale_tail
from .sampler import Sampler
from .softmax import SoftmaxKernel, compute_exponentials, make_log2_e_fault

# Finite, so that a fully masked tile gives exp(-inf) and not NaN, and far below any score.
INITIAL_MAXIMUM = -1e30
# In order of increasing error.
CARRY_TILE_SIZES = (128, 64, 32, 16, 8)


@dataclass(frozen=True)
class AttentionKernel:
    """Computes softmax(`scale` * `query` @ `key`ᵀ + `mask`) @ `value`.

    `stores_accumulators` is a fault: the running output and sum are stored in 16 bits after each tile.
    """

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    mask: np.ndarray
    scale: float
    stores_accumulators: bool = False

    def __call__(self, arithmetic: Arithmetic) -> np.ndarray:
        """Return the output under `arithmetic`."""
        scores = arithmetic.matmul(arithmetic.load(self.query), arithmetic.load(self.key).swapaxes(-1, -2))
        scores = arithmetic.store_step(scores) * self.scale
        scores = arithmetic.store_step(scores) + arithmetic.load(self.mask)
        scores = arithmetic.store_step(scores)
        if arithmetic.tile_size is not None:
            return self.attend_in_tiles(scores, arithmetic.tile_size, arithmetic)
        probabilities = arithmetic.store_step(SoftmaxKernel(scores, scores)(arithmetic))
        return multiply_probabilities(probabilities, self.value, arithmetic)

    def attend_in_tiles(self, scores: np.ndarray, tile_size: int, arithmetic: Arithmetic) -> np.ndarray:
        """Return softmax(`scores`) @ `value` with a running maximum and sum over tiles of `tile_size` keys."""
        maximum = np.full_like(scores[..., :1], INITIAL_MAXIMUM)
        total = np.zeros_like(maximum)
        output = np.zeros_like(maximum)
        for start in range(0, scores.shape[-1], tile_size):
            keys = slice(start, start + tile_size)
            new_maximum = np.maximum(maximum, scores[..., keys].max(axis=-1, keepdims=True))
            correction = arithmetic.exp(maximum - new_maximum)
            exponentials = compute_exponentials(scores[..., keys], new_maximum, arithmetic)
            total = total * correction + arithmetic.sum_rows(exponentials)
            output = output * correction + multiply_probabilities(exponentials, self.value[..., keys, :], arithmetic)
            maximum = new_maximum
            if self.stores_accumulators:
                total = arithmetic.store(total)
                output = arithmetic.store(output)
        return arithmetic.divide(output, total)


def multiply_probabilities(probabilities: np.ndarray, value: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    """Return `probabilities` @ `value`, with the former rounded to the tensor dtype if `arithmetic` does so."""
    if arithmetic.rounds_probabilities:
        probabilities = arithmetic.store(probabilities)
    return arithmetic.matmul(probabilities, arithmetic.load(value))


def make_mask(is_visible: np.ndarray) -> np.ndarray:
    """Return the additive mask that is 0 where `is_visible` and −inf elsewhere."""
    return np.where(is_visible, 0, -np.inf).astype(FLOAT32)


def make_attention_faults(kernel: AttentionKernel) -> list[AnyFault]:
    """Return the faults of `kernel` that do not depend on the form of its mask."""
    head_size = kernel.query.shape[-1]

    def drop_keys(count: int) -> Kernel:
        """Return the kernel that skips the last `count` keys."""
        mask = kernel.mask.copy()
        mask[..., -count:] = -np.inf
        return replace(kernel, mask=mask)

    def drop_values(count: int) -> Kernel:
        """Return the kernel that skips the last `count` keys in the second product only."""
        return replace(kernel, value=scale_tail(kernel.value, count, 0, axis=-2))

    def include_padding(count: int) -> Kernel:
        """Return the kernel that attends to `count` more keys and values of zeros."""
        padding = ((0, 0), (0, 0), (0, count), (0, 0))
        mask = np.pad(kernel.mask, ((0, 0), (0, count)))
        return replace(kernel, key=np.pad(kernel.key, padding), value=np.pad(kernel.value, padding), mask=mask)

    def store_accumulators(tile_size: int) -> Kernel:
        """Return the kernel that stores its running output and sum after every `tile_size` keys."""
        return override_arithmetic(replace(kernel, stores_accumulators=True), tile_size=tile_size)

    return [
        ParametricFault("last keys dropped", drop_keys, TERM_COUNTS),
        ParametricFault("last keys dropped", drop_keys, TERM_COUNTS, Region.LAST_ROW),
        ParametricFault("last values dropped", drop_values, TERM_COUNTS, Region.COLUMN_BLOCK),
        ParametricFault("padding not masked", include_padding, TERM_COUNTS),
        ParametricFault("running output in 16 bits", store_accumulators, CARRY_TILE_SIZES),
        ParametricFault("wrong scale", lambda error: replace(kernel, scale=kernel.scale * (1 + error)), SCALE_ERRORS),
        Fault("head size off by one in the scale", replace(kernel, scale=(head_size - 1) ** -0.5)),
        make_log2_e_fault(kernel),
    ]


def draw_attention_kernel(sampler: Sampler, head_count: int, mask: np.ndarray) -> AttentionKernel:
    """Return attention of `head_count` heads with the default scale. `mask` has the axes (query, key)."""
    query_count, key_count = mask.shape
    head_size = sampler.choose_option([32, 48, 64, 80])
    query = sampler.draw_normal(1, head_count, query_count, head_size, scale=sampler.draw_scale(0.4, 2))
    key = sampler.draw_normal(1, head_count, key_count, head_size)
    value = sampler.draw_data(1, head_count, key_count, head_size)
    return AttentionKernel(query, key, value, mask, head_size**-0.5)


def make_unmasked_attention_spec(sampler: Sampler, min_key_count: int, max_key_count: int) -> SubtleSpec:
    """Return an Attention of a few queries over `min_key_count` to `max_key_count` keys."""
    key_count = sampler.draw_length(min_key_count, max_key_count)
    mask = np.zeros((sampler.draw_length(8, 20), key_count), FLOAT32)
    kernel = draw_attention_kernel(sampler, head_count=2, mask=mask)
    return SubtleSpec(
        name=f"Attention, {key_count} keys",
        nodes=[make_node("Attention", "q k v")],
        inputs={"q": kernel.query, "k": kernel.key, "v": kernel.value},
        kernel=kernel,
        variants=make_attention_variants(sampler.dtype),
        faults=make_attention_faults(kernel),
    )


def make_causal_attention_spec(sampler: Sampler) -> SubtleSpec:
    """Return a causal self-attention of one head."""
    length = sampler.draw_length(96, 192)
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    kernel = draw_attention_kernel(sampler, head_count=1, mask=make_mask(distance >= 0))

    def shift_diagonal(row_count: int) -> Kernel:
        """Return the kernel whose last `row_count` queries also attend to the next key."""
        mask = kernel.mask.copy()
        mask[-row_count:] = make_mask(distance[-row_count:] >= -1)
        return replace(kernel, mask=mask)

    return SubtleSpec(
        name=f"causal Attention, {length} keys",
        nodes=[make_node("Attention", "q k v", is_causal=1)],
        inputs={"q": kernel.query, "k": kernel.key, "v": kernel.value},
        kernel=kernel,
        variants=make_attention_variants(sampler.dtype),
        faults=[
            *make_attention_faults(kernel),
            ParametricFault("causal mask off by one in the last rows", shift_diagonal, TERM_COUNTS),
        ],
    )


def make_windowed_attention_spec(sampler: Sampler) -> SubtleSpec:
    """Return an Attention whose mask is a causal sliding window with a linear distance bias, as in ALiBi."""
    window_size = sampler.draw_length(24, 96)
    query_count = sampler.draw_length(16, 40)
    key_count = query_count + window_size + sampler.draw_length(8, 64)
    distance = np.subtract.outer(np.arange(key_count - query_count, key_count), np.arange(key_count))
    oldest_key_weight = sampler.draw_perturbation() * sampler.draw_scale(1, 4)
    distance_bias = sampler.quantize(np.abs(distance) * np.log(oldest_key_weight) / window_size)

    def make_window_mask(size: int) -> np.ndarray:
        """Return the mask of a window of `size` keys."""
        return distance_bias + make_mask((distance >= 0) & (distance < size))

    kernel = draw_attention_kernel(sampler, head_count=2, mask=make_window_mask(window_size))
    shortened = replace(kernel, mask=make_window_mask(window_size - 1))
    return SubtleSpec(
        name=f"windowed Attention, {window_size} keys",
        nodes=[make_node("Attention", "q k v mask")],
        inputs={"q": kernel.query, "k": kernel.key, "v": kernel.value, "mask": kernel.mask},
        kernel=kernel,
        variants=make_attention_variants(sampler.dtype),
        faults=[
            *make_attention_faults(kernel),
            Fault("window one key too short", shortened),
            Fault("window one key too short", shortened, Region.LAST_ROW),
            Fault("window one key too long", replace(kernel, mask=make_window_mask(window_size + 1))),
        ],
    )
