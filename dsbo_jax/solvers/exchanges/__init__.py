"""Update and communication rules. V is (I + W) / 2, and every dual variable d starts at 0."""

from ..parts import Exchange
from .compressed import Beer, Lead
from .diffusion import ExactDiffusion, Extra, Local, Plain
from .levels import ByLevel, On
from .server import Server
from .tracking import DampedTracking, PushPull, Tracking

__all__ = [
    "Beer",
    "ByLevel",
    "DampedTracking",
    "ExactDiffusion",
    "Exchange",
    "Extra",
    "Lead",
    "Local",
    "On",
    "Plain",
    "PushPull",
    "Server",
    "Tracking",
]
