"""The input of an export: the tolerances of one op and dtype in one arithmetic model, by reduction length."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...preferred_numbers import round_up_to_two_digits
from ..grouping import get_size_class
from ..row import ToleranceRow
from ..tolerance import Tolerance, merge_tolerances

SeriesKey = tuple[str, str]  # op and dtype
ToleranceRule = Callable[[int], Tolerance]  # the tolerance that a consumer applies at a reduction length


def _get_max_length(row: ToleranceRow) -> int:
    """Return the longest reduction that the tolerance `row` covers; 1 if it gives none."""
    return row.max_length or 1


@dataclass(frozen=True)
class SizeClassTolerance:
    """The tolerance of one size class of reduction lengths."""

    max_length: int  # the longest measured
    tolerance: Tolerance
    typical_max_abs: float  # of the expected results, in the row where it is smallest


@dataclass(frozen=True)
class PowerLaw:
    """The function scale·K^exponent of the reduction length K."""

    scale: float
    exponent: float

    @classmethod
    def fit_upper_bound(cls, points: Sequence[tuple[int, float]]) -> "PowerLaw":
        """Return a power law that is at least the value of each of the (length, value) `points`.

        Its exponent is the log-log slope from the first point to the last, or 0 unless the value grows from a positive
        one.
        """
        (first_length, first_value), (last_length, last_value) = points[0], points[-1]
        exponent = (
            round(math.log(last_value / first_value) / math.log(last_length / first_length), 2)
            if 0 < first_value < last_value and first_length < last_length
            else 0.0
        )
        return cls(round_up_to_two_digits(max(value / length**exponent for length, value in points)), exponent)


@dataclass(frozen=True)
class ToleranceSeries:
    """The tolerance rows of one op and dtype, across reduction lengths."""

    op: str
    dtype: str
    rows: Sequence[ToleranceRow]  # each has a tolerance

    @property
    def key(self) -> SeriesKey:
        """The (op, dtype) pair."""
        return self.op, self.dtype

    @cached_property
    def steps(self) -> list[SizeClassTolerance]:
        """The tolerance of each size class, ascending. Each covers all domains and providers among the rows."""
        rows_by_class = defaultdict(list)
        for row in self.rows:
            rows_by_class[get_size_class(_get_max_length(row))].append(row)
        return [
            SizeClassTolerance(
                max(_get_max_length(row) for row in rows),
                merge_tolerances([row.get_tolerance() for row in rows]),
                min(filter(None, (row.largest for row in rows)), default=0.0),
            )
            for _, rows in sorted(rows_by_class.items())
        ]

    @property
    def max_length(self) -> int:
        """The longest reduction that was measured."""
        return self.steps[-1].max_length

    @property
    def min_length(self) -> int:
        """The `max_length` of the first size class above length 1, or else 1. Shorter reductions get its tolerance.

        Length 1 is skipped: a sum of one term is exact, and says nothing about the slope.
        """
        return next((step.max_length for step in self.steps if step.max_length > 1), 1)

    @property
    def shortest_length(self) -> int:
        """The shortest reduction that the rows cover."""
        return min(row.shortest_length or 1 for row in self.rows)

    @property
    def is_reduction(self) -> bool:
        """Whether the op's tolerance depends on a reduction length."""
        return any(row.has_reduction for row in self.rows)

    @cached_property
    def loosest_tolerance(self) -> Tolerance:
        """One tolerance that covers every reduction length."""
        return merge_tolerances([step.tolerance for step in self.steps])

    @cached_property
    def power_laws(self) -> tuple[PowerLaw, PowerLaw]:
        """(atol, rtol) as power laws of the reduction length."""
        points: dict[int, Tolerance] = {}
        for step in self.steps:
            length = max(step.max_length, self.min_length)
            points[length] = merge_tolerances([step.tolerance, points.get(length, step.tolerance)])
        atols, rtols = ([(k, getattr(tolerance, term)) for k, tolerance in points.items()] for term in ("atol", "rtol"))
        return PowerLaw.fit_upper_bound(atols), PowerLaw.fit_upper_bound(rtols)

    def evaluate_power_laws(self, reduction_length: int) -> Tolerance:
        """Return the tolerance that the power laws give at `reduction_length`, or at `min_length` if that is larger."""
        atol, rtol = (term.scale * max(reduction_length, self.min_length) ** term.exponent for term in self.power_laws)
        return Tolerance(atol, rtol)

    def accepts_zeros(self, rule: ToleranceRule) -> bool:
        """Return True if, in any size class, an all-zero output would pass the tolerance that `rule` gives."""
        return any(rule(step.max_length).accepts_zeros(step.typical_max_abs) for step in self.steps)

    def format_comment(self, length: int | None = None) -> str:
        """Return the text of a source comment that describes the series, or its size class that ends at `length`.

        It is JSON-quoted, which keeps user-supplied text on one line and ends it with a quote.
        """

        def join_column_values(column: str) -> str:
            """Return the distinct values of `column` among the rows, joined with "or"."""
            return " or ".join(sorted({row.get_column(column) or "?" for row in self.rows}))

        rows = [
            row for row in self.rows if length is None or get_size_class(_get_max_length(row)) == get_size_class(length)
        ]
        shortest_length = min(row.shortest_length or 1 for row in rows)
        lower_limit = f"{shortest_length} <= " if shortest_length > 1 else ""
        length_suffix = f", {lower_limit}K <= {length or self.max_length}" if self.is_reduction else ""
        description = (
            f"{self.op} {self.dtype} on {join_column_values('provider')}, {join_column_values('precision')} inside"
        )
        if not all(row.is_usual for row in self.rows):
            description += f", algorithm {join_column_values('algorithm')}"
        return json.dumps(f"{description}: {join_column_values('domain')}{length_suffix}").replace("??", "?\\u003f")


def build_series(rows: Sequence[ToleranceRow]) -> list[ToleranceSeries]:
    """Group the tolerance `rows` into a series per op and dtype.

    A series ends before the first size class (range of reduction lengths) that has a row without `atol`, and is omitted
    if nothing remains.
    """
    rows_by_key = defaultdict(list)
    for row in rows:
        rows_by_key[row.op, row.dtype].append(row)
    all_series = []
    for key, series_rows in rows_by_key.items():
        end_class = min(
            (get_size_class(_get_max_length(row)) for row in series_rows if row.atol is None), default=math.inf
        )
        if usable_rows := [row for row in series_rows if get_size_class(_get_max_length(row)) < end_class]:
            all_series.append(ToleranceSeries(*key, usable_rows))
    return all_series


@dataclass
class RenderedExport:
    """The text of a consumer's file, and the tolerance rule that it applies to each op and dtype."""

    text: str
    rules: dict[SeriesKey, ToleranceRule] = field(default_factory=dict)
    omitted: dict[SeriesKey, str] = field(default_factory=dict)  # with the reason
    notes: list[str] = field(default_factory=list)
    has_rms_limits: bool = False  # whether the text has them, even if the consumer does not apply them by itself


ZEROS_PASS_REASON = "zeros would pass a tolerance that covers all its rows; choose with --domain or --length"
INTEGER_DTYPE_REASON = "the consumer compares integers exactly, and ignores their tolerances"
