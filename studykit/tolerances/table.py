"""A tolerance table as data: fitting, loading and selecting its rows, and comparing a result with one of them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self
from weakref import WeakKeyDictionary

from ..arithmetic.arithmetic_model import UNFUSED
from ..bounds.kernel_algorithms import USUAL
from ..case import Case
from ..errors import InputError
from ..file_writer import expand_user_path
from ..formats import Array, round_to_dtype
from ..ops import input_distributions
from ..providers.spec import make_public_label
from ..results.findings import FindingRow, get_affected_groups
from ..results.provenance import UNFINISHED_WARNING
from ..results.redaction import redact_user_values
from ..results.table import ResultTable
from . import overview_rows, serialization
from .closeness import ElementErrors
from .group_builder import generate_groups
from .grouping import ToleranceGroup
from .row import PORTABLE_PROVIDER, ToleranceRow
from .validation import build_tolerance_rows

_CASE_COLUMNS = ("op", "dtype", "precision", "domain", "max_length")
_MAX_LISTED_CHOICES = 12  # in an error message


class ToleranceTable:
    """The rows of a tolerance table. `groups` has the results behind each row, unless the table was loaded from a file."""

    def __init__(
        self,
        rows: Sequence[ToleranceRow],
        evidence: Sequence[ToleranceGroup] = (),
        findings: Sequence[FindingRow] = (),
        finished: bool = True,
    ) -> None:
        """Store `rows`, the group in `evidence` from which each was fitted, and the `findings` of their results.

        If `finished` is false, the note of each row warns that the study is unfinished.
        """
        self.typed_rows = list(rows)
        self.groups = list(evidence)
        self.findings = list(findings)
        self.finished = finished
        if not finished:
            self.typed_rows = [_mark_unfinished(row) for row in rows]

    @classmethod
    def fit(cls, results: ResultTable) -> Self:
        """Return the table of tolerances fitted to `results`."""
        groups = list(generate_groups(results.get_rows_for_fitting()))
        return cls(build_tolerance_rows(groups), groups, results.finding_rows, results.finished)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Open an exported tolerance table.

        Args:
            path: A JSON or CSV file.

        Returns:
            The table. It lacks the results behind its rows, so it cannot be scaled.

        Raises:
            InputError: If the file is not a valid tolerance table.
        """
        return cls(serialization.read_tolerance_rows(expand_user_path(path)))

    @classmethod
    def joined(cls, tables: Sequence["ToleranceTable"]) -> Self:
        """Concatenate tolerance tables.

        Args:
            tables: The tables to concatenate.

        Returns:
            A table with all their rows. It has the results behind them only if every one of `tables` does.
        """
        rows = [row for table in tables for row in table.typed_rows]
        groups = [group for table in tables for group in table.groups]
        if len(groups) != len(rows):  # rows and groups are matched by index
            groups = []
        findings = {finding.id: finding for table in tables for finding in table.findings}
        return cls(rows, groups, list(findings.values()), all(table.finished for table in tables))

    def __len__(self) -> int:
        return len(self.typed_rows)

    def select(self, length: int | None = None, **columns: Any) -> Self:
        """Select the rows whose columns have the given values.

        Args:
            length: A reduction length. Only the rows of the shortest size that covers it are selected.
            **columns: The required value of each column, such as `op="Exp"`. None matches any value.

        Returns:
            A table of the selected rows, with the findings that concern them.

        Raises:
            InputError: If no row has one of the values, or none covers `length`.
        """
        indices = list(range(len(self)))
        for name, requested_value in columns.items():
            if requested_value is None:
                continue
            column_values = [self.typed_rows[i].get_column(name) for i in indices]
            lookup_keys = [_normalize_lookup_value(name, value) for value in column_values]
            available_values = dict(zip(lookup_keys, column_values, strict=True))
            requested_key = _normalize_lookup_value(name, requested_value)
            if requested_key not in available_values:
                choices = ", ".join(repr(value) for value in list(available_values.values())[:_MAX_LISTED_CHOICES])
                if len(available_values) > _MAX_LISTED_CHOICES:
                    choices += ", ..."
                raise InputError(f"no row covers {name} {requested_value!r}; the table has {choices or 'no rows'}")
            indices = [i for i, key in zip(indices, lookup_keys, strict=True) if key == requested_key]
        return self._take_rows(indices if length is None else self._select_covering_indices(indices, length))

    def _take_rows(self, indices: Sequence[int]) -> Self:
        """Return a table of the rows at `indices`, with the findings that concern them."""
        rows = [self.typed_rows[i] for i in indices]
        keys = {(row.op, row.dtype, name) for row in rows for name in (row.provider, *row.failing_providers)}
        findings = [finding for finding in self.findings if get_affected_groups(finding).intersection(keys)]
        return type(self)(rows, [self.groups[i] for i in indices if self.groups], findings, self.finished)

    def _select_covering_indices(self, indices: Sequence[int], length: int) -> list[int]:
        """Return those of the row `indices` with the shortest size that covers the reduction `length`.

        There is one for each op, dtype, provider, precision, domain and algorithm. Raises `InputError` if there are none.
        """
        index_by_series: dict[tuple[Any, ...], int] = {}
        for index in sorted(indices, key=lambda index: self.typed_rows[index].max_length or 0):
            row = self.typed_rows[index]
            if row.covers_length(length):
                index_by_series.setdefault(_get_series_key(row), index)
        if not index_by_series:
            sizes = dict.fromkeys(self.typed_rows[index].size or "" for index in indices)
            raise InputError(f"no row covers the length {length}; the table has {', '.join(sizes) or 'no rows'}")
        return sorted(index_by_series.values())

    def scaled(self, factor: float) -> Self:
        """Multiply every tolerance by a factor, and recompute its evidence.

        Args:
            factor: The multiplier of `atol`, `rtol`, `rms` and `ulp`.

        Returns:
            A new table. Its `atol`, `rtol` and `rms` are rounded up to two significant digits.

        Raises:
            InputError: If the table lacks the results behind its rows, as one loaded from a file does.
        """
        if not self.groups:
            raise InputError("scaling a tolerance needs the results, not only the table")

        def scale_group(group: ToleranceGroup) -> ToleranceGroup:
            """Return `group` with its tolerance times `factor` as a manual tolerance; unchanged if `factor` is 1."""
            return group if factor == 1 else replace(group, manual_tolerance=group.tolerance.scale(factor))

        scaled_groups = list(map(scale_group, self.groups))
        rows = [
            replace(new_row, law=old_row.law)
            for old_row, new_row in zip(self.typed_rows, build_tolerance_rows(scaled_groups), strict=True)
        ]
        return type(self)(rows, scaled_groups, self.findings, self.finished)

    def longest(self) -> Self:
        """Select the portable rows of the longest reduction that was measured.

        Returns:
            A table with one row for each op, dtype, domain and precision, for the usual algorithms.

        Raises:
            InputError: If the table has no portable row.
        """
        table = self.select(provider=PORTABLE_PROVIDER, algorithm=USUAL)
        indices = sorted(range(len(table)), key=lambda index: table.typed_rows[index].max_length or 0)
        return table._take_rows(sorted({_get_series_key(table.typed_rows[index]): index for index in indices}.values()))

    def find_row(
        self,
        op: str,
        dtype: str,
        provider: str = PORTABLE_PROVIDER,
        domain: str | None = None,
        length: int | None = None,
        precision: str | None = None,
        algorithm: str | None = None,
    ) -> ToleranceRow:
        """Return the row for `op`, `dtype` and `provider` that covers `domain` and the reduction `length`.

        `domain` and `length` may be None if the table has only one. `precision` defaults to the widest, and `algorithm`
        to the usual ones; the precision "unfused" names that algorithm. Raises `InputError` if no row matches, or
        several do.
        """
        if precision == UNFUSED:
            precision, algorithm = None, UNFUSED
        table = self.select(op=op, dtype=dtype, provider=provider, domain=domain, precision=precision)
        if len(choices := {row.domain for row in table.typed_rows}) > 1:
            raise InputError(f"{op} {dtype} has rows for several domains; pass domain= one of {sorted(choices)}")
        widest_precision = min(table.typed_rows, key=overview_rows.get_precision_epsilon).precision
        table = table.select(length, precision=widest_precision)
        algorithms = {row.get_column("algorithm") for row in table.typed_rows}
        if algorithm is None and len(algorithms) > 1:
            algorithm = USUAL
        rows = table.select(algorithm=algorithm).typed_rows
        if len(rows) > 1 and length is None:
            raise InputError(f"{op} {dtype} has rows for several reduction lengths; pass length=")
        return rows[0]

    def list_other_algorithm_rows(self, row: ToleranceRow) -> list[ToleranceRow]:
        """Return the rows of the other algorithms, apart from the usual ones, for the case of `row`."""
        return [
            other_row
            for other_row in self.typed_rows
            if not other_row.is_usual
            and other_row is not row
            and all(getattr(other_row, name) == getattr(row, name) for name in _CASE_COLUMNS)
        ]


def _get_series_key(row: ToleranceRow) -> tuple[str | None, ...]:
    """Return the key that `row` shares with the rows that differ from it only in size."""
    return row.op, row.dtype, row.provider, row.precision, row.domain, row.get_column("algorithm")


_fitted_tables: WeakKeyDictionary[ResultTable, ToleranceTable] = WeakKeyDictionary()


def get_fitted_table(results: ResultTable) -> ToleranceTable:
    """Return the tolerances fitted to `results`, without the values of a user's tensors. The fit is cached."""
    if results not in _fitted_tables:
        redacted = redact_user_values(results.table)
        source = results if redacted is results.table else ResultTable(redacted, results.provenances)
        _fitted_tables[results] = ToleranceTable.fit(source)
    return _fitted_tables[results]


def assert_close(
    actual: Array,
    expected: Array,
    row: ToleranceRow,
    describe_evidence: Callable[[], Sequence[tuple[str, str]]],
    list_other_rows: Callable[[], Sequence[ToleranceRow]],
) -> None:
    """Raise `AssertionError` unless `actual` is within the tolerance of `row` of `expected`, rounded to its dtype.

    The message names the rows of `list_other_rows`, those of other algorithms, that `actual` passes, and ends with the
    labelled lines of `describe_evidence`. Raises `InputError` if `row` has no tolerance, or if `actual` is empty.
    """
    __tracebackhide__ = True
    if row.atol is None or row.rtol is None:
        raise InputError(f"{row.op} {row.dtype} has no tolerance on {row.domain}, because {row.no_limit}")
    if actual.shape != expected.shape:
        raise AssertionError(f"{row.op}: the shape is {actual.shape}, and should be {expected.shape}")
    if not actual.size:
        raise InputError("actual has no elements, so nothing can be compared")
    errors = ElementErrors.measure(actual, round_to_dtype(expected, actual.dtype))
    failure = errors.describe_failure(row.get_tolerance())
    if not failure:
        return
    declarations = [
        other_row.declare or ""
        for other_row in list_other_rows()
        if other_row.atol is not None and not errors.describe_failure(other_row.get_tolerance())
    ]
    advice = "Declare it only if the kernel computes that way, since its tolerance passes more faults"
    lines = [("other algorithms", f"it passes with {', or '.join(declarations)}. {advice}")] if declarations else []
    details = "".join(f"\n  {label}: {text}" for label, text in [*lines, *describe_evidence()])
    domain_text = "the given inputs" if row.domain == Case.domain else row.domain
    provider_text = "" if row.is_portable else f" of {row.provider}"
    raise AssertionError(f"{row.op} {row.dtype}{provider_text} on {domain_text}: {failure}{details}")


def _mark_unfinished(row: ToleranceRow) -> ToleranceRow:
    """Return `row` with `UNFINISHED_WARNING` at the start of its note."""
    note = f"{UNFINISHED_WARNING} {(row.note or '').removeprefix(UNFINISHED_WARNING).strip()}".strip()
    return replace(row, note=note, columns=tuple(dict.fromkeys((*row.columns, "note"))))


def _normalize_lookup_value(column: str, value: Any) -> str:
    """Return the `value` of `column` in the form used for lookups.

    A domain gets its canonical spelling, or if invalid, loses its case and whitespace. Other values are lower-cased,
    with directories hashed as in provider labels.
    """
    try:
        return (
            input_distributions.canonicalize_domain(value)
            if column == "domain"
            else make_public_label(str(value)).strip().lower()
        )
    except InputError:
        return re.sub(r"\s", "", str(value).lower())
