"""From the end of a search to each data set's status, and to the estimates that are finite."""

from typing import NamedTuple

import numpy as np

from ordjax.backend.batch import select
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Status
from ordjax.estimation import tolerances
from ordjax.estimation.continuation import Maximum
from ordjax.estimation.identification import ObservedLevels
from ordjax.estimation.objective import effective_parameters, unpenalised
from ordjax.estimation.solution import (
    BOUNDARY,
    CONVERGED,
    NOT_CONVERGED,
    SEPARATED,
    Solution,
    Standardised,
    in_user_units,
)
from ordjax.estimation.whitening import Whitened


class Directions(NamedTuple):
    """The columns of a covariance factor, split in two. Each has zeros for the other's."""

    determined: np.ndarray
    flat: np.ndarray
    blurred: np.ndarray
    """Per data set: has rounding spoilt the determined ones?"""


def classify(
    likelihood: Likelihood,
    white: Whitened,
    observed: ObservedLevels,
    problems: Problem,
    maximum: Maximum,
) -> Solution:
    """A fit is separated if it has a flat direction, and on the boundary if it needed a barrier.

    It has not converged if its search is unfinished, if it ended at a saddle or outside the
    constraint, if it stalled or is flat but no estimate is infinite, if its standard errors would
    be blurred, or if its scale has collapsed.
    """
    result, plain, _, constrained, diverges = maximum
    endpoint = result.endpoint
    determined, flat, blurred = split_directions(likelihood, problems, maximum)
    separated = flat.any((1, 2))
    # On the boundary, errors come from the data's information alone, unless that is singular.
    from_data = constrained & ~separated & (plain.endpoint.damping == 0)
    from_data &= total_variance(problems, plain) < 1 / tolerances.FLAT
    # Or unless it stands for no maximum, and the one constraint can be held without fixing any
    # estimate. Several together could.
    if len(held := np.flatnonzero(from_data & diverges & ~blurred)):
        from_data[held] = _binding_count(*select((problems, maximum), held)) > 1
    plain_factor = _of_free(problems, plain.endpoint.cov_factor)
    cov_factor = np.where(from_data[:, None, None], plain_factor, determined)
    standard = Standardised(
        white.coordinates, endpoint.params, cov_factor, result.derivatives.information
    )
    point, se, user_cov_factor = in_user_units(likelihood, standard, endpoint.band_variance)
    infinite = np.zeros_like(observed.free)
    if separated.any():  # Those that, in the user's units, move most along the flat directions.
        moves = white.coordinates.restore(likelihood, endpoint.params, flat)[1]
        infinite = np.linalg.norm(moves, axis=-1) > se

    failed = endpoint.status == Status.UNFINISHED
    failed |= (separated | (endpoint.status == Status.FLAT) & ~constrained) & ~infinite.any(1)
    failed |= (endpoint.damping >= tolerances.FLAT) | blurred & ~from_data
    failed |= constrained & result.invalid.any(1)
    failed |= _has_collapsed(likelihood, problems, maximum, infinite)
    status = np.select(
        [failed, separated, constrained], [NOT_CONVERGED, SEPARATED, BOUNDARY], CONVERGED
    )
    binding = result.slack < tolerances.BARRIER_ZERO
    return Solution(
        params=np.where(infinite & ~failed[:, None], np.nan, point),
        se=np.where(infinite | failed[:, None], np.nan, se),
        point=point,
        loglik=unpenalised(problems.criterion, result.endpoint),
        nobs=observed.weight,
        df=effective_parameters(problems.criterion, determined),
        status=status,
        iterations=endpoint.iterations,
        dropped=~observed.free,
        aliased=white.aliased,
        confounded=white.confounded & observed.free,
        constrained=constrained,
        active=np.where(constrained[:, None], binding, result.invalid),
        cov_factor=user_cov_factor,
        standard=standard._replace(flat=np.where(failed[:, None, None], 0, flat)),
    )


def split_directions(likelihood: Likelihood, problems: Problem, maximum: Maximum) -> Directions:
    """The separation rule: a principal axis is flat if the data leave no information along it.

    So it is if the information counts as none, or is weak and artificial: much of it is rounding,
    or most of it vanished in the path's last stage and so came from the ridge or the barrier.
    """
    endpoint, weight = maximum.result.endpoint, problems.criterion.weight[:, None]
    axes, dense = _of_free(problems, endpoint.cov_factor), slice(likelihood.band, None)
    variance, earlier_variance = np.zeros((2, len(axes), axes.shape[2]))
    if len(weak := np.flatnonzero(total_variance(problems, maximum.result) > 1 / tolerances.WEAK)):
        # The covariance itself would lose its second flattest axis in the rounding of the first.
        _, deviations, rotation = np.linalg.svd(axes[weak, dense])
        axes[weak], variance[weak] = axes[weak] @ rotation.mT, deviations**2
        earlier = _of_free(problems, maximum.earlier_cov_factor)[weak, dense]
        earlier_variance[weak] = np.linalg.svdvals(earlier) ** 2
    information = 1 / (variance * weight)
    noise = (endpoint.damping + np.finfo(float).eps)[:, None] * (_diagonal(maximum.result) + weight)
    rounding = np.einsum("di,dik->dk", noise, axes[:, dense] ** 2)

    # A scale can near its limit so fast that Newton's steps become negligible on the way.
    converged = (endpoint.status == Status.CONVERGED) & (not any(likelihood.row_model.scaled))
    least = np.where(
        converged & ~maximum.constrained, tolerances.FLAT_AT_A_MAXIMUM, tolerances.FLAT
    )
    # A last stage that stalls on a curved boundary keeps information from the stage before.
    least[maximum.constrained & (endpoint.status == Status.FLAT)] = tolerances.BARRIER_ZERO
    artificial = rounding > tolerances.ARTIFICIAL
    artificial |= earlier_variance < tolerances.ARTIFICIAL * variance
    is_weak = information < tolerances.WEAK
    is_flat = ((information < least[:, None]) | is_weak & artificial)[:, None]
    blurred = (rounding * ~is_weak).sum(1) > tolerances.BLURRED
    return Directions(axes * ~is_flat, axes * is_flat, blurred)


def _binding_count(problems: Problem, maximum: Maximum) -> np.ndarray:
    """How many independent constraints bind: across each, the variance shrinks with the barrier."""
    last, earlier = (
        np.linalg.svdvals(_of_free(problems, factor)) ** 2
        for factor in (maximum.result.endpoint.cov_factor, maximum.earlier_cov_factor)
    )
    return (last < tolerances.ARTIFICIAL * earlier).sum(1)


def has_kink(problems: Problem, result: SolveResult) -> np.ndarray:
    """Per data set: is the likelihood folded, as by an infinite association or a scale of zero?"""
    criterion, diagonal = problems.criterion, _diagonal(result)
    band = criterion.free.shape[1] - diagonal.shape[1]
    reach = np.maximum(criterion.max_abs_x[:, band:], 1)
    return (diagonal > tolerances.KINK * criterion.weight[:, None] * reach**2).any(1)


def has_extreme_scale(likelihood: Likelihood, params: np.ndarray) -> np.ndarray:
    log_scales = abs(params[:, likelihood.having("scale")])
    return log_scales.max(1, initial=0) > tolerances.INFINITE_LOG_SCALE


def total_variance(problems: Problem, result: SolveResult) -> np.ndarray:
    """The trace of the covariance past any band, at unit total weight."""
    cov_factor = _of_free(problems, result.endpoint.cov_factor)
    dense = cov_factor[:, cov_factor.shape[1] - cov_factor.shape[2] :]
    return (dense**2).sum((1, 2)) * problems.criterion.weight


def _has_collapsed(
    likelihood: Likelihood, problems: Problem, maximum: Maximum, infinite: np.ndarray
) -> np.ndarray:
    """The collapse rule: an infinite scale is a separation only if it is flat and makes no kink."""
    flat_scale = infinite[:, likelihood.having("scale")].any(1)
    extreme = has_extreme_scale(likelihood, maximum.result.endpoint.params)
    return np.where(flat_scale, has_kink(problems, maximum.plain), extreme)


def _of_free(problems: Problem, cov_factor: np.ndarray) -> np.ndarray:
    return np.nan_to_num(cov_factor * problems.criterion.free[..., None], posinf=0, neginf=0)


def _diagonal(result: SolveResult) -> np.ndarray:
    return abs(np.einsum("dii->di", result.derivatives.information.dense_block))
