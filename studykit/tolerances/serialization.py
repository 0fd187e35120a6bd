"""Write a tolerance table as CSV, and read it from CSV or JSON, also after it was edited in a spreadsheet."""

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, read_text
from ..results.schema import Row
from .columns import COLUMNS, FORMAT_VERSION, REQUIRED_COLUMNS
from .row import ToleranceRow

_SPREADSHEET_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")  # what a spreadsheet would compute
_FLOAT_COLUMNS = {name for name, (kind, _) in COLUMNS.items() if kind.startswith("number")}
_NULL_STRINGS = ("", "-", "null", "none", "nan", "n/a", "na", "#n/a")
_DIGIT_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([,. '\u00a0\u202f])\d{3}(\1\d{3})*")


def to_csv(rows: Sequence[ToleranceRow]) -> str:
    """Return `rows` as CSV. Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""
    present_columns = {name for row in rows for name in row.columns}
    columns = [name for name in COLUMNS if name in present_columns] or list(REQUIRED_COLUMNS)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        values = (row.get_column(name) for name in columns)
        writer.writerow(
            f"'{value}" if isinstance(value, str) and _SPREADSHEET_FORMULA.match(value) else value for value in values
        )
    return buffer.getvalue()


def read_tolerance_rows(path: Path) -> list[ToleranceRow]:
    """Return the validated rows of the JSON or CSV tolerance table at `path`; raise `InputError` if it is invalid."""
    text = read_text(path)
    located_rows = _parse_json_rows(text, path) if text.lstrip().startswith(("[", "{")) else _parse_csv_rows(text, path)
    rows = []
    for location, raw_row in located_rows:
        raw_row = {_normalize_header(key): value for key, value in raw_row.items()}
        for name in (name for name in REQUIRED_COLUMNS if name not in raw_row and name != "ulp"):
            raise InputError(f"{path}, {location}: there is no {name}")
        row = {"ulp": None} | {
            name: _parse_cell(name, raw_row[name], f"{path}, {location}") for name in COLUMNS if name in raw_row
        }
        nullable_columns = ("ulp", "atol", "rtol") if row.get("no_limit") else ("ulp",)
        for name in (name for name in REQUIRED_COLUMNS if name not in nullable_columns and row[name] in (None, "")):
            raise InputError(f"{path}, {location}: {name} is empty")
        if (row.get("format_version") or 1) > FORMAT_VERSION:
            raise InputError(f"{path} has format version {row['format_version']}, which needs a newer studykit")
        rows.append(ToleranceRow.from_dict(row))
    return rows


def _normalize_header(header: str) -> str:
    """Return `header` in lower case, with underscores for its spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def _parse_json_rows(text: str, path: Path) -> list[tuple[str, Row]]:
    """Parse the JSON `text` of the file `path` into (location for error messages, raw row) pairs.

    Raise `InputError` unless `text` is an array of objects.
    """
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{path}: a tolerance table is an array of rows")
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _parse_csv_rows(text: str, path: Path) -> list[tuple[str, Row]]:
    """Detect the header and the separator of the CSV `text` of `path`; return (location, raw row) pairs.

    Raise `InputError` if the first 100 lines have no header with op, atol and rtol.
    """
    lines = text.split("\n")
    for header_index, line in enumerate(lines[:100]):  # a title may stand above the header
        for separator in ",;\t|":
            if {"op", "atol", "rtol"} <= {_normalize_header(name.strip(' "')) for name in line.split(separator)}:
                return _parse_csv_records(lines, header_index, separator, path)
    raise InputError(f"{path}: no header with op, atol and rtol; is it a tolerance table?")


def _parse_csv_records(lines: list[str], header_index: int, separator: str, path: Path) -> list[tuple[str, Row]]:
    """Parse `lines`, whose header is at `header_index`, into (location for error messages, raw row) pairs.

    Repeated headers and rows with under two non-empty cells are skipped. With a `separator` of ";", decimal commas
    become points. Raise `InputError` for a duplicate column, extra cells or malformed CSV.
    """
    reader = csv.reader((line + "\n" for line in lines[header_index:]), delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        header = [_normalize_header(name) for name in next(reader)]
        for name in (name for name in header if name in COLUMNS and header.count(name) > 1):
            raise InputError(f"{path}: the column {name} occurs twice")
        for cells in reader:
            location = f"line {header_index + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{path}, {location}: more cells than the header has; is a comma unquoted?")
            # Empty rows, a remark in one cell, and the header again are not rows of the table.
            if sum(bool(cell.strip()) for cell in cells) > 1 and [_normalize_header(cell) for cell in cells] != header:
                row = dict(zip(header, [*cells, *[""] * len(header)], strict=False))
                if separator == ";":  # spreadsheets use it where the comma is the decimal mark
                    row |= {key: text.replace(",", ".") for key, text in row.items() if key in _FLOAT_COLUMNS}
                rows.append((location, row))
    except csv.Error as error:
        raise InputError(f"{path}, line {header_index + reader.line_num}: {error}") from None
    return rows


def _parse_cell(column: str, value: Any, location: str) -> Any:
    """Convert the raw `value` to the type of `column`, accepting spreadsheets' number formats; None for a null.

    Raises `InputError`, citing `location`, if the value is invalid or ambiguous. A null in a string column becomes "",
    unrecognized boolean text is False, and a fraction in an integer column is truncated.
    """
    json_type = COLUMNS[column][0].rstrip("?")
    if json_type == "string":
        text = "" if value is None else str(value).strip()
        return text[1:] if text.startswith("'") and _SPREADSHEET_FORMULA.match(text) else text
    text = str(value).strip().lower()
    if text in _NULL_STRINGS:
        return None
    if json_type == "boolean":
        return text in ("true", "1", "yes", "y", "wahr", "vrai")
    if isinstance(value, str) and _DIGIT_GROUPED_NUMBER.fullmatch(text):
        if column in ("atol", "rtol", "rms") and text.count(",") == 1:
            raise InputError(f"{location}: {column} {value!r} could be a decimal or a thousand; write it with a point")
        text = re.sub(r"\D", "", text) if json_type == "integer" or "." not in text else text
    try:
        number = float(text.removesuffix("%").replace(",", ".").replace("−", "-")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise InputError(f"{location}: {column} is {str(value)[:40]!r}, not a number") from None
    if (json_type == "integer" or column in (*REQUIRED_COLUMNS, "rms")) and not 0 <= number < math.inf:
        raise InputError(f"{location}: {column} is {value}, but must be finite and not negative")
    return int(number) if json_type == "integer" else number
