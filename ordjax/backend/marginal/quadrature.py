"""The marginal likelihood of one factor or two nested ones, by adaptive Gauss-Hermite quadrature.

Under the nodes' posterior weights, a unit's gradient is the mean of its gradients given the
effects, and its Hessian is the mean of those Hessians plus the covariance of those gradients
(Louis 1982).
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ordjax.backend import elementwise, resources
from ordjax.backend.marginal.grouped import GroupedRows, Predictors
from ordjax.backend.marginal.modes import find_mode
from ordjax.backend.marginal.nested import Nested
from ordjax.backend.marginal.pieces import Piece
from ordjax.core.arrays import triangle_positions
from ordjax.core.hermite import ERROR, RULES, hermite

ROUGH = 5
"""Nodes per effect. Fewer would not give the Hessian of a large group."""
MOST_NODES = 70_000
_AT_ONCE = 130_000
"""Rows times nodes: enough to outweigh Python's share of the time."""

Counts = tuple[int, ...]
"""The nodes along each axis of the posterior. A lone number stands for all axes."""


class Rule(NamedTuple):
    """A product grid, whose outer nodes vary slowest."""

    nodes: np.ndarray
    """(1 + effects, nodes): a one, then t."""
    outer: np.ndarray
    """(outer nodes): the log of each weight over the standard normal density."""
    inner: np.ndarray


@lru_cache(32)
def _rule(counts: Counts, outer: int) -> Rule:
    nodes, logs = zip(*map(hermite, counts), strict=True)
    grid = np.reshape(np.meshgrid(np.ones(1), *nodes, indexing="ij"), (1 + len(counts), -1))
    sums = (
        reduce(np.add.outer, each, np.zeros(1)).ravel() for each in (logs[:outer], logs[outer:])
    )
    return Rule(grid, *sums)


class _Placed(NamedTuple):
    at: Predictors
    affine: np.ndarray
    """(groups, 1 + effects, 1 + effects): from a rule's nodes to a one and the effects."""
    log_volume: np.ndarray


class Sums(NamedTuple):
    values: np.ndarray
    """(units): the log-likelihoods."""
    lag: np.ndarray
    """(units): the posterior mean of the first effect, less its centre."""
    scores: Any = None
    """(units, parameters)."""
    hessian: Any = None


class Nodes(NamedTuple):
    """A block's posterior."""

    inner: np.ndarray
    """(groups, outer nodes, inner nodes): the weights, given the outer effect."""
    outer: np.ndarray
    """(units, outer nodes)."""
    factors: np.ndarray
    """(groups, 1 + effects, nodes): a one, then z."""
    gradients: np.ndarray
    """(parameters, groups, nodes): of each group's log-likelihood given the effects."""


class Quadrature:
    """It remembers the last modes, from which it finds the next."""

    def __init__(self, rows: GroupedRows, pattern: Nested) -> None:
        self.rows, self.pattern = rows, pattern
        self._z, self._lag = np.zeros(rows.size), np.zeros(len(pattern.firsts) - 1)
        self._checked: tuple[np.ndarray, _Placed] | None = None

    def derivatives(self, params: np.ndarray, rule: Counts) -> tuple[float, np.ndarray, np.ndarray]:
        """The log-likelihood, its gradient and its Hessian."""
        if (sums := self.sums(params, rule)) is None:
            return np.nan, params * np.nan, np.outer(params, params) * np.nan
        return sums.values.sum(), sums.scores.sum(0), sums.hessian

    def sums(self, params: np.ndarray, rule: Counts) -> Sums | None:
        placed = self._place(params)
        return placed and self._integrate(placed, rule, True)

    def sufficient(self, params: np.ndarray, least: int = 0) -> Counts | None:
        """The first rule of `least` nodes or more that is accurate at these parameters, if any is.

        An axis gets fewer as it moves the rows less, and next to none if a variance is zero.
        """
        if (placed := self._place(params)) is None:
            return (max(least, RULES[0]),)
        self._checked = params.copy(), placed
        root = placed.affine[self.pattern.group, 1:, 1:]
        rates = abs(np.einsum("man,nab->bmn", placed.at.loadings, root)).max((1, 2)) + 1e-300
        # An outer effect moves each row a little, but all of its groups at once.
        shares = np.maximum(rates / rates.max(), self.pattern.outer / 2)
        every = (np.ceil(ROUGH + (n - ROUGH) * shares).astype(int) for n in RULES if n >= least)
        rules = [tuple(counts.tolist()) for counts in every if counts.prod() <= MOST_NODES]
        values = ((rule, self._integrate(placed, rule, False).values) for rule in rules)
        for (rule, coarse), (_, fine) in pairwise(values):
            if not abs(fine - coarse).sum() > ERROR:
                return rule
        return None

    def _place(self, params: np.ndarray) -> _Placed | None:
        """Centre and scale the nodes on each group's posterior."""
        if self._checked is not None and np.array_equal(params, self._checked[0]):
            (_, placed), self._checked = self._checked, None
            return placed
        at, pattern = self.rows.predictors(params), self.pattern
        if (mode := find_mode(self.rows, pattern, at, self._z, 0.3)) is None:
            return None
        self._z, root = mode.z + mode.step, mode.curvature.root
        affine = np.zeros((len(root), *np.add(root.shape[1:], 1)))
        affine[:, 0, 0], affine[:, 1:, 0], affine[:, 1:, 1:] = 1, self._z[pattern.members], root
        # Over many inner groups, an outer effect's posterior moves away from the joint mode.
        affine[:, 1:, 0] += root[..., 0] * self._lag[pattern.unit, None]
        return _Placed(at, affine, mode.curvature.log_volume)

    def blocks(self, params: np.ndarray, counts: Counts) -> Iterator[Block]:
        """The units, some at a time."""
        placed = self._place(params)
        assert placed is not None
        return (block() for block in self._blocks(placed, counts))

    def _blocks(self, placed: _Placed, counts: Counts) -> list[Callable[[], Block]]:
        pattern = self.pattern
        rule = _rule(counts * (len(self.rows.index) // len(counts)), pattern.outer)
        ends = pattern.starts[pattern.firsts]
        # By a power of two, so that similar rules have the same pieces.
        rows = 1 << max(_AT_ONCE // rule.nodes.shape[1], 1).bit_length() >> 1
        cuts = np.flatnonzero(np.diff(ends[:-1] // rows, prepend=-1))
        spans = (slice(*each) for each in pairwise([*cuts, len(ends) - 1]))
        return [partial(Block, self.rows, pattern, placed, rule, units) for units in spans]

    def _integrate(self, placed: _Placed, counts: Counts, derivatives: bool) -> Sums:
        pattern, blocks = self.pattern, self._blocks(placed, counts)

        def of_block(block: Callable[[], Block]) -> Sums:
            with np.errstate(all="ignore"):
                return block().sums(derivatives)[0]

        parts, hessian = [], np.zeros(())
        for sums in resources.spread(of_block, blocks):
            parts.append(sums[:3])
            hessian = hessian + sums.hessian if derivatives else hessian
        values, lags, scores = zip(*parts, strict=True)
        total = Sums(np.concatenate(values), np.concatenate(lags))
        if not derivatives:
            return total
        if pattern.outer and np.isfinite(total.lag).all():
            self._lag = self._lag + total.lag
        return total._replace(scores=np.concatenate(scores), hessian=hessian)


class Block:
    """Some whole units. Arrays are (groups, outer nodes, inner nodes), or flat in the nodes."""

    def __init__(
        self, rows: GroupedRows, pattern: Nested, placed: _Placed, rule: Rule, units: slice
    ) -> None:
        groups = slice(pattern.firsts[units.start], pattern.firsts[units.stop])
        self.rows, self.at, self.rule, self.outer = rows, placed.at, rule, pattern.outer
        self.affine, self.log_volume = placed.affine[groups], placed.log_volume[groups]
        self.unit = pattern.unit[groups] - units.start
        self.firsts = pattern.firsts[units] - groups.start
        self.shape = len(self.affine), len(rule.outer), len(rule.inner)
        first, last = pattern.starts[groups.start], pattern.starts[groups.stop]
        # Only a unit that is long by itself is cut into pieces, which are then evaluated twice.
        step = max(2 * _AT_ONCE // rule.nodes.shape[1], 1)
        spans = [slice(start, min(start + step, last)) for start in range(first, last, step)]
        self.pieces = [pattern.piece(span, groups) for span in spans]

    def sums(self, derivatives: bool) -> tuple[Sums, Nodes | None]:
        kept = [*self.jets()] if derivatives and len(self.pieces) == 1 else None
        by_row = (jet.value for jet in kept) if kept else self._each(elementwise.log_value)
        loglik = sum(p.by_group @ values for p, values in zip(self.pieces, by_row, strict=True))
        factors = (self.affine.reshape(-1, len(self.rule.nodes)) @ self.rule.nodes).reshape(
            self.shape[0], -1, self.shape[1] * self.shape[2]
        )
        squares = factors[:, 1:] ** 2
        loglik = (loglik - squares[:, self.outer :].sum(1) / 2).reshape(self.shape)
        by_group, inner = _normalised(loglik + self.rule.inner)
        by_unit = self.by_unit(by_group + self.log_volume[:, None]) + self.rule.outer
        if self.outer:
            by_unit += np.log(self.affine[self.firsts, 1, 1, None])
            by_unit -= squares[self.firsts, 0, :: self.shape[2]] / 2
        values, outer = _normalised(by_unit)
        sums = Sums(values, outer @ self.rule.nodes[1, :: self.shape[2]])
        if not derivatives:
            return sums, None
        posterior = (inner * outer[self.unit, :, None]).reshape(self.shape[0], -1)
        gradients: Any = 0
        hessian: Any = 0
        for piece, jet in zip(self.pieces, kept or self.jets(), strict=True):
            gradients += piece.gradients(jet.first)
            hessian += piece.hessian(self._moments(piece, jet, posterior))
        gradients = np.reshape(gradients, (-1, *posterior.shape))
        for param in np.flatnonzero(self.rows.multiplier):
            gradients[param] *= factors[:, self.rows.multiplier[param]]
        # Given the outer effect, the groups are independent. Then that effect varies too.
        means, within = _spread(gradients.reshape(-1, *self.shape), inner, posterior)
        scores, between = _spread(self.by_unit(means, 1), outer, outer)
        sums = sums._replace(scores=scores.T, hessian=hessian + within + between)
        return sums, Nodes(inner, outer, factors, gradients)

    def by_unit(self, by_group: np.ndarray, axis: int = 0) -> np.ndarray:
        return np.add.reduceat(by_group, self.firsts, axis) if self.outer else by_group

    def _each(self, function: Callable[..., Any]) -> Iterator[Any]:
        """The row function for each piece, as (rows, nodes)."""
        for piece in self.pieces:
            loadings, affine = self.at.loadings[..., piece.span], self._affine_by_row(piece)
            rates = np.einsum("man,abn->mbn", loadings, affine[1:])
            yield function(*self.rows.moved(self.at, rates.mT @ self.rule.nodes, piece.span))

    def jets(self) -> Iterator[elementwise.StackedJet]:
        return self._each(elementwise.log_probability)

    def _moments(
        self, piece: Piece, jet: elementwise.StackedJet, posterior: np.ndarray
    ) -> np.ndarray:
        """For `Piece.hessian`. So the nodes are summed before any product with the design."""
        nodes, slots, width = self.rule.nodes, len(jet.first), len(self.rule.nodes)
        second, affine = jet.stacked[1 + slots :], self._affine_by_row(piece)
        second *= posterior.take(piece.group, 0)
        moments = (nodes[:, None] * nodes).reshape(width**2, -1) @ second.mT
        moments = moments.reshape(-1, width, width, len(piece.group))
        moments = np.einsum("acn,hcdn->hadn", affine * self.rows.weights[piece.span], moments)
        return np.einsum("bdn,hadn->habn", affine, moments)[triangle_positions(slots)]

    def _affine_by_row(self, piece: Piece) -> np.ndarray:
        return np.ascontiguousarray(self.affine.transpose(1, 2, 0)).take(piece.group, 2)


def _normalised(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of the sum of exponentials over the last axis, and each one's share."""
    largest = logs.max(-1, keepdims=True)
    terms = np.exp(logs - largest)
    total = terms.sum(-1, keepdims=True)
    return (largest + np.log(total))[..., 0], terms / total


def _spread(
    values: np.ndarray, shares: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of values (parameters, ..., nodes): their means, and the weighted products about those."""
    means = np.einsum("p...k,...k->p...", values, shares)
    deviations = (values - means[..., None]).reshape(len(values), -1)
    deviations *= np.sqrt(weights).ravel()
    return means, deviations @ deviations.T
