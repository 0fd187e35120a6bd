"""The smallest study (Abs, float32, one draw), and a function provider for it that imports a second module."""

from studykit import Study

MINIMAL_RUN_ARGUMENTS = ["--ops", "Abs", "--dtypes", "float32", "--draws", 1]
STUDY = Study(ops="Abs", dtypes="float32", providers="cpu", draws=1)
KERNEL_SOURCE = "import helper\ndef run(model, inputs):\n    return helper.size(*inputs.values())\n"


def write_kernel_files(directory, helper_source="size = abs\n"):
    """Write mine.py, and the helper.py that it imports with `helper_source`, into `directory`."""
    (directory / "mine.py").write_text(KERNEL_SOURCE)
    (directory / "helper.py").write_text(helper_source)
