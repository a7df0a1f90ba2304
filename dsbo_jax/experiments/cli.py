"""The `dsbo` command. Each subcommand imports its dependencies lazily, so `--help` is fast."""

import json
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..common.errors import ConvergenceWarning, DivergenceError
from .names import COSTS, NETWORKS, PROBLEMS, SOLVERS
from .process import configure_process

_MAX_LISTED_ENTRIES, _MAX_NAME_WIDTH = 30, 48

app = typer.Typer(add_completion=False, help="Decentralized stochastic bilevel optimization.")


def _declare_file_option(*names: str, **options: Any) -> Any:
    """Declare an option that the help lists in the panel for data files."""
    return Option(*names, rich_help_panel="Data files", **options)


def _declare_mixture_option(*names: str, **options: Any) -> Any:
    """Declare an option that only the problem `mixture` takes."""
    return Option(*names, rich_help_panel="Data mixtures", **options)


ProblemName = Annotated[str, Argument(help=f"One of {PROBLEMS}.")]
DataPath = Annotated[
    Path | None,
    _declare_file_option(
        metavar="PATH",
        help="For hyperparameters, lasso and words, a table, LIBSVM file or MATLAB file. For "
        "cleaning, representation and long-tail, a directory of IDX files. For few-shot, a zip of "
        "Omniglot. For mixture, a directory with a subdirectory or text file for each domain.",
    ),
]
TestPath = Annotated[
    Path | None,
    _declare_file_option(
        metavar="FILE", help="The test rows, in the format of --data or --target."
    ),
]
TaskName = Annotated[
    str | None,
    _declare_file_option(
        "--task", metavar="NAME", help="classification or regression. Default: inferred."
    ),
]
Label = Annotated[
    str | None,
    _declare_file_option(metavar="COLUMN", help="A table's label column, by name or number."),
]
Header = Annotated[
    bool | None, _declare_file_option(help="Whether a table has a header. Default: inferred.")
]
Ignore = Annotated[
    list[str] | None,
    _declare_file_option(metavar="COLUMN", help="A table's column to skip. Repeatable."),
]
Keep = Annotated[
    list[str] | None,
    _declare_file_option(
        metavar="COLUMN", help="A feature that looks like an identifier. Repeatable."
    ),
]
Decimal = Annotated[
    str | None,
    _declare_file_option(
        metavar="MARK", help="A table's decimal mark, '.' or ','. Allows thousands separators."
    ),
]
Comments = Annotated[
    bool | None,
    _declare_file_option(help="Whether a table's lines that start with '# ' are comments."),
]
SummaryRows = Annotated[
    str | None,
    _declare_file_option(
        metavar="ACTION", help="skip or keep a table's rows that look like totals."
    ),
]
ByLabel = Annotated[
    bool | None, Option("--by-label", help="Sort the rows by label before partitioning them.")
]
Agents = Annotated[
    int | None, Option(min=1, max=10_000, help="The number of agents. Default: set by the problem.")
]
Devices = Annotated[
    int | None, Option(min=1, max=256, help="Shard the agents over this many devices.")
]
NetworkName = Annotated[str, Option(metavar="NAME", help=f"One of {NETWORKS}.")]
SolverName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=f"One of {SOLVERS}. Default: self-tuning, or alternating for a neural lower level.",
    ),
]
ModelName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="For cleaning, linear (the default) or mlp. For mixture, the directory or Hugging "
        "Face name of a GPT-2 model to adapt with LoRA, in place of a new byte-level model.",
    ),
]
PerFeature = Annotated[
    bool | None, Option("--per-feature", help="For lasso, tune an L1 penalty for each feature.")
]
ElasticNet = Annotated[
    bool | None, Option("--elastic-net", help="For lasso, add an L2 penalty and tune it too.")
]
TargetPath = Annotated[
    Path | None,
    _declare_mixture_option(metavar="PATH", help="The text to predict: a file or a directory."),
]
ByAgent = Annotated[
    bool | None,
    _declare_mixture_option("--by-agent", help="--data has a directory of domains for each agent."),
]
SequenceLength = Annotated[
    int | None, _declare_mixture_option(min=1, max=8192, help="Tokens per sequence. Default: 64.")
]
BatchSize = Annotated[
    int | None,
    _declare_mixture_option(min=1, max=4096, help="Sequences per agent and step. Default: 8."),
]
LearningRate = Annotated[
    float | None,
    _declare_mixture_option(help="AdamW's peak rate. Default: 0.003, or 0.001 with --model."),
]
Baselines = Annotated[
    bool | None,
    _declare_mixture_option(
        help="Whether to also train with uniform weights and with weights by size. Default: yes."
    ),
]
SolverNames = Annotated[
    list[str] | None,
    Option(metavar="NAME", help=f"One of {SOLVERS}. Repeatable. Default: all but dense."),
]
Steps = Annotated[
    int | None, Option(min=0, help="The number of steps. Default: set by the problem.")
]
BudgetSteps = Annotated[int, Option(min=1, help="The budget is the cost of this many DSBO steps.")]
Seeds = Annotated[int, Option(min=1, help="The number of runs at each grid point.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The seed of all randomness.")]
_OUT = Option("--out", metavar="DIR", help="The directory for tables and figures.")


@app.command("run")
def run_command(
    problem: ProblemName,
    data: DataPath = None,
    label: Label = None,
    header: Header = None,
    test: TestPath = None,
    task_name: TaskName = None,
    ignore: Ignore = None,
    keep: Keep = None,
    decimal: Decimal = None,
    comments: Comments = None,
    summary_rows: SummaryRows = None,
    by_label: ByLabel = None,
    model: ModelName = None,
    per_feature: PerFeature = None,
    elastic_net: ElasticNet = None,
    target: TargetPath = None,
    by_agent: ByAgent = None,
    sequence_length: SequenceLength = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    baselines: Baselines = None,
    agents: Agents = None,
    network: NetworkName = "ring",
    solver: SolverName = None,
    baseline_solver: Annotated[
        str | None, Option("--beside", metavar="NAME", help="A second solver to run and plot.")
    ] = None,
    steps: Steps = None,
    seed: Seed = 0,
    devices: Devices = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="DIR", help="The directory to save to and resume from.")
    ] = None,
    output_directory: Annotated[Path | None, _OUT] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as one JSON object.")] = False,
) -> None:
    """Solve one problem, and report the result."""
    from .single import RunOptions, run_task
    from .tasks.catalogue import TaskOptions, build_task

    mesh = _build_mesh(devices)
    mixture_options = {
        "target": target,
        "by_agent": by_agent,
        "sequence_length": sequence_length,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "baselines": baselines,
    }
    table_options = _collect_table_options(ignore, keep, decimal, comments, summary_rows)
    task = build_task(
        problem,
        TaskOptions(
            data,
            test,
            label,
            header,
            task_name,
            agents,
            seed,
            steps,
            by_label,
            table_options,
            model,
            {name: value for name, value in mixture_options.items() if value is not None},
            output_directory,
            checkpoint,
            per_feature,
            elastic_net,
        ),
    )
    options = RunOptions(
        network, solver, baseline_solver, steps, seed, mesh, checkpoint, output_directory
    )
    report = run_task(task, options)
    print(json.dumps(report) if as_json else _format_report(report))


@app.command("compare")
def compare_command(
    problem: ProblemName,
    data: DataPath = None,
    label: Label = None,
    header: Header = None,
    test: TestPath = None,
    task_name: TaskName = None,
    ignore: Ignore = None,
    keep: Keep = None,
    decimal: Decimal = None,
    comments: Comments = None,
    summary_rows: SummaryRows = None,
    by_label: ByLabel = None,
    agents: Agents = None,
    network: NetworkName = "ring",
    solver: SolverNames = None,
    budget: Annotated[str, Option(help=f"One of {COSTS}.")] = "samples",
    steps: BudgetSteps = 5000,
    accuracy: Annotated[
        float | None,
        Option(min=0, max=1, help="Rank by the cost of reaching this relative error in F."),
    ] = None,
    rank: Annotated[
        str | None,
        Option(help="The cost for --accuracy, named as for --budget. Default: --budget."),
    ] = None,
    latency: Annotated[float, Option(min=0, help="Seconds per round, if the cost is time.")] = 1e-3,
    bandwidth: Annotated[
        float, Option(min=1, help="Bits per second on a link, if the cost is time.")
    ] = 1e8,
    seeds: Seeds = 3,
    seed: Seed = 0,
    output_directory: Annotated[Path | None, _OUT] = None,
) -> None:
    """Rank the solvers on one problem at an equal budget, each at its best step sizes."""
    from . import comparison
    from .choices import build_network, get_choice
    from .tasks.catalogue import TaskOptions, build_task

    if problem.lower() == "mixture":
        raise ValueError(
            "compare ranks solvers by F at the exact lower solution, which cannot be computed for "
            "the neural network of mixture. Use dsbo run mixture --beside NAME."
        )
    names = _validate_solver_names(solver)
    if rank is not None and accuracy is None:
        raise ValueError(f"--rank {rank} is the cost of reaching an accuracy. Add --accuracy.")
    budget_cost, rank_cost = (
        get_choice(comparison.COSTS, c, "cost") for c in (budget, rank or budget)
    )
    table_options = _collect_table_options(ignore, keep, decimal, comments, summary_rows)
    task = build_task(
        problem,
        TaskOptions(
            data, test, label, header, task_name, agents, seed, None, by_label, table_options
        ),
    )
    graph = build_network(network, task.problem.agents or 1, seed)
    target = None if accuracy is None else (rank_cost, accuracy)
    setup = comparison.Comparison(
        task, graph, budget_cost, steps, seeds, seed, target, latency, bandwidth
    )
    table, skip_reasons = comparison.compare_solvers(setup, names, output_directory)
    print(task.title, table.to_string(index=False, na_rep="-"), *skip_reasons, sep="\n")


@app.command("survey")
def survey_command(
    data: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A file to partition randomly. Repeatable.")
    ] = None,
    by_label: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A file to partition by label. Repeatable.")
    ] = None,
    agents: Annotated[int, Option(min=1, max=10_000, help="The number of agents.")] = 10,
    network: NetworkName = "ring",
    solver: SolverNames = None,
    steps: BudgetSteps = 2000,
    seeds: Seeds = 1,
    seed: Seed = 0,
    output_directory: Annotated[Path, _OUT] = Path("results/survey"),
) -> None:
    """Plot every solver's error against samples and against bits, on hyperparameter tuning."""
    from . import comparison
    from .choices import build_network
    from .tasks.catalogue import TaskOptions, build_task

    names, setups = _validate_solver_names(solver), []
    files = [*((path, False) for path in data or ()), *((path, True) for path in by_label or ())]
    for path, is_sorted in files or [(None, False)]:  # type: ignore[list-item]
        options = TaskOptions(path, None, None, None, None, agents, seed, None, is_sorted)
        task = build_task("hyperparameters", options)
        graph = build_network(network, task.problem.agents or 1, seed)
        setups.append(comparison.Comparison(task, graph, "samples", steps, seeds, seed))
    print(comparison.survey_solvers(setups, names, output_directory))


@app.command("reproduce")
def reproduce_command(
    data: Annotated[
        Path | None, _declare_file_option(metavar="FILE", help="A table, LIBSVM or MATLAB file.")
    ] = None,
    label: Label = None,
    header: Header = None,
    ignore: Ignore = None,
    keep: Keep = None,
    decimal: Decimal = None,
    comments: Comments = None,
    summary_rows: SummaryRows = None,
    output_directory: Annotated[Path, _OUT] = Path("results/paper"),
    quick: Annotated[bool, Option("--quick", help="Run shortened experiments.")] = False,
) -> None:
    """Run the paper's experiments, and write a figure and a table for each."""
    from . import classification, paper

    table_options = _collect_table_options(ignore, keep, decimal, comments, summary_rows)
    data_set = classification.load(data, label=label, header=header, **table_options)
    if data_set.classes != 2:
        raise ValueError(
            f"The paper's experiments need two classes, but {data_set.name} has "
            f"{data_set.classes or 'regression targets'}. Pass another --data or --label."
        )
    paper.reproduce(data_set, output_directory, paper.QUICK if quick else paper.FULL)


def _collect_table_options(*values: Any) -> dict[str, Any]:
    """Return the keyword arguments of `read_data` for those of `values` that are not None."""
    names = "ignore", "keep", "decimal", "comments", "summary_rows"
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def _validate_solver_names(requested: list[str] | None) -> list[str]:
    """Return the distinct names in `requested` in lower case, or the default names."""
    from .choices import SOLVERS, get_choice

    names = list(dict.fromkeys(map(str.lower, requested or [n for n in SOLVERS if n != "dense"])))
    for name in names:
        get_choice(SOLVERS, name, "solver")
    return names


def _build_mesh(device_count: int | None) -> Any:
    import jax

    from ..common.devices import device_mesh

    if device_count is None:
        return None
    # With no accelerator, the CPU is exposed as that many devices.
    jax.config.update("jax_num_cpu_devices", device_count)
    return device_mesh(device_count)


def _format_report(report: dict[str, Any]) -> str:
    """Format `report` as two aligned columns. The entries of a dictionary are indented lines."""
    converged = {True: "yes", False: "no", None: "not checked by this solver"}[report["converged"]]
    lines: list[tuple[str, Any]] = []
    for key, value in (report | {"converged": converged}).items():
        lines.append((key.replace("_", " "), "" if isinstance(value, dict) else value))
        if isinstance(value, dict):
            entries = [*value.items()][:_MAX_LISTED_ENTRIES]
            lines += [(f"  {_format_value(name)}", entry) for name, entry in entries]
            if (omitted_count := len(value) - _MAX_LISTED_ENTRIES) > 0:
                lines.append(("  ...", f"{omitted_count:,} more, which --json lists"))
    width = min(max(len(name) for name, _ in lines), _MAX_NAME_WIDTH)
    return "\n".join(f"{name:<{width}}  {_format_value(value)}".rstrip() for name, value in lines)


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    # A name from a file may contain control characters, which a terminal would interpret.
    return text if text.isprintable() else repr(text)


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Print `message` on one line, replacing the advice that applies only to the Python API."""
    print("dsbo:", re.sub(r"Allow more steps.*", "Raise --steps.", str(message)), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Run the command with `arguments`, or `sys.argv`. Errors are one line on standard error."""
    if arguments is None:
        configure_process()
    try:
        with warnings.catch_warnings(action="default", category=ConvergenceWarning):
            warnings.showwarning = _print_warning
            sys.exit(app(arguments, prog_name="dsbo", standalone_mode=False))
    except typer.TyperException as error:
        sys.exit(f"dsbo: {error.format_message().rstrip('.')}. See --help.")
    except (ValueError, OSError, ModuleNotFoundError, DivergenceError) as error:
        sys.exit(f"dsbo: {error}")
