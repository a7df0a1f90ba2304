"""Running any cells of a study that differ only in traced settings, with one executable."""

import os
import signal
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ..common.compilation import compute_signature
from ..solvers import Solver
from .checkpoints.sweeps import SweepSaver
from .chunks import RUN_INDEX, ChunkPlan, RunBatch, run_chunks
from .function_hashes import hash_solver_factory
from .run import Metrics, Run
from .scan import StepRange
from .signals import DeferredSignals
from .studies import Study

Cell = dict[str, Any]


class RunOptions(NamedTuple):
    """The arguments of `sweep` that apply to every run, and all its solvers' settings."""

    key: PRNGKeyArray
    metrics: Metrics | None
    mesh: Mesh | None
    memory: int
    checkpoint: str | os.PathLike[str] | None
    checkpoint_seconds: float
    setting_names: list[str]


class CellRunner:
    """Runs the cells of `study` that differ from `cell` only in the `traced` settings.

    `solver` is that of `cell`. The first call of `run_cells` compiles. Later calls reuse its chunk
    size and block length, so they compile nothing, whatever their cells, seeds and steps.

    Attributes:
        run: The run of `cell`.
        max_chunk_size: A limit on the runs in a chunk, if it is set before the first call.
    """

    def __init__(
        self, study: Study, cell: Cell, solver: Solver, traced: list[str], options: RunOptions
    ):
        self._study, self._traced, self._options = study, traced, options
        # Functions that make_solver creates on each call are never found in the cache.
        is_cacheable = compute_signature(study.make_solver(**cell)) == compute_signature(solver)
        self.run = Run.from_arguments(
            study.problem, study.network, solver, *options[:3], hash_solver=is_cacheable
        )
        self._fixed = {name: value for name, value in cell.items() if name not in traced}
        with self.run.layout.enter_mesh():
            self._factory_hash = hash_solver_factory(study.make_solver, self._fixed, traced)
        self._chunks: ChunkPlan | None = None
        self.max_chunk_size: int | None = None

    def plan_chunks(self, batch: RunBatch, every: int) -> ChunkPlan:
        """Return the plan of the first call, which compiles for its `batch` and `every`."""
        if self._chunks is None:
            memory = self._options.memory
            self._chunks = ChunkPlan.from_batch(batch, every, memory, self.max_chunk_size)
        return self._chunks

    def build_batch(self, cells: Sequence[Cell], seeds: list[int]) -> RunBatch:
        """Return the runs of each of `cells` in turn, with each of `seeds`."""
        swept = {
            name: np.array([cell[name] for cell in cells], float).repeat(len(seeds))
            for name in self._traced
        }
        run_seeds = np.tile(np.uint32(seeds), len(cells))
        make_solver = self._study.make_solver
        return RunBatch(self.run, make_solver, self._fixed, swept, run_seeds, self._factory_hash)

    def run_cells(
        self, cells: Sequence[Cell], seeds: list[int], steps: int, every: int, identifier: Any
    ) -> Iterator[pd.DataFrame]:
        """Yield a sweep's table for each chunk. Its index is that of each row's cell in `cells`.

        `identifier` is a JSON value that distinguishes the checkpoints of these cells.
        """
        study, options, layout = self._study, self._options, self.run.layout
        batch, indices = self.build_batch(cells, seeds), np.arange(len(cells)).repeat(len(seeds))
        settings = pd.DataFrame(
            [study.labels | cells[index] for index in indices.tolist()], indices
        )
        settings = settings.assign(seed=batch.seeds.astype(int))

        def is_interrupted(*_: Any) -> bool:
            return bool(layout.all_reduce_max(signals.pending))

        with DeferredSignals(signal.SIGINT) as signals, layout.enter_mesh():
            saver = None
            if options.checkpoint is not None:
                arguments = study.problem, study.network, [study.make_solver(**v) for v in cells]
                description = str(study.labels), identifier, seeds, steps, every
                saver = SweepSaver(
                    options.checkpoint, options.checkpoint_seconds, self.run, arguments, description
                )
            chunks, step_range = self.plan_chunks(batch, every), StepRange(0, steps, steps, every)
            for columns in run_chunks(batch, step_range, chunks, is_interrupted, saver):
                if (error := study.problem.get_data_error()) is not None:
                    raise error
                names, reserved = study.grid.keys(), {"seed", *study.labels, *columns}
                if duplicates := names & reserved or study.labels.keys() & columns.keys():
                    raise ValueError(
                        f"The table already has {duplicates.pop()!r}. Rename that setting."
                    )
                rows = settings.iloc[columns.pop(RUN_INDEX)]
                # A solver may report a step size that is another solver's setting.
                renamed = {name: f"reported_{name}" for name in options.setting_names}
                records = pd.DataFrame(columns, rows.index).rename(columns=renamed)
                yield pd.concat([rows, records], axis=1)
            if is_interrupted():
                signals.deliver(signal.SIGINT)
                raise KeyboardInterrupt
