"""The report's tolerance section: a block for each op and dtype, which holds every row with its evidence."""

import base64
import gzip
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...ops.input_distributions import is_edge_domain
from ...tolerances.grouping import ToleranceGroup, format_lane_label
from ...tolerances.row import ToleranceRow
from ...tolerances.table import ToleranceTable
from ..palette import get_lane_colour
from ..tolerance_tables import OverviewRow, list_overview_rows
from ..tolerance_text import format_evidence

# Above this row count, each block's HTML is compressed, and is decompressed when opened. A row takes about 4 KB.
_MAX_UNCOMPRESSED_ROWS = 400
TICKS = ((0, "0"), (0.01, "0.01"), (1, "tolerance"), (100, "100"), (1e4, "10,000"), (1e6, "≥1e6"), (math.inf, "NaN, ∞"))


@dataclass(frozen=True)
class Lane:
    """One line of a row's SVG separation plot. A page has thousands, for which matplotlib would take minutes."""

    label: str
    is_correct: bool
    colour: str
    x_positions: Sequence[int]


@dataclass(frozen=True)
class RowEvidence:
    """A tolerance row with its HTML anchor, its labelled evidence sentences and its separation plot."""

    anchor: str
    row: ToleranceRow
    facts: Sequence[tuple[str, str]]
    lanes: Sequence[Lane]


@dataclass(frozen=True)
class ToleranceBlock:
    """The collapsible section of the report for the tolerances of one op and dtype."""

    anchor: str
    op: str
    dtype: str
    lines: Sequence[OverviewRow]  # of the overview
    providers: Sequence[str]
    row_count: int
    html: str
    is_compressed: bool  # whether `html` is gzip in base64


def ratio_to_x(ratio: float) -> int:
    """Return the SVG x coordinate of the error-to-tolerance `ratio` in a row's separation plot.

    0 and infinity have fixed coordinates; any other `ratio` is clamped to [1e-3, 1e6].
    """
    if ratio in (0, math.inf):
        return 690 if ratio else 235
    return round(385 + 42 * min(max(math.log10(ratio), -3), 6))


def _build_lanes(group: ToleranceGroup) -> list[Lane]:
    """Return the lines of the plot of each tensor's error relative to the tolerance of `group`.

    There is one for each provider, correct emulation or fault. The list is empty if `group` has no tolerance.
    """
    return [
        Lane(
            format_lane_label(kind, name),
            kind.must_pass,
            get_lane_colour(kind, name),
            sorted({ratio_to_x(ratio) for ratio in ratios.tolist()}),
        )
        for kind, name, ratios in (() if group.no_tolerance_reason else group.compute_separation())
    ]


def make_block_anchor(op: str, dtype: str) -> str:
    """Return the HTML id of the block for `op` and `dtype`."""
    return "limit-" + re.sub(r"[^A-Za-z0-9]+", "_", op) + f"-{dtype}"


def build_tolerance_blocks(
    table: ToleranceTable, render_rows: Callable[[Sequence[RowEvidence]], str]
) -> list[ToleranceBlock]:
    """Return a block for each op and dtype of `table`, whose rows `render_rows` converts to HTML.

    A row's anchor is its block's, two dots and a hash of its key, so a link finds it before it is decompressed. If
    `table` has more than `_MAX_UNCOMPRESSED_ROWS` rows, the HTML is gzip-compressed and base64-encoded.
    """
    rows, lines = defaultdict(list), defaultdict(list)
    for row, group in zip(table.typed_rows, table.groups, strict=True):
        key = repr([row.provider, row.precision, row.domain, row.size, *filter(None, [row.declare])])
        anchor = (
            f"{make_block_anchor(row.op, row.dtype)}..{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:6]}"
        )
        rows[row.op, row.dtype].append(RowEvidence(anchor, row, format_evidence(row), _build_lanes(group)))
    for line in list_overview_rows(table):
        lines[line.op, line.dtype].append(line)
    is_compressed = len(table) > _MAX_UNCOMPRESSED_ROWS

    def build_block(op: str, dtype: str) -> ToleranceBlock:
        """Return the block of `op` and `dtype`, with its rows rendered as HTML.

        Rows of the input domains that the overview shows come first, and those of extreme inputs last.
        """
        overview_domains = {line.domain for line in lines[op, dtype]}
        block_rows = sorted(
            rows[op, dtype],
            key=lambda evidence: (evidence.row.domain not in overview_domains, is_edge_domain(evidence.row.domain)),
        )
        html = render_rows(block_rows)
        if is_compressed:
            html = base64.b64encode(gzip.compress(html.encode(errors="replace"), 6, mtime=0)).decode()
        providers = list(dict.fromkeys(evidence_row.row.provider for evidence_row in block_rows))
        return ToleranceBlock(
            make_block_anchor(op, dtype), op, dtype, lines[op, dtype], providers, len(block_rows), html, is_compressed
        )

    return [build_block(*key) for key in lines]
