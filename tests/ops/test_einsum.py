"""Einsum, compared with numpy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import draw_normal, make_single_node_case

from studykit.arithmetic import Arithmetic
from studykit.graph import evaluate_graph

LENGTHS = {"a": 2, "b": 3, "c": 4, "D": 1}


@given(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=3), st.booleans(), st.data())
def test_einsum_matches_numpy(terms, ellipsis, data):
    inputs = [draw_normal(*[5] * ellipsis, *(LENGTHS[label] for label in term), seed=i) for i, term in enumerate(terms)]
    dots, labels = "..." * ellipsis, sorted(set("".join(terms)))
    output_labels = "".join(data.draw(st.permutations(labels))[: data.draw(st.integers(0, len(labels)))])
    equation = ",".join(dots + term for term in terms) + data.draw(st.sampled_from(["", f"->{dots}{output_labels}"]))
    (actual,) = evaluate_graph(make_single_node_case("Einsum", *inputs, equation=equation), Arithmetic())
    np.testing.assert_allclose(actual.value.data, np.einsum(equation, *(x.astype(float) for x in inputs)), 1e-9, 1e-12)
