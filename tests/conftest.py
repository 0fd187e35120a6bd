"""Environment settings and fixtures for all tests."""

import gc
import os

# The tests run on every core at once, and idle BLAS threads busy-wait. OpenBLAS reads this variable on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)  # as in the CLI: imports create many objects and no garbage

import matplotlib
import numpy as np
import pytest
from hypothesis import settings
from support import draw_normal, make_single_node_case, save_case_directory, skip_or_fail

import studykit

matplotlib.use("Agg")
settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def small_results():
    """The results of a small study on two providers, shared by the tests that only read results."""
    study = studykit.Study(ops="Exp,Sigmoid,MatMul,BatchNormalization", providers="cpu,reference", draws=4)
    return studykit.run(study)


@pytest.fixture
def dask_client():
    try:
        import distributed
    except ImportError:
        skip_or_fail("no Dask")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def exp_directory(tmp_path):
    x = draw_normal(64)
    return save_case_directory(tmp_path / "case", make_single_node_case("Exp", x), np.exp(x))
