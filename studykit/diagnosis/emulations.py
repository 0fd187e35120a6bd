"""The correct ways to compute a case: every combination of the kernel choices that can affect it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..arithmetic import KernelConfig
from ..arithmetic.exact import Primitive
from ..arithmetic.summation_orders import COMMON_ORDERS, SUMMATION_ORDERS
from ..bounds.oracle import Oracle, Variant
from ..formats import RoundingMode
from ..graph import EvaluationOptions
from ..verdicts import Verdict

KERNEL_SWITCHES = {
    "fma": "with FMA",
    "reciprocal": "multiplying by reciprocals",
    "exp2": "with exp through exp2",
    "fused": "with the nodes fused",
}


def enable_switches(kernel_config: KernelConfig, switches: Iterable[str]) -> KernelConfig:
    """Return `kernel_config` with the fields named in `switches`, keys of `KERNEL_SWITCHES`, set to True."""
    changes: dict[str, Any] = dict.fromkeys(switches, True)
    return replace(kernel_config, **changes)


def is_order_sensitive(oracle: Oracle) -> bool:
    """Return True if the case of `oracle` has a sum of more than two terms."""
    return Primitive.SUM in oracle.graph_statistics.used_primitives and oracle.graph_statistics.reduction_length > 2


def get_distinct_orders(oracle: Oracle, orders: Sequence[str] = COMMON_ORDERS) -> tuple[str, ...]:
    """Return those `orders` whose lane count and block size are below the case's reduction length.

    The others equal a simpler order. If the order cannot matter, return only "sequential".
    """
    if not is_order_sensitive(oracle):
        return ("sequential",)
    return tuple(
        name
        for name in orders
        if max(SUMMATION_ORDERS[name].lane_count, SUMMATION_ORDERS[name].block_size)
        < oracle.graph_statistics.reduction_length
    )


def list_emulations(oracle: Oracle, orders: Sequence[str] = COMMON_ORDERS) -> Sequence[Variant]:
    """Return the correct emulations of the case of `oracle` that sum in one of `orders`, the simplest first.

    `orders` is filtered by `get_distinct_orders`, and is ignored if the order cannot matter.
    """
    algorithms = (
        (None, oracle.formula_description),
        *((algorithm.name, algorithm.description) for algorithm in oracle.accepted_variants),
    )
    is_relevant = {
        "fma": True,
        "reciprocal": Primitive.DIV in oracle.graph_statistics.used_primitives,
        "exp2": "exp" in oracle.graph_statistics.used_primitives,
        "fused": len(oracle.compute_ops) > 1,
    }
    switches = tuple(name for name in KERNEL_SWITCHES if is_relevant[name])
    distinct_orders = get_distinct_orders(oracle, orders) if is_order_sensitive(oracle) else (None,)
    return _build_variants(algorithms, distinct_orders, switches)


def generate_directed_emulations(oracle: Oracle) -> Iterator[Variant]:
    """Yield each correct emulation with rounding toward zero, for a model that allows faithful rounding.

    The caller must check `faithful_rounding`.
    """
    arithmetic_model = replace(
        oracle.arithmetic_model, rounding=RoundingMode.TOWARD_ZERO, sum_rounding=RoundingMode.TOWARD_ZERO
    )
    for variant in list_emulations(oracle):
        yield replace(
            variant,
            name="directed",
            description=f"{variant.description}, rounding toward zero",
            arithmetic_model=arithmetic_model,
        )


@lru_cache(maxsize=256)
def _build_variants(
    algorithms: tuple[tuple[str | None, str], ...], orders: tuple[str | None, ...], switches: tuple[str, ...]
) -> Sequence[Variant]:
    """Return a variant for each combination of `algorithms`, `orders` and subset of `switches`.

    `algorithms` holds (name, description) pairs, with None as the name of the defining formula. The variants are sorted
    by their number of non-default choices, fewest first.
    """
    subsets = [
        enabled_switches
        for count in range(len(switches) + 1)
        for enabled_switches in itertools.combinations(switches, count)
    ]
    ranked_variants = []
    for (algorithm, description), order, enabled_switches in itertools.product(algorithms, orders, subsets):
        names, phrases = [algorithm or "plain"], [description]
        if order:
            phrases.append(SUMMATION_ORDERS[order].description)
        if order and order != "sequential":
            names.append(order)
        names += enabled_switches
        phrases += [KERNEL_SWITCHES[name] for name in enabled_switches]
        kernel_config = enable_switches(KernelConfig(order or "sequential"), enabled_switches)
        variant = Variant(
            "+".join(names),
            Verdict.ROUNDING,
            ", ".join(phrases),
            EvaluationOptions(algorithm),
            kernel_config=kernel_config,
        )
        ranked_variants.append((len(names) + bool(algorithm), variant))
    return [variant for _, variant in sorted(ranked_variants, key=lambda pair: pair[0])]
