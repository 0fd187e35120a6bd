"""The catalogue of faults. Where two give the same result, the more specific one is listed first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from ..arithmetic import FaultInjection, KernelConfig, Narrowing, OffByOneFault
from ..arithmetic.exact import FLOAT_QUANTIZATION, Primitive
from ..arithmetic.fault_injection import IntegerRounding
from ..arithmetic.summation_orders import SUMMATION_ORDERS
from ..bounds.oracle import NarrowPart, Oracle, Variant
from ..formats import FORMATS, Array, RoundingMode, get_dtype_name, is_float
from ..graph import AttributeOverride, EvaluationOptions
from ..graph.inlining import CONTROL_FAULTS, is_composite_op
from ..graph.node_evaluation import get_attributes
from ..ops import OPS, get_op_signature
from ..ops.definition import FLAG_VALUES
from ..verdicts import Verdict
from . import matrix_unit_emulations, written_out_faults
from .emulations import get_distinct_orders

WRONG, INACCURATE = Verdict.WRONG, Verdict.INACCURATE
NARROW_FORMATS = ("float32", "float16", "bfloat16")
_VECTOR_WIDTHS = (4, 8, 16)
_LANE_COUNTS = (2, 4, 8)
_ALL_LANES = 2**30
MAX_OP_INPUT_COUNT = 6  # the most inputs that one op has; a graph's tensors are narrowed as groups instead
_FLAG_ATTRIBUTES = "ceil_mode count_include_pad exclusive fmod reverse saturate transA transB antialias exclude_outside"
_DEFAULT_ATTRIBUTE_CHOICES = {
    **dict.fromkeys(_FLAG_ATTRIBUTES.split(), FLAG_VALUES),
    "auto_pad": ("SAME_UPPER", "SAME_LOWER"),
}
_REQUIRED_ATTRIBUTES = ("kernel_shape", "to", "hidden_size", "equation", "K", "N", "num_scan_inputs")
_FLOAT_QUANTIZING_OPS = ("Cast", "CastLike", "QuantizeLinear")
_MAX_SKIPPED_QUANTIZATIONS = 16  # each costs a pass through the graph, and the last ones show most clearly
_INTEGER_ROUNDING_DESCRIPTIONS = {
    IntegerRounding.TRUNCATE: "truncates instead of rounding to nearest",
    IntegerRounding.FLOOR: "rounds down instead of to nearest",
    IntegerRounding.AWAY: "rounds ties away from zero instead of to even",
}
NARROWINGS = (
    Narrowing("float32"),
    Narrowing("float16"),
    Narrowing("tf32"),
    Narrowing("tf32", RoundingMode.TIES_AWAY),
    Narrowing("tf32", RoundingMode.TOWARD_ZERO),
    Narrowing("float16", RoundingMode.TOWARD_ZERO),
    Narrowing("bfloat16"),
    Narrowing("bfloat16", RoundingMode.TOWARD_ZERO),
)
_NARROWING_DESCRIPTIONS = {
    RoundingMode.NEAREST: "rounded to {}",
    RoundingMode.TIES_AWAY: "rounded to {} with ties away from zero",
    RoundingMode.TOWARD_ZERO: "truncated to {}",
}

FAULT_NAMES = sorted(
    {algorithm.name for op in OPS.values() for algorithm in op.variants if algorithm.verdict is not Verdict.ROUNDING}
    | {"axis", "lane", "attribute", "bias", "tail", "head", "repeat", "wrap", "unquantized", "inside"}
    | {mode.value for mode in _INTEGER_ROUNDING_DESCRIPTIONS}
    | CONTROL_FAULTS.keys()
    | {"truncation", "truncating sums", "truncating steps", "tf32 inputs"}
    | {"through int32", "through float32", "through float64"}
    | {
        f"{name} {part}"
        for name in NARROW_FORMATS
        for part in ("inputs", "accumulator", "inside", "tensors", "products", "constants")
    }
)


def generate_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield every fault of the catalogue that can affect the case of `oracle`."""
    yield from generate_logic_faults(oracle)
    yield from generate_input_narrowing_faults(oracle)
    yield from generate_precision_faults(oracle)


def generate_logic_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the applicable faults that compute a different function, as opposed to losing precision."""
    yield from _generate_axis_and_lane_faults(oracle)
    for algorithm in oracle.algorithm_variants:
        if algorithm.verdict is WRONG:
            yield Variant(
                algorithm.name,
                WRONG,
                algorithm.description,
                EvaluationOptions(algorithm.name),
                is_local=algorithm.is_tile_local,
            )
    for name, (op, description) in CONTROL_FAULTS.items():
        if any(node.op == op for node in oracle.uninlined_case.nodes):
            yield Variant(name, WRONG, description, EvaluationOptions(name), is_position_dependent=True)
    yield from written_out_faults.generate_written_out_faults(oracle)
    yield from _generate_attribute_faults(oracle)
    yield from _generate_off_by_one_faults(oracle)
    if Primitive.DOT_ADDEND in oracle.graph_statistics.used_primitives:
        yield Variant(
            "bias", WRONG, "a product whose bias is left out", fault_injection=FaultInjection(drops_bias=True)
        )
    if Primitive.QUANTIZE in oracle.graph_statistics.used_primitives:
        yield Variant(
            "wrap",
            WRONG,
            "integers that wrap around instead of saturating",
            fault_injection=FaultInjection(wraps_integers=True),
        )
    if {Primitive.QUANTIZE, FLOAT_QUANTIZATION} & oracle.graph_statistics.used_primitives:
        for mode, description in _INTEGER_ROUNDING_DESCRIPTIONS.items():
            yield Variant(
                mode.value,
                WRONG,
                f"quantisation that {description}",
                fault_injection=FaultInjection(integer_rounding=mode),
            )
    if FLOAT_QUANTIZATION in oracle.graph_statistics.used_primitives:
        yield from _generate_skipped_quantizations(oracle)
    index_input_names = {name for node in oracle.case.nodes if node.op not in OPS for name in node.inputs[1:]}
    data_tensors = [tensor for name, tensor in oracle.case.tensors.items() if name not in index_input_names]
    if any(
        tensor.dtype.kind in "iu" and tensor.itemsize >= 4 and _exceeds_float32_precision(tensor)
        for tensor in data_tensors
    ):
        for dtype_name in ("int32", "float32", "float64"):
            yield Variant(
                f"through {dtype_name}",
                WRONG,
                f"integers passed through {dtype_name}",
                fault_injection=FaultInjection(integer_cast_dtype=dtype_name),
            )


def _generate_skipped_quantizations(oracle: Oracle) -> Iterator[Variant]:
    """Yield the faults that skip a rounding to a float of 8 bits or fewer: all of them, and then each alone.

    Only tensors that a node reads count, and only the last _MAX_SKIPPED_QUANTIZATIONS are tried alone.
    """
    dtypes = oracle.trace.dtypes
    read_names = {name for node in oracle.case.nodes for name in node.inputs}
    converted = [node.outputs[0] for node in oracle.case.nodes if node.op in _FLOAT_QUANTIZING_OPS]
    names = [name for name in converted if name in read_names and name in dtypes]
    names = [name for name in names if is_float(dtypes[name]) and dtypes[name].itemsize == 1]
    groups = {"to a narrow float": names} if names else {}
    if len(names) > 1:
        groups |= {f"of {name!r}": [name] for name in names[-_MAX_SKIPPED_QUANTIZATIONS:]}
    for description, group in groups.items():
        fault_description = f"a computation that skips the quantisation {description}"
        yield Variant("unquantized", WRONG, fault_description, EvaluationOptions(unquantized_tensors=frozenset(group)))


def _exceeds_float32_precision(integers: Array) -> bool:
    """Return True if any of `integers` exceeds 2²⁴ in magnitude, so that float32 may not represent it."""
    max_exact_integer = 2 / FORMATS["float32"].eps
    return bool(integers.max(initial=0) > max_exact_integer or integers.min(initial=0) < -max_exact_integer)


def _generate_off_by_one_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the faults in which a sum drops or repeats an end term, or drops its tail after the last full vector.

    Yield nothing unless the case has a sum of at least two terms.
    """
    reduction_length = oracle.graph_statistics.reduction_length
    if Primitive.SUM not in oracle.graph_statistics.used_primitives or reduction_length < 2:
        return
    names = {OffByOneFault.DROPS_LAST: "tail", OffByOneFault.DROPS_FIRST: "head"}
    for fault in OffByOneFault:
        yield Variant(
            names.get(fault, "repeat"),
            WRONG,
            f"a reduction that {fault.value}",
            fault_injection=FaultInjection(off_by_one=fault),
        )
    for width in _VECTOR_WIDTHS:
        if reduction_length > width and reduction_length % width > 1:
            description = f"a reduction that drops the tail past a multiple of {width} elements"
            yield Variant("tail", WRONG, description, fault_injection=FaultInjection(vector_width=width))


def _generate_axis_and_lane_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield faults that index per-axis parameters wrongly: for all parameters together, then for each alone.

    An "axis" fault applies a parameter along another axis. A "lane" fault gives every channel of a SIMD vector, or of
    the whole axis, the same parameter value. Yield nothing if the case has no per-axis parameter.
    """
    parameters = oracle.graph_statistics.per_axis_parameters
    names = list(parameters)
    all_description = " and ".join(names) if len(names) <= 2 else "the per-axis parameters"
    choices: list[str | None] = [None, *names] if len(names) > 1 else [None for _ in names]
    for parameter_name in choices:
        axis, rank = parameters[parameter_name or names[0]]
        target_description = parameter_name or all_description

        def make_fault(
            name: str, description: str, fault_injection: FaultInjection, parameter_name: str | None = parameter_name
        ) -> Variant:
            """Return a position-dependent fault that applies `fault_injection` to `parameter_name`, or to all if None."""
            return Variant(
                name,
                WRONG,
                description,
                fault_injection=replace(fault_injection, parameter_name=parameter_name),
                is_position_dependent=True,
            )

        for other_axis in reversed(range(rank)):
            if other_axis != axis:
                axis_description = f"the last axis ({other_axis})" if other_axis == rank - 1 else f"axis {other_axis}"
                yield make_fault(
                    "axis",
                    f"{target_description} applied along {axis_description} instead of axis {axis}",
                    FaultInjection(axis=other_axis - rank),
                )
        description = f"every channel along axis {axis} using the first one's value of {target_description}"
        yield make_fault("lane", description, FaultInjection(lane_count=_ALL_LANES))
        for lane_count in _LANE_COUNTS:
            description = f"each vector of {lane_count} channels using its first lane's value of {target_description}"
            yield make_fault("lane", description, FaultInjection(lane_count=lane_count))
            description = f"{target_description} indexed by the vector of {lane_count} channels, and not by the channel"
            yield make_fault("lane", description, FaultInjection(lane_count=lane_count, uses_vector_index=True))


def _generate_attribute_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the faults in which an attribute is ignored, has another allowed value or selects another axis.

    Each affects every node with the same op and value, as a kernel's fault would.
    """
    case, faults = oracle.case, dict[AttributeOverride, Variant]()

    def add_fault(name: str, description: str, override: AttributeOverride, is_position_dependent: bool) -> None:
        """Record a fault for the attribute `override`, unless one is already recorded."""
        faults.setdefault(
            override,
            Variant(
                name,
                WRONG,
                description,
                EvaluationOptions(attribute_override=override),
                is_position_dependent=is_position_dependent,
            ),
        )

    composite_nodes = [node for node in oracle.uninlined_case.nodes if is_composite_op(node.op)]
    for node in (*(node for node in case.nodes if node.op in OPS), *composite_nodes):
        defaults = get_op_signature(node.op, case.opset).defaults
        choices = OPS[node.op].attribute_choices if node.op in OPS else {}
        for key, value in get_attributes(node, case.opset).items():
            if isinstance(value, onnx.GraphProto | onnx.TypeProto):
                continue
            override = AttributeOverride(node.op, key, repr(value))
            if value != defaults.get(key) and key not in _REQUIRED_ATTRIBUTES:
                add_fault(
                    "attribute", f"{node.op} with its attribute {key} ignored", override, not isinstance(value, float)
                )
            allowed_values = choices.get(key) or _DEFAULT_ATTRIBUTE_CHOICES.get(key, ())
            for other_value in allowed_values if value in allowed_values else ():
                if other_value not in (value, defaults.get(key)):
                    description = f"{node.op} with a stale {key} of {other_value} instead of {value}"
                    add_fault("attribute", description, replace(override, new_value=other_value), True)
            rank = len(oracle.trace.shapes.get(node.inputs[0], ())) if node.inputs else 0
            if key == "axis" and node.op not in ("QuantizeLinear", "DequantizeLinear"):
                for axis in (axis for axis in range(rank) if axis != value % rank):
                    add_fault(
                        "axis",
                        f"{node.op} along axis {axis} instead of axis {value}",
                        replace(override, new_value=axis),
                        True,
                    )
    yield from faults.values()


def _list_compute_formats(oracle: Oracle, dtypes: Sequence[np.dtype]) -> list[str]:
    """Return the formats in which the case's ops compute tensors of `dtypes`."""
    return [
        oracle.arithmetic_model.get_compute_format(dtype, op)
        for op in set(oracle.compute_ops) or {""}
        for dtype in set(dtypes)
    ]


def generate_input_narrowing_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield faults that round inputs to a format narrower than any in the graph or its arithmetic model.

    They also cover matrix product operands and formula constants. Yield nothing without a float tensor of 16 bits or
    more.
    """
    case, arithmetic_model = oracle.case, oracle.arithmetic_model
    float_names = [name for name, tensor in case.tensors.items() if is_float(tensor.dtype) and tensor.itemsize > 1]
    float_dtypes = [dtype for dtype in oracle.trace.dtypes.values() if is_float(dtype) and dtype.itemsize > 1]
    if not float_dtypes:
        return
    known_formats = [
        *map(arithmetic_model.get_storage_format, float_dtypes),
        *_list_compute_formats(oracle, float_dtypes),
    ]
    max_eps = max(FORMATS[name].eps for name in (*known_formats, oracle.internal_precision))
    groups = {f"the input {name!r}": frozenset([name]) for name in float_names}
    if len(float_names) > MAX_OP_INPUT_COUNT:
        groups = {"the weights": frozenset(case.constants), "the activations": frozenset(case.inputs)}
    narrowings = [candidate for candidate in NARROWINGS if FORMATS[candidate.format].eps > max_eps]
    has_float32_product = Primitive.DOT in oracle.graph_statistics.used_primitives and np.float32 in float_dtypes
    if not has_float32_product or arithmetic_model.is_cpu:
        narrowings = [candidate for candidate in narrowings if candidate.format != "tf32"]  # only such products use it
    elif arithmetic_model.matrix_units:
        # If tf32 and float16 give the same result, a GPU most likely used tf32.
        narrowings.sort(key=lambda candidate: candidate.format != "tf32")

    def make_fault(target_description: str, narrowing: Narrowing, fault_injection: FaultInjection) -> Variant:
        """Return the fault that applies `narrowing` to the tensors that `target_description` names."""
        description = f"{target_description} {_NARROWING_DESCRIPTIONS[narrowing.rounding].format(narrowing.format)}"
        if narrowing == Narrowing("tf32"):
            description += ", which has float16's digits"
        return Variant(
            f"{narrowing.format} inputs",
            INACCURATE,
            description,
            fault_injection=fault_injection,
            narrower_format=narrowing.format,
            narrow_part=NarrowPart.OPERANDS,
        )

    for narrowing in narrowings:
        yield make_fault("inputs", narrowing, FaultInjection(input_narrowing=narrowing))
        if Primitive.DOT in oracle.graph_statistics.used_primitives:
            yield make_fault("factors", narrowing, FaultInjection(operand_narrowing=narrowing))
    for narrowing in narrowings if len(float_names) > 1 else ():
        if narrowing.format in NARROW_FORMATS and narrowing.rounding is RoundingMode.NEAREST:
            for target_description, names in groups.items():
                fault_injection = FaultInjection(input_narrowing=replace(narrowing, tensor_names=names))
                yield make_fault(target_description, narrowing, fault_injection)
    yield from _generate_constant_narrowing_faults(oracle)


def _generate_constant_narrowing_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield faults that round the formula's constants to the tensors' 16-bit format.

    A runtime that expands a 16-bit op into its function body does so, although it computes in float32. Yield nothing
    unless the case is pointwise, has inexact constants and computes in a wider format than its tensors'.
    """
    format_name = get_dtype_name(oracle.graph_statistics.dtype)
    if (
        oracle.graph_statistics.has_inexact_constants
        and oracle.is_pointwise
        and FORMATS[format_name].eps > oracle.graph_statistics.fmt.eps
    ):
        description = f"the formula with its constants rounded to {format_name}"
        fault_injection = FaultInjection(constant_narrowing=Narrowing(format_name))
        for algorithm in None, *(algorithm.name for algorithm in oracle.accepted_variants):
            yield Variant(
                f"{format_name} constants",
                INACCURATE,
                description,
                EvaluationOptions(algorithm),
                fault_injection,
                narrower_format=format_name,
            )


def generate_precision_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the faults that lose precision. Only an emulation reveals them.

    They are rounding toward zero, matrix units at a lower precision, `inaccurate` algorithm variants, and narrower
    accumulators, products, arithmetic or tensors. Yield nothing without a float tensor of 16 bits or more, and no
    rounding toward zero under `faithful_rounding`.
    """
    arithmetic_model, graph_statistics = oracle.arithmetic_model, oracle.graph_statistics
    output_dtypes = [expectation.dtype for expectation in oracle.baseline_bounds]
    float_dtypes = [dtype for dtype in oracle.trace.dtypes.values() if is_float(dtype) and dtype.itemsize > 1]
    if not float_dtypes:
        return
    has_sums = (
        bool({Primitive.SUM, Primitive.CUMSUM} & graph_statistics.used_primitives)
        and graph_statistics.reduction_length > 2
    )
    orders = get_distinct_orders(oracle)

    def generate_order_variants(
        name: str, description: str, base: Variant, fma: tuple[bool, ...] = (False,)
    ) -> Iterator[Variant]:
        """Yield `base` with `name` and `description`, in each distinct summation order and each `fma` setting."""
        for order in orders:
            detail = SUMMATION_ORDERS[order].description if len(orders) > 1 else None
            for uses_fma in fma:
                yield replace(
                    base, name=name, description=description, detail=detail, kernel_config=KernelConfig(order, uses_fma)
                )

    has_float64 = any(dtype.itemsize == 8 for dtype in float_dtypes)  # float64 is narrowed only with its tensors
    template = Variant("", INACCURATE, "", kernel_config=KernelConfig())
    if any(map(is_float, output_dtypes)) and not arithmetic_model.faithful_rounding:
        exact_truncating_model = replace(arithmetic_model, precision="float64", rounding=RoundingMode.TOWARD_ZERO)
        description = "the exact result truncated toward zero, not rounded"
        yield Variant(
            "truncation",
            INACCURATE,
            description,
            kernel_config=KernelConfig(fused=True),
            arithmetic_model=exact_truncating_model,
        )
    yield from (
        variant
        for variant in matrix_unit_emulations.generate_undeclared_hardware_faults(oracle)
        if variant.narrower_format
    )
    for algorithm in oracle.algorithm_variants:
        if algorithm.verdict is INACCURATE:
            yield from generate_order_variants(
                algorithm.name,
                algorithm.description,
                replace(template, options=EvaluationOptions(algorithm.name)),
                (False, True),
            )
    if one_pass := written_out_faults.find_one_pass_variance(oracle):
        yield from generate_order_variants(one_pass.name, one_pass.description, one_pass, (False, True))
    min_compute_eps = min(FORMATS[name].eps for name in _list_compute_formats(oracle, float_dtypes))
    min_storage_eps = min(FORMATS[arithmetic_model.get_storage_format(dtype)].eps for dtype in float_dtypes)
    for name in NARROW_FORMATS:
        template = replace(template, narrower_format=name)
        if FORMATS[name].eps > min_compute_eps:
            if has_sums:
                narrow_model = replace(arithmetic_model, accumulator=name)
                narrow_variant = replace(template, arithmetic_model=narrow_model, narrow_part=NarrowPart.ACCUMULATOR)
                yield from generate_order_variants(
                    f"{name} accumulator", f"a {name} accumulator", narrow_variant, (False, True)
                )
            if Primitive.DOT in graph_statistics.used_primitives:
                narrow_variant = replace(template, arithmetic_model=replace(arithmetic_model, products=name))
                yield replace(
                    narrow_variant,
                    name=f"{name} products",
                    description=f"products rounded to {name} before they are added",
                )
            storage_format = name if has_float64 else arithmetic_model.storage
            narrow_model = replace(arithmetic_model, precision=name, storage=storage_format)
            narrow_variant = replace(template, arithmetic_model=narrow_model)
            yield from generate_order_variants(f"{name} inside", f"{name} arithmetic at every step", narrow_variant)
        if FORMATS[name].eps > min_storage_eps:
            narrow_variant = replace(template, arithmetic_model=replace(arithmetic_model, storage=name))
            yield replace(
                narrow_variant,
                name=f"{name} tensors",
                description=f"tensors kept in {name}",
                narrow_part=NarrowPart.TENSORS,
            )
    if arithmetic_model.faithful_rounding:
        return
    template = replace(template, narrower_format=None)
    truncating_model = replace(arithmetic_model, sum_rounding=RoundingMode.TOWARD_ZERO)
    if has_sums:
        yield from generate_order_variants(
            "truncating sums", "an accumulator that truncates", replace(template, arithmetic_model=truncating_model)
        )
    truncating_model = replace(truncating_model, rounding=RoundingMode.TOWARD_ZERO)
    yield replace(
        template,
        name="truncating steps",
        description="arithmetic that truncates at every step",
        arithmetic_model=truncating_model,
    )
