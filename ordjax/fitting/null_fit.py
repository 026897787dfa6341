"""The fit that added columns are tested against."""

import numpy as np

from ordjax.backend.rowwise import RowJets
from ordjax.errors import ModelError
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design


def null_fit(fit: Fitted) -> Fitted:
    """The fit without any penalty, and without rows that a separation predicts for certain.

    A shrunk coefficient would leave its confounding in every candidate's test. Rows that are
    certain say nothing of a candidate, and would only make each refit a slow one.
    """
    settings = Settings(fit.settings.constrain)
    if fit.settings.penalty is not None:
        fit = fit_design(Fitted, fit.design, settings, fit.sampling)
    if fit.status == "not converged":
        raise ModelError("A scan needs a maximum, and the model without a penalty has none.")
    if fit.status != "separated" or fit.design.groups:
        return fit
    design, levels = fit.design, fit.likelihood.levels
    places = fit.likelihood.places(design.y)
    jets = RowJets(fit.likelihood, fit.working.params, fit.working_x(), places).jet
    rows = np.flatnonzero(jets.value < -1e-6)
    if not len(rows):
        raise ModelError("The covariates predict every outcome, which leaves a candidate nothing.")
    y = design.y[:, rows]
    if any(
        np.bincount(each, minlength=k)[:k].min() == 0 for each, k in zip(y, levels, strict=True)
    ):
        return fit
    return fit_design(Fitted, design.take(rows), settings, fit.sampling.of_rows(rows))
