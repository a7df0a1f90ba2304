"""Many seeds and settings as one vmapped run."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ..bilevel.problem import Problem
from ..common.checks import validate_integer
from ..networks import Network
from ..solvers import Solver
from .chunks import MakeSolver
from .run import Metrics, validate_arguments
from .solve import attach_result, validate_lengths
from .studies import Grid, build_studies, validate_seeds

if TYPE_CHECKING:
    import pandas as pd


def sweep(
    problem: Problem | Mapping[Any, Problem],
    network: Network | Mapping[Any, Network],
    make_solver: MakeSolver | Mapping[Any, MakeSolver | Solver],
    grid: Grid,
    *,
    seeds: int | Iterable[int] = 1,
    steps: int,
    key: PRNGKeyArray,
    every: int | None = None,
    metrics: Metrics | None = None,
    mesh: Mesh | None = None,
    memory: int = 2**31,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
) -> "pd.DataFrame":
    """Run every combination of the settings in `grid`, with every seed, in one compilation.

    The cell for a seed s is, up to rounding, `solve` with the key `jax.random.fold_in(key, s)`.
    Settings that change the executable, such as a depth or a name, compile once for each value.

    Any of the first three arguments may be a dictionary of several, whose names fill the column
    `problem`, `network` or `solver`. A problem runs on the networks that have its number of agents.

    To select the best settings, use `tune`: the best cell of a fixed grid may lie on its edge.

    Args:
        problem: The problem to solve.
        network: The agents' communication graph.
        make_solver: A solver's class, or any function from settings to a solver. One of
            several gets only the settings that it takes, and may be a solver itself, or None
            for the default.
        grid: The values to try, by the name of `make_solver`'s argument. It may be empty. An
            entry with the name of a solver is a grid for that solver alone.
        seeds: The seeds, or how many to count from 0.
        steps: The number of steps of each run.
        key: The key that the seeds are folded into.
        every: The number of steps between two records. The default gives about 100 records.
        metrics: JAX functions `fn(x, y)` by name. An array's entries get the columns `name[0]`,
            `name[1]`, and so on.
        mesh: The devices to distribute the agents over. Every device takes part in all runs.
        memory: The bytes that the runs on a device may take. More runs than fit go in chunks.
        checkpoint: A directory to save in. The same call resumes from there after a kill.
        checkpoint_seconds: The time between two saves.

    Returns:
        A table with a row for each cell and record. Its columns are the settings, `seed`, the
        history, `diverged` and `converged`. Those two hold for all rows of a cell. A cell that
        diverged has NaN metrics after its last valid step, and no other cell is affected.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the rows so far as its attribute `table`. The error of a
            failed save has that attribute too.
    """
    import pandas as pd

    from .cell_runner import CellRunner, RunOptions

    steps, every = validate_lengths(validate_integer(steps, "steps", min_value=0), every)
    seeds, memory = validate_seeds(seeds), validate_integer(memory, "memory")
    studies = build_studies(problem, network, make_solver, grid, mesh)
    settings = [name for study in studies for name in study.grid]
    options = RunOptions(key, metrics, mesh, memory, checkpoint, checkpoint_seconds, settings)
    for study in studies:
        validate_arguments(study.problem, study.network, study.solvers[0])
    tables, first_cell = list[pd.DataFrame](), 0

    def join_tables() -> pd.DataFrame:
        table = pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)
        names = [*studies[0].labels, *(name for name in grid if name in settings), *settings]
        leading = [name for name in dict.fromkeys([*names, "seed"]) if name in table]
        return table[[*leading, *table.columns.drop(leading)]]

    try:
        for study in studies:
            cells, traced = study.list_cells(), study.find_traceable_settings()
            for indices in study.group_cells(traced):
                group = [cells[index] for index in indices]
                runner = CellRunner(study, group[0], study.solvers[indices[0]], traced, options)
                for table in runner.run_cells(group, seeds, steps, every, indices.tolist()):
                    tables.append(table.set_axis(first_cell + indices[table.index]))
            first_cell += len(cells)
    except (KeyboardInterrupt, OSError) as error:
        if tables:
            attach_result(error, "table", join_tables())
        raise
    return join_tables()
