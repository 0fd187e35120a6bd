"""Another package adds a provider and an export format through entry points."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support import draw_normal, make_single_node_case

import studykit
from studykit.extensions import list_entry_points
from studykit.providers import make_provider

PLUGIN_SOURCE = '''
from pathlib import Path

import numpy as np

from studykit.providers import Outcome, Provider
from studykit.providers.launch import LaunchConfig, LaunchKind
from studykit.tolerances.exports.series import RenderedExport


class ToyProvider(Provider):
    """Computes Exp, and from release 3.0 on scales it wrongly."""

    runs_on_cpu = True
    release_package = "toy-runtime"

    def start(self):
        self.version = self.spec.release or "4.0"
        self.release, self.device = f"toy-runtime {self.version}", "CPU"

    def run(self, case):
        (x,) = case.inputs.values()
        return Outcome([np.exp(x) * np.float32(1.5 if self.version >= "3.0" else 1)])

    def list_releases(self):
        return ["1.0", "2.0", "3.0", "4.0"]

    def get_launch_config(self, case, release):
        requirements = ["numpy", f"toy-runtime=={self.parse_release(release)['toy-runtime']}"]
        settings = {"place": "kernel.py", "function": "run"}
        return LaunchConfig(LaunchKind.FUNCTION, settings, requirements, Path(__file__).with_name("toy_kernel.py"))


class MistakenProvider(Provider):
    """Computes Exp, with the mistake that its option names."""

    runs_on_cpu = True

    def start(self):
        if self.options["mistake"] == "start":
            raise RuntimeError("no device")

    def run(self, case):
        (x,) = case.inputs.values()
        return {
            "exception": lambda: 1 / 0,
            "list": lambda: [np.exp(x)],
            "bare array": lambda: Outcome(np.exp(x)),
            "in place": lambda: Outcome([np.exp(x, out=x)]),
        }[self.options["mistake"]]()


def render_without_rules(all_series):
    return RenderedExport("text")


def render(all_series):
    export = RenderedExport("")
    for series in all_series:
        tolerance = series.steps[-1].tolerance
        export.rules[series.key] = lambda length, tolerance=tolerance: tolerance
        export.text += f"{series.op} {series.dtype} {tolerance.atol} {tolerance.rtol}\\n"
    return export
'''
KERNEL_SOURCE = "import numpy as np\ndef run(model, inputs):\n    return [np.exp(x) * 1.5 for x in inputs.values()]\n"
ENTRY_POINTS = """
[studykit.providers]
toy = toy_plugin:ToyProvider
broken = toy_plugin:Absent
impostor = toy_plugin:render
mistaken = toy_plugin:MistakenProvider
abstract = toy_plugin:Provider
cpu = toy_plugin:ToyProvider

[studykit.exports]
toy-table = toy_plugin:render
no-rules = toy_plugin:render_without_rules
failing = toy_plugin:Path
no-export = builtins:list
"""
CASE = make_single_node_case("Exp", draw_normal(16))


@pytest.fixture(autouse=True)
def installed_plugin(tmp_path, monkeypatch):
    """Put a distribution with the entry points on `sys.path`."""
    metadata_directory = tmp_path / "site" / "toy_plugin-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-plugin\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "site" / "toy_plugin.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "site" / "toy_kernel.py").write_text(KERNEL_SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    list_entry_points.cache_clear()
    yield
    list_entry_points.cache_clear()
    sys.modules.pop("toy_plugin", None)


@pytest.fixture(scope="module")
def exp_table():
    return studykit.tolerance("Exp", "float32").table


@pytest.mark.parametrize(("provider", "verdict"), [("toy", "wrong"), ("TOY@2.0", "rounding")])
def test_a_provider_is_found_by_name(provider, verdict):
    assert studykit.check(CASE.to_model(), CASE.inputs, provider=provider).verdict()["verdict"] == verdict


def test_its_releases_are_bisected():
    results = studykit.bisect(CASE.to_model(), "toy", inputs=CASE.inputs)
    verdicts = {row["version"]: row["verdict"] for row in results.records()}
    assert (verdicts["2.0"], verdicts["3.0"]) == ("rounding", "wrong")


def test_its_reproducer_uses_its_launch_config(tmp_path):
    directory = tmp_path / "bug"
    studykit.shrink(CASE.to_model(), "toy", directory, inputs=CASE.inputs)
    assert json.loads((directory / "settings.json").read_text())["kind"] == "function"
    assert "toy-runtime==4.0" in (directory / "reproduce.py").read_text("utf-8")
    assert subprocess.run([sys.executable, directory / "reproduce.py"], capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("broken", "cannot load broken"),
        ("impostor", "not a subclass of Provider"),
        ("abstract", "no method run"),
        ("toi", "toy"),
    ],
)
def test_an_unusable_name_gets_a_message(name, message):
    with pytest.raises(studykit.InputError, match=message):
        make_provider(name)


@pytest.mark.parametrize(
    ("mistake", "verdict", "cause"),
    [
        ("exception", "failed", "ZeroDivisionError"),
        ("list", "failed", "must return an Outcome"),
        ("bare array", "failed", "list of numpy arrays"),
        ("in place", "rounding", ""),
    ],
)
def test_a_mistake_in_run_affects_only_its_own_row(mistake, verdict, cause):
    results = studykit.check(CASE.to_model(), CASE.inputs, provider=[f"mistaken:mistake={mistake}", "toy@1.0"])
    mistaken_row, other_row = results.records()
    assert (mistaken_row["verdict"], other_row["verdict"]) == (verdict, "rounding")
    assert cause in mistaken_row["cause"]


@pytest.mark.parametrize(
    ("name", "message"), [("mistaken:mistake=start", "RuntimeError: no device"), ("toy@9.9", "no release 9.9")]
)
def test_a_failed_start_names_its_cause(name, message):
    with pytest.raises(studykit.InputError, match=message):
        make_provider(name).start()


def test_rows_of_a_provider_without_a_build_id_are_not_reused(tmp_path, monkeypatch):
    study = studykit.Study(ops="Exp", dtypes="float32", providers="toy@1.0", draws=1, evidence=False)
    assert not studykit.run(study, tmp_path / "results").flagged
    plugin = sys.modules["toy_plugin"]
    monkeypatch.setattr(plugin.ToyProvider, "run", lambda _, case: plugin.Outcome(list(case.inputs.values())))
    assert studykit.run(study, tmp_path / "results").flagged


@pytest.mark.parametrize(
    ("format_name", "message"),
    [("no-rules", "into rules"), ("failing", "failed: TypeError"), ("no-export", "must return a RenderedExport")],
)
def test_a_mistaken_writer_gets_a_message(exp_table, format_name, message):
    with pytest.raises(studykit.InputError, match=message):
        exp_table.render(format_name)


def test_a_plugin_cannot_replace_a_built_in_provider():
    assert make_provider("cpu").release_package == "onnxruntime"


def test_an_export_format_is_found_by_name(exp_table):
    text, _ = exp_table.render("toy-table")
    op, dtype, atol, rtol = text.split()
    assert (op, dtype) == ("Exp", "float32")
    np.testing.assert_equal((float(atol), float(rtol)), (exp_table.rows[0]["atol"], exp_table.rows[0]["rtol"]))
