"""Detection of a finite loader whose rows come in a fixed order with a drifting distribution."""

import itertools

import jax
import numpy as np
import pytest

import dsbo_jax as dsbo
from dsbo_jax.bilevel.data import epoch_reader
from dsbo_jax.bilevel.data.drift import RowSample, has_drift
from dsbo_jax.bilevel.data.row_range import RowRange

ROW_COUNT, BATCH_SIZE = 8000, 50
NOISE = np.random.default_rng(0).normal(size=(ROW_COUNT, 6))
POSITIONS = np.arange(ROW_COUNT)
DRIFTING_COLUMNS = {
    "two classes": POSITIONS >= ROW_COUNT // 2,
    "rare last class": POSITIONS >= ROW_COUNT - 60,
    "sorted feature": np.sort(NOISE[:, 0]),
    "weak trend": NOISE[:, 0] + POSITIONS / ROW_COUNT,
    "growing variance": NOISE[:, 0] * (1 + 2 * POSITIONS / ROW_COUNT),
    "blocks": POSITIONS // 200 % 2,
    "heavy tails": np.sort(1 / NOISE[:, 0]),
}


def generate_batches(rows):
    return (rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE))


class UnsizedLoader:
    def __init__(self, create_iterator):
        self.create_iterator = create_iterator

    def __iter__(self):
        yield from self.create_iterator()


class ReshufflingLoader:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return ROW_COUNT // BATCH_SIZE

    def __iter__(self):
        yield from generate_batches(self.generator.permutation(ROW_COUNT))


class SharedCursorLoader:
    def __iter__(self):
        self.batches = generate_batches(POSITIONS)
        return self

    def __next__(self):
        return next(self.batches)


def create_shared_stream(run_length):
    batches = generate_batches(np.arange(10 * ROW_COUNT) // run_length)
    return UnsizedLoader(lambda: batches)


def read_rows(data, row_count):
    rows = RowRange(jax.random.key(0), 0, row_count // data.agents, row_count // data.agents)
    return np.asarray(data.read_rows(rows, data.agents).samples)


@pytest.mark.parametrize("name", DRIFTING_COLUMNS)
def test_drift_in_one_column_is_detected_until_rows_are_shuffled(name):
    rows, generator = (
        np.column_stack([NOISE[:, 1:], DRIFTING_COLUMNS[name]]),
        np.random.default_rng(1),
    )
    assert has_drift(rows)
    assert not any(has_drift(generator.permutation(rows)) for _ in range(10))


def test_constant_alternating_and_short_columns_have_no_drift():
    assert not has_drift(np.column_stack([np.ones(ROW_COUNT), POSITIONS % 3]))
    assert not has_drift(np.arange(10.0)[:, None])


def test_sample_is_bounded_ordered_and_uniform():
    sample = RowSample()
    for batch in np.arange(10**6).reshape(100, -1):
        sample.add_rows([batch])
    rows = sample.get_rows()[:, 0]
    assert sample.row_count == 10**6
    assert 2**14 < len(rows) <= 2**16
    assert (np.diff(rows) > 0).all()
    assert rows.mean() == pytest.approx(5e5, rel=0.01)


@pytest.mark.parametrize(
    ("create_loader", "expected"),
    [
        (lambda: list(generate_batches(POSITIONS)), ROW_COUNT // 4),
        (lambda: UnsizedLoader(lambda: generate_batches(POSITIONS // 4000)), ROW_COUNT // 4),
        (SharedCursorLoader, ROW_COUNT // 4),
        (lambda: list(generate_batches(NOISE)), 0),
        (ReshufflingLoader, 0),
        (lambda: generate_batches(np.arange(10 * ROW_COUNT)), 0),
        (lambda: (np.full(BATCH_SIZE, index) for index in itertools.count()), 0),
        (lambda: create_shared_stream(1), 0),
        (lambda: create_shared_stream(ROW_COUNT), 0),
    ],
)
def test_count_leaves_the_rows_of_a_run_unchanged(create_loader, expected):
    counted, reference = (dsbo.Loaders.split(create_loader(), 4, 5) for _ in range(2))
    assert [counted.count_ordered_rows() for _ in range(2)] == [expected] * 2
    np.testing.assert_array_equal(*(read_rows(v, 2 * ROW_COUNT) for v in (counted, reference)))


def test_count_is_the_maximum_over_the_loaders_of_all_agents():
    def create_loader(labels):
        return list(zip(generate_batches(NOISE), generate_batches(labels), strict=False))

    loaders = [create_loader(POSITIONS % 2), create_loader(POSITIONS[:3000] // 1000)]
    assert dsbo.Loaders(loaders, 5).count_ordered_rows() == 3000


def test_sorted_rows_with_a_small_shuffle_buffer_are_detected():
    generator = np.random.default_rng(0)
    loader = UnsizedLoader(
        lambda: generate_batches(np.argsort(POSITIONS + generator.exponential(300, ROW_COUNT)))
    )
    assert dsbo.Loaders([loader], 5).count_ordered_rows() == ROW_COUNT


def test_scan_of_an_unsized_loader_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(epoch_reader, "MAX_SCANNED_ITEMS", 100)
    loader = UnsizedLoader(lambda: (np.full(BATCH_SIZE, index) for index in itertools.count()))
    assert dsbo.Loaders([loader], 5).count_ordered_rows() == 0


def test_shards_report_no_ordered_rows():
    assert dsbo.Shards([POSITIONS]).count_ordered_rows() == 0
