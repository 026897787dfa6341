"""How the analysis models of a study performed, with Monte Carlo errors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ordjax.core.likelihood import Likelihood, level_bounds
from ordjax.design.design import stacked
from ordjax.design.frames import Frame
from ordjax.design.layout import Layout
from ordjax.design.names import cell_names, cut_names, names
from ordjax.engine.kernel import jit
from ordjax.engine.rowwise import map_rows
from ordjax.engine.task import NOT_CONVERGED, STATUS_NAMES, Solution
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.inference.odds import by_cut, effect_weights
from ordjax.inference.wald import critical
from ordjax.refits.fits import Fits
from ordjax.simulation.scenario import Scenario


class Run(NamedTuple):
    """One analysis model on one scenario."""

    scenario: Scenario
    layout: Layout
    true: np.ndarray
    solution: Solution
    lr: np.ndarray | None
    """For each replicate and parameter, the p-value of its likelihood ratio test."""


class _Quantities(NamedTuple):
    labels: list[str]
    true: np.ndarray
    estimates: np.ndarray
    se: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of `study`."""

    runs: dict[tuple[Any, Any], Run]
    replicates: pd.Index
    grid: bool

    @cached_property
    def fits(self) -> dict[Any, Fits]:
        """Every replicate's fit, by model; for a grid, by (scenario, model)."""
        return {
            key if self.grid else key[1]: Fits.of(run.layout, run.solution, self.replicates)
            for key, run in self.runs.items()
        }

    @property
    def counts(self) -> pd.DataFrame:
        """How many replicates ended with each status."""
        counts = {
            key: pd.DataFrame(
                [np.bincount(run.solution.status, minlength=len(STATUS_NAMES))],
                columns=STATUS_NAMES,
            )
            for key, run in self.runs.items()
        }
        return self._joined(counts).droplevel(-1)

    @checks_keywords
    def summary(
        self,
        of: str | Callable[[Mapping[str, Any]], Any] = "parameters",
        level: float = 0.95,
        data: Any = None,
    ) -> pd.DataFrame:
        """Bias, MSE, coverage and power, with a row per analysis model and quantity.

        Args:
            of: "parameters"; "odds_ratios", at each cut; "probabilities" of each level or cell; or
                a function of the parameters by name, as for `Fit.delta`.
            level: Of the Wald intervals. Tests are at 1 - level.
            data: The covariates for "probabilities", by default the design's distinct rows.

        Each measure has its Monte Carlo error in a column that ends in "_mcse". `failed` counts
        the replicates without a finite estimate of that quantity, which the measures leave out.
        Where the true value is zero, power is the test's size.
        """
        if not callable(of):
            choose("summary", of, ["parameters", "odds_ratios", "probabilities"])
        tables = {}
        for key, run in self.runs.items():
            if of == "parameters":
                found = _Quantities(
                    names(run.layout), run.true, run.solution.params, run.solution.se
                )
            else:
                found = (
                    _function(run, of)
                    if callable(of)
                    else _odds_ratios(run)
                    if of == "odds_ratios"
                    else _probabilities(run, data)
                )
            estimates = np.where(
                (run.solution.status < NOT_CONVERGED)[:, None] & np.isfinite(found.se),
                found.estimates,
                np.nan,
            )
            table = _measures(
                found.true,
                estimates,
                found.se,
                level,
                ratio=of == "odds_ratios",
                lr=run.lr if of == "parameters" else None,
            )
            table = pd.DataFrame(
                table,
                pd.Index(found.labels, name="parameter" if of == "parameters" else "quantity"),
            )
            tables[key] = (
                table.drop(columns=["power", "power_mcse"]) if of == "probabilities" else table
            )
        return self._joined(tables)

    def _joined(self, tables: dict[Any, pd.DataFrame]) -> pd.DataFrame:
        flat = {
            (str(scenario) if isinstance(scenario, tuple) else scenario, model): table
            for (scenario, model), table in tables.items()
        }
        table = pd.concat(flat, names=["scenario", "model"])
        return table if self.grid else table.droplevel(0)

    def __repr__(self) -> str:
        return f"Study of {len(self.replicates):,} replicates\n{self.counts}"


def _measures(
    true: np.ndarray,
    estimates: np.ndarray,
    se: np.ndarray,
    level: float,
    ratio: bool,
    lr: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """A ratio is tested and covered on the log scale, and described on its own."""
    margin, known = critical(level) * se, np.isfinite(estimates)
    with np.errstate(all="ignore"):
        values, target = (np.exp(estimates), np.exp(true)) if ratio else (estimates, true)
        averaged = {
            "bias": values - target,
            "mse": (values - target) ** 2,
            "coverage": np.where(
                known & np.isfinite(true), abs(estimates - true) <= margin, np.nan
            ),
            "power": np.where(known, abs(estimates) > margin, np.nan),
        } | ({} if lr is None else {"power_lr": np.where(np.isnan(lr), np.nan, lr < 1 - level)})
        means, errors = {}, {}
        for name, each in {"mean": values, **averaged}.items():
            each = np.ascontiguousarray(each.T)
            count, filled = np.isfinite(each).sum(1), np.where(np.isfinite(each), each, 0)
            means[name] = filled.sum(1) / count
            errors[f"{name}_mcse"] = np.sqrt(
                (((filled - means[name][:, None]) * np.isfinite(each)) ** 2).sum(1)
                / (count - 1)
                / count
            )
        # The median's error comes from the ranks one standard deviation to each side of it.
        ordered, used = np.sort(values.T, axis=1), known.sum(0)
        ranks = np.clip(
            (used[:, None] - 1 + np.sqrt(used)[:, None] * [-1, 0, 1]) / 2,
            0,
            np.maximum(used - 1, 0)[:, None],
        )
        low, median, high = (
            np.add.reduce(
                [
                    np.take_along_axis(ordered, side(ranks).astype(int), 1)
                    for side in (np.floor, np.ceil)
                ]
            ).T
            / 2
        )
    mean = means.pop("mean")
    return {
        "true": target,
        "mean": mean,
        "median": median,
        **means,
        "failed": len(values) - used,
        **errors,
        "median_mcse": (high - low) / 2,
    }


def _odds_ratios(run: Run) -> _Quantities:
    truth, labels, true, weights = run.scenario.truth, [], [], []
    if not (truth.likelihood.has_odds_ratios and run.layout.likelihood.has_odds_ratios):
        raise ModelError(
            "Odds ratios need the logit link without scale terms, in the truth and the analysis."
        )
    for part, outcome in enumerate(run.layout.outcomes):
        real, cuts = by_cut(truth, truth.part(outcome.name)), cut_names(outcome.levels)
        for column, (positions, own) in effect_weights(run.layout, part).items():
            labels += [
                f"{outcome.name}:" * (len(run.layout.outcomes) > 1) + f"{column}[{cut}]"
                for cut in cuts
            ]
            true.append(
                real[column][1] @ truth.point[real[column][0]]
                if column in real
                else own @ run.true[positions]
            )
            weights.append((positions, own))
    solution, estimates, se = run.solution, [], []
    for positions, own in weights:
        absent = np.isnan(solution.se[:, positions]) @ (own != 0).T
        estimates.append(
            np.where(absent, np.nan, np.nan_to_num(solution.params[:, positions]) @ own.T)
        )
        se.append(np.linalg.norm(own @ solution.root[:, positions], axis=2))
    none = np.empty((len(solution.se), 0))
    return _Quantities(
        labels,
        np.concatenate([np.empty(0), *true]),
        np.hstack([none, *estimates]),
        np.hstack([none, *se]),
    )


def _with_errors(
    function: Callable[..., Any], params: Any, root: Any, *rest: Any
) -> tuple[Any, Any]:
    """Values and delta-method errors, with the replicates on the last axis."""

    def one(params: Any, root: Any, *rest: Any) -> tuple[Any, Any]:
        values, derivative = jax.linearize(lambda p: jnp.ravel(function(p, *rest)), params)
        return values, jnp.linalg.norm(jax.vmap(derivative, 1)(root), axis=0)

    return jax.vmap(one, -1, -1)(params, root, *rest)


@jit
def _lane_probabilities(
    likelihood: Likelihood, x: Any, params: Any, root: Any, *bounds: Any
) -> tuple[Any, Any]:
    return _with_errors(
        lambda p, *own: likelihood.probabilities(p, x, own).T, params, root, *bounds
    )


def _probabilities(run: Run, data: Any) -> _Quantities:
    scenario, layout, solution = run.scenario, run.layout, run.solution
    own = [scenario.truth.part(outcome.name) for outcome in layout.outcomes]
    frame, cells = Frame(scenario.covariates if data is None else data), cell_names(layout).tolist()
    if any(outcome.name in layout.covariates for outcome in scenario.truth.layout.outcomes):
        return _Quantities(
            [], np.empty(0), *np.empty((2, len(solution.se), 0))
        )  # Its probabilities are conditional.
    if len(frame) * len(cells) > 1000 or layout.likelihood.band:
        raise ModelError(
            f"That is {len(frame) * len(cells):,} probabilities. Give a few rows of covariates as "
            "data=."
        )
    table = (
        scenario.probabilities(frame)
        .to_numpy()
        .reshape(len(frame), *scenario.truth.likelihood.levels)
    )
    true = np.einsum(table, range(table.ndim), [0, *(i + 1 for i in own)]).ravel()
    x = stacked(layout.code(layout.read(frame)[0], len(frame)), len(frame))
    bounds = map(
        level_bounds, np.split(solution.present, np.cumsum(layout.likelihood.levels)[:-1], axis=1)
    )
    lanes = [
        np.moveaxis(a, 0, -1)
        for a in (np.nan_to_num(solution.params), np.nan_to_num(solution.root), *bounds)
    ]
    values, se = map_rows(
        _lane_probabilities,
        (layout.likelihood, x),
        *lanes,
        per_row=len(true) * layout.likelihood.size,
    )
    values[:, (np.isnan(solution.se) & ~solution.dropped).any(1)] = np.nan
    where = [
        ", ".join(f"{name}={frame.series(name).iloc[i]}" for name in layout.covariates)
        for i in range(len(frame))
    ]
    return _Quantities(
        [f"P({cell}{' | ' * bool(row)}{row})" for row in where for cell in cells],
        true,
        values.T,
        se.T,
    )


def _function(run: Run, function: Callable[[Mapping[str, Any]], Any]) -> _Quantities:
    labels: list[str] = []

    def flat(vector: Any) -> Any:
        result = function(dict(zip(names(run.layout), vector, strict=True)))
        labels[:] = list(result) if isinstance(result, Mapping) else []
        return jnp.asarray(list(result.values()) if labels else result, float)

    lanes = (
        np.vstack([run.solution.params, run.true]).T,
        np.pad(np.nan_to_num(run.solution.root), [(0, 1), (0, 0), (0, 0)]).transpose(1, 2, 0),
    )
    values, se = map_rows(jit(partial(_with_errors, flat)), (), *lanes)
    return _Quantities(
        labels or [str(i) for i in range(len(values))],
        values[:, -1],
        values[:, :-1].T,
        se[:, :-1].T,
    )
