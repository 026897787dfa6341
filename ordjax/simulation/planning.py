"""Power and sample size."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design import formulas
from ordjax.design.layout import Layout
from ordjax.design.terms import term_mask, term_masks, warn_of_margins
from ordjax.errors import ModelError, as_seed, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.models import Model, as_model
from ordjax.refits import draws
from ordjax.simulation.grouped_power import GroupedPower, is_true_model
from ordjax.simulation.large_sample import ExpectedFit, LargeSample, noncentrality
from ordjax.simulation.margins import Null, checked_alpha
from ordjax.simulation.samplers import replicates_of
from ordjax.simulation.scenario import Scenario
from ordjax.simulation.sizes import whole_size
from ordjax.simulation.study import as_scenario
from ordjax.simulation.true_values import as_start, true_values

_NO_FORMULA = (
    "With random effects, large-sample power needs the true model as the analysis, and one "
    "grouping factor or two nested ones. Simulate instead, with replicates=1000."
)


class _Test:
    """The test of one term, or one parameter, in one analysis model."""

    def __init__(
        self,
        scenario: Any,
        model: Model | str | None,
        term: str | None,
        test: str,
        alpha: float,
        null: Null,
    ) -> None:
        choose("test", test, ["lr", "wald"])
        self.scenario = as_scenario(scenario)
        self.term, self.test, self.alpha, self.null = term, test, checked_alpha(alpha), null
        self.model = self.scenario.model if model is None else as_model(model)

    def tested(self, layout: Layout) -> np.ndarray:
        """Which parameters the test holds at the null value."""
        terms = list(dict.fromkeys(term for _, term in term_masks(layout)))
        if self.term is None and len(terms) != 1:
            raise ModelError(f"Say which term is tested, with term=: the model has {terms}.")
        tested = term_mask(layout, self.term or terms[0])
        self.null.check(tested)
        warn_of_margins(layout, tested)
        return tested

    @cached_property
    def layout(self) -> Layout:
        return replicates_of(self.scenario, 0).analysis(self.model).design.layout

    def large_sample(self) -> LargeSample | GroupedPower | None:
        """None with random effects, unless the model is the true one and has independent groups."""
        scenario, columns = self.scenario, tuple(self.scenario.covariates.columns)
        if not (scenario.truth.layout.factors or formulas.parse(self.model, columns).grouping):
            return LargeSample(
                scenario, lambda at: ExpectedFit(at, self.model, self.tested, self.test, self.null)
            )
        if scenario.group_count and is_true_model(scenario, self.layout):
            return GroupedPower(scenario, self.tested, self.test, self.null)
        return None

    def growth(self, n: int, numbers: range, seed: int, power: float) -> float:
        """The factor on n that would reach a power, as the noncentrality is proportional to n."""
        reached = self.simulated(n, numbers, seed)["power"]
        reached = np.clip(reached, 1.1 * self.alpha, 1 - 0.5 / len(numbers))
        df = int(self.tested(self.layout).sum())
        wanted, found = (noncentrality(p, self.alpha, df, self.null.side) for p in (power, reached))
        return float(np.clip(wanted / found, 0.5, 2))

    def rough_size(self, power: float, seed: int) -> float:
        """From small simulations, starting at the scenario's own size."""
        n = float(self.scenario.n)
        for _ in range(10):
            factor = self.growth(whole_size(self.scenario, n), range(100), seed, power)
            if 0.5 < factor < 2:
                return n * factor
            n *= factor
        raise ModelError(
            f"No size near the scenario's {self.scenario.n:,} has that power. Check its odds ratio "
            "against margin= and alternative=, and try some sizes with oj.power."
        )

    def simulated(self, n: int, numbers: range, seed: int) -> dict[str, float]:
        """A replicate without a test counts as one that does not reject."""
        source = replicates_of(self.scenario.resized(n), seed)
        analysis = source.analysis(self.model)
        layout, null = analysis.design.layout, self.null
        tested, job = self.tested(layout), analysis.job(Settings(), len(numbers))
        df = analysis.between(source).df_of_test(tested, self.test)
        start = as_start(layout, true_values(self.scenario.truth, analysis.design).values)

        def p_values(chunk: range) -> np.ndarray:
            batch = analysis.batch(source.draw(chunk), len(chunk))
            fits = job.solve(batch, start=start, detailed=tested.sum() > 1 or job.details_are_cheap)
            if self.test == "wald":
                test = null.wald(fits, tested)
            else:
                test = null.likelihood_ratio(layout, job, batch, fits, tested)
            return null.p(test.columns(df)["p"], fits.point[:, tested.argmax()])

        p = np.concatenate(list(job.map(p_values, numbers)))
        share = np.mean(p < self.alpha)
        mcse = np.sqrt(share * (1 - share) / len(p))
        return {"power": share, "mcse": mcse, "failed": np.isnan(p).sum()}


@checks_keywords
def power(
    scenario: Scenario | Fitted,
    n: int | Sequence[int] | None = None,
    *,
    model: Model | str | None = None,
    term: str | None = None,
    test: str = "lr",
    alpha: float = 0.05,
    alternative: str = "two-sided",
    margin: float = 1.0,
    replicates: int | None = None,
    seed: int | None = None,
) -> pd.DataFrame:
    """The power of a test at each total sample size.

    Args:
        scenario: The truth. Its groups keep their proportions.
        n: One total or several; by default the scenario's own. With random effects it counts the
            rows, and the table adds the number of `groups`.
        model: The analysis model; by default the true one.
        term: The term tested, with any trend or nominal coefficients, if the model has several.
            "y:x" is x in the part y alone, "x[trend]" its trend alone, and "x[scale]" its scale.
        test: "lr" (likelihood ratio) or "wald".
        alpha: The size of the test, all of which lies on one side if the test has one.
        alternative: "two-sided"; or "greater" or "less", for an odds ratio beyond the margin.
        margin: exp(coefficient) under the null hypothesis: for the logit, an odds ratio.
        replicates: Simulate that many trials at each size. Without it, the answer is the
            large-sample one, from a fit to the expected table.
        seed: For the simulation.
    """
    planned = _Test(scenario, model, term, test, alpha, Null.of(margin, alternative))
    if not len(totals := np.atleast_1d(planned.scenario.n if n is None else n)):
        raise ModelError("n is empty. Give one total sample size, or several.")
    resized = [planned.scenario.resized(total) for total in totals]
    sizes = pd.Index([each.n for each in resized], name="n")
    if replicates is not None:
        numbers, stream = draws.as_range(replicates), as_seed(seed)
        table = pd.DataFrame([planned.simulated(total, numbers, stream) for total in totals], sizes)
    elif large_sample := planned.large_sample():
        table = pd.DataFrame({"power": large_sample.powers(sizes.tolist(), alpha)}, sizes)
    else:
        raise ModelError(_NO_FORMULA)
    groups = [each.group_count for each in resized]
    return table.assign(groups=groups) if all(groups) else table


@checks_keywords
def sample_size(
    scenario: Scenario | Fitted,
    power: float = 0.8,
    *,
    model: Model | str | None = None,
    term: str | None = None,
    test: str = "lr",
    alpha: float = 0.05,
    alternative: str = "two-sided",
    margin: float = 1.0,
    replicates: int | None = None,
    seed: int | None = None,
) -> int:
    """The smallest total sample size that reaches a power.

    The other arguments are those of `oj.power`. With `replicates`, the large-sample answer is
    refined in three rounds of simulation. With random effects, it counts the rows of whole groups.
    """
    planned = _Test(scenario, model, term, test, alpha, Null.of(margin, alternative))
    if not (isinstance(power, Real) and alpha < power < 1):
        raise ModelError(f"power must lie between alpha and 1, as 0.8 does, and not be {power!r}.")
    stream = as_seed(seed)
    if large_sample := planned.large_sample():
        sizes = [large_sample.sample_size(power, alpha)]
    elif replicates is None:
        raise ModelError(_NO_FORMULA)
    else:
        sizes = [planned.rough_size(power, stream)]
    if replicates is not None:
        count = len(draws.as_range(replicates))
        for i in range(3):
            n, numbers = whole_size(planned.scenario, sizes[-1]), range(i * count, (i + 1) * count)
            sizes.append(n * planned.growth(n, numbers, stream, power))
    return whole_size(planned.scenario, float(np.mean(sizes[-2:])))
