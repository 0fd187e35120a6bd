"""Run a study, locally or on a cluster, into a directory from which it can be resumed."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..errors import format_name_list
from ..execution.progress import make_progress_bar
from ..execution.runner import Runner, create_labelled_providers
from ..file_writer import check_output_directory, expand_user_path
from ..generators.study import Study
from ..generators.study_cases import StudyCaseGenerator
from ..providers import DEFAULT_PROVIDERS, survey_providers
from ..reporting.cause_text import format_cause
from ..reporting.explanation_text import format_count
from ..reporting.tables import Table
from ..reproduce.case_loader import store_failing_cases
from ..reproduce.confirm import confirm_findings
from ..results import resume, schema
from ..results.provenance import Provenance, deduplicate_provenances
from ..results.serialization import records_to_table
from ..results.store import ResultStore, StoredResults
from .facades.results import Results
from .fallback import load_stored_rows
from .write_reports import refresh_reports


def run(
    study: Study | str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    *,
    scheduler: Any = None,
    fallback: str | PathLike[str] | None = None,
) -> Results:
    """Run a study.

    If `out` has a tolerance table or a report, they are rewritten.

    Args:
        study: A `Study`, or the path of a study file. By default the built-in study.
        out: A result directory. Rows are stored there as they are produced, and valid stored rows are reused.
        scheduler: The address of a Dask scheduler, or a `Client`. By default the study runs locally.
        fallback: A result directory whose rows are used for providers that cannot run here; the results' notes
            then say so.

    Returns:
        The results of the study.

    Raises:
        InputError: If the study is invalid, or `out` holds incompatible results.
    """
    if not isinstance(study, Study):
        study = Study.read(study) if study else Study()
    output_directory = expand_user_path(out) if out else None
    study_outcome = run_study(study, output_directory, scheduler, fallback)
    if output_directory:
        refresh_reports(output_directory, study_outcome.directory_results)
    return study_outcome.results


@dataclass(frozen=True)
class StudyOutcome:
    """The results of a finished study, and those of its whole output directory."""

    results: Results  # the study's own rows
    directory_results: Results  # all that its directory now holds


@dataclass
class _PartialResults:
    """The result tables and the notes that a running study has produced so far."""

    tables: list[pa.Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def run_study(study: Study, output_directory: Path | None, scheduler: Any = None, fallback: Any = None) -> StudyOutcome:
    """Run `study`, confirm its findings in new processes, and return its results and those of its directory.

    Unless `output_directory` is None, its valid rows are reused, and the new rows and the failing cases are stored
    there. `scheduler` and `fallback` are as for `run`. Unavailable providers are skipped if `fallback` is given or
    `study` names no providers.
    """
    case_generator = StudyCaseGenerator(study)
    provider_specs = study.providers or DEFAULT_PROVIDERS
    partial_results = _PartialResults()
    check_output_directory(output_directory)
    with ExitStack() as stack:
        progress_bar = stack.enter_context(make_progress_bar(len(case_generator)))
        runner = stack.enter_context(
            open_runner(provider_specs, scheduler, skip_unavailable=bool(fallback) or not study.providers)
        )
        platforms = runner.get_platforms()
        provenance = Provenance(
            study=study.dump_definition(),
            providers=list(platforms),
            missing=runner.unavailable_providers,
            finished=False,
        )
        store = stack.enter_context(ResultStore(output_directory)) if output_directory else None
        resume_plan = _prepare_resume(store, study, case_generator, provenance, platforms) if store else None
        if resume_plan:
            partial_results.tables.append(resume_plan.reused_rows)
            partial_results.notes += _describe_reuse(resume_plan)
        for records in runner.measure_cases(
            case_generator, resume_plan.completed_keys if resume_plan else (), report_progress=progress_bar.update
        ):
            if records:
                partial_results.tables.append(records_to_table(records, format_cause))
                if store:
                    store.append_rows(partial_results.tables[-1], provenance)
        table = schema.concatenate_tables(partial_results.tables)
        if scheduler is not None or (resume_plan and len(resume_plan.reused_rows)):  # evidence may have been made twice
            table = schema.drop_duplicate_rows(table)
        progress_bar.set_description("Confirming findings", refresh=False)
        table = confirm_findings(table, runner)
        provenance = provenance.model_copy(update={"finished": True})
        if store and resume_plan:
            merged_table = schema.concatenate_tables([resume_plan.unrelated_rows, table])
            provenances = deduplicate_provenances([*store.contents.provenances, provenance])
            provenances = resume.update_finished_flags(provenances, merged_table, platforms)
            store.replace_contents(StoredResults(merged_table, provenances))
    if fallback and runner.unavailable_providers:
        fallback_results, notes = load_stored_rows(
            fallback, provider=list(runner.unavailable_providers), case=list(case_generator.iterate_case_names())
        )
        table = schema.drop_duplicate_rows(schema.concatenate_tables([table, fallback_results.table]))
        partial_results.notes += notes
    if undefined_combinations := case_generator.list_undefined_combinations():
        partial_results.notes.append(
            f"There is no case of {format_name_list(undefined_combinations)}: the op does not take that type."
        )
    directories = [output_directory] if output_directory else []
    results = Results(
        table,
        [provenance],
        notes=partial_results.notes,
        providers=create_labelled_providers(provider_specs),
        directories=directories,
    )
    if output_directory:
        store_failing_cases(results, output_directory)
    if store and resume_plan and len(resume_plan.unrelated_rows):
        return StudyOutcome(results, Results(store.contents.table, store.contents.provenances, directories=directories))
    return StudyOutcome(results, results)


def _prepare_resume(
    store: ResultStore,
    study: Study,
    case_generator: StudyCaseGenerator,
    provenance: Provenance,
    platforms: resume.PlatformsByLabel,
) -> resume.ResumePlan:
    """Return the plan for resuming `study` in `store`, after removing the stored rows that are no longer valid.

    They are removed first so that an interruption leaves none. Raises `InputError` if `store` is incompatible.
    """
    resume.check_compatible(store.directory, store.contents, study, platforms)
    resume_plan = resume.plan_resume(store.contents, case_generator, provenance, platforms)
    if len(resume_plan.reused_rows) + len(resume_plan.unrelated_rows) < len(store.contents.table):
        other_provenances = [
            stored_provenance
            for stored_provenance in store.contents.provenances
            if (stored_provenance.study, stored_provenance.providers) != (provenance.study, provenance.providers)
        ]
        valid_rows = schema.concatenate_tables([resume_plan.unrelated_rows, resume_plan.reused_rows])
        store.replace_contents(StoredResults(valid_rows, [*other_provenances, provenance]))
    return resume_plan


def _describe_reuse(resume_plan: resume.ResumePlan) -> list[str]:
    """Return sentences on how many stored rows `resume_plan` reuses, recomputes, and leaves stale."""
    notes = []
    if resume_plan.completed_keys or resume_plan.replaced_count:
        reused_text = format_count(len(resume_plan.completed_keys), "row")
        replaced_text = f"{resume_plan.replaced_count:,}"
        notes.append(f"Reused {reused_text} from the directory, and made {replaced_text} of its rows again.")
    if resume_plan.stale_count:
        notes.append(
            f"The directory also has {format_count(resume_plan.stale_count, 'row')} of other cases from an earlier build."
        )
    return notes


def open_runner(providers: Sequence[Any], scheduler: Any, skip_unavailable: bool = False) -> Any:
    """Return a runner for `providers`: local if `scheduler` is None, otherwise on that Dask scheduler.

    If `skip_unavailable` is true, providers that cannot start are skipped.
    """
    if scheduler is None:
        return Runner(providers, skip_unavailable)
    from ..execution.dask_runner import DaskRunner

    return DaskRunner(providers, scheduler, skip_unavailable)


def usable_providers() -> Table:
    """List the known providers, and whether each can run here.

    Returns:
        A table with a row per provider: its release and device if it is available, or else what is missing.
    """
    rows = [row | {"detail": row["missing"] or f"{row['release']}; {row['device']}"} for row in survey_providers()]
    return Table(rows, ("name", "available", "detail"))
