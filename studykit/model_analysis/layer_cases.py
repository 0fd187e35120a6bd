"""Turn a model's layers into cases, each with the activations that it actually receives."""

from collections.abc import Iterator, Sequence

from ..arithmetic import Arithmetic
from ..case import Case
from ..formats import Array
from ..graph import evaluate_graph, round_outputs
from ..graph.topological_sort import find_last_uses, get_input_names, sort_topologically


class LayerCaseIterator:
    """Iterates over a model's layers. Pass each layer's outputs to `record_outputs` to feed later layers."""

    def __init__(self, model: Case) -> None:
        """Start before the first layer of `model`, with only its inputs and constants available."""
        self.model = model
        self.live_tensors = dict(model.inputs)
        self.constants = dict(model.constants)
        self._nodes = sort_topologically(model)
        self._last_read_index = find_last_uses(self._nodes)

    def __iter__(self) -> Iterator[tuple[Case, list[str]]]:
        """Yield (the layer's case, the names of its inputs that no earlier layer provided) for each layer.

        Constant nodes are folded into `constants` instead where possible. Tensors leave `live_tensors` after their last
        use.
        """
        used_names: set[str] = set()
        for index, node in enumerate(self._nodes):
            outputs = [name for name in node.outputs if name]
            input_names = get_input_names(node)
            name = node.name if node.name and node.name not in used_names else f"{node.name or node.op}_{index}"
            used_names.add(name)
            inputs = {key: self.live_tensors[key] for key in input_names if key in self.live_tensors}
            constants = {key: self.constants[key] for key in input_names if key in self.constants}
            case = Case(
                name,
                [node],
                inputs,
                outputs,
                constants,
                self.model.opset,
                domain=self.model.name,
                dataset=self.model.dataset,
                labels=self.model.labels | {"layer": index, "node": node.name},
            )
            if node.op == "Constant" and "sparse_value" not in node.attrs and self._fold_constant(case):
                continue
            yield case, [key for key in input_names if key not in case.tensors]
            self.live_tensors = {
                key: value for key, value in self.live_tensors.items() if self._last_read_index.get(key, -1) > index
            }

    def _fold_constant(self, case: Case) -> bool:
        """Store the value of the Constant node in `case` in `constants` and return True; False for strings."""
        value = case.nodes[0].attrs.get("value")
        if value is None and not any("string" in key for key in case.nodes[0].attrs):
            (value,) = round_outputs(evaluate_graph(case, Arithmetic()))
        if value is not None:
            self.constants[case.outputs[0]] = value
        return value is not None

    def record_outputs(self, case: Case, outputs: Sequence[Array]) -> None:
        """Make `outputs`, the results of the layer `case`, available to later layers."""
        self.live_tensors |= zip(case.outputs, outputs, strict=False)
