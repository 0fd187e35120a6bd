"""Hashes of the judging code, so that an upgrade invalidates only the rows that it could change."""

import ast
import hashlib
import uuid
from functools import cache
from pathlib import Path

from ..ops import FAMILY_OF, OPS, Op

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_PROCESS_ID = uuid.uuid4()
_JUDGING_SOURCE_PATTERNS = (
    "formats.py ulp.py case.py verdicts.py arithmetic/*.py graph/*.py bounds/*.py diagnosis/*.py verdict/*.py "
    "ops/definition.py ops/signature.py ops/data_movement.py ops/topk.py providers/emulated.py "
    "providers/onnxruntime/plugins.py results/record_builder.py results/large.py execution/emulation_samples.py "
    "results/summary.py results/error_map.py generators/worst_case_search.py reporting/explanation_text.py "
    "results/error_profile.py"
)


@cache
def _parse_without_docstrings(path: Path) -> ast.Module:
    """Return the AST of the Python file at `path`, with its docstrings replaced by `pass`."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    definitions = [tree]
    for definition in definitions:  # the list grows during the iteration, as nested definitions are appended
        if ast.get_docstring(definition) is not None:
            definition.body[0] = ast.Pass()
        definitions += [node for node in definition.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]  # type: ignore[misc]
    return tree


def _hash_source_files(paths: set[Path]) -> str:
    """Return a 12-digit hash of the code in `paths` that ignores comments, docstrings and layout."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        body = [node for node in _parse_without_docstrings(path).body if not isinstance(node, ast.Pass)]
        digest.update(ast.unparse(ast.Module(body, [])).encode())
    return digest.hexdigest()[:12]


@cache
def _hash_common_code() -> str:
    """Return the hash of the judging code that all ops use."""
    return _hash_source_files(
        {path for pattern in _JUDGING_SOURCE_PATTERNS.split() for path in _PACKAGE_DIRECTORY.glob(pattern)}
    )


@cache
def _hash_op_family(family_name: str | None) -> str:
    """Return the hash of the ops module `family_name` and the sibling modules that it imports; of all if None."""
    directory = _PACKAGE_DIRECTORY / "ops"
    files = [directory / f"{family_name}.py"] if family_name else list(directory.glob("*.py"))
    for path in files:
        for node in _parse_without_docstrings(path).body:
            if isinstance(node, ast.ImportFrom) and node.level == 1:
                modules = [node.module] if node.module else [alias.name for alias in node.names]
                files += {directory / f"{module}.py" for module in modules} - set(files)
    return _hash_source_files(set(files))


def compute_judge_version(op: str | None = None) -> str:
    """Return the version hash of the code that judges the catalogue op `op`; for None, that for any other graph.

    The hash of a user-registered `op`, or of any other graph, also covers the source of the user's ops.
    """
    version = f"{_hash_common_code()}.{_hash_op_family(FAMILY_OF.get(op or ''))}"
    user_ops = [
        definition for name, definition in OPS.items() if name not in FAMILY_OF and (name == op or op not in OPS)
    ]
    return f"{version}.{_hash_user_ops(user_ops)}" if user_ops else version


def _hash_user_ops(ops: list[Op]) -> str:
    """Return a hash of the source files that define the formulas of the user-registered `ops`.

    A formula without a source file, as in a notebook, gets a different hash in each process.
    """
    digest = hashlib.sha256()
    for op in ops:
        code = getattr(op.formula, "__code__", None)
        path = Path(code.co_filename if code else "")
        digest.update(path.read_bytes() if path.is_file() else f"{_PROCESS_ID}{id(op)}".encode())
    return digest.hexdigest()[:12]


def get_common_version(judge_version: str) -> str:
    """Return the component of `judge_version` that is common to all ops."""
    return judge_version.partition(".")[0]
