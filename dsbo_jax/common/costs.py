"""Exact counts of a solver's samples, products and messages, carried by the compiled loop.

`record_cost` binds a marker primitive in the traced step. A `CostCounter` then evaluates that jaxpr
with the counts threaded through every branch and loop that contains a marker, so a cost is added
exactly when its code runs. A cost that is the same in every iteration is added once, after the
loop. JAX's mutable references would do the same, but cannot pass through a `cond` under `vmap`.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike, PyTree, UInt32

from .checks import is_traced, validate_scalar
from .jaxprs import CALL_PRIMITIVES, bind_equation, evaluate_jaxpr, get_called_jaxpr, walk_equations

COSTS = ("samples", "hvps", "rounds", "floats_sent", "bits_sent", "busiest_link_bits")
# The low and the high word of each cost, because JAX has no 64-bit integers by default.
Counts = UInt32[Array | np.ndarray, "2 costs"]
# The amount of each cost, and a multiplier, which may be traced.
_Increment = tuple[Any, Any]

_marker_p = core.Primitive("record_cost")
_marker_p.multiple_results = True
_condition = contextvars.ContextVar[Any]("condition", default=1)


class BatchKey(NamedTuple):
    """The identifier of a batch. A traced `draw` is another batch in each iteration of a loop."""

    level: int
    draw: Hashable
    is_traced: bool


def record_cost(
    times: ArrayLike = 1,
    *,
    on: PyTree = (),
    batch: BatchKey | None = None,
    **amounts: int,
) -> None:
    """Add `times` the `amounts` to the counts of the enclosing `CostCounter`, if there is one.

    Args:
        times: A multiplier below 2^32, which may be traced.
        on: The operands of the work. A `vmap` over any of them multiplies the cost by its size.
        batch: If given, the cost is added only for the step's first use of this batch.
        amounts: The amount of each cost, by its name in `COSTS`.
    """
    ordered_amounts = tuple(int(amounts.pop(cost, 0)) for cost in COSTS)
    assert not amounts
    times = times * _condition.get() if is_traced(_condition.get()) else times
    _marker_p.bind(times, *jax.tree.leaves(on), amounts=ordered_amounts, batch=batch)


@contextlib.contextmanager
def record_costs_if(condition: ArrayLike) -> Iterator[None]:
    """Count the costs in this context only if `condition` holds, though the work always runs."""
    token = _condition.set(_condition.get() * condition)
    try:
        yield
    finally:
        _condition.reset(token)


class CostCounter:
    """Counts the costs that the body of a loop records."""

    def trace_body[Result](
        self, function: Callable[[], Result], counts: Counts
    ) -> tuple[Result, Counts]:
        """Return `function()`, and `counts` plus those of its costs that depend on tracers."""
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
        self._body = _CountedJaxpr(jaxpr)
        outputs, state = self._body.evaluate([], _CounterState(counts, {}))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs), state.counts

    def add_static_costs(self, iteration_count: ArrayLike, counts: Counts) -> Counts:
        """Return `counts` plus `iteration_count` times the static costs of the traced function."""
        return _add_increments(counts, [(self._body.static_costs, iteration_count)])


def encode_counts(totals: Sequence[int]) -> Counts:
    """Split each of `totals`, which are integers below 2^64, into a low and a high word."""
    return np.array([[n % 2**32 for n in totals], [n >> 32 for n in totals]], np.uint32)


def decode_counts(counts: Counts) -> dict[str, Any]:
    """Return each cost in `counts` by name, as int64, or as floats if `counts` is traced."""
    words = counts.astype(float) if is_traced(counts) else np.asarray(counts, np.int64)
    totals = words[..., 0, :] + words.dtype.type(2**32) * words[..., 1, :]
    return {cost: totals[..., index] for index, cost in enumerate(COSTS)}


def modelled_seconds(history: Any, *, latency: float, bandwidth: float) -> Any:
    """Return the modelled communication time at each row of `history`, or of a sweep's table.

    A round takes `latency` seconds, plus its busiest link's bits at `bandwidth` bits a second.
    """
    latency = validate_scalar(latency, "latency")
    bandwidth = validate_scalar(bandwidth, "bandwidth", positive=True)
    return latency * history["rounds"] + history["busiest_link_bits"] / bandwidth


def _batch_marker(operands: Any, axes: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    pairs = list(zip(operands, axes, strict=True))
    axis_size = next(v.shape[axis] for v, axis in pairs if axis is not None)
    times = operands[0] * axis_size if axes[0] is None else operands[0].sum()
    unbatched = [v if axis is None else jnp.take(v, 0, axis) for v, axis in pairs[1:]]
    return _marker_p.bind(times, *unbatched, **params), []


_marker_p.def_impl(lambda *_, **__: [])
_marker_p.def_abstract_eval(lambda *_, **__: [])
mlir.register_lowering(_marker_p, lambda *_, **__: [])
batching.primitive_batchers[_marker_p] = _batch_marker
ad.primitive_jvps[_marker_p] = lambda values, _, **params: (_marker_p.bind(*values, **params), [])


def _add_increments(counts: Counts, increments: Sequence[_Increment]) -> Counts:
    if not (increments := [(amounts, times) for amounts, times in increments if any(amounts)]):
        return counts
    low, high = counts[0], counts[1]
    for amounts, times in increments:
        words, factor = encode_counts(amounts), jnp.asarray(times).astype(jnp.uint32)
        product = words[0] * factor
        high += words[1] * factor + _multiply_high(words[0], factor) + (low + product < product)
        low += product
    return jnp.stack([low, high])


def _multiply_high(a: Any, b: Array) -> Array:
    """Return the high word of `a * b` in uint32. `lax.mulhi` cannot be compiled for a mesh."""
    first = (a >> 16) * (b & 0xFFFF) + ((a & 0xFFFF) * (b & 0xFFFF) >> 16)
    second = (a & 0xFFFF) * (b >> 16) + (first & 0xFFFF)
    return (a >> 16) * (b >> 16) + (first >> 16) + (second >> 16)


class _CounterState(NamedTuple):
    """The counts so far, and for each batch whether its samples have been counted."""

    counts: Counts
    is_counted: dict[BatchKey, Any]


@dataclasses.dataclass(eq=False)
class _CountedJaxpr:
    """A step, a branch or a loop body, evaluated with a `_CounterState` as input and output.

    Attributes:
        static_costs: The costs that are known at trace time, set by `evaluate`.
    """

    jaxpr: core.Jaxpr
    static_costs: Any = None

    def evaluate(self, arguments: Sequence[Any], state: _CounterState) -> tuple[Any, _CounterState]:
        """Return the outputs for `arguments`, and `state` plus all but the `static_costs`."""
        counts, is_counted, increments = state.counts, dict(state.is_counted), list[_Increment]()

        def evaluate_equation(equation: core.JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
            nonlocal counts
            if equation.primitive is _marker_p:
                times, batch = inputs[0], equation.params["batch"]
                if batch is not None:
                    times = times * (1 - is_counted.get(batch, False))
                    is_counted[batch] = True
                increments.append((equation.params["amounts"], times))
                return []
            markers = [v for v in walk_equations([equation]) if v.primitive is _marker_p]
            if not markers:
                return bind_equation(equation, inputs)
            rule, flags = _get_rule(equation), _select_flags(is_counted, equation, markers)
            outputs, (counts, flags), deferred = rule(
                equation, inputs, _CounterState(counts, flags)
            )
            is_counted.update(flags)
            increments.extend(deferred)
            return outputs

        outputs = evaluate_jaxpr(self.jaxpr, arguments, evaluate_equation)
        static = [
            int(n) * np.array(amounts, object) for amounts, n in increments if not is_traced(n)
        ]
        self.static_costs = sum(static, np.zeros(len(COSTS), object))
        counts = _add_increments(counts, [item for item in increments if is_traced(item[1])])
        flags = {batch: jnp.bool_(is_counted[batch]) for batch in state.is_counted}
        return outputs, _CounterState(counts, flags)

    def evaluate_with_static_costs(
        self, arguments: Sequence[Any], state: _CounterState
    ) -> tuple[Any, _CounterState]:
        """Return the outputs for `arguments`, and `state` plus all costs."""
        outputs, (counts, flags) = self.evaluate(arguments, state)
        return outputs, _CounterState(_add_increments(counts, [(self.static_costs, 1)]), flags)


def _select_flags(
    is_counted: dict[BatchKey, Any], equation: core.JaxprEqn, markers: list[core.JaxprEqn]
) -> dict[BatchKey, Array]:
    """Return the flags that `equation` must carry for the batches of its `markers`."""
    batches = {marker.params["batch"] for marker in markers} - {None}
    # A traced draw in a loop is new in each iteration, also if a branch contains that loop.
    loops = (v for v in walk_equations([equation]) if v.primitive.name in ("while", "scan"))
    in_loops = {v.params["batch"] for v in walk_equations(loops) if v.primitive is _marker_p}
    batches -= {v for v in in_loops - is_counted.keys() - {None} if v.is_traced}
    return {batch: jnp.bool_(is_counted.get(batch, False)) for batch in batches}


def _get_rule(equation: core.JaxprEqn) -> Callable[..., Any]:
    """Return the rule for `equation`, which gives its outputs, state and deferred increments."""
    rules = {"cond": _count_cond, "while": _count_while, "scan": _count_scan}
    rules |= dict.fromkeys(CALL_PRIMITIVES, _count_call)
    if (name := equation.primitive.name) not in rules:
        raise ValueError(
            f"A solver's step calls its oracle or network inside {name}, where costs cannot be "
            "counted. Move the call outside, or use jit, checkpoint, cond, scan or while_loop."
        )
    return rules[name]


def _count_call(equation: core.JaxprEqn, inputs: list[Any], state: _CounterState) -> Any:
    body = _CountedJaxpr(get_called_jaxpr(equation))
    return *body.evaluate(inputs, state), [(body.static_costs, 1)]


def _count_cond(equation: core.JaxprEqn, inputs: list[Any], state: _CounterState) -> Any:
    branches = [_CountedJaxpr(v).evaluate_with_static_costs for v in equation.params["branches"]]
    return *lax.switch(inputs[0], branches, inputs[1:], state), []


def _count_while(equation: core.JaxprEqn, inputs: list[Any], state: _CounterState) -> Any:
    params = equation.params
    condition, body = _CountedJaxpr(params["cond_jaxpr"]), _CountedJaxpr(params["body_jaxpr"])
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]

    def evaluate_condition(carry: list[Any], state: _CounterState) -> tuple[Any, _CounterState]:
        return condition.evaluate_with_static_costs([*inputs[:body_start], *carry], state)

    def run_iteration(loop: Any) -> Any:
        carry, state, iteration_count = loop
        # A loop's condition cannot update the carry, so its costs are added here.
        state = evaluate_condition(carry, state)[1]
        return *body.evaluate([*inputs[body_start:carry_start], *carry], state), iteration_count + 1

    carry, state, iteration_count = lax.while_loop(
        lambda loop: evaluate_condition(*loop[:2])[0][0],
        run_iteration,
        (inputs[carry_start:], state, jnp.uint32(0)),
    )
    return carry, evaluate_condition(carry, state)[1], [(body.static_costs, iteration_count)]


def _count_scan(equation: core.JaxprEqn, inputs: list[Any], state: _CounterState) -> Any:
    params = equation.params
    body, options = _CountedJaxpr(params["jaxpr"]), ("length", "reverse", "unroll")
    constants, carry, rows = map(list, params["ft_in"].update(inputs).unpack())
    carry_count = len(carry)

    def run_iteration(loop: Any, row: list[Any]) -> Any:
        outputs, state = body.evaluate([*constants, *loop[0], *row], loop[1])
        return (outputs[:carry_count], state), outputs[carry_count:]

    (carry, state), stacked = lax.scan(
        run_iteration, (carry, state), rows, **{name: params[name] for name in options}
    )
    return [*carry, *stacked], state, [(body.static_costs, params["length"])]
