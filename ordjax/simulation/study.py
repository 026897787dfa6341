"""Simulation studies: analysis models fitted to the same replicates of a scenario."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.design import formulas
from ordjax.design.layout import Layout
from ordjax.design.names import parameters
from ordjax.engine.plan import plan_for
from ordjax.engine.solve import solve
from ordjax.engine.task import NOT_CONVERGED, Options, Solution
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.inference.odds import by_cut
from ordjax.models import Model, as_model
from ordjax.penalties import Penalty
from ordjax.refits import draws
from ordjax.refits.work import Chunk, chunks, joined, run, with_progress
from ordjax.simulation.performance import Run, Study
from ordjax.simulation.replicates import Analysis, replicates_of
from ordjax.simulation.scenario import Scenario


def as_scenario(scenario: Scenario | Fitted) -> Scenario:
    if not isinstance(scenario, Scenario | Fitted):
        raise ModelError(
            f"A scenario must be an oj.Scenario or a fit, not a {type(scenario).__name__}."
        )
    return Scenario.from_fit(scenario) if isinstance(scenario, Fitted) else scenario


def true_values(scenario: Scenario, layout: Layout) -> np.ndarray:
    """What each parameter of an analysis model stands for in the truth.

    That is the parameter of the same name, or else the true effect at its cut, or zero for an
    effect that the truth lacks. A slope stands for the effect at the first cut. The effect of
    another outcome, or one under another link, has no true value.
    """
    truth, values = scenario.truth, []
    named = {
        (p.part, p.label): value for p, value in zip(truth.parameters, truth.point, strict=True)
    }
    outcomes = [outcome.name for outcome in truth.layout.outcomes]
    effects = {
        (name, column): weights @ truth.point[own]
        for i, name in enumerate(outcomes)
        for column, (own, weights) in by_cut(truth, i).items()
    }
    links = dict(zip(outcomes, truth.model.margins, strict=True))
    alike = {
        o.name: m.link == links[o.name].link
        for o, m in zip(layout.outcomes, layout.model.margins, strict=True)
    }
    derived = {
        formulas.label(term)
        for coding in layout.codings
        for term in coding.side.terms
        if any(
            set(formulas.names_in(f.expr, formulas.is_lookup(f))) & set(outcomes)
            for f in term.factors
        )
    }
    constant = getattr(getattr(truth.model, "association", None), "baseline", "") == "constant"
    cut = 0
    for i, p in enumerate(every := parameters(layout)):
        cut = cut + 1 if i and every[i - 1][1:5] == p[1:5] else 0
        effect = effects.get((p.part, p.column), np.zeros(cut + 1))
        if p.term in derived or not alike.get(p.part, True):
            values.append(np.nan)
        elif (p.part, p.label) in named:
            values.append(named[p.part, p.label])
        elif p.part == "association" and p.term == "Intercept":
            values.append(
                np.nan
                if not constant
                else named["association", "Intercept"] * (p.role == "intercept")
            )
        elif p.part == "association":
            values.append(
                named.get(
                    (p.part, p.column),
                    np.nan
                    if any(k[0] == p.part and k[1].startswith(p.column + "[") for k in named)
                    else 0,
                )
            )
        else:
            values.append(
                {
                    "slope": effect[0],
                    "nominal": effect[cut],
                    "trend": np.nan if np.ptp(effect) else 0,
                }.get(p.role, 0)
            )
    return np.array(values, float)


def _nulls(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The parameters that each likelihood ratio test holds at zero, and each parameter's test or
    -1.

    A trend is tested by itself, and any other coefficient with the rest of its term.
    """
    every, masks, which = parameters(layout), {}, []
    for p in every:
        key = p.part, p.term, p.role if p.role in ("trend", "scale") else None
        if p.term != "Intercept" and key not in masks:
            masks[key] = [
                (q.part, q.term) == key[:2]
                and (q.role == key[2] or (not key[2] and q.role != "scale"))
                for q in every
            ]
        which.append(list(masks).index(key) if p.term != "Intercept" else -1)
    return np.array(list(masks.values()), bool).reshape(-1, len(every)), np.array(which)


class _Job:
    """One analysis model of one scenario."""

    def __init__(
        self, scenario: Scenario, analysis: Analysis, settings: Settings, lanes: range, lr: bool
    ) -> None:
        self.analysis, layout = analysis, analysis.design.layout
        self.true, (self.held, self.tests) = true_values(scenario, layout), _nulls(layout)
        self.held = self.held[: len(self.held) * lr]
        self.task = settings.task(
            layout, plan_for(layout.likelihood, analysis.size, len(lanes), analysis.own)
        )

    def __call__(self, draw: Any, lanes: int) -> tuple[Solution, np.ndarray | None]:
        """The fits, and the p-values (lanes, tests) of the likelihood ratio tests."""
        batch, guess = (
            self.analysis.batch(draw, lanes),
            self.true[None] if np.isfinite(self.true).all() else None,
        )
        found = solve(self.task, batch, Options(guess, detailed=True))._replace(standard=None)
        p = np.full((lanes, len(self.held) + 1), np.nan)
        for i, held in enumerate(self.held):
            null = solve(self.task, batch, Options(held=held[None]))
            df = np.where(
                (found.status < NOT_CONVERGED)
                & (null.status < NOT_CONVERGED)
                & (found.df > null.df),
                found.df - null.df,
                np.nan,
            )
            p[:, i] = _chi_square_tail(df, np.maximum(2 * (found.loglik - null.loglik), 0))
        return found, p[:, self.tests] if len(self.held) else None


def _chi_square_tail(df: np.ndarray, statistic: np.ndarray) -> np.ndarray:
    """One degree of freedom, the usual case, has a form that is many times quicker."""
    p, several = scipy.special.erfc(np.sqrt(statistic / 2)), df != 1
    p[several] = scipy.special.chdtrc(df[several], statistic[several])
    return p


def _named(given: Any, name: Any) -> dict[Any, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    each = given if isinstance(given, list | tuple) else [given]
    names = [name(i, one) for i, one in enumerate(each)]
    return dict(
        zip(
            names
            if len(set(names)) == len(each)
            else [f"{n} ({i + 1})" for i, n in enumerate(names)],
            each,
            strict=True,
        )
    )


@checks_keywords
def study(
    scenario: Any,
    replicates: int | range = 1000,
    seed: int | None = None,
    *,
    models: Model | str | Sequence[Model | str] | Mapping[str, Model | str] | None = None,
    lr: bool = False,
    constrain: bool = True,
    penalty: Penalty | None = None,
    progress: bool | None = None,
) -> Study:
    """Draw replicates of a scenario, and fit one or more models to each.

    Args:
        scenario: A `Scenario` or a fit; or a grid of them, as a list or a mapping from names.
        replicates: A count, or a range of replicate numbers.
        seed: With a seed, a replicate depends only on its number. A grid's scenarios share it.
        models: The analysis models, as one, a list or a mapping from names; by default the true
            one.
        lr: Also refit without each term, to add the power of likelihood ratio tests
            (`power_lr`) to the summary.
        constrain: As for `fit`.
        penalty: As for `fit`. There are then no likelihood ratio tests.
        progress: Show a progress bar. By default it appears after two seconds.
    """
    lanes, stream, settings = (
        draws.as_range(replicates),
        draws.as_seed(seed),
        Settings(constrain, penalty),
    )
    scenarios = {
        name: as_scenario(own) for name, own in _named(scenario, lambda i, _: i + 1).items()
    }
    sources, jobs, parts = {}, {}, []
    for key, own in scenarios.items():
        chosen = _named(
            own.model if models is None else models,
            lambda _, m: "; ".join(margin.formula for margin in as_model(m).margins),
        )
        sources[key] = replicates_of(own, stream)
        jobs[key] = {
            name: _Job(own, sources[key].analysis(as_model(m)), settings, lanes, lr and not penalty)
            for name, m in chosen.items()
        }
        widest = max(
            jobs[key].values(), key=lambda job: job.analysis.size * job.task.likelihood.size
        )
        parts += [
            chunk._replace(key=key)
            for chunk in chunks(
                widest.task.likelihood, lanes, widest.analysis.size, own=widest.analysis.own
            )
        ]

    def work(chunk: Chunk) -> tuple[Chunk, dict[Any, Any]]:
        draw = sources[chunk.key].draw(chunk.lanes)
        return chunk, {name: job(draw, len(chunk.lanes)) for name, job in jobs[chunk.key].items()}

    done = list(
        with_progress(
            run(work, parts),
            len(lanes) * len(scenarios),
            progress,
            lambda part: len(part[0].lanes),
            "replicates",
        )
    )
    runs = {
        (key, name): Run(
            scenarios[key],
            job.analysis.design.layout,
            job.true,
            *joined(found[name] for chunk, found in done if chunk.key == key),
        )
        for key, own in jobs.items()
        for name, job in own.items()
    }
    return Study(
        runs, pd.RangeIndex(lanes, name="replicate"), isinstance(scenario, Mapping | list | tuple)
    )
