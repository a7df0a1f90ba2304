"""Every example in the README and the docs runs, and imports run one way."""

import ast
import re
import shlex
from importlib.util import resolve_name
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest
import typer

import dsbo_jax
from dsbo_jax.experiments.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), flags=re.M | re.S)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_blocks(p, "python")], ids=lambda p: p.stem
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    examples = extract_blocks(page, "python")
    exec(compile("\n".join(examples), page.name, "exec"), {"__name__": "__main__"})
    plt.close("all")


def test_documented_commands_parse():
    """Running them all takes far too long. Other tests run each command at a small size."""
    lines = [
        line
        for page in PAGES
        for block in extract_blocks(page, "sh")
        for line in block.splitlines()
    ]
    documented = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("dsbo ")
    ]
    commands = typer.main.get_command(app).commands
    assert {name for name, *_ in documented} == set(commands)
    for name, *arguments in documented:
        commands[name].make_context(name, arguments)


def test_api_reference_lists_every_public_name():
    documented = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs" / "api.md").read_text(), flags=re.M)
    assert set(dsbo_jax.__all__) <= set(documented)


def test_imports_follow_architecture_layers():
    table = (ROOT / "docs" / "architecture.md").read_text().split("\n## ")[0]
    rows = [re.findall(r"`(\w+)/?`", line) for line in table.splitlines() if line.startswith("|")]
    depth = {module: index for index, row in enumerate(rows) for module in row}
    for path in (ROOT / "dsbo_jax").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        if parts[1].startswith("__"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                for name in source.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert depth[name] >= depth[parts[1]], f"{path.name} imports {name}"
