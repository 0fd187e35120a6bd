"""The state of a shrink search: the simplest case so far that fails as the first one did."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from ...case import Case, compute_digest
from ...errors import InputError
from ...formats import Array
from ...graph.topological_sort import get_input_names
from ...providers import Provider
from ...verdict import CaseJudge
from ..judged_run import JudgedRun, run_and_judge

SHRINK_TIMEOUT_SECONDS = 30  # for shapes and values together; a case found by then is valid, only larger


class ShrinkState:
    """The state of shrinking one failure: the initial run, the simplest failing run so far, and the deadline.

    With `restarts_worker`, each attempt gets a new process, for a provider whose state depends on earlier cases.
    `validation_provider` validates the cases that ONNX's checker cannot. `on_attempt` is called before each run.
    """

    def __init__(
        self,
        provider: Provider,
        validation_provider: Provider,
        initial_run: JudgedRun,
        restarts_worker: bool,
        on_attempt: Callable[[], object],
    ) -> None:
        """Make `initial_run` the best run, and start the deadline of `SHRINK_TIMEOUT_SECONDS`."""
        self.provider = provider
        self.validation_provider = validation_provider
        self.restarts_worker = restarts_worker
        self.on_attempt = on_attempt
        self.initial_run = self.best_run = initial_run
        self._deadline = time.monotonic() + SHRINK_TIMEOUT_SECONDS
        self._tried_digests: set[int] = set()

    @property
    def case(self) -> Case:
        """The simplest failing case so far."""
        return self.best_run.case

    @property
    def is_timed_out(self) -> bool:
        """Whether the deadline for shrinking has passed."""
        return time.monotonic() > self._deadline

    def restart_from(self, judged_run: JudgedRun) -> None:
        """Make `judged_run` both the best run and the failure that later candidates must match; reset the deadline.

        A subgraph can have a diagnosed cause where the full model had none.
        """
        self.initial_run = self.best_run = judged_run
        self._deadline = time.monotonic() + SHRINK_TIMEOUT_SECONDS

    def run_candidate(self, candidate: Case) -> JudgedRun | None:
        """Run and judge the case `candidate`; return None if the oracle finds its graph invalid.

        Calls `on_attempt` first, and runs the best run's prerequisite cases before `candidate`. Ignores the deadline.
        """
        self.on_attempt()
        judge = CaseJudge(candidate)
        try:
            judge.get_metadata_judge().get_oracle(self.provider.get_arithmetic_model(candidate))
        except InputError:
            return None
        return run_and_judge(self.provider, judge, self._adapt_prerequisites(candidate), self.restarts_worker)

    def try_candidate(self, candidate: Case) -> bool:
        """Make `candidate` the best case and return True if it is new, valid and fails in the same way.

        After the deadline, returns False without running it.
        """
        graph_text = repr((candidate.nodes, candidate.outputs, list(candidate.inputs)))
        digest = compute_digest(graph_text, *candidate.tensors.values())
        if digest in self._tried_digests or self.is_timed_out or not is_valid_case(candidate):
            return False
        self._tried_digests.add(digest)
        judged_run = self.run_candidate(candidate)
        if (
            judged_run is None
            or not self.initial_run.has_same_failure(judged_run)
            or not self._passes_validation(candidate)
        ):
            return False
        self.best_run = judged_run
        return True

    def _passes_validation(self, candidate: Case) -> bool:
        """Return False if `candidate` has a non-ONNX op and the validation provider runs the best case but not it.

        onnxruntime's own ops have rules that only its kernels check, and failing on a case that breaks one is no fault.
        """
        if all(onnx.defs.has(node.op) for node in candidate.nodes):
            return True
        return (
            self.validation_provider.run(candidate).succeeded or not self.validation_provider.run(self.case).succeeded
        )

    def _adapt_prerequisites(self, candidate: Case) -> Sequence[Case]:
        """Return the best run's prerequisite cases, adapted to run before `candidate`.

        A case whose tensors have the best case's names, dtypes and shapes gets the tensors of `candidate`, if it stays
        valid. A faulty cache confuses cases of one shape, so the shapes must keep matching.
        """

        def get_tensor_specs(case: Case) -> dict[str, object]:
            """Return the dtype and shape of each tensor of `case`, by name."""
            return {name: (x.dtype, x.shape) for name, x in case.tensors.items()}

        def adapt_case(case: Case) -> Case:
            """Return `case`, with the candidate's tensors if it has the best case's shapes and stays valid."""
            tensor_specs = get_tensor_specs(case)
            if tensor_specs != get_tensor_specs(self.case) or candidate.tensors.keys() != tensor_specs.keys():
                return case
            adapted_case = replace(case, inputs=candidate.inputs, constants=candidate.constants, source_model=None)
            return adapted_case if is_valid_case(adapted_case) else case

        return [adapt_case(case) for case in self.best_run.prerequisite_cases]


def is_valid_case(case: Case) -> bool:
    """Return True if ONNX's shape inference and checker accept the nodes of `case` that they know.

    The checker skips nodes with subgraphs, and inference is strict only if all ops are ONNX's.
    """
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": case.opset}
    has_only_onnx_ops = all(onnx.defs.has(node.op) for node in case.nodes)
    try:
        for node in case.infer_model_shapes(strict=has_only_onnx_ops).graph.node:
            has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
            if onnx.defs.has(node.op_type) and not node.domain and not has_subgraph:
                onnx.checker.check_node(node, context)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, TypeError, ValueError):
        return False
    return True


def derive_case(case: Case, **changes: Any) -> Case:
    """Return a copy of `case` with the field `changes`, detached from its file or study, without unused tensors.

    Its `op`, `labels` and `dataset` are reset, even if `changes` sets them.
    """
    derived_case = replace(
        case,
        source_model=None,
        generator_spec=None,
        saved_output_reader=None,
        original_case=None,
        selected=False,
        **changes,
    )
    required_names = {name for node in derived_case.nodes for name in get_input_names(node)} | set(derived_case.outputs)
    inputs = {name: x for name, x in derived_case.inputs.items() if name in required_names}
    constants = {name: x for name, x in derived_case.constants.items() if name in required_names}
    return replace(derived_case, inputs=inputs, constants=constants, op="", labels={}, dataset=None)


def replace_tensors(case: Case, tensors: dict[str, Array]) -> Case:
    """Return a case derived from `case`, in which `tensors` replace the inputs and constants of the same names."""
    inputs = {name: tensors.get(name, x) for name, x in case.inputs.items()}
    constants = {name: tensors.get(name, x) for name, x in case.constants.items()}
    return derive_case(case, inputs=inputs, constants=constants)
