"""The experiments of Yang, Zhang and Wang (2022), for `dsbo reproduce`.

Each of `tuning`, `policy`, `accuracy`, `rates` and `nonconvex` has `measure`, which returns
a table, and `summarise` and `draw`, which take that table.
"""

from . import accuracy, nonconvex, policy, rates, tuning
from .report import reproduce
from .scale import FULL, QUICK, Scale

__all__ = [
    "FULL",
    "QUICK",
    "Scale",
    "accuracy",
    "nonconvex",
    "policy",
    "rates",
    "reproduce",
    "tuning",
]
