"""The digest of a case."""

from dataclasses import replace

from support import draw_normal

from studykit.case import Case, Node


def test_the_digest_depends_on_input_names_and_outputs():
    a, b = draw_normal(2, 4)
    nodes = [Node("Sub", ["a", "b"], ["difference"]), Node("Exp", ["difference"], ["y"])]
    case = Case("digest", nodes, {"a": a, "b": b}, ["y"])
    variants = [case, replace(case, inputs={"b": a, "a": b}), replace(case, outputs=["difference"])]
    assert len({variant.digest for variant in variants}) == 3
