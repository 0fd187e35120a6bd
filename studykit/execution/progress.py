"""The progress bar."""

import sys
import threading
from typing import Any

from tqdm import tqdm

_SI_PREFIX_THRESHOLD = 10**6  # counts beyond this are shown as 1.2M
_DELAY_SECONDS = 0.3  # a shorter job gets no bar
_REFRESH_SECONDS = 0.25  # between redraws, so that the clock advances during one long step
_NOTEBOOK_WIDTH = 90  # characters


class ProgressBar(tqdm):
    """A tqdm bar that a background thread redraws.

    In a notebook it is plain text that is cleared at the end, because a widget would be saved with the notebook.
    """

    def __init__(self, total: int | None, unit: str) -> None:
        """Create a bar for `total` steps (None if unknown) named `unit`, and start its refresh thread.

        In a notebook this adds a display output; elsewhere the bar is disabled unless standard error is a terminal.
        """
        self._stop_event, self._display_handle = threading.Event(), None
        options: dict[str, Any] = {"disable": None}  # that is, unless standard error is a terminal
        if "ipykernel" in sys.modules:
            from IPython.display import display

            self._display_handle = display({"text/plain": ""}, raw=True, display_id=True)
            options = {"disable": self._display_handle is None, "ncols": _NOTEBOOK_WIDTH, "ascii": False, "position": 0}
        use_si_prefix = total is not None and total > _SI_PREFIX_THRESHOLD
        super().__init__(
            total=total,
            unit=unit,
            delay=_DELAY_SECONDS,
            mininterval=_REFRESH_SECONDS,
            leave=False,
            unit_scale=use_si_prefix,
            **options,
        )
        self._refresh_thread = threading.Thread(target=self._refresh_periodically, daemon=True)
        if not self.disable:
            self._refresh_thread.start()

    def _refresh_periodically(self) -> None:
        """Redraw the bar every `_REFRESH_SECONDS`, after the initial delay, until it is closed."""
        self._stop_event.wait(_DELAY_SECONDS - _REFRESH_SECONDS)
        while not self._stop_event.wait(_REFRESH_SECONDS):
            self.last_print_t = self._time()  # tqdm clears only a bar that it knows it has drawn
            self.refresh()

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Draw the bar: through tqdm in a terminal, or by updating the notebook output, which any `msg` clears."""
        if self._display_handle is None:
            return bool(super().display(msg, pos))
        self._display_handle.update({"text/plain": str(self) if msg is None else ""}, raw=True)
        return False  # so that tqdm writes nothing to standard error

    def close(self) -> None:
        """Stop the refresh thread and remove the bar."""
        self._stop_event.set()
        if self._refresh_thread.is_alive() and self._refresh_thread is not threading.current_thread():
            self._refresh_thread.join()
        super().close()


def make_progress_bar(total: int | None, unit: str = "case") -> ProgressBar:
    """Return a progress bar for `total` steps (None if unknown) named `unit`.

    It appears only in a terminal or a notebook, and only after `_DELAY_SECONDS`.
    """
    return ProgressBar(total, unit)
