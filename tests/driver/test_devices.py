"""Agents on several devices and hosts. The contract test does so for every solver."""

import re
import socket
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsbo_jax as dsbo
from dsbo_jax import networks
from dsbo_jax.common.devices import Layout
from dsbo_jax.networks.halo import shard_network
from tests import two_hosts
from tests.reference import KEY

PROBLEM = dsbo.problems.quadratic(agents=5, noise=0.5).problem


def run_dsbo(steps, network=None, **options):
    network = network or networks.ring(5)
    return dsbo.solve(PROBLEM, network, dsbo.DSBO(0.05, 0.1), steps=steps, key=KEY, **options)


@settings(max_examples=12)
@given(
    build=st.sampled_from([networks.star, networks.torus, networks.path, networks.random]),
    agents=st.integers(1, 40),
    devices=st.integers(1, 4),
)
def test_gossip_on_mesh_applies_w(build, agents, devices):
    network, layout = build(agents), Layout.from_mesh(dsbo.device_mesh(devices), agents)
    values = np.random.default_rng(0).normal(size=(agents, 3)).astype(np.float32)

    @jax.jit
    def run_gossip(network, values):
        gossip = dsbo.Gossip(network, 0, KEY)
        return gossip.mix(values)[:agents], gossip.neighbour_max(values)[:agents]

    mixed, largest = run_gossip(shard_network(network, layout), layout.shard_by_agent(values))
    np.testing.assert_allclose(mixed, network.W @ values, atol=1e-5)
    linked = (network.W > 0)[:, :, None]
    np.testing.assert_array_equal(largest, np.where(linked, values, -np.inf).max(axis=1))


def test_state_stays_sharded_and_moves_between_meshes():
    first = run_dsbo(30, mesh=jax.make_mesh((4,), ("nodes",)))
    for leaf in jax.tree.leaves(first.state.variables):
        assert [len(shard.data) for shard in leaf.addressable_shards] == [2] * 4
    second = run_dsbo(60, mesh=dsbo.device_mesh(3), state=first.state)
    last, whole = run_dsbo(90, state=second.state), run_dsbo(90)
    np.testing.assert_allclose(last.state.x, whole.state.x, atol=1e-5)
    assert last.history["samples"][-1] == whole.history["samples"][-1]


def test_mesh_works_under_jit_and_set_mesh():
    mesh, expected = jax.make_mesh((4,), ("nodes",)), run_dsbo(30).x
    np.testing.assert_allclose(jax.jit(lambda: run_dsbo(30, mesh=mesh).x)(), expected, atol=1e-5)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(run_dsbo(30, mesh=mesh).x, expected, atol=1e-5)


def test_dense_graph_evaluate_and_sweep_match_single_device():
    problem, network = dsbo.problems.quadratic(agents=10).problem, networks.exponential(10)
    grid = {"upper_step": [0.05, 0.02], "lower_step": [0.1]}

    def compute_results(mesh):
        table = dsbo.sweep(problem, network, dsbo.DSBO, grid, steps=20, key=KEY, mesh=mesh)
        exact = dsbo.evaluate(problem, problem.x0, mesh=mesh)
        return [*table["consensus_error"], exact.value, *exact.hypergradient]

    np.testing.assert_allclose(
        compute_results(dsbo.device_mesh()), compute_results(None), rtol=1e-4
    )


def build_wide_problem(features=1027):
    """1,027 features do not split evenly over any mesh."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3, 6, features)) / 32, rng.choice([-1, 1], (3, 6))
    return dsbo.problems.hyperparameters(*(dsbo.Shards.stacked(rows, size) for size in (2, 3)))


@pytest.mark.parametrize("solver", [dsbo.DSBO(5.0, 0.1), dsbo.SelfTuning()], ids=type)
@pytest.mark.filterwarnings("ignore::dsbo_jax.ConvergenceWarning")
def test_model_axis_shards_variables_with_same_result(solver, tmp_path):
    problem, mesh = build_wide_problem(), dsbo.device_mesh(per_agent=2)

    def solve_until(steps, **options):
        return dsbo.solve(
            problem, networks.ring(3), solver, steps=steps, key=KEY, every=5, **options
        )

    first = solve_until(10, mesh=mesh, checkpoint=tmp_path)
    stored = jax.tree.leaves(first.state.carry.variables)
    assert {
        v.addressable_shards[0].data.shape[-1] for v in stored if v.ndim and v.shape[-1] > 1000
    } == {514}
    assert first.state.variables.x.shared.shape[-1] == first.state.x.shape[-1] == 1027
    second = solve_until(20, mesh=mesh, state=first.state)
    solutions = [second, solve_until(30, mesh=mesh, checkpoint=tmp_path)]
    if type(solver) is dsbo.DSBO:
        solutions += [solve_until(40, state=second.state), solve_until(40, checkpoint=tmp_path)]
    for actual in solutions:
        expected = solve_until(actual.state.step)
        np.testing.assert_allclose(actual.y, expected.y, rtol=2e-5, atol=2e-5)
        np.testing.assert_allclose(actual.x, expected.x, atol=1e-3)
        assert actual.history["floats_sent"][-1] == expected.history["floats_sent"][-1]


def test_evaluate_shards_variables_along_model_axis():
    problem, mesh = build_wide_problem(2048), dsbo.device_mesh(per_agent=4)
    actual, expected = (dsbo.evaluate(problem, problem.x0, mesh=m) for m in (mesh, None))
    for actual_part, other in (
        (actual.y, expected.y),
        (actual.hypergradient, expected.hypergradient),
    ):
        assert actual_part.addressable_shards[0].data.shape == (512,)
        np.testing.assert_allclose(actual_part, other, atol=1e-4 * abs(other).max())
    program = jax.jit(lambda x: dsbo.evaluate(problem, x, mesh=mesh).value).lower(problem.x0)
    loops = re.findall(r".* while\(", program.compile().as_text())
    assert max(loop.count("f32[512]") for loop in loops) > 8
    assert max(loop.count("f32[2048]") for loop in loops) < 2


def test_placed_data_are_cached_for_their_lifetime():
    problem, layout = build_wide_problem(), Layout.from_mesh(dsbo.device_mesh(), 3)
    first, second = (
        problem.shard_by_agent(layout).upper_data.get_per_agent_arrays()[0][0] for _ in range(2)
    )
    assert first is second
    elsewhere = problem.shard_by_agent(
        Layout.from_mesh(dsbo.device_mesh(2), 3)
    ).upper_data.get_per_agent_arrays()[0][0]
    assert len(elsewhere.devices()) == 2
    reference = weakref.ref(problem.shard_by_agent(layout).upper_data.get_per_agent_arrays()[0][0])
    assert reference() is not None
    del problem
    assert reference() is None


def test_each_device_holds_only_its_shard():
    agents, mesh = 4096, dsbo.device_mesh()
    data = dsbo.Shards.local(lambda k: (np.ones((5, 64)), np.ones(5)), agents, mesh)
    problem, ring = dsbo.problems.hyperparameters(data, data), networks.ring(agents)
    solver = dsbo.DSBO(0.1, 0.1)
    solve = jax.jit(lambda p: dsbo.solve(p, ring, solver, steps=500, key=KEY).state.variables)
    program = solve.lower(problem).compile().as_text()
    assert "f32[1024,64]" in program
    assert not re.search(r"f32\[4096,[\d,]*64\]", program)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: run_dsbo(1, mesh=jax.make_mesh((2, 2, 1), ("a", "b", "c"))), "one axis or two"),
        (lambda: dsbo.device_mesh(per_agent=3), "3, which does not divide the 4"),
        (lambda: dsbo.device_mesh(5), "devices is 5, but JAX has 4"),
        (
            lambda: jax.jit(lambda n: run_dsbo(1, n, mesh=dsbo.device_mesh()))(networks.ring(5)),
            "close",
        ),
    ],
)
def test_invalid_mesh_raises_with_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def run_on_two_hosts(directory):
    """Run both processes, and return the standard error of each."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    commands = [
        [sys.executable, "-m", "tests.two_hosts", str(n), str(port), directory] for n in (0, 1)
    ]
    hosts = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        errors = [host.communicate(timeout=240)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], errors
    return errors


def test_two_processes_agree_with_one_and_load_only_their_own_data(tmp_path):
    errors = run_on_two_hosts(tmp_path)
    assert ["120/120" in text for text in errors] == [True, False]

    def build_shards(level):
        return dsbo.Shards([two_hosts.generate_rows(k, level) for k in range(7)], 2, weights="rows")

    expected = two_hosts.compute_results(build_shards, tmp_path / "alone")
    problem = two_hosts.build_problem(build_shards)
    options = {"steps": 120, "key": jax.random.key(0), "checkpoint": tmp_path / "saved"}
    other = dsbo.solve(problem, networks.ring(7), dsbo.DSBO(1.0, 0.1), **options)
    assert other.history["step"].tolist() == [40, 60, 80, 120]
    for process, agents in enumerate([[0, 1, 2, 3], [4, 5, 6]]):
        with np.load(tmp_path / f"{process}.npz") as actual:
            assert actual["loaded"].tolist() == agents
            assert "were given different runs" in str(actual["error"])
            for name, values in expected.items():
                np.testing.assert_allclose(actual[name], values, rtol=1e-4, err_msg=name)
