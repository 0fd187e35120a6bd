"""Select the rows that represent a tolerance table in its overview and its exports."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..formats import FORMATS
from ..ops import OPS, input_distributions
from .grouping import get_size_class
from .row import ToleranceRow


@dataclass(frozen=True)
class OverviewLine:
    """One line of the overview, as indices into the tolerance table."""

    index: int
    beside_indices: Sequence[int]  # the rows of the same domain and size for other algorithms and narrower precisions


def get_precision_epsilon(row: ToleranceRow) -> float:
    """Return the epsilon of the internal precision of `row`, or 0 if unknown. It sorts the widest format first."""
    precision_format = FORMATS.get(row.precision or "")
    return precision_format.eps if precision_format else 0.0


def select_overview_lines(rows: Sequence[ToleranceRow]) -> list[OverviewLine]:
    """Return the indices of the `rows` that represent each op, dtype and size, with those of the rows beside them.

    Those are the op's rows for all providers (or if it has none, each provider's), on the domains of
    `_select_ordinary_domains`, at the widest precision, and for the usual algorithms if it has such rows. The size class
    of length 1 is omitted if there is a larger one.
    """
    indices_by_key = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_key[row.op, row.dtype].append(index)
    lines = []
    for (op, _), indices in indices_by_key.items():
        indices = [index for index in indices if rows[index].is_portable] or indices
        ordinary_domains = _select_ordinary_domains(op, {rows[index].domain for index in indices})
        indices = [index for index in indices if rows[index].domain in ordinary_domains]
        # A sum of one term says nothing that the next size does not.
        indices = [index for index in indices if _get_domain_and_size_class(rows[index])[1] > 1] or indices
        ranks = {index: (get_precision_epsilon(rows[index]), not rows[index].is_usual) for index in indices}
        leading_rank = min(ranks.values())
        for index in (index for index in indices if ranks[index] == leading_rank):
            beside_indices = [
                other_index
                for other_index in indices
                if ranks[other_index] > leading_rank
                and _get_domain_and_size_class(rows[other_index]) == _get_domain_and_size_class(rows[index])
            ]
            lines.append(OverviewLine(index, sorted(beside_indices, key=ranks.__getitem__)))
    return lines


def _get_domain_and_size_class(row: ToleranceRow) -> tuple[str, int]:
    """Return the input domain and the size class of the tolerance `row`."""
    return row.domain, get_size_class(row.max_length or 1)


def _select_ordinary_domains(op: str, available_domains: set[str]) -> set[str]:
    """Return the first domain of `op` if `available_domains` has all of its float, or all of its integer, domains.

    Otherwise return the available domains that do not test a format's edge cases, or all of them if there are none.
    """
    for grid_domains in (OPS[op].domains, OPS[op].integer_domains) if op in OPS else ():
        if grid_domains and available_domains >= set(grid_domains):
            return {grid_domains[0]}
    non_edge_domains = {domain for domain in available_domains if not input_distributions.is_edge_domain(domain)}
    return non_edge_domains or available_domains
