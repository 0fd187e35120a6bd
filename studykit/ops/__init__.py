"""The op catalogue: one definition per op, with its formulas, its configuration grid and its input domains."""

from pathlib import Path

from ..errors import InputError, read_text, resolve_choice, summarize_error
from . import (
    activations,
    attention,
    cast,
    conv,
    einsum,
    elementwise,
    fourier,
    grid_sampling,
    matmul,
    misc,
    norms,
    ort_attention,
    ort_block_quantized,
    ort_fused_activations,
    ort_fused_norms,
    ort_fused_products,
    ort_group_query_attention,
    ort_quantized,
    pools,
    quantized,
    recurrent,
    reductions,
    resize,
    rotary,
    scatter,
    signature,
    softmax,
)
from .data_movement import DATA_MOVEMENT_OPS
from .definition import AlgorithmVariant, Config, Op
from .signature import MissingFormulaError, Signature

_FAMILIES = (
    *(elementwise, activations, cast, reductions, softmax, matmul, einsum, conv, pools, resize, grid_sampling, scatter),
    *(norms, attention, rotary, recurrent, fourier, quantized, misc),
    *(ort_group_query_attention, ort_attention, ort_block_quantized),
    *(ort_fused_activations, ort_fused_products, ort_fused_norms, ort_quantized),
)
OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.OPS}
FAMILY_OF = {op.name: family.__name__.rpartition(".")[2] for family in _FAMILIES for op in family.OPS}


def register(op: Op) -> Op:
    """Add a user-defined op to the catalogue, or replace one that was registered earlier.

    Args:
        op: The op's definition, such as `Op("my.domain.Name", formula)`.

    Returns:
        `op`, unchanged.

    Raises:
        InputError: If `op` is not an `Op` with a callable formula, or has the name of a built-in op.
    """
    if not isinstance(op, Op) or not callable(op.formula):
        raise InputError("register takes an Op, such as Op('my.domain.Name', formula)")
    if op.name in FAMILY_OF or op.name in DATA_MOVEMENT_OPS:
        raise InputError(f"the catalogue has {op.name} already")
    OPS[op.name] = op
    return op


def load_op_file(path: Path) -> None:
    """Execute the user's Python file at `path`; raise InputError if it fails or registers no op."""
    source_code, previous_ops = read_text(path), dict(OPS)
    try:
        exec(compile(source_code, path, "exec"), {"__name__": path.stem, "__file__": str(path)})
    except Exception as error:
        raise InputError(f"{path}: {type(error).__name__}: {summarize_error(error)}") from None
    if previous_ops == OPS:
        raise InputError(f"{path}: it registers no op; call studykit.register(studykit.Op(name, formula))")


def get_op(name: str) -> Op:
    """Return the catalogue's op called `name`, ignoring letter case; raise InputError if there is none.

    The domain may be omitted from `name`, unless ONNX has an op of that name.
    """
    by_short_name = {signature.split_op_name(full_name)[1]: full_name for full_name in OPS}
    full_names = by_short_name | {full_name: full_name for full_name in OPS}
    return OPS[full_names[resolve_choice("op", name, full_names)]]


def get_op_signature(name: str, opset: int) -> Signature:
    """Return the signature at `opset` of the op `name`, from the catalogue or else from ONNX's schema.

    Raises MissingFormulaError if neither has it.
    """
    return OPS[name].get_signature(opset) if name in OPS else signature.get_onnx_signature(name, opset)


__all__ = [
    "FAMILY_OF",
    "OPS",
    "AlgorithmVariant",
    "Config",
    "MissingFormulaError",
    "Op",
    "get_op",
    "get_op_signature",
    "register",
]
