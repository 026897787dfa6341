"""The model and parameters that a control group's probabilities and odds ratios describe."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ordjax.core.links import LINKS
from ordjax.errors import ModelError, listed
from ordjax.models import Cumulative, GlobalOdds, Model


def two_groups(
    control: Sequence[Any], odds_ratio: Any, trend: Any, global_odds_ratio: Any
) -> tuple[Model, dict[str, float]]:
    """The arguments are those of `Scenario.groups`."""
    control, odds_ratio, trend = map(_in_order, (control, odds_ratio, trend))
    two = np.iterable(control[0])
    controls = list(map(_in_order, control)) if two else [control]

    def per_outcome(name: str, value: Any) -> list[Any]:
        values = list(value) if two and np.iterable(value) else [value] * len(controls)
        if two and len(values) != 2:
            raise ModelError(
                f"{name} has {len(values)} entries. Give one for each of two outcomes."
            )
        return values

    per_outcome("control", control)
    margins = []
    params: dict[str, float] = {}
    ratios, trends = per_outcome("odds_ratio", odds_ratio), per_outcome("trend", trend)
    for name, shares, ratio, factor in zip("yz", controls, ratios, trends, strict=False):
        margin, values = _margin(name, shares, ratio, factor)
        margins.append(margin)
        prefix = f"{name}:" if two else ""
        params |= {prefix + label: value for label, value in values.items()}
    if not two:
        if np.any(np.not_equal(global_odds_ratio, 1)):
            raise ModelError("global_odds_ratio is for two outcomes. Give control a list for each.")
        return margins[0], params
    in_control, in_treated = _log(
        "global_odds_ratio", per_group("global_odds_ratio", global_odds_ratio)
    )
    params["association:Intercept"] = in_control
    varies = np.iterable(global_odds_ratio)
    if varies:
        params["association:x"] = in_treated - in_control
    return GlobalOdds(margins[0], margins[1], "x" if varies else "1"), params


def _in_order(given: Any) -> Any:
    """Labelled values by their labels: levels, groups or outcomes. Other labels say no order."""
    if not isinstance(given, Mapping | pd.Series):
        return given
    labels = (series := pd.Series(given)).index
    is_ordered = labels.dtype.kind in "iufb" or getattr(labels, "ordered", False)
    if is_ordered or labels.isin(["y", "z"]).all():
        return series.sort_index().tolist()
    if series.name == "proportion":
        raise ModelError(
            f"value_counts puts {listed(labels)} in the order of their frequency. List the "
            "probabilities from the lowest level up, or count an ordered categorical."
        )
    return series.tolist()


def per_group(name: str, value: Any) -> np.ndarray:
    value = _in_order(value)
    if np.shape(value) not in ((), (1,), (2,)):
        raise ModelError(f"{name} takes one value, or one for each of two groups, not {value!r}.")
    return np.broadcast_to(value, 2)


def _log(name: str, values: Any) -> Any:
    if not (np.isfinite(values) & (np.asarray(values) > 0)).all():
        raise ModelError(f"{name} must be positive, not {values}.")
    return np.log(values)


def _margin(
    name: str, control: Sequence[float], ratio: Any, trend: float | None
) -> tuple[Cumulative, dict[str, float]]:
    shares = np.asarray(control, float)
    levels = range(len(control))
    cuts = levels[1:]
    if len(shares) < 2 or not (shares > 0).all() or abs(shares.sum() - 1) > 0.011:
        raise ModelError(
            "control must hold two or more positive probabilities that sum to 1, not "
            f"{shares.tolist()}."
        )
    intercepts = LINKS["logit"].quantile(1 - shares.cumsum()[:-1] / shares.sum(), np)
    params = {f"Intercept[>={k}]": value for k, value in zip(cuts, intercepts, strict=True)}
    if np.ndim(ratio):
        if len(ratio) != len(cuts) or trend is not None:
            raise ModelError(
                f"A list of odds ratios needs a value for each of the {len(cuts)} cuts, and no "
                "trend."
            )
        effects = _log("odds_ratio", ratio)
        params |= {f"x[>={k}]": value for k, value in zip(cuts, effects, strict=True)}
        return Cumulative(f"{name} ~ x", nominal="x", levels=levels), params
    params["x"] = _log("odds_ratio", ratio)
    if trend is None:
        return Cumulative(f"{name} ~ x", levels=levels), params
    if np.ndim(trend):
        raise ModelError("trend is one factor. For any other pattern, give an odds ratio per cut.")
    params["x[trend]"] = _log("trend", trend)
    return Cumulative(f"{name} ~ x", trend="x", levels=levels), params
