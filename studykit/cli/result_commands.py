"""The commands that derive tolerances, or work on stored results."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import studykit

from ..errors import InputError
from .common import (
    ForceOption,
    JsonOption,
    ResultDirectoriesArgument,
    check_output_paths,
    drop_unset_options,
    finish_command,
    print_stderr,
    write_file,
)

if TYPE_CHECKING:
    from ..workflows.facades.tolerances import Tolerances


def tolerance(
    op: Annotated[str, typer.Argument(help="An op of the catalogue, or another of ONNX that takes one tensor.")],
    type_: Annotated[
        str | None, typer.Argument(metavar="[DTYPE]", help="The tensors' type; by default float32.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="D", help="The same as DTYPE.")] = None,
    length: Annotated[int | None, typer.Option(metavar="K", help="The number of terms in the op's sums.")] = None,
    domain: Annotated[str | None, typer.Option(help="The input distribution, such as 'normal(0, 1)'.")] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="P", help="float32, tf32, float16, bfloat16, native or unfused.")
    ] = None,
    operands: Annotated[str | None, typer.Option(metavar="F", help="The format of the products' operands.")] = None,
    accumulator: Annotated[str | None, typer.Option(metavar="F", help="The format of running sums.")] = None,
    unit: Annotated[str | None, typer.Option(metavar="U", help="The matrix unit, such as hopper or none.")] = None,
    algorithm: Annotated[
        str | None, typer.Option(metavar="NAME", help="An algorithm that is listed beside the usual ones.")
    ] = None,
    elements: Annotated[
        int | None, typer.Option(metavar="N", help="The size of your test's output; by default up to 1048576.")
    ] = None,
    false_alarm_rate: Annotated[
        float | None, typer.Option(metavar="P", help="The share of correct tensors that may fail; by default 0.001.")
    ] = None,
    atol: Annotated[float | None, typer.Option(metavar="A", help="Grade this absolute tolerance.")] = None,
    rtol: Annotated[float | None, typer.Option(metavar="R", help="Grade this relative tolerance.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw correct results and faults against the tolerance.")
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Derive a tolerance, or grade yours; exit 1 if none holds, or if yours is too tight or too loose."""
    from ..reporting.separation_text import format_separation
    from ..tolerances.grading import Rating

    if type_ and dtype:
        raise InputError("give the type once")
    if plot and plot.suffix.lower() != ".png":
        raise InputError(f"--plot writes a PNG file, so its name must end in .png, not {plot.name!r}")
    check_output_paths([plot], [], force)
    arithmetic = drop_unset_options(precision=precision, operands=operands, accumulator=accumulator, unit=unit)
    options = drop_unset_options(algorithm=algorithm, elements=elements, false_alarm_rate=false_alarm_rate)
    derived = studykit.tolerance(op, type_ or dtype, length=length, domain=domain, **arithmetic, **options)
    is_graded = (atol is not None or rtol is not None) and not derived.no_limit
    grade = derived.grade(atol or 0.0, rtol or 0.0) if is_graded else None
    rows = [row | {"beside": derived.beside.rows} for row in derived.table.rows]
    parts = [repr(derived), repr(derived.evidence().whole())]
    if grade:
        rows = [row | {"grade": grade.rating.value, "grade_text": str(grade)} for row in rows]
        parts = [f"{derived!r}\nYours is {grade}.", format_separation(grade.group), *_list_beside_lines(derived.beside)]
    if plot and not derived.no_limit:
        from ..reporting.plots.separation import render_separation_png  # matplotlib is slow to import

        write_file(plot, lambda: render_separation_png(grade or derived.table), force)
    is_success = not derived.no_limit and (grade is None or grade.rating is Rating.ABOUT_RIGHT)
    finish_command(rows, as_json, text="\n\n".join(parts), is_success=is_success)


def _list_beside_lines(table: "Tolerances") -> list[str]:
    """Return a paragraph with the tolerances of the other algorithms in `table`, or nothing if it is empty."""
    from ..reporting.tolerance_text import format_tolerance

    lines = [f"  --algorithm {shlex.quote(row.algorithm or '')}: {format_tolerance(row)}" for row in table.typed_rows]
    return (
        ["\n".join(["Less accurate algorithms need more, and are graded if you declare them:", *lines])]
        if lines
        else []
    )


def export(
    directories: ResultDirectoriesArgument,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="F",
            help="csv, json, markdown, schema, ort-overrides, ort-cpp, ort-runner, onnx, pytorch, polygraphy or qdq. Without it, the overview is printed.",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, instead of to standard output.")] = None,
    op: Annotated[str | None, typer.Option(help="Only this op.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Only this type.")] = None,
    provider: Annotated[
        str | None, typer.Option(help="Only this provider's rows. Consumers get the portable row by default.")
    ] = None,
    domain: Annotated[str | None, typer.Option(help="Only this input domain.")] = None,
    precision: Annotated[
        str | None,
        typer.Option(help="Only the rows of kernels that compute in this. By default the widest precision is used."),
    ] = None,
    algorithm: Annotated[
        str | None, typer.Option(help="Only this algorithm's rows. By default the usual algorithms' are used.")
    ] = None,
    length: Annotated[int | None, typer.Option(metavar="K", help="Only the rows for sums of this many terms.")] = None,
    detail: Annotated[bool, typer.Option("--detail", help="In Markdown, add each row's evidence.")] = False,
    partial: Annotated[bool, typer.Option("--partial", help="Export a study that is unfinished.")] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write the tolerance table, or its tolerances in the form that your tests read."""
    from ..tolerances.exports.registry import infer_format_from_suffix

    results = studykit.load(directories)
    print_stderr(*(results.notes if results.finished else ()))
    table = results.tolerances().select(
        length, op=op, dtype=dtype, provider=provider, domain=domain, precision=precision, algorithm=algorithm
    )
    if out and not format:
        format = infer_format_from_suffix(out)
    if not format and (as_json or detail):
        format = "json" if as_json else "markdown"
    if out:
        print_stderr(*table.export(out, format, detail, force=force, partial=partial), f"Wrote {out}")
    if as_json or not (out or format):
        print_stderr(*table.render("json", partial=partial)[1])
        finish_command(table.rows if as_json else table.overview().whole(), as_json, is_success=len(table) > 0)
    if format and not out:
        text, notes = table.render(format, detail, partial=partial)
        print(text, end="")
        print_stderr(*notes)
    if not len(table):
        print_stderr("The table has no rows: nothing was judged.")
        raise typer.Exit(1)


def report(
    directories: ResultDirectoriesArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="By default, report.html in the directory.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Write one self-contained HTML page of findings, tolerances and evidence."""
    print_stderr(
        f"Wrote {studykit.report(studykit.load(directories), out or directories[0] / 'report.html', force=force)}"
    )


def diff(
    old: Annotated[Path, typer.Argument(metavar="DIR", help="The baseline.")],
    new: Annotated[Path, typer.Argument(metavar="DIR", help="The results to check.")],
    as_json: JsonOption = False,
) -> None:
    """List the regressions that exceed sampling noise; exit 1 if there are any."""
    changes = studykit.diff(old, new)
    finish_command(changes, as_json, is_success=not changes)


def merge(
    directories: ResultDirectoriesArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The merged directory.")],
    as_json: JsonOption = False,
) -> None:
    """Merge result directories, counting each measurement once."""
    finish_command(studykit.load(directories), as_json, out)
