"""Render a tolerance table in an export format, and write it to files."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ...errors import InputError, format_name_list, read_text_verbatim
from ...file_writer import check_output_paths, expand_user_path, write_atomically, write_output
from ...results.provenance import UNFINISHED_WARNING
from ...results.schema import Row
from .. import overview_rows, serialization
from ..columns import build_json_schema
from ..grouping import ToleranceGroup
from ..row import ToleranceRow
from ..table import ToleranceTable
from . import overrides, qdq, validation
from .registry import PER_TEST_EXPORTERS, get_writer, infer_format_from_suffix, list_formats, resolve_format_name
from .series import RenderedExport, ToleranceSeries, build_series


@dataclass(frozen=True)
class TableExporter:
    """The exports of `table`. `format_markdown` takes the table, and whether to add each row's evidence."""

    table: ToleranceTable
    format_json: Callable[[Sequence[Row]], str]
    format_markdown: Callable[[ToleranceTable, bool], str]

    def render(self, format: str, detail: bool = False, *, partial: bool = False) -> tuple[str, list[str]]:
        """Return (the text of `table` in `format`, warnings and notes for the user).

        `detail` adds each row's evidence to Markdown. An unfinished study raises `InputError` unless `partial` is true.
        """
        caveats = self._list_caveats(partial)
        text, notes = self._render_format(resolve_format_name(format), detail)
        return text, caveats + notes

    def _list_caveats(self, partial: bool) -> list[str]:
        """Return warnings on an unfinished study and on ops without emulation evidence.

        Raises `InputError` if the study is unfinished and `partial` is false.
        """
        if not self.table.finished and not partial:
            raise InputError("a study is unfinished, or has rows of an earlier build; run it again, or give --partial")
        _, groups = self._select_overview_rows()
        ops_without_evidence = {
            group.op
            for group in groups
            if group.is_portable
            and not (group.emulated_rows or group.injected_faults.names or group.no_tolerance_reason)
        }
        caveats = [] if self.table.finished else [UNFINISHED_WARNING]
        if ops_without_evidence:
            caveats.append(
                f"Rows of {format_name_list(sorted(ops_without_evidence))} have no emulations as evidence, so other providers may fail their tolerances."
            )
        return caveats

    def _render_format(self, format: str, detail: bool) -> tuple[str, list[str]]:
        """Return (text, notes) for the resolved format name `format`; `detail` adds each row's evidence to Markdown."""
        rows = self.table.typed_rows
        table_formatters: dict[str, Callable[[], str]] = {
            "csv": lambda: serialization.to_csv(rows),
            "json": lambda: self.format_json([row.to_dict() for row in rows]) + "\n",
            "schema": lambda: json.dumps(build_json_schema(), indent=2) + "\n",
            "markdown": lambda: self.format_markdown(self.table, detail),
            "qdq": lambda: qdq.render_qdq_tolerances(rows),
        }
        if format in table_formatters:
            return table_formatters[format](), []
        return self._validate_export(get_writer(format)(self._build_overview_series()))

    def _build_overview_series(self) -> list[ToleranceSeries]:
        """Return the rows of `_select_overview_rows` as one series per op and dtype; raise `InputError` if none."""
        rows, _ = self._select_overview_rows()
        if not (all_series := build_series(rows)):
            reason = next((f"no tolerance, because {row.no_limit}" for row in rows if row.no_limit), "no rows")
            raise InputError(f"there is nothing to export: the table has {reason}")
        return all_series

    def _validate_export(self, export: RenderedExport) -> tuple[str, list[str]]:
        """Return the text of `export`, and its notes followed by those from validating it on the overview rows."""
        validation_notes = validation.validate_export(export, *self._select_overview_rows())
        return export.text, export.notes + validation_notes + self._describe_unselected_rows()

    def _describe_unselected_rows(self) -> list[str]:
        """Return notes on the rows of `table` that an export for a test suite leaves out or merges."""
        return validation.describe_unselected_rows(self.table.typed_rows, self._select_overview_rows()[0])

    def export(
        self,
        path: str | PathLike[str],
        format: str | None = None,
        detail: bool = False,
        *,
        force: bool = False,
        partial: bool = False,
    ) -> list[str]:
        """Write `table` to `path` as `Tolerances.export` describes, and return the notes of the export.

        `format` defaults to that of the suffix; raise `InputError` if there is none. A per-test format writes one file
        per test if `path` is a directory or has no suffix, and an existing overrides file is merged in place. `force`
        permits overwriting a file that is not as studykit wrote it, or an invalid overrides file. `detail` and
        `partial` are as in `render`.
        """
        path = expand_user_path(path)
        if not (format := format or infer_format_from_suffix(path)):
            raise InputError(f"cannot tell the format of {path}; name one of {', '.join(list_formats())}")
        format, notes = resolve_format_name(format), self._list_caveats(partial)
        texts: dict[Path, str] = {}
        if format in PER_TEST_EXPORTERS and (path.is_dir() or not path.suffix):
            texts, export_notes = PER_TEST_EXPORTERS[format].render_test_files(path, self._build_overview_series())
            export_notes += self._describe_unselected_rows()
            check_output_paths(texts, force=force)
        elif format == "ort-overrides" and path.is_file():
            merged_text, export_notes = self._merge_overrides(path, force)
            write_atomically(path, merged_text.encode())  # it stays the user's file, so the kit keeps no record of it
        else:
            texts[path], export_notes = self._render_format(format, detail)
        for output_path, text in texts.items():
            write_output(output_path, text.encode(), force)
        return notes + export_notes

    def _merge_overrides(self, path: Path, force: bool) -> tuple[str, list[str]]:
        """Return (text, notes) for the overrides file at `path` with the tolerances of `table` merged in.

        An invalid file raises `InputError`, unless `force` is true: then its content is discarded.
        """
        all_series = self._build_overview_series()
        try:
            return self._validate_export(overrides.render_overrides(all_series, read_text_verbatim(path)))
        except InputError as error:
            if not force:
                raise InputError(f"{path}: {error}. Correct it, or name another file") from None
        return self._validate_export(overrides.render_overrides(all_series))

    def _select_overview_rows(self) -> tuple[list[ToleranceRow], list[ToleranceGroup]]:
        """Return (the rows that `select_overview_lines` selects for export to test suites, the results behind each).

        The second list is empty for a table that was loaded from a file.
        """
        indices = [line.index for line in overview_rows.select_overview_lines(self.table.typed_rows)]
        return [self.table.typed_rows[i] for i in indices], [self.table.groups[i] for i in indices if self.table.groups]
