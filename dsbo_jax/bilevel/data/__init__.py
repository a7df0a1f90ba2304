"""Data sources: finite shards, simulators and Python iterators."""

from . import splits
from .loaders import Loaders
from .shards import Shards
from .source import NoData, Source
from .sparse import SparseRows
from .stream import Stream

__all__ = ["Loaders", "NoData", "Shards", "Source", "SparseRows", "Stream", "splits"]
