"""Search a domain for the inputs on which an elementwise op's error budget is largest.

A random sample seldom includes the tails, tiny inputs or zeros of a function, which determine a tolerance.
"""

import math
from dataclasses import replace

import numpy as np

from ..arithmetic import ArithmeticModel
from ..bounds.oracle import Oracle
from ..case import Case
from ..formats import Array, get_float_format, is_float, round_to_dtype, widen_array
from ..ops import OPS, input_distributions

_CANDIDATE_COUNT = 2**12
_REFINEMENT_ROUNDS = 2  # rounds of perturbing the best candidates
_NORMAL_SIGMA_COUNT = 6.5  # deviations of a normal domain, which one element in 10^10 exceeds
_BINADE_COUNT = 30  # the binades below a domain's largest magnitude in which small inputs are tried
_SEARCHABLE_DISTRIBUTIONS = ("uniform", "normal", "loguniform", "signed")


def is_searchable(case: Case) -> bool:
    """Return True if `case` is a generated, all-float case of one pointwise op, drawn from `_SEARCHABLE_DISTRIBUTIONS`.

    Quantized ops are excluded, as are domains that test a format's edge cases (`is_edge_domain`).
    """
    op = OPS.get(case.op)
    if not (op and op.is_pointwise and not op.is_quantized and case.generator_spec):
        return False
    if input_distributions.is_edge_domain(case.domain):
        return False
    has_only_floats = all(is_float(x.dtype) for x in case.tensors.values())
    return has_only_floats and all(
        name in _SEARCHABLE_DISTRIBUTIONS for name, _ in input_distributions.parse_domain(case.domain)
    )


def search_worst_inputs(case: Case, arithmetic_model: ArithmeticModel) -> Oracle:
    """Return an oracle for the node of `case` on new inputs that span its domain and seek the largest error bounds.

    After `_CANDIDATE_COUNT` random inputs, `_REFINEMENT_ROUNDS` rounds add perturbations of those with the largest
    bound in each binade of the result. Single-element inputs keep their values. `case` must satisfy `is_searchable`.
    """
    rng = np.random.default_rng(0)
    distributions = input_distributions.parse_domain(case.domain)
    searched_inputs = [
        (index, name) for index, name in enumerate(case.nodes[0].inputs) if name and case.tensors[name].size > 1
    ]
    ranges = {
        name: _get_search_range(distributions[min(index, len(distributions) - 1)], len(searched_inputs))
        for index, name in searched_inputs
    }
    candidates = {name: _draw_candidates(*ranges[name], rng) for name in ranges}

    def make_oracle() -> Oracle:
        """Return the oracle for the current candidate inputs."""
        inputs = {name: _clip_to_dtype(values, case.tensors[name].dtype) for name, values in candidates.items()}
        return Oracle(replace(case, inputs=case.tensors | inputs, constants={}), arithmetic_model)

    for _ in range(_REFINEMENT_ROUNDS if candidates else 0):
        best_indices = np.resize(_find_largest_budgets(make_oracle()), _CANDIDATE_COUNT // 4)
        for name, (low, high, is_signed) in ranges.items():
            magnitudes = np.abs(candidates[name][best_indices]) if is_signed else candidates[name][best_indices]
            relative_steps = rng.normal(size=best_indices.size) * 2.0 ** -rng.integers(1, 20, best_indices.size)
            perturbed = magnitudes * (1 + relative_steps)
            signs = np.sign(candidates[name][best_indices]) if is_signed else 1
            candidates[name] = np.concatenate([candidates[name], np.clip(perturbed, low, high) * signs])
    return make_oracle()


def _clip_to_dtype(values: Array, dtype: np.dtype) -> Array:
    """Return `values` clipped to the finite range of `dtype` and rounded to it."""
    max_finite = get_float_format(dtype).max_finite
    return round_to_dtype(np.clip(values, -max_finite, max_finite), dtype)


def _get_search_range(distribution: input_distributions.Distribution, input_count: int) -> tuple[float, float, bool]:
    """Return (low, high, whether they bound the magnitude and not the value) for `distribution`.

    A normal one spans `_NORMAL_SIGMA_COUNT` / sqrt(`input_count`) deviations on each side, since several inputs are
    seldom all in the tails at once.
    """
    name, (first, second) = distribution
    if name == "normal":
        half_width = second * _NORMAL_SIGMA_COUNT / math.sqrt(input_count)
        return first - half_width, first + half_width, False
    return first, second, name == "signed"


def _draw_candidates(low: float, high: float, is_signed: bool, rng: np.random.Generator) -> Array:
    """Return inputs from `low` to `high`: a mix of uniform values, log-uniform values and the endpoints.

    With `is_signed`, each gets a random sign.
    """
    max_magnitude = max(abs(low), abs(high)) or 1
    min_magnitude = low if low > 0 else max_magnitude * 2.0**-_BINADE_COUNT
    magnitudes = np.exp(rng.uniform(math.log(min_magnitude), math.log(max_magnitude), _CANDIDATE_COUNT))
    log_uniform = magnitudes * rng.choice([-1, 1], _CANDIDATE_COUNT)
    log_uniform = np.where((log_uniform >= low) & (log_uniform <= high), log_uniform, -log_uniform)
    choices = [
        rng.uniform(low, high, _CANDIDATE_COUNT),
        np.clip(log_uniform, low, high),
        rng.choice([low, high], _CANDIDATE_COUNT),
    ]
    values = np.choose(rng.choice(3, _CANDIDATE_COUNT, p=[1 / 2, 7 / 16, 1 / 16]), choices)
    return values * rng.choice([-1, 1], _CANDIDATE_COUNT) if is_signed else values


def _find_largest_budgets(oracle: Oracle) -> Array:
    """Return the index of the element with the largest budget in each binade of the result of `oracle`.

    NaN and infinite budgets count as 0.
    """
    expected = oracle.widest_bounds[0]
    bound = np.nan_to_num(expected.bound, posinf=0)
    order = np.argsort(-bound, kind="stable")
    binades = np.frexp(np.nan_to_num(widen_array(expected.exact)))[1]
    return order[np.unique(binades[order], return_index=True)[1]]
