"""Graphs around a matrix product: activations, gates, channel scales and residuals."""

from dataclasses import dataclass, replace

import numpy as np

from ..assembly import make_node
from . import activations
from .activations import Activation
from .arithmetic import Arithmetic, make_layer_variants
from .assembly import SubtleSpec
from .faults import AnyFault, Fault, Region, make_product_carry_fault, shift_columns
from .products import LinearKernel, draw_linear_kernel, make_bias_faults, make_tail_faults
from .sampler import Sampler, compute_rms

# Reduction lengths that keep a gated layer's two products within 2**24 multiply-adds.
LENGTH_RANGE = (64, 512)


@dataclass(frozen=True)
class LayerKernel:
    """Computes `activation`(`product` * `scales` + `addend`) * `multiplier`. A part that is None is omitted."""

    product: LinearKernel
    scales: np.ndarray | None = None
    addend: np.ndarray | None = None
    activation: Activation | None = None
    multiplier: LinearKernel | None = None

    def __call__(self, arithmetic: Arithmetic) -> np.ndarray:
        """Return the output under `arithmetic`."""
        store_product = arithmetic.store if arithmetic.stores_product else arithmetic.store_node
        output = store_product(self.product(arithmetic))
        if self.scales is not None:
            output = output * arithmetic.load(self.scales)
        if self.addend is not None:
            output = arithmetic.store_node(output) + arithmetic.load(self.addend)
        if self.activation is not None:
            output = self.activation(arithmetic.store_node(output), arithmetic)
        if self.multiplier is not None:
            output = arithmetic.store_node(output) * store_product(self.multiplier(arithmetic))
        return output


def make_layer_faults(kernel: LayerKernel, dtype: np.dtype) -> list[AnyFault]:
    """Return the faults in the first product of `kernel`, whose tensors are of `dtype`."""
    product = kernel.product
    return [
        *make_tail_faults(lambda weight: replace(kernel, product=replace(product, weight=weight)), product.weight),
        make_product_carry_fault(kernel, dtype, len(product.weight)),
    ]


def make_linear_activation_spec(sampler: Sampler, uses_gelu: bool) -> SubtleSpec:
    """Return MatMul, Add and an activation: Gelu after an ordinary bias if `uses_gelu`, or Relu after a small one."""
    product = draw_linear_kernel(sampler, *LENGTH_RANGE)
    column_count = product.weight.shape[1]
    if uses_gelu:
        bias = sampler.draw_normal(column_count, scale=0.3, mean=sampler.rng.uniform(-2, 0))
    else:
        bias = sampler.draw_normal(column_count, scale=sampler.draw_perturbation())
    activation = activations.compute_gelu if uses_gelu else activations.compute_relu
    kernel = LayerKernel(product, addend=bias, activation=activation)
    faults = make_layer_faults(kernel, sampler.dtype)
    faults += make_bias_faults(lambda bias: replace(kernel, addend=bias), bias)
    if uses_gelu:
        faults += activations.make_gelu_faults(lambda form: replace(kernel, activation=form), uses_tanh=False)
    else:
        late_bias = LayerKernel(product, activation=lambda x, arithmetic: np.maximum(x, 0) + arithmetic.load(bias))
        faults.append(Fault("bias added after the activation", late_bias))
    op = "Gelu" if uses_gelu else "Relu"
    return SubtleSpec(
        name=f"linear + {op}, K={len(product.weight)}",
        nodes=[make_node("MatMul", "x w", "product"), make_node("Add", "product b", "sum"), make_node(op, "sum")],
        inputs={"x": product.data, "w": product.weight, "b": bias},
        kernel=kernel,
        variants=make_layer_variants(sampler.dtype),
        faults=faults,
    )


def make_gated_spec(sampler: Sampler, uses_gelu: bool) -> SubtleSpec:
    """Return a GeGLU with the tanh form if `uses_gelu`, and otherwise a SwiGLU."""
    gate = draw_linear_kernel(sampler, *LENGTH_RANGE)
    gate = replace(gate, weight=sampler.quantize(gate.weight * sampler.draw_scale(0.7, 2.5)))
    up = replace(gate, weight=sampler.draw_normal(*gate.weight.shape, scale=len(gate.weight) ** -0.5))
    activation: Activation = activations.compute_silu
    if uses_gelu:
        activation = activations.compute_tanh_gelu
    kernel = LayerKernel(gate, activation=activation, multiplier=up)
    faults = make_layer_faults(kernel, sampler.dtype)
    if uses_gelu:
        activation_nodes = [make_node("Gelu", "gate", "activated", approximate="tanh")]
        faults += activations.make_gelu_faults(lambda form: replace(kernel, activation=form), uses_tanh=True)
    else:
        activation_nodes = [make_node("Sigmoid", "gate", "sigmoid"), make_node("Mul", "gate sigmoid", "activated")]
        faults.append(activations.make_saturation_fault(lambda form: replace(kernel, activation=form), activation))
    return SubtleSpec(
        name=f"{'GeGLU' if uses_gelu else 'SwiGLU'}, K={len(gate.weight)}",
        nodes=[
            make_node("MatMul", "x gate_weight", "gate"),
            make_node("MatMul", "x up_weight", "up"),
            *activation_nodes,
            make_node("Mul", "activated up"),
        ],
        inputs={"x": gate.data, "gate_weight": gate.weight, "up_weight": up.weight},
        kernel=kernel,
        variants=make_layer_variants(sampler.dtype),
        faults=faults,
    )


def make_scaled_residual_spec(sampler: Sampler) -> SubtleSpec:
    """Return a product with similar per-column scales, added to a small residual."""
    product = draw_linear_kernel(sampler, *LENGTH_RANGE)
    unscaled = product.data @ product.weight
    mean_scale = sampler.draw_scale(0.3, 3)
    scale_spread = mean_scale * sampler.draw_perturbation() * sampler.draw_scale(1, 3)
    scales = sampler.draw_normal(unscaled.shape[1], scale=scale_spread, mean=mean_scale)
    residual_scale = mean_scale * compute_rms(unscaled) * sampler.draw_perturbation() * sampler.draw_scale(1, 4)
    residual = sampler.draw_normal(*unscaled.shape, scale=residual_scale)
    kernel = LayerKernel(product, scales=scales, addend=residual)
    without_residual = replace(kernel, addend=None)
    return SubtleSpec(
        name=f"scaled linear + residual, K={len(product.weight)}",
        nodes=[
            make_node("MatMul", "x w", "product"),
            make_node("Mul", "product scales", "scaled"),
            make_node("Add", "scaled residual"),
        ],
        inputs={"x": product.data, "w": product.weight, "scales": scales, "residual": residual},
        kernel=kernel,
        variants=make_layer_variants(sampler.dtype),
        faults=[
            *make_layer_faults(kernel, sampler.dtype),
            Fault("scale index off by one", replace(kernel, scales=shift_columns(scales)), Region.LANE),
            Fault("first scale used for all columns", replace(kernel, scales=scales[:1])),
            Fault("residual skipped", without_residual, Region.COLUMN_BLOCK),
            Fault("residual skipped", without_residual, Region.TILE),
            Fault("residual scaled", replace(kernel, addend=residual * scales)),
        ],
    )
