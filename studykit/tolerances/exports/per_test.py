"""Export a file next to a test's model: `data.json` for ONNX's backend tests, `config.txt` for onnx_test_runner."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...case import Case
from ...errors import InputError, read_text
from ...file_writer import is_safe_to_overwrite
from ...frontends.onnx.load_warnings import LoadWarnings
from ...frontends.onnx.test_data import load_directory_cases
from ..tolerance import Tolerance, merge_tolerances
from . import test_vector_fit
from .series import RenderedExport, ToleranceSeries

TEST_KWARGS_FILE = "test_kwargs.json"


@dataclass(frozen=True)
class PerTestExporter:
    """An export format that has one tolerance file per test."""

    file_name: str
    format_tolerance: Callable[[Tolerance], str]
    has_test_kwargs: bool = False  # whether its consumer is ONNX's BackendTest, which takes tolerances as `test_kwargs`

    def render_single_file(self, all_series: Sequence[ToleranceSeries]) -> RenderedExport:
        """Return one file whose tolerance covers the float series in `all_series` and ONNX's node tests of their ops.

        Raises `InputError` if there is no float series, or if an all-zero output would pass that tolerance.
        """
        float_series = [series for series in all_series if "float" in series.dtype]
        if not float_series:
            raise InputError(f"{self.file_name} needs a row of a float type")
        fit_result = test_vector_fit.fit_test_tolerances(
            test_vector_fit.get_node_test_cases(float_series), float_series
        )
        tolerance = merge_tolerances(
            [*(series.loosest_tolerance for series in float_series), *fit_result.tolerances.values()]
        )
        if any(series.accepts_zeros(lambda _: tolerance) for series in float_series):
            raise InputError(
                f"zeros would pass one tolerance for all these rows; choose with --op, --dtype and --length, "
                f"or export to a directory of tests, which gives each its own {self.file_name}"
            )
        notes = [
            f"This file holds one tolerance: the loosest of the rows, and of {len(fit_result.tolerances)} of ONNX's own tests."
        ]
        if self.has_test_kwargs:
            notes.append(
                f"The node tests of onnx 1.24 read no {self.file_name}. For those, export to a directory, which gets {TEST_KWARGS_FILE}."
            )
        return RenderedExport(
            self.format_tolerance(tolerance), {series.key: lambda _: tolerance for series in float_series}, notes=notes
        )

    def render_test_files(
        self, directory: Path, all_series: Sequence[ToleranceSeries]
    ) -> tuple[dict[Path, str], list[str]]:
        """Return (the text of each file by path, notes) for the tests in `directory`, or ONNX's own if it has none.

        Raises `InputError` if `all_series` covers none of the tests. With `has_test_kwargs`, ONNX's own tests also get
        a `TEST_KWARGS_FILE`. Nothing is written.
        """
        model_paths = sorted(directory.rglob("model.onnx"))
        if model_paths:
            cases = _load_test_cases(model_paths, directory)
        else:
            cases = test_vector_fit.get_node_test_cases(all_series)
        fit_result = test_vector_fit.fit_test_tolerances(cases, all_series)
        if not fit_result.tolerances:
            raise InputError(f"the table covers the ops of no test {f'in {directory}' if model_paths else 'of ONNX'}")
        texts = {
            directory / name / self.file_name: self.format_tolerance(tolerance)
            for name, tolerance in fit_result.tolerances.items()
        }
        if model_paths or not self.has_test_kwargs:
            return texts, fit_result.format_notes()
        texts[directory / TEST_KWARGS_FILE] = _merge_test_kwargs(directory / TEST_KWARGS_FILE, fit_result.tolerances)
        usage = f"Pass the content of {TEST_KWARGS_FILE} to BackendTest as test_kwargs: onnx 1.24's node tests read no {self.file_name}."
        return texts, [*fit_result.format_notes(), usage]


def _merge_test_kwargs(path: Path, tolerances: Mapping[str, Tolerance]) -> str:
    """Return the JSON of `tolerances` by test name, merged with the other tests of an earlier export to `path`.

    The existing file is ignored unless `is_safe_to_overwrite(path)`.
    """
    previous_entries = json.loads(read_text(path) or "{}") if path.is_file() and is_safe_to_overwrite(path) else {}
    entries = previous_entries | {
        name: {"rtol": tolerance.rtol, "atol": tolerance.atol} for name, tolerance in tolerances.items()
    }
    return json.dumps(entries, indent=1, sort_keys=True) + "\n"


def _load_test_cases(model_paths: Sequence[Path], directory: Path) -> Iterator[Case]:
    """Yield the cases of the tests at `model_paths`, named relative to `directory`. Unreadable tests are skipped."""
    for model_path in model_paths:
        try:
            cases = list(load_directory_cases(model_path, True, LoadWarnings()))
        except InputError:
            continue
        name = str(model_path.parent.relative_to(directory))
        yield from (replace(case, name=name) for case in cases if isinstance(case, Case))


ONNX_BACKEND_EXPORTER = PerTestExporter(
    "data.json",
    lambda tolerance: json.dumps({"rtol": tolerance.rtol, "atol": tolerance.atol}) + "\n",
    has_test_kwargs=True,
)
# onnx_test_runner's parser splits every line at a colon, so the file can have no comments.
TEST_RUNNER_EXPORTER = PerTestExporter(
    "config.txt",
    lambda tolerance: f"per_sample_tolerance: {tolerance.atol!r}\nrelative_per_sample_tolerance: {tolerance.rtol!r}\n",
)
