"""Warnings about conversions applied while loading the user's files."""

from collections.abc import Iterable

from ...errors import format_name_list

_MAX_WARNING_COUNT = 12  # so that a directory of hundreds of cases does not hide its verdicts


class LoadWarnings:
    """An ordered set of warning messages for the results."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    def add(self, message: str) -> None:
        """Record `message`, unless it is already present."""
        self._messages[message] = None

    def list_messages(self) -> list[str]:
        """Return the first `_MAX_WARNING_COUNT` messages, followed by a count of any others."""
        messages = list(self._messages)
        if len(messages) <= _MAX_WARNING_COUNT:
            return messages
        return [
            *messages[:_MAX_WARNING_COUNT],
            f"{len(messages) - _MAX_WARNING_COUNT} more notes on the files are left out.",
        ]


def format_names(names: Iterable[str]) -> str:
    """Return the first few of `names`, quoted, for a message."""
    return format_name_list([repr(name) for name in names])
