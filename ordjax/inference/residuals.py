"""Residuals of ordinal outcomes."""

import numpy as np
import pandas as pd

from ordjax.core.links import LINKS
from ordjax.errors import as_seed, checks_keywords, choose
from ordjax.fitting.fitted import Fitted


@checks_keywords
def residuals(
    fit: Fitted, kind: str = "probability", *, effects: str = "average", seed: int | None = None
) -> pd.Series | pd.DataFrame:
    """A residual for each row of the data, NaN for those not used; a column per outcome if two.

    "probability" is P(Y < y) - P(Y > y). "surrogate" is a random draw of the latent error given y,
    which has the link's distribution if the model is right. Both rise with the outcome.

    The probabilities are averaged over any random `effects`, so the residuals keep those
    distributions, and a group's are correlated. With "groups" they are conditional on each group's
    modes, which shows what is left within groups, but too little of it where groups are small.
    """
    choose("kind", kind, ["probability", "surrogate"])
    choose("effects", effects, ["average", "groups"])
    y, response = fit.design.y, fit.response(effects)
    lower, higher = np.empty((2, *y.shape))
    for part, place in enumerate(fit.likelihood.places(y)):
        above, below = response.above(part, np.array([place.upper, place.lower]))
        lower[part] = np.where(place.lowest, 0, below[0])
        higher[part] = np.where(place.highest, 0, above[1])
    values = lower - higher
    if kind == "surrogate":
        above = higher + np.random.default_rng(as_seed(seed)).random(y.shape) * (1 - lower - higher)
        above = np.clip(above, np.finfo(float).tiny, 1 - np.finfo(float).eps)
        links = [LINKS[margin.link] for margin in fit.likelihood.margins]
        values = np.stack([-link.quantile(p, np) for link, p in zip(links, above, strict=True)])
    values[fit.design.missing] = np.nan
    names = [outcome.name for outcome in fit.layout.outcomes]
    table = pd.DataFrame(fit.design.among_all(values.T), fit.design.frame.index, names)
    return table.squeeze("columns")
