"""Ordinal regression in JAX: proportional, trend, partial and global odds models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ordjax import core
from ordjax.backend.resources import using
from ordjax.errors import DataError, ModelError, OrdjaxError, OrdjaxWarning
from ordjax.inference.comparison import compare
from ordjax.inference.observed import observed_odds
from ordjax.models import Association, Cumulative, GlobalOdds
from ordjax.penalties import Firth, Ridge, Smooth
from ordjax.report.side_by_side import side_by_side
from ordjax.results import Fit, fit

if TYPE_CHECKING:
    from ordjax import latent
    from ordjax.fitting.survey import Survey
    from ordjax.loading import load
    from ordjax.refits.bootstrap import Bootstrap, bootstrap
    from ordjax.refits.cross_validation import cross_validate, penalty_path
    from ordjax.refits.fits import Fits
    from ordjax.refits.imputation import fit_imputed
    from ordjax.refits.jackknife import jackknife
    from ordjax.refits.many import fit_many
    from ordjax.refits.permutation import permutation_test
    from ordjax.refits.scan import scan
    from ordjax.refits.validation import validate
    from ordjax.simulation.planning import power, sample_size
    from ordjax.simulation.scenario import Scenario
    from ordjax.simulation.study import study
    from ordjax.simulation.study_results import Study

__version__ = "0.3.0"

# These are imported at first use, so that a single fit does not wait for them.
_LATER = {
    "fitting.survey": ["Survey"],
    "loading": ["load"],
    "refits.validation": ["validate"],
    "refits.imputation": ["fit_imputed"],
    "refits.bootstrap": ["Bootstrap", "bootstrap"],
    "refits.fits": ["Fits"],
    "refits.cross_validation": ["cross_validate", "penalty_path"],
    "refits.jackknife": ["jackknife"],
    "refits.many": ["fit_many"],
    "refits.permutation": ["permutation_test"],
    "refits.scan": ["scan"],
    "simulation.study_results": ["Study"],
    "simulation.planning": ["power", "sample_size"],
    "simulation.scenario": ["Scenario"],
    "simulation.study": ["study"],
}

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


def __getattr__(name: str) -> Any:
    if name in ("latent", "nn", "plot"):
        return import_module(f"ordjax.{name}")
    for module, names in _LATER.items():
        if name in names:
            return getattr(import_module(f"ordjax.{module}"), name)
    raise AttributeError(f"module 'ordjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "nn", "plot"]
