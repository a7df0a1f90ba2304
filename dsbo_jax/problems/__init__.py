"""Predefined problems."""

from .cleaning import cleaning
from .few_shot import few_shot
from .gpt2_files import load_gpt2, save_gpt2
from .hyperparameters import accuracy, hyperparameters
from .lasso import LogPenalties, lasso
from .linear import Linear
from .loss_tuning import ClassLoss, loss_tuning
from .mixture import mixture
from .policy_evaluation import policy_evaluation, random_chain
from .quadratic import quadratic
from .representation import representation
from .risk_averse import Plan, portfolio, random_returns, risk_averse
from .solved import Solved
from .tolls import Roads, tolls
from .transformer import Transformer

__all__ = [
    "ClassLoss",
    "Linear",
    "LogPenalties",
    "Plan",
    "Roads",
    "Solved",
    "Transformer",
    "accuracy",
    "cleaning",
    "few_shot",
    "hyperparameters",
    "lasso",
    "load_gpt2",
    "loss_tuning",
    "mixture",
    "policy_evaluation",
    "portfolio",
    "quadratic",
    "random_chain",
    "random_returns",
    "representation",
    "risk_averse",
    "save_gpt2",
    "tolls",
]
