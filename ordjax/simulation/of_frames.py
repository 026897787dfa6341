"""The study of a user's own frames, each of which is fitted as `oj.fit` would fit it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame
from ordjax.design.names import names
from ordjax.errors import DataError, ModelError, without_warnings
from ordjax.models import Model
from ordjax.refits.fits import Fits
from ordjax.refits.many import fit_many
from ordjax.results import Fit
from ordjax.simulation.study_plan import Chunk, Plan, RatioTests

_ROWS = 400_000
"""Drawn before they are fitted."""
Generator = Callable[[np.random.Generator], Any]


class FrameRun(NamedTuple):
    """One analysis model on the frames of one function."""

    fits: Fits
    stated: dict[str, float]
    """Each parameter's true value, or NaN."""
    lr: np.ndarray | None
    own_fit: Callable[[int], Fit]


class OfFrames:
    def __init__(self, generator: Generator, models: dict[Any, Model], plan: Plan) -> None:
        try:
            inspect.signature(generator).bind(None)
        except TypeError:
            raise ModelError(
                "The function must take one argument, a NumPy generator, and return a frame. Set "
                "any others first, as in lambda rng: draw(rng, n=200)."
            ) from None
        self._generator, self._analyses, self._plan = generator, plan.analyses(models), plan

    def chunks(self) -> Iterator[Chunk]:
        frames, rows, plan = {}, 0, self._plan
        for number in plan.numbers:
            frames[number] = _frame(self._generator, plan, number)
            if (rows := rows + len(frames[number])) >= _ROWS or number == plan.numbers[-1]:
                results = {key: self._fit(frames, *each) for key, each in self._analyses.items()}
                yield Chunk(self, len(frames), results)
                frames, rows = {}, 0

    def runs(self, chunks: list[dict[Any, Fits]]) -> dict[tuple[Any, ...], FrameRun]:
        runs, plan = {}, self._plan
        for key, (model, look) in self._analyses.items():
            fits = Fits.concat(results[key] for results in chunks)
            stated = {name: plan.true.get(name, np.nan) for name in fits.params}
            own_fit = partial(_own_fit, self._generator, model, look, plan)
            lr = _ratio_tests(fits, own_fit, plan) if plan.lr else None
            runs[key] = FrameRun(fits, stated, lr, own_fit)
        return runs

    def _fit(self, frames: dict[int, Any], model: Model, look: int | None) -> Fits:
        if look is not None:
            frames = {number: frame.head(look) for number, frame in frames.items()}
        with without_warnings():  # The study counts the failures.
            return fit_many(model, frames, **self._plan.options, progress=False)


def _frame(generator: Generator, plan: Plan, number: int) -> Any:
    """A copy, since a function may return one frame again and again with other values."""
    frame = generator(np.random.default_rng([plan.seed, number]))
    if not (hasattr(frame, "columns") or isinstance(frame, Mapping)):
        kind = type(frame).__name__
        raise DataError(f"The function must return a frame or a mapping of columns, not a {kind}.")
    frame = Frame(frame).data if isinstance(frame, Mapping) else deepcopy(frame)
    if (last := plan.looks[-1]) is not None and last > len(frame):
        raise DataError(
            f"Replicate {number} has {len(frame):,} rows, too few for a look at {last:,}."
        )
    return frame


def _own_fit(generator: Generator, model: Model, look: int | None, plan: Plan, number: int) -> Fit:
    frame = _frame(generator, plan, number)
    return plan.fit(model, frame if look is None else frame.head(look))


def _ratio_tests(fits: Fits, own_fit: Callable[[int], Fit], plan: Plan) -> np.ndarray:
    """The p-values (replicates, parameters), from one replicate after another."""
    rows = {}
    with without_warnings():
        for number in fits.table.index[fits.has_maximum]:
            fit = own_fit(number)
            p = RatioTests(fit.layout, fit.between, plan.null).p(
                fit.job(), fit.batch(), fit.maximum, fit.point[None]
            )
            rows[number] = pd.Series(p[0], names(fit.layout))[fit.layout.folded :]
    return pd.DataFrame(rows, dtype=float).T.reindex_like(fits.params).to_numpy()
