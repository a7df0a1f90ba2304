"""The figure in docs/method.md: `python -m benchmarks.method_figure docs/figures/method.png`."""

import sys
from typing import Any

import jax
import numpy as np

import dsbo_jax as dsbo
from dsbo_jax.experiments.figures import create_figure

CURVATURES, STEPS, ALPHA, GAMMA = np.array([1.0, 9.0]), 1500, 0.02, 0.1


def _compute_upper_loss(x: Any, y: Any, row: Any) -> Any:
    return (y - 1) ** 2 / 2 + x**2 / 10


def _compute_lower_loss(x: Any, y: Any, curvature: Any) -> Any:
    return curvature * y**2 / 2 - x * y


def _compute_objective(x: Any) -> Any:
    return _compute_upper_loss(x, x / CURVATURES.mean(), None)


def _solve_with_shared_z() -> np.ndarray:
    """Return the iterates of x when the agents gossip z."""
    data = dsbo.Shards.stacked(CURVATURES[:, None])
    problem = dsbo.Problem(_compute_upper_loss, _compute_lower_loss, 0.0, 0.0, None, data)
    network, solver = dsbo.networks.ring(2), dsbo.Composed(ALPHA, GAMMA)
    options = {"key": jax.random.key(0), "metrics": {"x": lambda x, y: x}}
    return dsbo.solve(problem, network, solver, steps=STEPS, every=1, **options).history["x"]


def _solve_with_local_inverses() -> list[float]:
    """Return the iterates of x when each agent inverts its own Hessian."""
    iterates, y = [0.0], 0.0
    for _ in range(STEPS):
        x = iterates[-1]
        y -= GAMMA * (CURVATURES.mean() * y - x)
        iterates.append(x - ALPHA * (x / 5 + np.mean((y - 1) / CURVATURES)))
    return iterates


def main(path: str) -> None:
    figure, (left, right) = create_figure("Two agents with the curvatures 1 and 9", 2)
    grid = np.linspace(-0.2, 2.2)
    left.plot(grid, _compute_objective(grid), color="0.4")
    for label, iterates, color in (
        ("a shared z", _solve_with_shared_z(), "#0072B2"),
        ("own inverses", _solve_with_local_inverses(), "#D55E00"),
    ):
        left.plot(iterates[-1], _compute_objective(iterates[-1]), "o", color=color, label=label)
        right.plot(iterates, color=color)
    left.set(xlabel="x", ylabel="F(x)")
    right.set(xlabel="steps", ylabel="x")
    left.legend(frameon=False)
    for ax in (left, right):
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main(sys.argv[1])
