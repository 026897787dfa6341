"""The coordinates in which a fit computes, and the maps between them and the user's."""

from typing import NamedTuple

import numpy as np

from ordjax.core.coordinates import Coordinates
from ordjax.core.effects import Effects
from ordjax.core.likelihood import Likelihood
from ordjax.fitting.covariance import Covariance


class Working(NamedTuple):
    """The parameters of centred and scaled columns, in which predictions lose no digits."""

    likelihood: Likelihood
    coordinates: Coordinates
    params: np.ndarray

    @classmethod
    def at(cls, likelihood: Likelihood, coordinates: Coordinates, point: np.ndarray) -> Working:
        """From parameters in the user's units."""
        return cls(likelihood, coordinates, coordinates.inverse().restore(likelihood, point)[0])

    def in_user_units(self, directions: np.ndarray) -> np.ndarray:
        """Directions (parameters, count), by the Jacobian at these parameters."""
        return self.coordinates.restore(self.likelihood, self.params, directions)[1]

    def from_user_units(self, directions: np.ndarray) -> np.ndarray:
        point, _ = self.coordinates.restore(self.likelihood, self.params)
        return self.coordinates.inverse().restore(self.likelihood, point, directions)[1]

    def export(self, covariance: Covariance) -> Covariance:
        """A covariance of these parameters, in the user's units."""
        return covariance.mapped(self.in_user_units, self.from_user_units)

    def adopt(self, covariance: Covariance) -> Covariance:
        """The inverse of `export`."""
        return covariance.mapped(self.from_user_units, self.in_user_units)


def in_terms_of_root(effects: Effects, point: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Undo `Effects.reported` for directions (size, count), as far as a boundary allows."""
    own = list(effects.params)
    jacobian = effects.reported(point, np.eye(len(point))[:, own])[1][own]
    jacobian, directions = np.nan_to_num(jacobian, posinf=0, neginf=0), directions.copy()
    directions[own] = np.linalg.lstsq(jacobian, directions[own])[0]
    return directions
