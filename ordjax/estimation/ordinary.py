"""The verdict on a plain Newton search, and its results in the user's units.

It is written once for NumPy, with an axis of data sets, and for one data set in compiled code.
"""

from typing import Any, NamedTuple

import numpy as np

from ordjax.backend.problem import SolveResult
from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Criterion, Status
from ordjax.estimation.multistart import has_singular_effects, has_weak_association
from ordjax.estimation.objective import effective_parameters, unpenalised
from ordjax.estimation.solution import CONVERGED, Solution, Standardised, in_user_units, row_squares

QUICK_STEPS = 11
_WORST_INFLATION = 1e7
"""Past this variance inflation, centring alone leaves too few digits for the standard errors."""


class Verdict(NamedTuple):
    settled: Any
    """Has it converged to a valid, well-conditioned maximum that has no likely rival?"""
    params: Any
    se: Any
    loglik: Any
    nobs: Any
    df: Any
    iterations: Any
    active: Any
    cov_factor: Any = None

    def as_solution(self, dropped: np.ndarray) -> Solution:
        """It holds only where the search is settled."""
        never = np.zeros(dropped.shape, bool)
        return Solution(
            params=self.params,
            se=self.se,
            point=self.params,
            loglik=self.loglik,
            nobs=self.nobs,
            df=self.df,
            status=np.full(len(dropped), CONVERGED),
            iterations=self.iterations,
            dropped=dropped,
            aliased=never,
            confounded=never,
            constrained=np.zeros(len(dropped), bool),
            active=self.active,
            cov_factor=self.cov_factor,
        )


def judge(
    likelihood: Likelihood,
    coordinates: Coordinates,
    criterion: Criterion,
    result: SolveResult,
    local: Any,
    constrain: Any,
) -> tuple[Verdict, Standardised]:
    """`local` and `constrain` are those of `Overrides` and `Estimator`."""
    endpoint, information = result.endpoint, result.derivatives.information
    cov_factor = endpoint.cov_factor * criterion.free[..., None]
    variance = row_squares(cov_factor)[..., likelihood.band :]
    inflation = (variance * information.dense_block.diagonal(0, -2, -1)).max(-1, initial=0)
    settled = (endpoint.status == Status.CONVERGED) & (inflation < _WORST_INFLATION)
    # No data set's range exceeds this, and the fallback judges each by its own.
    settled &= local | ~has_weak_association(likelihood, cov_factor, 2 * criterion.max_abs_x)
    settled &= local | ~has_singular_effects(likelihood, endpoint.params, criterion.free)
    settled &= ~(result.invalid.any(-1) & constrain)
    standard = Standardised(coordinates, endpoint.params, cov_factor, information)
    params, se, user_cov_factor = in_user_units(likelihood, standard, endpoint.band_variance)
    verdict = Verdict(
        settled,
        params,
        se,
        unpenalised(criterion, endpoint),
        criterion.weight,
        effective_parameters(criterion, cov_factor),
        endpoint.iterations,
        result.invalid,
        user_cov_factor,
    )
    return verdict, standard
