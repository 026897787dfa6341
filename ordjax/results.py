"""One fit: `fit`, and the result whose methods are the package's functions of a fit."""

from typing import Any

from ordjax.design.design import build
from ordjax.design.frames import Frame
from ordjax.design.sample import read_weights
from ordjax.errors import checks_keywords, warn
from ordjax.fitting.diagnosis import diagnose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import solve_one
from ordjax.inference import prediction
from ordjax.models import Model, as_model


class Fit(Fitted):
    predict = prediction.predict


@checks_keywords
def fit(model: Model | str, data: Any, weights: Any = None, constrain: bool = True) -> Fit:
    frame = Frame(data)
    design = build(as_model(model), frame, read_weights(frame, weights))
    settings = Settings(constrain)
    solution = solve_one(design, settings)
    troubles = diagnose(design.layout, solution)
    for message in troubles:
        warn(message)
    return Fit(design, settings, solution, design.notes + troubles)
