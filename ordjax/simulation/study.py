"""Simulation studies: analysis models fitted to the same replicates of a scenario."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ordjax.errors import ModelError, as_seed, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import map_chunks
from ordjax.fitting.settings import Settings
from ordjax.models import Model, as_model
from ordjax.penalties import Penalty
from ordjax.refits import draws
from ordjax.refits.errors_of_many import Errors
from ordjax.refits.progress import with_progress
from ordjax.simulation.margins import Null, checked_alpha
from ordjax.simulation.of_frames import OfFrames
from ordjax.simulation.of_scenario import OfScenario
from ordjax.simulation.scenario import Scenario
from ordjax.simulation.study_plan import Plan
from ordjax.simulation.study_results import Study
lazy from ordjax.fitting.survey import Survey


def as_scenario(scenario: Scenario | Fitted) -> Scenario:
    if not isinstance(scenario, Scenario | Fitted):
        raise ModelError(
            f"A scenario must be an oj.Scenario or a fit, not a {type(scenario).__name__}."
        )
    if isinstance(scenario, Scenario):
        return scenario
    sampling = scenario.sampling
    if not (scenario.layout.factors or (sampling.clusters is None and sampling.survey is None)):
        raise ModelError(
            "A scenario draws independent rows, and would ignore this fit's clusters or survey "
            "design. Fit them as random effects, as in (1 | site). For a sample of independent "
            "rows, pass oj.Scenario.from_fit(fit)."
        )
    return Scenario.from_fit(scenario)


def _named(given: Any, name: Callable[[int, Any], Any]) -> dict[Any, Any]:
    """One thing, a list or a mapping, as a mapping. `name` gets an item's position and the item."""
    if isinstance(given, Mapping | list | tuple) and not given:
        raise ModelError("A study needs at least one scenario and one model.")
    if isinstance(given, Mapping):
        return dict(given)
    items = given if isinstance(given, list | tuple) else [given]
    names = [name(i, item) for i, item in enumerate(items)]
    if len(set(names)) < len(names):
        names = [f"{repeated} ({i + 1})" for i, repeated in enumerate(names)]
    return dict(zip(names, items, strict=True))


def _number(position: int, _: Any) -> int:
    return position + 1


def _model_name(_: int, model: Model | str) -> str:
    return "; ".join(margin.formula for margin in as_model(model).margins)


@checks_keywords
def study(
    scenario: Any,
    replicates: int | range = 1000,
    seed: int | None = None,
    *,
    models: Model | str | Sequence[Model | str] | Mapping[str, Model | str] | None = None,
    true: Mapping[str, float] | pd.Series | None = None,
    looks: Sequence[int] | None = None,
    lr: bool = False,
    alternative: str = "two-sided",
    margin: float = 1.0,
    alpha: float | None = None,
    robust: bool = False,
    cluster: str | None = None,
    survey: Survey | None = None,
    constrain: bool = True,
    penalty: Penalty | None = None,
    progress: bool | None = None,
) -> Study:
    """Draw replicates of a scenario, and fit one or more models to each.

    Args:
        scenario: A `Scenario`, a fit, or a function that draws a frame from a NumPy generator; or
            a grid of them, as a list or a mapping from names.
        replicates: A count, or a range of replicate numbers.
        seed: With a seed, a replicate depends only on its number. A grid's scenarios share it.
        models: The analysis models, as one, a list or a mapping from names; by default the true
            one.
        true: True values by the parameters' names, which a function of frames cannot tell.
        looks: Sizes at which to analyse each replicate: a frame's first rows, or the first of a
            scenario's subjects, who arrive in a random order.
        lr: Also refit without each term, to add the power of likelihood ratio tests
            (`power_lr`) to the summary.
        alternative: As for `power`.
        margin: As for `power`. It applies to every coefficient of a covariate.
        alpha: The size of the tests, by default one less the summary's `level`.
        robust: As for `fit`.
        cluster: As for `fit`: a column of the frames, or of the scenario's covariates.
        survey: The design of each replicate, by the names of such columns.
        constrain: As for `fit`.
        penalty: As for `fit`. There are then no likelihood ratio tests.
        progress: Show a progress bar. By default it appears after two seconds.
    """
    plan = Plan(
        draws.as_range(replicates),
        as_seed(seed),
        Settings(constrain, penalty),
        Errors(bool(robust), cluster, survey),
        Null.of(margin, alternative),
        lr and not penalty,
        [None] if looks is None else _checked(looks),
        {} if true is None else dict(true),
    )
    plan.check()
    alpha = None if alpha is None else checked_alpha(alpha)
    studies = {key: _study(each, models, plan) for key, each in _named(scenario, _number).items()}
    # The scenarios' chunks share the threads, but a user's function is called from this one.
    work = [each.work() for each in studies.values() if isinstance(each, OfScenario)]
    drawn = (each.chunks() for each in studies.values() if isinstance(each, OfFrames))
    total, done = len(plan.numbers) * len(studies), chain(map_chunks(work), *drawn)
    chunks = list(with_progress(done, total, progress, lambda chunk: chunk.size, "replicates"))
    runs = {
        (key, *name): run
        for key, each in studies.items()
        for name, run in each.runs([c.results for c in chunks if c.study is each]).items()
    }
    for name in plan.true:
        choose("parameter", name, [name for run in runs.values() for name in run.stated])
    is_grid = isinstance(scenario, Mapping | list | tuple)
    index = pd.RangeIndex(plan.numbers, name="replicate")
    return Study(runs, index, is_grid, plan.null, alpha)


def _study(given: Any, models: Any, plan: Plan) -> OfScenario | OfFrames:
    scenario = None if callable(given) else as_scenario(given)
    if models is None and scenario is None:
        raise ModelError(
            'A function of frames has no model of its own. Give one, as models="y ~ x".'
        )
    named = _named(scenario.model if models is None and scenario else models, _model_name)
    named = {name: as_model(model) for name, model in named.items()}
    return OfFrames(given, named, plan) if scenario is None else OfScenario(scenario, named, plan)


def _checked(looks: Any) -> list[int | None]:
    sizes = np.ravel(looks)
    whole = sizes.dtype.kind in "iuf" and len(sizes) and not (sizes % 1).any()
    if not (whole and (np.diff(sizes, prepend=0) > 0).all()):
        raise ModelError(f"looks must be rising sizes, such as [100, 200, 300], not {looks!r}.")
    return sizes.astype(int).tolist()
