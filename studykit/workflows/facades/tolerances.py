"""`Tolerances`: the public interface of a tolerance table, with its rows as dictionaries."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from ...errors import InputError
from ...frontends.tensor_conversion import to_array
from ...reporting import tolerance_tables, tolerance_text
from ...reporting.tables import Table, to_json
from ...reporting.tolerance_text import format_evidence
from ...results.findings import FindingRow
from ...results.provenance import UNFINISHED_WARNING
from ...results.schema import Row
from ...tolerances.columns import COLUMNS
from ...tolerances.exports.exporter import TableExporter
from ...tolerances.grading import Grade, grade_tolerance, parse_tolerance
from ...tolerances.grouping import ToleranceGroup
from ...tolerances.row import ToleranceRow
from ...tolerances.table import ToleranceTable, assert_close

if TYPE_CHECKING:
    import pandas as pd


class Tolerances(ToleranceTable):
    """A tolerance table: a row per op, dtype, provider, domain and size class.

    docs/tolerances.md describes the columns.
    """

    def __init__(
        self,
        rows: Sequence[ToleranceRow | Mapping[str, Any]],
        evidence: Sequence[ToleranceGroup] = (),
        findings: Sequence[FindingRow] = (),
        finished: bool = True,
    ) -> None:
        """Create a table from its rows.

        Args:
            rows: The rows, typed or as the dictionaries of the attribute `rows`.
            evidence: The results from which each row was fitted, in the same order. Empty if they are unknown.
            findings: The findings of those results.
            finished: Whether the study ran to its end.
        """
        typed_rows = [row if isinstance(row, ToleranceRow) else ToleranceRow.from_dict(row) for row in rows]
        super().__init__(typed_rows, evidence, findings, finished)

    @cached_property
    def rows(self) -> list[Row]:
        """The rows as dictionaries."""
        return [row.to_dict() for row in self.typed_rows]

    @property
    def frame(self) -> "pd.DataFrame":
        """The rows as a DataFrame."""
        return Table(self.rows, list(COLUMNS)[:9]).frame

    def row(
        self,
        op: str,
        dtype: str,
        provider: str = "any",
        domain: str | None = None,
        length: int | None = None,
        precision: str | None = None,
        algorithm: str | None = None,
    ) -> Row:
        """Find the one row that covers a case.

        Args:
            op: The name of the op.
            dtype: The dtype of the output.
            provider: The provider, or "any" for the portable row.
            domain: The input domain. It may be omitted if the table has only one.
            length: The reduction length. It may be omitted if the table has only one size.
            precision: The internal precision. By default the widest.
            algorithm: The algorithm, as in the column of that name. By default the usual ones.

        Returns:
            The row, as a dictionary.

        Raises:
            InputError: If no row covers the case, or several do.
        """
        return self.find_row(op, dtype, provider, domain, length, precision, algorithm).to_dict()

    def evidence(self) -> Table:
        """Return the tolerance and the evidence of a one-row table, as a table of labelled sentences.

        Rows of other algorithms for the same case may be beside that row.

        Raises:
            InputError: If the table has another row.
        """
        row = self.typed_rows[self._find_leading_index()]
        lines = format_evidence(row, self.list_other_algorithm_rows(row))
        return Table([{"": key, "evidence": text} for key, text in lines])

    def grade(self, atol: float = 0.0, rtol: float = 0.0) -> Grade:
        """Grade your own tolerance on the evidence of a one-row table.

        Args:
            atol: The absolute tolerance.
            rtol: The relative tolerance.

        Returns:
            An object whose `rating` is "too tight", "too loose" or "about right", and whose text gives the reasons.

        Raises:
            InputError: If a number is negative or not finite, the table has several rows or lacks the results behind
                them, or no tolerance holds for the row.
        """
        index = self._find_leading_index()
        if not self.groups or self.typed_rows[index].no_limit:
            reason = self.typed_rows[index].no_limit or "that needs the results, not only the table"
            raise InputError(f"the tolerance cannot be graded, because {reason}")
        return grade_tolerance(self.groups[index], parse_tolerance(atol, rtol))

    def _find_leading_index(self) -> int:
        """Return the index of the only row, apart from those of other algorithms; raise `InputError` if there is none."""
        indices = [index for index, row in enumerate(self.typed_rows) if row.is_usual or len(self) == 1]
        if len(indices) != 1:
            raise InputError(f"select one row first; this table has {len(self)}")
        return indices[0]

    def advice(self) -> str:
        """Return sentences on each row: its tolerance, how many held-out cases it fails, and the faults it misses."""
        return " ".join(map(tolerance_text.format_advice, self.typed_rows))

    def overview(self) -> Table:
        """Return a table of the portable tolerances on ordinary inputs, with a line per op, dtype and size.

        Its column `beside` holds the tolerances for narrower internal precisions and for other algorithms.
        """
        return tolerance_tables.build_overview_table(self)

    def __repr__(self) -> str:
        """Return the table as text, or its overview if it is long, after a warning if the study is unfinished."""
        text = repr(tolerance_tables.build_display_table(self))
        return text if self.finished else f"{UNFINISHED_WARNING}\n{text}"

    def _repr_html_(self) -> str:
        """Return the table as HTML, for Jupyter."""
        html = tolerance_tables.build_display_table(self)._repr_html_()
        return html if self.finished else f"<p>{UNFINISHED_WARNING}</p>{html}"

    def render(self, format: str, detail: bool = False, *, partial: bool = False) -> tuple[str, list[str]]:
        """Render the table in an export format, without writing a file.

        Args:
            format: The name of a format that docs/tolerances.md lists.
            detail: For Markdown, whether to include each row's evidence.
            partial: Whether to accept the table of an unfinished study.

        Returns:
            The text, and notes on what the conversion lost.

        Raises:
            InputError: If `format` is unknown, the study is unfinished, or there is nothing to export.
        """
        return self._create_exporter().render(format, detail, partial=partial)

    def export(
        self,
        path: str | PathLike[str],
        format: str | None = None,
        detail: bool = False,
        *,
        force: bool = False,
        partial: bool = False,
    ) -> list[str]:
        """Write the table to a file in an export format.

        Args:
            path: The file to write. For the formats with one tolerance per test, a directory gets a file for each
                test. An existing overrides file keeps its own entries.
            format: The name of a format that docs/tolerances.md lists. By default it follows from the suffix of `path`.
            detail: For Markdown, whether to include each row's evidence.
            force: Whether to replace a file that is not as studykit wrote it.
            partial: Whether to accept the table of an unfinished study.

        Returns:
            Notes on what the conversion lost.

        Raises:
            InputError: If the format is unknown, the study is unfinished, there is nothing to export, or the file
                may not be replaced.
        """
        return self._create_exporter().export(path, format, detail, force=force, partial=partial)

    def _create_exporter(self) -> TableExporter:
        """Return this table's exporter, with the JSON and Markdown formatters of `reporting`."""
        return TableExporter(self, to_json, tolerance_tables.format_markdown)

    def assert_close(
        self,
        actual: ArrayLike,
        expected: ArrayLike,
        op: str,
        *,
        provider: str = "any",
        domain: str | None = None,
        length: int | None = None,
        precision: str | None = None,
        algorithm: str | None = None,
    ) -> None:
        """Assert that a result is within the tolerance of its row.

        Args:
            actual: The result to test.
            expected: The exact result, preferably in float64. It is rounded to the dtype of `actual`.
            op: The name of the op.
            provider: The provider, or "any" for the portable row.
            domain: The input domain. It may be omitted if the table has only one.
            length: The number of terms in the op's reduction.
            precision: The internal precision. By default the widest.
            algorithm: The algorithm, as in the column of that name. By default the usual ones.

        Raises:
            AssertionError: If the shapes differ, an element exceeds the tolerance, or the relative RMS error
                exceeds `rms`.
            InputError: If no row with a tolerance covers the case, or `actual` is empty.
        """
        __tracebackhide__ = True
        actual = to_array(actual, "actual")
        row = self.find_row(op, actual.dtype.name, provider, domain, length, precision, algorithm)
        list_other_rows = partial(self.list_other_algorithm_rows, row)
        assert_close(actual, to_array(expected, "expected"), row, partial(format_evidence, row), list_other_rows)
