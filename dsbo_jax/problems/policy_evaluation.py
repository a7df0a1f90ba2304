"""Policy evaluation on a shared Markov chain, with a separate reward for each agent."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..bilevel.data import Shards, Stream
from ..bilevel.problem import Problem
from ..common.checks import validate_integer, validate_scalar
from .solved import Solved

Transitions = tuple[Float[Array, "states features"], Float[Array, " states"]]


def policy_evaluation(
    transitions: Float[ArrayLike, "states states"],
    features: Float[ArrayLike, "states features"],
    rewards: Float[ArrayLike, "agents states *next_states"],
    *,
    discount: float = 0.95,
    ridge: float = 1.0,
    noise: float = 1.0,
    batch_size: int | None = 1,
) -> Solved:
    """Fit the value phi_s.x of each state s to the Bellman equation of the agents' mean reward.

        g = sum_s (y_s - r_k(s, s') - discount phi_s'.x)^2 / 2
        f = mean_s (phi_s.x - y_s)^2 / 2 + ridge |x|^2 / 2

    One sample is a transition s -> s' from every state, with its reward. x and y start at 0.

    Args:
        transitions: The transition probabilities, with a row for each source state.
        features: phi, a row for each state.
        rewards: Each agent's mean reward for each transition, or for each state.
        discount: The discount factor, at most 1.
        ridge: The weight of the penalty on x.
        noise: The standard deviation of the normal noise on an observed reward.
        batch_size: The samples per batch. None uses exact expectations instead of a `Stream`.
    """
    chain, phi, mean_rewards = _validate_chain(transitions, features, rewards)
    discount = validate_scalar(discount, "discount", max_value=1)
    ridge = validate_scalar(ridge, "ridge")
    (agents, states, _), feature_count = mean_rewards.shape, phi.shape[1]
    state_rewards = np.sum(chain * mean_rewards, axis=2)

    design = phi - discount * chain @ phi
    normal_matrix = design.T @ design / states + ridge * np.eye(feature_count)
    x = np.linalg.lstsq(normal_matrix, design.T @ state_rewards.mean(axis=0) / states)[0]

    data: Shards | Stream
    if batch_size is None:
        next_features = np.broadcast_to(chain @ phi, (agents, 1, states, feature_count))
        data = Shards.stacked((next_features, state_rewards[:, None]), batch_size=None)
    else:
        cdf, noise = chain.cumsum(axis=1), validate_scalar(noise, "noise")
        sampler = Partial(_sample_transitions, cdf / cdf[:, -1:], phi, noise)
        data = Stream(sampler, mean_rewards, batch_size)
    losses = Partial(_compute_upper_loss, phi, ridge), Partial(_compute_lower_loss, discount)
    problem = Problem(*losses, np.zeros(feature_count), np.zeros(states), lower_data=data)
    return Solved(problem, x, state_rewards.mean(axis=0) + discount * chain @ phi @ x)


def random_chain(
    agents: int, states: int = 100, features: int = 5, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw the paper's uniform transitions, features and rewards for `policy_evaluation`.

    The chain and the features depend on `states`, `features` and `seed`, but not on `agents`.
    """
    rng, states = np.random.default_rng(seed), validate_integer(states, "states")
    weights = rng.uniform(size=(states, states))
    phi = rng.uniform(size=(states, validate_integer(features, "features")))
    rewards = rng.uniform(size=(validate_integer(agents, "agents"), states, states))
    return weights / weights.sum(axis=1, keepdims=True), phi, rewards


def _compute_upper_loss(phi: Array, ridge: Array, x: Array, y: Array, _: None) -> Array:
    values = jnp.dot(phi, x, precision="highest")
    return jnp.mean((values - y) ** 2) / 2 + ridge * jnp.sum(x**2) / 2


def _compute_lower_loss(discount: Array, x: Array, y: Array, sample: Transitions) -> Array:
    next_phi, rewards = sample
    return jnp.sum((y - rewards - discount * jnp.dot(next_phi, x, precision="highest")) ** 2) / 2


def _sample_transitions(
    cdf: Array, phi: Array, noise: Array, key: PRNGKeyArray, mean_rewards: Array
) -> Transitions:
    """Sample a transition from every state by inverting its row of `cdf`."""
    states, (transition_key, noise_key) = len(phi), jax.random.split(key)
    invert_cdf = jax.vmap(lambda row, u: jnp.searchsorted(row, u, "right", method="scan_unrolled"))
    next_states = invert_cdf(cdf, jax.random.uniform(transition_key, (states,)))
    rewards = mean_rewards[jnp.arange(states), next_states]
    return phi[next_states], rewards + noise * jax.random.normal(noise_key, (states,))


def _validate_chain(*arrays: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the transitions, features and rewards in float64, with a reward per transition."""
    chain, phi, rewards = (np.asarray(array, dtype=np.float64) for array in arrays)
    states = len(phi) if phi.ndim == 2 else -1
    if chain.shape != (states, states) or rewards.shape[1:] not in [(states,), (states, states)]:
        raise ValueError(
            "transitions must be (states, states), features (states, features), and rewards "
            "(agents, states) or (agents, states, states), but their shapes are "
            f"{chain.shape}, {phi.shape} and {rewards.shape}."
        )
    for name, array in (("transitions", chain), ("features", phi), ("rewards", rewards)):
        if not np.isfinite(array).all():
            raise ValueError(f"{name} contains NaN or infinity. Pass finite numbers.")
    if (invalid := (chain < 0).any(axis=1) | (abs(chain.sum(axis=1) - 1) > 1e-6)).any():
        raise ValueError(
            f"Row {invalid.argmax()} of transitions sums to {chain[invalid][0].sum():g}, and its "
            f"minimum is {chain[invalid][0].min():g}. Each row must be a probability distribution."
        )
    rewards = rewards.reshape(len(rewards), len(chain), -1)
    return chain, phi, np.broadcast_to(rewards, (len(rewards), *chain.shape))
