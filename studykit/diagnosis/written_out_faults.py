"""The faults of the catalogue's ops, for a graph or a formula that writes such an op out in elementary nodes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..bounds.oracle import Oracle, Variant
from ..case import Case, Node
from ..graph import EvaluationOptions, TensorScaling
from ..verdicts import Verdict

_GELU_CUBIC_COEFFICIENT = 0.044715
_QUICK_GELU_FACTOR = 1.702  # of x·sigmoid(1.702·x), which is ½·x·(1 + tanh(0.851·x))
_CONSTANT_TOLERANCE = 2.0**-8  # relative; a constant may have been rounded to bfloat16
_MAX_MOVED_REDUCTIONS = 4  # each costs an evaluation for every axis


class _GraphView:
    """A case's nodes, indexed for matching patterns among them."""

    def __init__(self, case: Case) -> None:
        """Index the nodes of `case` by their first output."""
        self.case = case
        self._producers = {node.outputs[0]: node for node in case.nodes}

    def get_producer(self, name: str, *ops: str) -> Node | None:
        """Return the node that gives the tensor `name` if its op is one of `ops`, else None."""
        node = self._producers.get(name)
        return node if node and node.op in ops else None

    def get_scalar(self, name: str) -> float | None:
        """Return the value of `name` if it is a constant of one element, or a Cast of one; else None."""
        cast = self.get_producer(name, "Cast")
        constant = self.case.constants.get(cast.inputs[0] if cast else name)
        return float(constant.item()) if constant is not None and constant.size == 1 else None

    def split_scalar_operand(self, node: Node | None) -> tuple[str, str] | None:
        """Return the names of the tensor and the scalar that are the operands of `node`, or None if they are not."""
        tensor_names = [name for name in node.inputs if self.get_scalar(name) is None] if node else []
        if not node or len(tensor_names) != 1 or len(node.inputs) != 2:
            return None
        return tensor_names[0], next(name for name in node.inputs if name != tensor_names[0])

    def find_centred_values(self, mean_node: Node) -> Node | None:
        """Return the node x − mean if `mean_node` is the mean of its square, and so a variance; else None."""
        square = self.get_producer(mean_node.inputs[0], "Mul", "Pow") if mean_node.op == "ReduceMean" else None
        if not square or (square.inputs[0] != square.inputs[1] and self.get_scalar(square.inputs[1]) != 2):
            return None
        difference = self.get_producer(square.inputs[0], "Sub")
        return difference if difference and self.get_producer(difference.inputs[1], "ReduceMean") else None


NodeRule = Callable[[_GraphView, Node], Sequence[Node] | None]  # the nodes that replace one, if it matches


@dataclass(frozen=True)
class _NodeRewrite:
    """Replaces every node that `rule` matches."""

    rule: NodeRule

    def __call__(self, case: Case) -> Case:
        """Return `case` with the matching nodes replaced."""
        view = _GraphView(case)
        return replace(case, nodes=[new for node in case.nodes for new in self.rule(view, node) or [node]])


def _make_constant(node: Node, value: float) -> list[Node]:
    """Return the nodes that give `value`, in the type of the first input of `node`, as the tensor `NAME#factor`."""
    name = node.outputs[0]
    constant = Node("Constant", [], [f"{name}#value"], {"value": np.array(value)})
    return [constant, Node("CastLike", [f"{name}#value", node.inputs[0]], [f"{name}#factor"])]


def _move_epsilon_outside(view: _GraphView, node: Node) -> Sequence[Node] | None:
    """Replace √(v + ε) with √v + ε."""
    operands = view.split_scalar_operand(view.get_producer(node.inputs[0], "Add")) if node.op == "Sqrt" else None
    root = f"{node.outputs[0]}#root"
    return operands and [Node("Sqrt", operands[:1], [root]), Node("Add", [root, operands[1]], node.outputs)]


def _move_epsilon_inside(view: _GraphView, node: Node) -> Sequence[Node] | None:
    """Replace √v + ε with √(v + ε)."""
    operands = view.split_scalar_operand(node) if node.op == "Add" else None
    root = view.get_producer(operands[0], "Sqrt") if operands else None
    if not operands or not root:
        return None
    total = f"{node.outputs[0]}#sum"
    return [Node("Add", [root.inputs[0], operands[1]], [total]), Node("Sqrt", [total], node.outputs)]


def _compute_variance_in_one_pass(view: _GraphView, node: Node) -> Sequence[Node] | None:
    """Replace mean((x − mean)²) with mean(x²) − mean(x)²."""
    difference = view.find_centred_values(node)
    if not difference:
        return None
    x = difference.inputs[0]
    squares, mean_square, mean, squared_mean = (f"{node.outputs[0]}#{index}" for index in range(4))
    return [
        Node("Mul", [x, x], [squares]),
        replace(node, inputs=[squares, *node.inputs[1:]], outputs=[mean_square]),
        replace(node, inputs=[x, *node.inputs[1:]], outputs=[mean]),
        Node("Mul", [mean, mean], [squared_mean]),
        Node("Sub", [mean_square, squared_mean], node.outputs),
    ]


def _find_gelu_input(view: _GraphView, node: Node) -> tuple[str, float] | None:
    """Return a tensor and the factor that makes it Gelu's input, if `node` is the erf or the tanh of a Gelu."""
    scaling = view.split_scalar_operand(view.get_producer(node.inputs[0], "Mul", "Div")) if node.inputs else None
    if node.op == "Erf" and scaling:
        return node.inputs[0], math.sqrt(2)
    polynomial = view.get_producer(scaling[0], "Add") if node.op == "Tanh" and scaling else None
    for linear_name, cubic_name in (polynomial.inputs, polynomial.inputs[::-1]) if polynomial else ():
        product = view.get_producer(cubic_name, "Mul")
        while product and not view.split_scalar_operand(product):
            product = view.get_producer(product.inputs[0], "Mul")
        operands = view.split_scalar_operand(product)
        if operands and math.isclose(
            view.get_scalar(operands[1]) or 0, _GELU_CUBIC_COEFFICIENT, rel_tol=_CONSTANT_TOLERANCE
        ):
            return linear_name, 1.0
    return None


def _replace_gelu_function(view: _GraphView, node: Node, op: str, slope: float) -> Sequence[Node] | None:
    """Replace the erf or the tanh of a Gelu of x with `op` of `slope`·x."""
    gelu_input = _find_gelu_input(view, node)
    if not gelu_input:
        return None
    name, (source_name, factor) = node.outputs[0], gelu_input
    argument = Node("Mul", [source_name, f"{name}#factor"], [f"{name}#argument"])
    return [*_make_constant(node, slope * factor), argument, Node(op, argument.outputs, node.outputs)]


def _use_erf_gelu(view: _GraphView, node: Node) -> Sequence[Node] | None:
    """Replace the tanh form of Gelu with the erf form."""
    return _replace_gelu_function(view, node, "Erf", math.sqrt(0.5)) if node.op == "Tanh" else None


def _use_quick_gelu(view: _GraphView, node: Node) -> Sequence[Node] | None:
    """Replace either form of Gelu with x·sigmoid(1.702·x)."""
    return _replace_gelu_function(view, node, "Tanh", _QUICK_GELU_FACTOR / 2)


_WRONG_FORMULAS: Sequence[tuple[str, str, NodeRule]] = (
    ("outside", "epsilon added outside the square root", _move_epsilon_outside),
    ("inside", "epsilon added inside the square root", _move_epsilon_inside),
    ("erf", "the erf form of Gelu, though the tanh form was asked for", _use_erf_gelu),
    ("quick", "the form x·sigmoid(1.702·x) of Gelu", _use_quick_gelu),
)


def generate_written_out_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the wrong formulas whose right form occurs among the case's nodes."""
    view = _GraphView(oracle.case)
    for name, description, rule in _WRONG_FORMULAS:
        if any(rule(view, node) for node in oracle.case.nodes):
            yield Variant(name, Verdict.WRONG, description, EvaluationOptions(rewrite=_NodeRewrite(rule)))
    for node in oracle.case.nodes:
        if view.find_centred_values(node) and node.outputs[0] in oracle.trace.shapes:
            input_size, output_size = (
                math.prod(oracle.trace.shapes[name]) for name in (node.inputs[0], node.outputs[0])
            )
            count = input_size / max(output_size, 1)
            scaling = TensorScaling(frozenset(node.outputs), count / max(count - 1, 1))
            yield Variant(
                "unbiased", Verdict.WRONG, "a variance divided by n − 1", EvaluationOptions(tensor_scaling=scaling)
            )


def find_one_pass_variance(oracle: Oracle) -> Variant | None:
    """Return the lossy variant with one-pass variances, or None if the case writes out no variance."""
    view = _GraphView(oracle.case)
    if not any(view.find_centred_values(node) for node in oracle.case.nodes):
        return None
    options = EvaluationOptions(rewrite=_NodeRewrite(_compute_variance_in_one_pass))
    return Variant("onepass", Verdict.INACCURATE, "a one-pass variance, mean(x²) − mean(x)²", options)


@dataclass(frozen=True)
class _AxisRewrite:
    """Makes the reductions that give `output_names` run along `axis`."""

    output_names: frozenset[str]
    axis: int

    def __call__(self, case: Case) -> Case:
        """Return `case` with the axes of those reductions replaced."""
        nodes = [
            replace(node, inputs=[node.inputs[0], "#axes"]) if node.outputs[0] in self.output_names else node
            for node in case.nodes
        ]
        return replace(case, nodes=nodes, constants={**case.constants, "#axes": np.array([self.axis])})


def generate_reduction_axis_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the faults in which all of a graph's reductions over one axis, or one of them, run along another axis."""
    case, trace = oracle.case, oracle.trace
    reductions = [node for node in case.nodes if node.op.startswith("Reduce") and len(node.inputs) == 2]
    reductions = [node for node in reductions if np.size(trace.small_values.get(node.inputs[1], ())) == 1]
    groups = (
        [reductions, *([node] for node in reductions[-_MAX_MOVED_REDUCTIONS:])] if len(reductions) > 1 else [reductions]
    )
    for group in filter(None, groups):
        rank = len(trace.shapes[group[0].inputs[0]])
        own_axis = int(trace.small_values[group[0].inputs[1]].item()) % max(rank, 1)
        subject = f"the reduction {group[0].name or group[0].op!r}" if len(group) == 1 else "reductions"
        for axis in (axis for axis in range(rank) if axis != own_axis):
            options = EvaluationOptions(rewrite=_AxisRewrite(frozenset(node.outputs[0] for node in group), axis))
            description = f"{subject} along axis {axis} instead of axis {own_axis}"
            yield Variant("axis", Verdict.WRONG, description, options, is_position_dependent=True)
