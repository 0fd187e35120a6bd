"""Count false alarms on PyTorch's 16-bit kernels: python -m benchmarks.pytorch_verdicts FILE.npz

`benchmarks.pytorch_kernels` records the file. Every output in it is correct.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import studykit
from benchmarks.pytorch_kernels import DTYPES, generate_problems


def judge_outputs(path: str, job: tuple[int, str]) -> dict[str, str | None]:
    """Return the failure message, or None, of each output in `path` of `job`, a (seed, dtype) pair."""
    seed, dtype_name = job
    messages: dict[str, str | None] = {}
    with np.load(path) as recording:
        for key, problem in generate_problems(seed, dtype_name):
            for output_key in (f"{key}|{kernel_name}" for kernel_name in problem.kernels):
                output = recording[output_key].view(DTYPES[dtype_name])
                try:
                    studykit.assert_rounding(output, problem.reference, *problem.inputs, **problem.options)
                    messages[output_key] = None
                except AssertionError as error:
                    messages[output_key] = str(error)
    return messages


if __name__ == "__main__":
    with np.load(sys.argv[1]) as recording:
        device = str(recording["device"])
        seeds = sorted({int(key.split("|")[0]) for key in recording if key != "device"})
    jobs = [(seed, dtype_name) for seed in seeds for dtype_name in DTYPES]
    with ProcessPoolExecutor() as pool:
        results = [
            item for messages in pool.map(partial(judge_outputs, sys.argv[1]), jobs) for item in messages.items()
        ]
    failures = {key: message for key, message in results if message}
    for key, message in failures.items():
        print(f"{key}: {message}")
    print(f"{device}: {len(failures)} of {len(results):,} correct outputs are not `rounding`.")
