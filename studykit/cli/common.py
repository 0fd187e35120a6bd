"""The options that several commands take, and how a command ends."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON array of rows, and nothing else.")]
ProvidersOption = Annotated[
    list[str] | None,
    typer.Option(
        "--provider",
        "--providers",
        metavar="P",
        help="name[@release][:option=value,...]; repeat it, or list several.",
    ),
]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Replace a file even if it is an input, or someone has changed it.")
]
PrecisionOption = Annotated[
    str | None, typer.Option(metavar="float32|tf32|float16|bfloat16|native", help="The provider's internal precision.")
]
OutputDirectoryOption = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="Also store the results in this directory.")
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Distribute the work over this Dask cluster.")
]
OpsOption = Annotated[str | None, typer.Option(metavar="A,B", help="The ops, or 'all'.")]
InputsOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="The inputs: sets in .npz, .safetensors or Polygraphy's .json, or an .npy, .pb or .raw for each tensor.",
    ),
]
ResultDirectoriesArgument = Annotated[
    list[Path], typer.Argument(metavar="DIR...", help="Result directories; several are merged.")
]


def finish_command(
    results: Any,
    as_json: bool,
    output_directory: Path | None = None,
    text: str | None = None,
    is_success: bool = True,
    footer: str = "",
) -> None:
    """Store `results` in `output_directory` if given, print them, and exit with 0 if `is_success`, else 1.

    If `as_json` is true, standard output gets the rows as JSON, and standard error the notes of `results` and `footer`.
    Otherwise standard output gets `text` (by default the repr of `results`) and `footer`; if `text` is given, the notes
    that saving adds go to standard error.
    """
    from ..reporting.tables import to_json

    if output_directory:
        previous_notes = list(results.notes)
        results.save(output_directory)
        print_stderr(
            *(note for note in results.notes if note not in previous_notes and text is not None and not as_json)
        )
    if as_json:
        print(to_json(results if isinstance(results, list) else results.records()))
        print_stderr(*getattr(results, "notes", ()), *filter(None, [footer]))
    else:
        print(repr(results) if text is None else text, *filter(None, [footer]), sep="\n\n")
    raise typer.Exit(0 if is_success else 1)


def print_stderr(*lines: str) -> None:
    """Print each of `lines` to standard error."""
    for line in lines:
        print(line, file=sys.stderr)


def check_output_paths(
    output_files: list[Path | None], input_paths: list[Any], force: bool, output_directory: Path | None = None
) -> None:
    """Raise InputError, before any work is done, if writing `output_files` or `output_directory` would lose data.

    `force` allows replacing a file that is among `input_paths` or that someone has changed.
    """
    from ..file_writer import check_output_directory, check_output_paths

    check_output_paths(output_files, input_paths, force)
    check_output_directory(output_directory)


def write_file(path: Path | None, get_content: Any, force: bool) -> None:
    """Write the text or bytes from `get_content()` to `path` and report it; do nothing if `path` is None.

    `force` allows replacing a file that studykit did not write, or that has changed since.
    """
    from ..file_writer import write_output

    if path:
        content = get_content()
        write_output(path, content.encode() if isinstance(content, str) else content, force)
        print_stderr(f"Wrote {path}")


def drop_unset_options(**options: Any) -> dict[str, Any]:
    """Return `options` without those whose value is None."""
    return {key: value for key, value in options.items() if value is not None}
