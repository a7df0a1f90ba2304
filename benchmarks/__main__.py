"""Run benchmarks on JAX's default device. docs/performance.md describes the sections."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

import dsbo_jax as dsbo

from . import data, h100, memory, parts, step_cost, tuning
from .cases import COMPARISONS, measure_cases
from .default import against_baseline, outcomes, random_problems, synchronizations
from .figures import PLOTTERS
from .machine import describe_machine, run_in_subprocess
from .tables import print_row, report_table
from .timing import Rows
from .workloads import Size

# Each job of a section runs in its own process, and returns rows of the section's table.
SECTIONS: dict[str, list[Callable[[], Rows]]] = {
    "solvers": [step_cost.time_solvers],
    "sizes": [step_cost.time_sizes],
    "agents": [partial(memory.measure_many_agents, count) for count in (4096, 40_960, 100_000)],
    "data": [
        partial(data.measure_source, kind, row_count)
        for kind in data.KINDS
        for row_count in (48_000, 480_000)
    ],
    "memory": [
        partial(memory.measure_memory_overhead, model, solver)
        for model in ("linear", "network")
        for solver in (dsbo.DSBO(0.01, 0.1), dsbo.Composed(0.01, 0.1))
    ],
    "h100": [
        *(partial(h100.count_launches, name) for name in ("small", "wide", "heavy", "conv", "mlp")),
        *(partial(h100.count_launches, name, every=3) for name in ("small", "conv")),
        *(partial(h100.count_launches, name, "exact diffusion") for name in ("small", "wide")),
    ],
    "h100-traffic": [
        *(partial(h100.count_state_traffic, name) for name in ("solve", "roll", "dense W")),
        partial(h100.count_state_traffic, "solve", 1),
    ],
    "h100-transformer": [h100.measure_transformer],
    "h100-ring": [h100.count_collectives],
    "h100-model": [h100.measure_large_model],
    "exactness": [parts.measure_exactness],
    "messages": [parts.measure_communication],
    "tuning": [tuning.time_searches],
    "ordinary": [partial(outcomes.tabulate_outcomes, "ordinary")],
    "streams": [partial(outcomes.tabulate_outcomes, "ordinary", stream=True)],
    "further": [partial(outcomes.tabulate_outcomes, "further")],
    "random-problems": [random_problems.run_benchmark],
    "default-baseline": [
        partial(against_baseline.run_benchmark, name) for name in against_baseline.WORKLOADS
    ],
    "default-synchronizations": [synchronizations.count_synchronizations],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", choices=[*COMPARISONS, *SECTIONS], help="Default: the first three.")
    add("--only", nargs="+", default=[""], help="Run the cases whose names contain one of these.")
    add("--size", choices=get_args(Size), help="Default: cpu on a CPU, full on an accelerator.")
    add("--out", type=Path, default=Path("results/benchmarks"), help="The output directory.")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    def is_selected(name: str) -> bool:
        return any(text in name for text in options.only)

    machine = print_row(run_in_subprocess(describe_machine))
    size = options.size or ("cpu" if machine["platform"] == "cpu" else "full")
    has_error = False
    for section in options.sections or COMPARISONS:
        if section in COMPARISONS:
            names = list(filter(is_selected, COMPARISONS[section]))
            jobs = [partial(measure_cases, names, size)] if names else []
        else:
            jobs = [job for job in SECTIONS[section] if is_selected(str(getattr(job, "args", "")))]
        if not jobs:
            print(f"--only matches no case of {section}.")
            continue
        rows = [row for job in jobs for row in run_in_subprocess(job)]
        table = report_table(section, rows, machine | {"size": size}, options.out)
        has_error |= "error" in table
        if section in PLOTTERS:
            PLOTTERS[section](table, machine["device"], options.out)
    sys.exit(has_error)


if __name__ == "__main__":
    main()
