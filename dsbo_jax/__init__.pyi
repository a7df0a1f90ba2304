from . import callbacks, networks, problems, schedules
from .bilevel import prox
from .bilevel.data import Loaders, Shards, SparseRows, Stream, splits
from .bilevel.episodic import Episodic
from .bilevel.evaluation import Evaluation, evaluate
from .bilevel.oracle import Oracle
from .bilevel.problem import Problem
from .bilevel.variables import Frozen, ModelState, Private, Space
from .common.costs import modelled_seconds
from .common.devices import device_mesh
from .common.errors import ConvergenceWarning, DivergenceError
from .common.vectors import Vector
from .driver.checkpoints import SavedSolution, load_checkpoint
from .driver.solution import Solution, State
from .driver.solve import solve
from .driver.stepper import Stepper, StepperState
from .driver.sweep import sweep
from .driver.tuning import TuningTable, tune
from .networks import Network
from .networks.gossip import Gossip, Message
from .solvers import (
    CSOBA,
    DBSA,
    DSBO,
    DSGD,
    DSGDAGT,
    DSOBA,
    F2SA,
    MADSBO,
    MDBO,
    MEHA,
    SABA,
    SLDBO,
    SRBA,
    VRDBO,
    Alternating,
    Composed,
    DenseDSBO,
    Federated,
    FedNest,
    SelfTuning,
    SimFBO,
    Solver,
    Sparkle,
    WithOptax,
    compressors,
    directions,
    estimators,
    exchanges,
    hypergradients,
)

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
    "ConvergenceWarning",
    "DenseDSBO",
    "DivergenceError",
    "Episodic",
    "Evaluation",
    "FedNest",
    "Federated",
    "Frozen",
    "Gossip",
    "Loaders",
    "Message",
    "ModelState",
    "Network",
    "Oracle",
    "Private",
    "Problem",
    "SavedSolution",
    "SelfTuning",
    "Shards",
    "SimFBO",
    "Solution",
    "Solver",
    "Space",
    "Sparkle",
    "SparseRows",
    "State",
    "Stepper",
    "StepperState",
    "Stream",
    "TuningTable",
    "Vector",
    "WithOptax",
    "callbacks",
    "compressors",
    "device_mesh",
    "directions",
    "estimators",
    "evaluate",
    "exchanges",
    "hypergradients",
    "load_checkpoint",
    "modelled_seconds",
    "networks",
    "problems",
    "prox",
    "schedules",
    "solve",
    "splits",
    "sweep",
    "tune",
]
