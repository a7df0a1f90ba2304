"""Expanding the arguments of a sweep into studies, cells and batches."""

import inspect
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from ..bilevel.problem import Problem
from ..common.checks import validate_integer, validate_type
from ..networks import Network
from ..solvers import Solver
from .chunks import MakeSolver
from .default_solver import choose_solver

# The values of each setting by its name, or a solver's own grid by the solver's name.
Grid = Mapping[Any, Iterable[Any]]

_CONSTRUCTED_SOLVER_HINT = (
    "A solver that is already constructed, or None for the default, takes no settings. Pass its "
    "class, or a function from the settings to a solver."
)


class Study(NamedTuple):
    """One combination of a problem, a network and a solver.

    Attributes:
        labels: The values of the columns `problem`, `network` and `solver`, for those that vary.
        grid: The values of each setting that `make_solver` takes.
        solvers: The solver of each cell.
    """

    labels: dict[str, Any]
    problem: Problem
    network: Network
    make_solver: MakeSolver
    grid: dict[str, list[Any]]
    solvers: Sequence[Solver] = ()

    def list_cells(self) -> list[dict[str, Any]]:
        """Return every combination of the settings in `grid`."""
        combinations = itertools.product(*self.grid.values())
        return [dict(zip(self.grid, values, strict=True)) for values in combinations]

    def find_traceable_settings(self) -> list[str]:
        """Return the names of the settings that are numbers, and that the solver can trace."""
        cell = {name: values[0] for name, values in self.grid.items()}

        def is_traceable(name: str, values: list[Any]) -> bool:
            if not all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values):
                return False
            try:
                eqx.filter_eval_shape(lambda v: self.make_solver(**cell | {name: v}), np.zeros(()))
            except TypeError:
                return False
            return True

        return [name for name, values in self.grid.items() if is_traceable(name, values)]

    def group_cells(self, traced: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the indices of the cells that differ only in the `traced` settings."""
        shape = [len(values) for values in self.grid.values()]
        indices = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        axes: Any = ([slice(None)] if n in traced else range(len(v)) for n, v in self.grid.items())
        return (np.ravel(indices[selection]) for selection in itertools.product(*axes))


def build_studies(
    problem: Any, network: Any, make_solver: Any, grid: Any, mesh: Mesh | None
) -> list[Study]:
    """Return every combination with matching agent counts, after building each cell's solver."""
    solver_names = make_solver.keys() if isinstance(make_solver, Mapping) else ()
    shared_grid = {name: v for name, v in grid.items() if name not in solver_names}
    shared_grid = _validate_grid(shared_grid, "grid")
    solver_grids = {n: _validate_grid(grid[n], f"grid[{n!r}]") for n in solver_names if n in grid}
    arguments = {"problem": problem, "network": network, "solver": make_solver}
    varying = [name for name, value in arguments.items() if isinstance(value, Mapping)]
    choices = [
        validate_list(value.items(), name) if name in varying else [(None, value)]
        for name, value in arguments.items()
    ]
    studies, mismatched = list[Study](), list[Study]()
    for combination in itertools.product(*choices):
        keys, (problem, network, factory) = zip(*combination, strict=True)
        labels = {name: key for name, key in zip(arguments, keys, strict=True) if name in varying}
        settings, solver_grid = shared_grid, solver_grids.get(labels.get("solver"), {})
        counts = getattr(problem, "agents", None), getattr(network, "agents", None)
        is_match = None in counts or counts[0] == counts[1]
        if factory is None or isinstance(factory, Solver):
            if solver_grid:
                raise ValueError(f"grid[{keys[2]!r}] has settings. {_CONSTRUCTED_SOLVER_HINT}")
            if factory is None and is_match:
                factory = choose_solver(problem, network, mesh)
            factory, settings = Partial(_return_solver, factory), {}
        if not callable(factory):
            raise ValueError(
                "A solver must be a Solver, its class, a function that returns one, or a "
                f"dictionary of those by name, but is {factory!r}."
            )
        if "solver" in varying and settings:
            parameters = inspect.signature(factory).parameters
            takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
            settings = {name: v for name, v in settings.items() if takes_any or name in parameters}
        (studies if is_match else mismatched).append(
            Study(labels, problem, network, factory, settings | solver_grid)
        )

    for study in mismatched:
        has_problem = any(other.problem is study.problem for other in studies)
        if not has_problem or not any(other.network is study.network for other in studies):
            raise ValueError(
                f"The problem has data for {study.problem.agents} agents, but the network has "
                f"{study.network.agents} agents. Each needs a counterpart with its agent count."
            )
    if unused := shared_grid.keys() - {name for study in studies for name in study.grid}:
        has_instance = any(v is None or isinstance(v, Solver) for _, v in choices[-1])
        hint = f" {_CONSTRUCTED_SOLVER_HINT}" if has_instance else ""
        raise ValueError(f"No solver takes the setting {min(unused, key=str)!r}.{hint}")
    return list(map(_build_solvers, studies))


def validate_seeds(seeds: Any) -> list[int]:
    """Return `seeds`, which is a list or a number of seeds to count from 0, as a list."""
    seeds = range(validate_integer(seeds, "seeds")) if isinstance(seeds, numbers.Number) else seeds
    return [validate_integer(v, "A seed", min_value=0) for v in validate_list(seeds, "seeds")]


def validate_list(values: Any, name: str) -> list[Any]:
    """Return `values` as a nonempty list, with Python scalars in place of scalar arrays."""
    if isinstance(values, str) or not np.iterable(values) or not (items := list(values)):
        raise ValueError(f"{name} must be a list of one value or more, but is {values!r}.")
    return [v.item() if eqx.is_array(v) and v.ndim == 0 else v for v in items]


def _validate_grid(grid: Any, name: str) -> dict[str, list[Any]]:
    validate_type(grid, Mapping, name, "It maps the name of each setting to a list of values.")
    for setting, values in grid.items():
        if isinstance(values, Mapping):
            raise ValueError(f"{name}[{setting!r}] is a grid, but no solver has that name.")
    return {key: validate_list(values, f"{name}[{key!r}]") for key, values in grid.items()}


def _build_solvers(study: Study) -> Study:
    try:
        solvers = [study.make_solver(**cell) for cell in study.list_cells()]
    except TypeError as error:
        missing = [
            name
            for name, p in inspect.signature(study.make_solver).parameters.items()
            if p.default is p.empty
            and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            and name not in study.grid
        ]
        if not missing:
            raise
        raise ValueError(
            f"{study.labels.get('solver', 'The solver')} requires the settings {missing}, which "
            "grid lacks. Add a list of one value or more for each."
        ) from error
    validate_type(study.problem, Problem, "problem", "Pass it first, then the network.")
    validate_type(study.network, Network, "network", "Use Network(W), or networks.from_graph.")
    validate_type(solvers[0], Solver, "solver", "Return one such as dsbo.DSBO(0.1, 0.1).")
    return study._replace(solvers=solvers)


def _return_solver(solver: Solver) -> Solver:
    return solver
