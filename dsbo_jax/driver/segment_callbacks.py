"""What the host does between two segments: progress, the user's callbacks, saving and signals."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from ..bilevel.variables import Space
from ..callbacks import Callback, Record
from ..common.devices import Layout
from ..common.explicit_axes import restore_explicit_axes
from .host_loop import HostLoop, SegmentCallback
from .run import Run
from .scan import StepRange
from .signals import DeferredSignals


@contextlib.contextmanager
def show_progress(steps: StepRange) -> Iterator[SegmentCallback]:
    """Yield a callback that advances a progress bar, which only the first process shows."""
    total, is_hidden = None if steps.may_finish else steps.last, jax.process_index() > 0
    with tqdm(total=total, initial=steps.start, unit="step", disable=is_hidden) as bar:

        def update_bar(loop: HostLoop) -> None:
            bar.update(loop.step - bar.n)

        yield update_bar


def create_signal_callback(
    signals: DeferredSignals, layout: Layout, save: Callable[[HostLoop], None]
) -> SegmentCallback:
    """Return a callback that calls `save` and then delivers a signal that any process received."""

    def deliver_signal(loop: HostLoop) -> None:
        if number := int(layout.all_reduce_max(signals.pending)):
            save(loop)
            signals.deliver(number)

    return deliver_signal


class RecordCallbacks:
    """A segment callback that calls the user's `callbacks` once for each record.

    The loop must stop at every record.

    Attributes:
        stateful: The callbacks that are instances of `Callback`.
        last_step: No callback is called for a record at or before this step.
    """

    def __init__(self, callbacks: Sequence[Callable[[Record], Any]], run: Run):
        if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
            raise ValueError(f"callbacks must be a list of functions, but is {callbacks!r}.")
        self._callbacks, self._run, self.last_step = callbacks, run, -1
        self._caller_mesh = jax.sharding.get_mesh() if callbacks else None
        self.stateful = [callback for callback in callbacks if isinstance(callback, Callback)]

    @property
    def has_callbacks(self) -> bool:
        """Whether the user passed any callback."""
        return bool(self._callbacks)

    def start_run(self, loop: HostLoop) -> None:
        """Initialize the stateful callbacks from the first record of `loop`."""
        for callback in self.stateful:
            self._call_with_record(callback.start_run, loop)

    def __call__(self, loop: HostLoop) -> bool:
        if not self._callbacks or not self.last_step < loop.step == loop.segment_rows[-1].step[-1]:
            return False
        self.last_step, should_stop = loop.step, False
        for callback in self._callbacks:
            should_stop |= _is_true(self._call_with_record(callback, loop))
        return bool(self._run.layout.all_reduce_max(should_stop))

    def _call_with_record(self, function: Callable[[Record], Any], loop: HostLoop) -> Any:
        """Call `function` with its own record of `loop`, under the mesh of `solve`'s caller."""
        # The next segment donates the carry, which holds the model state.
        model_state = [jnp.copy(array) for array in loop.carry.model_state]
        columns = loop.segment_rows[-1].to_columns()
        row = {name: jax.tree.map(lambda v: v[-1].copy(), v) for name, v in columns.items()}
        spaces = self._run.problem.with_model_state(model_state).spaces
        point = tuple(map(Space.build_pytree, spaces, loop.result.answer))
        with jax.set_mesh(self._caller_mesh):
            x, y = restore_explicit_axes(point)
            return function(Record(loop.step, x, y, row))


def _is_true(value: Any) -> bool:
    """Return whether `value` is a true boolean. A count that `file.write` returns is not."""
    is_boolean = isinstance(value, bool) or getattr(value, "dtype", None) == np.bool_
    return is_boolean and np.ndim(value) == 0 and bool(value)
