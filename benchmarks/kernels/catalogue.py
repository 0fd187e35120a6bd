"""The problems of one seed."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from . import elementwise, graphs, norms, products, reductions, windows
from .assembly import ProblemSpec, assemble_problem
from .draws import DISTRIBUTIONS, ProblemSampler
from .problem import Problem

SPEC_FACTORIES: tuple[Callable[[ProblemSampler], ProblemSpec], ...] = (
    elementwise.make_exp_spec,
    elementwise.make_log_spec,
    elementwise.make_sqrt_spec,
    elementwise.make_tanh_spec,
    elementwise.make_sigmoid_spec,
    elementwise.make_gelu_spec,
    elementwise.make_softplus_spec,
    elementwise.make_elu_spec,
    elementwise.make_hard_swish_spec,
    elementwise.make_div_spec,
    partial(reductions.make_reduce_sum_spec, min_length=3, max_length=2**12),
    partial(reductions.make_reduce_sum_spec, min_length=2**12 + 1, max_length=2**17),
    reductions.make_reduce_mean_spec,
    reductions.make_reduce_l2_spec,
    reductions.make_cumsum_spec,
    partial(reductions.make_softmax_family_spec, op="ReduceLogSumExp"),
    partial(reductions.make_softmax_family_spec, op="Softmax"),
    partial(reductions.make_softmax_family_spec, op="LogSoftmax"),
    partial(products.make_matmul_spec, min_length=3, max_length=2**10),
    partial(products.make_matmul_spec, min_length=2**10 + 1, max_length=2**17),
    products.make_batched_matmul_spec,
    products.make_gemm_spec,
    windows.make_conv_spec,
    partial(windows.make_conv_spec, depthwise=True),
    windows.make_average_pool_spec,
    windows.make_max_pool_spec,
    windows.make_global_average_pool_spec,
    norms.make_batch_norm_spec,
    norms.make_layer_norm_spec,
    norms.make_instance_norm_spec,
    norms.make_rms_norm_spec,
    graphs.make_attention_spec,
    graphs.make_decomposed_layer_norm_spec,
    graphs.make_mlp_spec,
    graphs.make_scaled_conv_spec,
    graphs.make_squeeze_excite_spec,
    graphs.make_swiglu_spec,
    graphs.make_cosine_similarity_spec,
)


def generate_problems(seed: int, mode: str) -> Iterator[Problem]:
    """Yield one problem in `mode` for each spec. Any nine consecutive seeds give each spec every distribution."""
    distributions = list(DISTRIBUTIONS)
    for index, make_spec in enumerate(SPEC_FACTORIES):
        rng = np.random.default_rng([seed, index])
        sampler = ProblemSampler(rng, mode, distributions[(seed + index) % len(distributions)])
        yield assemble_problem(make_spec(sampler), sampler)
