"""Each group's random effects, and how alike they make its rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.core.links import LINKS
from ordjax.design.variables import equations_with_bars
from ordjax.errors import ModelError, checks_keywords, choose, listed, warn
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.latent_variances import latent_variances
from ordjax.fitting.quantity import Quantity
from ordjax.inference.intervals import confint
from ordjax.inference.points import code_equations
from ordjax.inference.ranges import criticals
from ordjax.inference.tables import explain
from ordjax.inference.typical import as_column, held, where


def random_effects(fit: Fitted) -> pd.DataFrame:
    """A row for each effect of each group: its `group`, `level`, `term`, `mode` and `sd`.

    The modes are joint and conditional on the data and the estimates, and `sd` is from the
    curvature there.
    """
    tables = []
    for name, effects in fit.group_effects().items():
        levels, terms, mode, sd = effects
        columns = {"level": levels.repeat(len(terms)), "term": np.tile(terms, len(levels))}
        tables.append(
            pd.DataFrame({"group": name, **columns, "mode": mode.ravel(), "sd": sd.ravel()})
        )
    return pd.concat(tables, ignore_index=True)


@checks_keywords
def icc(
    fit: Fitted,
    at: Mapping[str, Any] | None = None,
    *,
    outcome: str | None = None,
    method: str = "wald",
    level: float = 0.95,
) -> pd.DataFrame:
    """For each grouping factor, the latent correlation of two rows that share only its group.

    It is the variance of the effects that they share, over the whole latent variance, of which the
    link's own is pi^2 / 3 for the logit. Rows of one class also share their school.

    Args:
        at: The values, in both rows, of the variables of random slopes and scale terms.
        method: "wald" intervals are taken on the logit scale. A lone random intercept without
            scale terms can also have a "profile" interval, which may end at zero.
    """
    choose("method", method, ["wald", "profile"])
    if fit.likelihood.effects is None:
        raise ModelError("The model has no random effects. Add a term such as (1 | id).")
    part = fit.layout.part(outcome)
    equations, own = equations_with_bars(fit.layout, part)[1:], _link_variance(fit, part)
    variables = list(dict.fromkeys(name for each in equations for name in each.variables()))
    if absent := [name for name in variables if name not in (at or {})]:
        raise ModelError(
            f"The correlation depends on {listed(absent)}, through random slopes or scale terms. "
            f"Give values, as in icc(at={{{absent[0]!r}: 0}})."
        )
    at = held(fit, variables, at)
    row = {name: as_column(fit, name, [value]) for name, value in at.items()}
    variances, gradients = latent_variances(fit, part, code_equations(fit, equations, row, 1), own)

    within = fit.hierarchy.within
    shared = np.array([[n in (name, *within[name]) for n in [*within, None]] for name in within])
    value, index = shared @ variances / variances.sum(), pd.Index(within, name="group")
    quantity = Quantity(value, (shared - value[:, None]) @ gradients / variances.sum())
    value, se, gaps = fit.assess(quantity)
    explain(gaps, index)
    se = np.where(value > 0, se, np.nan)
    if method == "profile":
        variance = _profile_of_sd(fit, part, variables, level) ** 2
        limits = 1 - own / (own + variance)
    else:
        ends = criticals(fit, level)[_deviations(fit, len(value))].T
        limits = scipy.special.expit(scipy.special.logit(value) + ends * se / (value * (1 - value)))
        if (value == 0).any():
            warn(
                f"The correlation within {listed(index[value == 0])} is on its boundary, where it "
                'has no Wald interval. Use method="profile": here for a lone random intercept, and '
                "else in confint."
            )
    table = pd.DataFrame(
        {"estimate": value, "se": se, "lower": limits[0], "upper": limits[1]}, index
    )
    return table.rename_axis(columns=f"at {where(at)}" if at else None)


def _deviations(fit: Fitted, count: int) -> np.ndarray:
    """The position of each factor's first standard deviation."""
    effects = fit.likelihood.effects
    assert effects is not None
    factors = np.array(effects.factors)[list(effects.effect)]
    return np.array(effects.params)[
        [np.argmax(effects.is_sd & (factors == f)) for f in range(count)]
    ]


def _link_variance(fit: Fitted, part: int) -> float:
    link = LINKS[name := fit.likelihood.margins[part].link]
    if not link.log_concave:
        raise ModelError(f"The {name} link's latent error has no variance. Use another link.")
    first, second = (
        scipy.integrate.quad(lambda p, k: link.quantile(p, np) ** k, 0, 1, k)[0] for k in (1, 2)
    )
    return second - first**2


def _profile_of_sd(fit: Fitted, part: int, variables: list[str], level: float) -> np.ndarray:
    """The limits (2, 1) of the one parameter on which the correlation depends."""
    own = (p for p in fit.parameters if p.role == "effect" and p.part == fit.layout.parts[part])
    names = [p.name for p in own if p.name.startswith("sd(")]
    if variables or len(names) != 1:
        raise ModelError(
            'method="profile" needs a lone random intercept without scale terms. Use "wald", or '
            "profile the standard deviations with confint."
        )
    return confint(fit, level, "profile", names).to_numpy().T
