"""How the solves for y and z can end."""

from enum import IntEnum


class Status(IntEnum):
    """The status of the solves at one x. From `UNBOUNDED` on, F has no value."""

    WRONG_DERIVATIVE = -1
    RUNNING = 0
    SOLVED = 1
    NOT_SMOOTH = 2
    NOT_CONVEX = 3
    FLAT = 4
    ILL_CONDITIONED = 5
    STEP_LIMIT = 6
    UNBOUNDED = 7
    NOT_FINITE = 8


MESSAGES: dict[int, str] = {
    Status.NOT_SMOOTH: "the lower loss is not smooth in y: it stopped decreasing where its "
    "gradient does not vanish. Move a penalty or constraint on y to lower_prox, or use a smooth "
    "approximation, such as softplus for a hinge or the Huber loss for an absolute value",
    Status.NOT_CONVEX: "the lower loss is not convex in y: its Hessian has a negative eigenvalue, "
    "so y may be only a local minimum or a saddle point. Make it strongly convex, for example "
    "with a penalty on y",
    Status.FLAT: "the lower loss is flat in some entry of y, and so not strongly convex: a row of "
    "its Hessian is 0, and y may not be its minimum. Look for a clip, a saturated function or an "
    "unused entry, and add a penalty on y",
    Status.ILL_CONDITIONED: "the lower loss is not strongly convex in y, or is too badly "
    "conditioned for this precision. Add a quadratic penalty on y, or enable jax_enable_x64",
    Status.WRONG_DERIVATIVE: "the function in prox.Projection is not a Euclidean projection, or "
    "its automatic derivative is wrong, as that of a bisection is. Give it a jax.custom_jvp",
    Status.STEP_LIMIT: "Newton's method did not find y within its step limit. Check that the lower "
    "loss is smooth and strongly convex in y",
    Status.UNBOUNDED: "the lower loss is unbounded below in y, so it is not strongly convex. Check "
    "its sign, and that any penalty is positive",
    Status.NOT_FINITE: "a loss or one of its derivatives is NaN or infinite. Look for an overflow, "
    "for a norm, root or logarithm at 0, and for a negative weight or an empty set in lower_prox",
}
