"""The cost counter against counts in Python integers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbo_jax.common.costs import COSTS, CostCounter, decode_counts, encode_counts, record_cost


def count_costs(function, iteration_count, initial_count=0):
    counter = CostCounter()
    _, counts = counter.trace_body(function, initial_count + encode_counts([0] * len(COSTS)))
    return counter.add_static_costs(iteration_count, counts)


@jax.jit
def add_large_costs(counts, times):
    def record_large_costs():
        record_cost(times, samples=3_000_000_019)
        record_cost(bits_sent=2**32 + 5)

    return count_costs(record_large_costs, times, counts)


@given(initial=st.integers(0, 2**62), times=st.integers(0, 2**29))
def test_counts_carry_into_the_high_word(initial, times):
    totals = decode_counts(add_large_costs(encode_counts([initial] * len(COSTS)), np.int32(times)))
    assert totals["samples"] == initial + times * 3_000_000_019
    assert totals["bits_sent"] == initial + times * (2**32 + 5)


def record_round(value):
    record_cost(rounds=1)
    return value


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_costs_inside_a_call_are_counted(transform):
    assert decode_counts(count_costs(lambda: transform(record_round)(1.0), 3))["rounds"] == 3


def test_costs_inside_an_unsupported_primitive_are_rejected():
    function = jax.custom_jvp(record_round)
    function.defjvp(lambda primals, tangents: (*primals, *tangents))
    with pytest.raises(ValueError, match="inside custom_jvp_call"):
        count_costs(lambda: function(jnp.ones(())), 1)
