"""Each part of `Composed` equals a NumPy loop of its rule, step for step and at the same cost."""

import dataclasses
import re
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dsbo_jax as dsbo
from dsbo_jax import compressors, directions, estimators, exchanges, networks
from dsbo_jax.bilevel.data.shuffles import draw_epoch_indices
from dsbo_jax.bilevel.data.source import BatchId
from dsbo_jax.driver.run import Run
from tests.reference import KEY, W

K, N, BATCH, STEPS = 4, 3, 2, 7
ALPHA, GAMMA = 0.1, 0.2
A, I = np.array([ALPHA, GAMMA, GAMMA])[:, None, None], np.eye(K)  # noqa: E741
SIZES, RNG = np.array([5, 2, 3, 4]), np.random.default_rng(0)
# A row of g is (H, B), and one of f a target.
ROOTS = [RNG.normal(size=(n, N, N)) / 2 for n in SIZES]
LOWER = [(np.eye(N) + r @ r.mT, RNG.normal(size=r.shape)) for r in ROOTS]
UPPER = [RNG.normal(size=(n, N)) for n in SIZES]
X0, Y0 = RNG.normal(size=(2, N))


def compute_upper_loss(x, y, target):
    return (jnp.sum((y - target) ** 2) + x @ x) / 2


def compute_lower_loss(x, y, row):
    return y @ row[0] @ y / 2 - y @ row[1] @ x


class ReferenceAgents:
    """A problem whose w is one array (3, agents, N). The library only draws the rows."""

    def __init__(self):
        data = dsbo.Shards(UPPER, BATCH), dsbo.Shards(LOWER, BATCH)
        self.problem, self.costs = (
            dsbo.Problem(compute_upper_loss, compute_lower_loss, X0, Y0, *data),
            Counter(),
        )
        self.w0 = np.repeat(np.array([X0, Y0, 0 * Y0])[:, None], K, axis=1)

    def draw_indices(self, t, level, draw=0):
        data = self.problem.sources[level]
        return np.asarray(data.draw_batch(BatchId(KEY, t, 2 * draw + level), K).indices)

    def compute_upper_term(self, w, rows):
        target = np.array([shard[r].mean(0) for shard, r in zip(UPPER, rows, strict=True)])
        return np.array([w[0], 0 * w[1], target - w[1]])

    def compute_lower_term(self, w, rows):
        h, b = (
            np.array([v[n][r].mean(0) for v, r in zip(LOWER, rows, strict=True)]) for n in (0, 1)
        )
        x, y, z = w[..., None]
        return np.array([b.mT @ z, h @ y - b @ x, h @ z])[..., 0]

    def compute_direction(self, w, t):
        return self.compute_upper_term(w, self.draw_indices(t, 0)) + self.compute_lower_term(
            w, self.draw_indices(t, 1)
        )

    def record_message(self, floats, bits=None, senders=K, messages_per_link=1):
        bits = bits or 64 * floats
        self.costs.update(rounds=1, floats_sent=senders * floats, bits_sent=senders * bits)
        self.costs.update(busiest_link_bits=messages_per_link * bits)


def build_diffusion_loop(estimate):
    """Return a loop of exact diffusion on the directions from the function `estimate`."""

    def run_loop(agents):
        w, d, memory = agents.w0, 0, {}
        for t in count():
            n = w - A * estimate(agents, w, t, memory) + d
            w = (I + W) / 2 @ n
            d = d + w - n
            agents.record_message(3 * N)
            yield w

    return run_loop


def estimate_plain(agents, w, t, memory):
    agents.costs.update(samples=2 * K * BATCH)
    return agents.compute_direction(w, t)


def estimate_storm(agents, w, t, memory, b=0.3):
    agents.costs.update(hvps=2 * K)
    e = estimate_plain(agents, w, t, memory)
    if t:
        e = e + (1 - b) * (memory["e"] - agents.compute_direction(memory["w"], t))
    memory.update(e=e, w=w)
    return e


def estimate_sarah(agents, w, t, memory):
    if t % 3:
        return estimate_storm(agents, w, t, memory, b=0)
    agents.costs.update(samples=2 * SIZES.sum(), hvps=K)
    all_indices = list(map(np.arange, SIZES))
    memory.update(
        e=agents.compute_upper_term(w, all_indices) + agents.compute_lower_term(w, all_indices), w=w
    )
    return memory["e"]


def estimate_saga(agents, w, t, memory, reshuffle=False):
    """Return the SAGA estimate. The table stores, for each row, the term of the row's batch."""
    agents.costs.update(samples=2 * K * BATCH, hvps=K)
    e = np.zeros_like(w)
    for level, term in enumerate((agents.compute_upper_term, agents.compute_lower_term)):
        tables = memory.setdefault(level, [np.zeros((n, 3, N)) for n in SIZES])
        offsets = agents.draw_indices(t, level)[:, 0] // BATCH * BATCH
        if reshuffle:
            key = BatchId(KEY, t, level).epoch_key
            offsets = BATCH * np.asarray(draw_epoch_indices(key, t, -(-SIZES // BATCH), 1))[:, 0]
        rows = [
            np.arange(n)[offset : offset + BATCH] for n, offset in zip(SIZES, offsets, strict=True)
        ]
        for k, new in enumerate(term(w, rows).swapaxes(0, 1)):
            e[:, k] += new - tables[k][offsets[k]] + tables[k].mean(0)
            tables[k][rows[k]] = new
    return e


def run_meha(agents):
    def estimate_penalty(agents, w, t, memory):
        agents.costs.update(hvps=0)
        weight, (x, y, z) = 2.0 + t, w
        rows = agents.draw_indices(t, 1)
        (gx, gy, _), (gx_at_z, gz, _) = (
            agents.compute_lower_term(np.array([x, v, -v]), rows) for v in (y, z)
        )
        fx, _, minus_fz = agents.compute_upper_term(np.array([x, z, z]), agents.draw_indices(t, 0))
        proximal_term = (y - z) / 3
        return np.array(
            [
                fx + weight * (gx_at_z - gx),
                gy + proximal_term,
                gz - minus_fz / weight + proximal_term,
            ]
        )

    agents.w0[2] = Y0
    return build_diffusion_loop(estimate_penalty)(agents)


def run_local(agents):
    w, d = agents.w0, 0
    for t in count():
        w = w - A * agents.compute_direction(w, t) + d / 3
        if t % 3 == 2:
            correction = (W - I) / 2 @ w
            w, d = w + correction, d + correction
            agents.record_message(3 * N)
        yield w


def build_tracking_loop(update, mixing=W, b=1.0):
    def run_loop(agents):
        w, tracker, previous_e = agents.w0, 0 * agents.w0, 0
        for t in count():
            e = (1 - b) * previous_e + b * agents.compute_direction(w, t)
            tracker, previous_e = mixing @ tracker + e - previous_e, e
            w = update(w, A * tracker)
            agents.record_message(6 * N)
            yield w

    return run_loop


DIGRAPH = nx.DiGraph([(0, 1), (1, 2), (2, 3), (3, 0), (0, 2), (3, 1), (0, 3)])
ADJACENCY = nx.to_numpy_array(DIGRAPH, range(K)).T + I
ROW_STOCHASTIC, COLUMN_STOCHASTIC = (
    ADJACENCY / ADJACENCY.sum(1, keepdims=True),
    ADJACENCY / ADJACENCY.sum(0),
)


def keep_largest_entry(v):
    return np.where(np.abs(v) == np.abs(v).max(-1, keepdims=True), v, 0)


def run_beer(agents):
    w, h, k, tracker, previous_e = agents.w0, agents.w0, 0 * agents.w0, 0, 0
    for t in count():
        e = agents.compute_direction(w, t)
        tracker, previous_e = tracker + 0.3 * (W - I) @ k + e - previous_e, e
        k = k + keep_largest_entry(tracker - k)
        w = w - A * tracker + 0.3 * (W - I) @ h
        h = h + keep_largest_entry(w - h)
        agents.record_message(6, 6 * (64 + 2))
        yield w


class HalvingCompressor(compressors.Compressor):
    """C(v) = v / 2, which is deterministic and shows where C is applied."""

    def contracted(self, v, key):
        return v / 2

    unbiased = contracted

    def kept(self, n):
        return 0.4

    def size(self, n, float_bits):
        return 1, 5


def run_lead(agents):
    w, h, d = agents.w0, agents.w0, 0
    for t in count():
        n = w - A * agents.compute_direction(w, t) + d
        u = (n - h) / 2
        correction = 0.7 / 2 * (W - I) @ (h + u)
        w, d, h = n + correction, d + correction, h + 0.4 * u
        agents.record_message(3, 15)
        yield w


SERVER = exchanges.Server(0.5, 2)


def run_scaffold(agents):
    w, c = agents.w0, 0 * agents.w0
    for t in count(0, 2):
        sampled = np.asarray(SERVER.working(dsbo.Gossip(dsbo.Network(W), t, KEY), K))
        assert sampled.sum() == 2
        w, estimates = w.copy(), []
        for step in (t, t + 1):
            agents.costs.update(samples=2 * 2 * BATCH, hvps=2)
            estimates.append(agents.compute_direction(w, step))
            w[:, sampled] -= (A * (estimates[-1] + c.mean(1, keepdims=True) - c))[:, sampled]
            if step > t:
                w[:] = w[:, sampled].mean(1, keepdims=True)
                c[:, sampled] = np.mean(estimates, 0)[:, sampled]
                agents.record_message(3 * N, senders=2, messages_per_link=2)
            yield w


def run_c_soba(agents):
    w = agents.w0
    for t in count():
        w = w - A * (agents.compute_direction(w, t) / 2).mean(1, keepdims=True)
        agents.record_message(3, 15, messages_per_link=K)
        yield w


def run_by_level(agents):
    w, d, star = agents.w0, 0, networks.star(K).W
    for t in count():
        n = w - A * agents.compute_direction(w, t)
        lower = n[1:] + d
        w = np.array([W @ n[0], *(I + star) / 2 @ lower])
        d = d + w[1:] - lower
        agents.record_message(N)
        agents.record_message(2 * N)
        yield w


def run_fednest(agents, full_passes=True):
    def select_rows(t, level, draw):
        return list(map(np.arange, SIZES)) if full_passes else agents.draw_indices(t, level, draw)

    def compute_server_mean(v):
        agents.record_message(N, messages_per_link=K)
        return np.broadcast_to(v.mean(0), v.shape)

    def compute_lower_term(t, draw, *w):
        return agents.compute_lower_term(np.array(w), select_rows(t, 1, draw))

    x, y, _ = agents.w0
    for t in count():
        # A pass of each level and two batches, or eight batches.
        samples = 2 * SIZES.sum() + 2 * K * BATCH if full_passes else 8 * K * BATCH
        agents.costs.update(samples=samples, hvps=3 * K)
        dy, local_y = compute_server_mean(compute_lower_term(t, 0, x, y, y)[1]), y
        for draw in (1, 2):
            rows = agents.draw_indices(t, 1, draw)
            current, initial = (
                agents.compute_lower_term(np.array([x, v, y]), rows)[1] for v in (local_y, y)
            )
            local_y = local_y - GAMMA * (current - initial + dy)
        y = compute_server_mean(local_y)
        u, z = (
            compute_server_mean(
                -agents.compute_upper_term(np.array([x, y, y]), select_rows(t, 0, 0))[2]
            ),
            0,
        )
        for draw in (3, 4):
            z, u = z + u / 4, u - compute_server_mean(compute_lower_term(t, draw, x, y, u)[2]) / 4
        dx, local_x = compute_server_mean(x + compute_lower_term(t, 0, x, y, z + u / 4)[0]), x
        for _ in range(2):
            local_x = local_x - ALPHA * (local_x - x + dx)
        x = compute_server_mean(local_x)
        yield x, y


def run_half_precision(agents):
    w, copies, d = agents.w0, agents.w0, 0
    for t in count():
        n = w - A * agents.compute_direction(w, t) + d
        mantissa, exponent = np.frexp(n - copies)
        copies = copies + np.ldexp(np.round(mantissa * 2**8), exponent - 8)
        correction = (W - I) / 2 @ copies
        w, d = n + correction, d + correction
        agents.record_message(3 * N, 16 * 3 * N)
        yield w


def load_documented_exchange():
    """Return an instance of the custom exchange that the manual defines."""
    page = (Path(__file__).parents[2] / "docs" / "parts.md").read_text()
    (source,) = re.findall(r"^def round_to_bfloat16.*?(?=^solver =)", page, flags=re.M | re.S)
    namespace = {"__name__": __name__, "jax": jax, "dsbo": dsbo, "exchanges": exchanges}
    exec(source, namespace)
    return namespace["HalfPrecision"]()


class PytreeGossip(exchanges.Exchange):
    """Plain gossip of x, computed on the user's pytree with the `Space` from `for_problem`."""

    space: object = None

    def for_problem(self, problem):
        return PytreeGossip(problem.spaces[0])

    def __call__(self, w, e, a, state, network):
        x = self.space.unpack(w[0]) - a[0] * self.space.unpack(e[0])
        return network.mix((self.space.repack(x),)), state


def build_composed(**parts):
    return dsbo.Composed(ALPHA, GAMMA, **parts)


ON_STAR = exchanges.On(networks.star(K), exchanges.ExactDiffusion())
ON_PATH = exchanges.On(dsbo.Network(W), PytreeGossip())
RULES = {
    "finite differences": (
        build_composed(direction=directions.FiniteDifferences()),
        build_diffusion_loop(estimate_plain),
    ),
    "MEHA": (dsbo.MEHA(ALPHA, GAMMA, 3, lambda t: 2.0 + t), run_meha),
    "STORM": (
        build_composed(estimator=estimators.Storm(0.3)),
        build_diffusion_loop(estimate_storm),
    ),
    # The largest shard of each level has three batches.
    "SRBA": (dsbo.SRBA(ALPHA, GAMMA), build_diffusion_loop(estimate_sarah)),
    "SAGA": (build_composed(estimator=estimators.Saga()), build_diffusion_loop(estimate_saga)),
    "SABA": (dsbo.SABA(ALPHA, GAMMA), build_diffusion_loop(partial(estimate_saga, reshuffle=True))),
    "local": (build_composed(exchange=exchanges.Local(3)), run_local),
    "MDBO": (
        dsbo.MDBO(ALPHA, GAMMA, 0.4),
        build_tracking_loop(lambda w, update: w + 0.4 * (W @ w - w - update), b=0.4),
    ),
    "push-pull": (
        build_composed(exchange=exchanges.PushPull()),
        build_tracking_loop(lambda w, update: ROW_STOCHASTIC @ w - update, COLUMN_STOCHASTIC),
    ),
    "BEER": (build_composed(exchange=exchanges.Beer(compressors.TopK(1 / 3), 0.3)), run_beer),
    "LEAD": (build_composed(exchange=exchanges.Lead(HalvingCompressor(), 0.7)), run_lead),
    "server": (build_composed(exchange=SERVER), run_scaffold),
    "C-SOBA": (dsbo.CSOBA(ALPHA, GAMMA, HalvingCompressor()), run_c_soba),
    "by level": (build_composed(exchange=exchanges.ByLevel(ON_PATH, ON_STAR)), run_by_level),
    "manual": (build_composed(exchange=load_documented_exchange()), run_half_precision),
    "FedNest": (dsbo.FedNest(ALPHA, GAMMA, 4, depth=3, local_steps=2), run_fednest),
    "FedNest on batches": (
        dsbo.FedNest(ALPHA, GAMMA, 4, 3, 2, full_passes=False),
        partial(run_fednest, full_passes=False),
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_part_matches_numpy_loop(name, float64):
    (solver, loop), agents, state = RULES[name], ReferenceAgents(), None
    network = networks.directed(DIGRAPH) if name == "push-pull" else dsbo.Network(W)
    for t, w in zip(range(1, STEPS + 1), loop(agents), strict=False):
        sol = dsbo.solve(agents.problem, network, solver, steps=t, key=KEY, state=state)
        state = sol.state
        np.testing.assert_allclose([state.x, state.y], w[:2], atol=1e-9)
        assert {cost: sol.history[cost][-1] for cost in agents.costs} == dict(agents.costs)
    assert state.step == STEPS


@pytest.mark.parametrize("batched", [False, True])
def test_saba_visits_each_fixed_batch_once_per_epoch(batched):
    data = dsbo.Shards([np.zeros(n) for n in (12, 11)], BATCH)

    def compute_loss(x, y, rows):
        return jnp.mean((y - x - rows) ** 2)

    problem = dsbo.Problem(compute_loss, compute_loss, 0.0, 0.0, data, data, batched=batched)
    run = Run.from_arguments(problem, networks.ring(2), dsbo.SABA(ALPHA, GAMMA), KEY)

    def get_batch_index(t):
        return run.problem.sources[1].fetch_fixed_batch(run.draw_step(t)[1], 2)[0]

    indices = np.asarray(jax.jit(jax.vmap(get_batch_index))(jnp.arange(42))).T
    # With batched=True, the last three of 11 rows are repeated to fill three batches.
    for agent_indices, batch_count in zip(indices, (6, 6 + batched), strict=True):
        epochs = agent_indices.reshape(-1, batch_count)
        assert (np.sort(epochs) == np.arange(batch_count)).all()
        assert len(np.unique(epochs, axis=0)) > 3


@pytest.mark.parametrize(("period", "expected"), [(None, (25 + 7) // 2), (100, 100)])
def test_sarah_period_is_half_an_epoch_by_default(period, expected):
    data = (dsbo.Shards([np.zeros(n), np.zeros(9)], 4) for n in (100, 27))
    problem = dsbo.Problem(lambda x, y, _: y, lambda x, y, _: y, 0.0, 0.0, *data)
    assert estimators.Sarah(period).for_problem(problem).period == expected


def test_fednest_uses_a_batch_for_a_stream_and_a_pass_for_shards():
    def draw_target(key, agent_params):
        return jax.random.normal(key, (N,))

    stream = dsbo.Stream(draw_target, np.zeros(K), batch_size=BATCH)
    problem = dataclasses.replace(ReferenceAgents().problem, upper_data=stream)
    sol = run_one_step(dsbo.FedNest(ALPHA, GAMMA, 4, 3, 2), problem=problem)
    assert sol.history["samples"][-1] == SIZES.sum() + 5 * K * BATCH


MESSAGES = arrays(np.float32, (2, 20), elements=st.integers(-999, 999).map(lambda n: n / 128))
COMPRESSORS = [
    compressors.Quantise(1),
    compressors.Quantise(4),
    compressors.RandomK(0.2),
    compressors.TopK(0.2),
]


@pytest.mark.parametrize("compressor", COMPRESSORS, ids=repr)
@given(v=MESSAGES)
def test_compressor_contracts_and_reports_bit_count(compressor, v):
    sent, (_, bits) = np.asarray(compressor.contracted(v, KEY)), compressor.size(20, 32)
    assert np.all(np.abs(sent - v) <= np.abs(v) + 1e-6)
    if isinstance(compressor, compressors.Quantise):
        levels = (
            sent * 2 ** (compressor.bits - 1) / np.maximum(np.abs(v).max(1, keepdims=True), 1e-9)
        )
        np.testing.assert_allclose(levels, levels.round(), atol=1e-4)
        assert bits == 32 + 20 * np.ceil(np.log2(2**compressor.bits + 1))
    else:
        assert np.count_nonzero(sent, axis=1).max() <= 4
        assert bits == 4 * (32 + 5 * isinstance(compressor, compressors.TopK))


@pytest.mark.parametrize("compressor", COMPRESSORS[:3], ids=repr)
def test_unbiased_compressor_has_expected_mean_and_variance(compressor):
    v = RNG.normal(size=(1, 50)).astype(np.float32)
    draws = np.asarray(jax.vmap(compressor.unbiased, (None, 0))(v, jax.random.split(KEY, 20_000)))
    assert np.abs(draws.mean(0) - v).max() < 0.15
    assert 0.4 < draws.var(0).sum() / (v**2).sum() / (1 / compressor.kept(50) - 1) < 2


def run_one_step(solver, network=None, problem=None):
    return dsbo.solve(
        problem or ReferenceAgents().problem, network or dsbo.Network(W), solver, steps=1, key=KEY
    )


CYCLE, NOISY = (
    networks.directed(nx.cycle_graph(K, nx.DiGraph)),
    dsbo.problems.quadratic(K, noise=1).problem,
)
BEER = exchanges.Beer(compressors.TopK(0.5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: run_one_step(build_composed(), CYCLE),
            "ExactDiffusion needs links that go both ways",
        ),
        (
            lambda: run_one_step(
                build_composed(exchange=exchanges.Local(2)), networks.directed(DIGRAPH)
            ),
            "directed",
        ),
        (lambda: run_one_step(dsbo.DSBO(0.1, 0.1), networks.directed(DIGRAPH)), "PushPull"),
        (
            lambda: run_one_step(
                build_composed(exchange=BEER), networks.failing(networks.ring(K), 0.1)
            ),
            "may miss",
        ),
        (
            lambda: run_one_step(build_composed(exchange=SERVER), networks.base_two(K)),
            "talks to a server",
        ),
        (lambda: run_one_step(dsbo.SABA(0.1, 0.1), problem=NOISY), "Saga.*needs Shards"),
        (lambda: run_one_step(dsbo.SRBA(0.1, 0.1), problem=NOISY), "Sarah.*needs Shards"),
        (
            lambda: run_one_step(build_composed(exchange=exchanges.On(networks.ring(3), BEER))),
            "of 3 agents",
        ),
        (lambda: exchanges.On(CYCLE, exchanges.Extra()), "both ways"),
        (lambda: exchanges.Lead(compressors.TopK(0.5)), "biased compressor"),
        (lambda: build_composed(estimator=estimators.Saga), "the class Saga"),
        (lambda: build_composed(exchange=estimators.Plain()), "instance of Exchange"),
        (lambda: compressors.TopK(0), "share must be positive"),
        (lambda: dsbo.Federated(dsbo.DSGD(0.1)), "solver must be a DSBO.*DSGD"),
    ],
)
def test_unsupported_combination_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
