"""Hypothesis strategies for parser input, and the check that a parser raises only a short `InputError`."""

import contextlib

from hypothesis import strategies as st

from studykit import InputError


def generate_token_strings(*tokens):
    """Return a strategy for strings made of `tokens` and short random text."""
    return st.lists(st.sampled_from(tokens) | st.text(max_size=2), max_size=14).map("".join)


def generate_json_documents(*tokens):
    """Return a strategy for nested JSON values whose strings and keys come from `tokens`."""
    leaves = st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from(tokens)
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(tokens), inner, max_size=4)
    )


@contextlib.contextmanager
def allow_short_input_errors():
    """Suppress an `InputError` after asserting that its message is short; let other exceptions through."""
    try:
        yield
    except InputError as error:
        assert 0 < len(str(error)) < 600
