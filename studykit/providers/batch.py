"""Run many independent cases as one model, for providers whose sessions are slow to make."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import islice

from ..case import Case
from .base import Outcome

_MAX_BATCH_ELEMENTS = 2**19  # larger cases gain nothing from batching
BATCH_OP = "batch"  # the `op` of the merged case
RunCase = Callable[[Case], Outcome]


def run_in_batches(
    run_case: RunCase, cases: Sequence[Case], max_batch_size: int, unbatched_ops: Container[str] = ()
) -> list[Outcome]:
    """Run `cases` with `run_case`, merged into batches of at most `max_batch_size`; return their outcomes in order.

    A batch has one opset and at most `_MAX_BATCH_ELEMENTS` elements. Larger cases, optimized cases and those of
    `unbatched_ops` run individually, as do finally the failing cases of a batch.
    """
    outcomes: list[Outcome] = []
    batch: list[Case] = []
    element_count = 0
    for case in cases:
        if batch and (
            len(batch) >= max_batch_size
            or element_count + case.size > _MAX_BATCH_ELEMENTS
            or not _can_share_batch(batch[0], case, unbatched_ops)
        ):
            outcomes += _run_batch(run_case, batch)
            batch, element_count = [], 0
        batch.append(case)
        element_count += case.size
    return outcomes + _run_batch(run_case, batch) if batch else outcomes


def _can_share_batch(a: Case, b: Case, unbatched_ops: Container[str]) -> bool:
    """Return True if cases `a` and `b` have the same opset, are unoptimized and are not of `unbatched_ops`."""
    if a.op in unbatched_ops or b.op in unbatched_ops:
        return False
    # An optimizer pass could work across the cases of a batch.
    return a.opset == b.opset and not (a.options.optimize_graph or b.options.optimize_graph)


def _run_batch(run_case: RunCase, cases: Sequence[Case]) -> list[Outcome]:
    """Run `cases` as one model and return an outcome for each.

    A batch that fails is split recursively, until each failing case runs by itself.
    """
    if len(cases) == 1:
        return [run_case(cases[0])]
    outcome = run_case(_merge_cases(cases))
    if outcome.succeeded:
        outputs = iter(outcome.outputs)
        return [Outcome(list(islice(outputs, len(case.outputs))), is_batched=True) for case in cases]
    chunk_size = -(-len(cases) // 4)
    return [
        case_outcome
        for start in range(0, len(cases), chunk_size)
        for case_outcome in _run_batch(run_case, cases[start : start + chunk_size])
    ]


def _merge_cases(cases: Sequence[Case]) -> Case:
    """Return one case that contains the graphs of all `cases` side by side, with prefixed tensor names.

    It has the first case's opset.
    """
    merged = Case("batch", [], {}, [], opset=cases[0].opset, op=BATCH_OP)
    for index, case in enumerate(cases):

        def prefix_names(names: Sequence[str], index: int = index) -> list[str]:
            """Prefix each of `names` with the case's `index`. An empty name, an omitted input, stays empty."""
            return [name and f"c{index}_{name}" for name in names]

        nodes = [
            replace(node, inputs=prefix_names(node.inputs), outputs=prefix_names(node.outputs), name="")
            for node in case.nodes
        ]
        merged.nodes, merged.outputs = [*merged.nodes, *nodes], [*merged.outputs, *prefix_names(case.outputs)]
        merged.inputs |= zip(prefix_names(list(case.inputs)), case.inputs.values(), strict=True)
        merged.constants |= zip(prefix_names(list(case.constants)), case.constants.values(), strict=True)
    return merged
