"""Counts of launches, synchronizations and bytes in `solve` as compiled for an H100.

It needs JAX's CUDA plugin and JAX_PLATFORMS=cpu, but no GPU. Nothing is run or timed.
"""

import math
import re
from collections import Counter
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dsbo_jax as dsbo
from dsbo_jax.driver.plan import Plan, count_bytes
from dsbo_jax.driver.run import Run
from dsbo_jax.driver.scan import StepRange, run_segment

from . import plain
from .hlo import HloModule
from .memory import count_executable_bytes
from .neural.transformer import Transformer
from .timing import Rows
from .workloads import ALPHA, GAMMA, build_logistic, build_transformer, build_workload

_SOLVERS = {"DSBO": dsbo.DSBO(ALPHA, GAMMA), "exact diffusion": dsbo.Composed(ALPHA, GAMMA)}
_patch_backend = mock.patch("jax.default_backend", mock.Mock(return_value="gpu"))
_TARGET_CONFIG = """platform_name: "CUDA" dnn_version_info { major: 9 } gpu_device_info {
    cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
    device_memory_size: 84825604096 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
    shared_memory_per_core: 233472
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""


# A step on the MLP reads y and z for the forward products, for the backward products and for the
# update, and writes them. The state exceeds the cache, so separate kernels cannot move less.
MIN_STATE_PASSES = 4


class CompiledSegment(NamedTuple):
    """The compiled loop of `solve`, its plan, and the size of the solver's state."""

    executable: jax.stages.Compiled
    plan: Plan
    state_bytes: int

    def count_per_step(self, min_array_bytes: int = 0) -> Counter:
        """Return the counts of `HloModule` for the outermost loop, per step."""
        counts = count_outermost_loop(self.executable, min_array_bytes)
        # The loop's own condition adds a synchronization.
        counts["synchronizations"] += 1
        step_count = self.plan.block_length * self.plan.blocks_per_sync
        return Counter({kind: count / step_count for kind, count in counts.items()})


def count_outermost_loop(executable: jax.stages.Compiled, min_array_bytes: int) -> Counter:
    loops = HloModule(executable.as_text(), min_array_bytes).count_loop_bodies()
    return max(loops, key=lambda counts: counts["launches"])


def count_launches(name: str, solver: str = "DSBO", every: int = 100) -> Rows:
    """Return the kernel launches and host synchronizations per step of the workload `name`."""
    # The counts do not depend on the number of rows, of which "heavy" has 2 GiB.
    workload = (
        build_logistic(64, 4096, 128, 128) if name == "heavy" else build_workload(name, "full")
    )
    segment = compile_segment(workload.build_problem(), _SOLVERS[solver], every)
    counts = segment.count_per_step()
    row = {"workload": name, "solver": solver, "every": every}
    row["state_MiB"] = segment.state_bytes / 2**20
    return [row | {kind: counts[kind] for kind in ("launches", "synchronizations")}]


def count_state_traffic(implementation: str, every: int = 100) -> Rows:
    """Return the bytes of state-sized arrays that the kernels of an MLP step read and write.

    `implementation` is "solve", or the gossip of the plain scan: "roll" or "dense W". An array is
    state-sized if it is larger than one agent's layer.
    """
    workload = build_workload("mlp", "full")
    min_array_bytes = workload.y0[0].nbytes + 1
    state_bytes = 2 * workload.agent_count * count_bytes((workload.x0, workload.y0))
    if implementation == "solve":
        segment = compile_segment(workload.build_problem(), _SOLVERS["DSBO"], every)
        counts = segment.count_per_step(min_array_bytes)
    else:
        sharding = NamedSharding(build_mesh((1,)), PartitionSpec())
        arguments = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            (plain.put_inputs(workload), jax.random.key(0)),
        )
        with _patch_backend:
            scan = plain.build_scan(workload, plain.Variant(implementation == "roll"), steps=100)
            counts = count_outermost_loop(scan.lower(*arguments).compile(), min_array_bytes)
    pass_count = counts["bytes"] / state_bytes
    row = {
        "name": implementation,
        "every": every,
        "GiB": counts["bytes"] / 2**30,
        "state_passes": pass_count,
    }
    row["over_minimum"] = pass_count / MIN_STATE_PASSES
    return [row | {kind: counts[kind] for kind in ("launches", "synchronizations")}]


def measure_transformer() -> Rows:
    """Return the memory and the collectives of `Alternating` on 1e9 parameters, on 8 GPUs.

    The counts are those of a step that also updates x and the control variate.
    """
    model = Transformer(block_count=5, width=4096, sequence_length=512)

    def build_problem() -> dsbo.Problem:
        y0 = model.init_parameters(lambda **shapes: {n: jnp.zeros(s) for n, s in shapes.items()})
        return build_transformer(model, agent_count=8, y0=y0).build_problem()

    problem = eqx.filter_eval_shape(build_problem)
    solver = dsbo.Alternating(optax.adam(0.02), optax.adamw(3e-4))
    segment = compile_segment(problem, solver, mesh_shape=(8,))
    counts = segment.count_per_step()
    values = {
        "parameters": count_bytes(problem.y0) / 4,
        "state per GPU, GiB": segment.state_bytes / 8 / 2**30,
        "peak per GPU, GiB": count_executable_bytes(segment.executable) / 2**30,
    }
    for kind in ("launches", "products"):
        values |= {kind: counts[kind], f"overlapped {kind}": counts[f"overlapped_{kind}"]}
    collectives = sorted(key for key in counts if isinstance(key, tuple))
    values |= {f"{kind} of {size:,} bytes": counts[kind, size] for kind, size in collectives}
    return [{"quantity": quantity, "value": value} for quantity, value in values.items()]


def count_collectives() -> Rows:
    """Return the collectives and launches per step on "wide", with a ring over 8 GPUs."""
    extra = dsbo.Composed(ALPHA, GAMMA, exchange=dsbo.exchanges.Extra())
    problem, rows = build_workload("wide", "full").build_problem(), []
    for name, solver in (_SOLVERS | {"EXTRA": extra}).items():
        executable, plan, _ = compile_segment(problem, solver, mesh_shape=(8,))
        loops = HloModule(executable.as_text()).count_loop_bodies()
        # The loop over steps is the innermost one with an exchange.
        counts = min((c for c in loops if c["exchanges"]), key=lambda counts: counts["launches"])
        columns = "exchanges", "other_collectives", "launches", "overlapped_launches"
        rows.append({"solver": name} | {n: counts[n] / plan.unroll for n in columns})
    return rows


def measure_large_model() -> Rows:
    """Return the GiB per GPU for 4 agents, each with a network of 1e9 parameters."""
    data = np.zeros((4, 8, 784), np.float32), np.zeros((4, 8), np.int32)
    shards, key = dsbo.Shards.stacked(data, batch_size=8), jax.random.key(0)

    def build_problem() -> dsbo.Problem:
        body = eqx.nn.MLP(784, 17, 8192, depth=16, activation=jax.nn.tanh, key=key)
        return dsbo.problems.representation(body, shards, shards, classes=4)

    abstract_problem, rows = eqx.filter_eval_shape(build_problem), []
    for mesh_shape in ((4,), (4, 2), (4, 4)):
        for name, solver in _SOLVERS.items():
            segment = compile_segment(abstract_problem, solver, mesh_shape=mesh_shape)
            peak_bytes = count_executable_bytes(segment.executable)
            gpu_count = math.prod(mesh_shape)
            rows.append(
                {
                    "gpus": gpu_count,
                    "solver": name,
                    "state_GiB": segment.state_bytes / gpu_count / 2**30,
                    "peak_GiB": peak_bytes / 2**30,
                }
            )
    return rows


def build_mesh(shape: tuple[int, ...]) -> Mesh:
    """Return a mesh of H100s that supports only compilation."""
    options = {"target_config": _TARGET_CONFIG, "topology": f"1x1x{math.prod(shape)}"}
    devices = topologies.get_topology_desc("h100", "cuda", **options).devices
    return Mesh(np.reshape(devices, shape), ("agents", "model")[: len(shape)])


@_patch_backend
def compile_segment(
    problem: dsbo.Problem, solver: dsbo.Solver, every: int = 100, mesh_shape: tuple[int, ...] = (1,)
) -> CompiledSegment:
    """Compile the loop that `solve` would run on a ring, for a mesh of H100s of `mesh_shape`."""
    mesh = build_mesh(mesh_shape)
    network, key = dsbo.networks.ring(problem.agents), jax.random.key(0)
    create_run = partial(Run.from_arguments, network=network, solver=solver, key=key)
    run = eqx.filter_eval_shape(create_run, problem, mesh=mesh if mesh.size > 1 else None)

    def add_sharding(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        is_per_agent = leaf.size and re.search("_data|mixer", jax.tree_util.keystr(path))
        spec = PartitionSpec("agents") if is_per_agent else PartitionSpec()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    arrays, static = eqx.partition(run, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    arrays = jax.tree.map_with_path(add_sharding, arrays)
    steps = jax.tree.map_with_path(add_sharding, StepRange(0, 0, 0, every).to_arrays())
    with run.layout.enter_mesh():
        init_carry = jax.jit(lambda arrays: eqx.combine(arrays, static).init_carry())
        carry = init_carry.lower(arrays).compile().out_info
        plan = Plan.from_run(run, carry.variables, every)
        limited_plan = eqx.filter_eval_shape(plan.limit_memory, run)

        @partial(jax.jit, donate_argnums=0)
        def run_steps(carry: Any, arrays: Any, steps: StepRange) -> Any:
            return run_segment(carry, eqx.combine(arrays, static), steps, plan)

        executable = run_steps.lower(carry, arrays, steps).compile()
    return CompiledSegment(executable, limited_plan, count_bytes(carry.variables))
