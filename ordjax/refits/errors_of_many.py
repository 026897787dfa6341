"""The kind of standard errors that a call asks of each of many data sets."""

from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame, Labels
from ordjax.design.weights import Weights
from ordjax.errors import ModelError
from ordjax.fitting.drawn import Drawn

_OF_A_SURVEY = ("weights", "strata", "cluster", "fpc", "domain", "replicates")


class Errors(NamedTuple):
    """The arguments of `oj.fit`."""

    robust: bool = False
    cluster: Any = None
    survey: Any = None

    def read(self, frame: Frame, weights: Weights = Weights()) -> Drawn:  # noqa: B008
        return Drawn.read(frame, weights, *self)

    def names(self) -> list[Any]:
        """The columns that it reads, or whatever was given in their place."""
        given = [self.cluster, *(getattr(self.survey, name, None) for name in _OF_A_SURVEY)]
        listed = (each if isinstance(each, list | tuple) else [each] for each in given)
        return [name for each in listed for name in each if not isinstance(name, Real | None)]

    def require_names(self) -> None:
        if not all(isinstance(name, str) for name in self.names()):
            raise ModelError(
                "Each data set has its own rows, so cluster= and a survey must name columns."
            )

    @property
    def can_be_joined(self) -> bool:
        """Can frames that each have this design be read as one, with strata of their own?"""
        replicated = getattr(self.survey, "replicates", None) is not None
        return not replicated and getattr(self.survey, "lone", None) != "average"

    def read_joined(self, frame: Frame, weights: Weights, owner: Labels) -> Drawn:
        """Frames end to end, of which `owner` tells each row's."""
        if not (hasattr(self.survey, "strata") and self.can_be_joined):
            return self.read(frame, weights)
        columns = {name: frame.series(name).array for name in self.names()}
        columns["data set"] = pd.Categorical.from_codes(owner.codes, owner.levels.to_flat_index())
        strata = [] if self.survey.strata is None else np.ravel(self.survey.strata).tolist()
        survey = replace(self.survey, strata=["data set", *strata])
        return self._replace(survey=survey).read(Frame(pd.DataFrame(columns, copy=False)), weights)


USUAL = Errors()
