"""The models written out plainly in NumPy and SciPy, sharing no code with the package."""

import numpy as np
from scipy import optimize, stats

G = {
    "logit": stats.logistic._cdf,
    "probit": stats.norm._cdf,
    "cauchit": stats.cauchy._cdf,
    "cloglog": lambda e: np.exp(-np.exp(-e)),
    "loglog": lambda e: -np.expm1(-np.exp(e)),
}


def cut_design(x, levels, trend=(), nominal=()):
    """The design (rows, cuts, parameters): intercepts, slopes, trends, nominal coefficients."""
    rows, cuts = len(x), levels - 1
    unit, scores = np.eye(cuts)[None], np.arange(cuts)[None, :, None]
    slopes = np.delete(x, list(nominal), 1)[:, None]
    parts = [
        unit,
        slopes,
        x[:, None, list(trend)] * scores,
        *(x[:, j, None, None] * unit for j in nominal),
    ]
    return np.concatenate([np.broadcast_to(p, (rows, cuts, p.shape[2])) for p in parts], 2)


def above(predictor, link="logit"):
    """P(Y >= k) for k = 0 to K."""
    with np.errstate(over="ignore"):
        return np.pad(G[link](predictor), [(0, 0), (1, 1)], constant_values=[(0, 0), (1, 0)])


def level_probabilities(predictor, link="logit"):
    return -np.diff(above(predictor, link))


def cell_probabilities(first, second, log_odds):
    """From both outcomes' P(Y >= k), and log odds ratios (rows, cuts, cuts), by the paper's
    equation 7.
    """
    log_odds = np.clip(log_odds, -100, 100)  # The odds ratio's square must not overflow.
    u, v, r = first[:, :, None], second[:, None], np.exp(np.pad(log_odds, [(0, 0), (1, 1), (1, 1)]))
    s = 1 + (u + v) * (r - 1)
    with np.errstate(all="ignore"):
        root = np.sqrt(np.maximum(s * s - 4 * r * (r - 1) * u * v, 0))
        both = np.where(s > 0, 2 * r * u * v / (s + root), (s - root) / (2 * (r - 1)))
    return np.diff(np.diff(both, axis=1), axis=2).reshape(len(u), -1)


def loglik(probabilities, cells):
    observed = probabilities[np.arange(len(cells)), cells]
    return np.log(observed).sum() if (observed > 0).all() else -1e10


def standard_errors(probabilities, cells, point, step):
    """From second differences of the log-likelihood. A flat direction gives a huge one."""
    moves = step * np.eye(len(point))

    def height(move):
        return loglik(probabilities(point + move), cells)

    crossed = [
        [height(a - b) + height(b - a) - height(a + b) - height(-a - b) for a in moves]
        for b in moves
    ]
    curvatures, axes = np.linalg.eigh(np.array(crossed) / (4 * step**2))
    return np.sqrt(axes**2 @ (1 / np.maximum(curvatures, 1e-7)))


def local_maxima(probabilities, cells, starts, slack=None):
    """(log-likelihood, point) where SciPy's search from each start ends, if `slack` holds there."""
    constraints = {"type": "ineq", "fun": lambda p: slack(p).ravel()} if slack else ()
    ends = []
    with np.errstate(all="ignore"):
        for start in starts:
            end = optimize.minimize(
                lambda p: -loglik(probabilities(p), cells),
                start,
                method="SLSQP",
                constraints=constraints,
                options={"ftol": 1e-11, "maxiter": 150},
            )
            if not slack or slack(end.x).min() > -1e-8:
                ends.append((-end.fun, end.x))
    return ends


def maximise(probabilities, cells, starts, slack=None):
    """The highest log-likelihood of `local_maxima`."""
    ends = local_maxima(probabilities, cells, starts, slack)
    return max((height for height, _ in ends), default=-np.inf)


def unbounded(design, y, valid=False):
    """By linear programs: which parameters have no unique finite estimate.

    Along a direction of recession, no row's upper cut falls and no lower cut rises; if `valid`,
    no two cuts approach each other either.
    """
    rows, (_, cuts, size) = np.arange(len(y)), design.shape
    cone = [design[rows, y - 1][y > 0], -design[rows, np.minimum(y, cuts - 1)][y < cuts]]
    cone = np.vstack(cone + [-np.diff(design, axis=1).reshape(-1, size)] * valid)

    def moves(objective):
        return optimize.linprog(-objective, -cone, np.zeros(len(cone)), bounds=(-1, 1)).fun < -1e-7

    if not moves(cone.sum(0)) and np.linalg.matrix_rank(cone) == size:
        return np.zeros(size, bool)
    return np.array([moves(unit) or moves(-unit) for unit in np.eye(size)])
