"""Saving a run, resuming it, and loading its solution. docs/checkpoints.md has the formats."""

from .loading import SavedSolution, load_checkpoint
from .saver import RunSaver

__all__ = ["RunSaver", "SavedSolution", "load_checkpoint"]
