"""Tuning one solver on one problem and network."""

import collections
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import pandas as pd

from ...common.compilation import compute_signature, evaluate_shapes
from ...common.costs import COSTS
from ...common.devices import remove_padding
from ..cell_runner import CellRunner, RunOptions
from ..run import Run, validate_arguments
from ..studies import Study
from .budget import Budget, StepCounter
from .grid import Bounds, Cell, Index, MovingGrid, is_numeric
from .ranking import Criterion, HostEvaluator

# The columns that `tune` adds to those of the settings, metrics and costs.
_RESERVED_COLUMNS = "std", "min", "max", "at_edge", "trial_count", "held_out"
# A CPU gains little from larger chunks, and would spend the time on their padding.
_MAX_CPU_CHUNK_SIZE = 6
# The best step size is often next to an unstable one, and may diverge with another seed.
_MAX_RESELECTIONS = 3
_RESELECTION_REASON = "The best cell diverged with a new seed, so the next best is reported."


class SearchOptions(NamedTuple):
    """The validated arguments of `tune`. With no `test_seeds`, it reports the search's runs."""

    criterion: Criterion
    budget: Budget
    seeds: list[int]
    test_seeds: list[int]
    bounds: Bounds
    max_shifts: int
    every: int | None
    record_count: int


class SearchResult(NamedTuple):
    """The best `cell`, its table `row` and `history`, all `trials`, and the settings on an edge."""

    cell: Cell
    row: dict[str, Any]
    history: pd.DataFrame
    trials: list[dict[str, Any]]
    edges: list[str]
    has_only_failures: bool


class Search:
    """The search for the best settings of `study`.

    Attributes:
        skip_reasons: The cells that were skipped, by the reason.
    """

    def __init__(
        self,
        study: Study,
        options: SearchOptions,
        run_options: RunOptions,
        evaluator: HostEvaluator | None,
    ):
        self._study, self._options, self._run_options = study, options, run_options
        self._add_metrics = evaluator.add_metrics if evaluator else lambda records: records
        self._host_names = evaluator.names if evaluator else []
        grid = {name: self._convert_values(name, values) for name, values in study.grid.items()}
        self._traced = [
            name
            for name in study._replace(grid=grid).find_traceable_settings()
            if not is_numeric(grid[name], numbers.Integral)
        ]
        self._grid = MovingGrid(grid, self._traced, options.bounds, self._is_accepted)
        self._has_one_cell = len(self._grid.list_window()) == 1
        if self._has_one_cell and options.test_seeds:
            self._options = options._replace(seeds=options.test_seeds, test_seeds=[])
        self._window_count = 0
        self._is_traced = [name in self._traced for name in grid]
        # Each group of cells with equal static settings has a counter, or an error message.
        self._groups: dict[Index, Any] = {}
        self._steps: dict[Index, int] = {}
        self._metric_names: list[str] = []
        self.skip_reasons = collections.defaultdict[str, list[Cell]](list)

    def find_best_settings(self) -> SearchResult | None:
        """Return the result, or None if every cell of the initial grid was skipped."""
        options, grid, criterion = self._options, self._grid, self._options.criterion
        for reselection_count in range(1 + _MAX_RESELECTIONS):
            best_runs = self._move_grid()
            if not self._steps:
                return None
            best = grid.find_best()
            if not options.test_seeds:
                runs = best_runs[best]
                break
            ((_, runs),) = self._run_cells([best], options.test_seeds)
            can_reselect = reselection_count < _MAX_RESELECTIONS and any(
                index != best and not score[0] for index, score in grid.scores.items()
            )
            if not (can_reselect and runs["diverged"].any()):
                break
            grid.scores[best] = 1, math.inf, math.inf
            self.skip_reasons[_RESELECTION_REASON].append(grid.get_cell(best))

        edges = list(grid.find_edges(best))
        history = self._add_metrics(runs).assign(at_edge=bool(edges))
        costs = [*options.budget.limits, criterion.cost]
        row = self._study.labels | grid.get_cell(best)
        row |= criterion.summarize_runs(history, [criterion.metric, *self._metric_names, *costs])
        row |= {
            "at_edge": bool(edges),
            "diverged": history.loc[history["diverged"], "seed"].nunique(),
            "trial_count": len(self._steps),
            "held_out": bool(options.test_seeds) or self._has_one_cell,
        }
        cell, trials = grid.get_cell(best), self._list_trials()
        return SearchResult(cell, row, history, trials, edges, grid.has_only_failures)

    def _move_grid(self) -> dict[Index, pd.DataFrame]:
        """Score windows while shifts remain, and return the runs that are tied for the best."""
        options, grid, best_runs = self._options, self._grid, dict[Index, pd.DataFrame]()
        while self._window_count <= options.max_shifts and (window := grid.list_window()):
            self._window_count += 1
            had_only_failures = grid.has_only_failures
            grid.scores |= dict.fromkeys(window, (math.inf,) * 3)
            self._count_steps(window)
            if not self._steps:
                break
            indices = [index for index in window if index in self._steps]
            for index, runs in self._run_cells(indices, options.seeds):
                grid.scores[index] = options.criterion.compute_score(runs, self._add_metrics)
                best_runs[index], best_score = runs, min(grid.scores.values())
                best_runs = {n: v for n, v in best_runs.items() if grid.scores[n] == best_score}
            if had_only_failures and not grid.has_only_failures:
                # The first window with a finite score counts as the initial one.
                self._window_count = 1
        return best_runs

    def _list_trials(self) -> list[dict[str, Any]]:
        criterion, trials = self._options.criterion, []
        for index in sorted(self._steps):
            failure_count, cost, loss = self._grid.scores[index]
            metric = math.nan if failure_count else criterion.sign * loss
            scores = {criterion.column: cost} | {criterion.metric: metric}
            trials.append(self._study.labels | self._grid.get_cell(index) | scores)
        return trials

    def _convert_values(self, name: str, values: list[Any]) -> list[Any]:
        """Return `values` as floats, unless they are not numbers or the solver needs integers."""
        if is_numeric(values, numbers.Integral):
            cell = self._study.list_cells()[0]
            cells = cell, cell | {name: 0.5}
            if not self._is_accepted(cells[1]):
                return values
            # A solver that converts the setting to a float array has one signature for both.
            if len({compute_signature(self._study.make_solver(**cell)) for cell in cells}) > 1:
                return values
        return list(map(float, values)) if is_numeric(values) else values

    def _is_accepted(self, cell: Cell) -> bool:
        try:
            self._study.make_solver(**cell)
        except (ValueError, TypeError, AssertionError):
            return False
        return True

    def _get_group_key(self, index: Index) -> Index:
        return tuple(n for n, traced in zip(index, self._is_traced, strict=True) if not traced)

    def _count_steps(self, window: list[Index]) -> None:
        """Store the steps of each cell of `window`, or the reason to skip it."""
        seeds = self._options.seeds + self._options.test_seeds
        for key in dict.fromkeys(map(self._get_group_key, window)):
            indices = [index for index in window if self._get_group_key(index) == key]
            cells = list(map(self._grid.get_cell, indices))
            if key not in self._groups:
                self._groups[key] = self._create_group(cells[0])
            group = self._groups[key]
            is_rejected = isinstance(group, str)
            counts = [group] * len(cells) if is_rejected else group.count_steps(cells, seeds)
            for index, cell, count in zip(indices, cells, counts, strict=True):
                if isinstance(count, str):
                    self.skip_reasons[count].append(cell)
                else:
                    self._steps[index] = count

    def _create_group(self, cell: Cell) -> StepCounter | str:
        """Return the step counter for `cell`, or its solver's error for the problem or network."""
        study, solver = self._study, self._study.make_solver(**cell)
        try:
            validate_arguments(study.problem, study.network, solver)
            solver.for_problem(study.problem)
        except ValueError as error:
            return str(error)
        runner = CellRunner(study, cell, solver, self._traced, self._run_options)
        if not self._steps:
            self._validate_columns(runner.run)
        if solver.state_sharding.is_synchronous:
            runner.max_chunk_size = 1
        elif runner.run.layout.platform == "cpu":
            runner.max_chunk_size = _MAX_CPU_CHUNK_SIZE
        return StepCounter(runner, self._options.budget, self._run_options.memory)

    def _validate_columns(self, run: Run) -> None:
        """Check the names of the columns before any run, and store those of the user's metrics."""
        with run.layout.enter_mesh():
            shapes = evaluate_shapes(_compute_initial_metrics, run)
        scalars = [
            (path[0].key, jax.tree_util.keystr(path, simple=True, separator="."))
            for path, shape in jax.tree.leaves_with_path(shapes)
            if not shape.ndim
        ]
        metrics = [name for _, name in scalars] + self._host_names
        if (metric := self._options.criterion.metric) not in metrics:
            actual = "is not a scalar" if metric in shapes else f"is {metric!r}"
            raise ValueError(f"metric must be a scalar function or one of {metrics}, but {actual}.")
        names = [*self._study.labels, *self._study.grid, *metrics, "seed", "step", "diverged"]
        names += [*COSTS, *self._options.budget.cost_functions, *_RESERVED_COLUMNS]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"The table would have two columns {duplicates[0]!r}. Rename one.")
        user_names = [name for key, name in scalars if key in run.metrics]
        self._metric_names = user_names + self._host_names

    def _run_cells(
        self, indices: list[Index], seeds: list[int]
    ) -> Iterator[tuple[Index, pd.DataFrame]]:
        """Yield each of `indices` with the records of its runs."""
        options, batches = self._options, collections.defaultdict[Any, list[Index]](list)
        for index in indices:
            batches[self._get_group_key(index), self._steps[index]].append(index)
        for (key, steps), batch_indices in batches.items():
            cells = list(map(self._grid.get_cell, batch_indices))
            every = options.every or -(-steps // options.record_count)
            identifier = [batch_indices, [[cell[name] for name in self._traced] for cell in cells]]
            runner = self._groups[key].runner
            table = pd.concat(runner.run_cells(cells, seeds, steps, every, identifier))
            table = table.assign(**options.budget.cost_functions)
            for position, index in enumerate(batch_indices):
                yield index, table[table.index == position].reset_index(drop=True)


def _compute_initial_metrics(run: Run) -> dict[str, Any]:
    return run.compute_metrics(remove_padding(run.init_carry().variables))
