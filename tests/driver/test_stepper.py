"""`Stepper` gives the run of `solve`, one step at a time."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsbo_jax as dsbo
from tests.long_run import build_arguments
from tests.reference import KEY

ARGUMENTS = build_arguments()
QUADRATIC = dsbo.problems.quadratic(agents=5, noise=0.5).problem
RING = dsbo.networks.ring(5)


def scan_steps(stepper, state, step_count):
    return jax.lax.scan(lambda state, _: (stepper.step(state), None), state, length=step_count)[0]


def assert_same_solution(actual, expected):
    assert actual.state.step == expected.state.step
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5),
        *(eqx.filter((v.x, v.y, v.state.variables), eqx.is_array) for v in (actual, expected)),
    )
    assert list(actual.history) == list(expected.history)
    for name, column in actual.history.items():
        np.testing.assert_allclose(column, expected.history[name][-1:], rtol=1e-3, atol=1e-6)


def build_counting_problem():
    """Return a problem with a private x, and with a model state that counts the lower batches."""

    def lower(x, y, rows):
        return jnp.sum((y[0] - x[0] * rows.mean(0) - x[1]) ** 2), y[1] + 1

    def upper(x, y, _):
        return jnp.sum((y[0] - 1) ** 2)

    x0, y0 = (np.zeros(2), dsbo.Private(0.0)), (np.zeros(2), dsbo.ModelState(np.int32(0)))
    return dsbo.Problem(upper, lower, x0, y0, None, ARGUMENTS["problem"].lower_data, batched=True)


def test_python_loop_and_jitted_step_equal_solve():
    stepper = dsbo.Stepper(**ARGUMENTS)
    state, jitted_step = stepper.init(), jax.jit(stepper.step)
    assert_same_solution(stepper.get_solution(state), dsbo.solve(**ARGUMENTS, steps=0, every=9))
    for step in range(1, 121):
        state = (jitted_step if step % 2 else stepper.step)(state)
        if step in (1, 4, 5, 104, 120):
            expected = dsbo.solve(**ARGUMENTS, steps=step, every=9)
            assert_same_solution(stepper.get_solution(state), expected)
    assert state.step == 120


@pytest.mark.parametrize(
    "changes",
    [
        {"problem": QUADRATIC, "network": dsbo.networks.dropping_out(RING, 0.3, 4)},
        {"problem": build_counting_problem(), "metrics": None},
        {"mesh": dsbo.device_mesh(min(2, jax.device_count()))},
    ],
    ids=["stream-and-dropouts", "model-state", "mesh"],
)
def test_scan_equals_solve(changes):
    stepper = dsbo.Stepper(**ARGUMENTS | changes)
    state = jax.jit(scan_steps, static_argnums=2)(stepper, stepper.init(), 130)
    assert_same_solution(stepper.get_solution(state), dsbo.solve(**ARGUMENTS | changes, steps=130))


def test_accelerator_step_has_no_branch(monkeypatch):
    expected = dsbo.solve(**ARGUMENTS, steps=20, every=9)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    stepper = dsbo.Stepper(**ARGUMENTS)
    lowered = jax.jit(lambda state: scan_steps(stepper, state, 20)).lower(state := stepper.init())
    assert "stablehlo.case" not in lowered.as_text()
    assert_same_solution(stepper.get_solution(lowered.compile()(state)), expected)


def test_default_solver_converges():
    stepper = dsbo.Stepper(ARGUMENTS["problem"], RING, key=KEY)
    state = stepper.init()
    assert stepper.get_solution(state).converged is False
    while not (solution := stepper.get_solution(state := stepper.step(state))).converged:
        assert state.step < 200
    np.testing.assert_allclose(solution.x, 1, rtol=1e-2)


def test_state_moves_between_stepper_and_solve():
    stepper = dsbo.Stepper(**ARGUMENTS)
    state = stepper.init(dsbo.solve(**ARGUMENTS, steps=7, every=9).state)
    middle = stepper.get_solution(stepper.step(state))
    assert_same_solution(middle, dsbo.solve(**ARGUMENTS, steps=8, every=9))
    actual = dsbo.solve(**ARGUMENTS, steps=30, every=9, state=middle.state)
    np.testing.assert_allclose(actual.x, dsbo.solve(**ARGUMENTS, steps=30, every=9).x, rtol=1e-5)


def test_step_is_pure():
    stepper = dsbo.Stepper(**ARGUMENTS)
    state = stepper.init()
    jax.tree.map(np.testing.assert_array_equal, stepper.step(state), stepper.step(state))
    assert stepper.get_solution(state).state.step == 0


def test_stepper_supports_vmap_and_grad():
    def compute_loss(lower_step):
        stepper = dsbo.Stepper(**ARGUMENTS | {"solver": dsbo.DSBO(0.05, lower_step)})
        solution = stepper.get_solution(scan_steps(stepper, stepper.init(), 60))
        return solution.y.sum(), solution.diverged

    lower_steps = jnp.array([0.099, 0.1, 0.101, 9.0])
    (values, diverged), gradients = jax.jit(
        jax.vmap(jax.value_and_grad(compute_loss, has_aux=True))
    )(lower_steps)
    assert diverged.tolist() == np.isnan(values).tolist() == [False, False, False, True]
    assert gradients[1] == pytest.approx(float(values[2] - values[0]) / 0.002, rel=2e-2)


def test_get_solution_raises_after_finite_divergence():
    stepper = dsbo.Stepper(
        **ARGUMENTS | {"solver": dsbo.DSBO(dsbo.schedules.PolynomialDecay(0.05), 3.0)}
    )
    state = stepper.init()
    for _ in range(40):
        state = stepper.step(state)
    with pytest.raises(dsbo.DivergenceError, match=r"by step 40: [xyzm] grew to"):
        stepper.get_solution(state)


def test_step_rejects_state_of_solution():
    with pytest.raises(ValueError, match=r"state must be an instance of StepperState.*\.init"):
        dsbo.Stepper(**ARGUMENTS).step(dsbo.solve(**ARGUMENTS, steps=0, every=9).state)


def test_vmap_over_states_keeps_the_branch_that_draws_a_block():
    stepper = dsbo.Stepper(**ARGUMENTS)
    states = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), stepper.init())
    assert "cond[" in str(jax.make_jaxpr(jax.vmap(stepper.step))(states))
