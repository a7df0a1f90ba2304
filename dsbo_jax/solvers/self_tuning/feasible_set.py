"""A convex set that is known only by the values of its projection, never by its derivative."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ...bilevel.problem import Problem
from ...common.consensus import ConsensusVector, Reductions, map_entries, maximum, minimum, where
from ...common.pseudorandom import draw_uniform
from ...common.scalars import Scalar
from ...common.vectors import divide_or_zero

# The most that a gradient step or the anchor moves a coordinate, relative to its scale. A finite
# difference at the anchor is a tenth as long, so that it stays beyond the same constraints.
_PUSH_FRACTION, _DIFFERENCE_FRACTION = 1e-2, 1e-3
# The least push, in units of the rounding of x, so that it reaches a bound in any units.
_MIN_PUSH = 8
# The step is shortened to a stable one, which reaches only active constraints, but by no more than
# this factor, so that it stays far above rounding.
_MAX_SHORTENING = 100
# The most that the normal is magnified to reach the anchor. A shorter one is rounding noise.
_MAX_MAGNIFICATION = 1e3
# Each round finds constraints whose multipliers are too small for the round before.
_FACE_ROUNDS = 3
# The change of a far anchor that a fixed coordinate must withstand, relative to its scale.
_PERTURBATION_FRACTION = 1e-4


class Face(NamedTuple):
    """The face of the set against which the gradient pushes x.

    Attributes:
        push: The outward step that keeps a trial on the face.
        anchor: A point outside the set whose neighbourhood is projected on the face.
        anchor_normal: The anchor minus its projection.
        scale: The size of each coordinate of x.
        is_fixed: The coordinates that are constant on the face, as those at a bound are.
        value_error: How far F changes when the projection rounds the other coordinates.
    """

    push: ConsensusVector
    anchor: ConsensusVector
    anchor_normal: ConsensusVector
    scale: ConsensusVector
    is_fixed: ConsensusVector
    value_error: Scalar

    @classmethod
    def init(cls, x: ConsensusVector) -> "Face":
        """Return the interior of the set, at `x`."""
        zeros = x.full(0)
        return cls(zeros, x, zeros, x.full(1), zeros > 0, jnp.zeros((), x.dtype))


@dataclasses.dataclass(frozen=True)
class FeasibleSet:
    """The set that x must stay in. With no projection it is the whole space, and has no faces."""

    problem: Problem
    sums: Reductions

    def project(self, x: ConsensusVector) -> ConsensusVector:
        """Return the nearest point of the set."""
        if self.problem.projection is None:
            return x
        copies = x.broadcast_to_agents(1 if x.private is None else len(x.private))
        return ConsensusVector.from_vector(self.problem.project(copies))

    def find_face(
        self,
        x: ConsensusVector,
        gradient: ConsensusVector,
        step_sizes: ConsensusVector,
        scale: ConsensusVector,
    ) -> tuple[Face | None, ConsensusVector]:
        """Return the face that a gradient step from `x` reaches, and the gradient within it."""
        if self.problem.projection is None:
            return None, gradient
        sums, numbers = self.sums, jnp.finfo(x.dtype)
        min_distances = _MIN_PUSH * (numbers.eps * abs(x) + numbers.tiny)

        def refine_face(face: Face, index: Array) -> tuple[Face, ConsensusVector]:
            # A large multiplier would hide the other entries of the gradient in rounding.
            limit = 2 * sums.max(where(face.is_fixed, 0, abs(gradient)))
            clipped = map_entries(jnp.clip, gradient, -limit, limit)
            min_rate = jnp.maximum(sums.max(abs(clipped) / scale) / _PUSH_FRACTION, numbers.tiny)
            rate = sums.max(where(face.is_fixed, 0, 1 / step_sizes))
            rate = jnp.clip(rate, min_rate, _MAX_SHORTENING * min_rate)
            floor = where(face.is_fixed | (index == 0), min_distances, 0)
            step = -map_entries(jnp.sign, gradient) * maximum(abs(clipped) / rate, floor)
            inside = self.project(x + step)
            normal = x + step - inside
            # A second step moves the projection only along the face.
            push = x + 2 * step - self.project(x + 2 * step) - normal

            magnification = divide_or_zero(_PUSH_FRACTION, sums.max(abs(normal) / scale))
            outward = jnp.minimum(magnification, _MAX_MAGNIFICATION) * normal
            is_fixed = face.is_fixed | self._find_fixed(inside, outward / _PUSH_FRACTION, scale)
            reduced, anchor = where(is_fixed, 0, gradient + rate * push), inside + outward
            value_error = numbers.eps * sums.sum(where(is_fixed, 0, abs((gradient - reduced) * x)))
            anchor_normal = anchor - self.project(anchor)
            return Face(
                face.push + push, anchor, anchor_normal, scale, is_fixed, value_error
            ), reduced

        face, reduced = lax.scan(refine_face, Face.init(x), jnp.arange(_FACE_ROUNDS))
        return face, map_entries(lambda rounds: rounds[-1], reduced)

    def _find_fixed(
        self, inside: ConsensusVector, outward: ConsensusVector, scale: ConsensusVector
    ) -> ConsensusVector:
        """Return the coordinates of `inside` that no small change of `outward` moves."""
        sizes = minimum(abs(outward) / 2, _PERTURBATION_FRACTION * scale)
        is_fixed = sizes > _MIN_PUSH * jnp.finfo(inside.dtype).eps * abs(inside)
        # A free coordinate could withstand one perturbation by chance.
        for seed in range(2):
            perturbed = inside + outward + sizes * draw_uniform(inside, seed)
            is_fixed &= self.project(perturbed).equals(inside)
        return is_fixed

    def restrict_to_face(self, face: Face | None, v: ConsensusVector) -> ConsensusVector:
        """Return the part of `v` along the face, by a finite difference of the projection."""
        if face is None:
            return v
        v = where(face.is_fixed, 0, v)
        factor = self.sums.max(abs(v) / face.scale) / _DIFFERENCE_FRACTION
        moved = face.anchor + map_entries(divide_or_zero, v, factor)
        normal_change = moved - self.project(moved) - face.anchor_normal
        return where(face.is_fixed, 0, v - factor * normal_change)
