"""Why a run of the default solver has not converged."""

from enum import IntEnum

from ...bilevel import newton


class Failure(IntEnum):
    """A cause other than a `newton.Status`, with which it shares no number."""

    NONE = 0
    BLOCKED = 10
    NOT_DIFFERENTIABLE = 11
    NO_MINIMUM = 12
    ROUNDING = 13
    BATCH_NOISE = 14
    UNSHUFFLED = 15
    ILL_CONDITIONED = 16


MESSAGES: dict[int, str] = {
    **newton.MESSAGES,
    Failure.BLOCKED: "x has reached a point beyond which a loss is not finite or the lower problem "
    "has no solution within the floating-point precision. "
    "Keep x away from it, with a projection or by optimizing its logarithm",
    Failure.NOT_DIFFERENTIABLE: "F is not differentiable at x, and no lower point was found, but "
    "its gradients nearby do not show a minimum. Look for a step function, rounding or "
    "stop_gradient between x and the upper loss. If x has over 256 entries, it may still be "
    "a minimum",
    Failure.NO_MINIMUM: "F is unbounded below, so it has no minimum. Check the sign of the upper "
    "loss, or bound x with a penalty or a projection",
    Failure.ROUNDING: "the rounding error of F hides its changes, because the upper loss is much "
    "larger than they are. Subtract any constant offset from it, or enable jax_enable_x64",
    Failure.ILL_CONDITIONED: "F is too badly conditioned in x for this precision: rounding hides "
    "its gradient along a narrow valley. Centre and scale the inputs, or enable jax_enable_x64",
    Failure.BATCH_NOISE: "with batched=True, a fixed set of batches only estimates a loss that is "
    "not a mean over rows, and another set changes x by more than the tolerance. Pass "
    "batch_size=None, draw the batches from a Stream, or raise tolerance=",
    Failure.UNSHUFFLED: "a loader is not shuffled: its rows change along an epoch, so those read "
    "so far do not represent the rest. Shuffle it, or use Shards with on_host=True",
}
# The failures that raise a DivergenceError, each with the variable that the error names.
DIVERGENCES: dict[int, str] = {
    Failure.NO_MINIMUM: "x",
    newton.Status.UNBOUNDED: "y",
    newton.Status.NOT_FINITE: "losses",
}
