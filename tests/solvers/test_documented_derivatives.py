"""The table of requirements in docs/choosing.md agrees with the solvers. Steps are only traced."""

import contextlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dsbo_jax as dsbo
from dsbo_jax.common.jaxprs import walk_equations

SGD = optax.sgd(0.1)
ARGUMENTS = {
    "SelfTuning": (),
    "DenseDSBO": (0.1, 0.1, 0.5, 2, 1.0, 1.0),
    "Federated": (dsbo.DSBO(0.1, 0.1),),
    "DSGD": (0.1,),
    "SLDBO": (0.1, 0.1, 10.0),
    "FedNest": (0.1, 0.1, 1.0),
    "WithOptax": (SGD, 0.1),
    "Neumann": (2,),
    "ConjugateGradient": (2,),
    "Unrolled": (2,),
}
SHARDS = dsbo.Shards.stacked(np.ones((2, 4, 2)), batch_size=2)
STREAM = dsbo.Stream(lambda key, mean: mean + jax.random.normal(key, (2,)), np.ones(2))


def read_requirements():
    """Return the cells of the table's row for each solver, direction and hypergradient."""
    page = (Path(__file__).parents[2] / "docs" / "choosing.md").read_text()
    rows = re.findall(r"^\| (`.*) \|$", page.split("## Requirements")[1], flags=re.M)
    return {
        name: cells
        for names, *cells in (row.split(" | ") for row in rows)
        for name in re.findall(r"`(\w+)`", names.split(" with ")[-1])
    }


REQUIREMENTS = read_requirements()


def build_solver(name):
    if name in dsbo.directions.__all__:
        return dsbo.Composed(0.1, 0.1, direction=getattr(dsbo.directions, name)())
    if name in dsbo.hypergradients.__all__:
        part = getattr(dsbo.hypergradients, name)(*ARGUMENTS.get(name, ()))
        return dsbo.Alternating(SGD, SGD, hypergradient=part)
    return getattr(dsbo, name)(*ARGUMENTS.get(name, (0.1, 0.1)))


def build_loss(backward_identity):
    """Return |y - x - row|^2 / 2, as a `custom_vjp` whose backward rule calls the argument."""

    @jax.custom_vjp
    def compute_half_square(v):
        return jnp.sum(v**2) / 2

    compute_half_square.defvjp(
        lambda v: (compute_half_square(v), v),
        lambda v, cotangent: (cotangent * backward_identity(v),),
    )
    return lambda x, y, row: compute_half_square(y - x - row)


TWICE_DIFFERENTIABLE = build_loss(lambda v: v)
ONCE_DIFFERENTIABLE = build_loss(
    lambda v: jax.pure_callback(np.asarray, v, v, vmap_method="expand_dims")
)


def build_stepper(name, lower=TWICE_DIFFERENTIABLE, data=SHARDS, **options):
    problem = dsbo.Problem(
        ONCE_DIFFERENTIABLE, lower, np.zeros(2), np.zeros(2), data, data, **options
    )
    return dsbo.Stepper(problem, dsbo.networks.ring(2), build_solver(name), key=jax.random.key(0))


def trace_step(stepper):
    """Return the names of the primitives in a step of `stepper`."""
    jaxpr = jax.make_jaxpr(stepper.step)(jax.eval_shape(stepper.init))
    return {equation.primitive.name for equation in walk_equations(jaxpr.eqns)}


def expect_error_if(condition, pattern):
    return pytest.raises(ValueError, match=pattern) if condition else contextlib.nullcontext()


def test_table_lists_every_solver_and_part():
    bases = dsbo.Solver, dsbo.directions.Direction, dsbo.hypergradients.Hypergradient
    expected = {
        name
        for module in (dsbo.solvers, dsbo.directions, dsbo.hypergradients)
        for name in module.__all__
        if isinstance(value := getattr(module, name), type)
        and issubclass(value, bases)
        and value not in (*bases, dsbo.Composed, dsbo.Alternating)
    }
    assert set(REQUIREMENTS) == expected


@pytest.mark.parametrize("name", REQUIREMENTS)
def test_solver_has_documented_requirements(name):
    derivative_order, accepts_lower_prox, accepts_stream = REQUIREMENTS[name]
    with expect_error_if(derivative_order == "Second", "do not support JVP"):
        trace_step(build_stepper(name, ONCE_DIFFERENTIABLE))
    with expect_error_if(accepts_lower_prox == "No", "lower_prox"):
        build_stepper(name, lower_prox=dsbo.prox.L1(0.1))
    with expect_error_if(accepts_stream == "No", "needs Shards"):
        build_stepper(name, data=STREAM)


@pytest.mark.parametrize("name", ["SelfTuning", "DSBO", "DenseDSBO", "Unrolled"])
def test_second_derivatives_of_custom_vjp_use_reverse_mode(name):
    # Forward mode on a custom_vjp leaves this primitive, which fails only during compilation.
    assert "custom_lin" not in trace_step(build_stepper(name))
