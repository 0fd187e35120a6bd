"""Correct 16-bit kernels of PyTorch, on seeded inputs: python -m benchmarks.pytorch_kernels FILE.npz FIRST_SEED COUNT

This records their outputs, on a GPU if there is one, and needs only PyTorch, numpy, SciPy and ml_dtypes.
`benchmarks.pytorch_verdicts` judges the recording.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from scipy.special import erf

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
Kernel = Callable[..., Any]  # of the module `torch` and the input tensors


@dataclass(frozen=True)
class Problem:
    """The arguments of `assert_rounding`, and several correct kernels for them."""

    name: str
    reference: str | Callable[..., Any]
    inputs: Sequence[np.ndarray]
    kernels: Mapping[str, Kernel]
    options: Mapping[str, Any] = field(default_factory=dict)


class InputGenerator:
    """Draws the tensors of one seed, whose activations have one of five distributions."""

    def __init__(self, seed: int, dtype: Any) -> None:
        self.rng, self.seed, self.dtype = np.random.default_rng(seed), seed, dtype

    def choose_size(self, *sizes: int) -> int:
        """Return one of `sizes` at random."""
        return int(self.rng.choice(sizes))

    def _convert(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in the tensors' type. Only from float32 do all releases of ml_dtypes give the same bfloat16."""
        return (values if self.dtype is np.float16 else values.astype(np.float32)).astype(self.dtype)

    def draw_weights(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> np.ndarray:
        """Return normal values."""
        return self._convert(self.rng.normal(mean, scale, shape))

    def draw_activations(self, *shape: int) -> np.ndarray:
        """Return values that are normal, rectified, offset, heavy-tailed or scaled by row, according to the seed."""
        normal = self.rng.normal(size=shape)
        row_scales = np.exp(self.rng.normal(0, 0.5, (*shape[:-1], 1)))
        choices = normal, np.maximum(normal, 0), normal + 1.5, self.rng.standard_t(4, shape), normal * row_scales
        return self._convert(choices[self.seed % len(choices)])


def generate_product_problems(draw: InputGenerator) -> Iterator[Problem]:
    """Yield matrix products and convolutions, with shapes for which libraries split the sum."""
    for _ in range(5):
        rows, columns = draw.choose_size(1, 3, 8, 16, 33, 64, 128), draw.choose_size(8, 16, 40, 64, 128, 256)
        length = draw.choose_size(256, 768, 1000, 2048, 4096, 5000, 11008, 16384)
        a, b = draw.draw_activations(rows, length), draw.draw_weights(length, columns, scale=0.05)
        kernels: dict[str, Kernel] = {"mm": lambda t, a, b: a @ b, "transposed": lambda t, a, b: a @ b.T.contiguous().T}
        yield Problem(f"MatMul {rows}x{length}x{columns}", "MatMul", (a, b), kernels)
        kernels = {
            "addmm": lambda t, a, b, c: t.addmm(c, a, b),
            "linear": lambda t, a, b, c: t.nn.functional.linear(a, b.T.contiguous(), c),
            "two steps": lambda t, a, b, c: a @ b + c,
        }
        bias = draw.draw_weights(columns, scale=10.0 ** -draw.choose_size(0, 1, 2, 3))
        yield Problem(f"Gemm {rows}x{length}x{columns}", "Gemm", (a, b, bias), kernels)
    channels, size = draw.choose_size(3, 16, 64, 256, 512), draw.choose_size(7, 14)
    x, w = draw.draw_activations(1, channels, size, size), draw.draw_weights(32, channels, 3, 3, scale=0.05)
    kernels = {
        "conv2d": lambda t, x, w, b: t.conv2d(x, w, b, padding=1),
        "channels last": lambda t, x, w, b: t.conv2d(x.to(memory_format=t.channels_last), w, b, padding=1),
    }
    yield Problem(f"Conv {channels}x{size}", "Conv", (x, w, draw.draw_weights(32)), kernels, {"pads": [1] * 4})


def compute_attention(query: Any, key: Any, value: Any) -> Any:
    scores = query @ key.mT * query.shape[-1] ** -0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ value


def generate_attention_problems(draw: InputGenerator) -> Iterator[Problem]:
    """Yield attention as an op and as a formula, for fused and eager kernels."""
    queries, keys, size = draw.choose_size(1, 8, 32, 64), draw.choose_size(16, 100, 512), draw.choose_size(32, 64, 128)
    query = draw.draw_weights(1, 2, queries, size, scale=draw.choose_size(1, 1, 3))
    inputs = query, draw.draw_weights(1, 2, keys, size), draw.draw_activations(1, 2, keys, size)
    kernels: dict[str, Kernel] = {
        "fused": lambda t, q, k, v: t.nn.functional.scaled_dot_product_attention(q, k, v),
        "eager": lambda t, q, k, v: (q @ k.mT * size**-0.5).softmax(-1) @ v,
        "scaled query": lambda t, q, k, v: (q * size**-0.5 @ k.mT).softmax(-1) @ v,
    }
    yield Problem(f"Attention {queries}x{keys}x{size}", "Attention", inputs, kernels)
    yield Problem(f"attention {queries}x{keys}x{size}", compute_attention, inputs, kernels, {"precision": "unfused"})


def compute_rms_norm(x: Any, weight: Any) -> Any:
    return x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)) * weight


def compute_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight + bias


def generate_row_problems(draw: InputGenerator) -> Iterator[Problem]:
    """Yield normalisations and softmaxes, whose rows share errors."""
    rows, length = draw.choose_size(1, 2, 4, 16, 64), draw.choose_size(64, 256, 768)
    x, weight = draw.draw_activations(rows, length), draw.draw_weights(length, scale=0.1, mean=1)
    bias, unfused = draw.draw_weights(length, scale=0.1), {"precision": "unfused"}
    kernels: dict[str, Kernel] = {
        "fused": lambda t, x, w: t.rms_norm(x, (length,), w, 1e-6),
        "staged": lambda t, x, w: (x.float() * (x.float().pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype) * w,
    }
    yield Problem(f"RMSNormalization {rows}x{length}", "RMSNormalization", (x, weight), kernels, {"epsilon": 1e-6})
    kernels = kernels | {"eager": lambda t, x, w: x * ((x * x).mean(-1, True) + 1e-6).rsqrt() * w}
    yield Problem(f"rms_norm {rows}x{length}", compute_rms_norm, (x, weight), kernels, unfused)
    kernels = {
        "fused": lambda t, x, w, b: t.layer_norm(x, (length,), w, b),
        "staged": lambda t, x, w, b: t.layer_norm(x, (length,)) * w + b,
    }
    yield Problem(f"LayerNormalization {rows}x{length}", "LayerNormalization", (x, weight, bias), kernels)
    kernels = kernels | {
        "eager": lambda t, x, w, b: (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt() * w + b
    }
    yield Problem(f"layer_norm {rows}x{length}", compute_layer_norm, (x, weight, bias), kernels, unfused)
    kernels = {"fused": lambda t, x: x.log_softmax(-1), "eager": lambda t, x: x - x.logsumexp(-1, True)}
    formula = lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True))  # noqa: E731
    yield Problem(f"log_softmax {rows}x{length}", formula, (x / 4,), kernels, unfused)


def compute_gelu(x: Any) -> Any:
    return 0.5 * x * (1 + erf(x / 2**0.5))


def generate_activation_problems(draw: InputGenerator) -> Iterator[Problem]:
    """Yield gated activations, a residual block and an optimiser step, each with several degrees of fusion."""
    shape, unfused = (draw.choose_size(2, 16, 32), draw.choose_size(96, 512)), {"precision": "unfused"}
    gate, up = draw.draw_activations(*shape), draw.draw_weights(*shape)
    kernels: dict[str, Kernel] = {
        "fused": lambda t, g, u: (t.nn.functional.gelu(g.float()) * u).to(g.dtype),
        "staged": lambda t, g, u: t.nn.functional.gelu(g) * u,
        "eager": lambda t, g, u: 0.5 * g * (1 + t.erf(g / 2**0.5)) * u,
    }
    yield Problem("geglu", lambda gate, up: compute_gelu(gate) * up, (gate, up), kernels, unfused)
    kernels = {"staged": lambda t, g, u: t.nn.functional.silu(g) * u, "eager": lambda t, g, u: g * g.sigmoid() * u}
    yield Problem("swiglu", lambda gate, up: gate / (1 + np.exp(-gate)) * up, (gate, up), kernels, unfused)
    kernels = {"eager": lambda t, m, g: 0.9 * m + 0.1 * g, "lerp": lambda t, m, g: t.lerp(m, g, 0.1)}
    yield Problem("momentum", lambda mean, gradient: 0.9 * mean + 0.1 * gradient, (gate, up), kernels, unfused)
    first, second = draw.draw_weights(shape[1], 128, scale=0.08), draw.draw_weights(128, shape[1], scale=0.05)
    inputs = gate, first, draw.draw_weights(128, scale=10.0 ** -draw.choose_size(0, 1, 3)), second
    kernels = {
        "addmm": lambda t, x, w, b, v: x + t.nn.functional.gelu(t.addmm(b, x, w)) @ v,
        "eager": lambda t, x, w, b, v: x + t.nn.functional.gelu(x @ w + b) @ v,
    }
    yield Problem("mlp", lambda x, w, b, v: x + compute_gelu(x @ w + b) @ v, inputs, kernels, unfused)
    kernels = {"eager": lambda t, x, w, b: t.nn.functional.gelu(x @ w + b)}
    yield Problem("linear_gelu", lambda x, w, b: compute_gelu(x @ w + b), inputs[:3], kernels, unfused)


def generate_problems(seed: int, dtype_name: str) -> Iterator[tuple[str, Problem]]:
    """Yield each problem of `seed` in the type `dtype_name`, with a unique key."""
    draw = InputGenerator(seed, DTYPES[dtype_name])
    families = (
        generate_product_problems,
        generate_attention_problems,
        generate_row_problems,
        generate_activation_problems,
    )
    for index, problem in enumerate(itertools.chain.from_iterable(family(draw) for family in families)):
        yield f"{seed}|{dtype_name}|{index}|{problem.name}", problem


def record_outputs(seeds: range) -> dict[str, Any]:
    """Return the bits of every kernel's output by key, and the device's name under "device"."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    device_name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    outputs: dict[str, Any] = {"device": f"{device_name}, PyTorch {torch.__version__}"}
    for seed, dtype_name in itertools.product(seeds, DTYPES):
        for key, problem in generate_problems(seed, dtype_name):
            tensors = [
                torch.tensor(x.astype(np.float32)).to(device, getattr(torch, dtype_name)) for x in problem.inputs
            ]
            for kernel_name, kernel in problem.kernels.items():
                outputs[f"{key}|{kernel_name}"] = kernel(torch, *tensors).contiguous().view(torch.int16).cpu().numpy()
    return outputs


if __name__ == "__main__":
    first_seed, seed_count = map(int, sys.argv[2:])
    np.savez_compressed(sys.argv[1], **record_outputs(range(first_seed, first_seed + seed_count)))
