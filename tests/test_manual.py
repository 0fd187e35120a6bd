"""Run the Python and console examples of the README and the manual, in the order in which a reader meets them."""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

import pytest
from support import ROOT, run_cli

# The pages of one sequence share a directory, because later ones use the files that earlier ones make.
PAGE_SEQUENCES = [
    ["README.md", "docs/testing.md", "docs/method.md", "docs/ci.md", "CONTRIBUTING.md"],
    ["docs/check.md", "docs/files.md", "docs/providers.md"],
    ["docs/studies.md", "docs/tolerances.md"],
    ["docs/bugs.md"],
    ["docs/hardware.md"],
    ["docs/models.md", "docs/ops.md"],
    ["docs/quantized.md", "docs/wpt.md"],
]
# Text that marks an example which is not run, with the reason.
EXCLUDED_EXAMPLES = {
    "hf_hub_download": "it downloads a model, which the test of MiniLM's layers checks already",
    "erf_nan": "it stands for the reader's own case",
    "--original net.onnx": "it needs a model that a later section of its page writes",
    "node-tests": "it collects all of ONNX's node tests, which the tests of the exports do already",
}
FENCED_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<text>.*?)^```", re.M | re.S)
FILE_NAME = re.compile(r"Save this (?:one |file )?as `([^`]+)`")
COMMAND = re.compile(r"^\$ studykit (.*)\n((?:(?!\$ ).*\n)*)", re.M)


@dataclass(frozen=True)
class Example:
    """One script, command or file of the manual."""

    language: str
    text: str
    file_name: str | None = None  # under which the reader is told to save it
    documented_output: str = ""


def read_examples(page):
    """Yield the examples of the Markdown file `page`, with each command of a console block as its own."""
    markdown = (ROOT / page).read_text("utf-8")
    for block in FENCED_BLOCK.finditer(markdown):
        introduction = markdown[: block.start()].rstrip().rpartition("\n")[2]
        file_name = FILE_NAME.search(introduction)
        if block["language"] == "console":
            yield from (Example("console", command, None, output) for command, output in COMMAND.findall(block["text"]))
        elif file_name or block["language"] == "python":
            yield Example(block["language"], block["text"], file_name and file_name[1])


def check_command(example, directory):
    """Run a command; it must accept its input, and judge as many results as the manual shows."""
    process = run_cli(*shlex.split(example.text), cwd=directory)
    if not example.documented_output.startswith("studykit: "):
        assert process.returncode in (0, 1), f"{example.text}: {process.stderr}"
    if judged_count := re.match(r"Judged [\d,]+ of [\d,]+", example.documented_output):
        assert judged_count[0] in process.stdout, example.text


def check_script(example, directory):
    """Run a script, with pytest if it defines tests; it must exit with status 0."""
    (directory / "example.py").write_text(example.text, "utf-8")
    runner = ["-m", "pytest", "-q"] if "\ndef test_" in example.text else []
    process = subprocess.run([sys.executable, *runner, "example.py"], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("pages", PAGE_SEQUENCES, ids=" ".join)
def test_the_examples_run(pages, tmp_path):
    (tmp_path / "data").symlink_to(ROOT / "data")
    for example in (example for page in pages for example in read_examples(page)):
        if any(marker in example.text for marker in EXCLUDED_EXAMPLES):
            continue
        if example.file_name:
            (tmp_path / example.file_name).write_text(example.text, "utf-8")
        elif example.language == "console":
            check_command(example, tmp_path)
        else:
            check_script(example, tmp_path)


def test_every_page_with_examples_is_in_a_sequence():
    pages = ["README.md", "CONTRIBUTING.md", *(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
    pages_with_examples = {page for page in pages if any(read_examples(page))}
    assert pages_with_examples == {page for sequence in PAGE_SEQUENCES for page in sequence}
