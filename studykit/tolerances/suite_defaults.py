"""The default tolerances of existing test suites."""

from collections.abc import Callable
from enum import StrEnum

from .tolerance import Tolerance


class Suite(StrEnum):
    """A test suite that has default tolerances."""

    WPT = "wpt"
    ONNXRUNTIME = "onnxruntime"
    ONNX = "onnx"
    PYTORCH = "pytorch"
    POLYGRAPHY = "polygraphy"


# (atol, rtol), by dtype; "" stands for every float type.
_DEFAULT_ATOL_RTOL = {
    Suite.ONNXRUNTIME: {"float32": (1e-5, 1e-4), "float16": (2.5e-3, 1e-3), "bfloat16": (2e-2, 1e-2)},
    Suite.ONNX: {"": (1e-7, 1e-3)},
    Suite.PYTORCH: {
        "float32": (1e-5, 1.3e-6),
        "float16": (1e-5, 1e-3),
        "bfloat16": (1e-5, 1.6e-2),
        "float64": (1e-7, 1e-7),
    },
    Suite.POLYGRAPHY: {"": (1e-5, 1e-5)},
}


# An op's WebNN name, and WPT's tolerance: ULP for both types or for (float32, float16), a function of the
# reduction length, or, as floats, an absolute tolerance.
_WptRule = int | tuple[float, float] | Callable[[int], int]
_WPT_ABSOLUTE_TOLERANCES = 2.0**-10, 2.0**-9
WPT_TOLERANCES: dict[str, tuple[str, _WptRule]] = {
    **{op: (op.lower(), 0) for op in ("Abs", "Ceil", "Floor", "Max", "Min", "Neg", "Relu", "Sign")},
    **{op: (op.lower(), 1) for op in ("Add", "Cast", "Mul", "PRelu", "Sqrt", "Sub")},
    **{op: (op.lower(), 2) for op in ("Div", "Reciprocal")},
    **{op: (op.lower(), 18) for op in ("Elu", "Gelu", "Softplus")},
    **{op: (op.lower(), _WPT_ABSOLUTE_TOLERANCES) for op in ("Erf", "Tan")},
    **{op: (op.lower(), (2.0**-10, 2.0**-7)) for op in ("Cos", "Sin")},
    "AveragePool": ("averagePool2d", lambda n: n + 2),
    "BatchNormalization": ("batchNormalization", 6),
    "Clip": ("clamp", 0),
    "Conv": ("conv2d", lambda n: 2 * n),
    "ConvTranspose": ("convTranspose2d", lambda n: 2 * n),
    "DequantizeLinear": ("dequantizeLinear", 1),
    "Exp": ("exp", (32, 1)),
    "Gemm": ("gemm", lambda n: 2 * n + 3),
    "HardSigmoid": ("hardSigmoid", 2),
    "HardSwish": ("hardSwish", 4),
    "InstanceNormalization": ("instanceNormalization", (840, 8400)),
    "LayerNormalization": ("layerNormalization", (14, 30)),
    "LeakyRelu": ("leakyRelu", (1, 2)),
    "Log": ("log", 8),
    "LpPool": ("l2Pool2d", lambda n: n + 2),
    "MatMul": ("matmul", lambda n: 2 * n),
    "MaxPool": ("maxPool2d", 0),
    "Pow": ("pow", (32, 2)),
    "QuantizeLinear": ("quantizeLinear", 1),
    "ReduceL1": ("reduceL1", lambda n: n),
    "ReduceL2": ("reduceL2", lambda n: 2 * n + 2),
    "ReduceLogSum": ("reduceLogSum", lambda n: n + 18),
    "ReduceLogSumExp": ("reduceLogSumExp", lambda n: 2 * n + 18),
    "ReduceMax": ("reduceMax", 0),
    "ReduceMean": ("reduceMean", lambda n: n + 2),
    "ReduceMin": ("reduceMin", 0),
    "ReduceProd": ("reduceProduct", lambda n: n),
    "ReduceSum": ("reduceSum", lambda n: n),
    "ReduceSumSquare": ("reduceSumSquare", lambda n: 2 * n),
    "Resize": ("resample2d", (84, 10)),
    "Sigmoid": ("sigmoid", (34, 10)),
    "Softmax": ("softmax", lambda n: 3 * n + 3),
    "Softsign": ("softsign", 3),
    "Tanh": ("tanh", 16),
}


def get_default_tolerance(suite: Suite, op: str, dtype: str, reduction_length: int = 1) -> Tolerance | None:
    """Return the default tolerance of the test suite `suite` for `op` and `dtype`, or None if it has none.

    Some WPT tolerances depend on `reduction_length`. A tolerance in ULP has `ulp` set, and a roughly equivalent `rtol`.
    """
    if suite != Suite.WPT:
        pair = _DEFAULT_ATOL_RTOL[suite].get(dtype) or ("float" in dtype and _DEFAULT_ATOL_RTOL[suite].get(""))
        return Tolerance(*pair, uses_max=suite == Suite.POLYGRAPHY) if pair else None
    if op not in WPT_TOLERANCES or dtype not in ("float32", "float16"):
        return None
    rule, is_float16 = WPT_TOLERANCES[op][1], dtype == "float16"
    value: int | float
    if callable(rule):
        value = rule(reduction_length)
    elif isinstance(rule, tuple):
        value = rule[is_float16]
    else:
        value = rule
    if isinstance(value, float):
        return Tolerance(value, 0)
    return Tolerance(0, value * 2.0 ** (-10 if is_float16 else -23) / 1.4, value)
