"""Timing helpers shared by the speed benchmarks."""

import math
import subprocess
import sys
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple


class Timing(NamedTuple):
    """One measured time, with the baseline and the goal that it is compared with."""

    description: str
    seconds: float
    baseline_name: str = ""
    baseline_seconds: float = math.nan
    goal: str = ""


def measure_best_time(function: Callable[[], Any], call_count: int = 1, repeat: int = 5) -> float:
    """Return the seconds per call of `function`: the best of `repeat` runs of `call_count` calls, after a warm-up."""
    function()
    return min(timeit.repeat(function, number=call_count, repeat=repeat)) / call_count


def measure_process_time(*command: Any, repeat: int = 1) -> float:
    """Return the best wall time, in seconds, of `repeat` runs of Python with the arguments `command`."""

    def run_process() -> None:
        """Run the command once; raise RuntimeError if it exits above 1 or prints a traceback."""
        process = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
        if process.returncode > 1 or "Traceback" in process.stderr:
            raise RuntimeError(process.stderr)

    return min(timeit.repeat(run_process, number=1, repeat=repeat))
