"""The problems with a classifier as y."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsbo_jax as dsbo
from dsbo_jax import Shards, problems
from tests.reference import KEY


def test_problems_validate_labels_and_body():
    rows = Shards.split((np.ones((120, 6)), np.arange(120) % 3), 2)
    with pytest.raises(ValueError, match="from 0 to 1, but those of training range from 0 to 2"):
        problems.cleaning(rows, rows, classes=2)
    with pytest.raises(ValueError, match="must return a vector"):
        problems.representation(lambda row: row.sum(), rows, rows, classes=3)


def test_loss_tuning_matches_its_formulas():
    features, x = np.array([[1.0, -2]] * 2), problems.ClassLoss(*np.array([[0.0, 1], [2, 0]]))
    shards = Shards([(features, np.arange(2))])
    problem = problems.loss_tuning(shards, shards, [3, 1], ridge=0.1, prior_weight=0.2)
    y, row = problems.Linear(np.eye(2), np.zeros(2)), (features[0], 1)
    assert problem.lower(x, y, row) == pytest.approx(np.e * np.log1p(np.e**5) + 0.1, rel=1e-5)
    assert problem.upper(x, y, row) == pytest.approx(2 * np.log1p(np.e**3) + 0.5, rel=1e-5)


class LinearBody(eqx.Module):
    weights: jax.Array

    def __call__(self, rows):
        return rows @ self.weights


def test_few_shot_learns_features_with_fewer_tasks_than_weights():
    """The classes differ in 2 of 60 inputs, and the others are noise."""

    def sample_task(key, _):
        centers = 3 * jax.random.normal(key, (1, 2, 60)) * (np.arange(60) < 2)[None, None]
        rows = centers + jax.random.normal(jax.random.fold_in(key, 1), (4, 2, 60))
        return (rows[0], jnp.arange(2)), (rows[1:].reshape(6, 60), jnp.tile(jnp.arange(2), 3))

    body = LinearBody(0.1 * jax.random.normal(KEY, (60, 4)))
    problem = problems.few_shot(body, dsbo.Stream(sample_task, np.zeros(4)), 2)
    with pytest.warns(dsbo.ConvergenceWarning):
        solution = dsbo.solve(problem, dsbo.networks.ring(4), steps=250, key=KEY)
    norms = np.linalg.norm(solution.x.weights, axis=1)
    assert norms[:2].min() > 3 * norms[2:].max()


def test_cleaning_weights_the_loss_of_a_model():
    nnx = pytest.importorskip("flax.nnx")
    features, rngs = np.array([[1.0, -2]] * 2, np.float32), nnx.Rngs(0)
    shards, model = Shards([(features, np.arange(2))]), nnx.Linear(2, 3, rngs=rngs)
    problem = problems.cleaning(shards, shards, 3, model=model)
    logits = features[0] @ np.asarray(model.kernel[...])
    expected = (np.log(np.exp(logits).sum()) - logits[2]) / (1 + np.e)
    sample = (features[0], 2), 1
    assert problem.lower(np.array([5.0, -1]), problem.y0, sample) == pytest.approx(expected, 1e-5)
    with pytest.raises(ValueError, match="must return 2 logits"):
        problems.cleaning(shards, shards, 2, model=model)
    with pytest.raises(ValueError, match="only to the linear classifier"):
        problems.cleaning(shards, shards, 3, model=model, ridge=0.1)
