"""One AdamW step as a graph of elementary nodes. The output is the updated parameter."""

from dataclasses import dataclass, replace

import numpy as np

from ..assembly import make_node
from .arithmetic import Arithmetic, Kernel, make_elementwise_variants
from .assembly import SubtleSpec
from .faults import AnyFault, Fault, ParametricFault, Region
from .sampler import Sampler

# Both, and their complements, are exactly representable in float16 and bfloat16.
FIRST_BETA = 0.875
SECOND_BETA = 0.96875
# Normal in float16, so that a graph can hold it in a tensor.
EPSILON = 1e-3
EPSILON_FACTORS = (3, 10, 30, 100, 300, 1000)
STEP_OFFSETS = (1, 2, 4, 8, 16)

NODE_SIGNATURES = (
    ("Mul", "first_moment first_beta", "first_history"),
    ("Mul", "gradient first_complement", "first_increment"),
    ("Add", "first_history first_increment", "new_first_moment"),
    ("Mul", "gradient gradient", "squared_gradient"),
    ("Mul", "second_moment second_beta", "second_history"),
    ("Mul", "squared_gradient second_complement", "second_increment"),
    ("Add", "second_history second_increment", "new_second_moment"),
    ("Sqrt", "new_second_moment", "deviation"),
    ("Add", "deviation epsilon", "denominator"),
    ("Div", "new_first_moment denominator", "direction"),
    ("Mul", "direction step_size", "update"),
    ("Mul", "parameter decay_rate", "decay"),
    ("Add", "update decay", "decrement"),
    ("Sub", "parameter decrement", "y"),
)


@dataclass(frozen=True)
class AdamKernel:
    """Computes an AdamW step. `step_size` includes the bias corrections, and `decay_rate` the learning rate.

    `adds_epsilon_to_variance` is a fault: `epsilon` is added before the square root.
    """

    parameter: np.ndarray
    gradient: np.ndarray
    first_moment: np.ndarray
    second_moment: np.ndarray
    step_size: float
    decay_rate: float
    epsilon: float
    first_beta: float = FIRST_BETA
    second_beta: float = SECOND_BETA
    adds_epsilon_to_variance: bool = False

    def __call__(self, arithmetic: Arithmetic) -> np.ndarray:
        """Return the updated parameter under `arithmetic`."""
        store = arithmetic.store_node

        def update_moment(moment: np.ndarray, sample: np.ndarray, beta: float) -> np.ndarray:
            """Return the moving average `moment` after `sample`, with the decay `beta`."""
            history = store(arithmetic.load(moment) * beta)
            increment = store(sample * (1 - beta))
            return store(history + increment)

        parameter = arithmetic.load(self.parameter)
        gradient = arithmetic.load(self.gradient)
        first_moment = update_moment(self.first_moment, gradient, self.first_beta)
        second_moment = update_moment(self.second_moment, store(gradient * gradient), self.second_beta)
        if self.adds_epsilon_to_variance:
            denominator = np.sqrt(store(second_moment + self.epsilon))
        else:
            denominator = store(np.sqrt(second_moment)) + self.epsilon
        direction = store(arithmetic.divide(first_moment, store(denominator)))
        update = store(direction * self.step_size)
        decay = store(parameter * self.decay_rate)
        return parameter - store(update + decay)


def compute_bias_correction(step: int) -> float:
    """Return Adam's factor on the learning rate at `step`, which counts from 1."""
    return (1 - SECOND_BETA**step) ** 0.5 / (1 - FIRST_BETA**step)


def make_adam_faults(kernel: AdamKernel, step: int) -> list[AnyFault]:
    """Return the faults of `kernel`, which performs `step`."""
    learning_rate = kernel.step_size / compute_bias_correction(step)

    def offset_step(offset: int) -> Kernel:
        """Return the kernel whose step counter is `offset` too large."""
        return replace(kernel, step_size=learning_rate * compute_bias_correction(step + offset))

    def scale_epsilon(factor: float) -> Kernel:
        """Return the kernel whose epsilon is `factor` times too large."""
        return replace(kernel, epsilon=kernel.epsilon * factor)

    return [
        ParametricFault("wrong step in the bias correction", offset_step, STEP_OFFSETS),
        ParametricFault("epsilon too large", scale_epsilon, EPSILON_FACTORS),
        Fault("epsilon inside the square root", replace(kernel, adds_epsilon_to_variance=True)),
        Fault("bias correction missing", replace(kernel, step_size=learning_rate)),
        Fault("weight decay missing", replace(kernel, decay_rate=0.0)),
        Fault("weight decay applied twice", replace(kernel, decay_rate=2 * kernel.decay_rate), Region.COLUMN_BLOCK),
        Fault("stale first moment", replace(kernel, first_beta=1.0)),
        Fault("stale second moment", replace(kernel, second_beta=1.0)),
        Fault("update skipped", replace(kernel, step_size=0.0, decay_rate=0.0), Region.TILE),
    ]


def make_adam_spec(sampler: Sampler) -> SubtleSpec:
    """Return an AdamW step whose update is a few to a few hundred times the parameter's rounding error."""
    column_count = sampler.draw_length(32, 256)
    shape = (sampler.draw_row_count(column_count), column_count)
    step = sampler.draw_length(5, 60)
    gradient_scale = sampler.draw_scale(0.1, 1)
    learning_rate = sampler.draw_perturbation() * sampler.draw_scale(2, 40)
    kernel = AdamKernel(
        parameter=sampler.draw_data(*shape),
        gradient=sampler.draw_data(*shape, scale=gradient_scale),
        first_moment=sampler.draw_normal(*shape, scale=0.3 * gradient_scale),
        second_moment=sampler.quantize(sampler.rng.uniform(0.3, 1.5, shape) * gradient_scale**2),
        step_size=float(sampler.quantize(learning_rate * compute_bias_correction(step))),
        decay_rate=float(sampler.quantize(sampler.draw_perturbation())),
        epsilon=float(sampler.quantize(EPSILON)),
    )
    scalars = {
        "first_beta": FIRST_BETA,
        "first_complement": 1 - FIRST_BETA,
        "second_beta": SECOND_BETA,
        "second_complement": 1 - SECOND_BETA,
        "epsilon": kernel.epsilon,
        "step_size": kernel.step_size,
        "decay_rate": kernel.decay_rate,
    }
    return SubtleSpec(
        name="AdamW step",
        nodes=[make_node(*signature) for signature in NODE_SIGNATURES],
        inputs={
            "parameter": kernel.parameter,
            "gradient": kernel.gradient,
            "first_moment": kernel.first_moment,
            "second_moment": kernel.second_moment,
        },
        kernel=kernel,
        variants=make_elementwise_variants(sampler.dtype),
        faults=make_adam_faults(kernel, step),
        constants={name: sampler.quantize(value) for name, value in scalars.items()},
    )
