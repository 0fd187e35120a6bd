"""ONNX graphs: topological order, the interpreter, optimizer rewrites and tiling."""

from .interpreter import GraphInterpreter, Trace, evaluate_graph, round_outputs
from .node_evaluation import AttributeOverride, EvaluationOptions, Tensor, TensorScaling

__all__ = [
    "AttributeOverride",
    "EvaluationOptions",
    "GraphInterpreter",
    "Tensor",
    "TensorScaling",
    "Trace",
    "evaluate_graph",
    "round_outputs",
]
