"""The result of trying every input of an op."""

import math
from itertools import groupby
from typing import NamedTuple

from ..results.row import ResultRow
from ..results.summary import ZERO_BINADE
from ..results.table import ResultTable
from . import verdict_counts
from .tables import SummaryPart, Table, format_cell


class BinadeError(NamedTuple):
    """The largest ULP error over the inputs of one binade; `binade` is None for an input of zero."""

    binade: int | None
    max_ulp: float


def get_error_by_binade(row: ResultRow) -> list[BinadeError]:
    """Return the largest ULP error of `row` for each binade of |input|.

    Binade b starts at 2^b, and None stands for zero. Errors are capped at `row.max_ulp` and at 1e308. The list is empty
    if `row` has no errors by input.
    """
    if row.input_binades is None or row.input_ulp is None or row.max_ulp is None:
        return []
    binades, ulps = row.input_binades.tolist(), row.input_ulp.tolist()
    return [
        BinadeError(None if binade == ZERO_BINADE else binade, min(max_ulp, row.max_ulp, 1e308))
        for binade, max_ulp in zip(binades, ulps, strict=True)
    ]


def build_summary(results: ResultTable) -> list[SummaryPart]:
    """Return each row's largest error and its error by binade, and then the notes."""
    return [
        *(part for row in results.read_full_rows() for part in _build_row_summary(row)),
        *verdict_counts.list_notes(results),
    ]


def _build_row_summary(row: ResultRow) -> list[SummaryPart]:
    """Return the summary parts of `row`: its verdict, its largest error, and a table of the error by input binade.

    Adjacent binades whose errors round up to the same power of two share a line. If `row.max_ulp` is None, only the
    verdict is returned.
    """
    heading = f"{format_cell(row.case)} on {format_cell(row.provider)}: {row.verdict}. {format_cell(row.cause)}"
    if row.max_ulp is None:
        return [heading]
    binades = [entry for entry in get_error_by_binade(row) if entry.binade is not None]
    runs = [list(run) for _, run in groupby(binades, lambda entry: math.ceil(math.log2(max(entry.max_ulp, 0.5))))]
    lines = [
        {
            "|input| from": f"2^{run[0].binade}",
            "below": f"2^{(run[-1].binade or 0) + 1}",
            "max_ulp": max(entry.max_ulp for entry in run),
        }
        for run in runs
    ]
    worst_input_text = f"{row.worst_input!r} ({row.worst_input_hex})"
    return [
        heading,
        f"{row.elements:,} inputs. Largest error: {row.max_ulp:.6g} ULP, at {worst_input_text}.",
        Table(lines).whole(),
    ]
