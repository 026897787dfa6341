"""An estimator without data, for direct tests of its parts."""

from ordjax.backend.routing import plan_for
from ordjax.core.likelihood import Likelihood, Margin
from ordjax.core.predictors import Predictor, Term
from ordjax.estimation.solution import Estimator


def estimator_for(columns, scaled=False):
    """A logit model of three levels. If `scaled`, its last column is in the scale instead."""
    slopes = columns - scaled
    intercepts = Term("intercept", "each", None, range(2))
    location = Predictor(
        2, (intercepts, Term("slope", "uniform", range(slopes), range(2, 2 + slopes)))
    )
    scale = Term("scale", "uniform", range(slopes, columns), range(2 + slopes, 2 + columns))
    likelihood = Likelihood(
        (Margin("logit", location, Predictor(1, (scale,)) if scaled else None),)
    )
    return Estimator(likelihood, plan_for(likelihood, 100, 1))
