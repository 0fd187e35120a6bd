"""Read WPT's WebNN suites: upstream's JavaScript files, or their JSON form."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..errors import MAX_TEXT_BYTES, InputError, check_file, read_text, require_extra, summarize_error
from .subtest import Subtest, ToleranceFunction, ToleranceScript

SCRIPT_TIMEOUT_SECONDS = 20  # for one script
MAX_HEAP_BYTES = 2**30  # of the JavaScript heap
_SUITE_SUFFIXES = (".https.any.js", ".json", ".json.gz")


def parse_suite_name(path: str) -> str:
    """Return the suite's name, such as `batch_normalization`, from its file name, path or URL `path`."""
    return re.split(r"[/\\]", path.partition("?")[0])[-1].partition(".")[0]


def _is_suite_file(path: Path) -> bool:
    """Return True if the name of `path` is that of a JavaScript or JSON suite, other than manifest.json."""
    name = path.name.lower()
    return name.endswith(_SUITE_SUFFIXES) and name != "manifest.json"


def _find_suite_files(path: Path) -> list[Path]:
    """Return the suite files at `path`, which is a file, a suite directory or a WPT checkout.

    Raise `InputError` if there are none.
    """
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: no such file or directory")
    for directory in (path / "webnn" / "conformance_tests", path / "conformance_tests", path):
        suite_files = sorted(filter(_is_suite_file, directory.glob("*")))
        if suite_files:
            return suite_files
    raise InputError(f"{path}: no WebNN suites here; expected *.https.any.js or *.json files")


@contextmanager
def read_suites(paths: list[Path], suite_names: set[str] | None = None) -> Iterator[list[Subtest]]:
    """Provide the subtests under `paths`, restricted to `suite_names` unless that is None.

    Their tolerance functions are valid only inside the `with` block.
    """
    with ExitStack() as stack:
        files = [file for path in paths for file in _find_suite_files(path)]
        if suite_names is not None:
            files = [file for file in files if parse_suite_name(file.name) in suite_names]
        engines: dict[Path, Any] = {}
        subtests = []
        for file in files:
            if not file.name.lower().endswith(".js"):
                subtests += _read_json_suite(file)
                continue
            if file.parent not in engines:
                engines[file.parent] = stack.enter_context(_open_javascript_engine(file))
            subtests += _read_script_suite(file, engines[file.parent])
        yield subtests


def _read_json_suite(file: Path) -> list[Subtest]:
    """Return the subtests in the JSON or gzipped JSON suite `file`.

    Raise `InputError` if it is invalid or unpacks to over `MAX_TEXT_BYTES`.
    """
    check_file(file, MAX_TEXT_BYTES)
    try:
        open_file = gzip.open if file.suffix.lower() == ".gz" else open
        with open_file(file, "rb") as stream:
            content = stream.read(MAX_TEXT_BYTES + 1)
        if len(content) > MAX_TEXT_BYTES:
            raise InputError(f"{file}: unpacks to more than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        subtests = []
        suite = parse_suite_name(file.name)
        for test in json.loads(content):
            metric = str(test["tolerance"]["metric"]).upper()
            value = float(str(test["tolerance"]["value"]).removesuffix("n"))
            get_tolerance = _make_constant_tolerance(metric, value)
            subtests.append(Subtest(suite, str(test["name"]), test["graph"], get_tolerance, test.get("required")))
        return _validate_subtests(subtests)
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zlib.error, RecursionError) as error:
        raise InputError(f"{file}: not readable as JSON: {summarize_error(error)}") from None
    except (KeyError, TypeError, AttributeError, StopIteration):
        raise InputError(f"{file}: not a list of subtests, each with a name, a graph and a tolerance") from None


def _make_constant_tolerance(metric: str, value: float) -> ToleranceFunction:
    """Return a tolerance function that ignores shapes and returns (`metric`, `value`)."""
    return lambda _: (metric, value)


def _validate_subtests(subtests: list[Subtest]) -> list[Subtest]:
    """Return `subtests` after reading `op` and `dtype` of each, so that a malformed graph raises now (`KeyError` etc.)."""
    for subtest in subtests:
        _ = subtest.op, subtest.dtype
    return subtests


def _evaluate_javascript(engine: Any, code: str, file: Path) -> Any:
    """Return the value of `code` in the V8 `engine`; failures become an `InputError` that names `file`.

    The timeout is `SCRIPT_TIMEOUT_SECONDS`.
    """
    import py_mini_racer as racer

    try:
        return engine.eval(code, timeout_sec=SCRIPT_TIMEOUT_SECONDS)
    except racer.JSTimeoutException:
        raise InputError(f"{file}: the script ran for over {SCRIPT_TIMEOUT_SECONDS} s") from None
    except racer.JSOOMException:
        raise InputError(f"{file}: the script took over {MAX_HEAP_BYTES >> 20:,} MiB") from None
    except racer.JSEvalException as error:
        raise InputError(f"{file}: {summarize_error(error)}") from None


@contextmanager
def _open_javascript_engine(suite_path: Path) -> Iterator[Any]:
    """Provide a V8 engine, without file or network access, with the harness of `suite_path` loaded.

    Its heap is limited to `MAX_HEAP_BYTES`. Raise `InputError` if the harness is missing or fails to load.
    """
    require_extra("wpt", "reading WPT's scripts", "py_mini_racer")
    from py_mini_racer import MiniRacer

    resources_directory = suite_path.resolve().parent.parent / "resources"
    harness_path = resources_directory / "utils.js"
    if not harness_path.is_file():
        raise InputError(f"{suite_path}: its harness is missing; expected ../resources/utils.js")
    with MiniRacer() as engine:
        engine.set_hard_memory_limit(MAX_HEAP_BYTES)
        _evaluate_javascript(engine, read_text(Path(__file__).with_name("stubs.js")), suite_path)
        _evaluate_javascript(engine, read_text(harness_path) + "\n;0", harness_path)
        minimum_types_path = resources_directory / "minimum_datatype_set.json"
        if minimum_types_path.is_file():  # JSON with comments, which JavaScript reads as it is
            code = f"minimumDataTypeSet = (\n{read_text(minimum_types_path)}\n); 0"
            _evaluate_javascript(engine, code, minimum_types_path)
        yield engine


def _read_script_suite(file: Path, engine: Any) -> list[Subtest]:
    """Return the subtests that the JavaScript suite `file` registers when run in `engine`.

    Raise `InputError` if the script fails or a subtest is incomplete.
    """
    text = read_text(file)
    resources_directory = file.resolve().parent.parent / "resources"
    helper_names = re.findall(r"META: script=\.\./resources/([\w-]+\.js)", text)
    helper_paths = [resources_directory / name for name in helper_names if name != "utils.js"]
    # Each suite runs in a separate scope, in which the harness's entry point only records the subtests.
    script = "\n".join([*map(read_text, helper_paths), "{", text, "}"])
    code = f"studykit.collectSubtests((webnn_conformance_test) => {{{script}}})"

    def make_tolerance_function(index: int) -> ToleranceFunction:
        """Return the tolerance function of the subtest `index`."""

        def compute_tolerance(shapes: dict[str, Any]) -> tuple[str, float]:
            """Return (metric, tolerance) from the suite's script, given the intermediate `shapes`."""
            call = f"studykit.computeTolerance({index}, {json.dumps(shapes)})"
            metric, value = json.loads(_evaluate_javascript(engine, call, file))
            return metric, float(value)

        return compute_tolerance

    try:
        subtests = [
            Subtest(
                parse_suite_name(file.name),
                str(description["name"]),
                description.get("graph"),
                make_tolerance_function(description["index"]),
                description.get("required"),
                ToleranceScript(file, description["function"]) if description.get("function") else None,
            )
            for description in json.loads(_evaluate_javascript(engine, code, file))
        ]
        return _validate_subtests(subtests)
    except (KeyError, TypeError, AttributeError, StopIteration):
        raise InputError(f"{file}: a subtest lacks its name, its operators or its expected outputs") from None
