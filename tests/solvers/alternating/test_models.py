"""`Alternating` on users' models and optimizers: pytrees, precision, kernels, memory and errors."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dsbo_jax as dsbo
from dsbo_jax import hypergradients
from dsbo_jax.bilevel.data import loaders
from dsbo_jax.driver import plan
from tests.reference import KEY, assert_identical

AGENTS = 4
RING = dsbo.networks.ring(AGENTS)
ADAM = optax.adam(0.02)
FEATURES = np.random.default_rng(0).normal(size=(AGENTS, 32, 3)).astype("f4")
SHARDS = dsbo.Shards.stacked((FEATURES, np.sin(FEATURES[..., 0])), 8)


def build_problem(predict, y0):
    def compute_error(x, y, batch):
        return jnp.mean((predict(y, batch[0]) - batch[1]) ** 2)

    def compute_weighted_error(x, y, batch):
        return jnp.mean(jax.nn.sigmoid(batch[0] @ x) * (predict(y, batch[0]) - batch[1]) ** 2)

    arguments = np.zeros(3), y0, SHARDS, SHARDS
    return dsbo.Problem(compute_error, compute_weighted_error, *arguments, batched=True)


def run_solver(problem, solver, steps=10, network=RING, **options):
    return dsbo.solve(problem, network, solver, steps=steps, every=10, key=KEY, **options)


def predict_with_tanh(y, features):
    return jnp.tanh(features @ y["hidden"]) @ y["head"]


WEIGHTS = {"hidden": np.float32(FEATURES[0, :4].T), "head": np.full(4, 0.3, "f4")}
PROBLEM = build_problem(predict_with_tanh, WEIGHTS)


def build_masked_optimizer(decay=0.5):
    schedule = optax.warmup_cosine_decay_schedule(0, 0.05, 3, 20)
    adamw = optax.adamw(schedule, weight_decay=decay, mask={"hidden": True, "head": False})
    return optax.chain(optax.clip_by_global_norm(0.1), adamw)


def test_one_agent_with_fixed_x_equals_a_plain_optax_loop():
    def compute_loss(x, y, _):
        return jnp.mean((predict_with_tanh(y, FEATURES[0]) - x) ** 2)

    optimizer, expected = build_masked_optimizer(), WEIGHTS
    state = optimizer.init(expected)

    @jax.jit
    def take_step(y, state):
        updates, state = optimizer.update(jax.grad(compute_loss, 1)(1.0, y, None), state, y)
        return optax.apply_updates(y, updates), state

    for _ in range(10):
        expected, state = take_step(expected, state)
    problem = dsbo.Problem(compute_loss, compute_loss, 1.0, WEIGHTS)
    solver = dsbo.Alternating(ADAM, optimizer, lower_steps=10**12)
    sol = run_solver(problem, solver, network=dsbo.networks.complete(1))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), sol.y, expected)


def test_checkpoint_resumes_on_a_mesh_and_rejects_another_lower_optimizer(tmp_path):
    solver = dsbo.Alternating(ADAM, build_masked_optimizer(), local_steps=2)
    expected = run_solver(PROBLEM, solver, 20)
    run_solver(PROBLEM, solver, 7, checkpoint=tmp_path)
    resumed = run_solver(PROBLEM, solver, 20, checkpoint=tmp_path, mesh=dsbo.device_mesh())
    np.testing.assert_allclose(resumed.x, expected.x, rtol=1e-3)
    np.testing.assert_allclose(resumed.y["hidden"], expected.y["hidden"], rtol=1e-3)
    other = dsbo.Alternating(ADAM, build_masked_optimizer(0.1), local_steps=2)
    with pytest.raises(ValueError, match="the solver's lower_optimizer"):
        run_solver(PROBLEM, other, 30, checkpoint=tmp_path)


def test_nnx_model_trains_with_batch_statistics_and_dropout_in_microbatches():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.BatchNorm(3, momentum=0.9, rngs=rngs),
        nnx.Linear(3, 8, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.relu,
        nnx.Linear(8, 1, rngs=rngs),
    )
    problem = build_problem(lambda y, features: y(features + 5)[:, 0], model)
    part = hypergradients.Unrolled(2, batch_fraction=0.5)
    solver = dsbo.Alternating(ADAM, ADAM, hypergradient=part, microbatch_count=2)
    sol = run_solver(problem, solver, 100)
    sol.y.eval()
    assert np.mean((sol.y(FEATURES[0] + 5)[:, 0] - np.sin(FEATURES[0, :, 0])) ** 2) < 0.15
    np.testing.assert_allclose(sol.y.layers[0].mean[...], 5, atol=0.3)
    # Each step of x reads half an upper batch and two half lower batches.
    assert sol.history["samples"][-1] == AGENTS * (100 * 8 + 20 * 3 * 4)


def test_statistics_are_sent_only_when_the_upper_loss_reads_them():
    def compute_error(x, y, batch, is_training):
        y.train() if is_training else y.eval()
        return x * jnp.mean(y(batch[0]) ** 2)

    losses = (functools.partial(compute_error, is_training=v) for v in (False, True))
    model = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    problem = dsbo.Problem(*losses, 1.0, model, SHARDS, SHARDS, batched=True)
    solver = dsbo.Alternating(ADAM, ADAM, lower_steps=10, local_steps=10, microbatch_count=3)
    history = run_solver(problem, solver, 20).history
    # Each period has five gossip rounds and one exact mean.
    assert history["rounds"][-1] == 2 * (5 + RING.tree.cost.rounds)
    assert np.isnan(history["lower_batch_loss"][0])
    assert history["lower_batch_loss"][1] > 0


def test_uneven_microbatches_of_a_loader_give_the_whole_batch_result(monkeypatch):
    def run_on_loader(microbatch_count):
        data = dsbo.Loaders.split([(FEATURES[0], np.sin(FEATURES[0, :, 0]))], AGENTS, 7)
        arguments = PROBLEM.upper, PROBLEM.lower, np.zeros(3), WEIGHTS, SHARDS, data
        optimizers = optax.sgd(1.0), optax.adam(0.02, mu_dtype=jnp.bfloat16)
        options = {
            "hypergradient": hypergradients.Unrolled(4),
            "microbatch_count": microbatch_count,
        }
        solver = dsbo.Alternating(*optimizers, **options)
        return run_solver(dsbo.Problem(*arguments, batched=True), solver, 5)

    expected = run_on_loader(1)
    # The backward pass must get the rows of the forward pass, however large a batch is.
    monkeypatch.setattr(loaders, "_STEP_CACHE_BYTES", 0)
    np.testing.assert_allclose(run_on_loader(3).x, expected.x, rtol=2e-3)
    moment = optax.tree.get(expected.state.variables.lower_optimizer, "mu")
    assert moment["head"].dtype == jnp.bfloat16


def test_bfloat16_model_keeps_steps_below_its_rounding():
    model = eqx.nn.Linear(3, "scalar", use_bias=False, key=KEY)
    model = eqx.tree_at(lambda m: m.weight, model, jnp.ones((1, 3), jnp.bfloat16))
    problem = build_problem(lambda y, v: jax.vmap(y)(v.astype(jnp.bfloat16)), model)
    part = hypergradients.FiniteDifference(batch_fraction=0.25)
    sol = run_solver(problem, dsbo.Alternating(ADAM, optax.adam(1e-3), hypergradient=part), 100)
    assert sol.y.weight.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(sol.y.weight[0, 1:]), 0.9, atol=0.03)
    assert sol.history["samples"][-1] == AGENTS * (100 * 8 + 20 * 2 * 2)


@jax.custom_vjp
def apply_opaque_tanh(v):
    """A kernel like fused attention: it has a backward rule, but no other derivative."""
    return jax.pure_callback(np.tanh, v, v, vmap_method="broadcast_all")


def compute_opaque_cotangent(output, cotangent):
    arguments = cotangent, output, cotangent
    return (
        jax.pure_callback(lambda t, c: (1 - t**2) * c, *arguments, vmap_method="broadcast_all"),
    )


apply_opaque_tanh.defvjp(lambda v: (apply_opaque_tanh(v),) * 2, compute_opaque_cotangent)
OPAQUE_PROBLEM = build_problem(lambda y, v: apply_opaque_tanh(v @ y["hidden"]) @ y["head"], WEIGHTS)


def test_finite_difference_handles_a_kernel_without_second_derivative():
    optimizers = optax.sgd(1.0), ADAM
    checkpointed = build_problem(jax.checkpoint(predict_with_tanh), WEIGHTS)
    expected = run_solver(checkpointed, dsbo.Alternating(*optimizers)).x
    solver = dsbo.Alternating(*optimizers, hypergradient=hypergradients.FiniteDifference())
    np.testing.assert_allclose(run_solver(OPAQUE_PROBLEM, solver).x, expected, rtol=0.01)


@pytest.mark.parametrize(
    "part",
    [
        None,
        hypergradients.Neumann(2),
        hypergradients.ConjugateGradient(2),
        hypergradients.Unrolled(2),
    ],
)
def test_second_order_part_names_finite_difference(part):
    with pytest.raises(ValueError, match=r"hypergradients\.FiniteDifference\(\)"):
        run_solver(OPAQUE_PROBLEM, dsbo.Alternating(ADAM, ADAM, hypergradient=part))


def test_frozen_backbone_is_not_copied_for_each_agent():
    backbone = np.ones((3, 500, 500), "f4")

    def predict_with_backbone(y, features):
        hidden = features @ y["adapter"]
        for matrix in y["backbone"]:
            hidden = jnp.tanh(hidden @ matrix)
        return hidden[:, 0]

    y0 = {"adapter": np.zeros((3, 500), "f4"), "backbone": dsbo.Frozen(list(backbone))}
    problem = build_problem(predict_with_backbone, y0)
    stepper = dsbo.Stepper(problem, RING, dsbo.Alternating(ADAM, ADAM), key=KEY)
    state = stepper.init()
    step = eqx.filter_jit(dsbo.Stepper.step).lower(stepper, state).compile()
    memory = step.compiled.memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 1.6 * backbone.nbytes


def test_large_state_is_updated_in_place_and_stays_finite_after_a_failure(monkeypatch):
    def compute_loss(x, y, _):
        # The gradient of the root is NaN once y has passed 0.
        return jnp.sum(y["wide"] ** 2) * x + jnp.sqrt(y["small"])

    y0 = {"wide": np.ones(2**15, "f4"), "small": 0.21}
    problem = dsbo.Problem(compute_loss, compute_loss, 1.0, y0)
    solver = dsbo.Alternating(optax.sgd(1e-7), ADAM)
    expected = jax.jit(lambda: run_solver(problem, solver, 8).x)()
    monkeypatch.setattr(plan, "_LARGE_STATE_BYTES", 0)
    np.testing.assert_allclose(run_solver(problem, solver, 8).x, expected, rtol=1e-6)
    assert expected != 1
    with pytest.raises(dsbo.DivergenceError, match="lower_loss stopped being finite") as error:
        run_solver(problem, solver, 30)
    assert 9 <= error.value.solution.state.step <= 12
    assert all(np.isfinite(v).all() for v in jax.tree.leaves(error.value.solution.state.variables))


def test_stepper_equals_solve():
    solver = dsbo.Alternating(ADAM, ADAM, local_steps=2)
    stepper = dsbo.Stepper(PROBLEM, RING, solver, key=KEY)
    state = stepper.init()
    for _ in range(10):
        state = stepper.step(state)
    actual, expected = stepper.get_solution(state), run_solver(PROBLEM, solver)
    np.testing.assert_allclose(actual.x, expected.x, rtol=1e-4)
    assert_identical(actual.history["bits_sent"][-1], expected.history["bits_sent"][-1])


@pytest.mark.parametrize(
    ("optimizers", "options", "message"),
    [
        ((ADAM, optax.contrib.schedule_free_adamw()), {}, "lower_optimizer stores y"),
        ((optax.contrib.cocob(), ADAM), {}, "upper_optimizer stores x"),
        ((optax.contrib.dog(), ADAM), {}, "upper_optimizer increases its step size"),
        ((ADAM, optax.lbfgs()), {}, r"lower_optimizer\.update"),
        ((ADAM, ADAM), {"outer_optimizer": optax.lookahead(ADAM, 2, 0.5)}, "outer_optimizer"),
        ((ADAM, 0.1), {}, "lower_optimizer must be an optax"),
        ((ADAM, ADAM), {"lower_steps": 0}, "lower_steps must be at least 1"),
        ((ADAM, ADAM), {"hypergradient": hypergradients.Neumann}, "the class Neumann"),
        ((ADAM, ADAM), {"compressor": dsbo.compressors.TopK(0.5)}, "needs a fixed network"),
    ],
)
def test_unusable_setting_is_rejected_with_its_reason(optimizers, options, message):
    network = dsbo.networks.failing(RING, 0.1)
    with pytest.raises(ValueError, match=message):
        run_solver(PROBLEM, dsbo.Alternating(*optimizers, **options), network=network)


@pytest.mark.parametrize("fraction", [0, 1.5])
def test_batch_fraction_must_be_a_fraction(fraction):
    with pytest.raises(ValueError, match="batch_fraction must be positive and at most 1"):
        hypergradients.Neumann(2, batch_fraction=fraction)
