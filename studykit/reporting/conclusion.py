"""A notebook's conclusion."""

from .tables import escape_markdown, format_cell


class Conclusion:
    """Text that a notebook displays as a highlighted concluding paragraph.

    Args:
        *sentences: The sentences to join. Empty ones are omitted, and Markdown in them is escaped.
    """

    def __init__(self, *sentences: object) -> None:
        """Join the non-empty `sentences` with spaces."""
        self.text = " ".join(format_cell(sentence) for sentence in sentences if sentence)

    def __repr__(self) -> str:
        return f"Conclusion. {self.text}"

    def _repr_markdown_(self) -> str:
        """Return the paragraph as Markdown, for Jupyter."""
        return f"**Conclusion.** {escape_markdown(self.text)}"
