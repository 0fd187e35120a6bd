"""Render rows as text, Markdown, HTML and JSON. Each format escapes user-supplied text."""

import html
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ..errors import require_extra

Rows = Sequence[Mapping[str, Any]]
_EMPTY_TABLE_TEXT = "There are none."
_MAX_COLUMN_WIDTH = 60
# An error is measured from the exact result, and a distance from the rounded one. A heading says which it is.
COLUMN_TITLES = {
    "max_ulp": "ULP error",
    "over_budget": "error/budget",
    "max_distance": "ULP distance",
    "distance": "ULP distance",
    "ulp": "ULP tolerance",
}


def format_cell(value: Any) -> str:
    """Format `value` for display on one line: "-" for None or NaN, "yes" or "no" for a boolean, and a float rounded.

    Integers, and floats of magnitude from 100 to 1e7, are shown whole with thousands separators; other floats get 3
    significant digits. Anything else is converted with `str`, and its control characters become spaces.
    """
    if value is None or value != value:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) or (isinstance(value, float) and 100 <= abs(value) < 1e7):
        return f"{round(value):,}"
    if isinstance(value, float):
        return re.sub(r"e\+?(-?)0?(?=\d)", r"e\1", f"{value:.3g}")
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", str(value))


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage. A fraction below 1 is never shown as 100%."""
    return "100%" if fraction == 1 else f"{min(fraction, 0.999):.1%}"


def get_column_titles(columns: Sequence[str]) -> list[str]:
    """Return the display title of each of `columns`."""
    return [COLUMN_TITLES.get(column, column) for column in columns]


def is_numeric(rows: Rows, column: str) -> bool:
    """Return True if every value of `column` in `rows` is a number or None; booleans do not count as numbers."""
    return all(
        isinstance(row.get(column), int | float | None) and not isinstance(row.get(column), bool) for row in rows
    )


def render_text_table(rows: Rows, columns: Sequence[str]) -> str:
    """Render `columns` of `rows` as aligned text. All but the last are truncated to `_MAX_COLUMN_WIDTH` characters.

    A truncated cell keeps its end.
    """
    lines = [get_column_titles(columns), *([format_cell(row.get(column)) for column in columns] for row in rows)]
    for i, column in enumerate(columns):
        is_last_column = i == len(columns) - 1
        width = max(len(line[i]) for line in lines)
        width = width if is_last_column else min(width, _MAX_COLUMN_WIDTH)
        align = str.rjust if is_numeric(rows, column) else str.ljust
        for line in lines:
            line[i] = align(line[i] if len(line[i]) <= width else "..." + line[i][3 - width :], width)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def escape_markdown(value: Any) -> str:
    """Format `value` as text in which Markdown and HTML syntax is escaped."""
    text = format_cell(value)
    text = re.sub(r"[\\`*\[\]|$~#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", text)
    # An entity keeps @ from mentioning someone in a pull request.
    return html.escape(text, quote=False).replace("@", "&#64;")


def render_markdown_table(rows: Rows, columns: Sequence[str]) -> str:
    """Render `columns` of `rows` as a Markdown table, for an issue or a pull request."""
    alignments = ["---:" if is_numeric(rows, column) else "---" for column in columns]
    lines = [
        list(map(escape_markdown, columns)),
        alignments,
        *([escape_markdown(row.get(column)) for column in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escape_html(value: Any) -> str:
    """Format `value` as escaped HTML. Dollar signs are wrapped in tags, so that Jupyter does not typeset mathematics."""
    return html.escape(format_cell(value)).replace("$", "<span>$</span>")


def render_html_table(rows: Rows, columns: Sequence[str], max_rows: int = 20) -> str:
    """Render `columns` of the first `max_rows` of `rows` as a compact HTML table, for a notebook.

    If `rows` is empty, return a paragraph that says so.
    """
    if not rows:
        return f"<p>{_EMPTY_TABLE_TEXT}</p>"
    alignments = ["right" if is_numeric(rows, column) else "left" for column in columns]

    def render_row(tag: str, values: Sequence[Any]) -> str:
        """Return an HTML table row with each of `values` in a `tag` element."""
        cells = (
            f'<{tag} style="text-align:{alignment};padding-right:.8em">{escape_html(value)}</{tag}>'
            for value, alignment in zip(values, alignments, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(render_row("td", [row.get(column) for column in columns]) for row in rows[:max_rows])
    truncation_note = f"<p>… and {len(rows) - max_rows:,} more rows.</p>" if len(rows) > max_rows else ""
    return f'<table style="margin-left:0"><thead>{render_row("th", get_column_titles(columns))}</thead><tbody>{body}</tbody></table>{truncation_note}'


class TypedRow(Protocol):
    """A row with attribute access, such as a `ResultRow`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the value of each column."""


class Table(list[dict[str, Any]]):
    """A list of dictionaries that displays as a compact table, in a terminal and in a notebook.

    Args:
        rows: The rows.
        columns: The columns to display. By default the keys of the first row.
        most: The maximum number of rows to display; the others are only counted.
    """

    def __init__(
        self, rows: Sequence[Mapping[str, Any] | TypedRow], columns: Sequence[str] = (), most: int = 40
    ) -> None:
        """Copy each of `rows` into a new dictionary, and store the display settings `columns` and `most`."""
        super().__init__(dict(row) if isinstance(row, Mapping) else row.to_dict() for row in rows)
        self.columns, self.most = list(columns or (self[0] if self else ())), most

    def __repr__(self) -> str:
        """Return the first `most` rows as aligned text and a count of the rest; a sentence if there are no rows."""
        if not self:
            return _EMPTY_TABLE_TEXT
        truncation_note = f"\n... and {len(self) - self.most:,} more rows." if len(self) > self.most else ""
        return render_text_table(self[: self.most], self.columns) + truncation_note

    def _repr_html_(self) -> str:
        """Return the table as HTML, for Jupyter."""
        return render_html_table(self, self.columns, self.most)

    def whole(self) -> "Table":
        """Return a table of the same rows that displays all of them."""
        return Table(self, self.columns, len(self))

    @property
    def frame(self) -> Any:
        """The rows as a pandas DataFrame. It requires the extra `notebooks`."""
        require_extra("notebooks", "a DataFrame", "pandas")
        import pandas as pd

        return pd.DataFrame(list(self), columns=None if self else self.columns)


SummaryPart = str | Table


def to_json(rows: Rows) -> str:
    """Render `rows` as a JSON array with one row per line. NaN becomes null, and an infinity becomes ±1.8e308."""

    def replace_non_finite(value: Any) -> Any:
        """Return `value` with NaN replaced by None and infinities by the largest float, also inside lists."""
        if isinstance(value, float) and not math.isfinite(value):
            return None if value != value else math.copysign(sys.float_info.max, value)
        return [replace_non_finite(item) for item in value] if isinstance(value, list) else value

    lines = (json.dumps({key: replace_non_finite(value) for key, value in row.items()}) for row in rows)
    return "[\n" + ",\n".join(lines) + "\n]"
