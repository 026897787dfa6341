"""Plots of a fit.

Each draws on the matplotlib axes `ax`, or on new ones, and returns them. A plot of several panels
divides the place of those axes, and returns the first panel. `labels` gives text for variables,
outcomes and levels, as in `oj.side_by_side`.
"""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error

from ordjax.plot.caterpillar import random_effects
from ordjax.plot.checks import calibration, odds_by_cut, profile
from ordjax.plot.curves import mean, odds_ratios, probabilities
from ordjax.plot.forests import forest, marginal_effects, subgroups
from ordjax.plot.shares import bars, joint

__all__ = [
    "bars",
    "calibration",
    "forest",
    "joint",
    "marginal_effects",
    "mean",
    "odds_by_cut",
    "odds_ratios",
    "probabilities",
    "profile",
    "random_effects",
    "subgroups",
]
