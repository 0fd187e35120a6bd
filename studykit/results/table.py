"""The table of stored rows and its queries, without any formatting or plotting."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from ..errors import InputError, format_name_list, require_extra, resolve_choice
from ..providers.spec import make_public_label
from ..verdicts import FLAGGED, JUDGED, Verdict
from . import findings, schema
from .extra_columns import Stability
from .kind import KIND_COLUMNS, ResultKind, decode_kinds
from .provenance import Provenance
from .record import Role
from .row import ResultRow, read_rows
from .schema import Row

if TYPE_CHECKING:
    import pandas as pd

_INTERNAL_COLUMNS = ("role", "error_sum", "error_squares", "layer_grid", "honest_excess", *schema.RESUME_COLUMNS)
_COLUMNS_UNUSED_BY_FIT = (
    *("cause", "cpu", "stage", "error_map", "input_binades", "input_ulp", "binade_ulp", "outside", "flushed", "open"),
    *("infinite", "error_sum", "over_budget", "rms", "bias", "declare", "attribute", "confirmed", "after"),
    *schema.RESUME_COLUMNS,
)
_FAULT_COLUMNS = (
    "op",
    "dtype",
    "domain",
    "length",
    "role",
    "verdict",
    "digest",
    "precision",
    "mechanism",
    "envelope",
    "mismatched",
    "max_distance",
    "error_squares",
    "exact_squares",
)


class ResultTable:
    """A row for each case and provider, together with the emulation samples that support tolerances."""

    _empty_reason = ""  # why a selection is empty
    outcome_message = ""  # for `ResultKind.SHRINK`: the message that reports the outcome

    def __init__(
        self,
        table: pa.Table,
        provenances: Sequence[Provenance] = (),
        *,
        kind: ResultKind = ResultKind.STUDY,
        directories: Sequence[Path] = (),
    ) -> None:
        """Wrap the Arrow `table`, whose rows the runs in `provenances` produced.

        `kind` is the command that produced the rows, and `directories` are the result directories that store them.
        """
        self.table, self.provenances = table, list(provenances or [Provenance()])
        self.kind, self.directories = kind, list(directories)
        self._notes: list[str] = []  # the command's notes that are not in `provenances`

    @property
    def own_notes(self) -> list[str]:
        """The distinct notes of the commands that produced the rows: the stored ones first."""
        stored_notes = [note for provenance in self.provenances for note in provenance.notes]
        return list(dict.fromkeys([*stored_notes, *self._notes]))

    def _filter_by_roles(self, roles: Sequence[str]) -> pa.Table:
        """Return the rows of the table whose role is in `roles`."""
        mask = np.fromiter((role in roles for role in schema.column_to_list(self.table["role"])), bool, len(self.table))
        return self.table if mask.all() else self.table.filter(pa.array(mask))

    @cached_property
    def _measured_table(self) -> pa.Table:
        """The rows that are providers' results, without the emulation samples."""
        return self._filter_by_roles([Role.MEASURED])

    def __len__(self) -> int:
        """Return the number of measured rows, without the emulation samples."""
        return len(self._measured_table)

    def _select_scalar_columns(self) -> pa.Table:
        """Return the measured rows without list columns and internal columns."""
        table = self._measured_table
        return table.select(
            [
                field.name
                for field in table.schema
                if not pa.types.is_list(field.type) and field.name not in _INTERNAL_COLUMNS
            ]
        )

    @cached_property
    def frame(self) -> "pd.DataFrame":
        """A DataFrame with a row per case and provider. docs/results.md lists the columns."""
        require_extra("notebooks", "a DataFrame", "pandas")
        return self._select_scalar_columns().to_pandas()

    def records(self) -> list[Row]:
        """Return the rows of `frame` as dictionaries."""
        return schema.to_rows(self._select_scalar_columns())

    def rows(self, *roles: str) -> list[Row]:
        """Return complete rows as dictionaries, with their summaries as arrays.

        Args:
            *roles: The roles to include: "measured", "honest" or "fault". By default only "measured".
        """
        return schema.to_rows(self._filter_by_roles(roles) if roles else self._measured_table)

    def read_scalar_rows(self) -> list[ResultRow]:
        """Return the measured rows with the columns of `frame`."""
        return read_rows(self._select_scalar_columns())

    def read_full_rows(self) -> list[ResultRow]:
        """Return the measured rows with every column."""
        return read_rows(self._measured_table)

    def get_rows_for_fitting(self) -> list[ResultRow]:
        """Return the rows of every role, without the columns that fitting a tolerance never reads."""
        column_names = [name for name in self.table.column_names if name not in _COLUMNS_UNUSED_BY_FIT]
        return [
            *read_rows(self._measured_table.select(column_names)),
            *read_rows(self._filter_by_roles([Role.CORRECT]).select(column_names)),
            *read_rows(self._filter_by_roles([Role.FAULT]).select(_FAULT_COLUMNS)),
        ]

    def columns(self, *names: str) -> list[ResultRow]:
        """Return the measured rows with only the columns `names`, skipping absent ones. It is faster than `rows`."""
        return read_rows(self._measured_table.select([name for name in names if name in self.table.column_names]))

    def has(self, column: str) -> bool:
        """Return True if any measured row has a value in `column`."""
        return column in self.table.column_names and self._measured_table[column].null_count < len(self)

    def values(self, column: str) -> list[Any]:
        """Return the distinct values of a column, in order of first occurrence.

        Args:
            column: The name of the column.

        Raises:
            InputError: If there is no such column.
        """
        return list(
            dict.fromkeys(self._measured_table[resolve_choice("column", column, self.table.column_names)].to_pylist())
        )

    def select(self, **columns: Any) -> Self:
        """Select the rows whose columns have the given values.

        Args:
            **columns: For each column, a value or a list of accepted values.

        Returns:
            Results of the same kind, which include the emulation samples of the selected cases.

        Raises:
            InputError: If a column does not exist.
        """
        import pyarrow.compute as pc

        mask = pc.equal(self.table["role"], Role.MEASURED.value)
        empty_reason = self._empty_reason
        for name, value_filter in columns.items():
            name = resolve_choice("column", name, self.table.column_names)
            accepted_values = list(value_filter) if isinstance(value_filter, list | tuple) else [value_filter]
            if name == "provider":
                accepted_values += [make_public_label(label) for label in accepted_values]
            previous_mask = mask
            mask = pc.and_(mask, pc.is_in(self.table[name], pa.array(accepted_values, self.table[name].type)))
            if not empty_reason and not pc.any(mask).as_py():
                available_values = [
                    repr(value) for value in self.table[name].filter(previous_mask).unique().to_pylist()
                ]
                verb = "is" if len(available_values) == 1 else "are"
                available_text = format_name_list(available_values) or "no rows"
                empty_reason = f"no row has the {name} {value_filter!r}; there {verb} {available_text}"
        digests = self.table["digest"].filter(mask).combine_chunks()
        evidence_mask = pc.not_equal(self.table["role"], Role.MEASURED.value)
        evidence_mask = pc.and_(evidence_mask, pc.is_in(self.table["digest"], digests))
        selection = self._copy_with_table(self.table.filter(pc.or_(mask, evidence_mask)))
        selection._empty_reason = empty_reason
        return selection

    def require_rows(self) -> None:
        """Raise `InputError` if there are no rows; after a selection, the message lists the available values."""
        if not len(self):
            raise InputError(self._empty_reason or "these results have no rows")

    def _copy_with_table(self, table: pa.Table) -> Self:
        """Return a copy of these results that holds `table`, with all cached properties cleared."""
        result = copy.copy(self)
        result.table = table
        for name in list(vars(result)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(result, name)
        return result

    def find_worst_row(self, case: str | None = None, provider: str | None = None) -> ResultRow:
        """Return the row of `case` and `provider` (None matches any) with the largest `over_budget`.

        That column is the ratio of error to error bound. Rows that are not `rounding` take precedence. Raises
        `InputError` if no row matches.
        """
        filters = {}
        for key, value in ("case", case), ("provider", provider):
            if value is not None:
                available_values = self.values(key)
                value = make_public_label(value) if key == "provider" and value not in available_values else value
                filters[key] = value if value in available_values else resolve_choice(key, value, available_values)
        matching_results = self.select(**filters) if filters else self
        ranks = [
            (row.verdict != Verdict.ROUNDING, row.over_budget or 0)
            for row in matching_results.columns("verdict", "over_budget")
        ]
        matching_results.require_rows()
        return matching_results.get_row(ranks.index(max(ranks)))

    @cached_property
    def verdict_counts(self) -> Counter[str]:
        """The number of measured rows with each verdict."""
        return Counter(self._measured_table["verdict"].to_pylist())

    @property
    def judged(self) -> int:
        """The number of rows that are `rounding` or flagged."""
        return sum(self.verdict_counts[verdict] for verdict in JUDGED)

    @property
    def flagged(self) -> int:
        """The number of rows that are `inaccurate` or `wrong`."""
        return sum(self.verdict_counts[verdict] for verdict in FLAGGED)

    @property
    def finished(self) -> bool:
        """Whether every study that these rows are from ran to its end."""
        return all(provenance.finished for provenance in self.provenances)

    @property
    def clean(self) -> bool:
        """Whether the run finished, there are rows, all are `rounding`, and none has False in its `passed` column.

        That column holds the outcome of WPT's or onnxruntime's own criterion. A fingerprint must also be reproduced bit
        for bit, and a determinism check must be stable.
        """
        if not self.finished or self.verdict_counts.keys() != {Verdict.ROUNDING}:
            return False
        rows = self.columns("passed", "history", "reproduced")
        if any(row.reproduced not in (None, 1) for row in rows):
            return False
        return not any(row.passed is False or row.history not in (None, Stability.STABLE) for row in rows)

    def find_unjudged_providers(self) -> list[str]:
        """Return the providers that have no row that is `rounding` or flagged."""
        judged_providers = {row.provider for row in self.columns("provider", "verdict") if row.verdict in JUDGED}
        return [provider for provider in self.values("provider") if provider not in judged_providers]

    @cached_property
    def all_findings(self) -> list[findings.Finding]:
        """All findings, most severe first, including those that did not recur in a new process."""
        return findings.group_findings(self.summary_rows)

    @cached_property
    def summary_rows(self) -> list[ResultRow]:
        """The measured rows with the columns that findings and reproducers need, and their index under `row_index`."""
        names = [
            name
            for name in (*findings.REQUIRED_COLUMNS, "digest", "release", "device", "build", "profile", "declared")
            if name in self.table.column_names
        ]
        return read_rows(self._measured_table.select(names).append_column("row_index", pa.array(np.arange(len(self)))))

    @cached_property
    def finding_rows(self) -> list[findings.FindingRow]:
        """A row for each finding, except those that did not recur in a new process."""
        return [finding.to_row() for finding in self.all_findings if finding.is_confirmed is not False]

    def get_row(self, index: int) -> ResultRow:
        """Return the measured row at `index` with all its columns."""
        return read_rows(self._measured_table.slice(index, 1))[0]

    def decode_row_kinds(self) -> list[ResultKind]:
        """Return the kind of each measured row, as its stored columns show it."""
        return decode_kinds(self.columns(*KIND_COLUMNS))

    def split_by_kind(self) -> list["ResultTable"]:
        """Return a table for each command that produced rows. A result directory may hold those of several.

        Return `[self]` if there is nothing to split. Otherwise the tables have no emulation samples, provenances or
        notes.
        """
        if self.kind is not ResultKind.STUDY:
            return [self]
        indices_by_kind = defaultdict(list)
        for index, kind in enumerate(self.decode_row_kinds()):
            indices_by_kind[kind].append(index)
        if indices_by_kind.keys() <= {ResultKind.STUDY}:
            return [self]
        return [
            ResultTable(self._measured_table.take(indices), kind=kind, directories=self.directories)
            for kind, indices in indices_by_kind.items()
        ]
