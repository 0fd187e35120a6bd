"""Run a reproducer's page in a headless browser."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..launch import ReproductionResult, ReproductionStatus

_ORIGIN = "http://localhost"  # the browser's requests to it are answered from the directory, and reach no socket
_MEDIA_TYPES = {".mjs": "text/javascript", ".wasm": "application/wasm", ".html": "text/html"}


def run_reproducer_page(
    directory: Path, package_directory: Path, browser_path: str, flags: Sequence[str], timeout_seconds: float
) -> ReproductionResult:
    """Open `reproduce.html` of `directory` with the onnxruntime-web in `package_directory`, and return its result.

    The browser runs in a new thread, because Playwright rejects a thread with an event loop, such as a notebook's. The
    status is CANNOT_RUN if the page fails to load or gives no result within `timeout_seconds`.
    """
    from playwright.sync_api import Error, sync_playwright

    def serve_file(route: Any) -> None:
        """Answer the request of `route` with a file of the package or of the reproducer.

        A missing file gives a 404.
        """
        name = route.request.url.rpartition("/")[2]
        path = package_directory / "dist" / name if "/node_modules/" in route.request.url else directory / name
        if not path.is_file():
            return route.fulfill(status=404)
        return route.fulfill(path=path, content_type=_MEDIA_TYPES.get(path.suffix, "application/octet-stream"))

    def load_page() -> ReproductionResult:
        """Launch the browser, wait for the page to finish, and parse the result that it displays.

        A navigation error or a timeout gives the status CANNOT_RUN.
        """
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=browser_path, args=flags)
            page = browser.new_page()
            page.route("**/*", serve_file)
            try:
                page.goto(f"{_ORIGIN}/reproduce.html")
                page.wait_for_selector("body[data-result]", timeout=timeout_seconds * 1000)
            except Error as error:
                return ReproductionResult(ReproductionStatus.CANNOT_RUN, error.message.partition("\n")[0])
            status_text, _, reason = page.inner_text("#result").partition(": ")
            return ReproductionResult(ReproductionStatus(status_text.lower()), reason)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(load_page).result()
