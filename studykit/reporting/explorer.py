"""A notebook widget to select a tolerance row, scale it, see false alarms and caught faults, and build a table."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import ipywidgets as widgets

from ..errors import InputError
from ..file_writer import expand_user_path, find_unused_path
from ..tolerances.exports.registry import get_suffix, list_formats
from ..tolerances.overview_rows import select_overview_lines
from ..tolerances.table import ToleranceTable
from .explanation_text import format_count
from .plots.separation import render_separation_png
from .tables import escape_html, format_cell, render_html_table

_KEY_COLUMNS = ("op", "dtype", "provider", "precision", "domain", "size", "algorithm")
_FORMAT_FROM_SUFFIX = "from the file's suffix"
_WIDE_LAYOUT = {"width": "100%", "max_width": "720px"}
_WRAPPING_LAYOUT = {"flex_flow": "row wrap"}
RowKey = tuple[str, ...]


TableType = TypeVar("TableType", bound=ToleranceTable)


class Explorer(widgets.VBox, Generic[TableType]):
    """A widget for scaling tolerances and exporting the chosen ones.

    `chosen` is the one-row table that it shows, and `built` the table of the rows that were added. Its controls
    are `pickers`, `slider`, `add`, `add_all`, `remove`, `path`, `format` and `button`.
    """

    def __init__(self, table: TableType, path: str, export: Callable[[TableType, Path, str | None], list[str]]) -> None:
        """Build the controls for `table`, with `path` as the initial export path.

        `export(table, path, format)` writes a table and returns its notes; a format of None follows from the suffix.
        Raises `InputError` if no row has a tolerance.
        """
        if all(group.no_tolerance_reason for group in table.groups):
            raise InputError("there is no tolerance row to explore")
        self.table, self._is_updating = table.select(no_limit=""), False
        # Built from the whole table, since rows without a tolerance help to identify the default domain
        self._overview_rows = [table.typed_rows[line.index] for line in select_overview_lines(table.typed_rows)]
        self._last_key_by_op: dict[str, RowKey] = {}
        self._current_op = ""
        self._write_export = export
        self._scale_factors: dict[RowKey, float] = {}  # the slider value of each row
        self._added_rows: dict[RowKey, TableType] = {}
        self.pickers = {key: widgets.Dropdown(description=key) for key in _KEY_COLUMNS}
        self.slider = widgets.FloatLogSlider(
            1, base=10, min=-2, max=4, step=0.1, description="× tolerance", readout_format=".2g", layout=_WIDE_LAYOUT
        )
        self.add, self.add_all, self.remove, self.button = (
            widgets.Button(description=text, layout={"width": "auto"})
            for text in ("Add to the table", "Add every op's fitted tolerance", "Take out of the table", "Export")
        )
        self.path = widgets.Text(path, description="file")
        self.format = widgets.Dropdown(options=[_FORMAT_FROM_SUFFIX, *list_formats()], description="format")
        self.readout = widgets.HTML()
        self.listing = widgets.HTML(layout={"overflow": "auto"})
        self.status = widgets.HTML()
        self.figure = widgets.Image(format="png", layout=_WIDE_LAYOUT)
        self._connect_handlers()
        super().__init__(
            [
                widgets.HBox(list(self.pickers.values()), layout=_WRAPPING_LAYOUT),
                self.slider,
                self.readout,
                self.figure,
                widgets.HBox([self.add, self.remove, self.add_all], layout=_WRAPPING_LAYOUT),
                self.listing,
                widgets.HBox([self.path, self.format, self.button], layout=_WRAPPING_LAYOUT),
                self.status,
            ]
        )
        self._update_selection()

    def _connect_handlers(self) -> None:
        """Register the event handlers of all controls."""
        for picker in self.pickers.values():
            picker.observe(self._update_selection, "value")
        self.slider.observe(self._handle_slider_change, "value")
        for control in self.path, self.format:
            control.observe(self._refresh_table, "value")
        self.format.observe(self._update_path_suffix, "value")
        self.add.on_click(self._add_selected_row)
        self.add_all.on_click(self._add_overview_rows)
        self.remove.on_click(self._remove_selected_row)
        self.button.on_click(self._export_table)

    def __repr__(self) -> str:
        """Return a placeholder sentence for front ends that cannot display widgets."""
        return "The explorer shows in JupyterLab, with a live kernel."

    @property
    def built(self) -> TableType:
        """The table of the rows that were added; if there are none, the row that is shown."""
        return self.table.joined(list(self._added_rows.values())) if self._added_rows else self.chosen

    @property
    def _selected_key(self) -> RowKey:
        """The current value of each picker, in the order of `_KEY_COLUMNS`."""
        return tuple(picker.value for picker in self.pickers.values())

    def _update_selection(self, _: Any = None) -> None:
        """Restrict each picker to the values that the preceding pickers allow, and display the selected row.

        For a newly selected op, the other pickers take the values last chosen for it, or else those of its line in the
        tolerance overview. The slider takes the row's stored factor. Does nothing while an update is in progress.
        """
        if self._is_updating:
            return
        self._is_updating, self._selected_row = True, self.table
        requested_values = dict(zip(_KEY_COLUMNS, self._selected_key, strict=True))
        requested_values["op"] = requested_values["op"] or self.table.typed_rows[0].op
        if requested_values["op"] != self._current_op:
            self._current_op = requested_values["op"]
            requested_values = dict(
                zip(_KEY_COLUMNS, self._last_key_by_op.get(self._current_op, (self._current_op,)), strict=False)
            )
        overview_rows = self._overview_rows
        for key, picker in self.pickers.items():
            picker.options = options = list(dict.fromkeys(row.get_column(key) for row in self._selected_row.typed_rows))
            choices = requested_values.get(key), *(row.get_column(key) for row in overview_rows), options[0]
            picker.value = next(choice for choice in choices if choice in options)
            overview_rows = [row for row in overview_rows if row.get_column(key) == picker.value]
            self._selected_row = self._selected_row.select(**{key: picker.value})
        self._last_key_by_op[self._current_op] = self._selected_key
        self.slider.value = self._scale_factors.get(self._selected_key, 1)
        self._is_updating = False
        self._refresh_display()

    def _handle_slider_change(self, _: Any) -> None:
        """Store the slider's scale factor for the selected row, and redraw; do nothing during a selection update."""
        if not self._is_updating:
            self._scale_factors[self._selected_key] = self.slider.value
            self._refresh_display()

    def _refresh_display(self) -> None:
        """Scale the selected row by the slider's factor, and update the readout, the plot and the table.

        The scaled row becomes `chosen`, and replaces its entry among the added rows if it has one.
        """
        self.chosen = self._selected_row.scaled(round(self.slider.value, 6))
        if self._selected_key in self._added_rows:
            self._added_rows[self._selected_key] = self.chosen
        self.readout.value = _render_readout(self.chosen)
        self.figure.value = render_separation_png(self.chosen)
        self._refresh_table()

    def _refresh_table(self, _: Any = None) -> None:
        """Update the list of added rows and the buttons, and clear the status of the last export, which is now stale."""
        rows = [
            added_table.typed_rows[0].to_dict()
            | {"set": "by hand" if added_table.groups[0].manual_tolerance else "fitted"}
            for added_table in self._added_rows.values()
        ]
        self.listing.value = (
            render_html_table(rows, (*_KEY_COLUMNS, "ulp", "atol", "rtol", "rms", "set"), len(rows)) if rows else ""
        )
        is_added = self._selected_key in self._added_rows
        self.add.disabled = is_added
        self.remove.disabled = not is_added
        self.button.description = (
            f"Export the table ({format_count(len(rows), 'row')})" if rows else "Export this tolerance"
        )
        self.status.value = ""

    def _update_path_suffix(self, _: Any) -> None:
        """Change the suffix of the export path to that of the selected format, if one is selected."""
        if self.format.value != _FORMAT_FROM_SUFFIX:
            self.path.value = os.path.splitext(self.path.value.strip())[0] + get_suffix(self.format.value)

    def _add_selected_row(self, _: Any) -> None:
        """Add the displayed row to the table that is being built."""
        self._added_rows[self._selected_key] = self.chosen
        self._refresh_table()

    def _add_overview_rows(self, _: Any) -> None:
        """Add the row behind each line of the tolerance overview to the table that is being built.

        An op and dtype that has a row there is left alone, since an export would merge the two. A row that was scaled
        with the slider is added with its factor.
        """
        chosen_ops = {key[:2] for key in self._added_rows}
        for row in self._overview_rows:
            if row.no_limit or (row.op, row.dtype) in chosen_ops:
                continue
            key = tuple(row.get_column(name) for name in _KEY_COLUMNS)
            selection = self.table.select(**dict(zip(_KEY_COLUMNS, key, strict=True)))
            self._added_rows[key] = (
                selection.scaled(self._scale_factors[key]) if key in self._scale_factors else selection
            )
        self._refresh_table()

    def _remove_selected_row(self, _: Any) -> None:
        """Remove the displayed row from the table that is being built."""
        self._added_rows.pop(self._selected_key, None)
        self._refresh_table()

    def _export_table(self, _: Any = None) -> None:
        """Export `built` to an unused path based on the entered one, and show the outcome in the status line.

        A `ValueError`, `OSError` or `RuntimeError` is shown there instead of being raised.
        """
        try:
            path = expand_user_path(self.path.value.strip())
            if not path.name:
                raise InputError("name a file")
            path = find_unused_path(path, lambda candidate: candidate.exists())  # so that no export replaces another
            export_format = None if self.format.value == _FORMAT_FROM_SUFFIX else self.format.value
            notes = [f"Wrote {path}.", *self._write_export(self.built, path, export_format)]
        except (ValueError, OSError, RuntimeError) as error:
            notes = [f"Nothing was written: {error}."]
        self.status.value = escape_html(" ".join(notes))


def _render_readout(table: ToleranceTable) -> str:
    """Return HTML on the one-row `table`: its tolerance, the correct tensors it rejects, and the faults it catches."""
    (group,), (row,) = table.groups, table.typed_rows
    if row.atol is None:
        tolerance_html = f"<b>No tolerance</b> will be saved, because {escape_html(row.no_limit)}."
    else:
        ulp_html = "no ULP tolerance holds" if row.ulp is None else f"or a ULP distance of <b>{row.ulp:,}</b>"
        tolerance_html = f"atol <b>{format_cell(row.atol)}</b>, rtol <b>{format_cell(row.rtol)}</b>; {ulp_html}."
        tolerance_html += f" The relative RMS error is at most <b>{format_cell(row.rms)}</b>." if row.rms else ""
    caught_faults = group.find_caught_faults(group.tolerance)
    missed_faults = sorted(group.fault_tensors.keys() - caught_faults)
    parts = [
        tolerance_html,
        f"False alarms: <b>{group.rejected_correct_count} of {len(group.correct_tensors)}</b> correct tensors.",
        f"Faults caught: <b>{len(caught_faults)} of {len(group.fault_tensors)}</b>.",
        f"Missed: {escape_html(', '.join(missed_faults))}." if missed_faults else "",
        "This tolerance is set by hand, so it has no held-out evidence." if group.manual_tolerance else "",
    ]
    return f'<p style="line-height:1.5;max-width:720px">{" ".join(filter(None, parts))}</p>'
