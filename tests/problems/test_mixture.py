import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import sem

import dsbo_jax as dsbo
from dsbo_jax import problems
from tests.reference import KEY

ROWS = np.ones(3)


def compute_squared_error(y, row):
    return (y - row) ** 2


def build_problem(training, target_value=0.0, **options):
    target = dsbo.Shards([np.full(2, target_value)] * len(training))
    return problems.mixture(compute_squared_error, 0.0, training, target, **options)


@jax.jit
def sample_lower_losses(problem, x):
    """Return the lower loss and its gradient in x on each sample of a batch."""
    data = problem.lower_data
    samples = data.fetch(data.draw(KEY, data.agents)).samples
    compute_loss = jax.value_and_grad(problem.lower)
    return jax.vmap(jax.vmap(lambda sample: compute_loss(x, 0.0, sample)))(samples)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 4), min_size=5, max_size=5), st.integers(0, 1000))
def test_lower_loss_is_the_weighted_mean_of_the_domains(sizes, seed):
    # The first agent has the most rows, so all examples share one executable.
    counts, rng = (
        [[20, 1, 1], [1, *sizes[:2]], [*sizes[2:4], 1 + sizes[4]]],
        np.random.default_rng(seed),
    )
    training = [
        {d: rng.uniform(0, 3, n) for d, n in zip("cab", row, strict=True)} for row in counts
    ]
    x = rng.normal(size=3)
    results = sample_lower_losses(build_problem(training, batch_size=10_000), x)
    samples = np.dstack(results).reshape(-1, 4)
    means = [np.mean(np.concatenate([agent[name] for agent in training]) ** 2) for name in "abc"]
    expected = [value := softmax(x) @ means, *(softmax(x) * (means - value))]
    np.testing.assert_array_less(abs(samples.mean(axis=0) - expected), 4 * sem(samples))


def test_weights_are_proportions_with_unequal_and_disjoint_domains():
    """y*(x) is the weighted mean of the domains' values 0 and 1, and the target's value is 0.3."""
    training = [{"large": np.zeros(900)}, {"large": np.zeros(100)}, {"small": np.ones(5)}]
    problem = build_problem(training, 0.3, weights={"large": 1000, "small": 5})
    assert softmax(problem.x0) == pytest.approx([1000 / 1005, 5 / 1005])
    solver = dsbo.Alternating(
        *(optax.adam(optax.cosine_decay_schedule(0.1, n)) for n in (600, 3000))
    )
    solution = dsbo.solve(problem, dsbo.networks.ring(3), solver, steps=3000, key=KEY)
    assert softmax(solution.x) == pytest.approx([0.7, 0.3], abs=0.01)
    assert solution.y == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(
    ("training", "weights", "cause"),
    [
        ({"a": ROWS, "b": ROWS}, None, "must be a list with a dict"),
        ([{"a": ROWS}], None, "at least two domains"),
        ([{"a": ROWS, "b": ROWS}, {}], None, r"training\[1\] has no rows"),
        ([{"a": ROWS, "b": ROWS[:0]}], None, "'b' has no rows"),
        ([{"a": ROWS}, {"b": np.ones((3, 2))}], None, r"\(2,\) in training\[1\]\['b'\]"),
        ([{"a": ROWS, "b": ROWS * np.nan}], None, r"training\[0\]\['b'\]"),
        ([{"a": ROWS, "b": ROWS}], {"a": 1}, "weights must map"),
        ([{"a": ROWS, "b": ROWS}], {"a": 1, "b": 0}, "positive"),
    ],
)
def test_invalid_arguments_are_rejected(training, weights, cause):
    with pytest.raises(ValueError, match=cause):
        build_problem(training, weights=weights)
