"""The logger through which the library reports downloads, written files and recoverable errors."""

import logging
import sys


class _CurrentStderrHandler(logging.Handler):
    """Writes to whichever stream `sys.stderr` is at the time, since notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        """Write the message of `record` as one line."""
        sys.stderr.write(f"{self.format(record)}\n")


LOGGER = logging.getLogger("studykit")
# This module is imported lazily, so an application may have configured the logger already.
if LOGGER.level == logging.NOTSET:
    LOGGER.setLevel(logging.INFO)
if not LOGGER.handlers:
    LOGGER.addHandler(_CurrentStderrHandler())
    LOGGER.propagate = False
