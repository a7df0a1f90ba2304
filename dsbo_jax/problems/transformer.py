"""A causal language model with the architecture of GPT-2, and LoRA adapters for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..bilevel.variables import Frozen, strip_markers
from ..common.checks import validate_integer

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
LINEAR_LAYERS = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
# A model with at most this many blocks is unrolled, which is faster on a CPU.
_MAX_UNROLLED_BLOCKS = 2
# A model with more blocks than this recomputes their activations in the backward pass.
_MAX_STORED_BLOCKS = 6


class Config(NamedTuple):
    """The entries of a GPT-2 config.json that affect the logits, with their defaults."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def list_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each parameter. Names with "h." are stacked over the blocks."""
        width, inner = self.n_embd, self.n_inner or 4 * self.n_embd
        sizes = (width, 3 * width), (width, width), (width, inner), (inner, width)
        layers = dict(zip(LINEAR_LAYERS, sizes, strict=True)) | {"ln_1": (width,), "ln_2": (width,)}
        return {
            "wte.weight": (self.vocab_size, width),
            "wpe.weight": (self.n_positions, width),
            **{f"h.{name}.weight": (self.n_layer, *shape) for name, shape in layers.items()},
            **{f"h.{name}.bias": (self.n_layer, shape[-1]) for name, shape in layers.items()},
            **dict.fromkeys(("ln_f.weight", "ln_f.bias"), (width,)),
            **({} if self.tie_word_embeddings else {"lm_head.weight": (self.vocab_size, width)}),
        }


class Transformer(eqx.Module):
    """A GPT-2 model without dropout. Calling it on one sequence of tokens returns their logits.

    Get one from `Transformer.create` or `load_gpt2`.

    Attributes:
        parameters: The arrays by their GPT-2 names, with those of the blocks stacked.
        config: The architecture, with the names of GPT-2's config.json.
        adapters: LoRA's matrices (A, B) for each linear layer, whose weight becomes W + A B.
        source: The hub name or directory of a pretrained model.
    """

    parameters: Any
    config: Config = eqx.field(static=True)
    adapters: dict[str, tuple[Array, Array]] = eqx.field(default_factory=dict)
    source: str | None = eqx.field(static=True, default=None)

    @classmethod
    def create(
        cls,
        key: PRNGKeyArray,
        *,
        context_length: int = 64,
        width: int = 64,
        layer_count: int = 2,
        head_count: int = 2,
    ) -> Self:
        """Return a randomly initialized model whose tokens are the 256 bytes."""
        config = Config(
            vocab_size=256,
            n_positions=validate_integer(context_length, "context_length"),
            n_embd=validate_integer(width, "width"),
            n_layer=validate_integer(layer_count, "layer_count"),
            n_head=validate_integer(head_count, "head_count"),
            activation_function="relu",
        )
        if width % head_count:
            raise ValueError(f"width={width} must be a multiple of head_count={head_count}.")
        rng = _create_generator(key)

        def initialize_array(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name.endswith("bias") or "ln_" in name:
                return np.full(shape, name.endswith("weight"), np.float32)
            return np.float32(0.5 * width**-0.5) * rng.standard_normal(shape, np.float32)

        shapes = config.list_shapes()
        return cls(jax.device_put({k: initialize_array(k, v) for k, v in shapes.items()}), config)

    def add_lora(self, key: PRNGKeyArray, rank: int = 8) -> Self:
        """Return a copy with `Frozen` parameters, and adapters of that `rank` whose B is zero."""
        if self.adapters:
            raise ValueError("The model already has adapters. Call add_lora on its base model.")
        rank, rng, adapters = validate_integer(rank, "rank"), _create_generator(key), {}
        for name in LINEAR_LAYERS:
            block_count, inputs, outputs = self.config.list_shapes()[f"h.{name}.weight"]
            a = rng.uniform(-1, 1, (block_count, inputs, rank)) / inputs**0.5
            adapters[name] = np.float32(a), np.zeros((block_count, rank, outputs), np.float32)
        parameters = Frozen(self.parameters)
        return dataclasses.replace(self, parameters=parameters, adapters=jax.device_put(adapters))

    def __call__(self, tokens: Int[Array, " length"]) -> Float[Array, "length vocabulary"]:
        parameters, config = strip_markers(self.parameters), self.config
        if jnp.ndim(tokens) != 1 or len(tokens) > config.n_positions:
            raise ValueError(
                f"tokens must be one sequence of at most {config.n_positions} tokens, but has the "
                f"shape {jnp.shape(tokens)}."
            )
        # A token outside the vocabulary gives NaN, where plain indexing would clamp it.
        hidden = jnp.take(parameters["wte.weight"], jnp.asarray(tokens, jnp.int32), axis=0)
        hidden += parameters["wpe.weight"][: len(tokens)]
        blocks = {name[2:]: v for name, v in parameters.items() if name.startswith("h.")}
        apply_block = functools.partial(_apply_block, config)
        hidden, _ = jax.lax.scan(
            jax.checkpoint(apply_block) if config.n_layer > _MAX_STORED_BLOCKS else apply_block,
            hidden,
            (np.arange(config.n_layer), blocks, self.adapters),
            unroll=config.n_layer <= _MAX_UNROLLED_BLOCKS,
        )
        head = parameters.get("lm_head.weight", parameters["wte.weight"])
        return jnp.einsum("tw,vw->tv", _normalize_rows(config, parameters, "ln_f", hidden), head)

    def compute_loss(self, tokens: Int[Array, " length"]) -> Float[Array, ""]:
        """Return the mean cross-entropy, in nats, of each of `tokens` given those before it."""
        tokens = jnp.asarray(tokens, jnp.int32)
        logits = self(tokens[:-1])
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def _create_generator(key: PRNGKeyArray) -> np.random.Generator:
    """Return a NumPy generator seeded by `key`. `jax.random` would compile once for each shape."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def _normalize_rows(config: Config, parameters: Any, name: str, hidden: Array) -> Array:
    variance = hidden.var(axis=-1, keepdims=True)
    hidden = jax.nn.standardize(hidden, variance=variance, epsilon=config.layer_norm_epsilon)
    return hidden * parameters[f"{name}.weight"][None] + parameters[f"{name}.bias"][None]


def _apply_block(config: Config, hidden: Array, block: tuple[Any, ...]) -> tuple[Array, None]:
    index, parameters, adapters = block

    def apply_linear(name: str, inputs: Array) -> Array:
        outputs = inputs @ parameters[f"{name}.weight"] + parameters[f"{name}.bias"][None]
        # W + A B is never formed, because each agent would then hold a copy of the backbone.
        return outputs + inputs @ adapters[name][0] @ adapters[name][1] if adapters else outputs

    projected = apply_linear("attn.c_attn", _normalize_rows(config, parameters, "ln_1", hidden))
    query, key, value = jnp.split(projected.reshape(len(hidden), 3 * config.n_head, -1), 3, axis=1)
    if config.scale_attn_by_inverse_layer_idx:
        query /= (index + 1).astype(query.dtype)
    scale = None if config.scale_attn_weights else 1.0
    attended = jax.nn.dot_product_attention(query, key, value, scale=scale, is_causal=True)
    hidden += apply_linear("attn.c_proj", attended.reshape(hidden.shape))
    inner = apply_linear("mlp.c_fc", _normalize_rows(config, parameters, "ln_2", hidden))
    return hidden + apply_linear("mlp.c_proj", ACTIVATIONS[config.activation_function](inner)), None
