"""Save every finding of a result directory, and run each reproducer's script as a user would.

python -m benchmarks.reproducers [DIRECTORY]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import studykit
from studykit.workflows.save_reproducer import save_named_reproducer

load_results_cached = cache(studykit.load)


def measure_reproducer(directory: str, temporary_directory: str, finding: dict[str, Any]) -> dict[str, Any]:
    """Save and run the reproducer of `finding` from the results in `directory`; return its size, time and status."""
    results = load_results_cached(directory)
    reproducer_directory = Path(temporary_directory) / finding["id"]
    results.all_findings  # noqa: B018 (groups the findings before the timer starts)
    start = time.perf_counter()
    saved = save_named_reproducer(results, finding["id"], reproducer_directory, None, shrink=True)
    seconds = time.perf_counter() - start
    command = [sys.executable, str(reproducer_directory / "reproduce.py")]
    exit_status = subprocess.run(command, capture_output=True).returncode
    row = {"id": finding["id"], "provider": finding["provider"], "op": finding["op"][:30], "harm": finding["harm"]}
    row |= {"elements": saved.shrink_details.input_elements, "seconds": round(seconds, 1), "script": exit_status}
    print(*row.values(), "" if saved.is_reproduced else saved.format_message(), flush=True)
    return row


def main(directory: str = "data/results") -> None:
    """Measure the reproducer of every finding in the result `directory`, and print summary statistics."""
    findings = list(studykit.load(directory).findings())
    with tempfile.TemporaryDirectory() as temporary_directory, ProcessPoolExecutor(2) as pool:
        rows = list(pool.map(partial(measure_reproducer, directory, temporary_directory), findings))
    print(f"{len(rows)} findings; the scripts' exit statuses: {dict(Counter(row['script'] for row in rows))}")
    for name in "elements", "seconds":
        values = sorted(row[name] for row in rows)
        percentile_90 = values[len(values) * 9 // 10]
        print(f"{name}: median {statistics.median(values):g}, 90% {percentile_90:g}, most {values[-1]:g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
