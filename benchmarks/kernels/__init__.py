"""Correct, lossy and wrong kernels for ONNX ops, written independently of the judge. The labels are model-labelled."""

from .catalogue import generate_problems
from .problem import MODES, Problem

__all__ = ["MODES", "Problem", "generate_problems"]
