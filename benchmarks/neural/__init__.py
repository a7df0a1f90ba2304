"""Benchmarks whose lower level is a neural network. Run `python -m benchmarks.neural --help`."""
