"""The package's dependencies, public imports, and installation from a wheel or from git."""

import subprocess
import sys
import tomllib

import pytest
from support import ROOT, draw_normal, make_single_node_case

import studykit
from studykit.providers import make_provider
from studykit.providers.onnxruntime import base


def test_installing_brings_no_onnxruntime_and_cpu_runs_without_one(monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (all_extra,) = project["optional-dependencies"]["all"]
    assert not any("onnxruntime" in name for name in project["dependencies"])
    assert "cpu" not in all_extra
    assert "qnn" not in all_extra
    monkeypatch.setattr(base, "has_onnxruntime", lambda: False)
    assert make_provider("cpu").get_download().package == "onnxruntime"
    case = make_single_node_case("Exp", draw_normal(8))
    assert studykit.check(case.to_model(), case.inputs).clean


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.extended)])
@pytest.mark.slow
def test_an_installed_copy_runs_a_study(source, tmp_path):
    """The dependencies are this environment's; only studykit itself is installed."""
    target = ROOT
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "uv", "build", "-q", "--wheel", "-o", tmp_path, ROOT], check=True)
        target = next(tmp_path.glob("*.whl"))
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable]
    subprocess.run(
        [*install, "--target", tmp_path / "site", target if source == "wheel" else f"git+{ROOT.as_uri()}"], check=True
    )
    code = (
        "import sys; sys.path.insert(0, 'site'); import studykit.cli as c; assert 'site' in c.__file__;"
        "sys.argv[1:] = 'run --ops Abs --dtypes float32 --providers cpu'.split(); c.main()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "results" / "report.html").is_file()


def test_the_public_modules_import():
    code = "import studykit.plots; from studykit.plots import histogram; from studykit import *"
    subprocess.run([sys.executable, "-c", code], check=True)
