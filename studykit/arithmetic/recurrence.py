"""The error budget of a recurrence. docs/method.md explains it.

A bound propagated from step to step grows without limit, although a real error decays. So each step gets the
budget of its own roundings, and the inherited error is sampled: copies of the state receive random errors of
that size and go through the same steps in exact arithmetic.
"""

from collections.abc import Sequence

import numpy as np

from ..formats import Array
from .exact import Arithmetic, RecurrenceStep
from .summation_bounds import SIGMAS
from .value import Value, concatenate

# An error exceeds SIGMAS deviations estimated from this many copies with probability 6e-7 (Student's t).
# Real errors are under half of the modelled ones, which brings that below 1e-10.
ENSEMBLE_SIZE = 16
_MIN_PERTURBATION_EPS = 2.0**-30  # smaller errors are scaled up to this, so that float64 can resolve them
_CHUNK_ELEMENT_COUNT = 2**13  # state elements per chunk; its steps are bounded at once and fit in the cache


def sample_recurrence_error(
    arithmetic: Arithmetic,
    step: RecurrenceStep,
    state: Sequence[Value],
    sequences: Sequence[Value],
    shared_inputs: Sequence[Value],
    repeats_errors: bool,
    has_bias_offset: bool,
) -> list[Value]:
    """Return the states that `Arithmetic.run_recurrence` computes, with sampled error bounds.

    With `repeats_errors`, an element's error has the same sign at every step, instead of a random one.
    `has_bias_offset` says that `arithmetic` may shift a step's data by a systematic error, such as that of truncated
    sums; the shift is then carried into the later states.
    """
    exact_arithmetic = Arithmetic(fault_injection=arithmetic.fault_injection)
    exact_arithmetic.opset = arithmetic.opset
    ensemble = _StateEnsemble(
        exact_arithmetic,
        step,
        state,
        _to_exact_values(exact_arithmetic, shared_inputs),
        max(_MIN_PERTURBATION_EPS / arithmetic.fmt.eps, 1),
        repeats_errors,
        has_bias_offset,
    )
    chunk_length = max(_CHUNK_ELEMENT_COUNT // max(state[0].data.size, 1), 1)
    chunk_results = []
    for start in range(0, sequences[0].shape[0], chunk_length):
        chunk = [sequence[start : start + chunk_length] for sequence in sequences]
        next_states = exact_arithmetic.run_recurrence(
            step,
            _to_exact_values(exact_arithmetic, state),
            _to_exact_values(exact_arithmetic, chunk),
            ensemble.shared_inputs,
        )
        previous_states = [
            concatenate([initial_state[None], Value(arithmetic, next_state.data[:-1])], 0)
            for initial_state, next_state in zip(state, next_states, strict=True)
        ]
        local_states = step(arithmetic, previous_states, [*chunk, *shared_inputs])
        chunk_results.append(ensemble.advance_chunk(chunk, next_states, local_states))
        state = [Value(arithmetic, component.data[-1]) for component in next_states]
    return [concatenate(parts, 0) for parts in zip(*chunk_results, strict=True)]


def _to_exact_values(exact_arithmetic: Arithmetic, values: Sequence[Value]) -> list[Value]:
    """Rebind `values` to `exact_arithmetic`, dropping their error terms."""
    return [Value(exact_arithmetic, value.data) for value in values]


class _StateEnsemble:
    """Perturbed copies of a recurrence's state. Copy 0 has no random error, so it tracks the bias alone."""

    def __init__(
        self,
        exact_arithmetic: Arithmetic,
        step: RecurrenceStep,
        state: Sequence[Value],
        shared_inputs: Sequence[Value],
        error_scale: float,
        repeats_errors: bool,
        has_bias_offset: bool,
    ) -> None:
        """Start every copy at `state`. Injected errors are multiplied by `error_scale`.

        `sample_recurrence_error` documents `repeats_errors` and `has_bias_offset`.
        """
        self.exact_arithmetic = exact_arithmetic
        self.step = step
        self.shared_inputs = shared_inputs
        self.error_scale = error_scale
        self.repeats_errors = repeats_errors
        self.has_bias_offset = has_bias_offset
        self.nominal_state = [component.data for component in state]
        self.errors = [np.zeros((1 + ENSEMBLE_SIZE, *component.shape)) for component in state]
        self.rng = np.random.default_rng(0)
        self.fixed_signs = [self._sample_signs(1, component.shape) for component in state]

    def _sample_signs(self, step_count: int, shape: tuple[int, ...]) -> Array:
        """Return random ±1 signs of shape (`step_count`, copies, *`shape`), with zeros for copy 0."""
        signs = self.rng.integers(0, 2, (step_count, 1 + ENSEMBLE_SIZE, *shape), np.int8) * 2.0 - 1
        signs[:, 0] = 0
        return signs

    def advance_chunk(
        self, chunk: Sequence[Value], exact_states: Sequence[Value], local_states: Sequence[Value]
    ) -> list[Value]:
        """Advance the copies through the inputs in `chunk` and return `local_states` with the inherited error added.

        `local_states` holds each step's result and error, computed from an exact previous state. `exact_states`
        holds the exact results. With `has_bias_offset`, the returned data also includes the inherited bias.
        """
        step_count = chunk[0].shape[0]
        signs = self.fixed_signs
        if not self.repeats_errors:
            signs = [self._sample_signs(step_count, component.shape[1:]) for component in local_states]
        injected_errors = [
            sign * self.error_scale * np.sqrt(np.broadcast_to(component.error_terms[1], component.shape))[:, None]
            for sign, component in zip(signs, local_states, strict=True)
        ]
        values = [component.data.copy() for component in local_states]
        inherited_errors = [np.empty(injected_error.shape) for injected_error in injected_errors]
        for time_step in range(step_count):
            state = [
                Value(self.exact_arithmetic, nominal + error)
                for nominal, error in zip(self.nominal_state, self.errors, strict=True)
            ]
            step_inputs = [
                *(Value(self.exact_arithmetic, sequence.data[time_step]) for sequence in chunk),
                *self.shared_inputs,
            ]
            for index, perturbed_state in enumerate(self.step(self.exact_arithmetic, state, step_inputs)):
                if self.has_bias_offset:
                    bias = perturbed_state.data[0] - exact_states[index].data[time_step]
                    values[index][time_step] += np.nan_to_num(bias, posinf=0, neginf=0)
                inherited_errors[index][time_step] = perturbed_state.data - perturbed_state.data[0]
                self.nominal_state[index] = values[index][time_step]
                self.errors[index] = inherited_errors[index][time_step] + injected_errors[index][time_step]
        return [
            _add_inherited_error(
                Value(component.arithmetic, data, component.error_bound, component.error_variance),
                errors / self.error_scale,
            )
            for component, data, errors in zip(local_states, values, inherited_errors, strict=True)
        ]


def _add_inherited_error(x: Value, inherited_errors: Array) -> Value:
    """Return `x` with the mean square of `inherited_errors` added to its variance, and SIGMAS RMS to its bound.

    Axis 0 of `inherited_errors` is the time step and axis 1 is the copy. The bound is infinite where a sample is not
    finite.
    """
    variance = np.einsum("ti...,ti...->t...", inherited_errors, inherited_errors) / ENSEMBLE_SIZE
    variance = np.where(np.isnan(variance), np.inf, variance)
    error_bound, error_variance = x.error_terms
    return Value(x.arithmetic, x.data, error_bound + SIGMAS * np.sqrt(variance), error_variance + variance)
