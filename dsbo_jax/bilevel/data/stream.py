"""Samples from a simulator."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import PRNGKeyArray, PyTree

from ...common.checks import create_key, is_traced, unwrap_key, validate_integer, wrap_as_pytree
from ...common.devices import Layout, copy_aligned
from ...common.trees import replace_fields
from .row_range import RowRange, wrap_key_data
from .source import Batch, BatchDraw, UnboundedSource, derive_sample_keys
from .validation import validate_arrays

# The additional traces of a simulator that ignores its key. Draws from a few values often agree.
_KEYLESS_TRACE_COUNT = 12


class Stream(UnboundedSource):
    """A simulator that generates new samples for each agent.

    Args:
        sample: `sample(key, agent_params)` returns one sample, as any pytree.
        params: A pytree of arrays with agents on the leading axis.
        batch_size: The number of samples that an agent draws for each batch.
    """

    sample: Callable[[PRNGKeyArray, PyTree], PyTree]
    params: PyTree

    def __init__(
        self, sample: Callable[[PRNGKeyArray, PyTree], PyTree], params: PyTree, batch_size: int = 1
    ):
        self.sample = wrap_as_pytree(sample, "sample")
        params, agents = validate_arrays(params, "params", unit="agent")
        self.params = jax.tree.map(copy_aligned, params)
        self.batch_size = validate_integer(batch_size, "batch_size")
        self.agents = validate_integer(agents, "The number of agents in params")
        _check_deterministic(self.sample, self.params)

    def get_per_agent_arrays(self) -> PyTree:
        return self.params

    def shard_by_agent(self, layout: Layout) -> Self:
        return replace_fields(self, params=layout.shard_by_agent(self.params))

    def draw(self, key: PRNGKeyArray, agent_count: int) -> BatchDraw:
        keys = derive_sample_keys(key, agent_count, self.batch_size)
        return BatchDraw(key_data=jax.random.key_data(keys))

    def fetch(self, drawn: BatchDraw) -> Batch:
        keys = wrap_key_data(drawn.key_data)
        samples = jax.vmap(jax.vmap(self.sample, in_axes=(0, None)))(keys, self.params)
        return Batch(samples, jnp.full(keys.shape, 1 / keys.shape[1]))

    def read_rows(self, rows: RowRange, agent_count: int) -> Batch:
        batch = self.fetch(BatchDraw(key_data=rows.derive_key_data(agent_count)))
        return batch._replace(weights=rows.compute_uniform_weights(agent_count))


def _check_deterministic(sample: Any, params: PyTree) -> None:
    """Reject a `sample` with randomness outside its key, which tracing would make constant."""
    agent_params = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape[1:], v.dtype), params)
    arrays, static = eqx.partition(sample, eqx.is_array)

    def trace_constants() -> tuple[list[bytes], bool]:
        """Return the constants of a new trace, and whether the trace uses the key."""
        trace = jax.make_jaxpr(lambda key, params, arrays: eqx.combine(arrays, static)(key, params))
        closed = trace(jax.eval_shape(create_key), agent_params, arrays)
        operands = [operand for equation in closed.eqns for operand in equation.invars]
        literals = [v.val for v in (*operands, *closed.jaxpr.outvars) if isinstance(v, Literal)]
        values = [v for v in (*closed.consts, *literals) if not is_traced(v)]
        constants = [np.asarray(unwrap_key(v) if eqx.is_array(v) else v).tobytes() for v in values]
        return constants, any(operand is closed.jaxpr.invars[0] for operand in operands)

    expected, uses_key = trace_constants()
    trace_count = 1 if uses_key else _KEYLESS_TRACE_COUNT
    if any(trace_constants()[0] != expected for _ in range(trace_count)):
        raise ValueError(
            "sample returns different results for the same key. Draw with jax.random from that key "
            "only: NumPy generators and Python iterators run once, when sample is traced."
        )
