"""Perturbed copies of a graph evaluation, which run in exact arithmetic in step with a base interpreter."""

from collections.abc import Sequence

from ..arithmetic import Arithmetic, Value
from ..errors import InputError
from ..formats import Array
from .interpreter import GraphInterpreter
from .node_evaluation import Tensor
from .topological_sort import get_input_names


class PerturbedEnsemble:
    """Copies of a base evaluation, each with different perturbations.

    A copy stores only the tensors that differ from the base, so weights are converted to float64 only once.
    """

    def __init__(self, base: GraphInterpreter, copy_count: int) -> None:
        """Create `copy_count` unperturbed copies of the interpreter `base`."""
        self.base = base
        self.interpreters = [
            base.create_sibling(Arithmetic(fault_injection=base.arithmetic.fault_injection)) for _ in range(copy_count)
        ]
        self.perturbed_names: set[str] = set()

    def run_node(self, index: int) -> bool:
        """Evaluate node `index`, which the base has just evaluated, in every copy.

        Return False if the node is invalid in a copy or produces a different shape there. On success its outputs are
        marked as perturbed. A node without perturbed inputs is skipped, which returns True.
        """
        node = self.base.nodes[index]
        input_names = get_input_names(node)
        if self.perturbed_names.isdisjoint(input_names):
            return True
        unperturbed_inputs = {
            name: self.base.live_tensors[name]
            for name in input_names
            if name not in self.perturbed_names and name in self.base.live_tensors
        }
        outputs = {
            name: tensor for name in node.outputs if isinstance(tensor := self.base.live_tensors.get(name), Tensor)
        }
        for interpreter in self.interpreters:
            for name, base_input in unperturbed_inputs.items():
                if isinstance(base_input, Tensor):
                    base_input = _make_tensor_like(interpreter, base_input.value.data, base_input)
                interpreter.live_tensors[name] = base_input
            try:
                interpreter.run_node(index)
            except InputError:
                return False
            for name in unperturbed_inputs:
                interpreter.discard_tensor(name)
            for name, base_tensor in outputs.items():
                copy_tensor = interpreter.live_tensors.get(name)
                if not isinstance(copy_tensor, Tensor) or copy_tensor.value.shape != base_tensor.value.shape:
                    return False
        self.perturbed_names.update(outputs)
        return True

    def get_values(self, name: str) -> list[Array]:
        """Return the data of the live tensor `name` in each copy."""
        return [
            (interpreter if name in self.perturbed_names else self.base).get_value(name).data
            for interpreter in self.interpreters
        ]

    def set_values(self, name: str, values: Sequence[Array]) -> None:
        """Set the tensor `name` to one array of `values` in each copy, and mark it as perturbed."""
        tensor = self.base.live_tensors[name]
        assert isinstance(tensor, Tensor)
        for interpreter, array in zip(self.interpreters, values, strict=True):
            interpreter.live_tensors[name] = _make_tensor_like(interpreter, array, tensor)
        self.perturbed_names.add(name)

    def reset_tensor(self, name: str) -> None:
        """Discard the copies' versions of the tensor `name`, so that they use the base's value."""
        self.perturbed_names.discard(name)
        for interpreter in self.interpreters:
            interpreter.discard_tensor(name)

    def release_tensors(self, index: int) -> None:
        """In each copy, free the tensors that no node after `index` reads."""
        for interpreter in self.interpreters:
            interpreter.release_tensors(index)


def _make_tensor_like(interpreter: GraphInterpreter, values: Array, template: Tensor) -> Tensor:
    """Return a Tensor of `values` in the arithmetic of `interpreter`, with the type and format of `template`."""
    return Tensor(Value(interpreter.arithmetic, values), template.dtype, template.effective_format)
