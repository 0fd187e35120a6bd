"""Find the providers and export formats that other installed packages declare as entry points."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from .errors import InputError, summarize_error


@cache
def list_entry_points(group: str) -> dict[str, EntryPoint]:
    """Return the entry points of `group` by their lower-case names, without importing any of them."""
    return {entry_point.name.lower(): entry_point for entry_point in entry_points(group=group)}


def load_entry_point(group: str, name: str) -> Any:
    """Import and return the object that the entry point `name` of `group` refers to.

    Raises:
        InputError: The import fails. The message names the entry point and the exception.
    """
    entry_point = list_entry_points(group)[name]
    try:
        return entry_point.load()
    except Exception as error:
        raise InputError(f"cannot load {name} = {entry_point.value} of {group}: {describe_exception(error)}") from error


def describe_exception(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {summarize_error(error)}"
