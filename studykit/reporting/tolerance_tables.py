"""A tolerance table for display: its overview, and its Markdown form."""

from dataclasses import dataclass
from typing import Any

from ..results.provenance import UNFINISHED_WARNING
from ..tolerances.overview_rows import select_overview_lines
from ..tolerances.row import ANY_SIZE, ToleranceRow
from ..tolerances.table import ToleranceTable
from . import tolerance_text
from .tables import Table, escape_markdown, render_markdown_table
from .tolerance_text import format_evidence

OVERVIEW_COLUMNS = ("op", "dtype", "size", "precision", "ulp", "atol", "rtol", "rms", "beside", "domain", "failing")
_DISPLAY_COLUMNS = (
    "op",
    "dtype",
    "provider",
    "precision",
    "algorithm",
    "domain",
    "size",
    "ulp",
    "atol",
    "rtol",
    "rms",
    "max_ulp",
    "flagged",
)
_MAX_DISPLAYED_ROWS = 20  # a longer table is displayed as its overview


@dataclass(frozen=True, kw_only=True)
class OverviewRow:
    """The portable tolerance of one op, dtype and size. `beside` has those of other algorithms and precisions."""

    op: str
    dtype: str
    size: str | None
    precision: str | None
    ulp: int | None
    atol: float | None
    rtol: float | None
    rms: float | None
    beside: str
    domain: str
    failing: str
    max_length: int | None

    def to_dict(self) -> dict[str, Any]:
        """Return the value of each column."""
        return dict(vars(self))


def list_overview_rows(table: ToleranceTable) -> list[OverviewRow]:
    """Return a row with the portable tolerance of each op, dtype and size of `table`, on one input domain.

    `select_overview_lines` chooses the rows. `beside` describes the tolerances of other algorithms and precisions, and
    `failing` names the providers that fail in any of them.
    """
    overview_rows = []
    for line in select_overview_lines(table.typed_rows):
        row = table.typed_rows[line.index]
        beside_rows = [table.typed_rows[index] for index in line.beside_indices]
        remarks = [f"no tolerance, because {row.no_limit}"] if row.atol is None else []
        remarks += [_describe_beside_row(other, row) for other in beside_rows]
        failing = {provider for source_row in (row, *beside_rows) for provider in source_row.failing_providers}
        overview_rows.append(
            OverviewRow(
                op=row.op,
                dtype=row.dtype,
                size=row.size,
                precision=row.precision,
                ulp=row.ulp,
                atol=row.atol,
                rtol=row.rtol,
                rms=row.rms,
                beside="; ".join(remarks),
                domain=row.domain,
                failing="; ".join(sorted(failing)),
                max_length=row.max_length,
            )
        )
    return overview_rows


def build_overview_table(table: ToleranceTable) -> Table:
    """Return the overview rows of `table` for display."""
    return Table(list_overview_rows(table), OVERVIEW_COLUMNS)


def build_display_table(table: ToleranceTable) -> Table:
    """Return every row of `table` for display, or its overview if it has more than `_MAX_DISPLAYED_ROWS`."""
    return (
        Table(table.typed_rows, _DISPLAY_COLUMNS) if len(table) <= _MAX_DISPLAYED_ROWS else build_overview_table(table)
    )


def format_markdown(table: ToleranceTable, detail: bool) -> str:
    """Return the overview and findings of `table` as Markdown; with `detail`, also the evidence of each row.

    A warning follows the title if the study is unfinished.
    """
    parts = [
        "# Tolerances",
        "An element passes if `|actual - expected| <= atol + rtol * |expected|`, with `expected` the exact result"
        " rounded to the dtype. `rms` limits the norm of `actual - expected` over that of `expected`. `size` gives the lengths K of the sums that a row covers, `precision` what the kernel computes in, and `beside` has the tolerances of less accurate kernels. `ulp` is given only where a ULP tolerance holds. `failing` lists flagged providers.",
        render_markdown_table(build_overview_table(table), OVERVIEW_COLUMNS),
    ]
    if not table.finished:
        parts.insert(1, UNFINISHED_WARNING)
    if table.findings:
        parts += [
            "## Findings",
            render_markdown_table(
                Table(table.findings), ("verdict", "provider", "op", "dtype", "cases", "shared", "cause")
            ),
        ]
    for row in table.typed_rows if detail else ():
        title = f"{row.op} {row.dtype} on {row.provider}, {row.precision} inside, {row.domain}, size {ANY_SIZE if row.size is None else row.size}"
        title += f", {row.declare}" if row.declare else ""
        parts += [
            f"## {escape_markdown(title)}",
            "\n".join(f"- **{key}:** {escape_markdown(text)}" for key, text in format_evidence(row)),
        ]
    return "\n\n".join(parts) + "\n"


def _describe_beside_row(other_row: ToleranceRow, row: ToleranceRow) -> str:
    """Return a remark with the precision or the declaration of `other_row`, its tolerance, and its size if that differs from `row`."""
    size_text = f", {other_row.size}" if other_row.size != row.size else ""
    tolerance = "no tolerance" if other_row.atol is None else tolerance_text.format_tolerance(other_row)
    precision_text = f"{other_row.precision} inside" if other_row.precision != row.precision else ""
    return f"{' and '.join(filter(None, [precision_text, other_row.declare]))}{size_text}: {tolerance}"
