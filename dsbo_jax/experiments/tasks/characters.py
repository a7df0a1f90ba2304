"""Sampling few-shot tasks from Omniglot's characters, and a small network to classify them."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ...bilevel.data import Stream

IMAGE_SIZE, WAYS, QUERY_COUNT = 24, 5, 3
_CHANNELS = 1, 16, 32, 32
_AXES = "NHWC", "HWIO", "NHWC"
# The norm of a feature vector, which bounds the confidence of a ridge-penalized head.
_FEATURE_NORM = 3.0

Drawings = Float[Any, "characters drawings side side"]


class ConvNet(eqx.Module):
    """Three blocks of a 3 by 3 convolution, max pooling, batch normalization and a ReLU.

    It normalizes by the statistics of its input batch, also at test time, as MAML's network does.
    """

    kernels: list[Array]
    gains: list[Array]
    biases: list[Array]

    def __init__(self, key: PRNGKeyArray):
        sizes = zip(jax.random.split(key, 3), _CHANNELS, _CHANNELS[1:], strict=False)
        self.kernels = [jax.random.normal(k, (3, 3, a, b)) / (9 * a) ** 0.5 for k, a, b in sizes]
        self.gains = [jnp.ones((1, 1, 1, size)) for size in _CHANNELS[1:]]
        self.biases = [jnp.zeros((1, 1, 1, size)) for size in _CHANNELS[1:]]

    def __call__(self, images: Float[Array, "rows side side"]) -> Float[Array, "rows features"]:
        h = images[..., None]
        for kernel, gain, bias in zip(self.kernels, self.gains, self.biases, strict=True):
            h = jax.lax.conv_general_dilated(h, kernel, (1, 1), "SAME", dimension_numbers=_AXES)
            h = jax.nn.standardize(_apply_max_pooling(h), axis=(0, 1, 2))
            h = jax.nn.relu(gain * h + bias)
        h = h.reshape(len(h), -1)
        h -= h.mean(axis=0, keepdims=True)
        return _FEATURE_NORM * h * jax.lax.rsqrt(jnp.sum(h**2, axis=1, keepdims=True) + 1e-6)


def _apply_max_pooling(h: Array) -> Array:
    h = h.reshape(len(h), h.shape[1] // 2, 2, h.shape[2] // 2, 2, -1)
    h = jnp.maximum(h[:, :, 0], h[:, :, 1])
    return jnp.maximum(h[:, :, :, 0], h[:, :, :, 1])


def build_task_stream(drawings: Drawings, spans: Int[Any, "agents choices 2"]) -> Stream:
    """Return a stream of augmented tasks, each from one of its agent's `spans` of `drawings`."""
    return Stream(Partial(_sample_augmented_task, jnp.asarray(drawings)), np.asarray(spans))


def sample_task(drawings: Drawings, key: PRNGKeyArray, span: Int[Array, "2"]) -> Any:
    """Sample five characters of `span`, (offset, count), each with 1 support and 3 queries."""
    character_key, drawing_key = jax.random.split(key)
    is_in_span = jnp.arange(len(drawings)) < span[1]
    priorities = jax.random.uniform(character_key, is_in_span.shape) + is_in_span
    _, characters = jax.lax.top_k(priorities, WAYS)
    _, drawing_indices = jax.lax.top_k(
        jax.random.uniform(drawing_key, (WAYS, drawings.shape[1])), 1 + QUERY_COUNT
    )
    images, labels = drawings[span[0] + characters[:, None], drawing_indices], jnp.arange(WAYS)
    queries = images[:, 1:].reshape(-1, *images.shape[2:])
    return (images[:, 0], labels), (queries, jnp.repeat(labels, QUERY_COUNT))


def _sample_augmented_task(drawings: Drawings, key: PRNGKeyArray, spans: Array) -> Any:
    """Sample a task from one of `spans`, with one random rotation or reflection of all images."""
    keys = jax.random.split(key, 3)
    flips = jax.random.bernoulli(keys[0], shape=(3,))

    def augment_images(images: Array) -> Array:
        images = jnp.where(flips[0], images[:, ::-1], images)
        images = jnp.where(flips[1], images[:, :, ::-1], images)
        return jnp.where(flips[2], images.mT, images)

    rows = sample_task(drawings, keys[1], jax.random.choice(keys[2], spans))
    return tuple((augment_images(images), labels) for images, labels in rows)
