"""What each row does to a fit, from that one fit."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd

from ordjax.core import cells
from ordjax.core.derivatives import row_derivatives
from ordjax.core.likelihood import Likelihood, Rows
from ordjax.core.scores import slot_loadings
from ordjax.engine.kernel import jit
from ordjax.engine.rowwise import map_rows
from ordjax.errors import ModelError
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.scores import scores
from ordjax.penalties import Firth


class LeaveOneOut(NamedTuple):
    """Per row of the data, with one of its observations left out of the fit."""

    params: pd.DataFrame
    loglik: pd.Series
    """That observation's log-probability under those estimates."""
    total: float
    """The weighted sum of `loglik`, which estimates the log-likelihood of new data."""


def influence_values(fit: Fitted, positions: np.ndarray) -> np.ndarray:
    """The derivatives (rows used, positions) of estimates in the rows' weights."""
    return scores(fit) @ Covariance.of(fit.standard).times(fit.jacobian(positions).T)


def _require_smooth(fit: Fitted) -> None:
    if fit.status != "converged" or isinstance(fit.settings.penalty, Firth):
        raise ModelError(
            "This needs a converged maximum of the likelihood, or of a ridge penalty. Use "
            "oj.jackknife."
        )


def influence(fit: Fitted, standardize: bool = False) -> pd.DataFrame:
    """How much each coefficient rises per unit of each row's weight; in standard errors if
    `standardize`.

    Rows not used are NaN. The intercepts of an outcome with 32 levels or more are left out.
    """
    _require_smooth(fit)
    positions = np.flatnonzero(fit.shown)[fit.likelihood.band :]
    values = influence_values(fit, positions) / (fit.solution.se[positions] if standardize else 1)
    return pd.DataFrame(
        fit.design.among_all(values), fit.design.frame.index, fit.index[fit.likelihood.band :]
    )


@jit
def _without_each(
    likelihood: Likelihood, params: Any, root: Any, x: Any, y: Any, share: Any
) -> tuple[Any, Any]:
    """One Newton step of the fit without a row. Woodbury's identity keeps it within the row's
    slots.
    """
    row, cuts = row_derivatives(likelihood, params, Rows(x, y, share))
    loadings = jnp.stack(slot_loadings(likelihood, root, x, cuts))
    slots = range(len(loadings))
    gradient = jnp.stack([row.first[a] for a in slots], -1) * share[:, None]
    hessian = jnp.array(
        [[row.second[min(a, b), max(a, b)] for a in slots] for b in slots]
    ).transpose(2, 0, 1)
    spread = jnp.einsum("akn,bkn->nab", loadings, loadings)
    pull = -jnp.linalg.solve(
        jnp.eye(len(slots))[None] + share[:, None, None] * hessian @ spread, gradient[..., None]
    )[..., 0]
    moves, places = iter(jnp.einsum("nab,nb->an", spread, pull)), likelihood.places(y)
    values = [
        [value + next(moves) for value in own] for own in likelihood.values(params, x, places)
    ]
    return root @ jnp.einsum("akn,na->kn", loadings, pull), cells.log_probability(
        *likelihood.cell(values, places)
    )


def leave_one_out(fit: Fitted) -> LeaveOneOut:
    """Approximate each leave-one-out fit by one Newton step. `oj.jackknife` really refits."""
    _require_smooth(fit)
    if fit.likelihood.band:
        raise ModelError(
            "With this many levels, leaving a row out may remove its level. Use influence."
        )
    x, y, weights = fit.rows()
    share, standard = weights if fit.sampling.weighted else np.minimum(weights, 1), fit.standard
    steps, loglik = map_rows(
        _without_each,
        (fit.likelihood, standard.params, standard.root),
        x,
        y,
        share,
        per_row=8 * len(standard.root),
    )
    loglik = np.where(np.isnan(loglik), -np.inf, loglik)
    params = standard.coordinates.restore(fit.likelihood, standard.params + steps.T)[0][
        :, fit.shown
    ]
    among, index = fit.design.among_all, fit.design.frame.index
    return LeaveOneOut(
        pd.DataFrame(among(params), index, fit.index),
        pd.Series(among(loglik), index, name="loglik"),
        float(weights @ loglik),
    )
