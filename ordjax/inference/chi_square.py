"""Chi-square tests of the engine's solutions, one or many."""

from typing import Any

import numpy as np
import scipy

from ordjax.estimation.solution import NOT_CONVERGED, Solution

TESTS = ("wald", "score", "lr")


def chi_square(statistic: Any, df: Any) -> dict[str, Any]:
    """The columns of a test. One without degrees of freedom has no p-value."""
    df, size = np.asarray(df), np.maximum(statistic, 0)
    # One degree of freedom, the usual case, has a form that is many times quicker.
    p = np.asarray(scipy.special.erfc(np.sqrt(size / 2)))
    scipy.special.chdtrc(np.where(df > 0, df, np.nan), size, out=p, where=df != 1)
    return {"statistic": statistic, "df": df, "p": p[()]}


def likelihood_ratio(full: Solution, null: Solution) -> Any:
    """The statistic, or NaN unless both searches reached their maximum."""
    reached = np.maximum(full.status, null.status) < NOT_CONVERGED
    return np.where(reached, np.maximum(2 * (full.loglik - null.loglik), 0), np.nan)[()]


def wald_statistics(found: Solution, tested: np.ndarray) -> np.ndarray:
    """Each lane's statistic for some parameters, leaving out those that the lane dropped."""
    live = ~found.dropped[:, tested]
    scaled = np.where(live, found.params[:, tested] / found.se[:, tested], 0)
    root = np.nan_to_num(found.cov_factor[:, tested] / found.se[:, tested, None]) * live[..., None]
    precision = np.linalg.pinv(root @ root.mT, hermitian=True)
    return (scaled[:, None] @ precision @ scaled[..., None])[:, 0, 0]
