"""Arithmetics that evaluate a formula exactly, with error bounds, or with every operation rounded."""

from .arithmetic_model import ArithmeticModel, MathLibrary
from .budget import BudgetArithmetic
from .emulation import EmulatedArithmetic, KernelConfig
from .exact import Arithmetic
from .fault_injection import FaultInjection, Narrowing, OffByOneFault
from .truncation_error import MatmulBoundOptions
from .value import Value, concatenate, stack

__all__ = [
    "Arithmetic",
    "ArithmeticModel",
    "BudgetArithmetic",
    "EmulatedArithmetic",
    "FaultInjection",
    "KernelConfig",
    "MathLibrary",
    "MatmulBoundOptions",
    "Narrowing",
    "OffByOneFault",
    "Value",
    "concatenate",
    "stack",
]
