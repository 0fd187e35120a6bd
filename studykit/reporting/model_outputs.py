"""Text on a graph's final outputs: their test tolerances, and the error that a conversion adds."""

from collections.abc import Sequence

from ..results.extra_columns import Conversion
from ..results.row import ResultRow
from ..results.table import ResultTable
from ..verdicts import Verdict
from . import error_measure, verdict_counts
from .explanation_text import format_count
from .tables import SummaryPart, Table, format_cell

CONVERSION_COLUMNS = ("conversion", "conversion_error")
REQUIRED_COLUMNS = (
    *("case", "provider", "output", "dataset", "input_sets", "atol", "rtol", "false_alarm", "detects", "test_line"),
    *("rms_limit", "within_tolerance", "verdict"),
    *("no_limit", "from_original", "from_exact", *CONVERSION_COLUMNS),
)
_MAX_LISTED_ROWS = 50  # above this, only the rows that are not `rounding` are shown
_MAX_DESCRIBED_OUTPUTS = 4
_TOTAL_LOSS_ERROR = 1 / 2  # a relative error at which not even the first bit of a typical result is right
_EXCEEDED_CAVEAT = "This run is `rounding`, yet it fails that tolerance: it uses an accepted algorithm with larger errors than the usual."
_QUANTIZED_CAVEAT = (
    "The model is quantized, so that cost has no budget, and a tolerance admits any fault that is part of it."
)


def list_problems(results: ResultTable) -> list[str]:
    """Return a sentence if a converted model is not shown to compute what its original does."""
    return describe_conversion_problems(results.columns(*CONVERSION_COLUMNS))


def format_headline(results: ResultTable) -> str:
    """Return the conversion problems, and the numbers of judged and flagged rows."""
    unflagged_text = "the kernels follow the converted graph" if list_problems(results) else "none flagged"
    is_quantized = results.has("conversion") and Conversion.QUANTIZED in results.values("conversion")
    caveats = ["The distance from the original was not judged."] if is_quantized and not list_problems(results) else []
    return " ".join(
        [
            *list_problems(results),
            verdict_counts.format_headline(results.verdict_counts, unflagged_text=unflagged_text),
            *caveats,
        ]
    )


def build_row_table(results: ResultTable) -> Table:
    """Return a table of every row; of more than `_MAX_LISTED_ROWS`, only those that are not `rounding`."""
    rows = results.columns("case", "provider", "cause", *error_measure.REQUIRED_COLUMNS, "dataset", "output")
    varying_columns = [name for name in ("dataset", "output") if _varies_within_case(rows, name)]
    displayed_rows = rows if len(rows) <= _MAX_LISTED_ROWS else [row for row in rows if row.verdict != Verdict.ROUNDING]
    error_column = error_measure.select_error_column(displayed_rows)
    return Table(displayed_rows, ("case", *varying_columns, "provider", "verdict", error_column, "cause"))


def build_summary(results: ResultTable, whole: bool = False) -> list[SummaryPart]:
    """Return the headline, the rows and their tolerances. With `whole`, the table of rows is not truncated.

    Tolerances and conversion errors are included only if `results` has a single case. Above `_MAX_LISTED_ROWS` rows it
    also has the verdict counts, and the notes always follow.
    """
    rows, table = results.columns(*REQUIRED_COLUMNS), build_row_table(results)
    parts: list[SummaryPart] = [format_headline(results), table.whole() if whole else table]
    if len(results) > _MAX_LISTED_ROWS:
        parts.append(verdict_counts.build_verdict_count_table(results))
    if len({row.case for row in rows}) == 1:  # with several cases, the tolerances are only in their columns
        parts += [*describe_conversion_errors(rows), *describe_output_tolerances(rows)]
    return [*parts, *verdict_counts.list_notes(results)]


def describe_conversion_problems(rows: Sequence[ResultRow]) -> list[str]:
    """Return a list with one sentence if the converted model in `rows` may not compute what its original does.

    That is so if a row's `conversion` is `DIFFERENT` or `UNDECIDED`, or its `conversion_error` is NaN or at least
    `_TOTAL_LOSS_ERROR`. Otherwise the list is empty.
    """
    errors = [row.conversion_error for row in rows if row.conversion_error is not None]
    conversions = {row.conversion for row in rows}
    if Conversion.DIFFERENT in conversions or not all(error < _TOTAL_LOSS_ERROR for error in errors):
        return ["The converted model does not compute what the original does."]
    if Conversion.UNDECIDED in conversions:
        return ["It is undecided whether the converted model computes what the original does."]
    return []


def _varies_within_case(rows: Sequence[ResultRow], column: str) -> bool:
    """Return True if some case in `rows` has several values in `column`."""
    return len({(row.case, getattr(row, column)) for row in rows}) > len({row.case for row in rows})


def describe_output_tolerances(rows: Sequence[ResultRow]) -> list[str]:
    """Return lines with the test tolerance and the assertion of up to `_MAX_DESCRIBED_OUTPUTS` outputs in `rows`.

    Rows without `input_sets` are skipped, and an output without a tolerance gets the reason instead. A last line counts
    any further outputs.
    """
    rows_by_output = {(row.case, row.provider, row.output): row for row in rows if row.input_sets}
    exceeding_outputs = {
        (row.case, row.provider, row.output)
        for row in rows
        if row.verdict == Verdict.ROUNDING and row.within_tolerance is False
    }
    lines = []
    for (case, provider, output), row in list(rows_by_output.items())[:_MAX_DESCRIBED_OUTPUTS]:
        description = f"{format_cell(output)} of {format_cell(case)} on {format_cell(provider)}"
        if row.no_limit:
            lines.append(f"No tolerance for {description}: {row.no_limit}.")
            continue
        reference_text = "the original model" if row.from_original is not None else "an exact result"
        rms_text = f", or a relative RMS error over {format_cell(row.rms_limit)}" if row.rms_limit else ""
        lines += [
            f"A tolerance for {description}, against {reference_text}, over the "
            f"{format_count(row.input_sets or 0, 'input set')} given; other inputs can need more. "
            f"A correct run fails it with a chance under {row.false_alarm:g}; "
            f"it detects an error over {format_cell(row.detects)} in an element of typical size{rms_text}.",
            f"    {row.test_line}",
        ]
        if (case, provider, output) in exceeding_outputs:
            lines.append(_EXCEEDED_CAVEAT)
    if len(rows_by_output) > _MAX_DESCRIBED_OUTPUTS:
        lines.append(
            f"The other {len(rows_by_output) - _MAX_DESCRIBED_OUTPUTS} tolerances are in the column test_line."
        )
    return lines


def describe_conversion_errors(rows: Sequence[ResultRow]) -> list[str]:
    """Return a line on the distance from the original model for up to `_MAX_DESCRIBED_OUTPUTS` outputs in `rows`.

    The line also gives the errors of the conversion and of the kernels' rounding, on the input set with the largest
    `from_original`. Rows whose `from_original` is None are skipped.
    """
    converted_rows = sorted(
        (row for row in rows if row.from_original is not None), key=lambda row: row.from_original or 0
    )
    worst_row_by_output = {(row.case, row.provider, row.output): row for row in converted_rows}
    lines = []
    for (_, provider, output), row in list(worst_row_by_output.items())[:_MAX_DESCRIBED_OUTPUTS]:
        is_conversion = row.conversion not in (Conversion.DIFFERENT, Conversion.UNDECIDED)
        difference = "The conversion itself costs" if is_conversion else "The two graphs' exact results differ by"
        distances = (
            f"{format_cell(output)} on {format_cell(provider)} is {format_cell(row.from_original)} from the original's, in relative RMS. "
            f"{difference} {format_cell(row.conversion_error)}, and the kernels' rounding {'' if is_conversion else 'costs '}{format_cell(row.from_exact)}."
        )
        caveats = [_QUANTIZED_CAVEAT] if row.conversion == Conversion.QUANTIZED else []
        lines.append(" ".join([distances, *(describe_conversion_problems([row]) or caveats)]))
    return lines
