"""A fingerprint of the code that this process runs, so that the kit can tell a rebuilt provider from the last one."""

from __future__ import annotations

import contextlib
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_CODE_FILE_PATTERN = re.compile(r"\.(py|pyd|dll|dylib|so(\.\d+)*)$")
_PROCESS_MAPS_PATH = Path("/proc/self/maps")  # on Linux, every library that is loaded, a GPU's driver among them


def _iterate_loaded_files() -> Iterator[Path]:
    """Yield the path of each imported module and, on Linux, of each mapped library."""
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str):
            yield Path(file)
    for line in _PROCESS_MAPS_PATH.read_text().splitlines() if _PROCESS_MAPS_PATH.exists() else ():
        if "/" in line and _CODE_FILE_PATTERN.search(line):
            yield Path(line[line.index("/") :])


def _iterate_code_files(directory: Path) -> Iterator[Path]:
    """Yield the code files in `directory` and, recursively, in its packages: code that may be loaded later."""
    for path in directory.iterdir():
        if _CODE_FILE_PATTERN.search(path.name):
            yield path
        elif (path / "__init__.py").is_file():
            yield from _iterate_code_files(path)


def compute_build_fingerprint(extra_paths: Iterable[str]) -> str:
    """Return a hash of the path, size and modification time of every loaded code file.

    It also covers the code in the directories of the user's own modules and of `extra_paths`. The worker's own modules
    and inaccessible files are skipped.
    """
    worker_directory = Path(__file__).parent
    files = {path for path in _iterate_loaded_files() if path.parent != worker_directory}
    install_prefixes = (sys.prefix, sys.base_prefix)
    user_modules = [path for path in files if path.suffix == ".py" and not str(path).startswith(install_prefixes)]
    for directory in {path.parent for path in (*user_modules, *(Path(name).absolute() for name in extra_paths))}:
        with contextlib.suppress(OSError):
            files.update(_iterate_code_files(directory))
    digest = hashlib.sha256()
    for path in sorted(files):
        with contextlib.suppress(OSError):
            file_stat = path.stat()
            digest.update(repr((str(path), file_stat.st_size, file_stat.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]
