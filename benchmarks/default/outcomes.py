"""How often the default solver's result is correct, and whether `converged` agrees.

    python -m benchmarks.default.outcomes SHARD_INDEX SHARD_COUNT

That command runs one shard of the ordinary problems with one seed, and fails unless all are solved.
"""

import sys
import warnings
from collections.abc import Sequence

import jax

import dsbo_jax as dsbo

from ..timing import Rows
from . import further, ordinary
from .reference import ReferenceProblem

STEPS = 50_000
# A result is correct if less than this fraction of the decrease of F, and of g, remains.
MAX_ERROR = 1e-2
_GROUPS = {"ordinary": ordinary.PROBLEMS, "further": further.PROBLEMS}


def count_outcomes(outcomes: Sequence[tuple[bool, bool]]) -> dict[str, int]:
    """Return the number of each kind of pair (converged, is_correct) in `outcomes`."""
    return {
        "solved": outcomes.count((True, True)),
        "right_unconfirmed": outcomes.count((False, True)),
        "wrong_flagged": outcomes.count((False, False)),
        "false_convergence": outcomes.count((True, False)),
    }


def solve_and_check(
    reference: ReferenceProblem, problem: dsbo.Problem, seed: int
) -> tuple[tuple[bool, bool], float]:
    """Solve `problem`, and return (converged, is_correct) and the larger of its two errors."""
    network, key = dsbo.networks.ring(reference.agent_count), jax.random.key(seed)
    try:
        with warnings.catch_warnings(action="ignore", category=dsbo.ConvergenceWarning):
            solution = dsbo.solve(problem, network, steps=STEPS, key=key)
    except dsbo.DivergenceError:
        return (False, False), float("inf")
    errors = reference.compute_errors(solution.x, solution.y)
    return (solution.converged, all(error < MAX_ERROR for error in errors)), max(errors)


def tabulate_outcomes(
    group: str, stream: bool = False, shard: slice = slice(None), seed_count: int = 3
) -> Rows:
    """Return a row for each problem of `group` whose data are available, and a row of totals."""
    rows, all_outcomes = [], []
    for name, build_reference in list(_GROUPS[group].items())[shard]:
        try:
            reference = build_reference()
        except (FileNotFoundError, ModuleNotFoundError) as error:
            print(f"Skipping {name}: {error}")
            continue
        problem = reference.build_problem(stream)
        results = [solve_and_check(reference, problem, seed) for seed in range(seed_count)]
        outcomes, errors = zip(*results, strict=True)
        rows.append({"problem": name, **count_outcomes(outcomes), "worst_error": max(errors)})
        all_outcomes += outcomes
    return [*rows, {"problem": "all", **count_outcomes(all_outcomes)}]


if __name__ == "__main__":
    shard_index, shard_count = map(int, sys.argv[1:])
    *rows, totals = tabulate_outcomes(
        "ordinary", shard=slice(shard_index, None, shard_count), seed_count=1
    )
    print(*rows, totals, sep="\n")
    sys.exit(totals["solved"] < len(rows))
