"""A user's Python function: `function(model, inputs)` returns the outputs."""

from __future__ import annotations

import importlib
import os
import pickle
import runpy
import sys
from typing import Any

from protocol import Tensor, UnsupportedError, from_array, load_model, to_array


class Backend:
    """Runs models by calling a user's Python function."""

    def __init__(self, settings: dict[str, Any], buffers: list[Any]) -> None:
        """Load the function from the pickle in `buffers`, or else from the file or module that `settings` names.

        Extends `sys.path` with `settings["path"]` and the file's directory. Raises UnsupportedError if the file or
        module has no such function.
        """
        self.release = f"function {settings['version']}"
        self.device = "a Python function"
        self.files: list[str] = []
        sys.path.extend(settings["path"])
        if buffers:  # the kit's own pickle of a live function, straight from the parent process
            self.function = pickle.loads(buffers[0].tobytes())
            return
        module_path, _, name = settings["function"].rpartition(":")
        if module_path.endswith(".py"):
            sys.path.append(os.path.dirname(os.path.abspath(module_path)))
            self.files.append(module_path)
            namespace = runpy.run_path(module_path)
        else:
            namespace = vars(importlib.import_module(module_path))
        if name not in namespace:
            raise UnsupportedError(f"{os.path.basename(module_path)} has no function {name!r}")
        self.function = namespace[name]

    def run(self, model: Any, feeds: dict[str, Tensor], request: dict[str, Any]) -> list[Tensor]:
        """Call the function with `model` as a ModelProto and `feeds` as arrays, and return its outputs as tensors."""
        proto = load_model(model)
        outputs = self.function(proto, {name: to_array(tensor) for name, tensor in feeds.items()})
        if isinstance(outputs, dict):
            outputs = [outputs[output.name] for output in proto.graph.output]
        return [from_array(y) for y in (outputs if isinstance(outputs, (list, tuple)) else [outputs])]

    def close(self) -> None:
        """Do nothing: this back end holds no resources."""
