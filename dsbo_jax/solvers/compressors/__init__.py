"""Compression of the messages that agents send."""

from ..parts import Compressor
from .quantise import Quantise
from .sparsify import RandomK, TopK

__all__ = ["Compressor", "Quantise", "RandomK", "TopK"]
