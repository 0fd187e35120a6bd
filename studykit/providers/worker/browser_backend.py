"""onnxruntime-web in the user's Chrome, Edge or Chromium, driven by Playwright."""

from __future__ import annotations

import contextlib
import http.server
import json
import secrets
import threading
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright
from protocol import NUMPY_TYPES, Tensor, UnsupportedError, load_model

_FLOAT16_ELEMENT_TYPE = 10  # TensorProto.FLOAT16
_TYPE_NAMES = {**NUMPY_TYPES, 21: "uint4", 22: "int4"}
_ELEMENT_TYPES = {name: element_type for element_type, name in _TYPE_NAMES.items()}
_CONTENT_TYPES = {".mjs": "text/javascript", ".js": "text/javascript", ".wasm": "application/wasm", "": "text/html"}


class Backend:
    """Runs models with onnxruntime-web in a browser page, exchanging tensors over a loopback HTTP server."""

    def __init__(self, settings: dict[str, Any], buffers: list[Any]) -> None:
        """Start the HTTP server and the browser, and initialize the page from `settings`.

        Raises UnsupportedError, after closing the browser, if the page reports an error.
        """
        package = Path(settings["package"])
        self.files = {path.name: path for path in (package / "dist").glob("ort*")}
        self.files["page.mjs"] = Path(__file__).with_name("page.mjs")
        self.payloads: dict[str, bytes] = {"": b"<!doctype html><title>studykit</title>"}
        self.needs_restart = False
        self.exit_stack = contextlib.ExitStack()
        page_url = self._start_server()
        playwright = self.exit_stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(
            executable_path=settings["browser"], args=settings["flags"], headless=settings["headless"]
        )
        self.exit_stack.callback(browser.close)
        self.page = browser.new_page()
        self.page.goto(page_url)
        self.page.evaluate("async () => { globalThis.kit = await import('./page.mjs'); }")
        start_reply = self.page.evaluate("settings => kit.start(settings)", settings["page"])
        if "error" in start_reply:
            self.close()
            raise UnsupportedError(start_reply["error"])
        version = json.loads((package / "package.json").read_text())["version"]
        self.release = f"onnxruntime-web {version}, browser {browser.version}"
        self.device = start_reply["device"]
        self.supports_float16 = start_reply["float16"]

    def _start_server(self) -> str:
        """Serve the page and the tensors on loopback, under a path that no other program can guess; return that URL."""
        files, payloads, prefix = self.files, self.payloads, f"/{secrets.token_hex(16)}/"

        class Handler(http.server.BaseHTTPRequestHandler):
            """Serves the package's files and the input tensors, and receives the output tensors."""

            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def send_body(self, body: bytes | None) -> None:
                """Send `body` as the response, or a 404 if it is None."""
                self.send_response(404 if body is None else 200)
                self.send_header("Content-Type", _CONTENT_TYPES.get(Path(self.path).suffix, "application/octet-stream"))
                self.send_header("Content-Length", str(len(body or b"")))
                self.send_header("Cache-Control", "no-store")
                self.end_headers()
                self.wfile.write(body or b"")

            def do_GET(self) -> None:
                """Respond with the file or payload that the path names under the secret prefix, or with a 404."""
                name = self.path[len(prefix) :] if self.path.startswith(prefix) else "?"
                self.send_body(files[name].read_bytes() if name in files else payloads.get(name))

            def do_POST(self) -> None:
                """Store the body of a POST to outputs.bin; respond to any other path with a 404."""
                self.close_connection = self.path != prefix + "outputs.bin"
                if not self.close_connection:
                    payloads["outputs.bin"] = self.rfile.read(int(self.headers["Content-Length"]))
                self.send_body(None if self.close_connection else b"")

            def log_message(self, *_: Any) -> None:
                """Suppress the server's request log."""

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}{prefix}"

    def run(self, model: Any, feeds: dict[str, Tensor], request: dict[str, Any]) -> list[Tensor]:
        """Run `model` (a path or bytes) on the tensors `feeds` in the page, and return the output tensors.

        Raises UnsupportedError if the browser lacks a type or rejects the model as unsupported, and RuntimeError for
        the page's other errors. Sets `needs_restart` if the page requests that or does not answer.
        """
        proto = load_model(model)
        input_types = {element_type for element_type, _, _ in feeds.values()}
        cast_types = {
            attribute.i
            for node in proto.graph.node
            for attribute in node.attribute
            if attribute.name in ("to", "output_dtype")
        }
        initializer_types = {tensor.data_type for tensor in proto.graph.initializer}
        if not self.supports_float16 and _FLOAT16_ELEMENT_TYPE in input_types | cast_types | initializer_types:
            raise UnsupportedError("this browser's WebGPU adapter lacks shader-f16, so it has no float16")
        if input_types - _TYPE_NAMES.keys():
            raise UnsupportedError(
                f"onnxruntime-web has no tensors of ONNX type {min(input_types - _TYPE_NAMES.keys())}"
            )
        parts = [proto.SerializeToString(), *(bytes(data) for _, _, data in feeds.values())]
        self.payloads["inputs.bin"] = b"".join(parts)
        job = {
            "sizes": [len(part) for part in parts],
            "inputs": [
                [name, _TYPE_NAMES[element_type], list(shape)] for name, (element_type, shape, _) in feeds.items()
            ],
            "level": "disabled" if request["level"] == "off" else request["level"],
        }
        self.needs_restart = True  # until the page answers
        reply = self.page.evaluate("job => kit.run(job)", job)
        self.needs_restart = reply.get("needsRestart", False)
        if "error" in reply:
            error: Any = UnsupportedError(reply["error"]) if reply["unsupported"] else RuntimeError(reply["error"])
            error.stage = reply["stage"]
            raise error
        data = self.payloads.pop("outputs.bin")
        outputs: list[Tensor] = []
        start = 0
        for type_name, shape, size in reply["outputs"]:
            outputs.append((_ELEMENT_TYPES[type_name], shape, data[start : start + size]))
            start += size
        return outputs

    def close(self) -> None:
        """Close the browser and stop Playwright."""
        self.exit_stack.close()
