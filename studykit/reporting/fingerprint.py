"""The results of a fingerprint: each op's arithmetic model, and how it differs from the declared one."""

from ..formats import FORMATS
from ..results.findings import FindingRow
from ..results.row import ResultRow
from ..results.table import ResultTable
from ..verdicts import JUDGED, NO_RESULT
from . import verdict_counts
from .tables import SummaryPart, Table, format_percentage

COLUMNS = ("provider", "op", "dtype", "operands", "accumulator", "rounding", "fma", "flush", "order", "unit")


def build_summary(results: ResultTable) -> list[SummaryPart]:
    """Return a headline, a table of the arithmetic model inferred for each provider, op and dtype, and remarks.

    The remarks are the causes of rows that no model reproduces bit for bit, the findings, the rows that are more
    precise than declared, and the notes.
    """
    rows = results.read_scalar_rows()
    reproduced_count = sum(row.reproduced == 1 for row in rows)
    lines = [
        row.to_dict() | {"reproduced": None if row.verdict in NO_RESULT else format_percentage(row.reproduced or 0)}
        for row in rows
    ]
    parts: list[SummaryPart] = [
        f"Reproduced {reproduced_count:,} of {len(rows):,} bit for bit on fresh inputs. {verdict_counts.format_headline(results.verdict_counts)}",
        Table(lines, (*COLUMNS, "reproduced", "verdict")).whole(),
    ]
    findings = [finding for finding in results.finding_rows if finding.verdict in JUDGED]
    reported_causes = {(_format_row_name(finding), finding.cause) for finding in findings}
    unreproduced_causes = [
        (_format_row_name(row), row.cause) for row in rows if row.reproduced != 1 and not row.declare
    ]
    parts += [f"{name}: {cause}" for name, cause in unreproduced_causes if (name, cause) not in reported_causes]
    parts += [f"Finding on {_format_row_name(finding)}, {finding.verdict}: {finding.cause}" for finding in findings]
    if more_precise_names := [_format_row_name(row) for row in rows if _is_more_precise_than_declared(row)]:
        parts.append(
            f"More precise than is declared, so precision=float32 would catch more: {'; '.join(more_precise_names)}."
        )
    return [*parts, *verdict_counts.list_notes(results)]


def _format_row_name(row: ResultRow | FindingRow) -> str:
    """Return "<provider>, <op> in <dtype>" for `row`."""
    return f"{row.provider}, {row.op} in {row.dtype}"


def _is_more_precise_than_declared(row: ResultRow) -> bool:
    """Return True if the fingerprint `row` shows float32 or wider accumulation although less precision is declared.

    It is False unless `row` is reproduced bit for bit and its operands keep their dtype.
    """
    if row.reproduced != 1 or row.operands != row.dtype or row.accumulator is None:
        return False
    return FORMATS[row.accumulator].eps <= FORMATS["float32"].eps < FORMATS[row.precision or ""].eps
