"""Fitting each of many data sets as `oj.fit` would, in as few batches as that allows."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.sparse

from ordjax.design.layout import Layout
from ordjax.errors import NothingToFitError, OrdjaxError
from ordjax.fitting.drawn import ENOUGH_CLUSTERS, effective_clusters
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.group_checks import outer_factor
from ordjax.fitting.jobs import CONVERGED, ONE_LEVEL, Batch, Job, map_chunks
from ordjax.fitting.many_sandwiches import with_sandwiches
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.refits.blocks import REFUSED, Block
from ordjax.refits.datasets import DataSets
from ordjax.refits.fits import Fits
from ordjax.refits.own_levels import LevelClass, counts_cuts, level_classes

_PILOT = 12
"""The data sets that are fitted first, to start twenty times as many or more from their mean."""
Work = list[tuple[Job, Callable[[range], Block], range]]


def fit_each(datasets: DataSets, settings: Settings) -> Iterator[Fits]:
    """The fits, chunk by chunk. Data sets of like size and like levels go together."""
    coded, alone = datasets.coded, datasets.need_own_fit(settings)
    invariant = [np.flatnonzero(datasets.sizes == 0)]
    work: Work = []
    if len(members := np.flatnonzero(~alone & (datasets.sizes > 0))):
        outcomes, with_gaps = datasets.weighted_outcomes(), counts_cuts(coded, settings)
        for each in level_classes(coded.outcomes, outcomes, datasets.owner, members, with_gaps):
            if each.outcomes is None:
                invariant.append(each.members)
                continue
            try:
                layout = coded.layout(each.outcomes, datasets.sizes[each.members].max())
                if datasets.sampling.robust and layout.folded:
                    alone[each.members] = True  # A batch has no sandwich of many intercepts.
                    continue
                work += _work(datasets, each, layout, settings, alone)
            except OrdjaxError:  # Their own fits will say why.
                alone[each.members] = True
    if len(members := np.concatenate(invariant)):
        block = Block.unfitted(datasets.keys[members], ONE_LEVEL, datasets.nobs[members])
        yield Fits([block], notes=coded.notes)
    notes = coded.notes + _of_few_clusters(datasets) + _of_own_scores(datasets, settings, work)
    for block in map_chunks(work):
        if len(block.keys):
            yield Fits([block], notes=notes)
    for member in np.flatnonzero(alone).tolist():
        block, own = _fit_alone(datasets, member, settings)
        notes = [f"Data set {block.keys.tolist()[0]!r}: {note}" for note in own]
        yield Fits([block], notes=coded.notes + notes, warned=int(bool(own) and not block.source))


def _work(
    datasets: DataSets,
    level_class: LevelClass,
    layout: Layout,
    settings: Settings,
    alone: np.ndarray,
) -> Work:
    """A job for each class of sizes, within which they differ by at most a factor of four.

    It marks as `alone` those with too few clusters, whose own fits will say so.
    """
    sizes = datasets.sizes[level_class.members]
    size_class = np.ceil(np.log2(np.maximum(sizes, 8)) / 2) * (sizes.max() > 2 * sizes.min())

    def fit(job: Job, group: np.ndarray, start: np.ndarray | None, chunk: range) -> Block:
        chosen = group[chunk.start : chunk.stop]
        members = level_class.members[chosen]
        batch, sampling = datasets.batch(members, layout, level_class.y), datasets.sampling
        fits, df = job.solve(batch, start=start, detailed=sampling.robust), None
        if sampling.robust:
            rows, penalty = datasets.frame_rows(members), settings.penalty
            fits, df = with_sandwiches(layout.likelihood, batch, fits, sampling, rows, penalty)
        if fits.confounded.any():  # An alias that all data sets have changes no meaning.
            count, involved = datasets.aliases_of_all(layout)
            more = (fits.aliased.sum(1) > count) | (fits.aliased & ~involved).any(1)
            fits = fits._replace(confounded=fits.confounded & more[:, None])
        levels = [each._replace(codes=each.codes[chosen]) for each in level_class.levels or ()]
        block = Block.of(layout, fits, datasets.keys[members])
        block = block._replace(levels=levels or None, df_residual=df)
        if df is None or (df > 0).all():
            return block
        alone[members[df <= 0]] = True
        return block.take(df > 0)

    def job_for(group: np.ndarray) -> tuple[Job, np.ndarray]:
        mean, longest = int(sizes[group].mean()), int(sizes[group].max())
        return Job(layout, settings, len(group), mean, longest=longest), group

    job, group = job_for(np.arange(len(sizes)))
    if job.takes_all_at_once:
        return [(job, partial(fit, job, group, None), range(len(group)))]
    jobs = [job_for(np.flatnonzero(size_class == each)) for each in np.unique(size_class)]
    start, (job, group) = None, max(jobs, key=lambda each: len(each[1]))
    if len(sizes) >= 20 * _PILOT and not layout.likelihood.can_have_several_maxima:
        pilot = level_class.members[group[:_PILOT]]
        start = _typical(job, datasets.batch(pilot, layout, level_class.y))
    return [(job, partial(fit, job, group, start), range(len(group))) for job, group in jobs]


def _typical(job: Job, pilot: Batch) -> np.ndarray | None:
    """The mean estimate of a few data sets, if they agree well enough for it to save a step."""
    fits = job.solve(pilot)
    good = (fits.status == CONVERGED) & ~fits.dropped.any(1)
    if good.sum() < len(pilot) / 2:
        return None
    median = np.median(fits.params[good], axis=0)
    close = np.median(abs(fits.params[good] - median) / fits.se[good], axis=0).max() < 3
    return fits.params[good].mean(0)[None] if close else None


def _of_few_clusters(datasets: DataSets) -> list[str]:
    if datasets.sampling.clusters is None or not (used := datasets.used).any():
        return []
    clusters = datasets.sampling.clusters[datasets.frame_rows(np.arange(len(datasets)))]
    weights = used * (1.0 if datasets.weights is None else datasets.weights)
    sizes = scipy.sparse.csr_array((weights, (datasets.owner, clusters)))
    if effective_clusters(sizes[np.flatnonzero(datasets.nobs)]).min() >= ENOUGH_CLUSTERS:
        return []
    return [
        f"With under {ENOUGH_CLUSTERS} clusters in a data set, or so unequal that they count as "
        "fewer, robust errors tend to be too small."
    ]


def _of_own_scores(datasets: DataSets, settings: Settings, work: Work) -> list[str]:
    undeclared = any(labels.kind == "number" for labels in datasets.outcomes)
    differ = len({job.likelihood.levels for job, *_ in work}) > 1
    if not (undeclared and differ and counts_cuts(datasets.coded, settings)):
        return []
    return [
        "The data sets have different levels, and each scores its own cuts. For slopes and trends "
        "that mean the same in all, state levels= in the model."
    ]


def _fit_alone(datasets: DataSets, member: int, settings: Settings) -> tuple[Block, list[str]]:
    """With any refusal, or any warning that its status would not tell of."""
    key = datasets.keys[[member]]
    try:
        design, sampling = datasets.design_of(member)
        fit = fit_design(Fitted, design, settings, sampling)
    except NothingToFitError:
        return Block.unfitted(key, ONE_LEVEL, datasets.nobs[member]), []
    except OrdjaxError as error:
        return Block.unfitted(key, REFUSED)._replace(source=error), [str(error)]
    block = Block.of_fit(fit, key)
    if fit.confounded.any() and (~fit.kept).sum() > datasets.aliases_of_all(fit.layout)[0]:
        block = block.without(fit.confounded)
    approximate = design.groups and outer_factor(design) is None and fit.status == "converged"
    return block, fit.notes[len(fit.design.notes) :] if approximate else []
