"""The moving grid of `tune`, on losses with a closed form."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbo_jax.driver.tuning.grid import MovingGrid


def search_grid(values, compute_loss, bounds=None, is_accepted=lambda cell: True, traced=None):
    """Return the best cell and every cell that was tried, once the best is not on an edge."""
    grid = MovingGrid(values, values if traced is None else traced, bounds or {}, is_accepted)
    cells = []
    for _ in range(100):
        window = grid.list_window()
        cells += map(grid.get_cell, window)
        grid.scores |= {index: (compute_loss(**grid.get_cell(index)),) for index in window}
    assert not grid.find_edges(grid.find_best())
    assert len(cells) == len(grid.scores)
    return grid.get_cell(grid.find_best()), cells


@given(st.integers(-8, 8), st.integers(-8, 8), st.integers(2, 4), st.booleans())
def test_search_finds_the_minimum_of_a_separable_loss(first, second, size, is_traced):
    values = [10.0**exponent for exponent in range(size)]
    best, _ = search_grid(
        {"a": values, "b": values[::-1], "name": ["worse", "better"]},
        lambda a, b, name: abs(math.log10(a) - first) + abs(math.log10(b) - second) - len(name),
        traced=["a", "b"] if is_traced else [],
    )
    assert best == pytest.approx({"a": 10.0**first, "b": 10.0**second, "name": "better"})


@pytest.mark.parametrize(
    ("values", "optimum", "expected"),
    [
        ([0.1, 0.3, 1.0], 30, [3, 10, 30, 100]),
        ([0.1, 0.3, 1.0], 0.01, [0.03, 0.01, 0.003, 0.001]),
        ([0.0, 0.1], 0.3, [0.3, 0.9]),
        ([0.0, 0.1, math.inf], 0, []),
        ([-2.0, -1.0], 1, [0, 1, 2]),
        ([3, 5], 10, [10, 20]),
        ([3, 5], 0, [2, 1]),
        ([0.5], 9, []),
    ],
)
def test_values_continue_the_pattern_of_the_grid(values, optimum, expected):
    _, cells = search_grid({"a": values}, lambda a: abs(a - optimum))
    added = [cell["a"] for cell in cells[len(values) :]]
    assert sorted(added) == sorted(expected)
    assert all(type(value) is type(values[0]) for value in added)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"is_accepted": lambda cell: cell["a"] <= 1}, 1),
        ({"bounds": {"a": (-math.inf, 0.95)}}, 0.95),
    ],
)
def test_search_ends_at_a_limit(options, expected):
    best, cells = search_grid({"a": [0.1, 0.3]}, lambda a: -a, **options)
    assert best["a"] == max(cell["a"] for cell in cells) == expected


@given(st.integers(-8, 8), st.integers(-8, 8), st.sampled_from([-1, 1]), st.sampled_from([-1, 1]))
def test_search_recovers_from_failures_in_any_direction(first, second, first_sign, second_sign):
    def compute_loss(a, b):
        distances = first_sign * (math.log10(a) - first), second_sign * (math.log10(b) - second)
        return sum(distances) if min(distances) > -0.5 else math.inf

    best, _ = search_grid({"a": [1.0, 10.0], "b": [1.0, 10.0]}, compute_loss)
    assert best == pytest.approx({"a": 10.0**first, "b": 10.0**second})


def test_expansion_keeps_the_initial_values_of_other_settings():
    values = {"a": [1.0, 10.0, 100.0], "b": [1.0, 10.0]}
    best, _ = search_grid(values, lambda a, b: b if a == 100 and b > 500 else math.inf)
    assert best == {"a": 100, "b": 1000}


def test_expansion_includes_the_last_accepted_value():
    best, _ = search_grid(
        {"a": [0.1, 0.3]}, lambda a: 0 if a == 1 else math.inf, is_accepted=lambda v: v["a"] <= 1
    )
    assert best == {"a": 1}


def test_setting_without_effect_does_not_move():
    best, cells = search_grid({"a": [1.0, 2.0, 4.0]}, lambda a: 0)
    assert (best["a"], len(cells)) == (2, 3)
