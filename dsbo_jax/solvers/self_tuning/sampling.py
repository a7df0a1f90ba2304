"""Samples of rows that represent a simulator, and the control variate that corrects a small one."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...bilevel.chunks import ChunkReader
from ...bilevel.passes import LinearTerms, Passes
from ...common.consensus import ConsensusVector
from ...common.scalars import Count, Flag, Scalar
from .points import Point

# The floats in the smallest sample. A simulated row costs far more to make than a stored one.
_SIMULATED_FLOATS, _STORED_FLOATS = 2**13, 2**18
# Finite data are sampled only if they hold so many of the smallest samples.
_MIN_SAMPLE_COUNT = 4
# One step reads this many of the smallest samples from a large one, or the small one if larger.
_SLICE_SIZE = 32


class SampleSizes(NamedTuple):
    """The smallest sample of a problem. All other sizes are multiples of it.

    They are counted in rows, and so do not depend on the device or on the chunk size.

    Attributes:
        upper_rows: The rows for each agent at the upper level, or None if all rows are read.
        lower_rows: The rows for each agent at the lower level, or None if all rows are read.
        total_rows: The rows for all agents, at the level that has more.
        whole_size: The size that holds every stored row.
        size_for_x: The size that has a row for each shared entry of x.
        batch_count: The number of batches with as many rows as the smallest sample.
    """

    upper_rows: int | None
    lower_rows: int | None
    total_rows: int
    whole_size: int
    size_for_x: int
    batch_count: float

    @classmethod
    def from_passes(cls, passes: Passes) -> "SampleSizes":
        """Return the sizes for the problem of `passes`."""
        agents, (x, y) = passes.sums.agents, passes.upper.level.spaces
        levels = [(reader.level.data, reader.row_floats) for reader in (passes.upper, passes.lower)]
        rows = [
            max(1, (_SIMULATED_FLOATS if v.is_random else _STORED_FLOATS) // n) for v, n in levels
        ]
        # The rows must determine y, and a private part of x may have an entry for each of them.
        unknowns = y.size(private=False) + agents * (x.size(private=True) + y.size(private=True))
        multiple = -(-unknowns // (rows[1] * agents * levels[1][0].rows_per_sample))
        sampled = [
            (data, multiple * count)
            if data.is_random or (data.length or 1) > _MIN_SAMPLE_COUNT * multiple * count
            else None
            for (data, _), count in zip(levels, rows, strict=True)
        ]
        parts = [(data, n, n * agents * data.rows_per_sample) for data, n in filter(None, sampled)]
        total_rows = max((total for *_, total in parts), default=2**31)
        return cls._make(
            (
                *(part and part[1] for part in sampled),
                total_rows,
                max((-(-(data.length or 1) // n) for data, n, _ in parts), default=1),
                -(-x.size(private=False) // total_rows),
                max(
                    (total / data.count_batch_samples() for data, _, total in parts if data.agents),
                    default=1,
                ),
            )
        )

    def select_sample(self, passes: Passes, sample_id: Count, size: Count) -> Passes:
        """Return `passes` on a sample of `size` times the smallest."""

        def select_level(reader: ChunkReader, rows: int | None) -> ChunkReader:
            if rows is None:
                return reader
            data = reader.level.data
            row_count = (
                size * rows if data.is_random else jnp.minimum(size * rows, data.length or 1)
            )
            return reader.select_sample(sample_id, row_count, min_size=rows)

        upper, lower = map(select_level, (passes.upper, passes.lower), self[:2])
        return dataclasses.replace(passes, upper=upper, lower=lower)


class ControlVariate(NamedTuple):
    """Linear terms that give a small sample's losses the derivatives of a large one's, as in SVRG.

    With them, one pass over the large sample serves a whole descent on the small one.

    Attributes:
        anchor: The point at which the derivatives agree.
        terms: The linear terms. Those of f include the differences in J z and H z.
        slice_count: The slices measured so far. The first is the small sample.
        lower_decrease: How far g decreases from y0 to the anchor's y.
        lower_magnitude: The mean of |g| at the anchor.
    """

    anchor: Point
    terms: LinearTerms
    slice_count: Count
    lower_decrease: Scalar
    lower_magnitude: Scalar

    @classmethod
    def init(cls, anchor: Point) -> "ControlVariate":
        """Return the terms before any measurement."""
        zero = 0 * anchor.magnitude
        return cls(anchor, LinearTerms.init(anchor.x, anchor.y), jnp.int32(0), zero, zero)

    def is_measuring(self, size: Count, large_size: Count) -> Flag:
        """Return whether the terms need more slices of a large sample of `large_size`."""
        return self.slice_count <= _divide_large_sample(size, large_size)[1]

    @jax.default_matmul_precision("highest")
    def measure_slice(
        self, passes: Passes, sizes: SampleSizes, sample: Any, y0: ConsensusVector
    ) -> "ControlVariate":
        """Return the terms with the next slice of `sample` added."""
        (x, y, z, *_), is_small = self.anchor, self.slice_count == 0
        slice_size, slice_total = _divide_large_sample(sample.size, sample.large_size)
        sample_id = sample.sample_id + self.slice_count
        passes = sizes.select_sample(
            passes, sample_id, jnp.where(is_small, sample.size, slice_size)
        )
        upper, lower = passes.compute_upper(x, y), passes.compute_lower(x, y)
        weight = jnp.where(is_small, -jnp.sign(slice_total), 1 / slice_total).astype(x.dtype)
        # A loss may overflow at y0, and then any later decrease is small beside the first.
        start = sizes.select_sample(passes, sample_id, is_small * sample.size).compute_lower(x, y0)
        decrease = jnp.nan_to_num(start.value - lower.value, nan=jnp.inf)
        terms = self.terms._replace(
            upper_x=self.terms.upper_x + weight * (upper.grad_x - passes.compute_coupling(x, y, z)),
            upper_y=self.terms.upper_y + weight * (upper.grad_y - passes.linearize_lower(x, y)(z)),
            lower_y=self.terms.lower_y + weight * lower.grad_y,
        )
        return self._replace(
            terms=terms,
            slice_count=self.slice_count + 1,
            lower_decrease=jnp.where(is_small, decrease, self.lower_decrease),
            lower_magnitude=jnp.where(is_small, lower.magnitude, self.lower_magnitude),
        )


def _divide_large_sample(size: Count, large_size: Count) -> tuple[Count, Count]:
    """Return the size of a slice and the number of slices, which is 0 with nothing to correct."""
    slice_size = jnp.minimum(jnp.maximum(size, _SLICE_SIZE), large_size)
    return slice_size, jnp.where(large_size > size, large_size // slice_size, 0)
