"""The interfaces of the parts of a single-loop method.

Throughout, w is the tuple of variables (x, y, z), e the estimates of their directions, and a their
step sizes.
"""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..bilevel.lower_term import LowerTerm
from ..bilevel.oracle import Oracle, Rows
from ..bilevel.problem import Problem
from ..common.vectors import Vector
from ..networks import Network
from ..networks.gossip import Gossip
from .base import Step

Vectors = tuple[Vector, ...]
Rates = tuple[Any, ...]


class Direction(eqx.Module):
    """The direction D that x, y and an auxiliary variable z descend.

    D is the sum of a term on a batch of the upper loss f and a term on a batch of the lower loss g.
    """

    supports_blocks: ClassVar[bool] = True
    # Whether it implements `apply_prox`. A subclass in another package does not inherit this.
    supports_lower_prox: ClassVar[bool] = False

    def start(self, x: Vector, y: Vector) -> Vectors:
        """Return w = (x, y, z) at step 0, given the initial `x` and `y`."""
        return x, y, y.zeros()

    @abc.abstractmethod
    def upper(self, w: Vectors, t: Step, oracle: Oracle, draw: Rows) -> Vectors:
        """Return the term of D at `w` and step `t` that reads the upper batch `draw`."""

    @abc.abstractmethod
    def lower(self, w: Vectors, t: Step, oracle: Oracle, draw: Rows) -> Vectors:
        """Return the term of D at `w` and step `t` that reads the lower batch `draw`."""

    def apply_prox(self, w: Vectors, step: Array, t: Step, term: LowerTerm) -> Vectors:
        """Return the term of Dx that `lower_prox` adds, and y and z, for the step size `step`.

        In place of y and z, `w` holds the inputs of the proximal operator, which the agents mix.
        """
        raise NotImplementedError

    def bounded(self, w: Vectors) -> Vectors:
        """Return `w` with any bound on z applied. This is called after every step."""
        return w

    def answer(self, w: Vectors) -> tuple[Vector, Vector]:
        """Return the two variables of `w` that estimate the solution (x, y)."""
        return w[0], w[1]


class Sampler(NamedTuple):
    """The direction D at step `t`, as a function that an estimator can evaluate."""

    direction: Direction
    t: Step
    oracle: Oracle

    def __call__(self, w: Vectors, draw: Rows = 0) -> Vectors:
        """Return D at `w` on the batch with index `draw`, or on all rows if `draw` is "all"."""
        arguments = w, self.t, self.oracle, draw
        return optax.tree.add(self.direction.upper(*arguments), self.direction.lower(*arguments))


class Estimator(eqx.Module):
    """The rule by which each agent computes its estimate e of the direction from batches."""

    supports_blocks: ClassVar[bool] = True

    @property
    def reshuffles_batches(self) -> bool:
        """Whether `draw="fixed"` visits an agent's batches in epochs, and not at random."""
        return False

    def init(self, w: Vectors) -> Any:
        """Return the state at step 0, given `w`. Every array needs a leading agent axis."""
        return ()

    @abc.abstractmethod
    def __call__(self, w: Vectors, state: Any, sampler: Sampler) -> tuple[Vectors, Any]:
        """Return the estimate e at `w` and the new state.

        Args:
            w: The variables (x, y, z), each a `Vector` with a row for each agent.
            state: The result of `init`, or the state that the previous step returned.
            sampler: `sampler(w)` is the direction at `w` on this step's batch, and `sampler.t` is
                the step index. `sampler(w, draw)` uses another batch, or all rows for "all".
        """

    def for_problem(self, problem: Problem) -> Self:
        """Return this estimator configured for `problem`, or raise ValueError if unsupported."""
        return self


class Exchange(eqx.Module):
    """The rule by which agents update their variables and communicate.

    A subclass implements `__call__(w, e, a, state, network)`, which performs one step and returns
    the pair (new w, new state).

    | Argument | Meaning |
    |---|---|
    | `w` | The variables (x, y, z): a tuple of `Vector`s, each with a row for each agent |
    | `e` | Each agent's estimate of the direction to descend, one `Vector` for each variable |
    | `a` | This step's step sizes, one scalar for each variable: (alpha, gamma, gamma) |
    | `state` | The result of `init(w)`, or the state that the previous step returned |
    | `network` | This step's `Gossip`. Each call, such as `network.mix(w)`, counts as one round. |

    Under `ByLevel`, the tuples hold only x, or only y and z. An exchange that sends less than the
    vectors that it mixes passes the size as a `Message`, as in `network.pull(copies, message)`.
    """

    supports_blocks: ClassVar[bool] = True
    # Whether, for constant w and e, every agent's result converges to the mean of w - a e.
    # A subclass in another package does not inherit this.
    supports_lower_prox: ClassVar[bool] = False

    def init(self, w: Vectors) -> Any:
        """Return the state at step 0, given `w`. Every array needs a leading agent axis."""
        return ()

    @abc.abstractmethod
    def __call__(
        self, w: Vectors, e: Vectors, a: Rates, state: Any, network: Gossip
    ) -> tuple[Vectors, Any]:
        """Return the variables and the state after one step from `w` along `e` with sizes `a`."""

    def working(self, network: Gossip, slots: int) -> Bool[Array, " agents"] | None:
        """Return a mask of the agents that compute at this step, or None if all do.

        The mask has the length `slots`: the agent count, including any padding for a mesh.
        """
        return None

    def check(self, network: Network) -> None:
        """Raise ValueError if this exchange does not support `network`."""

    def for_problem(self, problem: Problem) -> Self:
        """Return this exchange configured for `problem`, for example with `problem.spaces`."""
        return self


class Compressor(eqx.Module):
    """A lossy encoding of each agent's message, which is a row of n entries."""

    @abc.abstractmethod
    def contracted(self, v: Float[Array, "agents n"], key: PRNGKeyArray) -> Array:
        """Return a contractive compression C(v) of each row of `v`: |C(v) - v| < |v|."""

    def unbiased(self, v: Float[Array, "agents n"], key: PRNGKeyArray) -> Array:
        """Return a random compression of each row whose expectation is `v`. This is optional."""
        raise NotImplementedError

    @abc.abstractmethod
    def kept(self, n: int) -> float:
        """Return the approximate fraction of |v|^2 that is retained in a row of `n` entries.

        For the unbiased form, this is 1 / (1 + the relative variance).
        """

    @abc.abstractmethod
    def size(self, n: int, float_bits: int) -> tuple[int, int]:
        """Return the counts of numbers and of bits sent for `n` floats of `float_bits` bits."""


def scale_vectors(factors: Any, vectors: Vectors) -> Vectors:
    """Multiply `vectors` by `factors`: one factor for all, or a tuple with one for each vector."""
    factors = factors if isinstance(factors, tuple) else (factors,) * len(vectors)
    return tuple(v * factor for factor, v in zip(factors, vectors, strict=True))


def take_step(w: Vectors, e: Vectors, a: Rates) -> Vectors:
    """Return w - a e for the variables `w`, the directions `e` and the step sizes `a`."""
    return optax.tree.sub(w, scale_vectors(a, e))
