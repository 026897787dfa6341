"""The log-likelihood and its maximiser as pure functions of arrays."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ordjax.core import cells, coordinates, newton, validity
from ordjax.core.absent_levels import Merged
from ordjax.core.arrays import matmul
from ordjax.core.derivatives import CPU_BLOCK, Derivatives, derivatives
from ordjax.core.families import Family
from ordjax.core.likelihood import LevelMaps, Likelihood
from ordjax.core.newton import Criterion, Status
from ordjax.core.precision import full_precision, widened
from ordjax.core.rows import Rows, window
from ordjax.errors import ModelError


class Estimate(NamedTuple):
    """A fit. Unless `status` is `Status.CONVERGED`, `cov` is NaN and all gradients are zero."""

    params: Array
    cov: Array
    loglik: Array
    status: Array

    @property
    def se(self) -> Array:
        return jnp.sqrt(jnp.diagonal(self.cov, axis1=-2, axis2=-1))


def loglik(
    family: Family, params: ArrayLike, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Array:
    """The weighted log-likelihood.

    `x` is (rows, columns). `y` holds codes from 0, with a column per outcome if there are two,
    and -1 where missing. Rows of zero weight may hold anything.
    """
    return _loglik(family, jnp.asarray(params), x, y, weights)


@jax.jit
@full_precision
def _loglik(
    family: Family, params: Array, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None
) -> Array:
    likelihood, rows = arranged(family, x, y, weights, params)
    return _total(likelihood, checked(likelihood, params).astype(rows.x.dtype), rows)


@jax.jit
@full_precision
def probabilities(family: Family, params: ArrayLike, x: ArrayLike) -> Array:
    """Each row's probability of every level, or of every cell with the first outcome slowest.

    Where trend, nominal or varying association terms are not valid, some are negative.
    """
    params = jnp.asarray(params)
    likelihood, columns = _columns(family, x, params)
    return likelihood.probabilities(checked(likelihood, params).astype(columns.dtype), columns).T


@partial(jax.jit, static_argnames="max_iterations")
@full_precision
def estimate(
    family: Family,
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    ridge: ArrayLike | None = None,
    max_iterations: int = 50,
) -> Estimate:
    """Maximise `loglik`, less `ridge` / 2 times the sum of squares of the covariates' parameters.

    The result is differentiable to any order by the implicit function theorem, in `x`, `weights`,
    `ridge` and the family's scores.

    Levels that the data lack are left out of the fit. Their intercepts are then placed so as to
    give each about half an observation's probability, and the likelihood of other data is finite.
    """
    likelihood, rows = arranged(family, x, y, weights)
    stride = max(1, len(rows.weights) // 128)
    sample = lax.stop_gradient(jnp.where(rows.weights[None] != 0, rows.x, jnp.nan)[:, ::stride])
    standard = coordinates.median_scaling(likelihood, sample, linear=ridge is not None)
    units = coordinates.per_parameter(likelihood, standard.scale)
    stiffness = (0 if ridge is None else widened(ridge)) * likelihood.on_covariates * units**2
    rows = rows._replace(x=standard.apply(rows.x))
    solved = _solve(likelihood, rows, stiffness.astype(rows.x.dtype), max_iterations)
    solved = _with_absent_levels(likelihood, rows, solved)
    # Apart from the covariance, so that a gradient of the estimates alone never visits it.
    params = standard.restore(likelihood, solved.params)[0]
    one_sided = standard.restore(likelihood, solved.params, solved.cov)[1]
    cov = standard.restore(likelihood, solved.params, one_sided.T)[1]
    good = solved.status == Status.CONVERGED
    params = jnp.where(good, params, lax.stop_gradient(params))
    return Estimate(params, jnp.where(good, cov, jnp.nan), solved.loglik, solved.status)


def _columns(family: Family, x: ArrayLike, *others: Array) -> tuple[Likelihood, Array]:
    """The likelihood and its x (columns, rows), in the widest of the inputs' types and float32."""
    x = widened(x)
    if x.ndim != 2:
        raise ModelError(f"x must be (rows, columns), not of shape {x.shape}.")
    dtype = jnp.result_type(x, *map(widened, others), 0.0)
    likelihood, sources = jax.tree.map(widened, family).bind(x.shape[1])
    likelihood = jax.tree.map(lambda scores: jnp.asarray(scores, dtype), likelihood)
    x = x.astype(dtype).T
    return likelihood, x if sources == list(range(len(x))) else x[jnp.array(sources, jnp.int32)]


def arranged(
    family: Family, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None, *others: Array
) -> tuple[Likelihood, Rows]:
    likelihood, x = _columns(family, x, *others)
    count, outcomes, y = x.shape[1], len(likelihood.levels), widened(y)
    weights = jnp.ones(count, x.dtype) if weights is None else jnp.asarray(weights, x.dtype)
    if y.shape != ((count,) if outcomes == 1 else (count, 2)) or weights.shape != (count,):
        raise ModelError(
            f"x has {count} rows and the family {outcomes} outcome(s), but y has shape {y.shape} "
            f"and the weights {weights.shape}."
        )
    y, levels = y.reshape(count, outcomes).T, jnp.array(likelihood.levels, jnp.int32)[:, None]
    codes = y.astype(jnp.int32)
    known = (codes == y) & (codes >= -1) & (codes < levels)
    # Nothing can raise under jit, so a bad code or weight makes the result NaN.
    weights = jnp.where((weights == 0) | (known.all(0) & (weights > 0)), weights, jnp.nan)
    x = jnp.where(jnp.isfinite(x) | (weights != 0)[None], x, 0)
    return likelihood, Rows(x, jnp.where(known & (codes >= 0), codes, levels), weights)


def checked(likelihood: Likelihood, params: Array) -> Array:
    if params.shape != (likelihood.size,):
        raise ModelError(f"The family has {likelihood.size} parameters, not {params.shape}.")
    return params


def _log_probability(
    likelihood: Likelihood, params: Array, rows: Rows, level_maps: LevelMaps | None
) -> Array:
    places = likelihood.places(rows.y, level_maps)
    slots, ends = likelihood.slots(params, rows.x, places), [place.ends for place in places]
    return cells.log_probability(*likelihood.row_model.cell(slots, ends))


def _possible(
    likelihood: Likelihood, params: Array, rows: Rows, level_maps: LevelMaps | None
) -> Rows:
    """Blank the weightless rows that are impossible. The others have a gradient in their weight."""
    if not likelihood.can_be_invalid:
        return rows
    value = _log_probability(*lax.stop_gradient((likelihood, params, rows)), level_maps)
    blank = ~jnp.isfinite(value) & (rows.weights == 0)
    missing = jnp.array(likelihood.levels, jnp.int32)[:, None]
    return rows._replace(y=jnp.where(blank[None], missing, rows.y))


def _total(
    likelihood: Likelihood, params: Array, rows: Rows, level_maps: LevelMaps | None = None
) -> Array:
    rows = _possible(likelihood, params, rows, level_maps)
    return matmul(rows.weights, _log_probability(likelihood, params, rows, level_maps))


def _derivatives(
    likelihood: Likelihood, params: Array, rows: Rows, level_maps: LevelMaps, keep: bool = False
) -> Derivatives:
    count = len(rows.weights)
    block = min(count, CPU_BLOCK if jax.default_backend() == "cpu" else 1 << 18)
    rows = jax.tree.map(lambda a: jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -count % block)]), rows)
    return derivatives(
        likelihood,
        params,
        lambda i: window(likelihood, rows, (0, 0, 0), count, i, block, keep),
        -(-count // block),
        level_maps,
    )


def _counts(likelihood: Likelihood, rows: Rows) -> list[Array]:
    return [
        jnp.zeros(levels + 1, rows.x.dtype).at[y].add(rows.weights)[:-1]
        for y, levels in zip(rows.y, likelihood.levels, strict=True)
    ]


def _start(likelihood: Likelihood, rows: Rows) -> Array:
    """The maximum without covariates, were there half an observation at each absent level."""
    total = rows.weights.sum()
    total = jnp.where(total > 0, total, 1)
    half = total / jnp.maximum((rows.weights > 0).sum(), 1) / 2
    counts = [jnp.where(count > 0, count, half) for count in _counts(likelihood, rows)]
    return coordinates.start(likelihood, counts, matmul(rows.x, rows.weights) / total)


def _with_absent_levels(likelihood: Likelihood, rows: Rows, solved: Estimate) -> Estimate:
    merged = Merged.of(likelihood, _counts(likelihood, rows))
    good = solved.status == Status.CONVERGED
    rows = jax.tree.map(lambda a: jnp.where(good, a, 0), rows)  # A failure may hold NaN.
    smooth = _start(likelihood, rows)
    spread = partial(merged.spread, likelihood, smooth)
    placed = smooth + spread((solved.params - smooth)[:, None])[:, 0]
    params = jnp.where(merged.free, solved.params, placed)
    return solved._replace(params=params, cov=spread(spread(solved.cov).T))


@partial(jax.custom_jvp, nondiff_argnums=(3,))
@full_precision
def _solve(likelihood: Likelihood, rows: Rows, stiffness: Array, limit: int) -> Estimate:
    """The fit in standard coordinates, under the penalty sum(stiffness * params**2) / 2."""
    start, band = _start(likelihood, rows), likelihood.band
    max_abs_x = coordinates.max_abs_x(likelihood, abs(rows.x).max(1))
    level_maps, identified = Merged.of(likelihood, _counts(likelihood, rows))
    penalty = jnp.diag(stiffness[band:])

    def maximise(guess: Array, free: Array) -> tuple[Array, Any]:
        criterion = Criterion(
            free, max_abs_x, rows.weights.sum(), penalty, jnp.zeros_like(stiffness[band:])
        )
        evaluate = partial(_derivatives, likelihood, rows=rows, level_maps=level_maps)
        endpoint, last = newton.maximise(evaluate, newton.begin(start, guess), criterion, limit)
        return endpoint.params, (endpoint, last.information)

    # With the association fixed at independence, the maximum is the pair of marginal fits.
    phases = [identified & likelihood.marginal] * (likelihood.association is not None)
    endpoint, information = jax.tree.map(
        lambda a: a[-1], lax.scan(maximise, start, jnp.stack([*phases, identified]))[1]
    )
    cov_factor = jnp.where(identified[:, None], endpoint.cov_factor, 0)
    cov = matmul(cov_factor, cov_factor.T)
    if band:
        inverse = information.factor(identified, 0 * start).band.solve(
            jnp.eye(band, dtype=cov.dtype)
        )
        cov = cov.at[:band, :band].add(inverse)
    inflation = (jnp.diagonal(cov) * (information.main_diagonal() + stiffness)).max()
    # Past this, rounding alone can make a singular Hessian look definite.
    singular = ~(inflation < 0.01 / jnp.finfo(cov.dtype).eps ** 0.9)
    status = jnp.where(
        (endpoint.status == Status.CONVERGED) & singular, Status.FLAT, endpoint.status
    )
    # An outcome with a single level says nothing about its margin.
    varies = jnp.stack([(maps[0] > 0).any() for maps in level_maps]).all()
    status = jnp.where(varies | ~jnp.isfinite(endpoint.objective), status, Status.FLAT)
    if likelihood.can_be_invalid:
        slack = validity.slack(likelihood, endpoint.params, rows.x, level_maps)
        slack = jnp.where(rows.weights[None] > 0, slack, 0)
        invalid = slack.min() < -validity.rounding(cov.dtype)
        status = jnp.where((status == Status.CONVERGED) & invalid, Status.INVALID, status)
    value = endpoint.objective + matmul(stiffness, endpoint.params**2) / 2
    cov = jnp.where(status == Status.CONVERGED, cov, 0)
    return Estimate(
        endpoint.params,
        cov,
        jnp.where(jnp.isfinite(value), value, jnp.nan),
        status.astype(jnp.int32),
    )


@_solve.defjvp
@full_precision
def _solve_jvp(
    limit: int, primals: tuple[Likelihood, Rows, Array], tangents: tuple[Likelihood, Rows, Array]
) -> tuple[Estimate, Estimate]:
    """Differentiate the score equation: d params = cov d score, and d cov = -cov d information cov.

    The rule uses only differentiable results, so it nests.
    """
    solved = _solve(*primals, limit)
    good = solved.status == Status.CONVERGED
    # A failed fit is replaced by one without rows, which has finite derivatives and no effect.
    params = jnp.where(good, solved.params, 0)
    merged = Merged.of(primals[0], _counts(*primals[:2]))

    def cleared(likelihood: Likelihood, rows: Rows) -> Rows:
        missing = jnp.array(likelihood.levels, jnp.int32)[:, None]
        return Rows(
            jnp.where(good, rows.x, 0),
            jnp.where(good, rows.y, missing),
            jnp.where(good, rows.weights, 0),
        )

    def score(likelihood: Likelihood, rows: Rows, stiffness: Array) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(_total, 1)(
            likelihood, params, cleared(likelihood, rows), merged.level_maps
        )
        return value, gradient - stiffness * params

    def information(params: Array, likelihood: Likelihood, rows: Rows, stiffness: Array) -> Array:
        rows = _possible(likelihood, params, cleared(likelihood, rows), merged.level_maps)
        at_params = _derivatives(likelihood, params, rows, merged.level_maps, True)
        return merged.dense(at_params.information) + jnp.diag(stiffness)

    d_value, d_score = jax.jvp(score, primals, tangents)[1]
    d_params = matmul(solved.cov, d_score)
    d_information = jax.jvp(information, (params, *primals), (d_params, *tangents))[1]
    return solved, Estimate(
        d_params,
        -matmul(matmul(solved.cov, d_information), solved.cov),
        d_value + matmul(primals[2] * params, d_params),
        jax.custom_derivatives.zero_from_primal(solved.status),
    )
