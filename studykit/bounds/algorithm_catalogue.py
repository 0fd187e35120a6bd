"""The algorithms that a correct kernel may use for a case, listed from the tightest budget to the widest."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ..arithmetic import MatmulBoundOptions
from ..arithmetic.arithmetic_model import TF32
from ..arithmetic.exact import Primitive
from ..arithmetic.matrix_units import FLOAT32_FRACTION_BITS, TF32_OPERANDS, OperandFormats
from ..formats import FORMATS, RoundingMode
from ..graph.rewrites import find_foldable_constants
from ..ops.definition import FastAlgorithm
from .oracle import Oracle

_DEFAULT_TRANSFORM = "winograd 4x3"  # libraries use it for 3×3 filters
_ALL_VARIANTS_NAME = "mixed"


@dataclass(frozen=True)
class AcceptedAlgorithm:
    """The deviations from an op's defining formula that one error budget allows."""

    name: str
    description: str
    allows_variants: bool = False  # each op's other accepted algorithms
    allows_spec_alternatives: bool = False  # the other results that ONNX allows
    allows_constant_folding: bool = False
    flush_subnormals: bool = False
    allows_dependent_errors: bool = False  # errors that are not independent
    matmul_options: MatmulBoundOptions = field(default_factory=MatmulBoundOptions)
    fast_algorithm_name: str | None = None
    has_tile_pattern: bool = False  # its error varies strongly with the position in a tile
    allows_directed_rounding: bool = False  # operations may round up or down
    finite_only: bool = False  # results that depend on a NaN or an infinity are unspecified

    @property
    def is_all_variants(self) -> bool:
        """Whether this is the combination of the ops' accepted variants, with no other allowance."""
        return self.name == _ALL_VARIANTS_NAME


# A declared 16-bit accumulator may round after every term. If that budget is vacuous, this tighter one can decide.
BLOCKED_ACCUMULATION = AcceptedAlgorithm(
    "blocks",
    "an accumulator that rounds once for 16 terms or more, as a matrix unit's does",
    matmul_options=MatmulBoundOptions(block_size=16),
)


def generate_model_algorithms(oracle: Oracle) -> Iterator[AcceptedAlgorithm]:
    """Yield the algorithms to try for a graph with sampled bounds.

    The first allows op variants, constant folding and the model's flushing at once, since each budget costs several
    passes and no single kernel matters much. The second uses _DEFAULT_TRANSFORM for convolutions, and is yielded only
    if that applies to the case and the arithmetic model has matrix units.
    """
    description = "its accepted algorithms together"
    combined = AcceptedAlgorithm(
        "accepted",
        description,
        allows_variants=True,
        allows_constant_folding=True,
        flush_subnormals=oracle.arithmetic_model.flush_subnormals,
    )
    yield combined
    if oracle.arithmetic_model.matrix_units:  # convolutions on a CPU are direct
        yield from (
            algorithm
            for algorithm in _generate_product_algorithms(oracle, combined)
            if algorithm.fast_algorithm_name == _DEFAULT_TRANSFORM
        )


def generate_algorithms(oracle: Oracle) -> Iterator[AcceptedAlgorithm]:
    """Yield the accepted algorithms that apply to the case of `oracle`, from the tightest to the widest."""
    if has_widened_output(oracle):
        yield AcceptedAlgorithm("stray bit", "a 16-bit result that is widened with its last bit set")
    algorithm = AcceptedAlgorithm(_ALL_VARIANTS_NAME, "the accepted algorithms together", allows_variants=True)
    if oracle.accepted_variants:
        yield algorithm
    if spec_alternatives := [variant for variant in oracle.algorithm_variants if variant.changes_exact_result]:
        algorithm = replace(
            algorithm,
            name=spec_alternatives[0].name,
            description=spec_alternatives[0].description,
            allows_spec_alternatives=True,
        )
        yield algorithm
    if find_foldable_constants(oracle.case):
        description = "the graph with its constants folded into the weights"
        algorithm = replace(algorithm, name="folded weights", description=description, allows_constant_folding=True)
        yield algorithm
    if oracle.arithmetic_model.faithful_rounding:
        algorithm = replace(
            algorithm, name="directed", description="steps that round up or down", allows_directed_rounding=True
        )
        yield algorithm
    if oracle.can_use_matrix_unit:
        description = "a matrix unit's truncated sums"
        datapaths = [
            operand_formats.get_datapath(unit)
            for operand_formats in oracle.graph_statistics.matrix_unit_formats
            for unit in oracle.arithmetic_model.matrix_units
        ]
        if any(datapath and datapath.accumulator_bits < FLOAT32_FRACTION_BITS for datapath in datapaths):
            description += ", which may lose up to 1/16 of a float8 sum (unit=blackwell does not allow that)"
        algorithm = replace(
            algorithm,
            name="matrix unit",
            description=description,
            matmul_options=MatmulBoundOptions(use_matrix_unit=True),
        )
        yield algorithm
    yield from _generate_product_algorithms(oracle, algorithm)
    if oracle.arithmetic_model.flush_subnormals:
        yield replace(
            algorithm, name="flush", description="an algorithm that flushes subnormals to zero", flush_subnormals=True
        )
    if oracle.graph_statistics.reduction_length > 1 or len(oracle.compute_ops) > 1:
        description = "errors that these inputs make alike, in the usual orders"
        dependent = replace(algorithm, name="dependent", description=description, allows_dependent_errors=True)
        yield dependent
        if oracle.arithmetic_model.flush_subnormals:
            yield replace(dependent, flush_subnormals=True)
        yield from (
            replace(product_algorithm, allows_dependent_errors=True)
            for product_algorithm in _generate_product_algorithms(oracle, algorithm)
            if not product_algorithm.fast_algorithm_name
        )
    if oracle.arithmetic_model.finite_only and oracle.has_non_finite_values:
        yield replace(
            algorithm, name="finite only", flush_subnormals=oracle.arithmetic_model.flush_subnormals, finite_only=True
        )


def _generate_product_algorithms(oracle: Oracle, base_algorithm: AcceptedAlgorithm) -> Iterator[AcceptedAlgorithm]:
    """Yield copies of `base_algorithm` that each allow one other way to compute a matrix product.

    These are operands rounded to the declared format or truncated to tf32, a product stored before its bias is added,
    and each accepted fast convolution. No kernel combines two. Only those that apply to the case and arithmetic model
    of `oracle` are yielded.
    """
    graph_statistics = oracle.graph_statistics
    matmul_options = base_algorithm.matmul_options
    operands = oracle.arithmetic_model.operands
    if OperandFormats(operands, operands) in graph_statistics.matrix_unit_formats:
        yield replace(
            base_algorithm,
            name=operands if operands == TF32 else f"{operands} operands",
            description=f"operands rounded to {operands}",
            matmul_options=replace(matmul_options, operand_rounding=RoundingMode.NEAREST),
        )
    if TF32_OPERANDS in graph_statistics.matrix_unit_formats:
        yield replace(
            base_algorithm,
            name="cut to tf32",
            description="operands truncated to tf32",
            matmul_options=replace(matmul_options, operand_rounding=RoundingMode.TOWARD_ZERO),
        )
    if oracle.arithmetic_model.separate_bias and Primitive.SEPARABLE_BIAS in graph_statistics.used_primitives:
        description = "a product that is stored in the tensor's type before its bias is added"
        yield replace(
            base_algorithm,
            name="separate bias",
            description=description,
            matmul_options=replace(matmul_options, separate_bias=True),
        )
    for transform in list_accepted_fast_algorithms(oracle):
        transform_algorithm = replace(
            base_algorithm, name=transform.name, description=transform.description, allows_variants=False
        )
        yield replace(
            transform_algorithm, fast_algorithm_name=transform.name, has_tile_pattern=transform.has_uneven_error
        )


def list_accepted_fast_algorithms(oracle: Oracle) -> list[FastAlgorithm]:
    """Return the fast convolution transforms that are accurate enough in the internal format of `oracle`."""
    eps = FORMATS[oracle.internal_precision].eps
    return [
        transform
        for transform in oracle.fast_algorithms
        if transform.narrowest_accepted_format and eps <= FORMATS[transform.narrowest_accepted_format].eps
    ]


def has_widened_output(oracle: Oracle) -> bool:
    """Return True if the arithmetic model of `oracle` computes a float32 output in a 16-bit format."""
    return oracle.arithmetic_model.precision in ("float16", "bfloat16") and any(
        expectation.dtype == np.float32 for expectation in oracle.baseline_bounds
    )
