"""The export formats: their names, file suffixes and writers."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ...errors import InputError, resolve_choice
from ...extensions import describe_exception, list_entry_points, load_entry_point
from . import cpp, overrides, per_test, polygraphy, pytorch
from .series import RenderedExport, ToleranceSeries

Writer = Callable[[Sequence[ToleranceSeries]], RenderedExport]

ENTRY_POINT_GROUP = "studykit.exports"  # other packages declare `format = "module:writer"` there
_DEFAULT_SUFFIX = ".txt"
PER_TEST_EXPORTERS = {"ort-runner": per_test.TEST_RUNNER_EXPORTER, "onnx": per_test.ONNX_BACKEND_EXPORTER}
_RENDERER_BY_FORMAT: dict[str, Writer] = {
    "ort-overrides": overrides.render_overrides,
    "ort-cpp": cpp.render_cpp_header,
    **{name: exporter.render_single_file for name, exporter in PER_TEST_EXPORTERS.items()},
    "pytorch": pytorch.render_pytorch_module,
    "polygraphy": polygraphy.render_polygraphy_arguments,
}
BUILT_IN_FORMATS = ("csv", "json", "markdown", "schema", *_RENDERER_BY_FORMAT, "qdq")
_FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".json": "json",
    ".md": "markdown",
    ".jsonc": "ort-overrides",
    ".h": "ort-cpp",
    ".py": "pytorch",
    ".js": "wpt",
}
# The default suffix of each format. The per-test formats write a directory.
_SUFFIXES = {name: suffix for suffix, name in _FORMAT_BY_SUFFIX.items()} | dict.fromkeys(PER_TEST_EXPORTERS, "")
_SUFFIXES |= {"schema": ".json", "polygraphy": ".txt", "qdq": ".h"}


def list_formats() -> list[str]:
    """Return the names of the built-in formats, then those that other installed packages declare."""
    return list(dict.fromkeys([*BUILT_IN_FORMATS, *list_entry_points(ENTRY_POINT_GROUP)]))


def get_writer(format_name: str) -> Writer:
    """Return the function that renders a list of series as a `RenderedExport` in the format `format_name`.

    For a name that is not in `_RENDERER_BY_FORMAT`, the function loads another package's writer when it is called.
    """
    return _RENDERER_BY_FORMAT.get(format_name) or partial(_render_with_extension, format_name)


def _render_with_extension(format_name: str, all_series: Sequence[ToleranceSeries]) -> RenderedExport:
    """Render `all_series` with the writer that another package declares as `format_name`.

    Raises:
        InputError: The writer fails, or its result lacks the rules from which the export is validated.
    """
    writer = load_entry_point(ENTRY_POINT_GROUP, format_name)
    try:
        export = writer(all_series)
    except Exception as error:
        raise InputError(f"the writer of the format {format_name} failed: {describe_exception(error)}") from error
    if not isinstance(export, RenderedExport):
        raise InputError(f"the writer of the format {format_name} must return a RenderedExport")
    for series in all_series:
        if not callable(export.rules.get(series.key)) and series.key not in export.omitted:
            raise InputError(
                f"the writer of the format {format_name} must put {series.key} into omitted, or into rules with a "
                "function from the reduction length to a Tolerance"
            )
    return export


def get_suffix(format_name: str) -> str:
    """Return the default file suffix of `format_name`, which is empty for a format that writes a directory."""
    return _SUFFIXES.get(format_name, _DEFAULT_SUFFIX)


def infer_format_from_suffix(path: Path) -> str | None:
    """Return the export format that the suffix of `path` implies, or None."""
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower())


def resolve_format_name(name: str) -> str:
    """Return the export format that `name` denotes; raise `InputError` if it is unknown, or is "wpt"."""
    if name.strip().lower() == "wpt":
        raise InputError(
            "WPT's tolerances must be fitted on its own vectors: studykit wpt CHECKOUT --limits FILE.patch"
        )
    return resolve_choice("format", name, list_formats())
