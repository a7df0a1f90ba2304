"""One of two processes with two devices each. Arguments: its number, a port, and a directory."""

import sys
from pathlib import Path

import jax
import numpy as np

import dsbo_jax as dsbo

AGENTS, STEPS = 7, 120


def generate_rows(agent, level):
    rng = np.random.default_rng([agent, level])
    return rng.normal(size=(3 + agent, 4)), rng.choice([-1.0, 1.0], size=3 + agent)


def upper(x, y, row):
    return (row[0] @ y - row[1]) ** 2 / 10


def lower(x, y, row):
    return upper(x, y, row) + jax.numpy.exp(x) * y @ y


def build_problem(make_shards):
    return dsbo.Problem(upper, lower, 0.0, dsbo.Private(np.zeros(4)), *map(make_shards, (0, 1)))


def compute_results(make_shards, directory):
    """No call is given a mesh."""
    problem, ring, solver = (
        build_problem(make_shards),
        dsbo.networks.ring(AGENTS),
        dsbo.DSBO(1.0, 0.1),
    )
    options = {"key": jax.random.key(0), "every": 40}
    state = dsbo.solve(problem, ring, solver, steps=STEPS // 3, **options).state
    dsbo.solve(
        problem, ring, solver, steps=STEPS // 2, state=state, checkpoint=directory, **options
    )
    sol = dsbo.solve(
        problem, ring, solver, steps=STEPS, checkpoint=directory, progress=True, **options
    )
    table = dsbo.sweep(
        problem, dsbo.networks.complete(AGENTS), lambda: solver, {}, seeds=2, steps=STEPS, **options
    )
    # Every process holds all of these data, and they spread the run only to save it.
    plain = dsbo.problems.quadratic(AGENTS).problem
    default = dsbo.solve(plain, ring, steps=3000, checkpoint=f"{directory}-default", **options)
    exact = dsbo.evaluate(problem, sol.x)
    return {
        "x": sol.x,
        "y": sol.y,
        "F": exact.value,
        "best y": exact.y,
        "default": default.x,
        "swept": table["consensus_error"],
        **sol.history,
    }


def capture_mismatch_error(process, directory):
    """Return the error message for processes that pass different keys."""
    problem, ring = dsbo.problems.quadratic(AGENTS).problem, dsbo.networks.ring(AGENTS)
    try:
        dsbo.solve(problem, ring, steps=1, key=jax.random.key(process), checkpoint=directory)
    except ValueError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    process, port, directory = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=2,
        process_id=process,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    loaded = set()

    def load_local_shards(level):
        def load_rows(agent):
            loaded.add(agent)
            return generate_rows(agent, level)

        return dsbo.Shards.local(load_rows, AGENTS, batch_size=2, weights="rows")

    np.savez(
        directory / f"{process}.npz",
        **compute_results(load_local_shards, directory / "saved"),
        loaded=sorted(loaded),
        error=capture_mismatch_error(process, directory / "rejected"),
    )
