"""The model and parameters that a control group's probabilities and odds ratios describe."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ordjax.core.links import LINKS
from ordjax.errors import ModelError
from ordjax.models import Cumulative, GlobalOdds, Model


def two_groups(
    control: Sequence[Any], odds_ratio: Any, trend: Any, global_odds_ratio: Any
) -> tuple[Model, dict[str, float]]:
    """The arguments are those of `Scenario.groups`."""
    two = np.ndim(control[0]) > 0
    controls = control if two else [control]
    ratios, trends = (
        list(v) if two and np.ndim(v) else [v] * len(controls) for v in (odds_ratio, trend)
    )
    margins = []
    params: dict[str, float] = {}
    for name, chances, ratio, factor in zip("yz", controls, ratios, trends, strict=False):
        margin, values = _margin(name, chances, ratio, factor)
        margins.append(margin)
        params |= {f"{name}:" * two + label: value for label, value in values.items()}
    model: Model = margins[0]
    if two:
        first, second = _log("global_odds_ratio", np.broadcast_to(global_odds_ratio, 2))
        varies = np.ndim(global_odds_ratio) > 0
        model = GlobalOdds(margins[0], margins[1], "x" if varies else "1")
        params |= {"association:Intercept": first} | (
            {"association:x": second - first} if varies else {}
        )
    return model, params


def _log(name: str, values: Any) -> Any:
    if not (np.isfinite(values) & (np.asarray(values) > 0)).all():
        raise ModelError(f"{name} must be positive, not {values}.")
    return np.log(values)


def _margin(
    name: str, control: Sequence[float], ratio: Any, trend: float | None
) -> tuple[Cumulative, dict[str, float]]:
    chances, cuts = np.asarray(control, float), range(1, len(control))
    if len(chances) < 2 or not (chances > 0).all() or abs(chances.sum() - 1) > 0.011:
        raise ModelError(
            "control must hold two or more positive probabilities that sum to 1, not "
            f"{chances.tolist()}."
        )
    intercepts = LINKS["logit"].quantile(1 - chances.cumsum()[:-1] / chances.sum(), np)
    params, levels = (
        {f"Intercept[>={k}]": value for k, value in zip(cuts, intercepts, strict=True)},
        range(len(chances)),
    )
    if np.ndim(ratio):
        if len(ratio) != len(cuts) or trend is not None:
            raise ModelError(
                f"A list of odds ratios needs a value for each of the {len(cuts)} cuts, and no "
                "trend."
            )
        params |= {
            f"x[>={k}]": value for k, value in zip(cuts, _log("odds_ratio", ratio), strict=True)
        }
        return Cumulative(f"{name} ~ x", nominal="x", levels=levels), params
    params |= {"x": _log("odds_ratio", ratio)} | (
        {} if trend is None else {"x[trend]": _log("trend", trend)}
    )
    return Cumulative(f"{name} ~ x", trend=None if trend is None else "x", levels=levels), params
