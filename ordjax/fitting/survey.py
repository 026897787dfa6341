"""A survey's design as the user states it, and as a frame fills it in."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import zip_longest
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame, Labels, Numbers, read_numbers
from ordjax.design.grouping import names_columns, read_groups
from ordjax.design.weights import Weights
from ordjax.errors import DataError, ModelError, checks_keywords, choose, counted, listed
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.survey_variance import ReplicateWeights, Stage, Stages

_SCALES = {
    "jackknife": lambda count: (count - 1) / count,
    "brr": lambda count: 1 / count,
    "bootstrap": lambda count: 1 / (count - 1),
    "successive": lambda count: 4 / count,
}


@dataclass(frozen=True, eq=False)
class Survey:
    """How a sample was drawn. A column is given by its name, or as a value per row.

    Args:
        weights: The sampling weights, or None if they are equal.
        strata: The strata of the first stage.
        cluster: The primary sampling units, whose labels need only differ within a stratum. Or a
            list with a column for each stage, of which the later ones matter only with `fpc`.
        fpc: For sampling without replacement, the number of units in the stratum's population, or
            the fraction of them that was sampled. For several stages, a list.
        domain: True in the rows to analyse. Pass the whole sample: the others count in the errors.
        lone: For a stratum with one unit: "refuse", "certainty" (it adds no variance), "adjust"
            (it is compared with the grand mean) or "average" (it adds what the others do).
        replicates: Replicate weights, in place of strata and clusters: a list of columns, or a
            matrix with a column for each. They are whole weights, not factors on `weights`.
        method: How they were made: "jackknife" (unstratified), "brr", "bootstrap" or "successive"
            (differences).
        fay: Fay's coefficient, for "brr".
        scale: In place of `method`, the factor on the squared deviations: one, or one for each
            replicate, as a stratified jackknife needs.
        mse: Measure the replicates from the full sample's estimate, and not from their mean.
        df: The degrees of freedom, if the survey's documentation states them.
    """

    weights: Any
    _: KW_ONLY
    strata: Any = None
    cluster: Any = None
    fpc: Any = None
    domain: Any = None
    lone: str = "refuse"
    replicates: Any = None
    method: str | None = None
    fay: float = 0.0
    scale: float | Sequence[float] | None = None
    mse: bool = True
    df: float | None = None

    def __post_init__(self) -> None:
        choose("lone", self.lone, ["refuse", "certainty", "adjust", "average"])
        if self.df is not None and not (isinstance(self.df, Real) and self.df > 0):
            raise ModelError(f"df must be a positive number, not {self.df!r}.")
        if self.fay and not (self.method == "brr" and 0 < self.fay < 1):
            raise ModelError('fay must lie between 0 and 1, and goes with method="brr".')
        if self.replicates is None:
            if self.method is not None or self.scale is not None:
                raise ModelError("method and scale describe replicate weights. Give replicates=.")
            return
        if any(given is not None for given in (self.strata, self.cluster, self.fpc)):
            raise ModelError("Replicate weights take the place of strata, cluster and fpc.")
        if (self.method is None) == (self.scale is None):
            raise ModelError(
                f"Say how the replicate weights were made, with either method= ({listed(_SCALES)}) "
                "or scale=. The survey's documentation tells."
            )
        choose("method", self.method, [*_SCALES, None])

    def read(self, frame: Frame) -> tuple[dict[str, Numbers], Sampling, list[str]]:
        """The weights, which are zero outside the domain; the sampling of every row; and notes."""
        equal = {"weights=": Numbers(np.ones(len(frame)))}
        ((name, (weights, _)),) = (
            Weights("sampling_weights", self.weights).read(frame) or equal
        ).items()
        design: Stages | ReplicateWeights
        if self.replicates is None:
            design, notes = self._stages(frame, weights > 0)
        else:
            design, notes = self._replicates(frame, weights), []
        if self.domain is not None:
            domain, inside = _domain(frame, self.domain)
            weights = np.where(inside == 1, weights, 0)
            unknown = np.isnan(inside).sum()
            notes.append(
                "The domain"
                + f" {domain!r}" * (domain in frame)
                + f" has {(inside == 1).sum():,} of {len(frame):,} rows"
                + f", and is missing in {unknown:,}" * bool(unknown)
                + ". The others get zero weight, and still count in the design."
            )
        cluster = _several(frame, self.cluster)[0]
        unit = "" if cluster is None else frame.aligned(cluster, "cluster")[0]
        unit = unit if self.replicates is None else "replicates"
        return {name: Numbers(weights)}, Sampling(True, None, unit, True, design), notes

    def columns(self, frame: Frame) -> list[str]:
        """The frame's columns that it names."""
        given = (self.strata, self.cluster, self.fpc, self.domain, self.replicates)
        return [name for each in given for name in _several(frame, each) if isinstance(name, str)]

    def _stages(self, frame: Frame, weighted: np.ndarray) -> tuple[Stages, list[str]]:
        clusters, populations = _several(frame, self.cluster), _several(frame, self.fpc)
        if len(populations) > len(clusters):
            raise ModelError("fpc has more stages than cluster. Name the units of each stage.")
        name, strata = _labels(frame, self.strata, "strata", weighted, np.zeros(len(frame), int))
        # A stage's variance enters by the chance that its stratum was itself sampled.
        stratum, reach, notes = strata.codes, np.ones(len(frame)), []
        stages: list[Stage] = []
        for cluster, population in zip_longest(clusters, populations):
            if stages and not reach.any():
                break
            inner, units = _labels(frame, cluster, "cluster", weighted, np.arange(len(frame)))
            known = (stratum >= 0) & (units.codes >= 0)
            keys = stratum[known].astype(np.int64) * len(units.levels) + units.codes[known]
            unit = np.full(len(frame), -1)
            _, first, unit[known] = np.unique(keys, return_index=True, return_inverse=True)
            first = np.flatnonzero(known)[first]
            sampled = np.bincount(stratum[first], minlength=len(strata.levels)).astype(float)
            fraction = _fractions(frame, population, np.where(weighted, stratum, -1), sampled)
            scale = np.zeros(len(sampled))
            scale[stratum[known]] = reach[known]
            scale *= (1 - fraction) * sampled / np.maximum(sampled - 1, 1)
            if (lone := (sampled == 1) & (scale > 0)).any():
                notes.append(self._of_lone(name, strata.levels[lone], sampled))
                if self.lone == "adjust":
                    sampled[lone] = np.inf
            stages.append(Stage(unit, stratum, sampled, scale, lone & (self.lone == "average")))
            name, strata = inner, units._replace(levels=units.levels[units.codes[first]])
            stratum, reach = unit, reach * fraction[stratum]
        return Stages(tuple(stages), self.df), notes

    def _of_lone(self, name: str, labels: pd.Index, sampled: np.ndarray) -> str:
        found = f"Only one unit was sampled where {name!r} is {listed(labels)}"
        if not name or (self.lone == "average" and len(labels) == (sampled > 0).sum()):
            raise DataError("No stratum has two clusters, so the design gives no variance.")
        if self.lone == "refuse":
            raise DataError(
                f"{found}, so the variance there is unknown. If the data are a subset, pass the "
                'whole sample with domain=. Otherwise merge strata, or choose lone="adjust" '
                '(conservative), "average" or "certainty".'
            )
        return f"{found}, and lone={self.lone!r} was applied."

    def _replicates(self, frame: Frame, weights: np.ndarray) -> ReplicateWeights:
        given = _several(frame, self.replicates)
        if len(given) == 1 and np.ndim(matrix := given[0]) == 2:
            frame.check_index(matrix, "replicates")
            given = list(np.asarray(matrix).T)
        if len(given) < 2:
            raise ModelError("replicates must be a list of two columns or more, or a matrix.")
        factors = np.ones((len(frame), len(given)))
        for factor, each in zip(factors.T, given, strict=True):
            name, values = _numbers(frame, each, "replicates")
            wrong = np.where(weights > 0, ~np.isfinite(values), (weights == 0) & (abs(values) > 0))
            if wrong.any():
                raise DataError(
                    f"The replicate weights {name!r} are missing or infinite where the weights are "
                    f"positive, or not zero where those are, in {counted(wrong.sum())}. "
                    "Correct them."
                )
            np.divide(values, weights, out=factor, where=weights > 0)
        if not 0.7 < (ratio := np.average(factors.mean(1), weights=np.nan_to_num(weights))) < 1.4:
            raise DataError(
                f"The replicate weights add up to {ratio:.3g} times the weights. If they are "
                "factors, multiply them by the weights."
            )
        scale: Any = self.scale
        if self.method is not None:
            scale = _SCALES[self.method](len(given)) / (1 - self.fay) ** 2
        scale = np.asarray(scale, float)
        if scale.shape not in ((), (len(given),)) or not ((scale >= 0).all() and scale.any()):
            raise ModelError(
                f"scale must be a positive number, or one for each of the {len(given)} replicates."
            )
        return ReplicateWeights(factors, scale * np.ones(len(given)), self.mse, self.df)


Survey.__init__ = checks_keywords(Survey.__init__)  # type: ignore[method-assign]


def _several(frame: Frame, given: Any) -> list[Any]:
    """A list holds several columns, unless it is one column's value for each row."""
    if getattr(given, "ndim", 0) == 1 and all(isinstance(x, str) and x in frame for x in given):
        return list(given)  # As frame.columns gives them.
    is_list = isinstance(given, list | tuple) and len(given) not in (0, len(frame))
    return list(given) if is_list or names_columns(frame, given) else [given]


def _numbers(frame: Frame, given: Any, role: str) -> tuple[str, np.ndarray]:
    given = np.full(len(frame), given) if isinstance(given, Real) else given
    name, series = frame.aligned(given, role)
    return name, read_numbers(name, series).values


def _labels(
    frame: Frame, given: Any, role: str, weighted: np.ndarray, default: np.ndarray
) -> tuple[str, Labels]:
    if given is None:
        return "", Labels(default, pd.RangeIndex(default.max(initial=0) + 1), "number")
    ((name, labels),) = read_groups(frame, given, role).items()
    if missing := np.count_nonzero(weighted & (labels.codes < 0)):
        raise DataError(
            f"{name!r} is missing in {counted(missing)} with weight, so the design is unknown. "
            "Fill it in, or drop those rows."
        )
    return name, labels


def _fractions(frame: Frame, given: Any, stratum: np.ndarray, sampled: np.ndarray) -> np.ndarray:
    """The share of each stratum's units that were sampled. Rows of stratum -1 have no say."""
    fractions = np.zeros(len(sampled))
    if given is None:
        return fractions
    name, values = _numbers(frame, given, "fpc")
    values, stratum = values[stratum >= 0], stratum[stratum >= 0]
    shares = values if (values <= 1).all() else sampled[stratum] / values.clip(1e-300)
    fractions[stratum] = shares
    if not ((shares >= 0) & (shares <= 1) & np.isclose(shares, fractions[stratum])).all():
        raise DataError(
            f"{name!r} must have one value in each stratum: the number of units in its population, "
            "which is at least the number sampled, or else the fraction sampled in every stratum."
        )
    return fractions


def _domain(frame: Frame, given: Any) -> tuple[str, np.ndarray]:
    name, inside = _numbers(frame, given, "domain")
    if not np.isin(np.nan_to_num(inside), (0, 1)).all():
        raise DataError(f"The domain {name!r} must be true or false in each row, as age >= 65 is.")
    return name, inside
