"""Each group's random effects."""

import numpy as np
import pandas as pd

from ordjax.fitting.fitted import Fitted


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
