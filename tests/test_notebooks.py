"""Every notebook runs, at the small size that it selects when DSBO_QUICK is set."""

import functools
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

import dsbo_jax as dsbo

NOTEBOOKS = {
    path.stem: path for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
}


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def run_notebook(name, monkeypatch):
    """Run the notebook `name` in this process, without IPython magics, and return its globals."""
    monkeypatch.setenv("DSBO_QUICK", "1")
    cells = nbformat.read(NOTEBOOKS[name], as_version=4).cells
    source = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    namespace = {"__name__": "__main__"}
    exec(compile(re.sub(r"(?m)^%.*", "", source), f"{name}.ipynb", "exec"), namespace)
    return namespace


def test_quickstart_runs_in_a_jupyter_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("DSBO_QUICK", "1")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    notebook = nbformat.read(NOTEBOOKS["quickstart"], as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    assert list_outputs(notebook)


# `experiments/test_paper.py` runs the paper's notebook, where its executables are already compiled.
@pytest.mark.parametrize("name", sorted(NOTEBOOKS.keys() - {"quickstart", "paper"}))
def test_notebook_runs_and_plots_results(name, monkeypatch):
    # DSBO compiles several times faster than the default solver, which has its own tests on these
    # problems in `experiments/tasks` and `problems`.
    monkeypatch.setattr(dsbo, "solve", functools.partial(dsbo.solve, solver=dsbo.DSBO(0.01, 0.01)))
    plt.switch_backend("agg")
    with jax.numpy_rank_promotion("allow"):
        figure = run_notebook(name, monkeypatch)["figure"]
    figure.draw_without_rendering()
    plt.close("all")
    assert figure.axes[0].has_data()


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook_is_stored_with_outputs_and_no_absolute_paths(name):
    notebook = nbformat.read(NOTEBOOKS[name], as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert list_outputs(notebook)
    assert not re.findall(
        r"[\s\"'(]/(?:home|Users|tmp|usr|opt|root)/\S*", nbformat.writes(notebook)
    )
