"""The solvers. Single-loop solvers are composed of parts, and each other solver has a module."""

from . import compressors, directions, estimators, exchanges, hypergradients
from .alternating import Alternating
from .base import Solver
from .composed import Composed
from .dbsa import DBSA
from .dense import DenseDSBO
from .dsbo import DSBO
from .dsgd import DSGD
from .federated import Federated
from .fednest import FedNest
from .madsbo import MADSBO
from .presets import (
    CSOBA,
    DSGDAGT,
    DSOBA,
    F2SA,
    MDBO,
    MEHA,
    SABA,
    SLDBO,
    SRBA,
    VRDBO,
    SimFBO,
    Sparkle,
)
from .self_tuning import SelfTuning
from .with_optax import WithOptax

__all__ = [
    "CSOBA",
    "DBSA",
    "DSBO",
    "DSGD",
    "DSGDAGT",
    "DSOBA",
    "F2SA",
    "MADSBO",
    "MDBO",
    "MEHA",
    "SABA",
    "SLDBO",
    "SRBA",
    "VRDBO",
    "Alternating",
    "Composed",
    "DenseDSBO",
    "FedNest",
    "Federated",
    "SelfTuning",
    "SimFBO",
    "Solver",
    "Sparkle",
    "WithOptax",
    "compressors",
    "directions",
    "estimators",
    "exchanges",
    "hypergradients",
]
