"""onnx's ReferenceEvaluator."""

from __future__ import annotations

from typing import Any

import onnx
from onnx.reference import ReferenceEvaluator
from protocol import Tensor, from_array, load_model, to_array


class Backend:
    """Runs models with onnx's ReferenceEvaluator."""

    def __init__(self, settings: dict[str, Any], buffers: list[Any]) -> None:
        """Record onnx's version as the release. `settings` and `buffers` are ignored."""
        self.release, self.device = f"onnx {onnx.__version__}", "CPU"

    def run(self, model: Any, feeds: dict[str, Tensor], request: dict[str, Any]) -> list[Tensor]:
        """Evaluate `model` (a path or bytes) on the tensors `feeds`, and return the output tensors."""
        inputs = {name: to_array(tensor) for name, tensor in feeds.items()}
        return [from_array(y) for y in ReferenceEvaluator(load_model(model)).run(None, inputs)]

    def close(self) -> None:
        """Do nothing: this back end holds no resources."""
