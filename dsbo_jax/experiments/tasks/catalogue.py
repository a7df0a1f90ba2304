"""The command's problems by name, and the options that each accepts."""

# From Python 3.15, a task's module is imported only when it is used.
__lazy_modules__ = ["dsbo_jax.experiments.tasks"]

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import classification
from ..choices import get_choice
from ..files import read_data
from . import (
    cleaning,
    few_shot,
    images,
    lasso,
    long_tail,
    mixture,
    mixture_data,
    representation,
    simulated,
    tolls,
    words,
)
from .task import Task

_FILE_OPTIONS = "data", "test", "label", "header", "task", "by_label"
_MODEL_OPTIONS = "model", "per_feature", "elastic_net"
_MAX_IMAGE_ROWS = 25_000


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """The command-line options that define a task. None selects the task's default.

    `table_options` has the further keyword arguments of `read_data` that the user passed, and
    `mixture_options` the options that only `mixture` takes.
    """

    data: Path | None
    test: Path | None
    label: str | None
    header: bool | None
    task: str | None
    agents: int | None
    seed: int
    steps: int | None = None
    by_label: bool | None = None
    table_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    model: str | None = None
    mixture_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    output_directory: Path | None = None
    checkpoint: Path | None = None
    per_feature: bool | None = None
    elastic_net: bool | None = None


TaskBuilder = Callable[[TaskOptions], Task]


def _build_hyperparameter_task(options: TaskOptions) -> Task:
    data = classification.load(
        options.data,
        options.seed,
        options.label,
        options.header,
        options.test,
        options.task and options.task.lower(),
        **options.table_options,
    )
    return classification.build_hyperparameter_task(
        data, options.agents or 20, seed=options.seed, by_label=bool(options.by_label)
    )


def _build_lasso_task(options: TaskOptions) -> Task:
    source = classification.read_source(
        options.data,
        options.test,
        options.task and options.task.lower(),
        {"label": options.label, "header": options.header, **options.table_options},
        lasso.DEMO,
    )
    return lasso.build_task(
        *source,
        options.agents,
        options.seed,
        by_label=bool(options.by_label),
        per_feature=bool(options.per_feature),
        elastic_net=bool(options.elastic_net),
    )


def _build_words_task(options: TaskOptions) -> Task:
    if options.data is None:
        raise ValueError("words needs --data: a file of word counts, such as LIBSVM's news20.bz2.")
    paths = filter(None, (options.data, options.test))
    data = read_data(
        *paths,
        label=options.label,
        header=options.header,
        task="classification",
        **options.table_options,
    )
    return words.build_task(data, options.data.name, options.agents or 10, options.seed)


def _build_few_shot_task(options: TaskOptions) -> Task:
    if options.data is None or options.test is None:
        raise ValueError("few-shot needs two zip archives of Omniglot, as --data and --test.")
    return few_shot.build_task(
        options.data, options.test, options.agents, options.seed, options.steps
    )


def _build_cleaning_task(options: TaskOptions) -> Task:
    data = images.load_images(options.data, options.seed, _MAX_IMAGE_ROWS)
    model = (options.model or "linear").lower()
    return cleaning.build_task(
        data, options.agents or 10, options.seed, model=model, steps=options.steps
    )


def _build_mixture_task(options: TaskOptions) -> Task:
    settings = dict(options.mixture_options)
    target, by_agent = settings.pop("target", None), settings.pop("by_agent", False)
    if options.data and target:
        outputs = set(filter(None, (options.output_directory, options.checkpoint)))
        files = mixture_data.find_files(options.data, target, options.test, by_agent, outputs)
    elif options.data or target or options.test or by_agent:
        raise ValueError(
            "mixture needs both --data, a directory of text in domains, and --target, the text to "
            "predict. With no option for files it runs a demo."
        )
    else:
        files = mixture_data.find_demo_files()
    agent_count = len(files.groups) if by_agent else options.agents or 4
    if not agent_count or options.agents not in (None, agent_count):
        raise ValueError(
            f"{options.data} has {agent_count} subdirectories, and --by-agent needs one for each "
            f"agent. Omit {'--agents' if agent_count else '--by-agent'}."
        )
    return mixture.build_task(
        files, agent_count, options.seed, options.model, options.output_directory, **settings
    )


def _make_simulated_builder(build: Callable[[int, int], Task]) -> TaskBuilder:
    """Adapt `build(agents, seed)` to the command's options."""
    return lambda options: build(options.agents or 20, options.seed)


def _make_image_builder(
    build: Callable[[images.Images, int, int], Task],
    default_agents: int,
    max_rows: int = _MAX_IMAGE_ROWS,
) -> TaskBuilder:
    """Adapt `build(images, agents, seed)` to the command's options."""

    def build_image_task(options: TaskOptions) -> Task:
        data = images.load_images(options.data, options.seed, max_rows)
        return build(data, options.agents or default_agents, options.seed)

    return build_image_task


# Each problem's builder, and the entries of `_FILE_OPTIONS` and `_MODEL_OPTIONS` that it accepts.
PROBLEMS: dict[str, tuple[TaskBuilder, tuple[str, ...]]] = {
    "hyperparameters": (_build_hyperparameter_task, _FILE_OPTIONS),
    "policy-evaluation": (_make_simulated_builder(simulated.build_policy_task), ()),
    "portfolio": (_make_simulated_builder(simulated.build_portfolio_task), ()),
    "cleaning": (_build_cleaning_task, ("data", "model")),
    "representation": (_make_image_builder(representation.build_task, 20), ("data",)),
    "words": (_build_words_task, ("data", "test", "label", "header")),
    "few-shot": (_build_few_shot_task, ("data", "test")),
    "long-tail": (_make_image_builder(long_tail.build_task, 10, max_rows=60_000), ("data",)),
    "mixture": (_build_mixture_task, ("data", "test", "model", "target")),
    "lasso": (_build_lasso_task, (*_FILE_OPTIONS, "per_feature", "elastic_net")),
    "tolls": (_make_simulated_builder(tolls.build_task), ()),
}


def build_task(name: str, options: TaskOptions) -> Task:
    """Build the task for the problem `name`, rejecting the `options` that it does not accept."""
    build, accepted = get_choice(PROBLEMS, name, "problem")
    passed = [key for key in _FILE_OPTIONS + _MODEL_OPTIONS if getattr(options, key) is not None]
    if "label" not in accepted:
        passed += options.table_options
    if "target" not in accepted:
        passed += options.mixture_options
    if flags := ["--" + option.replace("_", "-") for option in passed if option not in accepted]:
        raise ValueError(f"{name.lower()} does not take {' or '.join(flags)}. Omit that option.")
    return build(options)
