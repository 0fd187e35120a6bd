"""One WPT subtest: its WebNN graph, its tolerance, and the case made from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..case import Case, CaseOptions
from ..errors import InputError, summarize_error
from ..formats import Array
from ..ops import MissingFormulaError
from .builder import SubtestGraphBuilder, UnmappedSubtestError, parse_tensor
from .operators import translate_operator

MAX_CHECKED_ELEMENTS = 1000  # WPT checks only this many elements of an output whose expected value is one number
# Takes the shapes of the intermediate operands, and returns (metric, tolerance).
ToleranceFunction = Callable[[dict[str, Any]], tuple[str, float]]


@dataclass(frozen=True)
class ToleranceScript:
    """The script file and function that compute a subtest's tolerance."""

    file: Path
    function: str  # the name of the function that `file` passes to the harness


@dataclass
class Subtest:
    """One WPT subtest, with its WebNN graph and its tolerance function."""

    suite: str
    name: str
    graph: dict[str, Any] | None  # None if the subtest is a script, with no graph to translate
    get_tolerance: ToleranceFunction
    required: bool | None = None  # None where the suite does not say
    script: ToleranceScript | None = None

    @property
    def op(self) -> str:
        """The distinct WebNN operators of the graph, joined by "+"."""
        if not self.graph:
            return ""
        return "+".join(dict.fromkeys(str(operator["name"]) for operator in self.graph["operators"]))

    @property
    def dtype(self) -> str:
        """The dtype name of the first output; empty without a graph."""
        if not self.graph:
            return ""
        first_output = next(iter(self.graph["expectedOutputs"].values()))
        return str(first_output["descriptor"]["dataType"])

    def translate_to_onnx(self) -> "TranslatedSubtest":
        """Return the subtest with its ONNX case and tolerance; raise `UnmappedSubtestError` if it has no ONNX form."""
        if not self.graph:
            raise UnmappedSubtestError("It tests the API with a script, not with a graph of vectors.")
        try:
            builder = SubtestGraphBuilder(self.graph["inputs"])
            for operator in self.graph["operators"]:
                translate_operator(builder, operator)
            case = builder.build_case(self.name, list(self.graph["expectedOutputs"]))
            case.options = CaseOptions(explain_correct_results=True)
            case.op = self.op
            case.domain = "WPT"
            case.labels = {"suite": self.suite, "required": self.required}
            shapes = {name: {"shape": list(builder.get_shape(name))} for name in builder.read_intermediates}
            return TranslatedSubtest(self, case, *self.get_tolerance(shapes))
        except (
            InputError,
            MissingFormulaError,
            KeyError,
            IndexError,
            TypeError,
            ValueError,
            AttributeError,
            OverflowError,
        ) as error:
            raise UnmappedSubtestError(
                f"Its graph cannot be read ({type(error).__name__}: {summarize_error(error)})."
            ) from None


@dataclass
class TranslatedSubtest:
    """A subtest with its ONNX case and its tolerance."""

    subtest: Subtest
    case: Case
    metric: str  # a `WptMetric` value
    tolerance: float

    @cached_property
    def expected_outputs(self) -> list[tuple[Array, Array, tuple[int, ...]]]:
        """For each output: (the values that WPT checks in its dtype, the same values unrounded, its shape)."""
        assert self.subtest.graph
        expected_outputs = []
        for output in self.subtest.graph["expectedOutputs"].values():
            rounded = parse_tensor(output)
            unrounded = parse_tensor(output, keep_unrounded=True)
            checked_count = None if isinstance(output["data"], list) else MAX_CHECKED_ELEMENTS
            expected_outputs.append((rounded.flat[:checked_count], unrounded.flat[:checked_count], rounded.shape))
        return expected_outputs
