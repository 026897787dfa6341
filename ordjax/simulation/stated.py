"""The design and the parameters that a user states for a scenario, checked."""

from itertools import compress

import numpy as np
import pandas as pd

from ordjax.core.effects import Effects
from ordjax.design import formulas
from ordjax.design.design import Design, build
from ordjax.design.frames import Frame
from ordjax.design.names import names
from ordjax.design.weights import Weights
from ordjax.errors import DataError, ModelError, choose, listed, warn
from ordjax.models import Model
from ordjax.results import Fit


def stated_design(model: Model, frame: Frame, given: Weights, drawn: bool) -> Design:
    has_outcomes = all(name in frame for name in formulas.parse(model, frame.names).outcomes)
    if all(margin.levels is not None for margin in model.margins):
        levels = [pd.Index(margin.levels) for margin in model.margins]
        design = build(model, frame, given.read(frame), levels=levels)
        if design.size == len(frame) or given.given is not None:
            return design
        if drawn or not has_outcomes:
            raise DataError(f"A scenario's covariates must be complete. {' '.join(design.notes)}")
    elif drawn or not has_outcomes:
        raise ModelError(
            "A scenario needs its outcome's levels, as in "
            'oj.Cumulative("y ~ x", levels=[0, 1, 2]), or a frame that holds the outcome.'
        )
    design = build(model, frame, given.read(frame))
    for note in design.notes:
        warn(note)
    return design


def stated_truth(design: Design, params: dict[str, float]) -> Fit:
    likelihood = design.layout.likelihood
    wanted = names(design.layout)
    for name in params.keys() - set(wanted):
        choose("parameter", name, wanted)
    values = np.array([params.get(name, np.nan) for name in wanted], float)
    if effects := likelihood.effects:
        _settle_effects(effects, values, wanted)
    if absent := list(compress(wanted, ~np.isfinite(values))):
        raise ModelError(f"The scenario needs finite values for {listed(absent, 20)}.")
    for margin in likelihood.margins:
        if not margin.can_cross and (np.diff(values[margin.location.terms[0].params]) > 0).any():
            raise ModelError(
                "The intercepts must fall from cut to cut, or some level has a negative "
                "probability."
            )
    if effects and np.isnan(effects.from_reported(values)).any():
        raise ModelError("No random effects can have all those correlations. Weaken some of them.")
    return Fit.given_at(design, values)


def _settle_effects(effects: Effects, values: np.ndarray, labels: list[str]) -> None:
    """Check their ranges. An effect that does not vary needs no correlation, and gets zero."""
    positions, is_sd = np.array(effects.params), effects.is_sd
    sd = dict(zip(compress(effects.effect, is_sd), values[positions[is_sd]], strict=True))
    for i, a, b in zip(positions, effects.effect, effects.normal, strict=True):
        if values[i] < 0 if a == b else abs(values[i]) > 1:
            limits = "be negative" if a == b else "lie outside -1 to 1"
            raise ModelError(f"{labels[i]} cannot {limits}, and is {values[i]:g}.")
        if a != b and sd[a] * sd[b] == 0:
            values[i] = 0
