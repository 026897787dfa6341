"""The parts of a row's latent variance under random effects."""

import numpy as np

from ordjax.fitting.estimates import Estimates
from ordjax.fitting.quantity import Quantity


def latent_variances(fit: Estimates, part: int, row: list[np.ndarray], own: float) -> Quantity:
    """The variance from each factor's effects, and last from the row's own error.

    That is `own` at a scale of one. Only their ratios have a meaning.
    """
    likelihood, coordinates, params = fit.working
    effects, margin = likelihood.effects, likelihood.margins[part]
    assert effects is not None
    x = coordinates.apply(np.array(row, float))
    loadings = effects.loadings(params, x, len(likelihood.margins))[part, :, 0]
    own = own / margin.rescaled(np.ones((1, 1)), params, x).item() ** 2
    values = np.append(np.bincount(effects.factors, loadings**2), own)
    gradients = np.zeros((len(values), likelihood.size))
    for param, column, of_part, _, normal in zip(*effects[:5], strict=True):
        if of_part == part:
            gradients[effects.factors[normal], param] = 2 * loadings[normal] * x[column, 0]
    for term in margin.scale.terms if margin.scale else ():
        gradients[-1, term.params] = 2 * own * term.covariates(x)[:, 0]
    return Quantity(values, gradients)
