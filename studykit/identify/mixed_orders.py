"""A kernel that uses different summation orders at different output positions, as a BLAS does at tile edges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..case import Case
from ..formats import Array, compare_equal
from ..generators.probes import ProbeSet, select_rows
from .candidates import Candidate

_MAX_KERNEL_COUNT = 4  # a tile's interior, its two edges, and their corner
_SAMPLE_ROW_COUNT = 16  # rows that the candidates are tried on
_MIN_MATCH_FRACTION = 1 / 3  # of the unmatched results, for a further kernel; a wrong order gives about 1/10


@dataclass(frozen=True)
class KernelMixture:
    """Several kernels, each of which computes some positions of an output."""

    kernels: list[list[Candidate]]  # for each kernel, the candidates that fit equally well
    kernel_indices: Array  # the kernel at each position of the output

    def emulate_output(self, case: Case) -> Array:
        """Return the output of `case`, with each element computed by the kernel assigned to its position."""
        outputs = [candidates[0].emulate_output(case).astype(np.float64) for candidates in self.kernels]
        return np.choose(self.kernel_indices, outputs)


def find_kernel_mixture(
    probes: ProbeSet,
    run_probe: Callable[[Case], Array | None],
    candidates: Sequence[Candidate],
    case: Case,
    output: Array,
) -> KernelMixture | None:
    """Return a mixture of `candidates` that reproduces every element of `output` for `case`, or None.

    Kernels are added greedily. Further random probes then determine which kernel computes each position. Return None if
    more than _MAX_KERNEL_COUNT kernels are needed, a kernel matches under _MIN_MATCH_FRACTION of the sampled unmatched
    results, or `run_probe` fails.
    """
    kernels: list[list[Candidate]] = []
    unmatched_mask = np.ones(output.shape, bool)
    while unmatched_mask.any():
        rows = np.flatnonzero(unmatched_mask.reshape(len(unmatched_mask), -1).any(1))[:_SAMPLE_ROW_COUNT]
        sample_case = select_rows(case, rows)
        match_counts = [
            np.count_nonzero(compare_equal(candidate.emulate_output(sample_case), output[rows]) & unmatched_mask[rows])
            for candidate in candidates
        ]
        max_count = max(match_counts)
        if len(kernels) == _MAX_KERNEL_COUNT or max_count < _MIN_MATCH_FRACTION * unmatched_mask[rows].sum():
            return None
        best_fits = [candidate for candidate, count in zip(candidates, match_counts, strict=True) if count == max_count]
        kernels.append(best_fits)
        unmatched_mask &= ~compare_equal(kernels[-1][0].emulate_output(case), output)
    matches = np.zeros((len(kernels), *output.shape))
    for probe_case in probes.build_repeat_probes():
        result = run_probe(probe_case)
        if result is None:
            return None
        matches += [
            compare_equal(equivalent_candidates[0].emulate_output(probe_case), result)
            for equivalent_candidates in kernels
        ]
    return KernelMixture(kernels, matches.argmax(0))
