"""Power and sample size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.design.layout import Layout
from ordjax.design.names import Parameter, parameters
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.estimation.solution import Overrides
from ordjax.estimation.solve import solve
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.inference.chi_square import chi_square, likelihood_ratio, wald_statistics
from ordjax.inference.wald import all_zero
from ordjax.models import Model, as_model
from ordjax.refits import draws
from ordjax.refits.work import Chunk, chunks, run
from ordjax.simulation.replicates import design_for, expected_table, replicates_of
from ordjax.simulation.scenario import Scenario
from ordjax.simulation.study import as_scenario


def _aliases(p: Parameter) -> set[str]:
    """The values of `term` that test a parameter."""
    if p.term == "Intercept":
        return set()
    aliases = {p.term, f"{p.part}:{p.term}"}
    return aliases | {p.name} if p.role in ("trend", "scale") else aliases


class _Test:
    """The test of one term, or one parameter, in one analysis model."""

    def __init__(
        self, scenario: Any, model: Model | str | None, term: str | None, test: str, alpha: float
    ) -> None:
        choose("test", test, ["lr", "wald"])
        if not 0 < alpha < 1:
            raise ModelError(f"alpha must lie between 0 and 1, as 0.05 does, and not be {alpha!r}.")
        self.scenario = as_scenario(scenario)
        self.term, self.test, self.alpha = term, test, alpha
        self.model = self.scenario.model if model is None else as_model(model)

    def tested(self, layout: Layout) -> np.ndarray:
        """Which parameters the test holds at zero."""
        every = parameters(layout)
        term = self.term
        if term is None:
            terms = list(dict.fromkeys(p.term for p in every if p.term != "Intercept"))
            if len(terms) != 1:
                raise ModelError(f"Say which term is tested, with term=: the model has {terms}.")
            term = terms[0]
        aliases = [_aliases(p) for p in every]
        choose("term", term, sorted(set().union(*aliases)))
        return np.array([term in own for own in aliases])

    def noncentrality(self) -> tuple[float, int]:
        """Per subject, from a fit to the expected table; and the degrees of freedom."""
        frame, chances = expected_table(self.scenario)
        weights = (chances * self.scenario.shares[:, None]).ravel()
        design = design_for(self.scenario, self.model, frame, weights)
        fit = fit_design(Fitted, design, Settings())
        held = self.tested(design.layout) & fit.shown
        if fit.status not in ("converged", "boundary") or not held.any():
            raise ModelError(f"The design cannot estimate that term. {' '.join(fit.notes)}")
        if self.test == "wald":
            return all_zero(fit, np.flatnonzero(held))
        null = solve(fit.estimator(), fit.batch(), Overrides(fixed=(held | ~fit.shown)[None]))
        return likelihood_ratio(fit.solution, null)[0], int(held.sum())

    def expected(self, noncentrality: Any, df: int) -> Any:
        return 1 - scipy.special.chndtr(scipy.special.chdtri(df, self.alpha), df, noncentrality)

    def simulated(self, n: int, lanes: range, seed: int) -> dict[str, float]:
        """A replicate without a test counts as one that does not reject."""
        source = replicates_of(self.scenario.resized(n), seed)
        design, size, batch, own = source.analysis(self.model)
        held = self.tested(design.layout)

        def p_values(chunk: Chunk) -> np.ndarray:
            estimator = Settings().estimator(design.layout, chunk.plan)
            data = batch(source.draw(chunk.lanes), len(chunk.lanes))
            found = solve(estimator, data, Overrides(detailed=True))
            if self.test == "lr":
                statistic = likelihood_ratio(
                    found, solve(estimator, data, Overrides(fixed=held[None]))
                )
            else:
                statistic = wald_statistics(found, held)
            return chi_square(statistic, (~found.dropped[:, held]).sum(1))["p"]

        parts = chunks(design.layout.likelihood, lanes, size, own=own)
        p = np.concatenate(list(run(p_values, parts)))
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
    replicates: int | None = None,
    seed: int | None = None,
) -> pd.DataFrame:
    """The power of a test at each total sample size.

    Args:
        scenario: The truth. Its groups keep their proportions.
        n: One total or several; by default the scenario's own.
        model: The analysis model; by default the true one.
        term: The term tested, with any trend or nominal coefficients, if the model has several.
            "y:x" is x in the part y alone, and "x[trend]" is its trend alone.
        test: "lr" (likelihood ratio) or "wald".
        alpha: The size of the test.
        replicates: Simulate that many trials at each size. Without it, the answer is instant: a
            noncentral chi-square, from one fit to the expected table.
        seed: For the simulation.
    """
    own = _Test(scenario, model, term, test, alpha)
    totals = np.atleast_1d(own.scenario.n if n is None else n)
    sizes = pd.Index([own.scenario.resized(total).n for total in totals], name="n")
    if replicates is None:
        noncentrality, df = own.noncentrality()
        return pd.DataFrame({"power": own.expected(sizes.to_numpy() * noncentrality, df)}, sizes)
    lanes, stream = draws.as_range(replicates), draws.as_seed(seed)
    return pd.DataFrame([own.simulated(size, lanes, stream) for size in sizes], sizes)


@checks_keywords
def sample_size(
    scenario: Scenario | Fitted,
    power: float = 0.8,
    *,
    model: Model | str | None = None,
    term: str | None = None,
    test: str = "lr",
    alpha: float = 0.05,
    replicates: int | None = None,
    seed: int | None = None,
) -> int:
    """The smallest total sample size that reaches a power.

    The other arguments are those of `oj.power`. With `replicates`, the instant answer is refined
    in three rounds of simulation.
    """
    own = _Test(scenario, model, term, test, alpha)
    if not alpha < power < 1:
        raise ModelError(f"power must lie between alpha and 1, as 0.8 does, and not be {power!r}.")
    per_subject, df = own.noncentrality()
    if per_subject < 1e-12:
        raise ModelError(
            "The scenario gives that term no effect, so no sample size reaches that power."
        )

    def needed(share: float) -> float:
        return float(scipy.special.chndtrinc(scipy.special.chdtri(df, alpha), df, 1 - share))

    sizes = [needed(power) / per_subject]
    if replicates is not None:
        count, stream = len(draws.as_range(replicates)), draws.as_seed(seed)
        for i in range(3):
            n = int(np.ceil(sizes[-1]))
            found = own.simulated(n, range(i * count, (i + 1) * count), stream)["power"]
            # Near the target, the noncentrality that a power implies is proportional to n.
            factor = needed(power) / needed(np.clip(found, 1.1 * alpha, 1 - 0.5 / count))
            sizes.append(n * np.clip(factor, 0.5, 2))
    return int(np.ceil(np.mean(sizes[-2:])))
