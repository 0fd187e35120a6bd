"""Find where a verdict changes in a sequence of releases, testing as few as possible."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import pairwise

ReleaseVerdict = str | None  # None: that release cannot run the case, or its result is inconclusive


@dataclass
class Bisection:
    """A search over releases, indexed from the oldest. Those in `installed_indices` need no installation."""

    release_count: int
    get_verdict: Callable[[int], ReleaseVerdict]
    installed_indices: Collection[int] = ()
    verdicts: dict[int, ReleaseVerdict] = field(default_factory=dict)

    def _test_release(self, index: int) -> ReleaseVerdict:
        """Return the verdict of the release at `index`, computing it only the first time."""
        if index not in self.verdicts:
            self.verdicts[index] = self.get_verdict(index)
        return self.verdicts[index]

    def find_changes(self) -> list[tuple[int, int]]:
        """Return the (older, newer) index pairs of consecutive judged releases whose verdicts differ."""
        judged_indices = sorted(index for index, verdict in self.verdicts.items() if verdict is not None)
        return [(old, new) for old, new in pairwise(judged_indices) if self.verdicts[old] != self.verdicts[new]]

    def run(self, initial_indices: Collection[int] = ()) -> list[tuple[int, int]]:
        """Search for verdict changes, and return each as an (older, newer) pair of release indices.

        `initial_indices`, the newest release and the installed ones are always tested. Until a change is found, it
        tests releases at doubling distances from the newest, then at each eighth of the range, so it may miss a change.
        Each change is then bisected until only releases with the verdict None lie between its pair.
        """
        for index in (*initial_indices, self.release_count - 1, *self.installed_indices):
            self._test_release(index)
        # A fault may have been introduced and fixed, so equal ends prove nothing. Recent changes matter most.
        distance = 1
        while not self.find_changes() and 0 not in self.verdicts:
            self._test_release(max(self.release_count - 1 - distance, 0))
            distance *= 2
        for denominator in 2, 4, 8:
            for numerator in range(1, denominator, 2):
                if not self.find_changes():
                    self._test_release(numerator * (self.release_count - 1) // denominator)
        while middle := next(filter(None, map(self._find_untested_midpoint, self.find_changes())), None):
            self._test_release(middle)
        return self.find_changes()

    def _find_untested_midpoint(self, change: tuple[int, int]) -> int | None:
        """Return the middle untested index between the two releases of `change`, or None. It is never 0."""
        old, new = change
        untested_indices = [index for index in range(old + 1, new) if index not in self.verdicts]
        return untested_indices[len(untested_indices) // 2] if untested_indices else None
