"""Shrink a failing case to the fewest nodes, smallest shapes and simplest values that preserve its failure."""

from collections.abc import Callable
from contextlib import closing

import numpy as np

from ...providers import Provider, make_provider
from ..judged_run import JudgedRun
from .nodes import inline_control_flow, minimize_nodes, simplify_nodes
from .shapes import minimize_rank, minimize_shapes
from .state import ShrinkState
from .values import simplify_values


def shrink_failure(
    provider: Provider, initial_run: JudgedRun, restarts_worker: bool, on_attempt: Callable[[], object]
) -> JudgedRun:
    """Shrink the case of `initial_run` on `provider`, and return the run of the simplest failing case found.

    If `initial_run` passes, a node that fails by itself is shrunk instead; if there is none, a passing run is returned.
    With `restarts_worker` each attempt gets a new process. `on_attempt` is called for each attempt.
    """
    with closing(make_provider("cpu")) as validation_provider, np.errstate(all="ignore"):
        state = ShrinkState(provider, validation_provider, initial_run, restarts_worker, on_attempt)
        inline_control_flow(state)
        if len(state.case.nodes) > 1:
            minimize_nodes(state)
        if not state.best_run.is_failing:
            return state.best_run
        _minimize_structure(state)
        size = state.case.size
        simplify_values(state)
        _minimize_structure(state)  # simple values may let an axis shrink, as when indices become zeros
        if state.case.size < size:
            simplify_values(state)
        minimize_rank(state)
        return state.best_run


def _minimize_structure(state: ShrinkState) -> None:
    """Alternate between shrinking shapes and simplifying nodes until `state` stops improving or times out."""
    previous_run = None
    while state.best_run is not previous_run and not state.is_timed_out:
        previous_run = state.best_run
        minimize_shapes(state)
        simplify_nodes(state)
