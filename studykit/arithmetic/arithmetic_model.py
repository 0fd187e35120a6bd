"""The description of how a provider computes, shared by error budgets, emulations and stored results."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..errors import resolve_choice
from ..formats import FORMATS, RoundingMode, get_dtype_name
from .matrix_units import MATRIX_UNITS

NATIVE = "native"
TF32 = "tf32"
UNFUSED = "unfused"  # each step of a formula computes in float32, and stores its result in the tensors' type
PRECISIONS = ("float32", TF32, "float16", "bfloat16", NATIVE)
HALF_FORMATS = ("float16", "bfloat16")
OPERAND_FORMATS = ("float32", TF32, *HALF_FORMATS)
ACCUMULATOR_FORMATS = ("float32", *HALF_FORMATS)
PROFILES = ("default", "wgsl")
ALL_MATRIX_UNITS = tuple(MATRIX_UNITS)
_MATRIX_UNIT_CHOICES = {"any": ALL_MATRIX_UNITS, "none": ()} | {name: (name,) for name in MATRIX_UNITS}


@dataclass(frozen=True)
class MathLibrary:
    """The accuracy of a provider's math functions, such as exp, log and tanh."""

    profile: str = "default"  # a published table of tolerances: OpenCL's by default, or WGSL's
    format: str = ""  # tolerances are in ULP of this format; by default, of the compute format
    has_absolute_error: bool = False  # a result below 1 may err as much as a result of 1
    use_typical_errors: bool = False  # use the typical errors of conforming functions instead of the tolerances

    @property
    def is_wgsl(self) -> bool:
        """Whether the tolerances are those of WGSL's accuracy table."""
        return self.profile == "wgsl"


@dataclass(frozen=True)
class ArithmeticModel:
    """The formats, rounding modes and hardware features that a provider computes with.

    Formats are given by name. An empty name means a format no narrower than `precision` and the tensors' types.
    """

    precision: str = "float32"  # the format of each operation, or "native" for a 16-bit tensor's type
    rounding: RoundingMode = RoundingMode.NEAREST  # of each operation
    storage: str = ""  # the format of tensors: between nodes, and graph inputs and outputs
    products: str = ""  # the format of the terms of sums
    accumulator: str = ""  # the format of running sums
    sum_rounding: RoundingMode = RoundingMode.NEAREST
    flush_subnormals: bool = True  # whether subnormal numbers may become zero
    library: MathLibrary = MathLibrary()
    operands: str = ""  # the format to which matrix products may round their operands, in any mode
    matrix_units: tuple[str, ...] = ()  # the matrix units that may compute products of narrow operands
    is_cpu: bool = False  # whether the hardware is known to have no matrix unit, so that no cause may name one
    faithful_rounding: bool = False  # whether an operation may return either neighbour of its exact result
    finite_only: bool = False  # whether results are unspecified where an input or a result is NaN or infinite
    separate_bias: bool = False  # whether a 16-bit Conv or Gemm may store its product before it adds the bias
    native_ops: tuple[str, ...] = ()  # with a `precision` of float32: the ops that compute in a 16-bit tensor's type
    float32_ops: tuple[str, ...] = ()  # with a native `precision`: the ops that compute in float32

    def apply_options(
        self,
        precision: str | None = None,
        profile: str | None = None,
        unit: str | None = None,
        operands: str | None = None,
        accumulator: str | None = None,
    ) -> Self:
        """Return a copy of this model with the user's options applied.

        An option that is None or empty is ignored. An unknown value raises InputError. `precision` also resets
        `native_ops`, `float32_ops` and, unless it is given too, `operands`. `profile` also sets `faithful_rounding` and
        `finite_only`.
        """
        arithmetic_model = self
        if precision:
            precision = resolve_choice("precision", precision, PRECISIONS)
            arithmetic_model = replace(arithmetic_model, native_ops=(), float32_ops=())
            if precision == TF32:
                arithmetic_model = replace(arithmetic_model, precision="float32", operands=TF32)
            else:
                arithmetic_model = replace(arithmetic_model, precision=precision, operands="")
        if profile:
            library = MathLibrary(resolve_choice("profile", profile, PROFILES))
            arithmetic_model = replace(
                arithmetic_model, library=library, faithful_rounding=library.is_wgsl, finite_only=library.is_wgsl
            )
        if unit:
            unit = resolve_choice("matrix unit", unit, _MATRIX_UNIT_CHOICES)
            arithmetic_model = replace(arithmetic_model, matrix_units=_MATRIX_UNIT_CHOICES[unit])
        if operands:
            operands = resolve_choice("format of the operands", operands, OPERAND_FORMATS)
            arithmetic_model = replace(arithmetic_model, operands="" if operands == "float32" else operands)
        if accumulator:
            accumulator = resolve_choice("format of the accumulator", accumulator, ACCUMULATOR_FORMATS)
            arithmetic_model = replace(arithmetic_model, accumulator=accumulator)
        return arithmetic_model

    def get_compute_format(self, dtype: np.dtype, op: str = "") -> str:
        """Return the name of the format in which a node of `op` computes when its tensors have type `dtype`.

        float64 stays float64 unless `storage` is set. Otherwise a `precision` other than float32 or "native" is
        returned as is. Otherwise the result is float32, except that a 16-bit `dtype` is kept for `native_ops` or, with
        a native `precision`, for every op outside `float32_ops`.
        """
        name = get_dtype_name(dtype)
        if name == "float64" and not self.storage:
            return name
        if self.precision not in (NATIVE, "float32"):
            return self.precision
        is_native = op not in self.float32_ops if self.precision == NATIVE else op in self.native_ops
        return name if is_native and name in ("float16", "bfloat16") else "float32"

    def get_storage_format(self, dtype: np.dtype) -> str:
        """Return the name of the format of a float `dtype`, or `storage` if that is set and is less precise."""
        name = get_dtype_name(dtype)
        if self.storage and FORMATS[self.storage].eps > FORMATS[name].eps:
            return self.storage
        return name
