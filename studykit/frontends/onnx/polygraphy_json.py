"""Read the JSON files of Polygraphy's --save-inputs and --save-outputs, whose arrays are .npy files in base64."""

import base64
import io
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import MAX_TENSOR_BYTES, InputError, read_text
from ...formats import Array
from .array_loader import ArrayEntry, read_npy, translate_read_errors

_RUNNER_TIMESTAMP = re.compile(r"-\d\d/\d\d/\d\d-\d\d:\d\d:\d\d$")  # it would give each run's rows another name


def read_polygraphy_json(path: Path) -> list[list[ArrayEntry]]:
    """Return the entries of each iteration in the file `path`. Those of outputs carry their runner's name.

    Raise `InputError` if the file is invalid or has no iteration.
    """
    text = read_text(path, MAX_TENSOR_BYTES)
    try:
        iterations = _list_iterations(json.loads(text), path)
        sets = [
            [
                ArrayEntry(name, str(path), partial(_decode_array, path, name, value), runner)
                for name, value in arrays.items()
            ]
            for runner, arrays in iterations
        ]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"{path}: not the JSON of Polygraphy's --save-inputs or --save-outputs, or truncated"
        ) from None
    if not sets:
        raise InputError(f"{path}: it holds no iteration")
    return sets


def _list_iterations(content: Any, path: Path) -> list[tuple[str, Any]]:
    """Return each iteration's runner name, which is empty for inputs, and its encoded arrays by name.

    Raise `InputError` if `content` is from trtexec's --exportOutput.
    """
    if isinstance(content, dict) and "lst" in content:
        return [
            (_RUNNER_TIMESTAMP.sub("", runner), iteration["outputs"])
            for runner, iterations in content["lst"]
            for iteration in iterations
        ]
    feeds = content if isinstance(content, list) else [content]
    if any(isinstance(feed.get("dimensions"), str) for feed in feeds):
        raise InputError(f"{path}: trtexec's --exportOutput keeps too few digits to judge; use --dumpRawBindingsToFile")
    return [("", feed) for feed in feeds]


def _decode_array(path: Path, name: str, encoded: Any) -> Array:
    """Decode the base64 .npy data `encoded` of tensor `name` in `path`; raise `InputError` if pickled or invalid."""
    description = f"{path}: {name!r}"
    if isinstance(encoded, dict):
        encoded = encoded.get("values", encoded)
    if isinstance(encoded, dict) and "tensor" in encoded:
        raise InputError(
            f"{description} is a pickled PyTorch tensor, which is never loaded; give Polygraphy numpy arrays"
        )
    if not isinstance(encoded, dict) or not isinstance(encoded.get("array"), str):
        raise InputError(f"{description} is not an array as Polygraphy saves one")
    with translate_read_errors(path, "Polygraphy JSON"):
        return read_npy(io.BytesIO(base64.b64decode(encoded["array"], validate=True)), description)
