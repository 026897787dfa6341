"""Tests by variable."""

import pandas as pd

from ordjax.fitting.estimates import Estimates


def anova(fit: Estimates) -> pd.DataFrame:
    raise NotImplementedError
