"""Time and peak memory with many agents and with large models. Each needs a new process."""

import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import dsbo_jax as dsbo

from .timing import Rows, Runner, time_runners
from .workloads import build_logistic

_AGENT_COUNT = 8


def measure_many_agents(agent_count: int) -> Rows:
    """Measure DSBO with 14 features on a ring of `agent_count` agents."""
    runner = build_logistic(agent_count).build_solve_runner()
    (row,) = time_runners({f"{agent_count:,} agents": runner}, steps=300, repeat_count=2)
    return [row | {"peak_GiB": read_memory_bytes("peak_bytes_in_use", "VmHWM") / 2**30}]


def measure_memory_overhead(
    model: str, solver: dsbo.Solver, parameter_count: int = 8_000_000
) -> Rows:
    """Measure the rise in peak memory over the size of the state, after a small warm-up run.

    `model` is "linear" or "network".
    """
    build_problem = _build_linear_problem if model == "linear" else _build_representation_problem
    _build_runner(build_problem(10_000), solver)(8)
    problem = build_problem(parameter_count)
    initial_bytes = read_memory_bytes("bytes_in_use", "VmRSS")
    solution = jax.block_until_ready(_build_runner(problem, solver)(8))
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(solution.state.variables))
    added_bytes = read_memory_bytes("peak_bytes_in_use", "VmHWM") - initial_bytes
    row = {"model": model, "solver": type(solver).__name__, "state_MiB": state_bytes / 2**20}
    return [row | {"peak_over_state": added_bytes / state_bytes}]


def _build_linear_problem(parameter_count: int) -> dsbo.Problem:
    return build_logistic(_AGENT_COUNT, parameter_count // 2, row_count=2).build_problem()


def _build_representation_problem(parameter_count: int) -> dsbo.Problem:
    """Return a problem whose x has one hidden layer and about `parameter_count` parameters."""
    rng, width = np.random.default_rng(0), round(parameter_count / (784 + 1 + 16))
    body = eqx.nn.MLP(784, 16, width, depth=1, activation=jax.nn.tanh, key=jax.random.key(0))
    rows = rng.normal(size=(_AGENT_COUNT, 64, 784)), rng.integers(4, size=(_AGENT_COUNT, 64))
    shards = dsbo.Shards.stacked(rows, batch_size=8)
    return dsbo.problems.representation(body, shards, shards, classes=4)


def _build_runner(problem: dsbo.Problem, solver: dsbo.Solver) -> Runner:
    """Return a runner that records only the first and last step, and returns the `Solution`."""
    network, key = dsbo.networks.ring(_AGENT_COUNT), jax.random.key(0)
    return lambda steps: dsbo.solve(problem, network, solver, steps=steps, key=key, every=10**9)


def count_executable_bytes(executable: jax.stages.Compiled) -> int:
    """Return the bytes of the arguments, outputs and temporaries of `executable`."""
    memory = executable.memory_analysis()
    return (
        memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        + memory.temp_size_in_bytes
        - memory.alias_size_in_bytes
    )


def read_memory_bytes(device_field: str, host_field: str) -> int:
    """Return `device_field` of an accelerator's statistics, or else `host_field` of the process."""
    if statistics := jax.devices()[0].memory_stats():
        return statistics[device_field]
    # This includes Python and JAX. getrusage would inherit the peak of the parent process.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{host_field}:\s*(\d+)", status)[0])
