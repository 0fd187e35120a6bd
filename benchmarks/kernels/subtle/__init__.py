"""16-bit kernels whose faults raise the error 2 to 8 times, written independently of the judge.

The labels are model-labelled.
"""

from .catalogue import generate_subtle_problems
from .problem import FaultRecord, SubtleProblem

__all__ = ["FaultRecord", "SubtleProblem", "generate_subtle_problems"]
