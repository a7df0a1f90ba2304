"""Data mixtures: learning the proportion in which each domain enters a model's training loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..bilevel.data import Source, Stream
from ..bilevel.data.validation import validate_arrays
from ..bilevel.problem import Problem
from ..common.checks import wrap_as_pytree

RowLoss = Callable[[PyTree, PyTree], Array]

# The fraction of rows whose domain is drawn uniformly, so that a low weight keeps a hypergradient.
_EXPLORATION = 0.2


def mixture(
    loss: RowLoss,
    model: PyTree,
    training: Sequence[Mapping[str, PyTree]],
    target: Source,
    *,
    batch_size: int = 8,
    weights: Mapping[str, float] | None = None,
) -> Problem:
    """Weight the domains of the training rows so that a model y minimizes its loss on `target`.

        g = sum over domains d of softmax(x)_d (mean of loss(y, row) over all agents' rows of d)
        f = loss(y, target row)

    x has one logit per domain, in the sorted order of their names. softmax(x) holds the mixture's
    proportions, whatever the sizes of the domains and their partition among the agents.

    An agent samples a domain in proportion to its current weight and to the fraction of it that the
    agent holds. The loss on a fixed sample therefore has jumps in x: use `Alternating`.

    Args:
        loss: `loss(y, row)` returns the scalar loss on one row, such as a sequence of tokens.
        model: The initial y.
        training: For each agent, its rows by the name of their domain, as pytrees of arrays with
            rows on the leading axis. An agent may lack any domain.
        target: The rows for which the mixture is optimized, such as `Shards`.
        batch_size: The number of training rows that an agent draws for each batch.
        weights: The initial weight of each domain, up to a common factor. The default is uniform.
    """
    if not isinstance(training, Sequence) or not all(isinstance(v, Mapping) for v in training):
        raise ValueError(
            "training must be a list with a dict from domain names to rows for each agent, but is "
            f"{training!r:.40}."
        )
    names = sorted({name for domains in training for name in domains})
    if len(names) < 2:
        raise ValueError(f"A mixture needs at least two domains, but training has {names}.")
    weights = dict.fromkeys(names, 1.0) if weights is None else weights
    if sorted(weights) != names or not all(0 < weight < np.inf for weight in weights.values()):
        raise ValueError(f"weights must map each of {names} to a positive number, not {weights}.")
    logits = np.log([weights[name] for name in names])
    loss = wrap_as_pytree(loss, "loss")
    upper, lower = Partial(_compute_upper_loss, loss), Partial(_compute_lower_loss, loss)
    stream = Stream(_sample_candidates, _stack_domains(training, names), batch_size)
    return Problem(upper, lower, logits - logits.mean(), model, target, stream)


def _stack_domains(training: Sequence[Mapping[str, PyTree]], names: list[str]) -> tuple[Any, ...]:
    """Return each agent's padded rows, and its row count and rate for each domain.

    A rate is the agent's row count divided by the mean of all agents' counts for that domain.
    """
    counts = np.zeros((len(training), len(names)), np.int32)
    shards: list[list[PyTree]] = []
    signatures: dict[str, str] = {}
    for agent, domains in enumerate(training):
        shards.append(shard := [])
        for name in sorted(domains):
            label = f"training[{agent}][{name!r}]"
            rows, counts[agent, names.index(name)] = validate_arrays(domains[name], label)
            signatures.setdefault(str(jax.tree.map(lambda leaf: leaf.shape[1:], rows)), label)
            shard.append(rows)
    if len(signatures) > 1:
        actual = " and ".join(f"{shapes} in {label}" for shapes, label in signatures.items())
        raise ValueError(f"All rows must have the same shapes, but they have {actual}.")
    if not counts.sum(axis=1).all():
        raise ValueError(f"training[{counts.sum(axis=1).argmin()}] has no rows. Remove that agent.")
    if not counts.sum(axis=0).all():
        raise ValueError(f"The domain {names[counts.sum(axis=0).argmin()]!r} has no rows.")

    def pad_rows(*leaves: np.ndarray) -> np.ndarray:
        return np.resize(np.concatenate(leaves), (counts.sum(axis=1).max(), *leaves[0].shape[1:]))

    padded = [jax.tree.map(pad_rows, *shard) for shard in shards]
    rates = len(training) * counts / counts.sum(axis=0)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *padded), counts, rates


def _sample_candidates(key: PRNGKeyArray, params: tuple[Any, ...]) -> tuple[PyTree, Array, Array]:
    """Return a row of each domain, the agent's rates, and the noise that selects one of the rows.

    The selection depends on x, which only the loss receives.
    """
    (rows, counts, rates), (row_key, domain_key) = params, jax.random.split(key)
    indices = jnp.cumsum(counts) - 1 - jax.random.randint(row_key, counts.shape, 0, counts)
    candidates = jax.tree.map(lambda leaf: leaf[indices], rows)
    return candidates, rates, jax.random.gumbel(domain_key, counts.shape)


def _compute_upper_loss(loss: RowLoss, x: Array, y: PyTree, row: PyTree) -> Array:
    return loss(y, row)


def _compute_lower_loss(loss: RowLoss, x: Array, y: PyTree, sample: tuple[Any, ...]) -> Array:
    """Return an importance-sampled estimate of g, whose derivatives are unbiased too."""
    (candidates, rates, gumbel_noise), weights = sample, jax.nn.softmax(x)
    proposal = jax.lax.stop_gradient((1 - _EXPLORATION) * weights + _EXPLORATION / len(x))
    domain = jnp.argmax(jnp.log(rates * proposal) + gumbel_noise)
    importance_weight = weights[domain] / proposal[domain] * jnp.sum(rates * proposal)
    return importance_weight * loss(y, jax.tree.map(lambda leaf: leaf[domain], candidates))
