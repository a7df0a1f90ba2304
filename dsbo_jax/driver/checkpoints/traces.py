"""Hashes of the jaxprs of a run's functions.

They detect any change to a function, but depend on the version of the code that traces it. Each is
therefore stored with that version, and is compared only with a hash of the same version.
"""

import dataclasses
import functools
import zlib
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from ...bilevel.data import NoData, Stream
from ...bilevel.episodic import Episodic
from ...bilevel.losses import Level, build_levels
from ...bilevel.problem import Problem
from ...common import cpu
from ...common.checks import create_key
from ...common.compilation import evaluate_shapes
from ...common.devices import remove_padding
from ...common.hashing import hash_function
from ..run import Run

Traces = dict[str, list[str]]


@jax.default_matmul_precision("highest")
def hash_run_traces(run: Run, problem: Problem) -> Traces:
    """Return the version and hash of each function of `run`. `problem` is the unsharded one."""
    key, (x_space, y_space) = create_key(), problem.spaces
    zeros = x_space.zeros(), y_space.zeros()
    point = x_space.unpack(zeros[0]), y_space.unpack(zeros[1])
    samples = [data.get_sample_shapes() for data in run.problem.sources]
    params = jax.eval_shape(
        functools.partial(jax.tree.map, lambda leaf: leaf[0]),
        [data.get_per_agent_arrays() for data in (run.problem.upper_data, run.problem.lower_data)],
    )
    hashes = {}
    sources = problem.upper_data, problem.lower_data
    for index, (level, data) in enumerate(zip(build_levels(problem), sources, strict=True)):
        loss = Partial(Level.call_loss, dataclasses.replace(level, data=NoData()))
        hashes[f"the {level.name} loss"] = _hash_trace(loss, point, samples[index])
        if isinstance(data, Stream):
            hashes[f"the {level.name} data"] = _hash_trace(data.sample, key, params[index])

    if problem.projection is not None:
        x = x_space.unpack(x_space.zeros(), constants=False)
        hashes["the projection"] = _hash_trace(problem.projection, x)
    if (term := problem.lower_term) is not None:
        hashes["lower_prox"] = _hash_trace(Partial(type(term).decompose_rows, term), *zeros)
    answer = evaluate_shapes(Problem.build_initial_answer, problem, run.layout.agents)
    hashes |= {f"the metric {n!r}": _hash_trace(fn, *answer) for n, fn in run.metrics.items()}
    # The loss of an episodic problem contains rewrites for the platform.
    platform = f", {run.layout.platform}" if isinstance(problem, Episodic) else ""
    traces = {name: [_get_version() + platform, digest] for name, digest in hashes.items()}
    # The fields of a class that sets `state_version` hold no function of the user's.
    if not vars(type(run.solver)).get("state_version"):
        mesh = run.layout.mesh
        version = f"{_get_version()}, on {mesh and mesh.devices.shape}, {run.layout.platform}"
        # The loop over agents depends on the number of cores.
        version += ", few cores" * cpu.HAS_FEW_CORES
        traces["the solver's step"] = [version, _hash_trace(_run_first_step, run)]
    return traces


def _hash_trace(function: Any, *arguments: Any) -> str:
    """Hash the jaxpr of `function`, with the arrays that are bound to it as constants."""
    function = jax.tree.map(lambda v: jnp.asarray(v) if eqx.is_array(v) else v, function)
    return hash_function(function, *arguments).digest


def _run_first_step(run: Run) -> Any:
    t = jnp.int32(0)
    return run.compute_answer(
        run.step(remove_padding(run.init_carry().variables), t, run.draw_step(t))
    )


def _get_version() -> str:
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (jax, eqx, optax))
    return f"dsbo_jax {_compute_source_checksum():x}, {versions}, {jnp.result_type(float)}"


@functools.cache
def _compute_source_checksum() -> int:
    paths = sorted(Path(__file__).parents[2].rglob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))
