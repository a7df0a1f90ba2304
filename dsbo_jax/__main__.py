"""Entry point of `python -m dsbo_jax`, which runs the `dsbo` command."""

from .experiments.cli import main

if __name__ == "__main__":
    main()
