"""The types that define an op: its formula, its algorithm variants and its configuration grid."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import onnx

from ..arithmetic import Arithmetic, Value
from ..formats import Array, get_dtype_name, get_float_format, is_float
from ..verdicts import Verdict
from . import signature, tiling_rules
from .signature import Signature

Formula = Callable[..., Any]  # (arithmetic, *inputs, **attributes) -> a Value, or several
Shape = Sequence[int]
VECTOR_TAIL_LENGTHS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17)  # around the vector widths, where tail code runs
FLAG_VALUES = (0, 1)


@dataclass(frozen=True)
class AlgorithmVariant:
    """An alternative algorithm of an op, and the verdict for a provider that uses it."""

    name: str
    verdict: Verdict
    description: str  # a noun phrase, for causes
    formula: Formula
    changes_exact_result: bool = False  # another interpretation of the ONNX specification, with another exact result
    is_tile_local: bool = False  # it can be detected in any tile, regardless of the tile's position


def define_accepted_variant(name: str, description: str, formula: Formula) -> AlgorithmVariant:
    """Return a variant with the verdict `rounding`: an algorithm that correct kernels use."""
    return AlgorithmVariant(name, Verdict.ROUNDING, description, formula)


def define_spec_alternative(name: str, description: str, formula: Formula) -> AlgorithmVariant:
    """Return a variant with the verdict `rounding` and a different exact result that ONNX also allows.

    It follows another interpretation of ONNX's text, function body or tests.
    """
    return AlgorithmVariant(name, Verdict.ROUNDING, description, formula, changes_exact_result=True)


def define_lossy_variant(name: str, description: str, formula: Formula) -> AlgorithmVariant:
    """Return a variant with the verdict `inaccurate`: the right formula, in a form that loses precision."""
    return AlgorithmVariant(name, Verdict.INACCURATE, description, formula)


def define_faulty_variant(
    name: str, description: str, formula: Formula, is_tile_local: bool = False
) -> AlgorithmVariant:
    """Return a variant with the verdict `wrong`: an incorrect formula that kernels have been known to compute.

    `is_tile_local` says that the fault can be detected in any tile, regardless of its position.
    """
    return AlgorithmVariant(name, Verdict.WRONG, description, formula, is_tile_local=is_tile_local)


@dataclass(frozen=True)
class FastAlgorithm:
    """A tile-based algorithm, such as Winograd's, whose error depends on a whole tile's inputs.

    It has its own error bound, which is never combined with those of the op's variants.
    """

    name: str
    description: str
    formula: Formula
    required_primitive: str  # the primitive that the op's own formula records where this algorithm applies
    narrowest_accepted_format: str | None  # the narrowest in which it is precise enough; None if there is none
    period: int = 0  # the side length of its output tiles, with which its error repeats
    has_uneven_error: bool = False  # whether the error varies widely between the positions of a tile


VariantT = TypeVar("VariantT", AlgorithmVariant, FastAlgorithm)


@dataclass(frozen=True)
class Config:
    """One configuration in an op's grid: input shapes, attributes and how to run them."""

    shapes: Sequence[Shape | None]  # of the generated inputs; None omits an optional one
    attrs: dict[str, Any] = field(default_factory=dict)  # one named like an input becomes a constant input
    core: bool = False  # run on every domain, many times; otherwise once, on the first domain
    constant: bool = False  # the inputs after the first are initializers
    types: Sequence[str] = ()  # per input; "" or absent is the study's dtype
    opset: int = 0  # 0 is the op's own
    integers: bool | None = None  # only for integer types, or only for floats
    outputs: int = 0  # the number to request; 0 is the op's required outputs
    left_out: Sequence[int] = ()  # the indices of those outputs that are not requested


def make_config(*shapes: Shape | None, **attrs: Any) -> Config:
    """Return a configuration with the input `shapes` and `attrs`, which runs once, on the op's first input domain."""
    return Config(shapes, attrs)


def make_core_config(*shapes: Shape | None, **attrs: Any) -> Config:
    """Return a core configuration, which runs on every input domain and on which tolerances are measured."""
    return Config(shapes, attrs, core=True)


def add_initializer_configs(*configs: Config) -> Iterator[Config]:
    """Yield each of `configs` with its parameters as graph inputs, and again with them as initializers.

    The initializer copy is never a core configuration.
    """
    for config in configs:
        yield config
        yield replace(config, constant=True, core=False)


@dataclass(frozen=True)
class Op:
    """The definition of an op: its formula, its algorithm variants and the configurations to test it on.

    Args:
        name: The op's name; `domain.Name` outside ONNX's own domain.
        formula: A function of the arithmetic, the inputs (positional) and the attributes (keyword-only) that
            returns the output or a list of outputs. It is the oracle, so it must be accurate wherever its inputs
            allow.
        grid: The configurations to test. Without any, the op is judged in graphs, but no study includes it.
        domains: The input domains for float types, such as "uniform(-1, 1)". The first is the main one.
        variants: Other algorithms, correct or faulty, by which a provider's result may be explained.
        integer_domains: The input domains for integer types.
        description: What messages call `formula`.
        opset: The opset whose schema `formula` implements.
        tiling: The rule that gives the input windows from which a window of the output is computed.
        workspace_size: A function of the node's layout that counts the formula's intermediate elements.
        infer_output_shape: A function of the node's layout that gives a tile's output shape, if ONNX cannot.
        is_selection: Whether each result is an input element or its negative, so rounding commutes with the op.
        prepare_inputs: A function of (inputs, config, domain) that makes generated inputs valid, in place.
        required_attributes: A function of the input shapes that gives the attributes that they require.
        is_matrix_product: Whether the op multiplies its first two inputs, so a matrix unit may compute it.
        fast_algorithms: Tile-based algorithms, such as Winograd's, each with its own error bound.
        term_orders: Orders of the summed terms that matrix units use. They change no error bound.
        is_quantized: Whether `grid` names the integer types, and a study's float types are those of the scales.
        dtypes: The types to test if ONNX has no schema for the op.
        index_inputs: The indices of the inputs that select elements. If one is uncertain, so is the result.
        attribute_choices: For each attribute, the values that a kernel may use in place of the node's.
        implied_attributes: A function of (shapes, attrs) that gives the effective values of float attributes.
    """

    name: str
    formula: Formula
    grid: Sequence[Config] = ()
    domains: Sequence[str] = ("normal(0, 1)",)
    variants: Sequence[AlgorithmVariant] = ()
    integer_domains: Sequence[str] = ("uniform(-100, 100)", "wide")
    description: str = "the definition"
    opset: int = 21
    tiling: tiling_rules.TilingRule = tiling_rules.make_full_tile
    workspace_size: Callable[[tiling_rules.NodeLayout], tiling_rules.WorkspaceSize] = tiling_rules.get_empty_workspace
    infer_output_shape: Callable[[tiling_rules.NodeLayout], tiling_rules.Shape] | None = None
    is_selection: bool = False
    prepare_inputs: Callable[[list[Any], Config, str], None] | None = None
    required_attributes: Callable[[Sequence[Any]], dict[str, Any]] | None = None
    is_matrix_product: bool = False
    fast_algorithms: Sequence[FastAlgorithm] = ()
    term_orders: Sequence[AlgorithmVariant] = ()
    is_quantized: bool = False
    dtypes: tuple[str, ...] = ("float32", "float16")
    index_inputs: Sequence[int] = ()
    attribute_choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    implied_attributes: Callable[[Sequence[Shape], dict[str, Any]], dict[str, float]] | None = None

    def get_signature(self, opset: int) -> Signature:
        """Return the op's signature: from ONNX's schema at `opset`, or else from the formula's parameters."""
        if signature.has_onnx_schema(self.name):
            return signature.get_onnx_signature(self.name, opset)
        return signature.infer_formula_signature(self.formula, tuple(self.dtypes))

    def get_formula(self, name: str | None) -> Formula:
        """Return the formula of the variant called `name`, or the op's own formula if there is no such variant.

        Fast algorithms and term orders count as variants.
        """
        variants: list[AlgorithmVariant | FastAlgorithm] = [*self.variants, *self.fast_algorithms, *self.term_orders]
        return next((variant.formula for variant in variants if variant.name == name), self.formula)

    @property
    def is_pointwise(self) -> bool:
        """Whether each result depends only on the inputs that broadcast to it."""
        return self.tiling is tiling_rules.make_pointwise_tile

    @property
    def is_unary(self) -> bool:
        """Whether the op is pointwise and has a grid in which every configuration has one input."""
        return self.is_pointwise and bool(self.grid) and all(len(config.shapes) == 1 for config in self.grid)

    def select_opset(self, dtype: str) -> int:
        """Return the opset at which to test `dtype`, or 0 if the op lacks that type or onnx lacks `self.opset`.

        It is the oldest, from 13 on, with the same schema as `self.opset`, so that old releases run it too. If that
        schema lacks `dtype`, `self.opset + 1` is tried, as bfloat16 requires.
        """
        if self.opset > onnx.defs.onnx_opset_version():
            return 0
        oldest_opset = max(self.get_signature(self.opset).since_opset, 13)
        candidate_opsets = (oldest_opset, self.opset + 1)
        return next((opset for opset in candidate_opsets if dtype in self.get_signature(opset).dtypes), 0)


def adapt_variants(variants: Sequence[VariantT], adapt_formula: Callable[[Formula], Formula]) -> list[VariantT]:
    """Return copies of `variants` with `adapt_formula` applied to each formula, for an op that wraps another."""
    return [replace(variant, formula=adapt_formula(variant.formula)) for variant in variants]


def set_dtype(value: Value, dtype: Any) -> Value:
    """Return a copy of `value` with the declared `dtype`, for a result whose type is not the first input's.

    The data is neither converted nor rounded.
    """
    return replace(value, dtype=np.dtype(dtype))


def round_to_float32(number: float) -> float:
    """Round `number` to float32, as a model stores the default of a float attribute."""
    return float(np.float32(number))


def round_to_storage_dtype(arithmetic: Arithmetic, x: Value, dtype: np.dtype) -> Value:
    """Round `x` to `dtype` if that is a float type narrower than the arithmetic's format; else return `x`.

    This models a conversion that ONNX's specification, or a kernel, makes in the middle of an op.
    """
    is_narrower = is_float(dtype) and get_float_format(dtype).eps > arithmetic.fmt.eps
    return arithmetic.round(x, get_dtype_name(dtype)) if is_narrower else x


def mark_nan_unspecified(arithmetic: Arithmetic, y: Value) -> Value:
    """Mark the NaN elements of `y`, a maximum or minimum, as unspecified: ONNX does not define NaN operands."""
    return arithmetic.mark_unspecified(y, y.data != y.data)


def replace_zero_divisors(array: Array) -> Array:
    """Return an integer `array` with its zeros replaced by 1, since ONNX leaves division by them undefined.

    A float array is returned unchanged.
    """
    return np.where(array == 0, 1, array).astype(array.dtype) if array.dtype.kind in "iu" else array
