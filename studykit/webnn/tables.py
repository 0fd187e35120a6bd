"""Find the tables in Markdown pasted from an issue, in any of the layouts that pasting produces."""

import html
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

_URL_PATTERN = re.compile(r"https?://[^\s)]+")
_LINK_PATTERN = re.compile(r"(?<!\\)\[((?:[^\[\]]|\[[^\[\]]*\])*)\]\(https?://[^\s]*\)")
_LABEL_KEYWORDS = (
    "sub tests? subtests? testcases? cases? names? titles? suites? files? errors? messages? failures? failing failed "
    "reasons? details? descriptions? status results? urls? links? category verdict cause notes? comments?"
)
_LABEL_PATTERN = re.compile(rf"(?:(?:{'|'.join(_LABEL_KEYWORDS.split())})\b[ _:/-]*)+", re.IGNORECASE)


@dataclass(frozen=True)
class Cell:
    """A cell's text without its markup."""

    text: str
    line: int
    url: str = ""  # of the first link in it

    @property
    def is_label(self) -> bool:
        """Whether the cell has only typical column-header words. This is a hint, since a header may use others."""
        return bool(_LABEL_PATTERN.fullmatch(self.text))


@dataclass(frozen=True)
class ProseLine:
    """A line outside any table."""

    text: str
    line: int


@dataclass
class MarkdownTable:
    """The cells of each line. A line is a row, unless pasting has put each cell on a line of its own."""

    lines: list[list[Cell]] = field(default_factory=list)
    separator_width: int | None = None  # the number of columns, if a separator line follows the header

    @property
    def cells(self) -> list[Cell]:
        """All cells, in reading order."""
        return [cell for line in self.lines for cell in line]


def parse_blocks(text: str) -> Iterator[MarkdownTable | ProseLine]:
    """Yield the tables in `text` and the lines between them, in order. A blank line alone does not end a table."""
    table = MarkdownTable()
    follows_blank_line = True
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        line = raw_line.lstrip("> \t\xa0").rstrip(" \xa0")
        if not line.strip():
            follows_blank_line = True
            continue
        cells = _split_cells(line, line_number)
        is_last_cell_empty = bool(table.lines) and line.endswith("\t") and len(cells) == len(table.lines[0])
        if _is_prose(line, follows_blank_line) and not is_last_cell_empty:
            if table.lines:
                yield table
                table = MarkdownTable()
            yield ProseLine(line.strip(), line_number)
        elif all(re.fullmatch(r"[-–—=: ]*", cell.text) for cell in cells):
            if any(cell.text for cell in cells):
                table = yield from _split_at_separator(table, len(cells))
        else:
            if _starts_new_table(table, line, cells):
                yield table
                table = MarkdownTable()
            table.lines.append(cells)
        follows_blank_line = False
    if table.lines:
        yield table


def _is_prose(line: str, follows_blank_line: bool) -> bool:
    """Return True if `line` is ordinary text and not a table row.

    A line without a pipe is text unless it has an inner tab. One with a pipe is text only if `follows_blank_line`, it
    is capitalized and punctuated like a sentence, and it lacks "assert_".
    """
    if "|" not in line:
        return "\t" not in line.strip()
    # A paragraph may mention a pipe. A row that stands alone names a subtest or has a pipe at its edge.
    is_sentence = line[0].isupper() and line.endswith((".", ":", "!", "?"))
    return follows_blank_line and is_sentence and "assert_" not in line


def _split_at_separator(table: MarkdownTable, width: int) -> Generator[MarkdownTable, None, MarkdownTable]:
    """Handle a header separator with `width` columns, and return the table that continues after it.

    The line above the separator is a header, so any earlier lines of `table` are yielded as a separate table. The
    separator is ignored unless `table` or its last line has `width` cells. In the first case, `table.separator_width`
    is set in place.
    """
    if len(table.cells) == width:
        table.separator_width = width
    elif table.lines and len(table.lines[-1]) == width:
        yield MarkdownTable(table.lines[:-1], table.separator_width)
        return MarkdownTable(table.lines[-1:], width)
    return table


def _starts_new_table(table: MarkdownTable, line: str, cells: list[Cell]) -> bool:
    """Return True if `line`, split into `cells`, has only header words, and `table` already has other content.

    A single cell must also start with a pipe and contain "test".
    """
    if not table.lines or all(cell.is_label for cell in table.cells):
        return False
    if len(cells) == 1:
        return line.startswith("|") and cells[0].is_label and "test" in cells[0].text.lower()
    return all(cell.is_label for cell in cells)


def _split_cells(line: str, line_number: int) -> list[Cell]:
    """Split the pipe- or tab-separated `line` into cells."""
    if line.count("|") >= max(line.strip().count("\t"), 1):
        inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
        parts = re.split(r"(?<!\\)\|", inner)
    else:
        # Copied from a rendered page, or from a spreadsheet, which may quote its cells.
        parts = [re.sub(r'^"(.*)"$', r"\1", part) for part in line.split("\t")]
    return [_parse_cell(part, line_number) for part in parts]


def _parse_cell(markup: str, line_number: int) -> Cell:
    """Return the cell for `markup`, with Markdown and HTML removed and its first URL extracted."""
    url_match = _URL_PATTERN.search(markup)
    text = _LINK_PATTERN.sub(r"\1", markup)
    text = re.sub(r"<br\s*/?>", " ", text)
    text = text.strip().strip("*")
    text = re.sub(r"\\([^\w\s]|_)", r"\1", text)
    text = html.unescape(text.replace("`", ""))
    return Cell(" ".join(text.split()), line_number, url_match[0] if url_match else "")
