"""Resampling under random effects, which takes whole groups and gives each copy its own effects."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.design import Design
from ordjax.design.frames import Frame, Labels, read_labels
from ordjax.design.grouping import patterns
from ordjax.design.layout import Layout
from ordjax.design.random_terms import combinations
from ordjax.errors import DataError, ModelError
from ordjax.fitting.group_checks import outer_factor
from ordjax.fitting.hierarchy import lies_within


def independent_groups(design: Design, purpose: str) -> np.ndarray:
    """Each row's group of the outer factor, as a number from zero."""
    if (name := outer_factor(design)) is None:
        raise ModelError(
            f"{purpose} needs independent groups, and crossed random effects leave none. Use the "
            "fit's own errors and tests, or oj.bootstrap(fit, parametric=True) with percentile "
            "intervals."
        )
    return pd.factorize(design.groups[name].codes, sort=True)[0]


def check_whole(design: Design, codes: np.ndarray, role: str) -> None:
    """Refuse clusters or strata that divide a group."""
    for name, labels in design.groups.items():
        if not lies_within(labels.codes, codes):
            raise DataError(
                f"{role}= divides some groups of {name!r}, whose rows share a random effect. Give "
                "a column that is constant within them, or leave it out."
            )


def read_codes(layout: Layout, frame: Frame) -> list[np.ndarray]:
    """The rows' groups in each grouping factor."""
    return [labels.codes for labels in read_factors(layout, frame).values()]


def read_factors(layout: Layout, frame: Frame) -> dict[str, Labels]:
    columns = {name: read_labels(name, frame.series(name)) for name in _grouping(layout)}
    for name, labels in columns.items():
        if labels.missing() is not None:
            raise DataError(f"Every row needs its group, and {name!r} has missing values.")
    return {
        bar.name: combinations({name: columns[name] for name in bar.factor}, None)
        for bar in layout.factors
    }


def with_codes(layout: Layout, x: Any, codes: list[np.ndarray]) -> list[np.ndarray]:
    """An x with those groups in each grouping factor."""
    x, effects = list(x), layout.likelihood.effects
    for row, own in zip(effects.groups if effects else (), codes, strict=True):
        x[row] = own
    return x


def label_columns(layout: Layout) -> list[str]:
    """The columns that only name groups, so that new names there make new groups."""
    for bar in layout.factors:
        if all(name in layout.covariates for name in bar.factor):
            raise ModelError(
                f"{bar.name!r} is both a grouping factor and a covariate, so its groups cannot be "
                "copied under new names. Give the random effects a column of their own."
            )
    return [name for name in _grouping(layout) if name not in layout.covariates]


def with_distinct_copies(design: Design, copy: np.ndarray) -> Design:
    """Rows whose `copy` is not zero form further groups: the third copy of "a" is "a (3)"."""
    layout, renamed = design.layout, {}
    for name in label_columns(layout):
        labels = read_labels(name, design.frame.series(name))
        codes, first = patterns([labels.codes, copy], design.size)
        pairs = zip(labels.levels[labels.codes[first]].tolist(), copy[first], strict=True)
        levels = [f"{label} ({number + 1})" if number else label for label, number in pairs]
        while not (unique := ~pd.Index(levels, object).duplicated()).all():
            levels = [x if ok else f"{x}'" for x, ok in zip(levels, unique, strict=True)]
        renamed[name] = pd.Categorical.from_codes(codes, pd.Index(levels, object))
    frame = Frame(design.frame.data.assign(**renamed))
    groups = read_factors(layout, frame)
    x = with_codes(layout, design.x, [labels.codes for labels in groups.values()])
    distinct = replace(design, frame=frame, x=x, groups=groups)
    distinct.__dict__["row_dependent"] = design.row_dependent
    return distinct


def _grouping(layout: Layout) -> list[str]:
    return list(dict.fromkeys(name for bar in layout.factors for name in bar.factor))
