"""Estimates as plain data and back. Everything is stored in the units of the user's columns."""

from typing import Any

import numpy as np
import scipy.sparse

from ordjax.core.coordinates import Coordinates, per_parameter
from ordjax.core.likelihood import Likelihood
from ordjax.design import names
from ordjax.design.layout import Layout
from ordjax.design.stored_layout import Json
from ordjax.errors import ModelError, choose
from ordjax.fitting.between import Between
from ordjax.fitting.covariance import Covariance, square_factor
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.hierarchy import Hierarchy
from ordjax.fitting.jobs import STATUS_NAMES
from ordjax.fitting.quantity import Matrix
from ordjax.fitting.rubin import Pooling
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.settings import Settings
from ordjax.fitting.tridiagonal import Tridiagonal
from ordjax.fitting.working import Working
from ordjax.penalties import Firth, Penalty, Ridge, Smooth

_PENALTIES: dict[str, Any] = {"firth": Firth, "ridge": Ridge, "smooth": Smooth}
_DIRECTIONS = ("unidentified", "unbounded", "unseen")
_MOST_DENSE = 1000
"""Parameters, of a matrix that is stored whole."""


def stored_estimates(fit: Fitted) -> Json:
    coordinates, columns = fit.working.coordinates, _columns(fit.likelihood)
    effects = fit.likelihood.having("effect")
    random = {"cholesky": _numbers(fit.point[effects]), "groups": fit.hierarchy._asdict()}
    if np.isfinite(fit.between.df).any():
        random["between"] = _numbers(np.array(fit.between))
    return (random if effects.any() else {}) | {
        "status": fit.status,
        "notes": fit.notes,
        "nobs": fit.nobs,
        "loglik": _numbers(fit.loglik),
        "has_likelihood": bool(fit.has_likelihood),
        "df": _numbers(fit.df),
        "df_residual": _numbers(fit.df_residual),
        "constrain": bool(fit.settings.constrain),
        "constrained": bool(fit.constrained),
        "penalty": _stored_penalty(fit.settings.penalty),
        "robust": bool(fit.sampling.robust),
        "errors": fit.sampling.description,
        "names": names.names(fit.layout),
        "estimates": _numbers(fit.values),
        "se": _numbers(fit.errors),
        "aliased": np.flatnonzero(~fit.kept).tolist(),
        "infinite": np.flatnonzero(fit.infinite).tolist(),
        "last_values": _numbers(fit.point[fit.infinite]),
        "centre": _numbers(coordinates.centre[columns]),
        "spread": _numbers(1 / coordinates.scale[columns]),
        "covariance": _stored_covariance(fit.working.export(fit.covariance)),
    }


def restored_estimates(stored: Json, layout: Layout) -> dict[str, Any]:
    """The fields of a `Fitted`, but for those that hold rows."""
    likelihood, size = layout.likelihood, layout.likelihood.size
    if stored["names"] != names.names(layout):
        raise ModelError("Its terms do not give the parameters that it lists.")
    choose("status", stored["status"], STATUS_NAMES)
    values, infinite = _array(stored["estimates"], size), np.isin(range(size), stored["infinite"])
    point = np.nan_to_num(values)
    point[infinite] = _array(stored["last_values"], int(infinite.sum()))
    effects = likelihood.having("effect")
    point[effects] = _array(stored.get("cholesky", []), effects.sum())
    centre, spread = np.zeros(likelihood.columns), np.ones(likelihood.columns)
    columns = _columns(likelihood)
    centre[columns], spread[columns] = (
        _array(stored[k], len(columns)) for k in ("centre", "spread")
    )
    working = Working.at(likelihood, Coordinates(centre, 1 / spread), point)
    covariance = _covariance(stored["covariance"], size, likelihood.band)
    between = _array(stored.get("between", Between.none(size)), 2, size)
    estimates = Estimates(
        layout,
        stored["status"],
        values,
        _array(stored["se"], size),
        kept=~np.isin(range(size), stored["aliased"]),
        infinite=infinite,
        loglik=float(_array(stored["loglik"])),
        nobs=float(stored["nobs"]),
        df=float(_array(stored["df"])),
        df_residual=float(stored["df_residual"] or np.inf),
        has_likelihood=stored["has_likelihood"],
        notes=list(map(str, stored["notes"])),
        working=working,
        covariance=working.adopt(covariance),
        between=Between(*np.where(np.isnan(between), np.inf, between)),
    )
    given = dict(stored["penalty"] or {})
    penalty = _PENALTIES[given.pop("kind")](**given) if given else None
    return vars(estimates) | {
        "settings": Settings(stored["constrain"], penalty),
        "sampling": Sampling(stored["robust"], stated=str(stored["errors"])),
        "constrained": stored["constrained"],
        "hierarchy": _restored_hierarchy(stored, [bar.name for bar in layout.factors]),
    }


def _restored_hierarchy(stored: Json, factors: list[str]) -> Hierarchy:
    if not factors:
        return Hierarchy({}, {}, True)
    counts, within, exact = (stored["groups"][field] for field in Hierarchy._fields)
    return Hierarchy(
        {name: int(counts[name]) for name in factors},
        {name: [other for other in factors if other in within[name]] for name in factors},
        bool(exact),
    )


def _columns(likelihood: Likelihood) -> np.ndarray:
    """The column of x that each coefficient multiplies, intercepts aside."""
    has_column = likelihood.on_covariates | likelihood.having("effect")
    return per_parameter(likelihood, np.arange(likelihood.columns))[has_column]


def _stored_penalty(penalty: Penalty | None) -> Json:
    match penalty:
        case Firth():
            return {"kind": "firth"}
        case Ridge(strength):
            return {"kind": "ridge", "strength": np.asarray(strength).item()}
        case Smooth(strength, towards):
            return {"kind": "smooth", "strength": np.asarray(strength).item(), "towards": towards}
    return None


def _stored_covariance(covariance: Covariance) -> Json:
    stored = {"factor": _numbers(covariance.factor)}
    if covariance.band is not None:
        upper = covariance.band.upper
        stored["band"] = {"diagonal": _numbers(upper[1]), "above": _numbers(upper[0, 1:])}
    if covariance.meat is not None:
        assert covariance.band is not None
        meat = scipy.sparse.coo_array(_without_rows(covariance.meat, len(covariance.band)))
        stored["meat"] = {
            "row": meat.row.tolist(),
            "column": meat.col.tolist(),
            "value": _numbers(meat.data),
        }
    if (pooling := covariance.pooling) is not None:
        stored["pooling"] = {
            "within": list(map(_stored_covariance, pooling.within)),
            "imputations": pooling.imputations,
            "complete_df": _numbers(pooling.complete_df),
        }
    given = {name: getattr(covariance, name) for name in _DIRECTIONS}
    return stored | {name: _numbers(each) for name, each in given.items() if each is not None}


def _covariance(stored: Json, size: int, intercepts: int) -> Covariance:
    band = meat = pooling = None
    if "band" in stored:
        above, diagonal = [0, *stored["band"]["above"]], stored["band"]["diagonal"]
        band = Tridiagonal.factored(_array([above, diagonal], 2, intercepts))
    if "meat" in stored:
        row, column, value = (stored["meat"][key] for key in ("row", "column", "value"))
        units, row = np.unique(row, return_inverse=True)
        meat = scipy.sparse.csr_array((_array(value, len(row)), (row, column)), (len(units), size))
    if "pooling" in stored:
        within = tuple(_covariance(each, size, intercepts) for each in stored["pooling"]["within"])
        count, df = stored["pooling"]["imputations"], stored["pooling"]["complete_df"]
        pooling = Pooling(within, int(count), float(df or np.inf))
    directions: Any = {n: _array(stored[n], size, None) for n in _DIRECTIONS if n in stored}
    factor = _array(stored["factor"], size, None)
    return Covariance(factor, band, meat, pooling=pooling, **directions)


def _without_rows(scores: Matrix, intercepts: int) -> Matrix:
    """R with R'R = S'S, which unlike the scores S has no row for each of the data's."""
    head, rest = scores[:, :intercepts], scores[:, intercepts:].toarray()
    if np.diff(head.indptr).max() > 2 or scipy.sparse.triu(gram := head.T @ head, 2).nnz:
        # Clusters tie distant intercepts together, so that only a dense R would be smaller.
        small = scores.shape[1] <= min(_MOST_DENSE, scores.shape[0])
        return square_factor(scores.T).T if small else scores
    band = Tridiagonal(gram.diagonal(), np.append(gram.diagonal(1), 0))
    upper, cross = band.upper, head.T @ rest
    bidiagonal = scipy.sparse.diags_array([upper[1], upper[0, 1:]], offsets=[0, 1])
    corner = square_factor((rest - head @ band.solve(cross)).T).T
    return scipy.sparse.block_array([[bidiagonal, band.whiten(cross)], [None, corner]])


def _numbers(values: Any) -> Json:
    """With null for what is not finite, which JSON cannot write."""
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def _array(stored: Json, *shape: int | None) -> np.ndarray:
    """Numbers that must have this shape, in which None is any length."""
    array = np.array(stored, float)
    if any(n not in (None, found) for n, found in zip(shape, array.shape, strict=True)):
        raise ModelError(f"It has {array.shape} numbers where it needs {shape}.")
    return array
