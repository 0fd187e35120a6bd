"""The commands that judge a user's own cases and suites."""

from pathlib import Path
from typing import Annotated

import typer

import studykit

from ..errors import InputError
from ..verdicts import NOT_ROUNDING
from .ci_options import CiGate, ExpectOption, JunitOption, UpdateOption
from .common import (
    ForceOption,
    InputsOption,
    JsonOption,
    OutputDirectoryOption,
    PrecisionOption,
    ProvidersOption,
    check_output_paths,
    finish_command,
    print_stderr,
    write_file,
)


def check(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Test-data directories, directories of them, or models.")
    ],
    provider: ProvidersOption = None,
    precision: PrecisionOption = None,
    inputs: InputsOption = None,
    outputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Outputs recorded on a device, to judge; given as --inputs are."),
    ] = None,
    layers: Annotated[
        bool, typer.Option("--layers", help="Judge each node on the activations that it receives.")
    ] = False,
    dtype: Annotated[
        str | None, typer.Option(metavar="float16", help="With --layers: replay the nodes in float16.")
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(metavar="ERROR", help="With --dtype: keep nodes in float32 until the relative error is this."),
    ] = None,
    converted: Annotated[
        Path | None, typer.Option(metavar="FILE.onnx", help="With --target: write the model that meets it.")
    ] = None,
    original: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="The float32 model that this one was converted from.")
    ] = None,
    block_list: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="With --dtype: write the nodes to keep in float32."),
    ] = None,
    study: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="With --layers: write a study of the model's ops."),
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a reproducer for each failing row.")] = None,
    expect: ExpectOption = None,
    update: UpdateOption = False,
    junit: JunitOption = None,
    out: OutputDirectoryOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Say whether the differences in your own cases are rounding or a bug."""
    import json

    from ..reporting.console import format_check_summary

    input_paths = [*paths, *(inputs or ()), *(outputs or ()), *filter(None, [original])]
    gate = CiGate(expect, update, junit, force, input_paths)
    if (study and not layers) or (block_list and not dtype):
        raise InputError("--study needs --layers, and --block-list needs --layers --dtype float16")
    if converted and target is None:
        raise InputError("--converted needs --target")
    check_output_paths([study, block_list, converted], input_paths, force, out)
    results = studykit.check(
        paths,
        inputs,
        outputs,
        provider=provider,
        precision=precision,
        layers=layers,
        dtype=dtype,
        target=target,
        original=original,
    )
    write_file(study, lambda: results.study(), force)
    if target is None or results.target_met:
        write_file(block_list, lambda: json.dumps(results.block_list(), indent=1) + "\n", force)
        write_file(converted, lambda: results.converted().SerializeToString(), force)
    if save:
        print_stderr(*(f"Wrote {directory}" for directory in results.save_flagged(save)))
    gate_result = gate.evaluate_results(results, NOT_ROUNDING, results.clean if target is None else results.target_met)
    finish_command(
        results,
        as_json,
        out,
        None if layers else format_check_summary(results),
        gate_result.is_success,
        gate_result.text,
    )


def wpt(
    suites: Annotated[
        list[Path] | None,
        typer.Argument(metavar="SUITES...", help="A WPT checkout, suite files, or their JSON form."),
    ] = None,
    provider: ProvidersOption = None,
    precision: PrecisionOption = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Explain this wptreport.json or Markdown report instead."),
    ] = None,
    audit: Annotated[bool, typer.Option("--audit", help="Audit WPT's own tolerances instead.")] = False,
    limits: Annotated[
        Path | None,
        typer.Option(metavar="FILE.patch", help="Audit, and write the proposals as a patch to the checkout."),
    ] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE.md", help="Write the summary for an issue.")] = None,
    wptreport: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Write a wptreport.json.")] = None,
    expect: ExpectOption = None,
    update: UpdateOption = False,
    junit: JunitOption = None,
    out: OutputDirectoryOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run the W3C WebNN conformance suites, or explain a report of their failures."""
    if not suites and (audit or limits or not report):
        raise InputError("name the suites: a WPT checkout, its suite files, or their JSON form")
    check_output_paths([limits, markdown, wptreport], [report, *(suites or ())], force, out)
    if (audit or limits) and (out or markdown or wptreport or expect or junit):
        raise InputError(
            "an audit runs no provider, so it has no results for --out, --markdown, --wptreport, --expect or --junit"
        )
    if provider and (report or audit or limits):
        raise InputError("--report, --audit and --limits run no provider, so they take no --provider")
    gate = CiGate(expect, update, junit, force, [report, *(suites or ())])
    if audit or limits:
        audit_table = studykit.wpt_audit(suites or ())
        if audit_table.proposals:
            write_file(limits, audit_table.patch, force)
        elif limits and audit_table:
            print_stderr("The audit proposes no tolerance, so there is no patch.")
        finish_command(
            audit_table,
            as_json,
            text=None if audit_table else "No subtest could be audited.",
            is_success=bool(audit_table),
        )
    results = (
        studykit.triage(report, suites, precision=precision)
        if report
        else studykit.wpt(suites or (), provider or "cpu", precision=precision)
    )
    write_file(markdown, results.markdown, force)
    write_file(wptreport, results.wptreport, force)
    gate_result = gate.evaluate_results(results, NOT_ROUNDING, results.clean)
    finish_command(results, as_json, out, is_success=gate_result.is_success, footer=gate_result.text)
