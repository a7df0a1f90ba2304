"""The public `tune`: its arguments, and the table of its results."""

import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree
from tqdm import tqdm

from ...bilevel.problem import Problem
from ...common.checks import create_key, validate_integer, validate_scalar, validate_type
from ...common.costs import COSTS
from ...common.errors import ConvergenceWarning
from ...networks import Network
from ...solvers import Solver
from ..cell_runner import RunOptions
from ..chunks import POINT, MakeSolver
from ..run import Metrics
from ..solve import MAX_STEPS, attach_result, validate_lengths
from ..studies import Grid, Study, build_studies, validate_seeds
from .budget import Budget, CostFunctions
from .grid import Bounds, is_numeric
from .ranking import Criterion, HostEvaluator, HostMetrics, flatten_variables
from .search import Search, SearchOptions, SearchResult

Metric = str | Callable[[PyTree, PyTree], Any]
SolverSpec = MakeSolver | Solver | None


class TuningTable(pd.DataFrame):
    """The result of `tune`: a pandas table, whose own slices and copies are plain tables.

    Attributes:
        solvers: Each row's solver at its best settings, by the solver's name. With several problems
            or networks the key is a tuple, such as `(network, solver)`.
        history: The records of the reported runs, in the format of a sweep's table, for `plot`.
        trials: The mean result of every evaluated cell, on the seeds of the search.
        skipped: A message for each solver or cell that was skipped, with the reason.
    """

    _metadata: ClassVar = ["solvers", "history", "trials", "skipped"]
    solvers: dict[Any, Solver]
    history: pd.DataFrame
    trials: pd.DataFrame
    skipped: list[str]


def tune(
    problem: Problem | Mapping[Any, Problem],
    network: Network | Mapping[Any, Network],
    solvers: SolverSpec | Sequence[SolverSpec] | Mapping[Any, SolverSpec],
    grid: Grid | None = None,
    *,
    metric: Metric | Mapping[Any, Metric],
    key: PRNGKeyArray | None = None,
    steps: int | None = None,
    budget: Mapping[str, float] | None = None,
    mode: Literal["min", "max"] = "min",
    target: float | None = None,
    cost: str | None = None,
    seeds: int | Iterable[int] = 3,
    test_seeds: int | None = None,
    bounds: Bounds | None = None,
    max_shifts: int = 5,
    every: int | None = None,
    record_count: int = 100,
    metrics: Metrics | None = None,
    host_metrics: HostMetrics | Mapping[Any, HostMetrics] | None = None,
    costs: CostFunctions | None = None,
    mesh: Mesh | None = None,
    memory: int = 2**31,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
    progress: bool = False,
) -> TuningTable:
    """Find each solver's best settings on each problem and network, and rank the solvers.

    While the best cell lies on an edge of the grid, the grid moves past that edge. The best cell
    then runs again with new seeds, so that the selection does not bias the reported figures.

    Args:
        problem: The problem, or several by name.
        network: The network, or several by name. A problem runs on those of its agent count.
        solvers: A solver's class, a function from settings to a solver, a constructed solver, None
            for the default, or a list or a dictionary of those.
        grid: The initial values of each setting. Each solver gets the settings that it takes. An
            entry with the name of a solver is a grid for that solver alone. None is an empty grid.
        metric: The quantity to optimize: a scalar function `fn(x, y)`, whose column is
            `metric`; or the name of a history column, or of one of `metrics` or `host_metrics`.
            A dictionary gives a function for each problem. A function that JAX cannot trace runs
            on the host, like `host_metrics`.
        key: The key that the seeds are folded into. The default is `jax.random.key(0)`.
        steps: The number of steps of each run, or with a `budget` their maximum.
        budget: The limit of one or more costs, such as `{"samples": 1e6}`. Each cell takes as many
            steps as fit.
        mode: "min" if a lower `metric` is better, or "max" if a higher one is.
        target: If given, runs are ranked by the `cost` after which `metric` stays at least this
            good. The default ranks by the final `metric`.
        cost: The cost for `target`. The default is the first of `budget`, or else "step".
        seeds: The seeds of the search, or how many to count from 0.
        test_seeds: The number of new seeds to report on, by default as many as `seeds`. With 0 the
            search's own runs are reported, which are biased in favor of each solver.
        bounds: The minimum and maximum of some settings, by name. Values that a solver's
            constructor rejects need none.
        max_shifts: The maximum number of times that a grid moves. A grid whose cells all diverge
            first expands up to as many times.
        every: The number of steps between two records, which is the resolution of `target`.
        record_count: The approximate number of records of a run, if `every` is None.
        metrics: Further functions `fn(x, y)` by name, to record and report.
        host_metrics: A function `fn(x, y)` that returns numbers by name, or one for each problem.
            It runs on the host, only at the records that are needed, and may call `evaluate` or
            scikit-learn. Every record then stores x and y.
        costs: Further costs by name, as JAX functions of a history, such as `modelled_seconds`.
        mesh: The devices to distribute the agents over.
        memory: The bytes that the runs on a device may take.
        checkpoint: A directory to save in. The same call resumes from there after a kill.
        checkpoint_seconds: The time between two saves.
        progress: Whether to show a progress bar.

    Returns:
        A row for each problem, network and solver, with the best solver first. It has the best
        settings, and the mean, `std`, `min` and `max` of the ranked quantity over the seeds.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the finished rows as its attribute `table`.

    Warns:
        ConvergenceWarning: If a best cell remains on an edge, its reported runs diverged, or no
            solver reaches `target`.
        RuntimeWarning: If a solver or a cell is skipped. `TuningTable.skipped` has the reasons.
    """
    budget_options = _validate_budget(steps, budget or {}, costs or {})
    key, grid = create_key() if key is None else key, {} if grid is None else grid
    studies = build_studies(problem, network, _name_solvers(solvers), grid, mesh)
    seeds = list(dict.fromkeys(validate_seeds(seeds)))
    test_count = len(seeds) if test_seeds is None else validate_integer(test_seeds, "test_seeds", 0)
    criterion = _validate_criterion(metric, mode, target, cost, budget_options)
    options = SearchOptions(
        criterion,
        budget_options,
        seeds,
        [max(seeds) + 1 + index for index in range(test_count)],
        _validate_bounds(bounds or {}, studies),
        validate_integer(max_shifts, "max_shifts", min_value=0),
        None if every is None else validate_lengths(None, every)[1],
        validate_integer(record_count, "record_count"),
    )
    memory = validate_integer(memory, "memory")
    if "metric" in (metrics or {}) and not isinstance(metric, str):
        raise ValueError("metrics has the name 'metric', which is the column of metric. Rename it.")

    settings = [name for study in studies for name in study.grid]

    def create_search(study: Study) -> Search:
        functions, evaluator = dict(metrics or {}), None
        if not isinstance(metric, str):
            functions["metric"] = _select_for_problem(metric, study, "metric")
        host_names = [
            n for n, fn in functions.items() if callable(fn) and _requires_host(fn, study)
        ]
        if host_metrics is not None or host_names:
            template = study.problem.build_initial_answer(study.network.agents)
            function = (lambda x, y: {}) if host_metrics is None else host_metrics
            function = _select_for_problem(function, study, "host_metrics")
            evaluator = HostEvaluator(function, {n: functions.pop(n) for n in host_names}, template)
            functions[POINT] = flatten_variables
        run_options = RunOptions(
            key, functions, mesh, memory, checkpoint, checkpoint_seconds, settings
        )
        return Search(study, options, run_options, evaluator)

    searches = list(map(create_search, studies))
    results, skipped = list[tuple[Study, SearchResult]](), list[str]()
    try:
        for study in tqdm(studies, unit="solver", disable=not progress):
            # A finished search is freed, with its copy of the data on the devices.
            search = searches.pop(0)
            if result := search.find_best_settings():
                results.append((study, result))
            for reason, cells in search.skip_reasons.items():
                scope = f" for {len(cells)} of its cells, such as {cells[0]}" if result else ""
                skipped.append(f"{_format_labels(study)} is skipped{scope}. {reason}")
    except (KeyboardInterrupt, OSError) as error:
        if results:
            attach_result(error, "table", _build_table(results, skipped, criterion))
        raise
    if not results:
        raise ValueError(" ".join(skipped))
    for message in skipped:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    failures = itertools.starmap(_describe_failure, results)
    for message in filter(None, [*failures, *_describe_unreached_targets(results, criterion)]):
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return _build_table(results, skipped, criterion)


def _name_solvers(solvers: Any) -> Mapping[Any, SolverSpec]:
    """Return `solvers` by class or function name. A repeated name gets its index as a suffix."""
    if isinstance(solvers, Mapping):
        return solvers

    def get_name(solver: Any) -> str:
        solver = solver.func if isinstance(solver, functools.partial) else solver
        return "default" if solver is None else getattr(solver, "__name__", type(solver).__name__)

    solvers = solvers if isinstance(solvers, list | tuple) else [solvers]
    names = list(map(get_name, solvers))
    return {
        f"{name}[{index}]" if names.count(name) > 1 else name: solvers[index]
        for index, name in enumerate(names)
    }


def _requires_host(metric: Any, study: Study) -> bool:
    """Return whether `metric` needs concrete values of x and y, as a NumPy function does."""
    build_answer = functools.partial(study.problem.build_initial_answer, study.network.agents)
    try:
        eqx.filter_eval_shape(metric, *eqx.filter_eval_shape(build_answer))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return True
    return False


def _validate_budget(steps: int | None, budget: Any, costs: CostFunctions) -> Budget:
    validate_type(budget, Mapping, "budget", "Name the cost, as in budget={'samples': 1e6}.")
    if steps is None and not budget:
        raise ValueError(
            "The runs have no length. Pass steps, or a budget, such as steps=1000 or "
            "budget={'samples': 1e6}."
        )
    limits = {
        _validate_cost(name, "budget", costs): validate_scalar(
            v, f"budget[{name!r}]", positive=True
        )
        for name, v in budget.items()
    }
    steps = validate_lengths(validate_integer(MAX_STEPS if steps is None else steps, "steps"), 1)[0]
    # New function objects are traced again, in case a value that they read has changed.
    functions: CostFunctions = {name: functools.partial(fn) for name, fn in costs.items()}
    return Budget(limits, functions, np.int32(steps))


def _validate_cost(name: Any, argument: str, costs: CostFunctions) -> str:
    if name not in (choices := ["step", *COSTS, *costs]):
        raise ValueError(f"{argument} names the unknown cost {name!r}. Choose from {choices}.")
    return name


def _validate_criterion(
    metric: Any, mode: str, target: float | None, cost: str | None, budget: Budget
) -> Criterion:
    if mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', but is {mode!r}.")
    if target is None and cost is not None:
        raise ValueError(
            f"cost={cost!r} is the cost of reaching a target. Pass target, or to compare at an "
            f"equal cost, pass budget={{{cost!r}: limit}}."
        )
    if target is not None and not math.isfinite(target := float(target)):
        raise ValueError(f"target must be finite, but is {target}.")
    cost = _validate_cost(cost or next(iter(budget.limits), "step"), "cost", budget.cost_functions)
    name = metric if isinstance(metric, str) else "metric"
    return Criterion(name, 1 if mode == "min" else -1, target, cost)


def _validate_bounds(bounds: Bounds, studies: list[Study]) -> Bounds:
    for name, pair in bounds.items():
        values = [value for study in studies for value in study.grid.get(name, ())]
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and is_numeric(list(pair))
        if not (values and is_numeric(values)):
            raise ValueError(f"bounds has {name!r}, which is not a numeric setting of grid.")
        if not (is_pair and pair[0] <= min(values) <= max(values) <= pair[1]):
            raise ValueError(
                f"bounds[{name!r}] must be a pair (minimum, maximum) that contains the grid's "
                f"values, from {min(values)} to {max(values)}, but is {pair!r}."
            )
    return bounds


def _select_for_problem(value: Any, study: Study, name: str) -> Any:
    """Return the function `value`, or if it is a dictionary its entry for the study's problem."""
    if isinstance(value, Mapping):
        value = value.get(study.labels.get("problem"), value)
    if not callable(value):
        raise ValueError(
            f"{name} must be a function fn(x, y), or a dictionary with one for the name of each "
            f"problem, but is {value!r}."
        )
    return value


def _format_context(study: Study) -> str:
    """Return the labels of the study's problem and network as a suffix, which may be empty."""
    context = ", ".join(f"{name} {label}" for name, label in list(study.labels.items())[:-1])
    return f" ({context})" if context else ""


def _format_labels(study: Study) -> str:
    return f"{study.labels['solver']}{_format_context(study)}"


def _describe_failure(study: Study, result: SearchResult) -> str:
    """Return the warning for a `result` that is on an edge or has diverged, or an empty string."""
    if result.has_only_failures and len(result.trials) > 1:
        return (
            f"{_format_labels(study)} diverged in every cell, of {len(result.trials)} evaluated. "
            "Check that the losses and metric are finite, change grid, or raise max_shifts."
        )
    sentences = []
    if result.edges and not result.has_only_failures:
        settings = ", ".join(f"{name}={result.cell[name]:g}" for name in result.edges)
        sentences.append(
            f"{_format_labels(study)} is best at {settings}, on the edge of the evaluated "
            "values, so it may be undertuned. Raise max_shifts, change grid, or pass bounds."
        )
    if count := result.row["diverged"]:
        sentences.append(
            f"{_format_labels(study)} diverged in {count} of its reported runs, at the best "
            f"settings {result.cell}. Use more seeds, or smaller step sizes in grid."
        )
    return " ".join(sentences)


def _describe_unreached_targets(
    results: list[tuple[Study, SearchResult]], criterion: Criterion
) -> list[str]:
    """Return a warning for each problem and network on which no solver reaches the target."""
    if criterion.target is None:
        return []
    reached = {_format_context(s) for s, v in results if math.isfinite(v.row[criterion.column])}
    return [
        f"No solver reached target={criterion.target:g} with every seed{context}, so the final "
        f"{criterion.metric} ranks them. Raise steps or budget, or change target."
        for context in dict.fromkeys(_format_context(study) for study, _ in results)
        if context not in reached
    ]


def _build_table(
    results: list[tuple[Study, SearchResult]], skipped: list[str], criterion: Criterion
) -> TuningTable:
    labels = list(results[0][0].labels)
    leading = list(dict.fromkeys([*labels, *(name for _, v in results for name in v.cell)]))

    def order_columns(table: pd.DataFrame) -> pd.DataFrame:
        return table[[*leading, *table.columns.drop(leading)]]

    def compute_rank(row: dict[str, Any]) -> tuple[float, ...]:
        context = [row[name] for name in labels[:-1]]
        cost = 0 if criterion.target is None else row[criterion.column]
        loss = criterion.sign * row[criterion.metric]
        return contexts.index(context), cost, math.inf if math.isnan(loss) else loss

    contexts = [list(study.labels.values())[:-1] for study, _ in results]
    rows = sorted((result.row for _, result in results), key=compute_rank)
    table = TuningTable(order_columns(pd.DataFrame(rows)))
    table.solvers, table.skipped = {}, skipped
    for study, result in results:
        names = tuple(study.labels.values())
        table.solvers[names if len(names) > 1 else names[0]] = study.make_solver(**result.cell)
    table.history = order_columns(pd.concat([v.history for _, v in results], ignore_index=True))
    table.trials = order_columns(pd.DataFrame([row for _, v in results for row in v.trials]))
    return table
