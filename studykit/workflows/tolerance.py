"""A tolerance derived on demand, from emulated kernels alone. No provider runs."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..arithmetic import ArithmeticModel
from ..arithmetic.arithmetic_model import UNFUSED
from ..bounds.kernel_algorithms import GENERAL_ALGORITHMS, USUAL
from ..errors import InputError
from ..formats import DTYPES, is_float, parse_dtype
from ..frontends.declaration import make_call_case, make_declared_model
from ..frontends.op_call import infer_output_dtype, resolve_op_name
from ..frontends.tensor_conversion import get_framework_dtype_name, is_python_literal, to_array
from ..generators.tolerance_cases import parse_count
from ..results.binade_bounds import FALSE_ALARM_PROBABILITY
from ..results.fit_target import FitTarget
from .facades.derived_tolerance import DerivedTolerance
from .tolerance_samples import ToleranceSamples, draw_op_samples, list_case_samples

# Below this rate the tail of the errors is not known; above it, a test is of no use.
_MIN_FALSE_ALARM_RATE, _MAX_FALSE_ALARM_RATE = 1e-9, 0.1


def tolerance(
    op: str | Callable[..., Any],
    dtype: Any = None,
    *,
    inputs: Any = None,
    length: int | None = None,
    domain: str | None = None,
    precision: Any = None,
    operands: Any = None,
    accumulator: Any = None,
    unit: str | None = None,
    algorithm: str | None = None,
    elements: int | None = None,
    false_alarm_rate: float = FALSE_ALARM_PROBABILITY,
    atol: float | None = None,
    rtol: float | None = None,
    **attributes: Any,
) -> Any:
    """Derive the tolerance of an op or a formula from emulations of real kernels, without running a provider.

    Args:
        op: The name of an op, or a function of the inputs that is written with numpy.
        dtype: The dtype of the output, or a tuple with that of each output. By default it is the op's own, or
            that of the first float input.
        inputs: The test's own inputs, as `assert_rounding` takes them. Without them, inputs are drawn from `domain`.
        length: The number of terms in the op's reduction, for drawn inputs. By default 1,024.
        domain: The distribution of drawn inputs. By default the op's main one.
        precision: The format that the kernel computes in, by default float32. "unfused" means that each step is
            rounded to the tensors' dtype.
        operands: The format to which matrix products round their operands, such as "float16" or "tf32".
        accumulator: The format of running sums, by default that of `precision`.
        unit: The matrix unit, such as "hopper" or "none". By default it may be any of today's.
        algorithm: An algorithm with larger errors than the usual ones, such as "sequential".
        elements: The size of the test's output. By default it is that for `inputs`, or else up to 1,048,576.
        false_alarm_rate: The share of correct tensors that may fail.
        atol: Your own absolute tolerance. With it or `rtol`, the result's `graded` says whether they are right.
        rtol: Your own relative tolerance.
        **attributes: The attributes of the op, or the keyword arguments of the formula.

    Returns:
        A `DerivedTolerance`, or a tuple of them if the computation has several outputs.

    Raises:
        InputError: If an argument is invalid, or the op has no case for `dtype` or `length`.
    """
    if not (isinstance(op, str) or callable(op)):
        raise InputError("tolerance takes an op's name or a formula first")
    op = resolve_op_name(op) if isinstance(op, str) else op
    target = _make_target(false_alarm_rate, elements)
    if isinstance(precision, str) and precision.strip().lower() == UNFUSED:
        if algorithm not in (None, UNFUSED):
            raise InputError(f'precision="{UNFUSED}" is an algorithm of its own, so it cannot go with {algorithm!r}')
        precision, algorithm = None, UNFUSED
    dtypes = [] if dtype is None else [_parse_output_dtype(name) for name in _to_sequence(dtype)]

    def make_model(tensor_dtypes: Sequence[np.dtype]) -> ArithmeticModel:
        """Return the declared arithmetic model for tensors of `tensor_dtypes`."""
        return make_declared_model(tensor_dtypes, precision, operands, accumulator, unit)

    with np.errstate(all="ignore"):
        if inputs is not None:
            if length is not None or domain is not None:
                raise InputError("length and domain describe drawn inputs, so they cannot go with inputs")
            all_samples = _list_input_samples(op, _to_sequence(inputs), attributes, dtypes, make_model)
        elif isinstance(op, str) and len(dtypes) <= 1:
            dtypes = dtypes or [DTYPES["float32"]]
            all_samples = [draw_op_samples(op, dtypes[0], length, domain, attributes, make_model(dtypes))]
        else:
            raise InputError("a formula, or an op with several dtypes, needs the test's tensors as inputs=(x, ...)")
        arithmetic_text = _describe_options(precision=precision, operands=operands, accumulator=accumulator, unit=unit)
        tolerances = [
            DerivedTolerance(samples, _resolve_algorithm(algorithm, samples), target, arithmetic_text)
            for samples in all_samples
        ]
    for derived_tolerance in tolerances if atol is not None or rtol is not None else ():
        derived_tolerance.graded = derived_tolerance.grade(atol or 0.0, rtol or 0.0)
    return tolerances[0] if len(tolerances) == 1 else tuple(tolerances)


def _to_sequence(value: Any) -> Sequence[Any]:
    """Return `value` if it is a tuple or a list, and otherwise a list of it alone."""
    return value if isinstance(value, tuple | list) else [value]


def _parse_output_dtype(dtype: Any) -> np.dtype:
    """Return the numpy type that `dtype` names; raise `InputError` if it is a tensor."""
    if np.ndim(dtype) if isinstance(dtype, np.ndarray) else hasattr(dtype, "detach"):
        raise InputError("the second argument is the result's dtype; pass tensors as inputs=(x, ...)")
    return parse_dtype(get_framework_dtype_name(dtype))


def _make_target(false_alarm_rate: Any, elements: Any) -> FitTarget:
    """Return the target of those arguments of `tolerance`; raise `InputError` if one is invalid."""
    is_number = isinstance(false_alarm_rate, Real)
    if not is_number or not _MIN_FALSE_ALARM_RATE <= false_alarm_rate <= _MAX_FALSE_ALARM_RATE:
        limits = f"from {_MIN_FALSE_ALARM_RATE:g} to {_MAX_FALSE_ALARM_RATE:g}"
        raise InputError(f"the false-alarm rate must be {limits}, not {false_alarm_rate!r}")
    return FitTarget(float(false_alarm_rate), None if elements is None else parse_count("elements", elements))


def _describe_options(precision: Any, **other_options: Any) -> str:
    """Return the declared arithmetic as keyword arguments, or "" if only `precision` is declared."""
    if not any(other_options.values()):
        return ""
    options = {"precision": precision, **other_options}
    return ", ".join(f'{name}="{get_framework_dtype_name(value)}"' for name, value in options.items() if value)


def _list_input_samples(
    op: str | Callable[..., Any],
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    dtypes: Sequence[np.dtype],
    make_model: Callable[[Sequence[np.dtype]], ArithmeticModel],
) -> list[ToleranceSamples]:
    """Return the samples of each output of `op` on `inputs`. One of `dtypes` serves all outputs; none is the default."""
    tensors = (x for x in (*inputs, *attributes.values()) if hasattr(x, "shape") and not is_python_literal(x))
    input_dtypes = [to_array(tensor, "an input").dtype for tensor in tensors]
    float_dtypes = [dtype for dtype in input_dtypes if is_float(dtype) and dtype.itemsize > 1]
    default_dtype = next(iter([*dtypes, *float_dtypes]), DTYPES["float32"])
    if isinstance(op, str) and not dtypes:
        default_dtype = infer_output_dtype(op, inputs) or next(iter([*float_dtypes, *input_dtypes]), default_dtype)
    case = make_call_case(op, inputs, attributes, dtypes if len(dtypes) > 1 else default_dtype)
    return list_case_samples(case, make_model([default_dtype, *input_dtypes]))


def _resolve_algorithm(algorithm: Any, samples: ToleranceSamples) -> str:
    """Return the canonical name of `algorithm`; raise `InputError` if `samples` have no such algorithm."""
    if algorithm is None:
        return USUAL
    name, names = str(algorithm).strip().lower(), samples.list_algorithm_names()
    if name not in (*GENERAL_ALGORITHMS, *names):
        raise InputError(f"{samples.op} has no algorithm {algorithm!r} here; it has {', '.join(map(repr, names))}")
    return name
