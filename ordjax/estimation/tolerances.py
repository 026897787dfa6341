"""Every tuned number of the rules for hard data. Judge a change by `python -m tests.fuzz`.

Parameters are in standard coordinates. Information is per unit of total weight, so about one is
ordinary. A log-likelihood is per unit of total weight too, unless it is called absolute.
"""

# Newton's method: multistart.search

SCREENING_STEPS = 20
"""What every start gets before the starts are compared."""
MAX_STEPS = 80
"""What a search may then take to finish."""
DISCARD_GAP = 3
"""The absolute log-likelihood by which a search may trail the best one after screening."""
SAME_MAXIMUM = 1e-9
"""Searches whose log-likelihoods are this close have found the same maximum."""
NEGLIGIBLE_GAIN = 1e-7
"""An absolute gain in log-likelihood that ends a search along a heavy tail."""

# Several maxima: multistart.starting_points

WEAK_ASSOCIATION = 3
"""The standard error of a log odds ratio from which it can have a rival maximum."""
OUTLYING, EXTREME = 6, 1e5
"""Distances of a row from the median, in typical deviations. An extreme row hides the others."""
FEWEST_STARTS, MOST_STARTS, FEW_OBSERVATIONS = 4, 48, 25 / 3
"""The most are for up to that many observations per parameter. Their number falls from there."""
MIXED_STARTS = 4
"""The most with random effects, where each costs an integration."""
SINGULAR = 1e-3
"""An entry on the diagonal of the effects' L that counts as none."""
STRETCHES = (0, 3, 0.25)
"""The multiples of the plain fit's location from which the starts move away, in turn."""
SLOPE_MOVES, SCALE_MOVES, ASSOCIATION_MOVES, EFFECT_MOVES = (0.25, 4), (0.5, 5), (3, 20), (1, 2)
"""The shortest and the longest move of each group of parameters."""

# Path following: continuation.follow_path

STRENGTHS: tuple[float, ...] = (1e-4, 1e-6, 1e-8, 1e-10)
"""The weight of each row of the barrier, at each stage."""
BARRIER_ZERO = STRENGTHS[-1] ** 0.5
"""Below this, a slack or an information is of the order of the barrier, and not of the data."""
RIDGE = 1e-3
"""The ridge penalty, as a multiple of the strength."""
BARRIER_STEPS = 500
"""In place of MAX_STEPS under a barrier: along a curved boundary, Newton's steps are short."""
PATH_TOLERANCE = 1e-4
"""The most that a path's last stage may gain, and that its end may lie below a plain search."""
BARRIER_ROWS = 1024
"""How many rows the barrier starts with."""

# The status: classification.classify

FLAT, FLAT_AT_A_MAXIMUM = 1e-6, 1e-8
"""Information that counts as none; the second where Newton's method has plainly converged."""
WEAK = 1e-3
"""Information that counts only if it comes from the data."""
ARTIFICIAL = 0.25
"""The share of weak information that may be rounding, and the share that must outlast a stage."""
BLURRED = 0.02
"""The share of rounding in the information that moves a standard error by 1%."""
KINK = 1e8
"""A curvature, per unit of a row's predictor, that only an infinite parameter produces."""
INFINITE_LOG_SCALE = 10
"""Per typical deviation of its column."""
NO_EFFECT = 1e-4
"""A random effect that moves no row's predictor by more, per standard deviation, is zero."""
