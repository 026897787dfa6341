"""The choices of a fit that its refits inherit, and what they mean to the estimator."""

from dataclasses import dataclass

import numpy as np

from ordjax.backend.plan import ExecutionPlan
from ordjax.core.likelihood import BANDED_FROM
from ordjax.design.layout import Layout
from ordjax.design.outcomes import Outcome, remaining_cuts
from ordjax.errors import ModelError
from ordjax.estimation.objective import eliminated
from ordjax.estimation.solution import Estimator, Quadratic
from ordjax.penalties import Firth, Penalty, Ridge, Smooth


@dataclass(frozen=True)
class Settings:
    constrain: bool = True
    penalty: Penalty | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.penalty, Penalty | None):
            raise ModelError(
                "penalty must be oj.Firth(), oj.Ridge(strength) or oj.Smooth(strength), not "
                f"{self.penalty!r}."
            )

    def estimator(self, layout: Layout, plan: ExecutionPlan) -> Estimator:
        if self.firth and (len(layout.outcomes) > 1 or layout.likelihood.band):
            raise ModelError(
                f"oj.Firth() is for one outcome with fewer than {BANDED_FROM} levels. Use "
                "oj.Ridge here."
            )
        if self.firth and layout.factors:
            raise ModelError("oj.Firth() is not for random effects. Use oj.Ridge here.")
        return Estimator(
            layout.likelihood,
            plan,
            self.constrain,
            layout.preference,
            self.shrinks,
            self.firth,
            self.quadratic(layout),
        )

    @property
    def firth(self) -> bool:
        return isinstance(self.penalty, Firth)

    @property
    def shrinks(self) -> bool:
        """Does the penalty tell aliased columns apart?"""
        return isinstance(self.penalty, Ridge) and self.penalty.strength > 0

    def quadratic(self, layout: Layout) -> Quadratic | None:
        likelihood, penalty = layout.likelihood, self.penalty
        if isinstance(penalty, Ridge):
            matrix = np.diag(likelihood.on_covariates[likelihood.band :].astype(float))
        elif isinstance(penalty, Smooth):
            matrix = _roughness(layout, 1 if penalty.towards == "proportional" else 2)
        else:
            return None
        return Quadratic(penalty.strength * matrix[None], np.zeros((1, len(matrix))))


def _roughness(layout: Layout, order: int) -> np.ndarray:
    likelihood, band = layout.likelihood, layout.likelihood.band
    parts = [
        (margin.location, [outcome])
        for margin, outcome in zip(likelihood.margins, layout.outcomes, strict=True)
    ]
    if likelihood.association is not None:
        parts.append((likelihood.association, list(layout.outcomes)))
    matrix, smoothed = np.zeros((likelihood.size - band,) * 2), False
    for predictor, outcomes in parts:
        for term in predictor.terms:
            if term.variation == "each" and (term.columns or predictor is likelihood.association):
                block, smoothed = slice(term.params.start - band, term.params.stop - band), True
                matrix[block, block] = np.kron(np.eye(term.count), _differences(outcomes, order))
    if not smoothed:
        raise ModelError(
            'oj.Smooth acts on nominal terms and on baseline="free", and the model has neither.'
        )
    return matrix


def _differences(outcomes: list[Outcome], order: int) -> np.ndarray:
    """The sum of squared differences along each outcome's cuts, where unused levels leave gaps."""
    units = [np.eye(len(outcome.declared) - 1) for outcome in outcomes]
    roughness, live = np.zeros(()), np.ones(1, bool)
    for along, outcome in enumerate(outcomes):
        factors = [np.diff(u, order, axis=0) if i == along else u for i, u in enumerate(units)]
        steps = np.kron(*factors) if len(factors) == 2 else factors[0]
        roughness = roughness + steps.T @ steps
        live = np.kron(live, units[along][remaining_cuts(outcome.used)].any(0))
    return eliminated(roughness, live)[np.ix_(live, live)]
