"""Each notebook's conclusion with its default parameters, with a faulty provider, and with a correct one."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from support import ROOT, draw_normal, make_single_node_case, require_providers, save_case_directory

from studykit.case import Case, Node

pytestmark = pytest.mark.slow

NOTEBOOKS = {int(path.name.partition("-")[0]): path for path in (ROOT / "notebooks").glob("*.ipynb")}
EXTENDED_NOTEBOOKS = (6, 7)  # their default runs would take CI over its 30 minutes
FAULTY_PROVIDER = "emulated:fault=tail"
CLEAN_TEXT = "none flagged"
SHORT_OPS_PARAMETERS = "LONG_OPS, RECURRENT_OPS = [], ['RNN']"
SOFTMAX_SOURCE = (
    "def KERNEL(x, axis=-1):\n e = np.exp(x - x.max(axis, keepdims=True))\n return e / e.sum(axis, keepdims=True)"
)

# For each notebook and setting: the parameters, the texts that the conclusion must contain, and those it must not.
SETTINGS = {
    (1, "shipped"): ("", ["float16 are 63,486 steps", "miscounts 1 of"], []),
    (1, "fault"): ("FORMATS = ['float32']", ["float32 are 4,278,190,078 steps", "miscounts 1 of"], ["float16"]),
    (1, "none"): ("FORMATS = ['bfloat16']", ["bfloat16 are 65,278 steps", "cannot count"], ["miscounts"]),
    (2, "shipped"): ("", ["webgpu has ", "qnn has ", "on webgpu", "on qnn", "For Exp in float32"], []),
    (2, "fault"): (
        f"OPS, DTYPES, PROVIDERS = ['ReduceSum'], ['float32'], ['{FAULTY_PROVIDER}']",
        ["is ReduceSum in float32 (wrong"],
        ["Exp"],
    ),
    (2, "none"): (
        "OPS, DTYPES, PROVIDERS = ['LayerNormalization'], ['float16'], ['cpu']",
        ["cpu has no finding", "For LayerNormalization in float16"],
        ["None", "Exp"],
    ),
    (3, "shipped"): ("", ["A limit of 6 ULP", "0 of 300 from cpu", CLEAN_TEXT], ["0 of 300 from emulated"]),
    (3, "fault"): (
        "PROVIDER, DRAWS = 'emulated:fault=axis', 20",
        ["20 of 20 from emulated:fault=axis", "has 1 finding"],
        [],
    ),
    (3, "none"): (
        "DTYPE, WPT_LIMIT, DRAWS = 'float32', 10**7, 20",
        ["10000000 ULP", "in float32", CLEAN_TEXT],
        ["6 ULP"],
    ),
    (4, "shipped"): ("", [CLEAN_TEXT, "K <= 4096, with float16 inside", "misses these", "10 hold"], []),
    (4, "fault"): (
        f"STUDY, EMULATIONS = 'sums.toml', ['{FAULTY_PROVIDER}']; {SHORT_OPS_PARAMETERS}",
        ["it is ReduceSum"],
        ["MatMul"],
    ),
    (4, "none"): (
        f"STUDY, EMULATIONS = 'sums.toml', []; {SHORT_OPS_PARAMETERS}",
        [CLEAN_TEXT, "K <= 64", "on cpu."],
        ["MatMul", "4096"],
    ),
    (5, "shipped"): ("", ["set 0, is rounding", "set 1, is inaccurate", "set 2, is wrong"], []),
    (5, "fault"): ("MODEL = 'wrong_shape'", ["is wrong", "shape"], ["set 2"]),
    (5, "none"): ("MODEL = 'unknown'", ["Judged 0 of 1", "is undecided"], ["is rounding", "is wrong"]),
    (6, "shipped"): ("", ["NCHW has 2 findings", "rank 2, even channel count", "on webgpu: 28 of 28"], []),
    (6, "fault"): (
        "STUDY, HISTORY_PROVIDER = 'softmax.toml', 'webgpu@0.5.0'",
        ["it is Softmax", " 8 depend on order"],
        ["Batch"],
    ),
    (6, "none"): (
        "STUDY, HISTORY_OP, HISTORY_PROVIDER = 'sums.toml', 'Elu', 'cpu'",
        ["cpu has no finding", "History of Elu on cpu", "0 depend on order"],
        ["webgpu"],
    ),
    (7, "shipped"): ("", ["3 of 10 pairs", "reference has 1 finding", "on qnn"], []),
    (7, "fault"): (
        "STUDY, QDQ_OPS, QDQ_PROVIDER = 'softmax.toml', ['MatMul'], 'emulated:fault=tail'",
        ["it is Softmax", "on emulated:fault=tail: 0 of"],
        ["qnn"],
    ),
    (7, "none"): (
        "SHAPES, STUDY, QDQ_OPS, QDQ_PROVIDER = [[4, 6]], 'sums.toml', ['Add'], 'cpu'",
        ["0 of 2 pairs", "cpu has no finding", "that rule, 0 differ"],
        ["qnn"],
    ),
    (8, "shipped"): ("", ["3 reported failures", "2 flagged", "explains 1 of them"], []),
    (8, "fault"): ("PROVIDER = 'emulated:fault=axis'", ["Run here on emulated:fault=axis"], ["subtests: none flagged"]),
    (8, "none"): ("REPORT = 'passed.json'", ["The report has no failure"], ["explains"]),
    (9, "shipped"): (
        "",
        ["First flagged node: gelu", "On cpu: Judged 16 of 16 nodes: none flagged", "a tolerance of atol"],
        [],
    ),
    (9, "fault"): (f"MODEL, PROVIDER = 'model', '{FAULTY_PROVIDER}'", ["First flagged node: product"], ["gelu"]),
    (9, "none"): (
        "MODEL, TARGET = 'model', 0.01",
        ["2 of 2 nodes: none flagged", "To meet 0.01"],
        ["gelu", "First flagged"],
    ),
    (10, "shipped"): ("", ["an emulation, not hardware", "operands tf32", "unit hopper", "--precision tf32"], []),
    (10, "fault"): (
        f"PROVIDER, LENGTHS = '{FAULTY_PROVIDER}', [16, 64]",
        ["has 1 finding", "MatMul is wrong"],
        ["hopper"],
    ),
    (10, "none"): ("PROVIDER, LENGTHS = 'cpu', [16, 64]", ["cpu has no finding", "MatMul is rounding"], ["tf32"]),
    (11, "shipped"): ("", ["[[8, 256]] passes", "mine has 1 finding"], []),
    (11, "fault"): ("OP, SHAPES, KERNEL = 'Exp', [[99]], lambda x: 2.7**x", ["[[99]] fails", "is Exp"], ["Softmax"]),
    (11, "none"): (f"import numpy as np\n{SOFTMAX_SOURCE}", ["passes", "mine has no finding"], []),
}


@pytest.fixture
def notebook_directory(tmp_path):
    """A directory to run a notebook in, with the files that `SETTINGS` refers to."""
    (directory := tmp_path / "notebooks").mkdir()
    (tmp_path / "data").symlink_to(ROOT / "data")
    grid = "[op.ReduceSum]\nshapes = [[[4, 8]], [[4, 64]]]\nattributes = {axes = [1]}\ndomains = ['uniform(0, 1)']\n"
    (directory / "sums.toml").write_text(f"dtypes = ['float32']\nproviders = ['cpu']\ndraws = 4\n{grid}")
    (directory / "softmax.toml").write_text(
        "ops = ['Softmax']\ndtypes = ['float32']\nproviders = ['reference']\ndraws = 1"
    )
    subtest = '{"name": "tanh float32", "status": "PASS"}'
    (directory / "passed.json").write_text(
        f'{{"results": [{{"test": "/webnn/tanh.html", "status": "OK", "subtests": [{subtest}]}}]}}'
    )
    save_case_directory(directory / "wrong_shape", make_single_node_case("Exp", draw_normal(4, 6)), draw_normal(5, 6))
    save_case_directory(
        directory / "unknown", make_single_node_case("com.example.Mine", draw_normal(3, 3)), draw_normal(3, 3)
    )
    nodes = [Node("MatMul", ["x", "w"], ["p"], name="product"), Node("Tanh", ["p"], ["y"], name="squash")]
    save_case_directory(
        directory / "model", Case("model", nodes, {"x": draw_normal(4, 9)}, ["y"], {"w": draw_normal(9, 5) / 3})
    )
    return directory


def run_notebook(notebook_number, parameters, directory):
    """Run notebook `notebook_number` in `directory` with `parameters` appended, and return its code cells."""
    notebook = nbformat.read(NOTEBOOKS[notebook_number], 4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert "parameters" in code_cells[0].metadata["tags"]
    code_cells[0].source += f"\n{parameters}"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": directory}}).execute()
    return code_cells


@pytest.mark.parametrize(
    ("notebook_number", "setting"),
    [
        pytest.param(
            number,
            setting,
            marks=() if setting == "shipped" and number not in EXTENDED_NOTEBOOKS else pytest.mark.extended,
        )
        for number in sorted(NOTEBOOKS)
        for setting in ("shipped", "fault", "none")
    ],
)
def test_the_conclusion_follows_the_parameters(notebook_number, setting, notebook_directory):
    parameters, present, absent = SETTINGS[notebook_number, setting]
    if setting == "shipped" and notebook_number in (2, 4, 6, 7):
        require_providers("webgpu", "qnn")
    code_cells = run_notebook(notebook_number, parameters, notebook_directory)
    conclusion = code_cells[-1].outputs[-1].data["text/plain"]
    assert [text for text in present if text not in conclusion] == [], conclusion
    assert [text for text in absent if text in conclusion] == [], conclusion
    output_data = [output.get("data", {}) for cell in code_cells for output in cell.outputs]
    widget_count = sum("application/vnd.jupyter.widget-view+json" in data for data in output_data)
    assert widget_count == (1 if notebook_number == 2 else 0)  # only notebook 2 shows the explorer
    assert not any("/s]" in data.get("text/plain", "") for data in output_data), "a progress bar was left"


@pytest.mark.parametrize(
    ("notebook_number", "parameters"),
    [(6, "STUDY, HISTORY_OP = 'sums.toml', 'InstanceNormalisation'"), (7, "STUDY, QDQ_OPS = 'sums.toml', ['Sigmiod']")],
)
def test_a_misspelt_op_raises_instead_of_skipping_the_provider(notebook_number, parameters, notebook_directory):
    with pytest.raises(CellExecutionError, match="did you mean"):
        run_notebook(notebook_number, parameters, notebook_directory)


@pytest.mark.parametrize("notebook_number", sorted(NOTEBOOKS))
def test_the_stored_outputs_are_small_and_have_no_absolute_path(notebook_number):
    stored = NOTEBOOKS[notebook_number].read_text(encoding="utf-8")
    assert len(stored.encode()) < 400_000
    assert '"image/png"' in stored
    assert "widget-view" not in stored
    text = re.sub(r'"image/png": "[^"]*"', "", stored)
    assert not re.findall(r"(?<![\w.<])/\w+/\w+|\b[A-Z]:\\\\", text), "an absolute path"
