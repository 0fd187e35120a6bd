"""Reduce a sequence to a small subsequence for which a predicate still holds (delta debugging)."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
# Maps the indices that are left to the smaller index lists to try next, in order of preference.
SubsetStrategy = Callable[[list[int]], Iterator[list[int]]]

_MAX_CHUNK_COUNT = 32  # each chunk costs one run of a provider, so finer divisions take too long


def minimize_subset(
    items: Sequence[Item], predicate: Callable[[list[Item]], bool], strategy: SubsetStrategy
) -> list[Item]:
    """Return a subsequence of `items` for which `predicate` holds, and from which `strategy` can remove nothing.

    `predicate` is assumed to hold for all of `items`. It is called at most once for each subsequence, and never for
    an empty one. The result is the last subsequence that it accepted, or all of `items` if it accepted none.
    """
    tried_subsets: set[tuple[int, ...]] = set()

    def is_accepted(subset: list[int]) -> bool:
        """Return True if the items at the indices `subset` have not been tried, and `predicate` holds for them."""
        if not subset or tuple(subset) in tried_subsets:
            return False
        tried_subsets.add(tuple(subset))
        return predicate([items[index] for index in subset])

    indices = list(range(len(items)))
    while len(indices) > 1 and (smaller := next(filter(is_accepted, strategy(indices)), None)):
        indices = smaller
    return [items[index] for index in indices]


def generate_halves(indices: list[int]) -> Iterator[list[int]]:
    """Yield the first of `indices` alone, then each half. This finds one necessary item in logarithmic time."""
    middle = len(indices) // 2
    yield from (indices[:1], indices[:middle], indices[middle:])


def generate_single_removals(indices: list[int]) -> Iterator[list[int]]:
    """Yield `indices` without each index in turn. Of two items that each suffice, this keeps the later one."""
    return _generate_complements(indices, chunk_size=1)


def generate_halves_and_complements(indices: list[int]) -> Iterator[list[int]]:
    """Yield three overlapping halves of `indices`, then `indices` without each chunk, for ever smaller chunks.

    The halves overlap so that neighbouring items stay together in at least one of them. They are omitted for fewer than
    three `indices`. Chunks stop shrinking before there are over _MAX_CHUNK_COUNT.
    """
    count = len(indices)
    half_count = (count + 1) // 2
    if count > 2:
        for start in (0, count - half_count, (count - half_count) // 2):
            yield indices[start : start + half_count]
    chunk_size = max(count // 4, 1)
    while chunk_size and count <= chunk_size * _MAX_CHUNK_COUNT:
        yield from _generate_complements(indices, chunk_size)
        chunk_size //= 2


def _generate_complements(indices: list[int], chunk_size: int) -> Iterator[list[int]]:
    """Yield `indices` without each run of `chunk_size` consecutive entries in turn."""
    for start in range(0, len(indices), chunk_size):
        yield indices[:start] + indices[start + chunk_size :]
