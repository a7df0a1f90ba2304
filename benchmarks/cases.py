"""The side-by-side sections. A case maps a size to a `Comparison`.

    python -m benchmarks.cases SIZE CASE ...

That command is a worker of `benchmarks.accelerator`. It compiles the cases, prints `READY_LINE`,
and times them when its standard input is closed.
"""

import sys
import time
import traceback

from . import features, methods, steps
from .tables import print_row
from .timing import Rows
from .workloads import Size

COMPARISONS = {"steps": steps.CASES, "methods": methods.CASES, "features": features.CASES}
CASES = {name: build for cases in COMPARISONS.values() for name, build in cases.items()}
READY_LINE = "Compiled; waiting for the device."


def measure_cases(names: list[str], size: Size) -> Rows:
    """Return a row for each of the cases `names`, and print it as soon as it is measured.

    A case that raises an exception has a row with the column `error`.
    """
    rows = []
    for name in names:
        start_time = time.perf_counter()
        try:
            row = CASES[name](size).measure_row(size)
        except Exception as error:
            traceback.print_exc()
            row = {"error": type(error).__name__}
        rows.append(print_row({"case": name, **row, "elapsed_s": time.perf_counter() - start_time}))
    return rows


def run_worker(size: Size, *names: str) -> bool:
    """Compile and then time the cases `names`. Return whether all of them compiled."""
    comparisons = {}
    for name in names:
        try:
            comparisons[name] = CASES[name](size)
        except Exception:
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
    print(READY_LINE, flush=True)
    sys.stdin.read()
    for name, comparison in comparisons.items():
        print_row({"case": name} | comparison.measure_row(size))
    return len(comparisons) == len(names)


if __name__ == "__main__":
    sys.exit(not run_worker(*sys.argv[1:]))
