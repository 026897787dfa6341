"""Ordinal regression in JAX: proportional, trend, partial and global odds models."""

from ordjax import core
from ordjax.backend.resources import using
from ordjax.errors import DataError, ModelError, OrdjaxError, OrdjaxWarning
from ordjax.inference.comparison import compare
from ordjax.inference.observed import observed_odds
from ordjax.models import Association, Cumulative, GlobalOdds
from ordjax.penalties import Firth, Ridge, Smooth
from ordjax.report.side_by_side import side_by_side
from ordjax.results import Fit, fit
lazy from ordjax import latent, nn, plot  # noqa: F401
lazy from ordjax.fitting.survey import Survey
lazy from ordjax.loading import load
lazy from ordjax.refits.bootstrap import Bootstrap, bootstrap
lazy from ordjax.refits.cross_validation import cross_validate, penalty_path
lazy from ordjax.refits.fits import Fits
lazy from ordjax.refits.imputation import fit_imputed
lazy from ordjax.refits.jackknife import jackknife
lazy from ordjax.refits.many import fit_many
lazy from ordjax.refits.permutation import permutation_test
lazy from ordjax.refits.scan import scan
lazy from ordjax.refits.validation import validate
lazy from ordjax.simulation.planning import power, sample_size
lazy from ordjax.simulation.scenario import Scenario
lazy from ordjax.simulation.study import study
lazy from ordjax.simulation.study_results import Study

__version__ = "0.5.3"

__all__ = [
    "Association",
    "Bootstrap",
    "Cumulative",
    "DataError",
    "Firth",
    "Fit",
    "Fits",
    "GlobalOdds",
    "ModelError",
    "OrdjaxError",
    "OrdjaxWarning",
    "Ridge",
    "Scenario",
    "Smooth",
    "Study",
    "Survey",
    "bootstrap",
    "compare",
    "core",
    "cross_validate",
    "fit",
    "fit_imputed",
    "fit_many",
    "jackknife",
    "latent",
    "load",
    "observed_odds",
    "penalty_path",
    "permutation_test",
    "power",
    "sample_size",
    "scan",
    "side_by_side",
    "study",
    "using",
    "validate",
]


def __dir__() -> list[str]:
    return [*__all__, "nn", "plot"]
