"""The agents' sequences of tokens, and those of the target text, for the mixture task."""

import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import sklearn

from ..files.corpus import (
    check_corpus_size,
    collect_lines,
    find_domains,
    list_entries,
    list_files,
    read_text,
)

# With no test text, this fraction at the end of the target is held out.
_TEST_FRACTION = 0.25
# A larger fraction of the target's lines in the training text gives a warning.
_MAX_OVERLAP = 0.1


class TextFiles(NamedTuple):
    """The files of a mixture.

    Attributes:
        name: The name of the data set in titles.
        groups: Each domain's files, by the directory of one agent or of all.
        target: The files of the target text.
        test: The files of the held-out target text, or None to hold out the end of the target.
    """

    name: str
    groups: dict[Path, dict[str, list[Path]]]
    target: list[Path]
    test: list[Path] | None = None


class Sequences(NamedTuple):
    """Arrays with a sequence of tokens in each row, and the target's overlap with the training."""

    training: list[dict[str, np.ndarray]]
    target: np.ndarray
    test: np.ndarray
    overlap: float


def find_demo_files() -> TextFiles:
    """Return text from Python and this package's dependencies. The target is scikit-learn code."""
    library, plots = Path(sysconfig.get_path("stdlib")), Path(matplotlib.get_data_path())
    scikit = Path(sklearn.__file__).parent
    domains = {
        "asyncio code": library.glob("asyncio/*.py"),
        "NumPy code": Path(np.__file__).parent.glob("polynomial/*.py"),
        "Python manual": library.glob("pydoc_data/topics.py"),
        "C headers": Path(np.get_include()).glob("numpy/*.h"),
        "CSV tables": scikit.glob("datasets/data/*.csv"),
        "font metrics": plots.glob("fonts/*/*.afm"),
    }
    groups = {library: {name: sorted(paths) for name, paths in domains.items()}}
    return TextFiles("installed packages", groups, sorted(scikit.glob("cluster/*.py")))


def find_files(
    data: Path, target: Path, test: Path | None, by_agent: bool, outputs: set[Path]
) -> TextFiles:
    """Return the files at these paths. A file has one role, and those in `outputs` have none."""
    excluded, test_files = {path.resolve() for path in outputs}, None
    if test is not None:
        test_files = list_files(test, excluded)
        excluded |= {path.resolve() for path in (test, *test_files)}
        if target.resolve() in excluded:
            raise ValueError(
                f"--test {test} includes --target {target}. Pass other text as --test."
            )
    target_files = list_files(target, excluded)
    excluded |= {path.resolve() for path in (target, *target_files)}
    directories = list_entries(data, excluded) if by_agent else [data]
    for path in directories:
        if by_agent and not path.is_dir():
            print_warning(f"{path} is skipped, because it is not the directory of an agent.")
    groups = {p: find_domains(p, excluded) for p in directories if p.is_dir() or not by_agent}
    names = {name for domains in groups.values() for name in domains}
    spellings: dict[str, str] = {}
    for name in sorted(names):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise ValueError(f"The domains {other!r} and {name!r} differ only in case. Rename one.")
    files = [path for domains in groups.values() for paths in domains.values() for path in paths]
    check_corpus_size(sum(path.stat().st_size for path in files + target_files if path.is_file()))
    return TextFiles(data.resolve().name, groups, target_files, test_files)


def read_sequences(
    files: TextFiles, tokenize: Callable[[str], np.ndarray], length: int, agent_count: int
) -> Sequences:
    """Read `files` as sequences of `length` inputs and one further token, for `agent_count` agents.

    If `files` has one group, each of its domains is split evenly among the agents.
    """

    def split_text(text: str) -> np.ndarray:
        tokens = tokenize(text)
        return tokens[: len(tokens) - len(tokens) % (length + 1)].reshape(-1, length + 1)

    target_text = read_text(files.target)
    if files.test is None:
        index = round((1 - _TEST_FRACTION) * len(target_text))
        target_text, test_text = target_text[:index], target_text[index:]
    else:
        test_text = read_text(files.test)
    target, test = split_text(target_text), split_text(test_text)
    if len(target) < agent_count or not len(test):
        raise ValueError(
            f"The target text gives {len(target)} sequences of {length + 1} tokens for "
            f"{agent_count} agents, and {len(test)} to test on. Each agent and the test need one. "
            "Add text to --target or --test, or lower --sequence-length."
        )
    lines = collect_lines(target_text) | collect_lines(test_text)
    unseen_lines, size = set(lines), 0
    groups: list[dict[str, np.ndarray]] = []
    for directory, domains in files.groups.items():
        groups.append(group := {})
        for name, paths in domains.items():
            check_corpus_size(size := size + len(text := read_text(paths)))
            unseen_lines -= collect_lines(text)
            if len(rows := split_text(text)):
                group[name] = rows
            else:
                cause = f"it has less than one sequence of {length + 1} tokens"
                print_warning(f"The domain {name!r} of {directory} is skipped, because {cause}.")
        if not group:
            raise ValueError(f"{directory} has no training text. Add text to it, or remove it.")
    overlap = 1 - sum(map(len, unseen_lines)) / sum(map(len, lines)) if lines else 0.0
    if overlap > _MAX_OVERLAP:
        print_warning(
            f"{overlap:.0%} of the target and test text also occurs in the training text, which "
            "biases the weights and the test loss. Remove the copies from --data."
        )
    training = groups if len(groups) > 1 else _split_domains(groups[0], agent_count)
    return Sequences(training, target, test, overlap)


def print_warning(message: str) -> None:
    """Print `message` on standard error, as one line of the command."""
    print("dsbo:", message, file=sys.stderr)


def _split_domains(domains: dict[str, np.ndarray], agent_count: int) -> list[dict[str, np.ndarray]]:
    if agent_count > (max_count := max(map(len, domains.values()))):
        raise ValueError(
            f"The largest domain has {max_count:,} sequences, so some of {agent_count:,} agents "
            "would have none. Lower --agents or --sequence-length."
        )
    parts = {name: np.array_split(rows, agent_count) for name, rows in domains.items()}
    return [{name: shards[n] for name, shards in parts.items()} for n in range(agent_count)]
