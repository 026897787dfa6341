"""What the refits of rare candidates need beyond those of common ones."""

from typing import NamedTuple

import numpy as np

from ordjax.fitting.carriers import RARE, Carriers, usual_values
from ordjax.fitting.sandwich import Sampling
from ordjax.refits.scan_model import ScanModel
from ordjax.refits.scan_table import centred


class Rare(NamedTuple):
    """Its methods take the same candidates (rows, count)."""

    model: ScanModel
    chosen: np.ndarray
    """Which have few carriers, but some."""
    constant: np.ndarray
    usual: np.ndarray

    @classmethod
    def among(cls, model: ScanModel, candidates: np.ndarray) -> Rare:
        (usual, chosen), design = usual_values(candidates), model.fit.design
        constant = np.zeros_like(chosen)
        if len(likely := np.flatnonzero(chosen)):
            values = candidates if chosen.all() else candidates[:, likely]
            carries = (values < usual[likely]) | (values > usual[likely])
            weights = design.frequencies()
            carried = carries.sum(0, np.int32) if design.weights is None else weights @ carries
            chosen[likely] = (carried > 0) & (carried <= RARE * weights.sum())
            constant[likely] = carried == 0
        return cls(model, chosen, constant, usual)

    def take(self, which: np.ndarray) -> Rare:
        return Rare(self.model, self.chosen[which], self.constant[which], self.usual[which])

    @property
    def _independent(self) -> np.ndarray:
        """Those that can be fitted on their carriers alone, as under random effects none can."""
        return self.chosen & (not self.model.fit.design.groups)

    def separated(self, candidates: np.ndarray) -> np.ndarray:
        """Those whose one slope is plainly infinite."""
        found = self._independent & (len(self.model.wider.added) == 1)
        if found.any():
            found[found] = self.model.carrier_fits.separated(self.carriers(candidates, found))
        return found

    def replace_infinite(
        self,
        estimates: np.ndarray,
        covariance: np.ndarray,
        lost: np.ndarray,
        candidates: np.ndarray,
    ) -> np.ndarray:
        """Put Firth's estimates in the place of those that are `lost`, and tell where they went."""
        if not (firth := lost & self._independent).any():
            return firth
        carriers, sampling = self.carriers(candidates, firth), self.model.fit.sampling
        values = carriers.dense(len(candidates))
        variance = self.model.added.moments(values).variance
        found, spread = self.model.carrier_fits.solve(carriers, variance, firth=True)
        if sampling.robust:  # Carriers that share a cluster are taken as perfectly correlated.
            spread *= self._design_effects(values, sampling)
        firth[firth] = finite = np.isfinite(found[:, 0])
        estimates[firth], covariance[firth] = found[finite], spread[finite]
        return firth

    def concentrated(self, candidates: np.ndarray) -> np.ndarray:
        """Those with few carriers, or in effect so: the kurtosis is the inverse of their share.

        That takes in the dosages of a rare variant, which are near zero but seldom equal.
        """
        weights = self.model.fit.design.frequencies()
        squares, shares = centred(weights, candidates)[0] ** 2, weights / weights.sum()
        return self.chosen | ((shares @ squares) ** 2 < RARE * (shares @ squares**2))

    def floored(
        self, sandwich: np.ndarray, usual: np.ndarray, candidates: np.ndarray
    ) -> np.ndarray:
        """A sandwich from few carriers can be near zero, so the model's variance bounds it."""
        fit, few = self.model.fit, self.concentrated(candidates)
        if few.any():
            values = centred(fit.design.frequencies(), candidates[:, few])[0]
            independent = Sampling(True, weighted=fit.sampling.weighted)
            floor = usual[few] * self._design_effects(values, independent)
            gains = np.einsum("caa->ca", floor / sandwich[few]).clip(1) ** 0.5
            sandwich[few] *= gains[:, None] * gains[..., None]
        return sandwich

    def _design_effects(self, values: np.ndarray, sampling: Sampling) -> np.ndarray:
        """(count, 1, 1): the variance of the values' sum between units, over that within rows."""
        weights = self.model.fit.design.frequencies()
        between = (sampling.by_unit(weights, values) ** 2).sum(0)
        return (between / (weights @ values**2))[:, None, None]

    def carriers(self, candidates: np.ndarray, which: np.ndarray) -> Carriers:
        return Carriers.of(
            (candidates if which.all() else candidates[:, which]).T, self.usual[which]
        )
