"""Seeded random small graphs with shared tensors, slices and broadcasts, and the properties that hold for each.

`python tests/random_graphs.py START STOP` checks the graphs of those seeds.
"""

import math
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from studykit.arithmetic import ArithmeticModel
from studykit.bounds.oracle import Oracle
from studykit.case import Case, Node
from studykit.formats import DTYPES
from studykit.graph.slicing import window_to_slices
from studykit.verdict import CaseJudge
from studykit.verdicts import FLAGGED

MAX_ELEMENT_COUNT = 6000  # above the 2,048 elements from which a diagnosis runs on a tile
MAX_MAGNITUDE = 1000  # far from float16's overflow, which is a flagged result and not a correct one
AXIS_LENGTHS = (1, 2, 3, 4, 7, 8, 16, 33, 48, 64, 96)


@dataclass(frozen=True)
class Operation:
    """One node before it is added to a graph. `compute` is its numpy implementation."""

    op: str
    inputs: list[str]
    compute: Callable[..., list[np.ndarray]]
    attrs: dict
    index_inputs: tuple = ()


class RandomGraph:
    """A graph with two numpy evaluations: `exact` in float64, and `stepwise` with every tensor stored in `dtype`."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = DTYPES[self.choose_option(["float32", "float16", "bfloat16"])]
        self.nodes = []
        self.inputs = {}
        self.constants = {}
        self.exact = {}
        self.stepwise = {}
        self.activations = [self.add_input(self.draw_shape(), is_constant=False)]
        node_count = self.rng.integers(2, 10)
        while len(self.nodes) < node_count:
            self.add_operation(self.choose_option(OPERATION_GENERATORS)(self, self.choose_activation()))
        self.output = self.activations[-1]

    def choose_option(self, options):
        return options[self.rng.integers(len(options))]

    def choose_activation(self):
        """Return the newest tensor most of the time, so that the output depends on most nodes."""
        return self.activations[-1] if self.rng.random() < 0.75 else self.choose_option(self.activations)

    def draw_shape(self):
        while True:
            shape = [self.choose_option(AXIS_LENGTHS) for _ in range(self.rng.integers(2, 4))]
            if math.prod(shape) <= MAX_ELEMENT_COUNT and (math.prod(shape) > 2048 or self.rng.random() < 0.1):
                return shape

    def add_input(self, shape, is_constant=None, scale=1.0):
        name = f"input{len(self.exact)}"
        array = np.asarray(self.rng.normal(0, scale, shape)).astype(self.dtype)
        is_constant = self.rng.random() < 0.5 if is_constant is None else is_constant
        (self.constants if is_constant else self.inputs)[name] = array
        self.exact[name], self.stepwise[name] = array.astype(np.float64), array
        return name

    def add_operation(self, operation):
        """Append `operation`, unless a result is empty, a scalar, or above the limits on size and magnitude."""
        exact = operation.compute(*(self.exact[name] for name in operation.inputs))
        if not all(y.ndim and 0 < y.size <= MAX_ELEMENT_COUNT and np.abs(y).max() < MAX_MAGNITUDE for y in exact):
            return
        stepwise = operation.compute(*(self.stepwise[name].astype(np.float32) for name in operation.inputs))
        indices = {f"indices{len(self.nodes)}_{i}": np.array(x, np.int64) for i, x in enumerate(operation.index_inputs)}
        outputs = [f"tensor{len(self.nodes)}_{index}" for index in range(len(exact))]
        self.constants |= indices
        self.nodes.append(Node(operation.op, [*operation.inputs, *indices], outputs, operation.attrs))
        self.exact |= dict(zip(outputs, exact, strict=True))
        self.stepwise |= {name: y.astype(self.dtype) for name, y in zip(outputs, stepwise, strict=True)}
        self.activations += self.rng.permutation(outputs).tolist()

    def get_shape(self, name):
        return self.exact[name].shape

    def draw_axis(self, name):
        rank = len(self.get_shape(name))
        return int(self.rng.integers(-rank, rank))

    def build_case(self):
        return Case("random graph", self.nodes, self.inputs, [self.output], self.constants)


def generate_unary(graph, x):
    functions = {"Sigmoid": lambda v: 1 / (1 + np.exp(-v)), "Tanh": np.tanh, "Neg": np.negative, "Abs": np.abs}
    functions["Relu"] = lambda v: np.maximum(v, 0)
    op = graph.choose_option(list(functions))
    return Operation(op, [x], lambda v: [functions[op](v)], {})


def generate_binary(graph, x):
    """Combine `x` with an earlier tensor that broadcasts with it, or with a new one."""
    shape = graph.get_shape(x)

    def is_broadcastable(name):
        pairs = zip(shape[::-1], graph.get_shape(name)[::-1], strict=False)
        return all(a == b or 1 in (a, b) for a, b in pairs)

    if graph.rng.random() < 0.7:
        other = graph.choose_option(list(filter(is_broadcastable, graph.activations)))
    else:
        suffix = shape[graph.rng.integers(len(shape) + 1) :]
        other = graph.add_input([graph.choose_option([length, length, 1]) for length in suffix])
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum}
    op = graph.choose_option(["Add", "Sub", "Mul", "Mul", "Max"])
    return Operation(op, graph.rng.permutation([x, other]).tolist(), lambda a, b: [functions[op](a, b)], {})


def generate_matmul(graph, x):
    term_count = graph.get_shape(x)[-1]
    weights = graph.add_input([term_count, graph.choose_option(AXIS_LENGTHS)], scale=term_count**-0.5)
    return Operation("MatMul", [x, weights], lambda a, b: [a @ b], {})


def generate_split(graph, x):
    axis = graph.draw_axis(x)
    half = -(-graph.get_shape(x)[axis] // 2)
    return Operation("Split", [x], lambda v: np.split(v, [half], axis), {"axis": axis, "num_outputs": 2})


def generate_slice(graph, x):
    axis = graph.draw_axis(x)
    length = graph.get_shape(x)[axis]
    choices = [(0, length // 2, 1), (length // 2, length, 1), (0, length, 2), (1, length, 2), (-1, -length - 1, -1)]
    start, stop, step = graph.choose_option(choices)
    indices = np.arange(length)[start:stop:step]
    return Operation("Slice", [x], lambda v: [v.take(indices, axis)], {}, ([start], [stop], [axis], [step]))


def generate_gather(graph, x):
    axis = graph.draw_axis(x)
    length = graph.get_shape(x)[axis]
    indices = graph.rng.integers(-length, length, graph.choose_option([length, length // 2, ()]))
    return Operation("Gather", [x], lambda v: [v.take(indices, axis)], {"axis": axis}, (indices,))


def generate_transpose(graph, x):
    permutation = graph.rng.permutation(len(graph.get_shape(x))).tolist()
    return Operation("Transpose", [x], lambda v: [v.transpose(permutation)], {"perm": permutation})


def generate_reshape(graph, x):
    shape = graph.get_shape(x)
    target = graph.choose_option([shape[::-1], (-1, shape[-1]), (shape[0], -1), (shape[0], 1, -1), (-1,)])
    return Operation("Reshape", [x], lambda v: [v.reshape(target)], {}, (target,))


def generate_expand(graph, x):
    target = [graph.choose_option([2, 3, 8]) if length == 1 else length for length in graph.get_shape(x)]
    return Operation("Expand", [x], lambda v: [np.broadcast_to(v, target)], {}, (target,))


def generate_concat(graph, x):
    other = graph.choose_option([name for name in graph.activations if graph.get_shape(name) == graph.get_shape(x)])
    axis = graph.draw_axis(x)
    return Operation("Concat", [x, other], lambda a, b: [np.concatenate([a, b], axis)], {"axis": axis})


def generate_reduction(graph, x):
    axis, keepdims = graph.draw_axis(x), graph.rng.random() < 0.8
    op, function = graph.choose_option([("ReduceSum", np.sum), ("ReduceMean", np.mean), ("ReduceMax", np.max)])
    attrs = {"keepdims": int(keepdims)}
    return Operation(op, [x], lambda v: [function(v, axis, keepdims=keepdims)], attrs, ([axis],))


def generate_softmax(graph, x):
    axis = graph.draw_axis(x)

    def compute_softmax(v):
        powers = np.exp(v - v.max(axis, keepdims=True))
        return [powers / powers.sum(axis, keepdims=True)]

    return Operation("Softmax", [x], compute_softmax, {"axis": axis})


OPERATION_GENERATORS = [
    *[generate_binary] * 6,
    *[generate_unary, generate_matmul, generate_split, generate_slice] * 2,
    *[generate_gather, generate_transpose, generate_reshape, generate_expand, generate_concat],
    *[generate_reduction, generate_softmax],
]


def draw_window(rng, shape):
    starts = [int(rng.integers(length)) for length in shape]
    return tuple(range(start, rng.integers(start, length) + 1) for start, length in zip(starts, shape, strict=True))


def check_tiles(graph, oracle):
    """Assert that a tile, and a tile of that tile, have the exact values of the whole and no wider bounds."""
    exact, bound = graph.exact[graph.output], oracle.baseline_bounds[0].bound
    for _ in range(2):
        window = draw_window(graph.rng, exact.shape)
        oracle = oracle.get_tile_oracle(0, window)
        exact = exact[window_to_slices(window)]
        bound = bound[window_to_slices(window)]
        np.testing.assert_allclose(oracle.baseline_bounds[0].exact, exact, rtol=1e-9, atol=1e-10)
        assert np.all(oracle.baseline_bounds[0].bound <= bound * 1.001 + 1e-12)


def check_graph(seed):
    """Assert the three properties for the graph of `seed`."""
    with np.errstate(all="ignore"):
        graph = RandomGraph(seed)
    judge, exact = CaseJudge(graph.build_case()), graph.exact[graph.output]
    arithmetic_model = ArithmeticModel().apply_options(unit=graph.choose_option(["none", "any"]))
    check_tiles(graph, Oracle(judge.case, arithmetic_model, is_sampled=False))
    assert judge([exact.astype(graph.dtype)], arithmetic_model).verdict not in FLAGGED
    assert judge([graph.stepwise[graph.output]], arithmetic_model).verdict not in FLAGGED

    # A cancelling graph can have a bound as large as its intermediate tensors, so the error is scaled by those.
    offset = 1 + max(np.abs(tensor).max() for tensor in graph.exact.values())
    corrupted = exact.copy()
    corrupted[window_to_slices(draw_window(graph.rng, exact.shape))] += offset
    assert judge([corrupted.astype(graph.dtype)], arithmetic_model).verdict in FLAGGED


if __name__ == "__main__":
    seeds, failure_count = range(int(sys.argv[1]), int(sys.argv[2])), 0
    for seed in seeds:
        try:
            check_graph(seed)
        except Exception as error:
            failure_count += 1
            line = traceback.extract_tb(error.__traceback__)[1].line
            print(f"seed {seed}: {line}: {error!r:.200}", flush=True)
    print(f"{failure_count:,} of {len(seeds):,} graphs failed.")
    sys.exit(bool(failure_count))
