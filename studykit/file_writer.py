"""Write files atomically, and never overwrite an input or a file that studykit did not write."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

from .errors import InputError

PARTIAL_SUFFIX = ".studykit-partial"  # the suffix of a file that is being written
HASH_DIRECTORY_NAME = ".written"  # holds a result directory's own hashes, so that they stay valid when it is moved
_CI_REPORT_HEADER = re.compile(
    rb'<\?xml[^>]*>\s*<testsuites [^>]*name="studykit"|\{\s*"run_info": \{\s*"harness": "studykit"'
)
_HEADER_BYTES = 256  # more than either of those headers


def get_cache_directory() -> Path:
    """Return studykit's cache directory: STUDYKIT_CACHE if set, else the user's cache directory.

    If the latter is not writable, a temporary directory is used. Only that temporary directory is created here; if that
    fails, the unwritable default is returned.
    """
    if configured := os.environ.get("STUDYKIT_CACHE"):
        return Path(configured)
    default = Path(platformdirs.user_cache_dir("studykit"))
    return default if is_writable(default) else _create_temporary_cache() or default


def is_writable(directory: Path) -> bool:
    """Return True if this process can write in `directory`, or can create it.

    Always False for a relative `directory`.
    """
    existing = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    return directory.is_absolute() and existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


@functools.cache
def _create_temporary_cache() -> Path | None:
    """Return a directory among the temporary files that only this user can write, or None if there can be none.

    The cache holds code that is run, so a directory that someone else has prepared under its name is not used. The
    directory is created if necessary, and the result is cached for the process.
    """
    try:
        if hasattr(os, "getuid"):
            directory = Path(tempfile.gettempdir()) / f"studykit-{os.getuid()}"
            with contextlib.suppress(FileExistsError):
                directory.mkdir(mode=stat.S_IRWXU)
            status = directory.lstat()
            if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | stat.S_IRWXU:
                return directory
        return Path(tempfile.mkdtemp(prefix="studykit-"))
    except OSError:
        return None


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as a Path with `~` expanded, since no shell does that in a notebook."""
    return Path(path).expanduser()


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` through a temporary file, so that a failure leaves the old file intact.

    Parent directories are created and symbolic links are followed. A device or a pipe is written directly.
    """
    if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
        path.write_bytes(content)
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _get_hash_file(path: Path) -> Path:
    """Return the path of the file that holds the hash of what studykit last wrote to `path`.

    It is in the subdirectory `HASH_DIRECTORY_NAME` next to `path` if that exists, and otherwise in the cache directory.
    """
    target = path.resolve()
    if (target.parent / HASH_DIRECTORY_NAME).is_dir():
        return target.parent / HASH_DIRECTORY_NAME / target.name
    return get_cache_directory() / "written" / hashlib.sha256(os.fsencode(target)).hexdigest()[:32]


def is_ci_report(path: Path) -> bool:
    """Return True if `path` is a JUnit file or a wptreport.json written by studykit.

    Nobody edits those, so they need no recorded hash.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_CI_REPORT_HEADER.match(file.read(_HEADER_BYTES)))


def is_safe_to_overwrite(path: Path) -> bool:
    """Return True if `path` is absent, empty, a CI report, or unchanged since studykit wrote it.

    Anything that is not a regular file, such as a directory or a device, also gives True.
    """
    if not path.is_file() or not path.stat().st_size or is_ci_report(path):
        return True
    hash_file = _get_hash_file(path)
    return hash_file.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() in hash_file.read_text().split()


def check_output_paths(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = (), force: bool = False) -> None:
    """Raise InputError if any of `outputs` is a directory, is repeated, is in `inputs` or is unsafe to overwrite.

    `force` allows the last two. None entries are ignored. Call this before doing any work.
    """
    output_paths = [path for path in outputs if path]
    input_paths = [path for path in inputs if path and path.exists()]
    for index, path in enumerate(output_paths):
        if path.is_dir():
            raise InputError(f"{path} is a directory; name a file")
        if any(path.resolve() == other.resolve() for other in output_paths[:index]):
            raise InputError(f"{path} is named for two outputs")
        if not force and path.is_file() and any(path.samefile(source) for source in input_paths):
            raise InputError(f"{path} is an input too; name another file, or replace it with --force")
        if not force and not is_safe_to_overwrite(path):
            raise InputError(f"{path} is not as studykit wrote it; name another file, or replace it with --force")


def check_output_directory(directory: Path | None) -> None:
    """Raise InputError if `directory` exists and is not a directory. None is accepted."""
    if directory and directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file, not a directory")


def write_output(path: Path, content: bytes, force: bool = False) -> None:
    """Atomically write `content` to the user's file `path`, and record its hash.

    Raise InputError if that would overwrite other content that studykit did not write, unless `force` is true. A
    directory at `path` always raises InputError.
    """
    if not (path.is_file() and path.read_bytes() == content):
        check_output_paths([path], force=force)
    hash_file = _get_hash_file(path)
    new_hash = hashlib.sha256(content).hexdigest()
    # Both hashes are recorded while the file changes, so that the record stays valid after an interruption.
    previous_hashes = hash_file.read_text().split()[-1:] if hash_file.is_file() else []
    _write_hashes(hash_file, [*previous_hashes, new_hash])
    write_atomically(path, content)
    _write_hashes(hash_file, [new_hash])


def _write_hashes(hash_file: Path, hashes: list[str]) -> None:
    """Write `hashes` to `hash_file`, ignoring file system errors.

    Without a hash the file is merely treated as foreign next time, so a read-only cache is not an error. The parent
    directory is created if necessary.
    """
    with contextlib.suppress(OSError):
        hash_file.parent.mkdir(parents=True, exist_ok=True)
        hash_file.write_text(" ".join(hashes))


def find_unused_path(path: Path, is_in_use: Callable[[Path], bool]) -> Path:
    """Return the first of `path`, `<stem>-2<suffix>`, `<stem>-3<suffix>`, ... for which `is_in_use` is false."""
    numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered_paths) if not is_in_use(candidate))
