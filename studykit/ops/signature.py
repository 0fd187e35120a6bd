"""The inputs, outputs and attributes of an op: from ONNX's schema, or else from its formula's own parameters."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx

from ..case import read_attribute_value
from ..formats import DTYPES

_UNLIMITED_INPUT_COUNT = 2**31 - 1
_DTYPE_NAMES = {"float": "float32", "double": "float64"}
# onnxruntime's optimizer creates this op at any opset, with ONNX's meaning.
_MIN_SCHEMA_OPSETS = {"LayerNormalization": 17}
_FLOAT_ATTRIBUTE_TYPES = (onnx.defs.OpSchema.AttrType.FLOAT, onnx.defs.OpSchema.AttrType.FLOATS)


class MissingFormulaError(Exception):
    """The oracle has no formula for this op, attribute or type."""


@dataclass(frozen=True)
class Signature:
    """The names, counts and defaults of an op's inputs, outputs and attributes."""

    inputs: Sequence[str]  # the last may be variadic
    min_input_count: int
    max_input_count: int
    outputs: Sequence[str]
    required_output_count: int
    defaults: Mapping[str, Any]
    attributes: frozenset[str]
    float_attributes: frozenset[str]
    dtypes: frozenset[str]  # of the first input
    since_opset: int  # the opset that last changed it
    is_onnx_schema: bool  # an op of another domain may gain inputs and attributes within one version


def split_op_name(name: str) -> tuple[str, str]:
    """Split `name` into the op's domain ("" for ONNX's own) and its name within that domain."""
    domain, _, op = name.rpartition(".")
    return domain, op


@cache
def has_onnx_schema(name: str) -> bool:
    """Return True if the installed onnx has a schema for the op `name`."""
    domain, op = split_op_name(name)
    return bool(onnx.defs.has(op, domain))


@cache
def get_onnx_schema(name: str, opset: int) -> Any:
    """Return ONNX's schema for the op `name`; raise MissingFormulaError if there is none.

    `opset` is the version of ONNX's own domain. It is raised to the op's entry in `_MIN_SCHEMA_OPSETS`, if any. An op
    of another domain gets its newest schema.
    """
    domain, op = split_op_name(name)
    opset = max(opset, _MIN_SCHEMA_OPSETS.get(name, 0))
    try:
        return onnx.defs.get_schema(op, domain) if domain else onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        raise MissingFormulaError(f"{name} at opset {opset}") from None


@cache
def get_onnx_signature(name: str, opset: int) -> Signature:
    """Return the signature of the op `name` from ONNX's schema at `opset`.

    Raises MissingFormulaError if there is no such schema.
    """
    op_schema = get_onnx_schema(name, opset)
    default_protos = {key: attr.default_value for key, attr in op_schema.attributes.items() if attr.default_value.type}
    type_strings = op_schema.inputs[0].types if op_schema.inputs else ()
    type_names = (type_name.removeprefix("tensor(").removesuffix(")") for type_name in type_strings)
    return Signature(
        inputs=[parameter.name for parameter in op_schema.inputs],
        min_input_count=op_schema.min_input,
        max_input_count=op_schema.max_input,
        outputs=[parameter.name for parameter in op_schema.outputs],
        required_output_count=max(op_schema.min_output, 1),
        defaults={key: read_attribute_value(value) for key, value in default_protos.items()},
        attributes=frozenset(op_schema.attributes),
        float_attributes=frozenset(
            key for key, attr in op_schema.attributes.items() if attr.type in _FLOAT_ATTRIBUTE_TYPES
        ),
        dtypes=frozenset(_DTYPE_NAMES.get(type_name, type_name) for type_name in type_names).intersection(DTYPES),
        since_opset=op_schema.since_version,
        is_onnx_schema=True,
    )


@cache
def infer_formula_signature(formula: Callable[..., Any], dtypes: tuple[str, ...]) -> Signature:
    """Return the signature of an op from the parameters of its `formula`, with the supported `dtypes`.

    After the arithmetic, the positional parameters are the inputs, and the keyword-only ones the attributes. Defaults
    of None or () are omitted, and the signature has one output.
    """
    _, *parameters = inspect.signature(formula).parameters.values()
    inputs = [
        parameter for parameter in parameters if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
    ]
    attributes = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in inputs)
    return Signature(
        inputs=[parameter.name for parameter in inputs],
        min_input_count=sum(parameter.default is parameter.empty for parameter in inputs),
        max_input_count=_UNLIMITED_INPUT_COUNT if is_variadic else len(inputs),
        outputs=["y"],
        required_output_count=1,
        defaults={
            parameter.name: parameter.default
            for parameter in attributes
            if parameter.default not in (parameter.empty, None, ())
        },
        attributes=frozenset(parameter.name for parameter in attributes),
        float_attributes=frozenset(parameter.name for parameter in attributes if _is_float_parameter(parameter)),
        dtypes=frozenset(dtypes),
        since_opset=1,
        is_onnx_schema=False,
    )


def _is_float_parameter(parameter: inspect.Parameter) -> bool:
    """Return True if the default or the annotation of a formula's `parameter` makes it a float attribute."""
    annotated_types = (parameter.annotation, *typing.get_args(parameter.annotation))
    return isinstance(parameter.default, float) or float in annotated_types
