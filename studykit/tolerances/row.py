"""The typed form of a row of a tolerance table. columns.py describes each column."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ..bounds.kernel_algorithms import USUAL
from .columns import COLUMNS
from .tolerance import Tolerance

PORTABLE_PROVIDER = "any"  # the `provider` of a row that holds for every provider
ANY_SIZE = "any"  # the `size` of a row of an op that has no reduction


@dataclass(frozen=True, kw_only=True)
class ToleranceRow:
    """One tolerance with its evidence. A field is None if its value is null, or if `columns` lacks it."""

    op: str
    dtype: str
    provider: str
    domain: str
    size: str | None = None
    ulp: int | None = None
    atol: float | None = None
    rtol: float | None = None
    rms: float | None = None
    no_limit: str | None = None
    precision: str | None = None
    algorithm: str | None = None
    declare: str | None = None
    false_alarm_rate: float | None = None
    max_elements: int | None = None
    shortest_length: int | None = None
    min_length: int | None = None
    max_length: int | None = None
    largest: float | None = None
    law: str | None = None
    tensors: int | None = None
    elements: int | None = None
    exhaustive: bool | None = None
    p50: float | None = None
    p99: float | None = None
    p999: float | None = None
    max_ulp: float | None = None
    max_abs: float | None = None
    worst_case: str | None = None
    worst_input: str | None = None
    bound_atol: float | None = None
    bound_rtol: float | None = None
    bound_ulp: int | None = None
    held_out: int | None = None
    false_alarms: int | None = None
    false_alarm_bound: float | None = None
    caught: str | None = None
    missed: str | None = None
    inseparable: str | None = None
    vs_wpt: str | None = None
    vs_onnxruntime: str | None = None
    vs_onnx: str | None = None
    vs_pytorch: str | None = None
    flagged: int | None = None
    failing: str | None = None
    note: str | None = None
    measured_on: str | None = None
    format_version: int | None = None
    qdq_tolerance: float | None = None
    qdq_needed: float | None = None
    qdq_held_out: int | None = None
    qdq_false_alarms: int | None = None
    qdq_false_alarm_bound: float | None = None
    qdq_caught: str | None = None
    qdq_missed: str | None = None
    qdq_vs_default: str | None = None

    columns: tuple[str, ...]  # the columns that the row has, in export order; a loaded table may have few

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Return the row with those entries of `values` that are columns of a tolerance table."""
        known_values = {name: value for name, value in values.items() if name in COLUMNS}
        return cls(**known_values, columns=tuple(known_values))

    def to_dict(self) -> dict[str, Any]:
        """Return the value of each of `columns`."""
        return {name: getattr(self, name) for name in self.columns}

    def get_column(self, name: str) -> Any:
        """Return the value of the column `name`, or None if that is not in `COLUMNS`."""
        if name == "algorithm":
            return self.algorithm or USUAL
        return getattr(self, name) if name in COLUMNS else None

    def get_tolerance(self) -> Tolerance:
        """Return a `Tolerance` with the row's `atol` and `rtol`, neither of which may be None, and its `rms`."""
        assert self.atol is not None
        assert self.rtol is not None
        return Tolerance(self.atol, self.rtol, rms=self.rms)

    @property
    def is_portable(self) -> bool:
        """Whether the tolerance holds for every provider."""
        return self.provider == PORTABLE_PROVIDER

    @property
    def is_usual(self) -> bool:
        """Whether the tolerance is for the usual algorithms. A table without the column `algorithm` has no others."""
        return (self.algorithm or USUAL).lower() == USUAL

    def covers_length(self, length: int) -> bool:
        """Return True if the tolerance holds for sums of `length` terms."""
        return not self.has_reduction or (self.shortest_length or 0) <= length <= (self.max_length or length)

    @property
    def has_reduction(self) -> bool:
        """Whether the tolerance holds only for some reduction lengths."""
        return self.size not in (None, ANY_SIZE)

    @property
    def failing_providers(self) -> list[str]:
        """The labels in the column `failing`."""
        return split_names(self.failing)


def split_names(column_value: str | None) -> list[str]:
    """Return the names in `column_value`, which separates them with semicolons."""
    return [name for name in (column_value or "").split("; ") if name]
