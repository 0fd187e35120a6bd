"""The commands that generate cases and run them on providers."""

from pathlib import Path
from typing import Annotated

import typer

import studykit

from ..errors import InputError
from ..verdicts import FAILING, Verdict
from .ci_options import CiGate, ExpectOption, JunitOption, UpdateOption
from .common import (
    ForceOption,
    InputsOption,
    JsonOption,
    OpsOption,
    OutputDirectoryOption,
    PrecisionOption,
    ProvidersOption,
    SchedulerOption,
    check_output_paths,
    drop_unset_options,
    finish_command,
    print_stderr,
)


def run(
    study: Annotated[
        Path | None, typer.Argument(metavar="[STUDY.toml]", help="By default, the built-in study.")
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The result directory. Running into it again resumes.")
    ] = Path("results"),
    ops: OpsOption = None,
    dtypes: Annotated[str | None, typer.Option(metavar="A,B", help="The types.")] = None,
    providers: ProvidersOption = None,
    seed: Annotated[int | None, typer.Option(help="The seed of the inputs.")] = None,
    draws: Annotated[int | None, typer.Option(help="Tensors per main configuration and domain.")] = None,
    scheduler: SchedulerOption = None,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Exit 1 for a finding, an unsupported case, or an op or provider not judged."),
    ] = False,
    expect: ExpectOption = None,
    update: UpdateOption = False,
    junit: JunitOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Sweep ops across providers; write the results, a tolerance table and a report."""
    from ..reporting import verdict_counts
    from ..reporting.console import format_study_summary
    from ..workflows.study import run_study
    from ..workflows.write_reports import write_reports

    gate = CiGate(expect, update, junit, force, [study])
    study_config = studykit.Study.read(study) if study else studykit.Study()
    study_config = study_config.with_(
        ops=ops, dtypes=dtypes, providers=providers and ",".join(providers), seed=seed, draws=draws
    )
    study_run = run_study(study_config, out, scheduler)
    results = study_run.results
    file_messages = write_reports(out, study_run.directory_results, force)
    if as_json:
        print_stderr(*file_messages)
    is_gated = strict or expect is not None
    op_problems = verdict_counts.describe_unjudged_ops(results, study_config.list_named_ops())
    unsupported = verdict_counts.describe_unsupported_rows(results)
    has_problems = results.all_findings or results.find_unjudged_providers() or op_problems or unsupported
    is_success = results.judged > 0 and not (strict and has_problems)
    failing_verdicts = (*FAILING, Verdict.UNSUPPORTED) if is_gated else FAILING
    gate_result = gate.evaluate_results(results, failing_verdicts, is_success, op_problems if is_gated else ())
    footer_text = gate_result.text or "\n".join([*op_problems, *(unsupported if strict else ())])
    text = "\n\n".join([format_study_summary(results), "\n".join(file_messages)])
    finish_command(results, as_json, text=text, is_success=gate_result.is_success, footer=footer_text)


def exhaustive(
    op: Annotated[str, typer.Argument(help="A unary op.")],
    dtype: Annotated[str, typer.Option(metavar="D", help="float16, bfloat16 or float32.")] = "float16",
    provider: Annotated[str, typer.Option(metavar="P", help="The provider.")] = "cpu",
    low: Annotated[float | None, typer.Option(help="The smallest input to try.")] = None,
    high: Annotated[float | None, typer.Option(help="The largest input to try.")] = None,
    scheduler: SchedulerOption = None,
    out: OutputDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Try every input of a unary op, and give the true maximum error; exit 1 unless it is rounding."""
    from ..reporting.exhaustive import get_error_by_binade

    check_output_paths([], [], False, out)
    results = studykit.exhaustive(op, dtype, provider, low=low, high=high, scheduler=scheduler)
    if out:
        results.save(out)
    rows = [
        row | {"by_binade": [error._asdict() for error in get_error_by_binade(results.find_worst_row())]}
        for row in results.records()
    ]
    finish_command(rows, as_json, text=repr(results), is_success=results.clean)


def qdq(
    models: Annotated[
        list[Path] | None, typer.Argument(metavar="[FLOAT.onnx QDQ.onnx]", help="Your own pair of models.")
    ] = None,
    ops: OpsOption = None,
    provider: ProvidersOption = None,
    types: Annotated[str | None, typer.Option(metavar="A,B", help="uint8 (the default), int8 or uint16.")] = None,
    per_channel: Annotated[bool, typer.Option("--per-channel", help="Quantize weights per channel.")] = False,
    domain: Annotated[str | None, typer.Option(help="The input domain, instead of each op's default.")] = None,
    draws: Annotated[int | None, typer.Option(help="Tensors per configuration.")] = None,
    seed: Annotated[int | None, typer.Option(help="The seed of the inputs.")] = None,
    tolerance: Annotated[float | None, typer.Option(help="The QDQTolerance to pass; by default 0.004.")] = None,
    inputs: InputsOption = None,
    out: OutputDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare float on cpu, QDQ on cpu, and QDQ on a provider."""
    options = drop_unset_options(
        provider=provider, types=types, domain=domain, draws=draws, seed=seed, tolerance=tolerance
    )
    check_output_paths([], [], False, out)
    results = studykit.qdq(ops, per_channel=per_channel, models=models or (), inputs=inputs or (), **options)
    finish_command(results, as_json, out, is_success=results.clean)


def history(
    ops: OpsOption = None,
    provider: ProvidersOption = None,
    dtypes: Annotated[str | None, typer.Option(metavar="A,B", help="The types; by default float32.")] = None,
    out: OutputDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find results that depend on what ran before them; exit 1 if any does, or a provider gives none."""
    from ..results.extra_columns import Stability

    check_output_paths([], [], False, out)
    results = studykit.history(**drop_unset_options(ops=ops, provider=provider, dtypes=dtypes))
    rows = [row for row in results.columns("provider", "history") if row.history != Stability.NO_RESULT]
    has_all_providers = {row.provider for row in rows} == set(results.values("provider"))
    is_stable = {row.history for row in rows} == {Stability.STABLE}
    finish_command(results, as_json, out, is_success=has_all_providers and is_stable)


def fingerprint(
    recorded: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Saved probes, with a device's outputs added.")
    ] = None,
    provider: ProvidersOption = None,
    ops: OpsOption = None,
    dtypes: Annotated[str | None, typer.Option(metavar="A,B", help="The types; by default float32.")] = None,
    precision: PrecisionOption = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Run nothing: write the probes for a device elsewhere.")
    ] = None,
    out: OutputDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find how a provider computes; exit 1 unless that is reproduced, and its declared arithmetic model admits it."""
    if save and (recorded or out):
        raise InputError("--save only writes the probes; read them in a second command, once they have outputs")
    if save:
        print_stderr(f"Wrote {studykit.save_probes(save, ops, dtypes):,} probes to {save}")
        finish_command([], as_json, text="Run each on the device, and add its result as test_data_set_0/output_0.pb.")
    check_output_paths([], [], False, out)
    results = studykit.fingerprint(provider, ops, dtypes, precision=precision, recorded=recorded)
    finish_command(results, as_json, out, is_success=results.clean)


def providers(as_json: JsonOption = False) -> None:
    """List the providers that can run here, and for the rest the step that is missing."""
    finish_command(studykit.usable_providers(), as_json)
