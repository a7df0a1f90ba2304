"""The names that the help text lists. This module imports nothing, so `--help` is fast."""

PROBLEMS = (
    "hyperparameters, policy-evaluation, portfolio, cleaning, representation, words, few-shot, "
    "long-tail, mixture, lasso, tolls"
)
NETWORKS = "ring, complete, star, path, torus, exponential, random, one-peer-exponential, base-two"
SOLVERS = (
    "self-tuning, alternating, dsbo, sparkle, extra, tracking, d-soba, sldbo, ma-dsbo, dsgda-gt, "
    "saba, srba, mdbo, vrdbo, f2sa, meha, lead, beer, local, push-pull, simfbo, c-soba, fednest, "
    "dense, federated, dbsa, dsgd"
)
COSTS = "samples, hvps, rounds, floats, bits, time"
