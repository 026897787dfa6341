"""Random effects that the data cannot identify, or that are past a limit, refused by name."""

from itertools import combinations

import numpy as np

from ordjax.backend.marginal.grouped import nesting
from ordjax.design.design import Design
from ordjax.errors import DataError, ModelError, listed
from ordjax.fitting.hierarchy import lies_within
from ordjax.fitting.sandwich import Sampling, sum_by

CROSSED_LEVELS = 4000
"""Of all crossed factors but the largest, which make a dense matrix."""


def outer_factor(design: Design) -> str | None:
    """The factor whose groups are independent. Crossed factors have none."""
    order = nesting([labels.codes for labels in design.groups.values()])
    return order and list(design.groups)[order[0]]  # type: ignore[return-value]


def with_groups(design: Design, sampling: Sampling) -> Sampling:
    """The sampling of a model with random effects, whose robust errors take whole groups."""
    if sampling.weighted or sampling.survey is not None:
        raise ModelError(
            "Random effects would need sampling weights for the groups and for their rows, which "
            "are not supported. Drop the random effects, and give the groups as clusters."
        )
    if not sampling.robust:
        return sampling
    if (name := outer_factor(design)) is None:
        raise ModelError(
            "Robust errors need independent groups, and crossed random effects leave none. Drop "
            "robust= and cluster=."
        )
    codes = design.groups[name].codes
    if sampling.clusters is None:
        return sampling._replace(clusters=codes, cluster_name=name)
    if not lies_within(codes, sampling.clusters):
        raise DataError(
            f"Some groups of {name!r} lie in several clusters of {sampling.cluster_name!r}. Each "
            "must lie in one."
        )
    return sampling


def check_groups(design: Design) -> None:
    counts = {name: labels.used().sum() for name, labels in design.groups.items()}
    if outer_factor(design) is None and sum(sorted(counts.values())[:-1]) > CROSSED_LEVELS:
        sizes = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise ModelError(
            f"Crossed factors may have {CROSSED_LEVELS:,} groups besides those of the largest, and "
            f"{sizes}. Drop a factor, or merge its groups."
        )
    for name in counts:
        _check_factor(design, name)
    for one, other in combinations(counts, 2):
        codes = design.groups[one].codes, design.groups[other].codes
        if counts[one] == counts[other] and lies_within(*codes):
            raise DataError(
                f"{one!r} and {other!r} form the same groups, so their variances cannot be told "
                "apart. Keep one."
            )
    if len(counts) == 1 and len(design.layout.outcomes) == 1:
        _check_slopes(design, *counts)


def _check_factor(design: Design, name: str) -> None:
    codes, effects = design.groups[name].codes, design.layout.likelihood.effects
    assert effects is not None
    if codes.min() == codes.max():
        raise DataError(
            f"{name!r} has a single group in the rows used, which says nothing of a variance "
            "between groups. Drop its random effects."
        )
    for part in set(effects.parts):
        seen, outcome = ~design.missing[part], design.layout.outcomes[part].name
        if np.bincount(codes[seen], design.frequencies()[seen]).max() <= 1:
            raise DataError(
                f"Every group of {name!r} has a single row, so its effect cannot be told from the "
                "row's own chance. Drop its random effects."
            )
        if lies_within(codes[seen], design.y[part, seen]):
            raise DataError(
                f"{outcome!r} never varies within a group of {name!r}, so the variance between "
                "groups is infinite. Fit one row per group, without random effects."
            )


def _check_slopes(design: Design, name: str) -> None:
    """The latent covariance of a group's rows is W Sigma W' + I, up to a factor.

    So Sigma is identified if its free entries and that factor change it independently.
    """
    effects, codes = design.layout.likelihood.effects, design.groups[name].codes
    assert effects is not None
    names = design.layout.effect_names
    columns = dict(zip(effects.effect, effects.columns, strict=True))
    w = np.array([design.x[columns[a]] for a in range(effects.size)], float).T
    for slope, column in zip(names, w.T, strict=True):
        if slope != "Intercept" and lies_within(codes, column):
            raise DataError(
                f"{slope!r} is constant within every group of {name!r}, so it can have no random "
                "slope. Keep it as a fixed term only."
            )
    if effects.size == 1:
        return
    basis, upper = np.linalg.qr(w / abs(w).max(0))
    products = (basis[:, :, None] * basis[:, None]).reshape(len(w), -1)
    moments = sum_by(codes, design.frequencies(), products).reshape(-1, *upper.shape)
    changes = upper.T[list(effects.effect), :, None] * upper.T[list(effects.normal), None]
    changes = (changes + changes.mT).reshape(len(changes), -1)
    spanned, spreads, _ = np.linalg.svd(changes.T / np.linalg.norm(changes, axis=1), False)
    each = spanned.T.reshape(-1, 1, *upper.shape) @ moments
    traces = np.einsum("pgaa->p", each)
    gram = (
        np.einsum("pgab,qgba->pq", each, each)
        - np.outer(traces, traces) / design.frequencies().sum()
    )
    least, *_, most = np.linalg.eigvalsh(gram)
    if spreads[-1] < 1e-13 or least < 1e-12 * most:
        raise DataError(
            f"The groups of {name!r} have too few distinct rows to identify the variances and "
            f"correlations of {listed(names)}. Drop a slope, or the correlations with ||."
        )
