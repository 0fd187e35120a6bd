"""Einsum, as matrix products of one pair of operands after another."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..arithmetic import Arithmetic, Value
from .definition import Op, define_accepted_variant, make_config, make_core_config, round_to_storage_dtype
from .matmul import DOMAINS

_ELLIPSIS_LABELS = "0123456789"  # the labels of the axes that an ellipsis stands for, from the last one


@dataclass(frozen=True)
class _Operand:
    """An Einsum operand, with one label for each axis of `value`."""

    value: Value
    labels: str

    def group_axes(self, *label_groups: str) -> Value:
        """Return the value transposed and reshaped to have one axis for each of `label_groups`."""
        transposed = self.value.transpose(*(self.labels.index(label) for label in "".join(label_groups)))
        return transposed.reshape(*(math.prod(self.get_axis_lengths(group)) for group in label_groups))

    def get_axis_lengths(self, labels: str) -> list[int]:
        """Return the length of the axis of each label in `labels`."""
        return [self.value.shape[self.labels.index(label)] for label in labels]


def _parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Parse the Einsum `equation` for inputs of `ranks`; return each operand's labels and the output's labels.

    Raises ValueError if `equation` does not fit `ranks`.
    """
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise ValueError(f"its equation has {len(terms)} operands, but it is given {len(ranks)}")
    ellipsis_ranks = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if any(count < 0 or (count and "..." not in term) for term, count in zip(terms, ellipsis_ranks, strict=True)):
        raise ValueError(f"its equation {equation!r} does not fit inputs of the ranks {list(ranks)}")
    if not arrow:
        label_counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(label for label, count in label_counts.items() if count == 1))
    input_labels = [
        term.replace("...", _ELLIPSIS_LABELS[:count][::-1]) for term, count in zip(terms, ellipsis_ranks, strict=True)
    ]
    return input_labels, right.replace("...", _ELLIPSIS_LABELS[: max(ellipsis_ranks)][::-1])


def _take_diagonal(x: Value, labels: str, lengths: dict[str, int]) -> _Operand:
    """Return `x`, whose axes have `labels`, as an operand with one axis for each distinct label.

    Axes with the same label are replaced by their diagonal. Each axis is then broadcast to `lengths[label]`.
    """
    unique_labels = "".join(dict.fromkeys(labels))
    axes = [unique_labels.index(label) for label in labels]
    shape = [lengths[label] for label in unique_labels]
    diagonal = x.map_arrays(lambda array: np.broadcast_to(np.einsum(array, axes, list(range(len(shape)))), shape))
    return _Operand(diagonal, unique_labels)


def _sum_unused_axes(arithmetic: Arithmetic, x: _Operand, output_labels: str) -> _Operand:
    """Sum `x` over the axes whose labels are not in `output_labels`."""
    remaining_labels = "".join(label for label in x.labels if label in output_labels)
    summed_labels = "".join(label for label in x.labels if label not in output_labels)
    if not summed_labels:
        return x
    sums = arithmetic.sum(x.group_axes(remaining_labels, summed_labels), -1)
    return _Operand(sums.reshape(*x.get_axis_lengths(remaining_labels)), remaining_labels)


def _contract_operands(arithmetic: Arithmetic, a: _Operand, b: _Operand, output_labels: str) -> _Operand:
    """Multiply `a` and `b` as batched matrices, summing over the shared labels that are not in `output_labels`."""
    batch_labels = "".join(label for label in a.labels if label in b.labels and label in output_labels)
    contracted_labels = "".join(label for label in a.labels if label in b.labels and label not in output_labels)
    row_labels = "".join(label for label in a.labels if label not in b.labels)
    column_labels = "".join(label for label in b.labels if label not in a.labels)
    product = arithmetic.dot(
        a.group_axes(batch_labels, row_labels, contracted_labels),
        b.group_axes(batch_labels, contracted_labels, column_labels),
    )
    return _Operand(
        product.reshape(*a.get_axis_lengths(batch_labels + row_labels), *b.get_axis_lengths(column_labels)),
        batch_labels + row_labels + column_labels,
    )


def _compute_einsum(
    arithmetic: Arithmetic,
    *inputs: Value,
    equation: str,
    reverses_operands: bool = False,
    defers_sums: bool = False,
    rounds_operands: bool = False,
) -> Value:
    """Compute the Einsum `equation` by contracting `inputs` pairwise.

    `reverses_operands` starts from the last input, `defers_sums` multiplies before it sums unused axes, and
    `rounds_operands` rounds the operands of each product to the tensor's type.
    """

    def round_operand(x: _Operand) -> _Operand:
        """Round a float operand `x` to the tensor's type if `rounds_operands` is true."""
        if not rounds_operands or x.value.is_integer:
            return x
        return _Operand(round_to_storage_dtype(arithmetic, x.value, arithmetic.dtype), x.labels)

    input_labels, result_labels = _parse_equation(equation, [x.ndim for x in inputs])
    lengths: dict[str, int] = {}
    for x, labels in zip(inputs, input_labels, strict=True):
        lengths |= {label: n for label, n in zip(labels, x.shape, strict=True) if n != 1 or label not in lengths}
    operands = [_take_diagonal(x, labels, lengths) for x, labels in zip(inputs, input_labels, strict=True)]
    result, *remaining_operands = operands[::-1] if reverses_operands else operands
    while remaining_operands:
        operand, *remaining_operands = remaining_operands
        required_labels = result_labels + "".join(x.labels for x in remaining_operands)
        if not defers_sums:
            result, operand = (
                _sum_unused_axes(arithmetic, result, required_labels + operand.labels),
                _sum_unused_axes(arithmetic, operand, required_labels + result.labels),
            )
        result = _contract_operands(arithmetic, round_operand(result), round_operand(operand), required_labels)
    return _sum_unused_axes(arithmetic, result, result_labels).group_axes(*result_labels)


OPS = [
    Op(
        "Einsum",
        _compute_einsum,
        [
            *(make_core_config([2, 8, k], [2, 12, k], equation="bik,bjk->bij") for k in (16, 256)),
            *(make_config([3, k], [k, 5], equation="ij,jk") for k in (1, 4, 7, 17)),
            make_config([4, 4], [4, 4], equation="ij,jk->ki"),
            make_config([2, 3, 4, 5], [2, 6, 4, 5], equation="bqhd,bkhd->bhqk"),
            make_config([2, 1, 3, 4], [1, 5, 4, 2], equation="...ij,...jk->...ik"),
            make_config([3, 4], [4, 5], [5, 2], equation="ij,jk,kl->il"),
            make_config([3, 4], [5, 4], equation="ij,kj->"),
            make_config([17], [17], equation="i,i"),
            make_config([3], [5], equation="i,j->ij"),
            make_config([3, 4], [3, 4], equation="ij,ij->ij"),
            make_config([4, 4], [4], equation="ii,i->i"),
            *(
                make_config([4, 4, 4], equation=equation)
                for equation in ("ijk->kij", "ijk->j", "iij->j", "...ii->...i")
            ),
        ],
        DOMAINS[:3],
        [
            define_accepted_variant(
                "backwards",
                "the products from the last operand to the first",
                partial(_compute_einsum, reverses_operands=True),
            ),
            define_accepted_variant(
                "late sums", "the form that multiplies before it sums", partial(_compute_einsum, defers_sums=True)
            ),
            define_accepted_variant(
                "staged",
                "the form with each product in the tensor's type",
                partial(_compute_einsum, rounds_operands=True),
            ),
        ],
        integer_domains=("uniform(-9, 9)",),
        is_matrix_product=True,
    )
]
