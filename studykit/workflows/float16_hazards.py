"""Compare a layer's float16 run with its float32 run: its local errors, and whether it should stay in float32."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..arithmetic import Arithmetic
from ..case import Case
from ..diagnosis.explanation import Explanation
from ..diagnosis.overflow import IntermediateOverflow
from ..diagnosis.precision_loss import TotalPrecisionLoss
from ..errors import InputError
from ..formats import FORMATS, Array
from ..graph import GraphInterpreter, Tensor
from ..model_analysis.float16_conversion import Float16Node
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..providers import Outcome
from ..results.extra_columns import Float16Details, Float16Hazard
from ..ulp import compute_relative_error
from .layer_runs import LayerRun, compute_local_errors

_FLOAT16 = FORMATS["float16"]
# The relative error of sixteen roundings: more than any well-conditioned op gives.
_MAX_FLOAT16_ERROR = 16 * _FLOAT16.eps / 2


def analyze_float16_layer(
    float32_run: LayerRun, float16_case: Case, outputs: Sequence[Array]
) -> tuple[Float16Node, dict[str, Array]]:
    """Return the node of `float16_case` with its converted tensors and operation count, and its errors by output.

    An error is one of `outputs` minus the exact result on the float16 inputs and the weights of `float32_run`. So it
    includes the rounding of the weights, but not that of the inputs. There are no errors if the oracle rejects the node
    or it only moves data.
    """
    arithmetic = Arithmetic()
    inputs = {name: x.astype(float32_run.case.inputs[name].dtype) for name, x in float16_case.inputs.items()}
    try:
        interpreter = GraphInterpreter(replace(float32_run.case, inputs=inputs), arithmetic)
        results = dict(zip(float16_case.outputs, interpreter.run(), strict=True))
    except InputError:
        results = {}
    exact = {name: result.value.data for name, result in results.items() if isinstance(result, Tensor)}
    float32_tensors = float32_run.case.tensors | dict(zip(float16_case.outputs, float32_run.outputs, strict=False))
    float16_tensors = float16_case.tensors | dict(zip(float16_case.outputs, outputs, strict=False))
    converted_names = frozenset(name for name, x in float16_tensors.items() if x.dtype != float32_tensors[name].dtype)
    work = (
        0
        if float16_case.nodes[0].op in DATA_MOVEMENT_OPS
        else arithmetic.summed_term_count + sum(x.size for x in outputs)
    )
    float16_node = Float16Node(float16_case.nodes[0], converted_names, work)
    return float16_node, compute_local_errors(float16_case, outputs, exact)


def exceeds_float16_range(float32_run: LayerRun) -> bool:
    """Return True if `float32_run` reads or produces a finite positive number that is too large for float16.

    Large negative values are ignored, since those of a mask saturate harmlessly.
    """
    tensors = [x for x in (*float32_run.case.tensors.values(), *float32_run.outputs) if x.dtype == np.float32]
    return any(np.any((x > _FLOAT16.max_finite) & (x < np.inf)) for x in tensors)


def classify_float16_hazard(
    float32_run: LayerRun, float16_outcome: Outcome, explanation: Explanation
) -> Float16Details:
    """Return the hazard and the relative RMS error of a layer's `float16_outcome` against its `float32_run`.

    The hazard is `OVERFLOW` if a finite magnitude in a float32 tensor of the run exceeds float16's range, or if
    `explanation`, that of the float16 verdict, is an intermediate overflow. Otherwise it is `NONE` if the error is at
    most `_MAX_FLOAT16_ERROR`, `UNDERFLOW` if `explanation` is a total loss by underflow or a nonzero tensor lies wholly
    below float16's normal range, and else `ACCURACY`. If `float16_outcome` did not succeed, the error is None, and the
    hazard is `OVERFLOW` by the magnitudes or else `UNTESTED`.
    """
    magnitudes = [
        np.abs(x[np.isfinite(x)])
        for x in (*float32_run.case.tensors.values(), *float32_run.outputs)
        if x.dtype == np.float32
    ]
    max_magnitudes = [float(x.max()) for x in magnitudes if x.size]
    pairs = zip(float16_outcome.outputs, float32_run.outputs, strict=False)
    errors = [compute_relative_error(a, b) for a, b in pairs if a.shape == b.shape and b.dtype == np.float32]
    error = max(errors, default=0.0) if float16_outcome.succeeded else None
    if error is None:
        return Float16Details(
            Float16Hazard.OVERFLOW if max(max_magnitudes, default=0) > _FLOAT16.max_finite else Float16Hazard.UNTESTED
        )
    if max(max_magnitudes, default=0) > _FLOAT16.max_finite or (
        isinstance(explanation, IntermediateOverflow) and not explanation.is_underflow
    ):
        return Float16Details(Float16Hazard.OVERFLOW, error)
    if error <= _MAX_FLOAT16_ERROR:
        return Float16Details(Float16Hazard.NONE, error)
    underflows = isinstance(explanation, TotalPrecisionLoss) and explanation.algorithm_description is None
    has_subnormal_tensor = any(0 < max_magnitude < _FLOAT16.min_normal for max_magnitude in max_magnitudes)
    return Float16Details(
        Float16Hazard.UNDERFLOW if underflows or has_subnormal_tensor else Float16Hazard.ACCURACY, error
    )
