"""The typed form of a stored result row. docs/results.md describes the main columns."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self, TypeGuard

import pyarrow as pa

from ..case import Case
from ..formats import Array
from .error_profile import PROFILE_COLUMNS, ErrorProfile
from .schema import column_to_list

REPORT_PROVIDER = "reported"  # the `provider` of the rows that `triage` reads from a WPT report
REPORT_RELEASE = "a report"  # their `release`
ALL_INPUTS_DOMAIN = "all"  # the `domain` that contains every bit pattern of a dtype
# Up to this many columns, setting attributes column by column is faster, since it creates no dictionary for a row.
_MAX_COLUMNWISE_COUNT = 16


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ResultRow:
    """One row of a result table, with the columns that were read.

    A field without a default is a column of `schema.SCHEMA`; accessing one that was not read raises `AttributeError`.
    A field with a default is an optional column, and is None if the table lacks it or it was not read.
    """

    case: str
    op: str
    dtype: str
    provider: str
    verdict: str  # a `Verdict` value
    max_ulp: float | None
    cause: str
    mechanism: str
    domain: str
    precision: str | None
    profile: str | None
    release: str
    device: str
    cpu: str | None
    stage: str | None
    role: str  # a `Role` value
    exhaustive: bool | None
    cancels: bool | None
    length: int | None
    elements: int | None
    outside: int | None
    flushed: int | None
    open: int | None
    nan: int | None
    infinite: int | None
    mismatched: int | None
    worst_index: int | None
    digest: int
    max_distance: float | None
    worst_actual: float | None
    worst_exact: float | None
    error_sum: float | None
    error_squares: float | None
    over_budget: float | None
    rms: float | None
    bias: float | None
    shape: Array | None
    histogram: Array | None
    binade_count: Array | None
    binades: Array | None
    input_binades: Array | None
    error_map: Array | None
    worst_inputs: Array | None
    binade_ulp: Array | None
    input_ulp: Array | None
    envelope: Array | None
    bound: Array | None
    traits: list[str] | None
    method: str | None
    build: str | None
    recipe: str | None
    own_code: bool | None
    probed: bool | None
    exact_squares: float | None
    algorithm: str | None
    # The error profile of an emulated algorithm.
    deviation: Array | None
    kernel_bound: Array | None
    score_tail: Array | None
    level_counts: Array | None
    rounding_ulps: float | None
    score_count: float | None
    score_sum: float | None
    score_squares: float | None
    independent_count: float | None
    result_squares: float | None
    internal_squares: float | None
    modelled_squares: float | None
    rounding_squares: float | None
    group_sum: float | None
    group_squares: float | None
    exceeds_bound: bool | None

    # Any command.
    arithmetic: str | None = None
    attribute: str | None = None
    declare: str | None = None
    declared: str | None = None
    on_cpu: str | None = None
    confirmed: bool | None = None
    after: list[str] | None = None
    from_expected: float | None = None
    from_others: float | None = None

    # `check`.
    dataset: str | None = None
    output: str | None = None
    input_sets: int | None = None
    atol: float | None = None
    rtol: float | None = None
    rms_limit: float | None = None
    within_tolerance: bool | None = None
    false_alarm: float | None = None
    detects: float | None = None
    test_line: str | None = None
    no_limit: str | None = None  # a `NoToleranceReason` value
    conversion: str | None = None  # a `Conversion` value
    from_original: float | None = None
    conversion_error: float | None = None
    from_exact: float | None = None

    # `check` with `layers=True`.
    layer: int | None = None
    node: str | None = None
    graph: str | None = None  # a `GraphVariant` value
    effect: float | None = None
    drift: float | None = None
    overflow: float | None = None
    keep: bool | None = None
    target: float | None = None
    target_error: float | None = None
    float16_share: float | None = None
    float16: str | None = None  # a `Float16Hazard` value
    float16_error: float | None = None
    layer_grid: str | None = None
    layer_values: Array | None = None

    # `history`, `shrink`, `bisect` and `exhaustive`.
    history: str | None = None  # a `Stability` value
    varies: str | None = None
    nodes: int | None = None
    input_elements: int | None = None
    original_nodes: int | None = None
    original_elements: int | None = None
    reproducer: str | None = None  # a `ReproductionStatus` value
    version: str | None = None
    changed_from: str | None = None
    worst_input: float | None = None
    worst_input_hex: str | None = None

    # `fingerprint`.
    operands: str | None = None
    operand_rounding: str | None = None
    accumulator: str | None = None
    rounding: str | None = None
    fma: bool | None = None
    flush: bool | None = None
    order: str | None = None
    unit: str | None = None
    form: str | None = None
    reproduced: float | None = None

    # `wpt` and `triage`. `qdq` also has `passed`.
    suite: str | None = None
    required: bool | None = None
    passed: bool | None = None
    category: str | None = None
    message: str | None = None
    limit: float | None = None
    distance: float | None = None
    metric: str | None = None  # a `WptMetric` value
    oracle_passed: bool | None = None

    # `qdq`.
    excess: float | None = None
    step: float | None = None
    scale: float | None = None
    honest_excess: float | None = None
    fault_names: list[str] | None = None
    fault_excess: Array | None = None
    steps: float | None = None
    cpu_steps: float | None = None
    cpu_verdict: str | None = None
    float_verdict: str | None = None
    float_error: float | None = None
    noise: float | None = None
    kernel_error: float | None = None
    cpu_kernel_error: float | None = None
    sqnr_db: float | None = None
    cpu_sqnr_db: float | None = None
    ideal_sqnr_db: float | None = None

    # Not stored: the row's index among the measured rows. Only `ResultTable.summary_rows` sets it.
    row_index: int

    @classmethod
    def from_items(cls, items: Iterable[tuple[str, Any]]) -> Self:
        """Return a row with only the (column, value) pairs of `items`, in time proportional to their number."""
        row = object.__new__(cls)
        vars(row).update(items)
        return row

    def to_dict(self) -> dict[str, Any]:
        """Return the columns that were read, in the table's order."""
        return dict(vars(self))

    def replace_columns(self, **changes: Any) -> Self:
        """Return a copy in which the columns named in `changes` have those values."""
        return self.from_items((vars(self) | changes).items())

    def __repr__(self) -> str:
        return f"ResultRow({vars(self)!r})"

    @property
    def is_from_report(self) -> bool:
        """Whether the row was read from a WPT failure report, so that no provider ran."""
        return self.release == REPORT_RELEASE

    @property
    def is_user_case(self) -> bool:
        """Whether the user supplied the case's inputs."""
        return self.dataset is not None or self.domain == Case.domain

    @property
    def covers_all_inputs(self) -> bool:
        """Whether the case's input domain is every bit pattern of its dtype."""
        return self.domain == ALL_INPUTS_DOMAIN


# The subclasses below are never instantiated. Each tells the type checker which columns are not null in the rows that
# pass its type guard.


class SummaryRow(ResultRow):
    """A row whose output was compared with the oracle's, so that it has error statistics."""

    precision: str
    length: int
    elements: int
    mismatched: int
    worst_index: int
    max_ulp: float
    max_distance: float
    shape: Array
    histogram: Array
    binades: Array
    binade_count: Array
    binade_ulp: Array
    envelope: Array
    bound: Array


class LayerRow(ResultRow):
    """The row of one node of a model."""

    layer: int


class TargetRow(ResultRow):
    """The row of an output of a model that was converted to meet an error target."""

    target: float
    target_error: float
    float16_share: float


class QdqRow(ResultRow):
    """The row of a QDQ case that was compared with its baseline on cpu."""

    excess: float
    step: float
    honest_excess: float
    fault_names: list[str]
    fault_excess: Array


def has_summary(row: ResultRow) -> TypeGuard[SummaryRow]:
    """Return whether `row` has error statistics. It reads the column `envelope`."""
    return row.envelope is not None


def read_profile(row: ResultRow) -> ErrorProfile | None:
    """Return the error profile that is stored in `row`, or None if it has none."""
    return None if row.deviation is None else ErrorProfile(*(getattr(row, name) for name in PROFILE_COLUMNS))


def has_element_count(row: ResultRow) -> TypeGuard[SummaryRow]:
    """Return whether `row` has error statistics. It reads the scalar column `elements`, which is faster to load."""
    return row.elements is not None


def is_layer(row: ResultRow) -> TypeGuard[LayerRow]:
    """Return whether `row` is that of one node of a model."""
    return row.layer is not None


def has_target(row: ResultRow) -> TypeGuard[TargetRow]:
    """Return whether `row` is that of a model that was converted to meet an error target."""
    return bool(row.target)


def has_qdq_excess(row: ResultRow) -> TypeGuard[QdqRow]:
    """Return whether `row` has an `excess`: how much further it is from the float result than cpu's QDQ result is."""
    return row.excess is not None


def read_rows(table: pa.Table) -> list[ResultRow]:
    """Return the rows of `table`, each with the table's columns. Lists of numbers are slices of one array."""
    names = table.column_names
    columns = [column_to_list(column) for column in table.columns]
    if len(names) > _MAX_COLUMNWISE_COUNT:
        return [ResultRow.from_items(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
    rows = list(map(object.__new__, repeat(ResultRow, len(table))))
    for name, values in zip(names, columns, strict=True):
        deque(map(object.__setattr__, rows, repeat(name), values), maxlen=0)  # consumes the iterator in C
    return rows
