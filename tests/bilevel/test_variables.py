"""Which leaves are optimized, and the conversion between pytrees and vectors."""

import collections
import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsbo_jax as dsbo
from dsbo_jax import directions, estimators, exchanges
from tests.reference import KEY

RING = dsbo.networks.ring(3)


def sum_squares(x, y, sample):
    leaves = [leaf for leaf in jax.tree.leaves((x, y)) if eqx.is_inexact_array(leaf)]
    return sum(jnp.sum(leaf**2) for leaf in leaves) / 2


def build_problem(x0=0.0, y0=0.0):
    return dsbo.Problem(sum_squares, sum_squares, x0, y0)


class Line(NamedTuple):
    slope: Any
    intercept: Any


class Layer(eqx.Module):
    weight: Any
    shape: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TrainState:
    weight: Any
    step: Any


@pytest.mark.parametrize(
    ("tree", "path"),
    [
        ({"slope": 0.5, "intercept": 3}, "['intercept']"),
        ([0.5, 3], "[1]"),
        ({"a": (np.ones(2), [3])}, "['a'][1][0]"),
        ((3, 4), "[0]"),
        (Line(0.5, 3), ".intercept"),
        (collections.OrderedDict(a=0.5, b=3), "['b']"),
        ({"a": 0.5, "b": dsbo.Private(3)}, "['b']"),
        (dsbo.Private([0.5, 3]), "[1]"),
    ],
)
@pytest.mark.parametrize("name", ["x0", "y0"])
def test_bare_integer_is_rejected_with_path_and_remedies(tree, path, name):
    with pytest.raises(ValueError, match=r"Write 3\.0 .* dsbo\.Frozen\(3\)") as error:
        build_problem(**{name: tree})
    assert str(error.value).startswith(f"{name}{path} is the Python integer 3")


def test_other_integers_and_static_leaves_are_constants():
    y0 = {
        "frozen": [dsbo.Frozen(3), dsbo.Frozen({"sizes": (4, 5)})],
        "module": Layer(np.ones(2), shape=(2, 1)),
        "dataclass": TrainState(1.0, step=6),
        "others": (True, "relu", None, np.int32(7)),
    }
    y = dsbo.solve(build_problem(y0=y0), RING, dsbo.DSBO(0.1, 0.5), steps=1, key=KEY).y
    assert y["frozen"] == [3, {"sizes": (4, 5)}]
    assert (y["module"].shape, y["dataclass"].step) == ((2, 1), 6)
    assert y["others"] == (True, "relu", None, 7)
    np.testing.assert_array_equal([*y["module"].weight, y["dataclass"].weight], 0.5)


def test_only_nnx_parameters_are_optimized():
    nnx = pytest.importorskip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, child=None):
            self.weight, self.mask = nnx.Param(jnp.ones(2)), jnp.full(2, 2.0)
            self.items = nnx.List([nnx.Param(jnp.ones(1)), jnp.full(1, 2.0)])
            self.table = nnx.data({"scale": jnp.full(3, 2.0), "rate": 2.0, "depth": 2})
            self.child = nnx.data(child)

    model = Model(Model())
    y0 = {
        "module": model,
        "state": nnx.state(Model()),
        "filtered": nnx.split(Model(), nnx.Param, ...)[1:],
        "plain": np.ones(2),
    }
    # One step halves each optimized leaf. Parameters start at 1, and constants at 2.
    y = dsbo.solve(build_problem(y0=y0), RING, dsbo.DSBO(0.1, 0.5), steps=1, key=KEY).y
    for actual, initial in zip(jax.tree.leaves(y), jax.tree.leaves(y0), strict=True):
        np.testing.assert_array_equal(actual, np.where(np.equal(initial, 1), 0.5, 2))

    pure_state = nnx.as_pure(nnx.state(model, nnx.Param))
    assert build_problem(y0=pure_state).spaces[1].size(private=False) == 6
    with pytest.raises(ValueError, match=r"y0 holds no floating-point.*nnx\.Param"):
        build_problem(y0=nnx.List([jnp.ones(2)]))


Y0 = {
    "bias": dsbo.Private(np.ones(2)),
    "name": "layer",
    "table": dsbo.Frozen(np.arange(4.0)),
    "weight": np.ones((2, 3)),
}


@pytest.mark.parametrize("constants", [False, True])
def test_space_converts_between_vector_and_pytree(constants):
    space = build_problem(y0=Y0).spaces[1]
    shared, private = np.arange(18.0).reshape(3, 6), -np.arange(6.0).reshape(3, 2)
    tree = space.unpack(dsbo.Vector(shared, private), constants=constants)
    np.testing.assert_array_equal(tree["weight"], shared.reshape(3, 2, 3))
    np.testing.assert_array_equal(tree["bias"], private)
    assert tree["name"] == ("layer" if constants else None)
    np.testing.assert_array_equal(tree["table"], np.arange(4.0) if constants else None)
    vector = space.repack(tree)
    np.testing.assert_array_equal(vector.shared, shared)
    np.testing.assert_array_equal(vector.private, private)


def test_space_rejects_value_of_another_variable():
    x_space, y_space = build_problem(y0=Y0).spaces
    with pytest.raises(ValueError, match=r"vector has \[1, 0\] .* has \[6, 2\]"):
        y_space.unpack(x_space.zeros())
    with pytest.raises(ValueError, match="tree must have the structure"):
        y_space.repack(np.ones(3))


def scale_weight(space, vector, factor):
    tree = space.unpack(vector, constants=False)
    return space.repack(tree | {"weight": factor * tree["weight"]})


class ScalingDirection(directions.Implicit):
    def lower(self, w, t, oracle, draw):
        dx, dy, dz = super().lower(w, t, oracle, draw)
        return dx, scale_weight(oracle.problem.spaces[1], dy, 2), dz


class ScalingEstimator(estimators.Estimator):
    def __call__(self, w, state, sampler):
        dx, dy, dz = sampler(w)
        return (dx, scale_weight(sampler.oracle.problem.spaces[1], dy, 3), dz), state


class ScalingExchange(exchanges.Exchange):
    y_space: Any = None

    def for_problem(self, problem):
        return ScalingExchange(problem.spaces[1])

    def __call__(self, w, e, a, state, network):
        e = e[0], scale_weight(self.y_space, e[1], 5), e[2]
        return network.mix(tuple(v - rate * d for v, d, rate in zip(w, e, a, strict=True))), state


def test_each_kind_of_part_can_access_the_pytree():
    solver = dsbo.Composed(
        0.1,
        0.01,
        direction=ScalingDirection(),
        estimator=ScalingEstimator(),
        exchange=ScalingExchange(),
    )
    y = dsbo.solve(build_problem(y0=Y0), RING, solver, steps=1, key=KEY).y
    np.testing.assert_allclose(y["weight"], 1 - 0.01 * 2 * 3 * 5, rtol=1e-6)
    np.testing.assert_allclose(y["bias"], 1 - 0.01, rtol=1e-6)
