"""Other releases of a runtime, each installed once into its own cache directory."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import uv
from packaging.version import Version

from ..file_writer import get_cache_directory, is_writable
from ..log import LOGGER
from .base import ProviderUnavailableError

# The first release of each package that works with numpy 2.
_FIRST_NUMPY_2_RELEASES = {"onnxruntime": (1, 19), "onnxruntime-gpu": (1, 19), "onnxruntime-directml": (1, 19)}
_FIRST_NUMPY_2_RELEASES |= {"onnxruntime-openvino": (1, 20), "onnx": (1, 17)}


@dataclass(frozen=True)
class Download:
    """One release of a Python package, to be installed in its own environment."""

    package: str
    release: str
    extra_requirements: tuple[str, ...] = ()

    @property
    def major_minor(self) -> tuple[int, ...]:
        """The release's major and minor number."""
        return tuple(int(part) for part in self.release.split(".")[:2] if part.isdigit())

    @property
    def requirements(self) -> list[str]:
        """The pip requirements of the release's environment, with a compatible numpy."""
        numpy = "numpy<2" if self.major_minor < _FIRST_NUMPY_2_RELEASES.get(self.package, ()) else "numpy"
        return [f"{self.package}=={self.release}", numpy, *self.extra_requirements]

    def ensure_environment(self) -> str:
        """Install the release into its own virtual environment unless it is cached; return that interpreter's path."""
        relative_path = "Scripts/python.exe" if os.name == "nt" else "bin/python"
        interpreter = get_install_directory(self.package, self.release) / relative_path

        def make_install_commands(install_directory: Path) -> list[list[str]]:
            """Return the commands that create the environment in `install_directory` and install the release."""
            create_command = [
                uv.find_uv_bin(),
                "venv",
                "--no-project",
                "--python",
                sys.executable,
                str(install_directory),
            ]
            return [create_command, _make_pip_install_command(str(interpreter), self.requirements)]

        _ensure_installed(self.package, self.release, make_install_commands, interpreter)
        return str(interpreter)

    def ensure_environment_with_onnx(self) -> str:
        """Return the interpreter of the release's environment, with onnx added for a reproducer to read its tensors.

        If onnx cannot be added, the reproducer reports that itself.
        """
        interpreter = self.ensure_environment()
        install_directory = get_install_directory(self.package, self.release)
        with filelock.FileLock(f"{install_directory}.lock"):
            if not (install_directory / "with-onnx").exists():
                command = _make_pip_install_command(interpreter, [*self.requirements, "onnx"])
                if not _run_installer(command, install_directory.parent).returncode:
                    (install_directory / "with-onnx").touch()
        return interpreter

    @property
    def is_cached(self) -> bool:
        """Whether the release is completely installed in the cache."""
        return is_installed(self.package, self.release)


def _run_installer(
    command: list[str], directory: Path | None = None, environment: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run the uv, pip or npm `command` in `directory`, with the extra `environment`, and capture its output.

    If the home directory is read-only, the installers' caches go into the kit's cache.
    """
    variables = os.environ | (environment or {})
    if not is_writable(Path(os.path.expanduser("~"))):
        variables = {
            "UV_CACHE_DIR": str(get_cache_directory() / "uv"),
            "npm_config_cache": str(get_cache_directory() / "npm"),
        } | variables
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", cwd=directory, env=variables
    )


def _make_pip_install_command(interpreter: str, requirements: list[str]) -> list[str]:
    """Return the uv command that installs `requirements`, from wheels only, for `interpreter`."""
    return [uv.find_uv_bin(), "pip", "install", "--only-binary", ":all:", "--python", interpreter, *requirements]


def list_python_releases(package: str) -> list[str]:
    """Return the releases of `package` that have a wheel for this Python, oldest first.

    uv installs them, but only pip can list them.
    """
    index_url = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    command = [sys.executable, "-m", "pip", "index", "versions", "--json", "--only-binary", ":all:", package]
    listing = _run_listing_command(package, command, {"PIP_INDEX_URL": index_url} if index_url else {})
    return sorted(listing["versions"], key=Version)


def list_npm_releases(package: str) -> list[str]:
    """Return the releases of the npm `package` that are not prereleases, oldest first."""
    listing = _run_listing_command(package, [_find_npm(package), "view", package, "versions", "--json"], {})
    return sorted((release for release in listing if "-" not in release), key=Version)


def _run_listing_command(package: str, command: list[str], environment: dict[str, str]) -> Any:
    """Run `command`, which lists the releases of `package`, and return its parsed JSON output.

    Raises ProviderUnavailableError if `command` fails.
    """
    completed_process = _run_installer(command, environment=environment)
    if completed_process.returncode:
        raise ProviderUnavailableError(
            f"cannot list the releases of {package}: {' '.join(completed_process.stderr.split())[-200:]}"
        )
    return json.loads(completed_process.stdout)


def _find_npm(package: str) -> str:
    """Return the path of npm; raise ProviderUnavailableError, naming `package`, if it is not installed."""
    npm = shutil.which("npm")
    if not npm:
        raise ProviderUnavailableError(f"fetching {package} needs npm: install Node.js")
    return npm


def get_install_directory(package: str, release: str) -> Path:
    """Return the cache directory for `release` of `package`."""
    return get_cache_directory() / f"{package}-{release}"


def is_installed(package: str, release: str) -> bool:
    """Return True if `release` of `package` is completely installed in the cache."""
    return (get_install_directory(package, release) / "complete").exists()


def ensure_npm_package(package: str, release: str) -> Path:
    """Install `release` of the npm `package` unless it is cached, and return the package's directory."""
    package_directory = get_install_directory(package, release) / "node_modules" / package

    def make_install_commands(prefix: Path) -> list[list[str]]:
        """Return the npm command, in a list, that installs the release under `prefix`."""
        npm = _find_npm(package)
        return [[npm, "install", "--ignore-scripts", "--no-save", "--prefix", str(prefix), f"{package}@{release}"]]

    _ensure_installed(package, release, make_install_commands, package_directory)
    return package_directory


def _ensure_installed(
    package: str, release: str, make_commands: Callable[[Path], list[list[str]]], expected_path: Path
) -> None:
    """Install `release` of `package` by running `make_commands(install_directory)`, under a file lock.

    Nothing is done if the release is cached and `expected_path` exists. Raises ProviderUnavailableError on failure. The
    install directory is deleted before an installation, and again after a failed one.
    """
    install_directory = get_install_directory(package, release)
    install_directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{install_directory}.lock"):
        # An interpreter is a symbolic link, whose target may have been removed.
        if is_installed(package, release) and expected_path.exists():
            return
        commands = make_commands(install_directory)
        LOGGER.info("Installing %s %s into the cache (once)...", package, release)
        shutil.rmtree(install_directory, ignore_errors=True)
        for command in commands:
            completed_process = _run_installer(command, install_directory.parent)
            if completed_process.returncode:
                shutil.rmtree(install_directory, ignore_errors=True)
                installer_output = " ".join(completed_process.stderr.split())
                raise ProviderUnavailableError(_describe_install_failure(package, release, installer_output))
        (install_directory / "complete").touch()


def _describe_install_failure(package: str, release: str, output: str) -> str:
    """Return the error message for a failed installation of `release` of `package`, from the installer's `output`."""
    if "no version of" in output or "No matching version" in output:
        return f"there is no release {release} of {package}"
    if "no wheels" in output or "no usable wheels" in output:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return f"{package} {release} has no wheel for Python {version} here; name another with the option python="
    return f"installing {package} {release} failed: {output[-300:]}"
