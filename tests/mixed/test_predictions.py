"""Predictions and effects under random effects, against plain integrals and their differences."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.latent import plackett
from tests.mixed.test_fitting import by_row, grid, visits
from tests.support import quietly

slow, expit = pytest.mark.slow, scipy.special.expit
DATA = visits(48, slope=0.5).assign(name=lambda d: "p" + d["id"].astype(str))
NEW = pd.DataFrame({"x": [-1.0, 0.4, 2], "arm": [0, 1, 1], "time": [0, 2, 6]})


def shifts(p, data, z):
    """(rows, 1, nodes), for the last three parameters: two deviations and a correlation."""
    first, second, cor = p[-3:]
    slope = second * (cor * z[0] + np.sqrt(1 - cor**2) * z[1])
    return (first * z[0] + data[["time"]].to_numpy() * slope)[:, None]


def linear(p, data):
    return (p[:3] + (data[["x", "arm"]].to_numpy() @ p[3:5])[:, None])[..., None]


def with_slope(p, data, z):
    return expit(linear(p, data) + p[5] * data[["time"]].to_numpy()[..., None] + shifts(p, data, z))


def with_scale(p, data, z):
    arm, x = (data[name].to_numpy()[:, None, None] for name in ("arm", "x"))
    location = linear(p, data) + p[5] * arm * np.arange(3)[:, None] + p[6] * z[0]
    return scipy.special.ndtr(location / np.exp(p[7] * x))


def with_two_factors(p, data, z):
    return expit(linear(p, data) + p[5] * z[0] + p[6] * z[1])


MODELS = {
    "slope": ("y ~ x + arm + time + (1 + time | name)", with_slope),
    "scale": (
        oj.Cumulative("y ~ x + arm + (1 | id)", trend="arm", scale="x", link="probit"),
        with_scale,
    ),
    "nested": ("nested ~ x + arm + (1 | site/id)", with_two_factors),
    "crossed": ("crossed ~ x + arm + (1 | id) + (1 | item)", with_two_factors),
}
NAMES = ["slope", *(pytest.param(name, marks=slow) for name in list(MODELS)[1:])]


@cache
def fitted(name):
    return quietly(oj.fit, MODELS[name][0], DATA)


def above(name, p, data, effects="average"):
    """P(Y >= level), as (rows, cuts)."""
    z, logs = grid(2, 0.2 if len(data) < 9 else 0.4) if effects == "average" else grid(2, 99)
    return MODELS[name][1](p, data, z * (effects == "average")) @ np.exp(logs)


def levels(cumulative):
    return -np.diff(cumulative, prepend=1, append=0)


def delta(fit, function):
    """A function's values, and their variances from differences."""
    p, steps = fit.params.to_numpy(), 1e-4 * np.linalg.cholesky(fit.cov).T
    slopes = [(function(p + step) - function(p - step)).ravel() / 2e-4 for step in steps]
    return function(p).ravel(), np.square(slopes).sum(0)


def assert_agrees(table, value, variance, df=np.inf):
    assert_allclose(table["estimate"], value, atol=2e-5)
    if "se" in table:
        assert_allclose(table["se"], np.sqrt(variance), rtol=1e-3, atol=1e-6)
    else:  # Symmetric on the link's scale, which is here the logit.
        width = np.diff(scipy.special.logit(table[["lower", "upper"]])).ravel()
        width /= 2 * scipy.stats.t.ppf(0.975, df)
        assert_allclose(width * value * (1 - value), np.sqrt(variance), rtol=1e-3)


@pytest.mark.parametrize("effects", ["average", "zero"])
@pytest.mark.parametrize("name", NAMES)
def test_rows(name, effects):
    fit, new, how = fitted(name), NEW[:2] if name == "scale" else NEW, {"effects": effects}
    cumulative = above(name, fit.params.to_numpy(), new, effects)
    assert_allclose(fit.predict(new, **how), levels(cumulative), atol=1e-6)
    inverse = scipy.special.ndtri if name == "scale" else scipy.special.logit
    assert_allclose(fit.predict(new, "link", **how), inverse(cumulative), atol=1e-5)
    for table, function in [
        (fit.probabilities(new, **how), levels),
        (fit.probabilities(new, "cumulative", **how), np.array),
        (fit.mean(new, **how), lambda each: each.sum(1)),
        (fit.exceedance(new, [2], **how), lambda each: each[:, 1]),
    ][: 3 if name == "scale" else 4]:
        expected = delta(fit, lambda p, f=function: f(above(name, p, new, effects)))
        assert_agrees(table, *expected, fit.tidy()["df"].iloc[0])
    quantiles = fit.quantiles(new, [0.3, 0.6], **how)["estimate"]
    assert quantiles.tolist() == (1 - cumulative[..., None] < [0.3, 0.6]).sum(1).ravel().tolist()


@pytest.mark.parametrize("effects", ["average", "zero"])
@pytest.mark.parametrize("name", NAMES[:2])
def test_marginal_effects(name, effects):
    fit = fitted(name)
    for variable in ["x", "time"][: 1 + (name == "slope")]:

        def slope(p, variable=variable):
            up, down = (DATA.assign(**{variable: DATA[variable] + h}) for h in (1e-3, -1e-3))
            return (above(name, p, up, effects) - above(name, p, down, effects)).mean(0) / 2e-3

        table = fit.marginal_effects(variable, "cumulative", effects=effects)
        assert_agrees(table, *delta(fit, slope))


@pytest.mark.parametrize(
    ("name", "unit"), [("slope", "id"), pytest.param("nested", "site", marks=slow)]
)
def test_a_treatment_effect_samples_whole_groups(name, unit):
    fit = fitted(name)

    def by_subject(p):
        return above(name, p, DATA.assign(arm=1)) - above(name, p, DATA.assign(arm=0))

    value, variance = delta(fit, lambda p: by_subject(p).mean(0))
    sums = pd.DataFrame(by_subject(fit.params.to_numpy()) - value).groupby(DATA[unit]).sum()
    variance += (sums**2).sum() * len(sums) / (len(sums) - 1) / len(DATA) ** 2
    assert_agrees(fit.treatment_effect("arm").loc["cumulative"], value, variance)


def test_known_groups():
    """The mode of one group, its dependence on the estimates, and the curvature there."""
    fit, rows, new = fitted("slope"), DATA.query("id == 7"), NEW.assign(name="p7")

    def density(z, p):
        locations = linear(p, rows)[..., 0] + p[5] * rows[["time"]].to_numpy()
        return by_row(locations, rows["y"], shifts(p, rows, z[:, None])[:, 0]).sum() - z @ z / 2

    def slope(function, z):
        return np.array([function(z + h) - function(z - h) for h in 1e-3 * np.eye(2)]) / 2e-3

    def mode(p):
        return scipy.optimize.fsolve(lambda z: slope(lambda z: density(z, p), z), np.zeros(2))

    def at(p, z):
        return with_slope(p, new, z[:, None]).ravel()

    value, variance = delta(fit, lambda p: at(p, mode(p)))
    z = mode(p := fit.params.to_numpy())
    curvature = -slope(lambda z: slope(lambda z: density(z, p), z), z)
    moves = slope(lambda z: at(p, z), z)
    variance += (moves * np.linalg.solve(curvature, moves)).sum(0)
    assert_agrees(fit.probabilities(new, "cumulative", effects="groups"), value, variance)
    assert_agrees(fit.exceedance(new, [1, 2, 3], effects="groups"), value, variance)
    links = scipy.special.logit(value).reshape(3, 3)
    assert_allclose(fit.predict(new, "link", effects="groups"), links, atol=1e-4)
    assert_allclose(
        fit.predict(new, "linear", effects="groups")["linear"], links[:, 0] - p[0], atol=1e-4
    )


def test_unknown_groups():
    fit, new = fitted("slope"), NEW.assign(name=["p3", "stranger", None])
    with pytest.warns(oj.OrdjaxWarning, match="2 rows are NaN: the group of 'name'"):
        table = fit.mean(new, effects="groups")
    assert table["estimate"].isna().tolist() == [False, True, True]
    assert quietly(fit.probabilities, new[1:], effects="groups").isna().all(axis=None)
    with pytest.raises(oj.DataError, match="'name'"):
        fit.predict(NEW, effects="groups")
    with pytest.raises(oj.ModelError, match="known groups"):
        fit.treatment_effect("arm", effects="groups")


@slow
def test_nested_groups_are_known_by_all_their_labels():
    data = DATA.assign(pupil=DATA["id"] % 6)
    fit, rows = oj.fit("nested ~ x + arm + (1 | site/pupil)", data), data[::-37]
    modes = fit.random_effects().astype({"level": str}).set_index("level")["mode"]
    expected = [modes[f"{a}"] + modes[f"{a}:{b}"] for a, b in rows[["site", "pupil"]].to_numpy()]
    with_modes, without = (fit.predict(rows, "linear", effects=e) for e in ("groups", "zero"))
    assert_allclose((with_modes - without)["linear"], expected, atol=1e-8)


@slow
def test_two_outcomes():
    data, (z, logs) = visits(80), grid(2, 0.4)
    fit = oj.fit(oj.GlobalOdds("y ~ x + (1 | id)", "z ~ x + (1 | id)"), data)

    def margins(p, rows):
        p, x = pd.Series(p, fit.index), rows["x"].to_numpy()[:, None, None]
        first, cor, second = p.filter(like="|id")[
            ["sd(y:Intercept|id)", "cor(y:Intercept,z:Intercept|id)", "sd(z:Intercept|id)"]
        ]
        effects = {"y": first * z[0], "z": second * (cor * z[0] + np.sqrt(1 - cor**2) * z[1])}
        for name, effect in effects.items():
            cuts = np.r_[np.inf, p.filter(regex=f"^{name}:Intercept"), -np.inf]
            yield expit(cuts[:, None] + p[f"{name}:x"] * x + effect).clip(1e-15, 1 - 1e-15)

    def joint(p):
        (u, v), ratio = margins(p, NEW), np.exp(p[fit.index.get_loc("association:Intercept")])
        return np.diff(np.diff(plackett(u[:, :, None], v[:, None], ratio) @ np.exp(logs)), axis=1)

    def slope(p):
        up, down = (list(margins(p, data.assign(x=data["x"] + h)))[1] for h in (1e-3, -1e-3))
        return ((up - down) @ np.exp(logs)).mean(0)[1:-1] / 2e-3

    assert_agrees(fit.probabilities(NEW), *delta(fit, joint))
    assert_agrees(
        fit.probabilities(NEW, "marginal", outcome="z"), *delta(fit, lambda p: joint(p).sum(1))
    )
    given = fit.probabilities(NEW, "conditional", outcome="z")
    assert_agrees(given, *delta(fit, lambda p: (t := joint(p)) / t.sum(2, keepdims=True)))
    assert_agrees(fit.marginal_effects("x", "cumulative", outcome="z"), *delta(fit, slope))


@slow
def test_residuals_and_metrics_average_over_the_effects():
    fit, rows = fitted("slope"), np.arange(len(DATA))
    cumulative = np.pad(
        above("slope", fit.params.to_numpy(), DATA), [(0, 0), (1, 1)], constant_values=(1, 0)
    )
    from_own, past_own = cumulative[rows, DATA["y"]], cumulative[rows, DATA["y"] + 1]
    assert_allclose(fit.residuals(), 1 - from_own - past_own, atol=1e-5)
    assert_allclose(fit.metrics()["log_score"], -np.log(from_own - past_own).mean(), atol=1e-5)
    own = fit.predict(effects="groups").to_numpy()[rows, DATA["y"]]
    assert_allclose(fit.metrics(DATA, effects="groups")["log_score"], -np.log(own).mean())


@slow
def test_an_aliased_column_leaves_the_predictions():
    data = DATA.assign(twice=2 * DATA["x"])
    fit = quietly(oj.fit, "y ~ x + twice + arm + time + (1 + time | id)", data)
    assert_allclose(fit.mean(data[:3]), fitted("slope").mean(data[:3]), rtol=1e-3)
    assert quietly(fit.predict, NEW.assign(twice=1.0)).isna().all(axis=None)


@pytest.mark.parametrize("name", NAMES)
def test_the_intraclass_correlation(name):
    fit, at = fitted(name), {"slope": {"time": 3}, "scale": {"x": 1}}.get(name)

    def icc(p):
        if name == "scale":
            return p[6:7] ** 2 / (p[6] ** 2 + np.exp(2 * p[7]))
        if name == "slope":
            variance = p[6:7] ** 2 + 9 * p[7] ** 2 + 6 * p[6:].prod()
            return variance / (variance + np.pi**2 / 3)
        shared = p[5:] ** 2 if name == "crossed" else np.cumsum(p[5:] ** 2)
        return shared / (p[5:] @ p[5:] + np.pi**2 / 3)

    assert_agrees(fit.icc(at), *delta(fit, icc))
