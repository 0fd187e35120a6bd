"""Variants of a case that differ only by data-movement nodes, and so must get the same verdict."""

from dataclasses import replace

import numpy as np
from support import judge_outputs

from studykit.case import Node


def generate_equivalent_cases(case, y):
    """Yield (case, output) for `case` itself and for variants with data-movement nodes before or after it."""
    yield case, y
    nodes, first_input_name = list(case.nodes), next(iter(case.inputs))
    yield replace(case, nodes=[*nodes, Node("Identity", case.outputs, ["z"])], outputs=["z"]), y
    constants_with_shape = case.constants | {"flat": np.array([-1])}
    reshape_node = Node("Reshape", [*case.outputs, "flat"], ["z"])
    yield replace(case, nodes=[*nodes, reshape_node], outputs=["z"], constants=constants_with_shape), y.ravel()
    renamed_inputs = {"raw" if name == first_input_name else name: x for name, x in case.inputs.items()}
    yield replace(case, nodes=[Node("Identity", ["raw"], [first_input_name]), *nodes], inputs=renamed_inputs), y


def collect_verdicts(case, y, **options):
    """Return the set of verdicts for `y` over all equivalent variants of `case`."""
    return {judge_outputs(variant, output, **options).verdict for variant, output in generate_equivalent_cases(case, y)}
