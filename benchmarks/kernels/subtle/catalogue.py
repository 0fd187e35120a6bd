"""The subtle problems of one seed."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from ..problem import BFLOAT16, FLOAT16
from . import attention, convolutions, layers, norms, optimizers, products, reductions, softmax
from .assembly import SubtleSpec, assemble_problem
from .problem import SubtleProblem
from .sampler import DISTRIBUTIONS, Sampler

TENSOR_DTYPES = (FLOAT16, BFLOAT16)

SPEC_FACTORIES: tuple[Callable[[Sampler], SubtleSpec], ...] = (
    partial(products.make_matmul_spec, min_length=64, max_length=512),
    partial(products.make_matmul_spec, min_length=1024, max_length=4096),
    partial(products.make_matmul_spec, min_length=512, max_length=4096, is_coherent=True),
    partial(products.make_gemm_spec, min_length=64, max_length=512, has_small_bias=True),
    partial(products.make_gemm_spec, min_length=512, max_length=4096, has_small_bias=True),
    partial(products.make_gemm_spec, min_length=64, max_length=1024, has_small_bias=False),
    partial(convolutions.make_dense_conv_spec, is_coherent=False),
    partial(convolutions.make_dense_conv_spec, is_coherent=True),
    convolutions.make_depthwise_conv_spec,
    partial(softmax.make_softmax_spec, min_length=48, max_length=400),
    partial(softmax.make_softmax_spec, min_length=400, max_length=2000),
    partial(norms.make_norm_spec, is_layer_norm=True),
    partial(norms.make_norm_spec, is_layer_norm=True),
    partial(norms.make_norm_spec, is_layer_norm=False),
    partial(norms.make_norm_spec, is_layer_norm=False),
    partial(attention.make_unmasked_attention_spec, min_key_count=64, max_key_count=256),
    partial(attention.make_unmasked_attention_spec, min_key_count=384, max_key_count=1280),
    attention.make_causal_attention_spec,
    attention.make_windowed_attention_spec,
    partial(reductions.make_reduction_spec, is_mean=False, min_length=256, max_length=2048),
    partial(reductions.make_reduction_spec, is_mean=True, min_length=256, max_length=2048),
    partial(layers.make_gated_spec, uses_gelu=True),
    partial(layers.make_gated_spec, uses_gelu=False),
    partial(layers.make_linear_activation_spec, uses_gelu=True),
    partial(layers.make_linear_activation_spec, uses_gelu=False),
    layers.make_scaled_residual_spec,
    partial(norms.make_norm_spec, is_layer_norm=True, has_residual=True),
    partial(norms.make_norm_spec, is_layer_norm=False, has_residual=True),
    norms.make_written_out_rms_norm_spec,
    optimizers.make_adam_spec,
)


def generate_subtle_problems(seed: int, dtype: DTypeLike) -> Iterator[SubtleProblem]:
    """Yield one problem for each spec, with tensors of `dtype`: float16 or bfloat16.

    Any five consecutive seeds give each spec every input distribution.
    """
    tensor_dtype = np.dtype(dtype)
    if tensor_dtype not in TENSOR_DTYPES:
        raise ValueError(f"dtype must be float16 or bfloat16, not {tensor_dtype}")
    distributions = list(DISTRIBUTIONS)
    for index, make_spec in enumerate(SPEC_FACTORIES):
        rng = np.random.default_rng([seed, index, TENSOR_DTYPES.index(tensor_dtype)])
        sampler = Sampler(rng, tensor_dtype, distributions[(seed + index) % len(distributions)])
        yield assemble_problem(make_spec(sampler), sampler)
