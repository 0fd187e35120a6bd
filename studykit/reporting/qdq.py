"""The results of the three-way study of quantized ops."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from ..results.row import ResultRow
from ..results.schema import Row
from ..results.table import ResultTable
from . import verdict_counts
from .explanation_text import format_count
from .tables import SummaryPart, Table

_LEGEND = (
    "passed: by onnxruntime's rule. needs: the QDQTolerance observed. honest: the one that rounding explains.",
    "steps: from the exact QDQ result. noise, kernel: RMS of quantisation and of the kernel's own error, in steps.",
)


def build_op_table(results: ResultTable) -> Table:
    """Return a row for each op, quantization scheme and provider.

    Each has the number of cases that pass onnxruntime's criterion, the observed and fitted `QDQTolerance`, the errors
    in quantization steps, and the verdicts.
    """
    from ..tolerances.table import get_fitted_table  # slow to import, and most commands do not need it

    groups = defaultdict(list)
    for row in results.read_scalar_rows():
        groups[row.op, row.domain, row.provider].append(row)
    fitted_rows = sorted(get_fitted_table(results).typed_rows, key=lambda row: row.qdq_tolerance or 0)
    qdq_tolerances = {(row.op, row.domain, row.provider): row.qdq_tolerance for row in fitted_rows}
    return Table([_aggregate_rows(rows, qdq_tolerances.get(key)) for key, rows in groups.items()]).whole()


def format_headline(results: ResultTable) -> str:
    """Return the numbers of cases that pass onnxruntime's rule and that were judged."""
    passed_count = sum(bool(row.passed) for row in results.columns("passed"))
    return f"{passed_count:,} of {format_count(len(results), 'case')} pass by onnxruntime's rule. {verdict_counts.format_headline(results.verdict_counts)}"


def build_summary(results: ResultTable) -> list[SummaryPart]:
    """Return the headline, the table by op with its legend, and the notes."""
    return [format_headline(results), build_op_table(results), *_LEGEND, *verdict_counts.list_notes(results)]


def _aggregate_rows(rows: Sequence[ResultRow], fitted_tolerance: float | None) -> Row:
    """Return the summary line for the `rows` of one op, scheme and provider, with their `fitted_tolerance`."""

    def aggregate_column(reduction: Callable[[list[float]], float], column: Iterable[float | None]) -> float | None:
        """Return `reduction` of the non-null values of `column`, or None if there are none."""
        values = [value for value in column if value is not None]
        return float(reduction(values)) if values else None

    return {
        "op": rows[0].op,
        "scheme": rows[0].domain.rpartition("QDQ ")[2],
        "provider": rows[0].provider,
        "passed": f"{sum(bool(row.passed) for row in rows)}/{len(rows)}",
        "needs": aggregate_column(max, (row.excess for row in rows)),
        "honest": fitted_tolerance,
        "steps": aggregate_column(max, (row.steps for row in rows)),
        "cpu_steps": aggregate_column(max, (row.cpu_steps for row in rows)),
        "noise": aggregate_column(fmean, (row.noise for row in rows)),
        "kernel": aggregate_column(fmean, (row.kernel_error for row in rows)),
        "sqnr_db": aggregate_column(fmean, (row.sqnr_db for row in rows)),
        "verdicts": ", ".join(sorted({row.verdict for row in rows})),
    }
