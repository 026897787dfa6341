"""The status rules, on ends of searches that are made up to meet one rule each."""

import numpy as np
import pytest

from ordjax.backend.batch import Batch
from ordjax.backend.problem import SolveResult
from ordjax.core.coordinates import Coordinates
from ordjax.core.derivatives import Derivatives
from ordjax.core.information import Information
from ordjax.core.newton import NewtonResult, Status
from ordjax.estimation.classification import classify
from ordjax.estimation.continuation import Maximum
from ordjax.estimation.identification import observed_levels
from ordjax.estimation.objective import make_problems
from ordjax.estimation.solution import STATUS_NAMES
from ordjax.estimation.whitening import Whitened
from tests.estimation.support import estimator_for


def ended(curvatures, status=Status.CONVERGED, damping=0.0, last=0.0, slack=1.0):
    """A search over two intercepts and two more parameters, which have these curvatures."""
    information, none = np.diag([1.0, 1.0, *curvatures])[None], np.empty((1, 0))
    params, cov_factor = np.array([[0, 0, 0, last]]), np.linalg.inv(information) ** 0.5
    scalars = (np.array([value]) for value in (-1.0, status, 5, damping))
    return SolveResult(
        NewtonResult(params, 0 * params, *scalars, cov_factor, none),
        Derivatives(None, None, Information(none, none, np.empty((1, 0, 4)), information)),
        np.array([[slack]]),
    )


def classified(maximum, scaled=False):
    likelihood = estimator_for(2, scaled).likelihood
    batch = Batch.single(np.zeros((2, 3)), np.arange(3)[None], np.full(3, 1 / 3))
    observed, unchanged = observed_levels(likelihood, batch, None), np.zeros((1, 4), bool)
    white = Whitened(Coordinates(np.zeros((1, 2)), np.ones((1, 2))), unchanged, unchanged, None)
    problems = make_problems(likelihood, observed, None, np.zeros((1, 4)), np.ones(2), None)
    with np.errstate(all="ignore"):
        return classify(likelihood, white, observed, problems, maximum)


@pytest.mark.parametrize(
    ("result", "scaled", "status", "infinite"),
    [
        (ended([1, 1]), False, "converged", []),
        (ended([1, 1e-7]), False, "converged", []),
        (ended([1, 1e-7], Status.FLAT), False, "separated", [3]),
        (ended([1e-12, 1]), False, "separated", [2]),
        (ended([1, 1], Status.FLAT), False, "not converged", []),
        (ended([1, 1e-12], Status.UNFINISHED), False, "not converged", []),
        (ended([1, 1e-12], Status.FLAT, damping=1e-3), False, "not converged", []),
        (ended([1, 1e-7]), True, "separated", [3]),
        (ended([1e12, 1e-12], Status.FLAT), True, "not converged", []),
        (ended([1, 1], last=-20), True, "not converged", []),
    ],
    ids=[
        "regular",
        "nearly separated",
        "running off",
        "no information",
        "stalled",
        "unfinished",
        "saddle",
        "flat scale",
        "kink",
        "infinite scale",
    ],
)
def test_status_without_a_path(result, scaled, status, infinite):
    solution = classified(Maximum.without_path(result), scaled)
    assert STATUS_NAMES[solution.status[0]] == status
    assert np.flatnonzero(np.isnan(solution.params)).tolist() == infinite
    assert np.flatnonzero(solution.standard.flat[0].any(1)).tolist() == infinite
    assert np.isnan(solution.se).all() == (status == "not converged")
    assert np.isfinite(solution.point).all()


@pytest.mark.parametrize(("earlier", "status"), [(1e-4, "boundary"), (1e-2, "separated")])
def test_weak_information_counts_only_if_it_outlasts_the_barrier(earlier, status):
    result, plain = ended([1e10, 1e-4], slack=1e-10), ended([4, 1e-4])
    before = ended([1e8, earlier]).endpoint.cov_factor
    solution = classified(Maximum(result, plain, before, np.array([True]), np.array([False])))
    assert STATUS_NAMES[solution.status[0]] == status
    assert solution.active.all()
    if status == "boundary":
        assert solution.se[0, 2] == 0.5
