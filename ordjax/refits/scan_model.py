"""The model that a scan starts from, and what each candidate adds to it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from ordjax.design.formulas import label
from ordjax.design.terms import term_mask
from ordjax.errors import ModelError
from ordjax.fitting.added_columns import AddedColumns
from ordjax.fitting.between import Between
from ordjax.fitting.carriers import CarrierFits, inverses
from ordjax.fitting.estimability import independent
from ordjax.fitting.extension import Extension, extend
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.group_checks import outer_factor
from ordjax.fitting.null_fit import null_fit
lazy from ordjax.fitting.added_to_mixed import InCrossedGroups, InNestedGroups


@dataclass(frozen=True, eq=False)
class ScanModel:
    fit: Fitted
    """Without the candidates."""
    wider: Extension
    part: int
    modifiers: list[np.ndarray]
    """The centred columns that multiply a candidate: an interaction's margins', then its own."""
    labels: list[tuple[str, str]]
    """The table's columns for the estimate and the error of each tested parameter."""

    @classmethod
    def of(cls, fit: Fitted, part: str | None, term: str, interaction: str | None) -> ScanModel:
        number = fit.layout.part(part, association=True)
        if term == "trend" and number < 2 and fit.likelihood.levels[number] < 3:
            raise ModelError("A trend needs an outcome with three levels or more.")
        if term == "trend" and interaction is not None:
            raise ModelError('An interaction is tested as a proportional term: drop term="trend".')
        fit, labels = null_fit(fit), [("estimate", "se")]
        modifiers: dict[str, np.ndarray] = {}
        if interaction is not None:
            chosen = _parameters_of(fit, interaction, number)
            own = _centred(fit, [p.column for p in compress(fit.parameters, chosen & fit.kept)])
            labels += [(f"estimate[{name}]", f"se[{name}]") for name in list(own)[1:]]
            # Without the margins, the test would depend on origins and reference levels.
            modifiers = _margins_of(fit, chosen, number) | own
        roles = ("slope", "trend") if term == "trend" else ("slope",)
        labels += [("trend", "trend_se")] * (term == "trend")
        wider = extend(fit, number, "the candidate", 1 + len(modifiers), roles)
        return cls(fit, wider, number, list(modifiers.values()), labels)

    @property
    def tested(self) -> np.ndarray:
        """Where the tested parameters lie. In an interaction, the lower terms' are not."""
        return self.wider.added[-len(self.labels) :]

    def wald(self, estimates: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """The statistics of the tested ones among the new parameters (count, d)."""
        last = slice(-len(self.labels), None)
        tested = estimates[:, last, None]
        return (tested.mT @ inverses(covariance[:, last, last]) @ tested)[:, 0, 0]

    def between_df(self, candidates: np.ndarray, test: str) -> np.ndarray:
        """The df of the tests of candidates (rows, count) that are constant within some groups."""
        df = np.full(candidates.shape[1], np.inf)
        for leaders, between in self._by_factor:
            leading = candidates[leaders]
            constant = ~((candidates < leading) | (candidates > leading)).any(0)
            if constant.any():
                own = between.df_of_test(np.isin(range(len(between.df)), self.tested), test)
                df[constant] = np.minimum(df[constant], own)
        return df

    @cached_property
    def _by_factor(self) -> list[tuple[np.ndarray, Between]]:
        """The first row of each row's group, and the references of a candidate of those groups."""
        design, each = self.fit.design, []
        for labels in design.groups.values():
            _, firsts, codes = np.unique(labels.codes, return_index=True, return_inverse=True)
            typical = np.random.default_rng(0).normal(size=len(firsts))[codes]
            x = self.wider.x(design.x, [typical, *(typical * other for other in self.modifiers)])
            between = Between.of(self.wider.likelihood, x, design.weights, self.fit.sampling.robust)
            each.append((firsts[codes], between))
        return each

    @cached_property
    def added(self) -> AddedColumns:
        if not self.fit.design.groups:
            return AddedColumns(self.fit, self.wider, self.modifiers)
        kind = InCrossedGroups if outer_factor(self.fit.design) is None else InNestedGroups
        return kind(self.fit, self.wider, self.modifiers)

    @property
    def carrier_fits(self) -> CarrierFits:
        return CarrierFits(self.fit, self.wider, self.modifiers, self.part)


def _parameters_of(fit: Fitted, term: str, part: int) -> np.ndarray:
    if not isinstance(term, str):
        raise ModelError('interaction must name a term of the model, as in interaction="sex".')
    try:
        chosen = term_mask(fit.layout, term, fit.layout.parts[part])
    except ModelError as error:
        raise ModelError(f"The model must itself have the term of interaction=. {error}") from None
    if not (chosen & fit.kept).any():
        raise ModelError(f"{term!r} is constant or aliased, and so has no interaction to test.")
    return chosen


def _margins_of(fit: Fitted, chosen: np.ndarray, part: int) -> dict[str, np.ndarray]:
    """The centred columns of the `chosen` term's margins, but for those that the others span."""
    coding = fit.layout.codings[2 * part]
    named = {p.term for p in compress(fit.parameters, chosen)}
    margins = {m for t in coding.side.terms if label(t) in named for m in coding.side.margins(t)}
    wanted = [t for t in coding.side.terms if t in margins and label(t) not in named]
    every = _centred(fit, [name for each in wanted for name in coding.columns.get(each, ())])
    return dict(compress(every.items(), independent(list(every.values())))) if every else {}


def _centred(fit: Fitted, names: list[str]) -> dict[str, np.ndarray]:
    x = {source.name: x for source, x in zip(fit.layout.sources, fit.design.x, strict=True)}
    return {name: x[name] - x[name].mean() for name in names}
