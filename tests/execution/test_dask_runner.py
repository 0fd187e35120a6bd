"""Studies on a local Dask cluster."""

import os

import psutil
import pytest
from support import require_providers, run_cli, summarize_rows

import studykit
from studykit import InputError, Study

pytestmark = pytest.mark.skipif(os.name == "nt", reason="these send POSIX signals")


@pytest.mark.slow
@pytest.mark.extended
def test_two_dask_workers_give_the_local_rows(dask_client, tmp_path):
    require_providers("cpu@1.32.0")  # its integer Div crashes
    providers = "cpu@1.32.0,reference"
    study = Study(ops="Exp,MatMul,Div", dtypes="float32,int64", providers=providers, draws=2)
    local = studykit.run(study)
    options = "--ops", "Exp,MatMul,Div", "--dtypes", "float32,int64", "--providers", providers, "--draws", 2
    assert run_cli("run", *options, "--out", tmp_path, "--scheduler", dask_client.scheduler.address).returncode == 0
    remote = studykit.load(tmp_path)
    assert str(summarize_rows(remote)) == str(summarize_rows(local))
    assert "crashed" in remote.values("verdict")
    assert all(remote.values("cpu"))
    assert [row["atol"] for row in remote.tolerances().rows] == [row["atol"] for row in local.tolerances().rows]
    distributed_rows, local_rows = (
        studykit.exhaustive("Exp", "float32", low=1, high=20, scheduler=scheduler).records()
        for scheduler in (dask_client, None)
    )
    assert distributed_rows == local_rows
    assert not any(dask_client.run(lambda: [child.pid for child in psutil.Process().children()]).values())


@pytest.mark.slow
def test_cases_go_to_the_workers_that_have_the_provider(dask_client, tmp_path):
    (tmp_path / "mine.py").write_text("def run(model, inputs):\n    return abs(inputs['X'])\n")
    dask_client.run(os.chdir, str(tmp_path), workers=list(dask_client.nthreads())[:1])
    results = studykit.run(Study(ops="Abs", providers=["cpu", "python:function=mine.py:run"]), scheduler=dask_client)
    assert results.clean
    assert len(results.select(provider="cpu")) == len(results) / 2
    with pytest.raises(InputError, match="no Dask worker can run it"):
        studykit.run(Study(ops="Abs", providers="python:function=nowhere.py:run"), scheduler=dask_client)
