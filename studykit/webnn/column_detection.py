"""Split a pasted table into rows, and infer from their contents which columns hold subtests and messages."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..errors import InputError
from .suites import parse_suite_name
from .tables import Cell, MarkdownTable

Row = list[Cell]
REQUIREMENT_TAG_PATTERN = re.compile(r"\[(required|optional)\]\s*", re.IGNORECASE)
_MAX_COLUMN_COUNT = 8  # tried when each cell has a line of its own; reports have two to five

# Text that only the test harness prints.
_HARNESS_PATTERN = re.compile(r"assert_\w+|promise_test|ULP distance:? \d|\d ULP distance", re.IGNORECASE)
# Text that is typical of any error message, including one that a person wrote.
_ERROR_TEXT_PATTERN = re.compile(
    r"\wError\b|error:|\bfail(ed|s)? to\b|unsupported \w|not support|n't support|not implemented|(context|device) (is |was )?lost"
    r"|\bcrash(ed|es)\b|timed out|\d ULP\b|but got\b|\(no message\)",
    re.IGNORECASE,
)
# A subtest's name is an operator followed by more words, which usually include a dtype.
_NAME_PATTERN = re.compile(r"[a-z]\w* [^(]")
_TYPED_NAME_PATTERN = re.compile(r"[a-z]\w* (?!\()[^,]*\b(float(16|32)|u?int(4|8|32|64))\b")
_SUITE_FILE_PATTERN = re.compile(r"[\w-]+(?=(\.tentative)?\.https\.any\b)")
_PASS_STATUS_PATTERN = re.compile(r"pass(ed|es)?|ok|[✅✓✔]\ufe0f?( pass(ed)?)?", re.IGNORECASE)
_FAIL_STATUS_PATTERN = re.compile(
    r"([❌✗✘] ?)?(fail(ed|s)?|error|crash|timeout|notrun|precondition_failed)|[❌✗✘]", re.IGNORECASE
)
_NUMBER_PATTERN = re.compile(r"[-+#\d.,%/ ]+")
_CATEGORY_PATTERN = re.compile(
    r"precision(/ULP)?|context lost|data type support|session creation|API gap", re.IGNORECASE
)
_FLAGGED_VERDICT_PATTERN = re.compile(r"inaccurate|wrong")
_NAME_LABEL_PATTERN = re.compile(r"((failing|failed) )?(sub)?[ -]?(test|case|name)s?( ?(case|name)s?)?", re.IGNORECASE)
_MESSAGE_LABEL_PATTERN = re.compile(r"error|message|reason", re.IGNORECASE)
_COUNT_LABEL_PATTERN = re.compile(r"count|total|number of|failures|failing|failed|passed|tests", re.IGNORECASE)


@dataclass(frozen=True)
class FailureRow:
    """A table row that reports a failure."""

    suite: str  # empty unless the row names it
    name: str
    message: str


@dataclass(frozen=True)
class TableHeading:
    """What the text above a table states about it."""

    failure_count: int = 0  # the number of failures that it announces
    describes_passes: bool = False  # whether it introduces passing subtests


@dataclass(frozen=True, eq=False)
class Column:
    """A column's label, and the cells under it."""

    label: str
    cells: Sequence[Cell]

    def get_match_fraction(self, predicate: Callable[[str], object]) -> float:
        """Return the fraction of non-empty cells whose text satisfies `predicate`. Return 0 if there are none."""
        cell_texts = [cell.text for cell in self.cells if cell.text]
        return sum(bool(predicate(text)) for text in cell_texts) / max(len(cell_texts), 1)

    def matches_all_cells(self, predicate: Callable[[str], object]) -> bool:
        """Return True if the column has non-empty cells and all satisfy `predicate`."""
        return self.get_match_fraction(predicate) == 1

    @property
    def is_status(self) -> bool:
        """Whether every cell is a pass, fail or skip status."""
        return self.matches_all_cells(_is_status_text)

    @property
    def is_link(self) -> bool:
        """Whether the column only links to the test: a URL, a suite's file name, or a link with generic text."""
        if self.matches_all_cells(_is_url_or_suite_file):
            return True
        has_link_text = self.matches_all_cells(lambda text: re.search(r"url|link", text.lower()))
        return has_link_text and all(cell.url for cell in self.cells)

    @property
    def is_text(self) -> bool:
        """Whether the column holds free text, not statuses, links or numbers."""
        return not (self.is_status or self.is_link or self.matches_all_cells(_NUMBER_PATTERN.fullmatch))


def _is_status_text(text: str) -> bool:
    """Return True if `text` is a pass, fail or skip status."""
    return bool(_PASS_STATUS_PATTERN.fullmatch(text) or _FAIL_STATUS_PATTERN.fullmatch(text)) or text.upper() == "SKIP"


def _is_url_or_suite_file(text: str) -> bool:
    """Return True if `text` is only a URL or a suite's file name."""
    return " " not in text and bool(_SUITE_FILE_PATTERN.search(text) or text.startswith("http"))


def is_failure_message(text: str) -> bool:
    """Return True if `text` has test harness output or typical error wording, and no leading requirement tag.

    The tag, "[required]" or "[optional]", marks a subtest's name.
    """
    if REQUIREMENT_TAG_PATTERN.match(text):
        return False
    return bool(_HARNESS_PATTERN.search(text) or _ERROR_TEXT_PATTERN.search(text))


def _is_subtest_name(text: str) -> bool:
    """Return True if `text` starts with "[required]" or "[optional]", or is an operator followed by a dtype.

    Text that also looks like an error message does not count.
    """
    return bool(REQUIREMENT_TAG_PATTERN.match(text) or _TYPED_NAME_PATTERN.match(text)) and not is_failure_message(text)


def is_failure_cell(text: str) -> bool:
    """Return True if `text` contains "[required]", "[optional]", or text that only WPT's test harness prints."""
    return bool(REQUIREMENT_TAG_PATTERN.search(text) or _HARNESS_PATTERN.search(text))


def parse_failure_rows(table: MarkdownTable, heading: TableHeading, source_label: str) -> list[FailureRow]:
    """Return the rows of `table` that report a failure.

    The list is empty for a summary, an unrelated table, or studykit's own list of flagged subtests that WPT passes.
    Raise `InputError` if the columns are unclear, or a row is incomplete.
    """
    if not heading.failure_count and not _is_failure_table(table):
        return []
    labels, rows = _split_header_and_rows(table, heading, source_label)
    columns = [Column(label, [row[index] for row in rows]) for index, label in enumerate(labels)]
    if not rows or _is_summary_table(columns):
        return []
    has_verdict_column = any(column.matches_all_cells(_FLAGGED_VERDICT_PATTERN.fullmatch) for column in columns)
    if heading.describes_passes and has_verdict_column:
        return []  # studykit's own list of subtests that WPT passes and studykit flags

    text_columns = [column for column in columns if column.is_text]
    message_column = _find_message_column(text_columns)
    name_column = _find_name_column([column for column in text_columns if column is not message_column])
    if name_column is None:
        raise InputError(
            f"{source_label}, line {table.cells[0].line}: this table has failures, but no column of subtests"
        )
    return list(_iterate_failure_rows(columns, name_column, message_column, source_label))


def _is_failure_table(table: MarkdownTable) -> bool:
    """Return True if a cell of `table` has an error message, a subtest's name or a test case link ("tc=").

    A table of several lines also counts if it has a name label or name-like cell, and a message label or failure
    status.
    """
    cells = table.cells
    if any(is_failure_message(cell.text) or _is_subtest_name(cell.text) or "tc=" in cell.url for cell in cells):
        return True
    labels = [cell.text for cell in cells[: table.separator_width or _MAX_COLUMN_COUNT]]
    has_name_label = any(_NAME_LABEL_PATTERN.fullmatch(label) for label in labels)
    has_names = has_name_label or any(_NAME_PATTERN.match(cell.text) for cell in cells)
    has_messages = any(_MESSAGE_LABEL_PATTERN.search(label) for label in labels)
    has_statuses = any(_FAIL_STATUS_PATTERN.fullmatch(cell.text) for cell in cells[len(table.lines[0]) :])
    return has_names and (has_messages or has_statuses) and len(table.lines) > 1


def _split_header_and_rows(
    table: MarkdownTable, heading: TableHeading, source_label: str
) -> tuple[list[str], list[Row]]:
    """Return (column labels, data rows) of `table`; the labels are empty if it has no header row.

    Raise `InputError` if the column count cannot be inferred or a row lacks a cell.
    """
    width: int | None = table.separator_width or len(table.lines[0])
    if width == 1 and not table.separator_width:
        width = _infer_column_count(table.cells, heading.failure_count)
    if width is None:
        raise InputError(
            f"{source_label}, line {table.cells[0].line}: the columns of this table are unclear; put a row a line"
        )

    rows: list[Row] = []
    row: Row = []
    for line in table.lines:
        if row and len(row) + len(line) > width:
            break
        row = [*row, *line]
        if len(row) >= width:
            rows.append(_merge_extra_cells(row, width))
            row = []
    if row:
        raise _make_short_row_error(row[0], source_label)

    first_row_texts = [cell.text for cell in rows[0]]
    is_data = any(is_failure_cell(text) for text in first_row_texts)
    if not table.separator_width:
        is_data = is_data or any(is_failure_message(text) or _is_subtest_name(text) for text in first_row_texts)
    if is_data:
        return ["" for _ in first_row_texts], rows
    return first_row_texts, rows[1:]


def _make_short_row_error(first_cell: Cell, source_label: str) -> InputError:
    """Return the `InputError` for a row that starts with `first_cell` and lacks a cell."""
    return InputError(f"{source_label}, line {first_cell.line}: the row of {first_cell.text[:60]!r} lacks a cell")


def _merge_extra_cells(row: Row, width: int) -> Row:
    """Return `row` with `width` cells, rejoining the last ones, since a message may hold an unescaped pipe."""
    last_cell = row[width - 1]
    text = " | ".join(cell.text for cell in row[width - 1 :] if cell.text)
    return [*row[: width - 1], Cell(text, last_cell.line, last_cell.url)]


def _infer_column_count(cells: Sequence[Cell], failure_count: int) -> int | None:
    """Return the column count of a table with one of `cells` on each line, or None if it cannot be inferred.

    The candidates, in order, are: the number of leading header words, if names and messages then line up; the width
    that gives `failure_count` data rows; a width at which messages, names or categories fill a column; and the number
    of header words regardless.
    """
    message_indices = [index for index, cell in enumerate(cells) if is_failure_message(cell.text)]
    subtest_indices = [index for index, cell in enumerate(cells) if _is_subtest_name(cell.text)]
    category_indices = [index for index, cell in enumerate(cells) if _CATEGORY_PATTERN.fullmatch(cell.text)]
    label_count = next((index for index, cell in enumerate(cells) if not cell.is_label), len(cells))

    def are_in_same_column(indices: list[int], width: int) -> bool:
        """Return True if all cell `indices` fall in the same column of a table with `width` columns."""
        return len({cell_index % width for cell_index in indices}) <= 1

    def fills_column(indices: list[int], width: int) -> bool:
        """Return True if the cell `indices` occupy every row after the first of one column, given `width` columns."""
        body_indices = [cell_index for cell_index in indices if cell_index >= width]
        return (
            bool(body_indices) and are_in_same_column(indices, width) and len(body_indices) == len(cells) // width - 1
        )

    widths = [width for width in range(2, _MAX_COLUMN_COUNT + 1) if len(cells) % width == 0]
    # An unknown label, such as "#", ends the run of known labels before the header ends.
    header_continues = any(
        cell.is_label and not _FAIL_STATUS_PATTERN.fullmatch(cell.text) for cell in cells[label_count : 2 * label_count]
    )
    if label_count in widths and not header_continues:
        are_names_aligned = are_in_same_column(subtest_indices, label_count)
        if are_names_aligned and are_in_same_column(message_indices, label_count):
            return label_count
    for width in widths:
        if failure_count and len(cells) == (failure_count + 1) * width:
            return width
    for width in widths:
        if any(fills_column(indices, width) for indices in (message_indices, subtest_indices, category_indices)):
            return width
    return label_count if label_count > 1 else None


def _is_summary_table(columns: Sequence[Column]) -> bool:
    """Return True if `columns` only count or categorize failures, without any single failure's name or message."""
    for column in columns:
        if column.get_match_fraction(is_failure_cell) or column.get_match_fraction(_is_subtest_name):
            return False
    labels = [column.label for column in columns if column.is_text]
    if any(map(_NAME_LABEL_PATTERN.fullmatch, labels)) and any(map(_MESSAGE_LABEL_PATTERN.search, labels)):
        return False
    numeric_columns = [column for column in columns if column.matches_all_cells(_NUMBER_PATTERN.fullmatch)]
    if any(_COUNT_LABEL_PATTERN.search(column.label) for column in numeric_columns):
        return True
    has_categories = any(
        column.get_match_fraction(_CATEGORY_PATTERN.fullmatch) or column.label.lower() == "category"
        for column in columns
    )
    has_names = any(
        column.matches_all_cells(lambda text: _NAME_PATTERN.match(text) and not is_failure_message(text))
        for column in columns
    )
    return has_categories and not has_names


def _find_message_column(text_columns: Sequence[Column]) -> Column | None:
    """Return the one of `text_columns` most likely to hold error messages, or None.

    A matching label weighs as much as a full column of messages, since a column of causes also looks like one. If no
    column scores above 0, return the one with the most text that has spaces and is not the column of names.
    """

    def score_message_column(column: Column) -> float:
        """Return the fraction of messages in `column` minus that of subtest names, plus 1 for a message label."""
        has_matching_label = bool(_MESSAGE_LABEL_PATTERN.search(column.label))
        message_fraction = column.get_match_fraction(is_failure_message)
        return message_fraction + has_matching_label - column.get_match_fraction(_is_subtest_name)

    best = max(text_columns, key=score_message_column, default=None)
    if best is not None and score_message_column(best) > 0:
        return best
    name_column = _find_name_column(text_columns)
    if (
        name_column is not None
        and not name_column.get_match_fraction(_is_subtest_name)
        and not _NAME_LABEL_PATTERN.fullmatch(name_column.label)
    ):
        # no column has names or a name label, and reports put the name before the message
        name_column = text_columns[0]
    sentence_columns = [
        column
        for column in text_columns
        if column is not name_column and column.get_match_fraction(lambda text: " " in text)
    ]
    return max(sentence_columns, key=lambda column: sum(len(cell.text) for cell in column.cells), default=None)


def _find_name_column(text_columns: Sequence[Column]) -> Column | None:
    """Return the column most likely to hold subtest names, or None if `text_columns` is empty."""

    def score_name_column(column: Column) -> tuple[float, bool, float]:
        """Return (fraction of subtest names in `column`, whether it has a name label, fraction of name-like text)."""
        has_matching_label = bool(_NAME_LABEL_PATTERN.fullmatch(column.label))
        return (
            column.get_match_fraction(_is_subtest_name),
            has_matching_label,
            column.get_match_fraction(_NAME_PATTERN.match),
        )

    return max(text_columns, key=score_name_column, default=None)


def _iterate_failure_rows(
    columns: Sequence[Column], name_column: Column, message_column: Column | None, source_label: str
) -> Iterator[FailureRow]:
    """Yield each row of `columns` that did not pass; raise `InputError` for an unnamed or misaligned row.

    A CRASH or TIMEOUT status is prefixed to the message.
    """
    status_columns = [column for column in columns if column.is_status]
    for index, name_cell in enumerate(name_column.cells):
        message = message_column.cells[index].text if message_column else ""
        statuses = [column.cells[index].text for column in status_columns]
        if all(_PASS_STATUS_PATTERN.fullmatch(status) for status in statuses or [message]):
            continue
        if not name_cell.text:
            raise InputError(f"{source_label}, line {name_cell.line}: this row names no subtest")
        has_message_as_name = _HARNESS_PATTERN.search(name_cell.text) and not is_failure_message(message)
        if REQUIREMENT_TAG_PATTERN.match(message) or has_message_as_name:
            # A missing cell has shifted the later cells into the wrong columns.
            raise _make_short_row_error(name_cell, source_label)
        for status in statuses:
            if status.upper() in ("CRASH", "TIMEOUT"):
                message = f"{status.upper()}: {message}"
        yield FailureRow(_find_suite_name(columns, index, message_column), name_cell.text, message)


def _find_suite_name(columns: Sequence[Column], index: int, message_column: Column | None) -> str:
    """Return the suite that row `index` names outside `message_column`, or ""."""
    for column in columns:
        if column is message_column:
            continue
        cell = column.cells[index]
        if file_match := _SUITE_FILE_PATTERN.search(cell.url or cell.text):
            return file_match[0]
        if column.label.lower() in ("suite", "file"):
            return parse_suite_name(cell.text)
    return ""
