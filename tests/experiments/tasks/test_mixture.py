"""`dsbo run mixture`, and its reading of text files."""

import functools
import gzip
import json

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from dsbo_jax import Stepper, networks, problems
from dsbo_jax.experiments.cli import main
from dsbo_jax.experiments.files import corpus
from dsbo_jax.experiments.tasks import catalogue, mixture, mixture_data
from dsbo_jax.problems import Transformer, transformer
from tests.reference import KEY

LINES = "".join(f"Line {n} of a señor's text, long enough.\n" for n in range(20))
FILES = {"data/a/1.txt": LINES, "data/b.txt": "b" * 99, "target.txt": "target " * 30}
OPTIONS = "--data data --target target.txt --sequence-length 8"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_files(tmp_path):
    def write_contents(contents):
        for name, content in contents.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    return write_contents


def read_sequences(data, target, test=None, *, by_agent=False, agent_count=1):
    files = mixture_data.find_files(data, target, test, by_agent, {data / "results"})
    return mixture_data.read_sequences(files, mixture._encode_bytes, 1, agent_count)


def test_command_learns_the_useful_domain_and_saves_the_model(
    write_files, tmp_path, monkeypatch, capsys, figures
):
    """Only the small domain has the target's letters. Its name is a formula and mathtext."""
    monkeypatch.setattr(
        Transformer, "create", functools.partial(Transformer.create, width=8, layer_count=1)
    )
    # Without its blocks the model compiles several times faster, and still learns pairs of bytes.
    monkeypatch.setattr(transformer, "_apply_block", lambda config, hidden, block: (hidden, None))
    name, target = r"=$\frac{$", "cab" * 60 + "\n"
    write_files({f"data/0/{name}.txt": "abc" * 30, "data/0/007/x": "12345" * 18})
    write_files({"data/1/007/x": "12345" * 144, "target.txt": target})
    with pytest.raises(SystemExit) as exit_info:
        main(f"run mixture {OPTIONS} --by-agent --steps 100 --out out --json".split())
    assert not exit_info.value.code
    report = json.loads(capsys.readouterr().out)
    assert (report["agents"], report["solver"]) == (2, "alternating")
    losses = [report[f"test_loss{s}"] for s in ("", "_of_uniform_weights", "_of_size_weights")]
    assert losses[0] < losses[1] < losses[2] < report["initial_test_loss"]
    assert report["effective_domain_count_of_uniform_weights"] == pytest.approx(2)
    assert report["effective_domain_count_of_size_weights"] == pytest.approx(0.1**-0.1 * 0.9**-0.9)
    weights = json.loads((tmp_path / "out/weights.json").read_text())
    assert 0.8 < weights[name] == pytest.approx(1 - weights["007"])
    table = pd.read_csv("out/weights.csv", dtype={"domain": str})
    assert table[["domain", "tokens"]].values.tolist() == [["'" + name, 90], ["007", 810]]
    assert [v.get_text() for v in figures["weights"].axes[0].get_yticklabels()] == [name, "007"]
    assert [line.get_ydata()[-1] for line in figures["history"].axes[0].lines] == pytest.approx(
        losses
    )
    model, tokenize = problems.load_gpt2("out/model")
    loss = mixture._compute_mean_loss(model, tokenize(target[-45:]).reshape(5, 9), 8)
    assert loss == pytest.approx(losses[0], rel=1e-5)


def test_pretrained_model_is_frozen_and_gives_an_adapter(write_files, tmp_path):
    write_files(FILES)
    problems.save_gpt2(Transformer.create(KEY, width=8, layer_count=1, context_length=8), "base")
    files = mixture_data.find_files(tmp_path / "data", tmp_path / "target.txt", None, False, set())
    with pytest.raises(ValueError, match="at most 8 tokens"):
        mixture.build_task(files, 2, model_name="base")
    task = mixture.build_task(files, 2, model_name="base", sequence_length=8, baselines=False)
    assert not task.baselines
    stepper = Stepper(task.problem, networks.ring(2), task.build_neural_solver(10), key=KEY)
    state = jax.eval_shape(lambda: stepper.step(stepper.init()))
    # No agent has a copy of the frozen embedding, which has 2,048 entries.
    assert max(leaf.size for leaf in jax.tree.leaves(state)) < 2 * 2048
    task.save_figures(*task.build_initial_answer(), tmp_path)
    tensors = load_file("adapter/adapter_model.safetensors")
    assert task.problem.spaces[1].size(private=False) == sum(v.size for v in tensors.values())
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "base")


def test_demo_has_six_domains_and_a_separate_target(capsys):
    task = catalogue.build_task("mixture", catalogue.TaskOptions(*[None] * 6, seed=0))
    assert (len(task.problem.x0), task.problem.agents) == (6, 4)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        {"é/1.txt": "\ufeff" + LINES.replace("\n", "\r\n")},
        {"é/deep/er/1": LINES.replace("\n", "\r").replace("ñ", "n\u0303")},
        {"e\u0301.txt.gz": gzip.compress(LINES.encode())},
        {"é/1": LINES.partition("\n")[0], "é/2": "", "é/3": LINES.partition("\n")[2] + "\n\n"},
        {
            "é/1": LINES,
            "é/.DS_Store": b"\0",
            "é/Thumbs.db": b"\0",
            ".git/x": "x",
            "results/x": b"\0",
        },
    ],
)
def test_files_as_users_save_them_give_the_same_tokens(write_files, tmp_path, files):
    # The target is inside the data, and is no domain.
    write_files(files | {"target.txt": "target " * 9})
    (domains,) = read_sequences(tmp_path, tmp_path / "target.txt").training
    assert {name: rows.tobytes() for name, rows in domains.items()} == {"é": LINES.encode()}


def test_split_is_disjoint_and_reports_copies_and_short_domains(write_files, tmp_path, capsys):
    write_files(FILES | {"data/empty.txt": "", "target/a": LINES, "target/test": LINES.upper()})
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data/a")
    paths = (tmp_path / name for name in ("data", "target", "target/test"))
    training, target, test, overlap = read_sequences(*paths, agent_count=3)
    assert np.concatenate([agent["a"] for agent in training]).tobytes() == LINES.encode()
    assert (target.tobytes(), test.tobytes()) == (LINES.encode(), LINES.upper().encode())
    assert overlap == 0.5
    skipped, copies = capsys.readouterr().err.splitlines()
    assert "'empty'" in skipped
    assert "50% of the target" in copies


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"data/a/2.txt": LINES.encode("utf-16")}, "", r"2\.txt: this is not UTF-8"),
        ({"data/a/2.bin": b"a\0b"}, "", r"2\.bin: this is not UTF-8"),
        ({"data/A.txt": LINES}, "", "'A' and 'a' differ only in case"),
        ({"data/b.txt": "short"}, "", "at least two domains"),
        ({"data/b.txt": "b" * 10_001}, "", "limit of 10,000 bytes"),
        ({"data/b.txt.gz": gzip.compress(b"b" * 10_001)}, "", "limit of 10,000 bytes"),
        ({f"data/{n}": "" for n in range(1001)}, "", "limit of 1,000 domains"),
        ({"target.txt": "short"}, "", "gives 0 sequences"),
        ({"target.txt": "t" * 5000}, "--agents 200", "some of 200 agents"),
        ({"out/model/x": ""}, "--out out", "never overwritten"),
        ({"data/c/.keep": ""}, "--by-agent", "data/c has no training text"),
        ({}, "--by-agent --agents 3", "Omit --agents"),
        ({}, "--data data/a --by-agent", "Omit --by-agent"),
        ({}, "--data nowhere", "no such directory"),
        ({}, "--test nowhere", "no such file"),
        ({}, "--test target.txt", "--test .* includes --target"),
        ({}, "--learning-rate nan", "must be positive"),
        ({}, "--solver self-tuning", "does not support a neural network"),
        ({}, "--label y", "does not take --label"),
    ],
)
def test_invalid_input_gives_one_line(write_files, monkeypatch, files, options, cause):
    monkeypatch.setattr(corpus, "MAX_CORPUS_SIZE", 10_000)
    write_files(FILES | files)
    with pytest.raises(SystemExit, match=cause) as exit_info:
        main(f"run mixture {OPTIONS} {options}".split())
    assert "\n" not in exit_info.value.code


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run mixture --data .", "needs both --data"),
        ("run portfolio --model mlp --no-baselines", "does not take --model or --baselines"),
        ("compare mixture", "Use dsbo run mixture --beside"),
    ],
)
def test_unsupported_combination_is_rejected(command, cause):
    with pytest.raises(SystemExit, match=cause):
        main(command.split())
