"""onnxruntime-web in a browser: `wasm`, `webgpu-browser` and `webnn`."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...arithmetic import ArithmeticModel
from ...case import Case
from ...errors import resolve_choice
from .. import releases
from ..base import ProviderUnavailableError
from ..launch import LaunchConfig, LaunchKind, ReproductionResult
from ..spec import ProviderSpec
from ..subprocess_provider import SubprocessProvider
from .browser_reproducer import run_reproducer_page

DEFAULT_WEB_RELEASE = "1.31.1"
_BROWSER_COMMANDS = "google-chrome google-chrome-stable chrome microsoft-edge msedge chromium chromium-browser"
_BROWSER_INSTALL_PATHS = (
    r"C:\Program Files\Google\Chrome\Application\chrome.exe",
    r"C:\Program Files (x86)\Microsoft\Edge\Application\msedge.exe",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Microsoft Edge.app/Contents/MacOS/Microsoft Edge",
)


@dataclass(frozen=True)
class _BrowserBackend:
    """An execution provider of onnxruntime-web, with its launch settings and its default arithmetic model."""

    execution_provider: str
    script: str  # the bundle that contains it
    flags: tuple[str, ...] = ()  # the browser flags that it needs
    precision: str = "native"  # WebNN lets a back end compute float16 tensors in float16, as WebGPU does
    profile: str = "default"
    runs_on_cpu: bool = False
    has_device_type: bool = False  # whether it takes the option deviceType


_BACKENDS = {
    "wasm": _BrowserBackend("wasm", "ort.wasm.min.mjs", precision="float32", runs_on_cpu=True),
    "webgpu-browser": _BrowserBackend("webgpu", "ort.webgpu.min.mjs", ("--enable-unsafe-webgpu",), profile="wgsl"),
    "webnn": _BrowserBackend(
        "webnn", "ort.all.min.mjs", ("--enable-features=WebMachineLearningNeuralNetwork",), has_device_type=True
    ),
}


def find_browser(browser_name: str = "") -> str:
    """Return the path of the browser `browser_name` or STUDYKIT_BROWSER, or else of the first one installed.

    Raises ProviderUnavailableError if there is none.
    """
    browser_name = browser_name or os.environ.get("STUDYKIT_BROWSER", "")
    candidates = [browser_name] if browser_name else [*_BROWSER_COMMANDS.split(), *_BROWSER_INSTALL_PATHS]
    browser_path = next(filter(None, map(shutil.which, candidates)), None)
    if not browser_path:
        hint = "install Chrome, Edge or Chromium, or name one in STUDYKIT_BROWSER"
        raise ProviderUnavailableError(f"there is no browser at {browser_name}" if browser_name else hint)
    return browser_path


class BrowserProvider(SubprocessProvider):
    """Runs cases with onnxruntime-web in a browser that Playwright drives."""

    shutdown_timeout_seconds = 5.0  # to close the browser and remove its profile

    def __init__(self, spec: ProviderSpec) -> None:
        """Select the back end that `spec` names, and parse the browser's options.

        For WebNN, `deviceType` defaults to "cpu", and an unknown one raises InputError.
        """
        backend = _BACKENDS[spec.name]
        self.runs_on_cpu = backend.runs_on_cpu
        super().__init__(spec, ArithmeticModel().apply_options(backend.precision, backend.profile))
        self.backend, self.script = backend.execution_provider, backend.script
        self.flags = _merge_feature_flags([*backend.flags, *self.options.pop("flags", "").split()])
        self.browser, self.package = self.options.pop("browser", ""), self.options.pop("package", "")
        self.is_headless = self.options.pop("headless", "1") != "0"
        if self.options.pop("jsep", "0") != "0":  # the older of the two WebGPU implementations
            self.script = "ort.all.min.mjs"
        if backend.has_device_type:
            self.options["deviceType"] = resolve_choice(
                "deviceType", self.options.get("deviceType", "cpu"), ("cpu", "gpu", "npu")
            )

    def check_tools(self) -> str:
        """Return the browser's path; raise ProviderUnavailableError if it or Playwright is not installed."""
        if not importlib.util.find_spec("playwright"):
            raise ProviderUnavailableError(f"{self.label} needs Playwright: pip install playwright")
        return find_browser(self.browser)

    @property
    def release_package(self) -> str:
        """The npm package that contains the runtime."""
        return "onnxruntime-web"

    def list_releases(self) -> list[str]:
        """Return the versions of onnxruntime-web on npm, oldest first and without previews."""
        return releases.list_npm_releases(self.release_package)

    def describe_pending_download(self) -> str | None:
        """Return the name and default version of onnxruntime-web, or None if that is cached.

        Raises ProviderUnavailableError if Playwright or the browser is missing.
        """
        self.check_tools()
        if releases.is_installed(self.release_package, DEFAULT_WEB_RELEASE):
            return None
        return f"{self.release_package} {DEFAULT_WEB_RELEASE}"

    def get_launch_config(self, case: Case, release: str) -> LaunchConfig:
        """Return a configuration for a page that loads the version of onnxruntime-web in `release`."""
        level = self.get_optimization_level(case)
        settings = {
            "release": self.parse_release(release).get(self.release_package),
            "script": self.script,
            "provider": {"name": self.backend, **self.options},
            "flags": self.flags,
            "level": "disabled" if level == "off" else level,
        }
        return LaunchConfig(LaunchKind.BROWSER, settings)

    def run_reproducer(self, directory: Path, launch: LaunchConfig) -> ReproductionResult:
        """Open the page in `directory` in this provider's browser, with the release in `launch`; return its result.

        That release is installed if necessary, unless the option `package` names a build to use instead.
        """
        package_directory = Path(
            self.package or releases.ensure_npm_package(self.release_package, launch.settings["release"])
        )
        return run_reproducer_page(directory, package_directory, self.check_tools(), self.flags, self.timeout)

    def get_worker_settings(self) -> tuple[dict[str, Any], list[bytes]]:
        """Return the worker's browser and page settings, and no buffers. Installs onnxruntime-web if necessary.

        Raises ProviderUnavailableError if Playwright, the browser or the package's script is missing.
        """
        browser = self.check_tools()
        package = Path(
            self.package or releases.ensure_npm_package(self.release_package, self.spec.release or DEFAULT_WEB_RELEASE)
        )
        if not (package / "dist" / self.script).is_file():
            raise ProviderUnavailableError(f"{package} is not a build of onnxruntime-web with dist/{self.script}")
        page_settings = {"name": self.backend, "script": self.script, "options": self.options}
        launch_settings = {"browser": browser, "flags": self.flags, "headless": self.is_headless}
        return {"backend": "browser", "package": str(package), "page": page_settings, **launch_settings}, []


def _merge_feature_flags(flags: list[str]) -> list[str]:
    """Return `flags` with all --enable-features flags joined into one, since Chromium reads only the last."""
    prefix = "--enable-features="
    features = [flag.removeprefix(prefix) for flag in flags if flag.startswith(prefix)]
    other_flags = [flag for flag in flags if not flag.startswith(prefix)]
    return [*other_flags, prefix + ",".join(features)] if features else other_flags
