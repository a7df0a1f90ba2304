"""A byte-level transformer, which every compared implementation trains."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY_SIZE = 256
_MAX_HEAD_WIDTH = 64


def draw_matrices(**shapes: tuple[int, int]) -> dict[str, np.ndarray]:
    """Return a normal matrix of each shape, with variance 1 / row count, from the seed 0."""
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32) / math.sqrt(shape[0])
        for name, shape in shapes.items()
    }


def _apply_rms_norm(hidden: jax.Array) -> jax.Array:
    mean_square = jnp.square(hidden.astype(jnp.float32)).mean(-1, keepdims=True)
    return (hidden * jax.lax.rsqrt(mean_square + 1e-5)).astype(hidden.dtype)


class Transformer(NamedTuple):
    """A pre-norm decoder without biases. It casts its parameters to `compute_dtype`."""

    block_count: int
    width: int
    sequence_length: int
    attention: Literal["xla", "cudnn"] = "xla"
    compute_dtype: Any = jnp.float32

    @property
    def head_count(self) -> int:
        return max(1, self.width // _MAX_HEAD_WIDTH)

    def init_parameters(self, draw: Callable[..., Any] = draw_matrices) -> dict[str, Any]:
        """Return float32 parameters from `draw`. All blocks start from the same values."""
        width = self.width
        block = draw(
            attention_in=(width, 3 * width),
            attention_out=(width, width),
            mlp_in=(width, 4 * width),
            mlp_out=(4 * width, width),
        )
        embeddings = draw(
            tokens=(VOCABULARY_SIZE, width),
            positions=(self.sequence_length, width),
            output=(width, VOCABULARY_SIZE),
        )
        return embeddings | {"blocks": [dict(block) for _ in range(self.block_count)]}

    def compute_losses(self, parameters: Any, sequences: jax.Array) -> jax.Array:
        """Return the mean cross-entropy of each row of `sequence_length` + 1 tokens."""
        parameters = optax.tree.cast(parameters, self.compute_dtype)
        inputs, targets = sequences[:, :-1], sequences[:, 1:]
        hidden = parameters["tokens"][inputs] + parameters["positions"]
        for block in parameters["blocks"]:
            projections = _apply_rms_norm(hidden) @ block["attention_in"]
            heads = projections.reshape(*inputs.shape, 3 * self.head_count, -1)
            attended = jax.nn.dot_product_attention(
                *jnp.split(heads, 3, axis=2), is_causal=True, implementation=self.attention
            )
            hidden = hidden + attended.reshape(hidden.shape) @ block["attention_out"]
            activations = jax.nn.gelu(_apply_rms_norm(hidden) @ block["mlp_in"])
            hidden = hidden + activations @ block["mlp_out"]
        logits = _apply_rms_norm(hidden) @ parameters["output"]
        return compute_cross_entropy(logits, targets).mean(axis=1)


def compute_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Return the float32 loss for each of the integer `labels`."""
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    return -jnp.where(is_label, jax.nn.log_softmax(logits.astype(jnp.float32)), 0).sum(-1)
