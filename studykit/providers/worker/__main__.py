"""Start a back end, then run models on it until the kit sends a close request."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import time
from typing import Any

from build_id import compute_build_fingerprint
from protocol import Channel, UnsupportedError

# The kit, or the watchdog if the kit has died, finds a worker's children through the worker, and then kills them all.
# So the worker waits for that. It exits by itself only if both have died.
_LINGER_SECONDS = 5


def _make_error_reply(error: BaseException) -> dict[str, Any]:
    """Return the reply header for `error`: its status (unsupported or failed), its message and its stage."""
    is_unsupported = isinstance(error, (UnsupportedError, NotImplementedError)) or "NOT_IMPLEMENTED" in str(error)
    status = "unsupported" if is_unsupported else "failed"
    message = str(error) if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {error}"
    return {"status": status, "message": message, "stage": getattr(error, "stage", "run")}


def main() -> None:
    """Start the back end that the first message selects, then serve requests until a close request.

    Ignores SIGINT, redirects stdout to stderr and unlinks the shared buffer's file. If the back end cannot start, sends
    the error and returns.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the kit decides what an interrupt stops
    # Runtimes print to stdout, so the channel uses a duplicate of the pipe, and stdout is redirected to the log.
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), sys.argv[1])
    with contextlib.suppress(OSError):  # where a mapped file can be removed, nothing is left if both sides are killed
        os.remove(sys.argv[1])
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    settings, buffers = channel.receive()
    try:
        backend = importlib.import_module(settings["backend"] + "_backend").Backend(settings, buffers)
    except Exception as error:
        channel.send(_make_error_reply(error))
        return
    channel.send({"status": "ok", "release": backend.release, "device": backend.device})
    with contextlib.closing(backend):
        while True:
            request, buffers = channel.receive()
            if request.get("close"):
                break
            if request.get("identify"):
                channel.send({"build": compute_build_fingerprint(getattr(backend, "files", ()))})
                continue
            model, *data = buffers
            feeds = {
                name: (element_type, shape, data[i]) for i, (name, element_type, shape) in enumerate(request["inputs"])
            }
            try:
                outputs = backend.run(request["file"] or model.tobytes(), feeds, request)
            except Exception as error:
                channel.send({**_make_error_reply(error), "restart": getattr(backend, "needs_restart", False)})
                continue
            header: dict[str, Any] = {
                "status": "ok",
                "outputs": [[element_type, list(shape)] for element_type, shape, _ in outputs],
                "placed": getattr(backend, "placements", None),
            }
            channel.send(header, [data for _, _, data in outputs])
    channel.send({"status": "ok"})


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):
        main()
    time.sleep(_LINGER_SECONDS)
    os._exit(0)  # some runtimes crash or hang while they unload
