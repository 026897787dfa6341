"""Fits with random effects, against integrals that are written out in plain NumPy."""

from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax import core
from ordjax.backend.marginal import quadrature
from tests.support import quietly

slow = pytest.mark.slow
ABOVE = {
    "logit": scipy.special.expit,
    "probit": scipy.special.ndtr,
    "cloglog": lambda t: np.exp(-np.exp(-t)),
    "loglog": lambda t: -np.expm1(-np.exp(t)),
    "cauchit": lambda t: 0.5 + np.arctan(t) / np.pi,
}


def visits(groups=60, rows=5, sd=1.2, slope=0.0, cuts=(-1, 0.3, 1.5), seed=0):
    rng, size = np.random.default_rng(seed), groups * rows
    data = pd.DataFrame({"id": np.arange(groups).repeat(rows), "x": rng.normal(size=size)})
    data = data.assign(time=data.index % rows, arm=data["id"] % 2, site=data["id"] // 6)
    data["item"] = rng.integers(8, size=size)
    b, c, d, e = (rng.normal(size=groups)[data[name]] for name in ("id", "id", "site", "item"))
    latent = 0.7 * data["x"] + 0.5 * data["arm"] + sd * b + slope * (c - b / 2) * data["time"]
    noise = rng.logistic(size=size)
    return data.assign(
        y=np.searchsorted(cuts, latent + noise),
        nested=np.searchsorted(cuts, latent + d + noise),
        crossed=np.searchsorted(cuts, latent + e + noise),
        z=np.searchsorted([-0.5, 1], b / 2 + c + noise / 2 + rng.logistic(size=size)),
        w=1 + data.index % 3,
    )


def grid(effects, step):
    nodes = np.array(list(product(np.arange(-7, 7.01, step), repeat=effects)))
    logs = -(nodes**2).sum(1) / 2
    return nodes.T, logs - scipy.special.logsumexp(logs)


def by_row(locations, y, shifts, link="logit", scale=1.0):
    """Log-probabilities (rows, nodes), from locations (rows, cuts) and shifts (rows, nodes)."""
    padded = np.pad(locations, [(0, 0), (1, 1)], constant_values=(np.inf, -np.inf))
    upper, lower = (padded[np.arange(len(y)), y + i][:, None] + shifts for i in (0, 1))
    with np.errstate(all="ignore"):
        return np.log((ABOVE[link](upper / scale) - ABOVE[link](lower / scale)).clip(1e-300))


def integrated(values, groups, logs):
    return scipy.special.logsumexp(
        pd.DataFrame(values).groupby(np.asarray(groups)).sum() + logs, 1
    ).sum()


def assert_is_the_maximum(fit, loglik):
    """The value, a gradient of zero, and the covariance, by differences in units of the errors."""
    params, steps = fit.params.to_numpy(), 0.03 * np.linalg.cholesky(fit.cov).T
    top = loglik(params)
    assert fit.status == "converged"
    assert abs(top - fit.loglik) < 1e-3
    for step in [*steps, steps.sum(0) / np.sqrt(len(steps))]:
        up, down = loglik(params + step), loglik(params - step)
        assert abs(up - down) / 0.06 < 3e-3
        assert_allclose((2 * top - up - down) / 0.03**2, 1, rtol=5e-3)


@pytest.mark.parametrize("link", ["logit", *(pytest.param(k, marks=slow) for k in list(ABOVE)[1:])])
def test_an_intercept_with_a_trend_an_offset_and_weights(link):
    data, (z, logs) = visits(), grid(1, 0.05)
    model = oj.Cumulative("y ~ x + arm + offset(time / 9) + (1 | id)", trend="arm", link=link)
    x, arm, time, w = (data[[name]].to_numpy() for name in ("x", "arm", "time", "w"))

    def loglik(p):
        locations = p[:3] + p[3] * x + arm * (p[4] + p[5] * np.arange(3)) + time / 9
        return integrated(w * by_row(locations, data["y"], p[6] * z, link), data["id"], logs)

    assert_is_the_maximum(oj.fit(model, data, "w"), loglik)


def test_a_large_variance_with_few_binary_rows_is_exact():
    data, (z, logs) = visits(300, 3, sd=5, cuts=[0.5]), grid(1, 0.02)

    def loglik(p):
        locations = p[0] + p[1] * data[["x"]].to_numpy()
        return integrated(by_row(locations, data["y"], p[2] * z), data["id"], logs)

    assert_is_the_maximum(oj.fit("y ~ x + (1 | id)", data), loglik)


@pytest.mark.parametrize("bar", ["|", "||"])
def test_a_slope(bar):
    data, (z, logs) = visits(slope=0.5), grid(2, 0.25)
    fit, time = oj.fit(f"y ~ x + (1 + time {bar} id)", data), data[["time"]].to_numpy()

    def loglik(p):
        r = p[6] if bar == "|" else 0
        shifts = p[4] * z[0] + time * p[5] * (r * z[0] + np.sqrt(1 - r * r) * z[1])
        return integrated(
            by_row(p[:3] + p[3] * data[["x"]].to_numpy(), data["y"], shifts), data["id"], logs
        )

    assert list(fit.params.index[4:6]) == ["sd(Intercept|id)", "sd(time|id)"]
    assert_is_the_maximum(fit, loglik)


def test_a_slope_does_not_depend_on_its_origin_and_unit():
    data = visits(slope=0.5)
    fit = oj.fit("y ~ x + time + (1 + time | id)", data)
    years = oj.fit("y ~ x + time + (1 + time | id)", data.assign(time=2000 + data["time"] / 4))
    assert years.status == "converged"
    assert_allclose(years.loglik, fit.loglik, atol=1e-3)
    assert_allclose(years.params["sd(time|id)"], 4 * fit.params["sd(time|id)"], rtol=1e-3)


@slow
def test_two_slopes():
    data, (z, logs) = visits(40, 10, slope=0.3, seed=1), grid(3, 0.4)
    data["y"] = np.searchsorted([0.5, 1.5], data["y"] + np.sin(3.0 * data["id"]) * data["x"])
    fit, (x, time) = oj.fit("y ~ x + (1 + time + x || id)", data), data[["x", "time"]].T.to_numpy()

    def loglik(p):
        shifts = (np.column_stack([1 + 0 * x, time, x]) * p[3:]) @ z
        return integrated(by_row(p[:2] + p[2] * x[:, None], data["y"], shifts), data["id"], logs)

    assert abs(loglik(fit.params.to_numpy()) - fit.loglik) < 5e-3
    assert quietly(oj.fit, "y ~ x + (1 + time + x | id)", data).loglik > fit.loglik


@slow
def test_a_scale_term_divides_the_effects():
    data, (z, logs) = visits(), grid(1, 0.05)
    x, time = data[["x"]].to_numpy(), data[["time"]].to_numpy()

    def loglik(p):
        values = by_row(p[:3] + p[3] * x, data["y"], p[4] * z, scale=np.exp(p[5] * time))
        return integrated(values, data["id"], logs)

    assert_is_the_maximum(oj.fit(oj.Cumulative("y ~ x + (1 | id)", scale="time"), data), loglik)


def test_nested_factors_however_they_are_written():
    data, (z, logs) = visits(), grid(1, 0.25)
    fit = oj.fit("nested ~ x + (1 | site/id)", data.assign(id=data["id"] % 6))

    def loglik(p):
        shifts = (p[4] * z.T + p[5] * z).reshape(1, -1)
        values = by_row(p[:3] + p[3] * data[["x"]].to_numpy(), data["nested"], shifts)
        inner = scipy.special.logsumexp(values.reshape(60, 5, *z.shape[1:] * 2).sum(1) + logs, 2)
        return integrated(inner, np.arange(60) // 6, logs)

    assert_is_the_maximum(fit, loglik)
    other = oj.fit("nested ~ x + (1 | id) + (1 | site)", data)
    assert_allclose(other.params.iloc[[5, 4]], fit.params.iloc[4:], rtol=1e-5)
    assert fit.random_effects()["level"].iloc[-1] == "9:5"


def test_crossed_factors_are_laplaces_and_say_so():
    data = visits()
    fit = oj.fit("crossed ~ x + (1 | item) + (1 | id)", data)
    members, y = np.hstack([np.eye(8)[data["item"]], np.eye(60)[data["id"]]]), data["crossed"]

    def joint_mode(p):
        loadings, z = members * np.repeat(p[4:], [8, 60]), np.zeros(68)
        locations = p[:3] + p[3] * data[["x"]].to_numpy()
        cuts = np.pad(locations, [(0, 0), (1, 1)], constant_values=(np.inf, -np.inf))
        for _ in range(30):
            upper, lower = (ABOVE["logit"](cuts[data.index, y + i] + loadings @ z) for i in (0, 1))
            weights = upper * (1 - upper) + lower * (1 - lower)
            curvature = np.eye(68) + loadings.T * weights @ loadings
            z += np.linalg.solve(curvature, loadings.T @ (1 - upper - lower) - z)
        return z, curvature, np.log(upper - lower).sum() - z @ z / 2

    def loglik(p):
        _, curvature, value = joint_mode(p)
        return value - np.linalg.slogdet(curvature)[1] / 2

    assert_is_the_maximum(fit, loglik)
    (z, curvature, _), sd = joint_mode(fit.params.to_numpy()), fit.params.iloc[4:].repeat([8, 60])
    assert_allclose(fit.random_effects()["mode"], sd * z, atol=1e-7)
    assert_allclose(fit.random_effects()["sd"], sd * np.diag(np.linalg.inv(curvature)) ** 0.5, 1e-6)
    assert "Laplace" in str(fit.summary())


def test_laplaces_bias_is_estimated_and_warned_of():
    data = visits(500, 3, sd=2, cuts=[0.5])
    fit, exact = (
        quietly(oj.fit, "y ~ x + (1 | id) + (1 | item)", data),
        oj.fit("y ~ x + (1 | id)", data),
    )
    name = "sd(Intercept|id)"
    stated = float(fit.notes[-1].split(f"makes {name} too small, by about ")[1].split()[0])
    assert 0.5 < stated / ((exact.params[name] - fit.params[name]) / fit.se[name]) < 2


@slow
def test_two_outcomes_have_correlated_intercepts(x64):
    data, (z, logs) = visits(80), grid(2, 0.4)
    data.loc[::11, "z"] = np.nan
    fit = oj.fit(oj.GlobalOdds("y ~ x + (1 | id)", "z ~ 1 + (1 | id)"), data)
    names = ["sd(y:Intercept|id)", "sd(z:Intercept|id)", "cor(y:Intercept,z:Intercept|id)"]
    random = fit.params.index.get_indexer(names)
    margins = [
        core.CumulativeFamily(4, columns=[0], offset=1),
        core.CumulativeFamily(3, columns=[], offset=2),
    ]
    family, y = core.GlobalOddsFamily(*margins), data[["y", "z"]].fillna(-1).to_numpy(int)

    @jax.jit
    def given(params, b):
        x = jax.numpy.column_stack([data["x"].to_numpy(), jax.numpy.tile(b, (len(y), 1))])
        each = jax.vmap(lambda x, y: core.loglik(family, params, x, y))
        return each(x.reshape(80, 5, 3), y.reshape(80, 5, 2))

    def loglik(p):
        (first, second, r), params = p[random], np.delete(p, random)
        b = np.array([first * z[0], second * (r * z[0] + np.sqrt(1 - r * r) * z[1])]).T
        return scipy.special.logsumexp(jax.vmap(given, (None, 0))(params, b).T + logs, 1).sum()

    assert_is_the_maximum(fit, loglik)


def test_a_variance_of_zero_is_a_boundary_with_the_fixed_fit():
    data = visits(sd=0).assign(turn=lambda d: d["y"].rank(method="first") % 20)
    with pytest.warns(oj.OrdjaxWarning, match=r"boundary, where sd\(Intercept\|turn\) is 0"):
        fit = oj.fit("y ~ x + (1 | turn)", data)
    fixed = oj.fit("y ~ x", data)
    assert (fit.status, fit.params.iloc[-1]) == ("boundary", 0)
    assert_allclose([fit.params, fit.se], [[*fixed.params, 0], [*fixed.se, np.nan]], atol=1e-5)
    assert_allclose(fit.predict(data[:3]), fixed.predict(data[:3]), atol=1e-6)


@pytest.mark.parametrize(("sd", "slope"), [(1.2, 0), (0, 0.4)])
def test_a_correlated_effect_that_is_absent_ends_at_a_checked_maximum(sd, slope):
    for seed in range(3):
        data = visits(sd=sd, slope=slope, seed=seed)
        fit = quietly(oj.fit, "y ~ x + (1 + time | id)", data)
        apart = quietly(oj.fit, "y ~ x + (1 + time || id)", data)
        assert fit.status in ("converged", "boundary")
        assert fit.loglik > apart.loglik - 1e-3
        assert_allclose(fit.se["x"], apart.se["x"], rtol=0.05)


def test_an_infinite_variance_is_not_converged_and_named():
    data = visits(8, 4, cuts=[0]).assign(y=lambda d: d["x"] > 3 * np.sin(d["id"] * 2.0))
    with pytest.warns(oj.OrdjaxWarning, match=r"sd\(Intercept\|id\)"):
        assert oj.fit("y ~ x + (1 | id)", data).status in ("not converged", "separated")


def test_aliasing_separation_and_crossing_are_handled_as_without_effects():
    data = visits().assign(
        twice=lambda d: 2 * d["x"], top=lambda d: (d["y"] == 3) & (d["time"] == 0)
    )
    plain = oj.fit("y ~ x + (1 | id)", data)
    with pytest.warns(oj.OrdjaxWarning, match="aliased.*twice"):
        assert_allclose(oj.fit("y ~ x + twice + (1 | id)", data).params, plain.params, atol=1e-4)
    with pytest.warns(oj.OrdjaxWarning, match="no finite estimate for 'top'"):
        fit = oj.fit("y ~ x + top + (1 | id)", data)
    rest = oj.fit("y ~ x + (1 | id)", data[~data["top"]])
    assert_allclose([fit.params.drop("top"), fit.se.drop("top")], [rest.params, rest.se], atol=2e-3)
    data.loc[(data["y"] == 1) & (data["x"] > -0.3), "y"] = 0
    model = oj.Cumulative("y ~ (1 | id)", nominal="x")
    with pytest.warns(oj.OrdjaxWarning, match="negative probability"):
        valid, free = oj.fit(model, data), oj.fit(model, data, constrain=False)
    assert (valid.status, free.status) == ("boundary", "converged")
    assert valid.predict().to_numpy().min() >= 0
    assert oj.fit("y ~ x + (1 | id)", data).loglik < valid.loglik < free.loglik


def test_many_levels():
    data, (z, logs) = visits(cuts=np.linspace(-3, 4, 39)), grid(1, 0.05)
    fit, y = oj.fit("y ~ x + (1 | id)", data), data["y"].rank(method="dense").astype(int) - 1

    def loglik(p):
        locations = p[:-2] + p[-2] * data[["x"]].to_numpy()
        return integrated(by_row(locations, y, p[-1] * z), data["id"], logs)

    assert len(fit.params) > 36
    assert_is_the_maximum(fit, loglik)


def test_neither_order_nor_labels_nor_pieces_nor_counts_change_the_fit(monkeypatch):
    data = visits(slope=0.5)
    fit = oj.fit("y ~ x + (1 + time | id)", data, "w")
    each = data.loc[data.index.repeat(data["w"])].sample(frac=1, random_state=0)
    monkeypatch.setattr(quadrature, "_AT_ONCE", 300)
    other = oj.fit(
        "y ~ (time | `the id`) + x", each.assign(**{"the id": "p" + each["id"].astype(str)})
    )
    assert_allclose([other.params, other.se], [fit.params, fit.se], rtol=1e-4)


def test_rows_without_a_group_are_dropped_and_counted():
    data = visits().assign(id=lambda d: d["id"].mask(d.index < 7))
    fit = oj.fit("y ~ . + (1 | id)", data[["y", "x", "id"]])
    assert (fit.nobs, list(fit.params.index[3:])) == (293, ["x", "sd(Intercept|id)"])
    assert "id: 7" in fit.notes[0]


def test_robust_errors_take_each_groups_score():
    data, (z, logs) = visits(), grid(1, 0.05)
    fit, plain = oj.fit("y ~ x + (1 | id)", data, robust=True), oj.fit("y ~ x + (1 | id)", data)

    def by_group(p):
        values = by_row(p[:3] + p[3] * data[["x"]].to_numpy(), data["y"], p[4] * z)
        return scipy.special.logsumexp(values.reshape(60, 5, -1).sum(1) + logs, 1)

    scores = (
        np.array(
            [
                by_group(fit.params.to_numpy() + s) - by_group(fit.params.to_numpy() - s)
                for s in 1e-5 * np.eye(5)
            ]
        )
        / 2e-5
    )
    assert_allclose(fit.se, np.linalg.norm(plain.cov @ scores, axis=1) * (60 / 59) ** 0.5, 1e-3)
    assert fit.df_residual == 59


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("y ~ x + (1 | one)", {}, "'one' has a single group"),
        ("y ~ x + (1 | row)", {}, "'row' has a single row"),
        ("y ~ x + (1 + arm | id)", {}, "'arm' is constant within every group of 'id'"),
        ("arm ~ x + (1 | id)", {}, "never varies within a group of 'id'"),
        ("y ~ x + (1 + odd | pair)", {}, "too few distinct rows"),
        ("y ~ x + (1 | id) + (1 | id:site)", {}, "form the same groups"),
        ("y ~ x + (1 | id) + (time | id)", {}, "twice"),
        ("y ~ x + (time | id) + (1 | item)", {}, "single grouping factor"),
        ("y ~ x + (time + x + w | id)", {}, "the limit is 3"),
        ("y ~ x + (0 + C(w) | id)", {}, "need the intercept"),
        ("y ~ x * (1 | id)", {}, "must be added"),
        ("y ~ x + (1 | id + item)", {}, "must be a column"),
        ("y ~ x + (1 | di)", {}, "no column 'di'"),
        ("y ~ x + (1 | id)", {"sampling_weights": "w"}, "sampling weights"),
        ("y ~ x + (1 | id)", {"cluster": "item"}, "several clusters"),
        ("y ~ x + (1 | id)", {"penalty": oj.Firth()}, "not for random effects"),
        ("y ~ x + (1 | id) + (1 | item)", {"robust": True}, "crossed"),
        (oj.Cumulative("y ~ x", trend="(1 | id)"), {}, "in the main formula"),
        (oj.GlobalOdds("y ~ (time | id)", "z ~ 1"), {}, "With two outcomes"),
        (oj.GlobalOdds("y ~ (1 | id)", "z ~ 1", oj.Association(baseline="free")), {}, "constant"),
    ],
)
def test_refusals(formula, keywords, message):
    data = visits().assign(one=1, row=lambda d: d.index, pair=lambda d: d.index // 2)
    with pytest.raises(oj.OrdjaxError, match=message):
        oj.fit(formula, data.assign(odd=data.index % 2), **keywords)


def test_too_many_crossed_groups_are_refused():
    rows = np.arange(20_000)
    data = pd.DataFrame({"y": rows % 3, "a": rows % 5000, "b": rows // 4})
    with pytest.raises(oj.ModelError, match="4,000 groups"):
        oj.fit("y ~ (1 | a) + (1 | b)", data)


@slow
def test_the_pure_function_has_the_fits_maximum_under_jit_grad_and_vmap(x64):
    data, family = visits(slope=0.5), core.CumulativeFamily(4)
    fit = oj.fit("y ~ x + (1 + time | id)", data)
    arrays = data[["x"]].to_numpy(), data["y"].to_numpy(), data["id"].to_numpy()
    design = np.column_stack([np.ones(len(data)), data["time"]])

    def loglik(p, **keywords):
        root = jax.numpy.array([[p[4], 0], [p[5] * p[6], p[5] * (1 - p[6] ** 2) ** 0.5]])
        return core.marginal_loglik(
            family, p[:4], root, *arrays, design=design, count=60, **keywords
        )

    params = fit.params.to_numpy()
    value, gradient = jax.jit(jax.value_and_grad(loglik))(params)
    assert abs(value - fit.loglik) < 1e-3
    assert abs(gradient * fit.se.to_numpy()).max() < 2e-3
    hessian = jax.hessian(lambda p: loglik(p, nodes=15))(params)
    assert_allclose(np.sqrt(np.diag(np.linalg.inv(-hessian))), fit.se, rtol=2e-3)

    hard = visits(300, 3, sd=5, cuts=[0.5])
    fit, binary = oj.fit("y ~ x + (1 | id)", hard), core.CumulativeFamily(2)
    arrays, params = (hard[name].to_numpy() for name in (["x"], "y", "id")), fit.params.to_numpy()
    at = jax.vmap(core.marginal_loglik, (None, None, 0, None, None, None))
    values = at(binary, params[:2], np.array([params[2], 300]), *arrays)
    assert_allclose(values, [fit.loglik, np.nan], atol=1e-3)
