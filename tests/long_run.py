"""A run to be interrupted. Arguments: its directory, the seconds between saves, and its steps."""

import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np

import dsbo_jax as dsbo


def upper(x, y, row):
    return jnp.sum((y - row) ** 2) / 2


def lower(x, y, row):
    return jnp.sum((y - x * row) ** 2) / 2


def get_first_entry(x, y):
    return x[0]


def build_arguments(**changes):
    rows = 1 + np.arange(30).reshape(5, 3, 2) / 32
    data = dsbo.Shards.stacked(rows), dsbo.Shards.stacked(rows[::-1])
    return {
        "problem": dsbo.Problem(upper, lower, np.zeros(2), np.zeros(2), *data),
        "network": dsbo.networks.ring(5),
        "solver": dsbo.DSBO(dsbo.schedules.PolynomialDecay(0.05), 0.25),
        "key": jax.random.key(3),
        "metrics": {"x/first": get_first_entry},
    } | changes


if __name__ == "__main__":
    # A shell makes a background job ignore Ctrl-C, and its children too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    directory, seconds, steps = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
    dsbo.solve(
        **build_arguments(),
        steps=steps,
        every=997,
        checkpoint=directory,
        checkpoint_seconds=seconds,
    )
