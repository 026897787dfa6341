"""A fitted model with further columns in one of its parts."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ordjax.core.families import CumulativeFamily
from ordjax.core.kinds import default_scores
from ordjax.core.likelihood import Likelihood
from ordjax.core.predictors import Predictor, Term
from ordjax.design.outcomes import remaining_cuts
from ordjax.errors import ModelError
from ordjax.fitting.fitted import Fitted
from ordjax.models import ScoresByTerm


class Extension(NamedTuple):
    likelihood: Likelihood
    sources: list[int]
    """For each row of its x, the fit's row, or -1 - i for new column i."""
    old: np.ndarray
    """Where the fit's parameters lie."""
    new: dict[str, np.ndarray]
    """By role, where the new columns' parameters lie, as (columns, width)."""

    @property
    def added(self) -> np.ndarray:
        """Where all the new parameters lie."""
        return np.concatenate([positions.ravel() for positions in self.new.values()])

    @property
    def order(self) -> np.ndarray:
        """Where each parameter lies among the fit's, followed by the new ones."""
        return np.argsort(np.concatenate([self.old, self.added]))

    @property
    def slopes(self) -> Term:
        """The term of the first new parameter."""
        return next(term for term in self.likelihood.terms if self.added[0] in term.params)

    @property
    def predictor(self) -> Predictor:
        """The one that has the new columns."""
        return next(each for each in self.likelihood.predictors if self.slopes in each.terms)

    def placed(self, values: np.ndarray) -> np.ndarray:
        """Values of the fit's parameters among the extension's, with zero for the new ones."""
        every = np.zeros((*values.shape[:-1], self.likelihood.size), values.dtype)
        every[..., self.old] = values
        return every

    def x(self, old: Any, new: Any) -> list[np.ndarray]:
        """The rows of x, from the fit's and the new columns."""
        return [old[i] if i >= 0 else new[-1 - i] for i in self.sources]


def extend(fit: Fitted, part: int, name: str, count: int, roles: tuple[str, ...]) -> Extension:
    """Give `count` new columns, called `name`, some of the roles "slope", "trend" and "nominal"."""
    family, width, likelihood, columns, random = fit.layout.structure
    cuts = math.prod(
        levels - 1 for levels in likelihood.levels[part : part + 1] or likelihood.levels
    )
    per_column = sum(cuts if role == "nominal" else 1 for role in roles)
    fit.layout.check_size(fit.batch().sizes[0], {name: count * per_column})
    added = tuple(range(width, width + count))

    def widened(family: Any) -> Any:
        family = replace(
            family,
            columns=family.columns + added * ("slope" in roles),
            nominal=family.nominal + added * ("nominal" in roles),
        )
        if "trend" not in roles:
            return family
        if part == 2:
            raise ModelError(
                "The association has no trend terms: add the columns to a margin, or as "
                "proportional terms."
            )
        scores = [
            *([] if family.scores is None else family.scores),
            *[trend_scores(fit, part)] * count,
        ]
        return replace(family, trend=family.trend + added, scores=np.array(scores))

    if isinstance(family, CumulativeFamily) or part == 2:
        family = widened(family)
    else:
        side = ("first", "second")[part]
        family = replace(family, **{side: widened(getattr(family, side))})
    wider, reads = family.bind(width + count, random)
    position = {key: i for i, key in enumerate(_keys(wider, reads))}
    new = {
        role: np.array(
            [i for (_, kind, column, _), i in position.items() if kind == role and column >= width]
        ).reshape(count, -1)
        for role in roles
    }
    sources = [columns.index(column) if column < width else width - 1 - column for column in reads]
    return Extension(
        wider, sources, np.array([position[key] for key in _keys(likelihood, columns)]), new
    )


def trend_scores(fit: Fitted, part: int) -> np.ndarray:
    """The scores of a new trend term: the model's own if it has one list, else 0, 1, 2, ..."""
    scores, used = fit.model.margins[part].scores, fit.layout.outcomes[part].used
    shared = scores is not None and not isinstance(scores, ScoresByTerm) and np.ndim(scores[0]) == 0
    return np.array(scores if shared else default_scores(len(used) - 1)["trend"])[
        remaining_cuts(used)
    ]


def _keys(likelihood: Likelihood, reads: list[int]) -> list[tuple[int, str, int, int]]:
    return [
        # A random effect's column serves several entries of L.
        (i, term.role, column, j if term.role == "effect" else k)
        for i, predictor in enumerate(likelihood.predictors)
        for term in predictor.terms
        for j, column in enumerate([reads[row] for row in term.columns or ()] or [-1])
        for k in range(term.width)
    ]
