"""The problems whose steps are timed, each in three sizes."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import dsbo_jax as dsbo

from .neural.transformer import VOCABULARY_SIZE, Transformer, compute_cross_entropy
from .timing import Runner

# The upper step size, the averaging weight and the lower step size.
ALPHA, BETA, GAMMA = 0.01, 0.1, 0.01

# "tiny" only checks the code, "cpu" suits two cores, and "full" suits an accelerator.
Size = Literal["tiny", "cpu", "full"]
Loss = Callable[[Any, Any, Any], jax.Array]


def select_by_size[T](size: Size, tiny: T, cpu: T, full: T) -> T:
    return {"tiny": tiny, "cpu": cpu, "full": full}[size]


class Workload(NamedTuple):
    """A problem on a ring. The losses take a batch, and the arrays have axes (agents, rows)."""

    upper: Loss
    lower: Loss
    x0: Any
    y0: Any
    validation: tuple[np.ndarray, ...]
    training: tuple[np.ndarray, ...]
    batch_size: int
    lower_prox: Any = None

    @property
    def agent_count(self) -> int:
        return len(self.training[0])

    def build_network(self) -> dsbo.Network:
        return dsbo.networks.ring(self.agent_count)

    def build_problem(self, batched: bool = True, on_host: bool = False) -> dsbo.Problem:
        data = (
            dsbo.Shards.stacked(arrays, self.batch_size, on_host=on_host)
            for arrays in (self.validation, self.training)
        )
        return dsbo.Problem(*self[:4], *data, batched=batched, lower_prox=self.lower_prox)

    def build_solve_runner(self, solver: dsbo.Solver | None = None, **options: Any) -> Runner:
        """Return a runner of `solve`, by default with DSBO, that returns the mean x and y.

        `options` add to or replace the arguments of `solve`.
        """
        arguments = {
            "problem": options["problem"] if "problem" in options else self.build_problem(),
            "network": self.build_network(),
            "solver": solver or dsbo.DSBO(ALPHA, GAMMA, BETA),
            "key": jax.random.key(0),
        }

        def run_solve(steps: int) -> tuple[Any, Any]:
            solution = dsbo.solve(steps=steps, **arguments | options)
            return solution.x, solution.y

        return run_solve

    def repeat_first_rows(self) -> "Workload":
        """Return a workload of the same shapes whose batches do not depend on the sampler."""
        validation, training = jax.tree.map(
            lambda array: np.repeat(array[:, :1], array.shape[1], axis=1),
            (self.validation, self.training),
        )
        return self._replace(validation=validation, training=training)


def compute_logistic_error(y: Any, batch: Any) -> jax.Array:
    features, labels = batch
    return jax.nn.softplus(-labels * (features @ y)).mean()


def _compute_logistic_upper(x: Any, y: Any, batch: Any) -> jax.Array:
    return compute_logistic_error(y, batch) + 1e-3 * jnp.sum((x + 3) ** 2) / 2


def _compute_logistic_lower(x: Any, y: Any, batch: Any) -> jax.Array:
    return compute_logistic_error(y, batch) + jnp.sum(jnp.exp(x) * y**2) / 2


def build_logistic(
    agent_count: int = 20, feature_count: int = 14, row_count: int = 17, batch_size: int = 1
) -> Workload:
    """Return logistic regression, where x holds a log-penalty for each feature."""
    shape = 2, agent_count, row_count, feature_count
    features = np.random.default_rng(0).standard_normal(shape, np.float32)
    features /= feature_count**0.5
    data = zip(features, np.sign(features[..., 0]), strict=True)
    x0 = y0 = np.zeros(feature_count, np.float32)
    return Workload(_compute_logistic_upper, _compute_logistic_lower, x0, y0, *data, batch_size)


def _draw_weights(shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Return an array for each of `shapes`, with a variance of 1 over its fan-in."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(s, np.float32) / int(np.prod(s[:-1])) ** 0.5 for s in shapes]


def build_convolutional(channel_count: int, batch_size: int) -> Workload:
    """Return 8 agents with images of 32 by 32 pixels. x is four convolutions, y a linear head."""

    def compute_upper(x: Any, y: Any, batch: Any) -> jax.Array:
        images, labels = batch
        for kernel in x:
            images = jax.lax.conv_general_dilated(
                images, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            images = jnp.tanh(images)
        return compute_cross_entropy(images.reshape(len(labels), -1) @ y, labels).mean()

    def compute_lower(x: Any, y: Any, batch: Any) -> jax.Array:
        return compute_upper(x, y, batch) + 0.1 * jnp.sum(y**2) / 2

    rng, shape = np.random.default_rng(1), (2, 8, 256)
    images = rng.standard_normal((*shape, 32, 32, 3), np.float32)
    data = zip(images, rng.integers(10, size=shape, dtype=np.int32), strict=True)
    x0 = _draw_weights([(3, 3, fan_in, channel_count) for fan_in in [3] + 3 * [channel_count]])
    y0 = np.zeros((4 * channel_count, 10), np.float32)
    return Workload(compute_upper, compute_lower, x0, y0, *data, batch_size)


def build_mlp(width: int, layer_count: int = 6) -> Workload:
    """Return a regression on 8 agents. y is square tanh layers, x a log-penalty for each."""

    def compute_upper(x: Any, y: Any, batch: Any) -> jax.Array:
        activations, targets = batch
        for weights in y:
            activations = jnp.tanh(activations @ weights)
        return jnp.mean((activations - targets) ** 2)

    def compute_lower(x: Any, y: Any, batch: Any) -> jax.Array:
        penalty = sum(jnp.exp(x[index]) * jnp.sum(weights**2) for index, weights in enumerate(y))
        return compute_upper(x, y, batch) + penalty

    data = map(tuple, np.random.default_rng(1).standard_normal((2, 2, 8, 256, width), np.float32))
    x0, y0 = np.full(layer_count, -9, np.float32), _draw_weights([(width, width)] * layer_count)
    return Workload(compute_upper, compute_lower, x0, y0, *data, batch_size=32)


def build_transformer(model: Transformer, agent_count: int = 4, y0: Any = None) -> Workload:
    """Return a data mixture on random tokens. y is `model`, x the logits of 8 domains."""

    def compute_upper(x: Any, y: Any, batch: Any) -> jax.Array:
        return model.compute_losses(y, batch[0]).mean()

    def compute_lower(x: Any, y: Any, batch: Any) -> jax.Array:
        sequences, domain_indices = batch
        weights = len(x) * jax.nn.softmax(x)
        return jnp.mean(weights[domain_indices] * model.compute_losses(y, sequences))

    rng, shape = np.random.default_rng(1), (2, agent_count, 256)
    tokens = rng.integers(VOCABULARY_SIZE, size=(*shape, model.sequence_length + 1), dtype=np.int32)
    data = zip(tokens, rng.integers(8, size=shape, dtype=np.int32), strict=True)
    x0, y0 = np.zeros(8, np.float32), y0 or model.init_parameters()
    return Workload(compute_upper, compute_lower, x0, y0, *data, batch_size=8)


def draw_sparse_features(row_count: int, column_count: int = 60_000) -> scipy.sparse.csr_array:
    """Return rows with a median of 57 entries. Some rows are 40 times as long."""
    rng = np.random.default_rng(0)
    offsets = np.append(0, np.cumsum(rng.lognormal(np.log(57), 0.9, row_count).astype(int)))
    columns = rng.integers(column_count, size=offsets[-1])
    values = np.full(len(columns), 0.1, np.float32)
    return scipy.sparse.csr_array((values, columns, offsets), (row_count, column_count))


def build_workload(name: str, size: Size = "cpu") -> Workload:
    """Return the dense workload `name`."""
    build, *arguments = {
        # The arguments of `build` for the sizes tiny, cpu and full.
        "small": (build_logistic, (4, 3), (20, 14), (20, 14)),
        "wide": (build_logistic, (4, 20, 8, 2), (16, 784, 256, 32), (16, 784, 256, 32)),
        "many": (build_logistic, (64, 3), (4096, 14), (4096, 14)),
        "heavy": (build_logistic, (4, 40, 8, 4), (16, 4096, 256, 128), (64, 4096, 1024, 128)),
        "conv": (build_convolutional, (2, 2), (32, 16), (64, 32)),
        "mlp": (build_mlp, (8, 2), (512,), (2048,)),
        "transformer": (
            build_transformer,
            [Transformer(block_count=1, width=8, sequence_length=4)],
            [Transformer(block_count=4, width=128, sequence_length=64)],
            [Transformer(block_count=6, width=512, sequence_length=256)],
        ),
    }[name]
    return build(*select_by_size(size, *arguments))
