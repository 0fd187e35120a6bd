"""Find the earlier cases on which a result depends, when a provider keeps state between runs."""

from collections.abc import Callable, Sequence

from ..case import Case
from ..minimization import generate_halves, minimize_subset


def find_prerequisite_cases(
    candidate_cases: Sequence[Case], causes_symptom: Callable[[Sequence[Case]], bool]
) -> list[Case] | None:
    """Return a small subsequence of `candidate_cases` that causes a symptom, or None if all of them together do not.

    `causes_symptom(cases)` runs `cases` and then the case under test in a new process. Empty `candidate_cases` give
    None without a run.
    """
    if not candidate_cases or not causes_symptom(candidate_cases):
        return None
    return minimize_subset(candidate_cases, causes_symptom, generate_halves)
