"""`Results`: the rows of a run, with access to its findings, tolerances, reproducers and report."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

import onnx
import pyarrow as pa

from ...case import Case
from ...errors import InputError
from ...file_writer import expand_user_path, find_unused_path
from ...log import LOGGER
from ...providers import Provider
from ...providers.spec import shorten_paths
from ...reporting import bisect, finding_text, layers, model_outputs, summaries, verdict_counts, wpt
from ...reporting.cause_text import format_cause
from ...reporting.summaries import RowView
from ...reporting.tables import SummaryPart, Table, escape_html
from ...reproduce import case_loader
from ...reproduce.case_loader import CaseLoader, CaseSource
from ...reproduce.reproducer_runner import ReproductionStatus
from ...results import store
from ...results.kind import ResultKind
from ...results.provenance import Provenance
from ...results.record import EmulationSample, Record
from ...results.redaction import redact_user_values
from ...results.row import ResultRow
from ...results.serialization import records_to_table
from ...results.table import ResultTable
from ...verdicts import FAILING
from .. import layer_exports, save_reproducer
from ..write_reports import refresh_reports

if TYPE_CHECKING:
    from .tolerances import Tolerances


class Results(CaseLoader):
    """The results of a run: a row for each case and provider. docs/results.md describes the columns."""

    converted_model: onnx.ModelProto | None = None  # the converted model that was made for a target

    def __init__(
        self,
        table: pa.Table,
        provenances: Sequence[Provenance] = (),
        source: CaseSource | None = None,
        notes: Sequence[str] = (),
        providers: Iterable[Provider] = (),
        directories: Sequence[Path] = (),
        kind: ResultKind = ResultKind.STUDY,
    ) -> None:
        """Wrap the result `table`.

        Args:
            table: The rows, as an Arrow table.
            provenances: Descriptions of the runs that produced the rows.
            source: The source from which the rows' cases can be loaded again.
            notes: Messages of the command that produced the rows.
            providers: The providers that ran, which may hold paths and live code.
            directories: The result directories in which the rows are stored.
            kind: The command that produced the rows.
        """
        super().__init__(table, provenances, source, providers, directories)
        self.kind, self._notes = kind, list(notes)

    @classmethod
    def from_records(
        cls,
        kind: ResultKind,
        records: Iterable[Record | EmulationSample],
        source: CaseSource | None = None,
        notes: Sequence[str] = (),
        providers: Iterable[Provider] = (),
    ) -> Self:
        """Build results from the runner's `records`; the other parameters are those of the constructor."""
        return cls(records_to_table(records, format_cause), (), source, notes, providers, kind=kind)

    @property
    def notes(self) -> list[str]:
        """Caveats about the run, followed by the notes of the command that produced the rows."""
        return verdict_counts.list_notes(self)

    @property
    def problems(self) -> list[str]:
        """Sentences on failures that no verdict shows, such as an accuracy target that is not met."""
        return summaries.list_problems(self)

    @property
    def clean(self) -> bool:
        """Whether the run finished, there are rows, all are `rounding`, and there is no other problem.

        A WPT report without failures is clean although it has no rows. Layers with empty outputs are ignored.
        """
        if self.kind is ResultKind.PASSING_WPT_REPORT:
            return True
        if self.kind is ResultKind.LAYERS:
            return layers.is_clean(self)
        return super().clean and not self.problems

    def headline(self) -> str:
        """Return a sentence or two on how many results were judged, flagged and not judged."""
        return summaries.format_headline(self)

    def answer(self) -> str:
        """Return a few sentences: how much was judged, and what was found on each provider."""
        return summaries.format_answer(self)

    def focus(self, op: str | None = None, dtype: str | None = None, domain: str | None = None) -> Self:
        """Select the rows of one op, dtype and input domain, for plotting.

        Args:
            op: The op. By default the first with any error.
            dtype: The dtype. By default the first with any error among that op's rows.
            domain: The input domain. By default the first with any error among the remaining rows.

        Returns:
            Results of the same kind.

        Raises:
            InputError: If no row matches.
        """
        selection = self
        for column, value in ("op", op), ("dtype", dtype), ("domain", domain):
            rows = selection.columns(column, "elements", "max_ulp")
            selection.require_rows()
            default_value = getattr(max(rows, key=lambda row: (bool(row.max_ulp), bool(row.elements))), column)
            selection = selection.select(**{column: default_value if value is None else value})
        selection.require_rows()
        return selection

    def verdict(self, case: str | None = None, provider: str | None = None) -> RowView:
        """Get one result row. If several match, it is the one furthest over its budget.

        Rows that are not `rounding` take precedence.

        Args:
            case: The name of the case. By default any.
            provider: The label of the provider. By default any.

        Returns:
            The row, as a dictionary that includes its summaries.

        Raises:
            InputError: If no row matches.
        """
        return RowView(self.find_worst_row(case, provider).to_dict())

    def counts(self) -> Table:
        """Return a table with a row per provider: how many cases got each verdict, and its release and device."""
        return verdict_counts.build_verdict_count_table(self)

    def findings(self) -> Table:
        """Return a table with a row for each root cause, most severe first. `save_case` accepts its `id`.

        Findings that did not recur in a new process are omitted.
        """
        return Table(finding_text.add_save_commands(self.finding_rows, self.directories), finding_text.COLUMNS)

    def tolerances(self) -> "Tolerances":
        """Return the tolerance table fitted to these rows. It is computed once."""
        return self._fitted_tolerances

    @cached_property
    def _fitted_tolerances(self) -> "Tolerances":
        """The tolerance table, fitted after the values of a user's own tensors are redacted."""
        from ...tolerances.table import get_fitted_table  # slow to import, and a check never needs it
        from .tolerances import Tolerances

        table = get_fitted_table(self)
        return Tolerances(table.typed_rows, table.groups, table.findings, table.finished)

    def save(self, folder: str | PathLike[str]) -> None:
        """Add these rows to a result directory, from which `load` reads them.

        Earlier rows of the same measurements are replaced, and the values of a user's own tensors are redacted from the
        rows. Failing cases may be stored too, which can add notes; `directories` is set if it was empty. The
        directory's tolerance table and report, if it has them, are rewritten.

        Args:
            folder: The result directory. It is created if needed.

        Raises:
            InputError: If another run is writing to the directory.
        """
        directory = expand_user_path(folder)
        provenances = self.provenances
        # A study's notes apply only to this run of it, so they are not stored.
        if self._notes and not any(provenance.study for provenance in provenances):
            provenances = [*provenances, Provenance(notes=list(map(shorten_paths, self._notes)))]
        contents = store.save_results(directory, store.StoredResults(redact_user_values(self.table), provenances))
        self._notes += [note for note in case_loader.store_failing_cases(self, directory) if note not in self._notes]
        self.directories = self.directories or [directory]
        refresh_reports(directory, ResultTable(contents.table, contents.provenances, directories=[directory]))

    def case(self, name: str, provider: str | None = None) -> Case:
        """Load or regenerate the graph and the inputs of a row.

        Args:
            name: The name of the case.
            provider: The label of the provider. By default any.

        Returns:
            The case.

        Raises:
            InputError: If no row matches, or its case cannot be loaded.
        """
        return case_loader.load_case(self, self.find_worst_row(name, provider))

    def save_case(
        self, name: str, folder: str | PathLike[str], provider: str | None = None, *, shrink: bool = True
    ) -> Path:
        """Write a reproducer for a finding or a case.

        Args:
            name: The id of a finding, or the name of a case.
            folder: The directory to write. It must be absent or empty.
            provider: The provider, if the case ran on several. By default the one on which it fails worst.
            shrink: Whether to shrink a failing case first.

        Returns:
            The directory of the reproducer.

        Raises:
            InputError: If the name is unknown, `folder` is not empty, or the failure does not recur in a new process.
        """
        outcome = save_reproducer.save_named_reproducer(self, name, expand_user_path(folder), provider, shrink)
        if outcome.directory is None:
            raise InputError(outcome.format_message())
        return outcome.directory

    def save_flagged(self, folder: str | PathLike[str]) -> list[Path]:
        """Write a reproducer for each failing row, without shrinking, and log which ones do not reproduce.

        Nothing is written for a case that cannot be loaded, or whose failure does not recur.

        Args:
            folder: The directory in which a numbered subdirectory is created for each reproducer.

        Returns:
            The subdirectories that were written.
        """

        def make_reproducer_path(number: int, row: ResultRow) -> Path:
            """Return a path in `folder` that does not exist yet, named after `number` and the case of `row`."""
            return find_unused_path(
                expand_user_path(folder) / f"{number}_{save_reproducer.make_directory_name(row.case)}", Path.exists
            )

        failing_rows = [row for row in self.summary_rows if row.verdict in FAILING]
        directory_by_index = {
            row.row_index: make_reproducer_path(number, row) for number, row in enumerate(failing_rows, 1)
        }
        outcomes = save_reproducer.save_row_reproducers(self, failing_rows, directory_by_index)
        for outcome in (outcome for outcome in outcomes if not outcome.is_reproduced):
            LOGGER.info(outcome.format_message())
        return [outcome.directory for outcome in outcomes if outcome.directory]

    def build_summary(self) -> list[SummaryPart]:
        """Return the sentences and tables that a terminal, a notebook and the report show for these rows."""
        return summaries.build_summary(self)

    def __repr__(self) -> str:
        """Return the summary as text."""
        return "\n".join(part if isinstance(part, str) else repr(part) for part in self.build_summary() if part)

    def _repr_html_(self) -> str:
        """Return the summary as HTML, for Jupyter."""
        parts = (part for part in self.build_summary() if part)
        return "".join(f"<p>{escape_html(part)}</p>" if isinstance(part, str) else part._repr_html_() for part in parts)

    def _require_kind(self, member_name: str, required_call: str, *kinds: ResultKind) -> None:
        """Raise `InputError`, saying that `member_name` needs `required_call`, unless `kind` is one of `kinds`."""
        if self.kind not in kinds:
            raise InputError(f"{member_name} needs the results of {required_call}")

    def _require_layers(self, member_name: str) -> None:
        """Raise `InputError`, naming `member_name`, unless these are the results of a model's layers."""
        self._require_kind(member_name, "check(..., layers=True)", ResultKind.LAYERS)

    def _require_wpt(self, member_name: str) -> None:
        """Raise `InputError`, naming `member_name`, unless these are the results of WPT's subtests."""
        self._require_kind(member_name, "wpt or triage", ResultKind.WPT, ResultKind.PASSING_WPT_REPORT)

    def listed(self) -> Table:
        """List the rows of a `check`.

        Returns:
            A table of every row; of more than 50, only those that are not `rounding`.

        Raises:
            InputError: If these are not the results of `check`.
        """
        self._require_kind("listed()", "check", ResultKind.CHECK)
        return model_outputs.build_row_table(self)

    @property
    def target_met(self) -> bool:
        """Whether the converted model's error is within the `target` of `check`, and none of its outputs is `wrong`.

        It is False without a target. Raises `InputError` if these are not the results of `check(..., layers=True)`.
        """
        self._require_layers("target_met")
        return layers.is_target_met(self)

    def converted(self) -> onnx.ModelProto:
        """Get the float16 model that meets the `target` of `check`.

        Returns:
            The model. Its inputs and outputs keep their dtypes.

        Raises:
            InputError: If `check` was given no target, or the target is not met.
        """
        self._require_layers("converted()")
        if self.converted_model is None or not self.target_met:
            raise InputError("there is a converted model only where a target was given, and is met")
        return self.converted_model

    def block_list(self) -> list[str]:
        """List the nodes to keep in float32.

        Returns:
            Their names in graph order: the `node_block_list` of onnxruntime's float16 converter.

        Raises:
            InputError: If the layers were not replayed in float16, the target is not met, or such a node has no name.
        """
        self._require_layers("block_list()")
        return layer_exports.build_block_list(self)

    def study(self) -> str:
        """Generate a study of the model's ops, shapes and value ranges.

        Returns:
            The text of a study file.

        Raises:
            InputError: If these are not the results of `check(..., layers=True)`, if they were loaded from a
                directory, which does not store value ranges, or if the model has no float op with a grid.
        """
        self._require_layers("study()")
        return layer_exports.format_study(self)

    def categories(self) -> Table:
        """Count the failing WPT subtests.

        Returns:
            A table with a row for each provider and failure category.

        Raises:
            InputError: If these are not the results of `wpt` or `triage`.
        """
        self._require_wpt("categories()")
        return wpt.build_category_table(self)

    def markdown(self) -> str:
        """Render the WPT subtests as a Markdown report.

        Returns:
            The text of the report, which `triage` can read.

        Raises:
            InputError: If these are not the results of `wpt` or `triage`, or are of several providers.
        """
        self._require_wpt("markdown()")
        return wpt.format_markdown(self)

    def wptreport(self) -> str:
        """Render the WPT subtests in the format of WPT's runner.

        Returns:
            The text of a wptreport.json.

        Raises:
            InputError: If these are not the results of `wpt` or `triage`, or are of several providers.
        """
        self._require_wpt("wptreport()")
        return wpt.format_wptreport(self)

    def changes(self) -> Table:
        """List the changes of verdict that `bisect` found.

        Returns:
            A table with the releases `from` and `to` and the verdicts `was` and `is` of each change.

        Raises:
            InputError: If these are not the results of `bisect`.
        """
        self._require_kind("changes()", "bisect", ResultKind.BISECT)
        return Table(bisect.list_changes(self), ("from", "to", "was", "is"))

    @property
    def reproduces(self) -> bool:
        """Whether `shrink` wrote a reproducer that showed the failure in a fresh process.

        Raises `InputError` if these are not the results of `shrink`.
        """
        self._require_kind("reproduces", "shrink", ResultKind.SHRINK)
        return self.has("reproducer") and self.values("reproducer") == [ReproductionStatus.REPRODUCED.value]
