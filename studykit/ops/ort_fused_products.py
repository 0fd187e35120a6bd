"""onnxruntime's matrix products and convolutions with a fused transpose, scale or activation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..arithmetic import Arithmetic, Value
from . import conv, matmul
from .definition import (
    FLAG_VALUES,
    Formula,
    add_initializer_configs,
    define_accepted_variant,
    make_config,
    make_core_config,
    round_to_storage_dtype,
    set_dtype,
)
from .fusion import BASE_OPS, add_optional, define_fused_op
from .signature import MissingFormulaError


def _apply_activation(arithmetic: Arithmetic, x: Value, name: str, *parameters: float | None) -> Value:
    """Apply the pointwise ONNX op `name` to `x`; return `x` if `name` is empty.

    `parameters` are the activation's alpha, beta and gamma in that order (None for a default), or Clip's bounds. Raises
    MissingFormulaError if `name` is not a pointwise op in `BASE_OPS`.
    """
    if not name:
        return x
    if name not in BASE_OPS or not BASE_OPS[name].is_pointwise:
        raise MissingFormulaError(f"the fused activation {name}")
    op, x = BASE_OPS[name], set_dtype(x, arithmetic.dtype)
    if name == "Clip":
        bounds = [arithmetic.to_value(float(bound)) for bound in parameters if bound is not None]
        return op.formula(arithmetic, x, *bounds)
    defaults = op.get_signature(op.opset).defaults
    overrides = {
        key: parameter
        for key, parameter in zip(("alpha", "beta", "gamma"), parameters, strict=False)
        if parameter is not None
    }
    return op.formula(arithmetic, x, **{key: overrides.get(key, value) for key, value in defaults.items()})


def _make_fused_matmul_formula(multiply: Formula, scales_first: bool = False) -> Formula:
    """Return FusedMatMul's formula from `multiply`; `scales_first` applies alpha to A instead of the product."""

    def compute_output(
        arithmetic: Arithmetic,
        A: Value,
        B: Value,
        *,
        alpha: float = 1.0,
        transA: int = 0,
        transB: int = 0,
        transBatchA: int = 0,
        transBatchB: int = 0,
    ) -> Value:
        """Compute `alpha`·A·B, after transposing the operands as the `trans*` attributes specify."""
        a = _transpose_operand(A, transBatchA, transA)
        b = _transpose_operand(B, transBatchB, transB)
        if alpha == 1:
            return multiply(arithmetic, a, b)
        return multiply(arithmetic, a * alpha, b) if scales_first else multiply(arithmetic, a, b) * alpha

    return compute_output


def _transpose_operand(x: Value, transposes_batch: int, transposes_matrix: int) -> Value:
    """Transpose the FusedMatMul operand `x`.

    `transposes_batch` moves the first axis, the matrix's rows, behind the batch axes. `transposes_matrix` then
    swaps the last two axes. The former is ignored below rank 3, and the latter below rank 2.
    """
    if transposes_batch and x.ndim > 2:
        x = x.map_arrays(lambda array: np.moveaxis(array, 0, -2))
    return x.map_arrays(lambda array: array.mT) if transposes_matrix and x.ndim > 1 else x


def _make_fused_gemm_formula(gemm: Formula) -> Formula:
    """Return FusedGemm's formula from the formula `gemm`."""

    def compute_output(
        arithmetic: Arithmetic,
        A: Value,
        B: Value,
        C: Value | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        transA: int = 0,
        transB: int = 0,
        activation: str = "",
        activation_alpha: float | None = None,
        activation_beta: float | None = None,
        activation_gamma: float | None = None,
    ) -> Value:
        """Compute Gemm, round the result to the tensor's type, and apply `activation`."""
        y = gemm(arithmetic, A, B, C, alpha=alpha, beta=beta, transA=transA, transB=transB)
        y = round_to_storage_dtype(arithmetic, y, arithmetic.dtype)
        return _apply_activation(arithmetic, y, activation, activation_alpha, activation_beta, activation_gamma)

    return compute_output


def _make_fused_conv_formula(convolve: Formula) -> Formula:
    """Return FusedConv's formula from the Conv formula `convolve`."""

    def compute_output(
        arithmetic: Arithmetic,
        X: Value,
        W: Value,
        B: Value | None = None,
        Z: Value | None = None,
        *,
        group: int = 1,
        auto_pad: str = "NOTSET",
        kernel_shape: Sequence[int] = (),
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        activation: str = "",
        activation_params: Sequence[float] = (),
    ) -> Value:
        """Compute Conv plus the optional `Z`, round the result to the tensor's type, and apply `activation`."""
        y = convolve(
            arithmetic, X, W, B, group=group, auto_pad=auto_pad, strides=strides, dilations=dilations, pads=pads
        )
        y = round_to_storage_dtype(arithmetic, add_optional(y, Z), arithmetic.dtype)
        return _apply_activation(arithmetic, y, activation, *activation_params)

    return compute_output


_PRODUCT_DOMAINS = matmul.DOMAINS[:3]
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid")
_SCALE_FIRST_VARIANT = define_accepted_variant(
    "scaled first",
    "the form that scales each term",
    _make_fused_matmul_formula(matmul.compute_matmul, scales_first=True),
)
_FUSED_MATMUL = define_fused_op(
    "com.microsoft.FusedMatMul",
    "MatMul",
    _make_fused_matmul_formula,
    [
        *(make_core_config([2, 8, k], [2, 8, k], transB=1, alpha=0.3) for k in (16, 256)),
        *(make_config([2, 4, 4], [2, 4, 4], transA=a, transB=b) for a in FLAG_VALUES for b in FLAG_VALUES),
        *(make_config([3, k], [k, 5], alpha=-1.7) for k in (1, 7, 17)),
        make_config([3, 2, 5], [5, 2, 4], transBatchA=1, transBatchB=1),
        make_config([5, 2, 3], [2, 5, 4], transBatchA=1, transA=1),
    ],
    _PRODUCT_DOMAINS,
    variants=[_SCALE_FIRST_VARIANT],
    is_matrix_product=True,
)

OPS = [
    _FUSED_MATMUL,
    replace(_FUSED_MATMUL, name="com.microsoft.TransposeMatMul", grid=()),
    define_fused_op(
        "com.microsoft.FusedGemm",
        "Gemm",
        _make_fused_gemm_formula,
        [
            *(make_core_config([16, k], [k, 16], [16], activation="Relu") for k in (15, 255)),
            *(make_config([4, 4], [4, 4], [4], transB=1, activation=name) for name in _ACTIVATIONS),
            make_config([5, 9], [9, 4], [4], alpha=0.3, beta=-1.7, activation="LeakyRelu", activation_alpha=0.2),
            make_config([5, 9], [9, 4], activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.4),
        ],
        _PRODUCT_DOMAINS,
        tiling=matmul.make_gemm_tile,
        infer_output_shape=matmul.infer_gemm_shape,
        is_matrix_product=True,
    ),
    define_fused_op(
        "com.microsoft.FusedConv",
        "Conv",
        _make_fused_conv_formula,
        [
            *add_initializer_configs(
                make_core_config([1, 8, 8, 8], [8, 8, 3, 3], [8], pads=[1, 1, 1, 1], activation="Relu")
            ),
            *(make_config([1, 4, 5, 5], [4, 2, 2, 2], [4], group=2, activation=name) for name in _ACTIVATIONS),
            make_config([1, 3, 5, 5], [4, 3, 3, 3], [4], [1, 4, 3, 3], activation="Relu"),
            make_config([1, 3, 7, 7], [4, 3, 3, 3], strides=[2, 2], activation="LeakyRelu", activation_params=[0.2]),
            make_config([1, 3, 5, 5], [4, 3, 3, 3], activation="Clip", activation_params=[-1.0, 0.5]),
        ],
        _PRODUCT_DOMAINS,
        tiling=conv.make_conv_tile,
        workspace_size=conv.compute_patch_workspace,
        infer_output_shape=conv.infer_conv_shape,
        is_matrix_product=True,
    ),
]
