"""A matrix W for which W H W^T is near the identity, from block products on a sample of rows."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from ...common.consensus import ConsensusVector, Reductions, map_entries, where
from ...common.pseudorandom import draw_uniform
from ...common.vectors import divide_or_zero
from ..passes import LinearMap, Passes

# The rows of all agents together. They estimate a dense block of H to about 30%.
_SAMPLE_ROWS, _ALL_ROWS = 2048, 2**30
# Above these sizes, forming and sending H costs more than the iterations that it saves.
_MAX_DENSE_SIZE, _MAX_DENSE_FLOATS = 128, 2**22
# Added to the unit diagonal, in units of rounding, so that a singular block has a factor.
_JITTER = 32
# The random products in a round of equilibration, and those that a long y takes one at a time.
_PROBE_COUNT, _SERIAL_PROBE_COUNT, _MAX_BLOCK_SIZE = 8, 4, 2**18
# Rows whose norms are within this factor of the typical one get the same scale. Differences that
# are only noise would spread the spectrum, and mix in directions that symmetry keeps out.
_DEAD_ZONE = 3.0
# A round that corrects some row by more than this factor is followed by another.
_MAX_CORRECTION, _MAX_ROUNDS = 30.0, 8
# A row is diagonally dominant if its random products vary by less than this fraction of their size.
_DOMINANT_VARIATION = 0.1
# The entries of y share a unit if at most this fraction of the rows of H are coupled outliers
# (outside the dead zone and not dominant), and no such row exceeds the typical norm by this factor.
_MAX_OUTLIER_FRACTION, _MAX_OUTLIER_NORM = 0.1, 1e4


class Preconditioner(NamedTuple):
    """W = `factor` @ diag(`scale`).

    Attributes:
        scale: Gives H a diagonal of about 1.
        factor: The inverse Cholesky factor of the scaled shared block of H, and of each agent's
            private block. It is None, for the identity, if y is long.
        blocks: Those blocks of H, unscaled.
    """

    scale: ConsensusVector
    factor: ConsensusVector | None = None
    blocks: ConsensusVector | None = None

    def transform_gradient(self, gradient: ConsensusVector) -> ConsensusVector:
        """Return W `gradient`."""
        scaled = self.scale * gradient
        return scaled if self.factor is None else map_entries(jnp.matvec, self.factor, scaled)

    def restore_step(self, step: ConsensusVector) -> ConsensusVector:
        """Return W^T `step`, the step in the coordinates of y."""
        return self.scale * (
            step if self.factor is None else map_entries(jnp.vecmat, step, self.factor)
        )

    def shift_spectrum(self, multiply: LinearMap, shift: float) -> LinearMap:
        """Return the product with H plus `shift` times its diagonal, as `scale` estimates that."""
        # On a face, the rows that pad the agent axis have a scale of 0.
        scale = where(self.scale > 0, self.scale, 1) if shift else 1
        return (lambda v: multiply(v) + shift * (v / scale / scale)) if shift else multiply


def build_preconditioner(
    passes: Passes, x: ConsensusVector, y: ConsensusVector, scale: ConsensusVector, seed: Any
) -> Preconditioner:
    """Return the preconditioner at (x, y). `scale` is the scale of the previous one."""
    parts, agents = jax.tree.leaves(y), passes.sums.agents
    sizes = [part.shape[-1] for part in parts]
    dense_floats = sum(sizes) * passes.sums.size(y)
    is_dense = max(sizes) <= _MAX_DENSE_SIZE and dense_floats <= _MAX_DENSE_FLOATS
    row_count = -(-_SAMPLE_ROWS // (agents * passes.lower.level.data.rows_per_sample))
    if passes.lower_term is not None:
        # One feature that a sample misses would shrink all the proximal gradient steps.
        row_count = _ALL_ROWS
    reader = passes.lower.limit_sample(row_count, sum(sizes) if is_dense else _PROBE_COUNT)
    sampled = dataclasses.replace(passes, lower=reader)

    def multiply_block(block: ConsensusVector) -> ConsensusVector:
        if passes.sums.size(y) > _MAX_BLOCK_SIZE and not is_dense:
            return lax.map(sampled.linearize_lower(x, y), block)
        return sampled.multiply_block(x, y, block)

    if is_dense:
        return factorize_blocks(multiply_block, scale)
    return Preconditioner(equilibrate_rows(multiply_block, scale, passes.sums, seed))


def factorize_blocks(multiply_block: LinearMap, scale: ConsensusVector) -> Preconditioner:
    """Return the block Jacobi preconditioner. An indefinite block is only scaled.

    Agents' private entries do not interact, so one product gives a column of every agent's block.
    """
    shared_size = 0 if scale.shared is None else scale.shared.size
    identity = jnp.eye(sum(part.shape[-1] for part in jax.tree.leaves(scale)), dtype=scale.dtype)
    spans = ConsensusVector(slice(shared_size), slice(shared_size, None))  # type: ignore[arg-type]

    def build_basis(part: Array, span: slice) -> Array:
        columns = jnp.expand_dims(identity[:, span], range(1, part.ndim))
        return jnp.broadcast_to(columns, (len(identity), *part.shape))

    products = multiply_block(map_entries(build_basis, scale, spans))
    blocks = map_entries(lambda part, span: jnp.moveaxis(part[span], 0, -1), products, spans)
    diagonal = abs(map_entries(lambda block: jnp.diagonal(block, axis1=-2, axis2=-1), blocks))
    scale = where((diagonal > 0) & (diagonal < jnp.inf), map_entries(lax.rsqrt, diagonal), scale)

    def invert_factor(block: Array, scale: Array) -> Array:
        unit = jnp.broadcast_to(jnp.eye(block.shape[-1], dtype=block.dtype), block.shape)
        scaled = scale[..., :, None] * block * scale[..., None, :]
        lower = jnp.linalg.cholesky(scaled + _JITTER * jnp.finfo(block.dtype).eps * unit)
        inverse = solve_triangular(lower, unit, lower=True)
        return jnp.where(jnp.isfinite(inverse.sum(axis=(-2, -1), keepdims=True)), inverse, unit)

    return Preconditioner(scale, map_entries(invert_factor, blocks, scale), blocks)


def equilibrate_rows(
    multiply_block: LinearMap, scale: ConsensusVector, sums: Reductions, seed: Any
) -> ConsensusVector:
    """Return a diagonal scaling S of H, by rounds of products with random sign vectors.

    The first round examines H itself. If the entries of y share a unit, only diagonally dominant
    rows are rescaled. H is then typically a penalty plus a term of low rank, as with sparse
    features. Conjugate gradients remove its large eigenvalues quickly, whereas scaling down a
    coupled row creates an eigenvalue below the penalty's cluster.

    Otherwise later rounds start from the earlier `scale`, and equalize the row norms of S H S.
    """
    probe_count = _SERIAL_PROBE_COUNT if sums.size(scale) > _MAX_BLOCK_SIZE else _PROBE_COUNT

    def count_true(mask: ConsensusVector) -> Array:
        return sums.sum(mask * jnp.ones((), scale.dtype))

    def run_round(
        loop: tuple[ConsensusVector, Array, Array],
    ) -> tuple[ConsensusVector, Array, Array]:
        previous_scale, round_index, _ = loop
        is_first = round_index == 0
        scale = where(is_first, 1, previous_scale)
        seeds = (seed + round_index) * probe_count + jnp.arange(probe_count, dtype=jnp.uint32)
        weights = jax.vmap(lambda seed: scale * map_entries(jnp.sign, draw_uniform(scale, seed)))(
            seeds
        )
        samples = weights * multiply_block(weights)
        row_norms = map_entries(lambda v: jnp.abs(v).mean(axis=0), samples)
        variations = map_entries(lambda v: jnp.ptp(v, axis=0) / 2, samples)

        is_known = (row_norms > 0) & (row_norms < jnp.inf)
        corrections = map_entries(jnp.log, where(is_known, row_norms, 1))
        logs = corrections - 2 * map_entries(jnp.log, scale)
        known_count = count_true(is_known)
        typical, mean_correction = (
            divide_or_zero(sums.sum(is_known * v), known_count) for v in (logs, corrections)
        )
        is_typical = abs(logs - typical) < jnp.log(_DEAD_ZONE)
        is_outlier = ~(is_known & is_typical | (variations <= _DOMINANT_VARIATION * row_norms))
        is_moderate = is_known & (logs - typical < jnp.log(_MAX_OUTLIER_NORM))
        is_moderate &= typical - logs < jnp.log(_MAX_CORRECTION)
        has_common_unit = count_true(is_outlier) <= _MAX_OUTLIER_FRACTION * known_count
        has_common_unit &= ~sums.any(is_outlier & ~is_moderate)
        is_far = sums.any(abs(corrections - mean_correction) * is_known > jnp.log(_MAX_CORRECTION))

        logs = where(is_typical | is_first & is_outlier, typical, logs)
        is_updated = is_known & (~is_first | has_common_unit)
        scale = where(is_updated, map_entries(jnp.exp, -0.5 * logs), previous_scale)
        return scale, round_index + 1, jnp.where(is_first, ~has_common_unit, is_far)

    start = scale, jnp.uint32(0), jnp.bool_(True)
    return lax.while_loop(lambda loop: loop[2] & (loop[1] <= _MAX_ROUNDS), run_round, start)[0]
