"""The names of the OpInfo entries in PyTorch's test suite that compute what an ONNX op does."""

_FUNCTIONAL = "nn.functional."
# These have their ONNX name in lower case.
_SAME_NAME_OPS = (
    *("Abs", "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "CumSum", "Div"),
    *("Einsum", "Erf", "Exp", "Floor", "Log", "Mul", "Neg", "Pow", "Reciprocal", "Round", "Sigmoid", "Sign", "Sin"),
    *("Sinh", "Softmax", "Sqrt", "Sub", "Tan", "Tanh", "Expm1", "Log1p", "CumProd"),
)
_SAME_NAME_ACTIVATIONS = (
    *("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "Mish", "PRelu", "Relu", "Selu", "Softplus", "Softsign"),
)


def _list_functional_names(*names: str) -> tuple[str, ...]:
    """Return the OpInfo names of the functions `names` of `torch.nn.functional`."""
    return tuple(_FUNCTIONAL + name for name in names)


def _list_spatial_names(pattern: str) -> tuple[str, ...]:
    """Return the OpInfo names of the function `pattern` for one, two and three spatial axes."""
    return _list_functional_names(*(pattern.format(rank) for rank in (1, 2, 3)))


OPINFO_NAMES: dict[str, tuple[str, ...]] = {
    **{op: (op.lower(),) for op in _SAME_NAME_OPS},
    **{op: _list_functional_names(op.lower()) for op in _SAME_NAME_ACTIVATIONS},
    "Attention": _list_functional_names("scaled_dot_product_attention"),
    "AveragePool": _list_spatial_names("avg_pool{}d"),
    "BatchNormalization": _list_functional_names("batch_norm"),
    "Clip": ("clamp",),
    "Conv": _list_spatial_names("conv{}d"),
    "ConvTranspose": _list_spatial_names("conv_transpose{}d"),
    "DFT": ("fft.fft",),
    "Det": ("linalg.det",),
    "Gemm": ("addmm", "addmv", "baddbmm", *_list_functional_names("linear")),
    "GlobalAveragePool": _list_spatial_names("adaptive_avg_pool{}d"),
    "GridSample": _list_functional_names("grid_sample"),
    "GroupNormalization": _list_functional_names("group_norm"),
    "InstanceNormalization": _list_functional_names("instance_norm"),
    "LRN": _list_functional_names("local_response_norm"),
    "LayerNormalization": _list_functional_names("layer_norm"),
    "LeakyRelu": _list_functional_names("leaky_relu"),
    "LogSoftmax": ("log_softmax",),
    "LpNormalization": _list_functional_names("normalize"),
    "MatMul": ("matmul", "mm", "bmm", "mv", "dot"),
    "Max": ("maximum",),
    "MaxPool": _list_spatial_names("max_pool{}d"),
    "Min": ("minimum",),
    "Mod": ("fmod", "remainder"),
    "RMSNormalization": _list_functional_names("rms_norm"),
    "ReduceL2": ("linalg.vector_norm",),
    "ReduceLogSumExp": ("logsumexp",),
    "ReduceMax": ("amax",),
    "ReduceMean": ("mean",),
    "ReduceMin": ("amin",),
    "ReduceProd": ("prod",),
    "ReduceSum": ("sum",),
    "Resize": _list_functional_names("interpolate"),
    "STFT": ("stft",),
    "ScatterElements": ("scatter_add", "scatter_reduce"),
    "Shrink": _list_functional_names("softshrink"),
    "Swish": _list_functional_names("silu"),
    "ThresholdedRelu": _list_functional_names("threshold"),
}
