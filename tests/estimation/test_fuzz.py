"""Small, sparse data sets against the oracle: random ones, and ones that once misled a search."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import fuzz

pytestmark = pytest.mark.slow

FROZEN = json.loads(Path(__file__).with_name("sparse_cases.json").read_text())


@pytest.mark.parametrize("kind", fuzz.KINDS)
def test_random_sparse_data_agree_with_an_optimiser_and_a_linear_program(kind):
    cases = [fuzz.draw(kind, seed) for seed in range(12)]
    faults = [fault for case in cases if (fault := fuzz.fault(case, fuzz.fit_case(case)))]
    # No search finds the highest of several maxima every time.
    assert len(faults) <= (kind in fuzz.RANDOM_STARTS), faults


@pytest.mark.parametrize("name", FROZEN)
def test_sparse_data_on_which_searches_go_astray(name):
    frozen = FROZEN[name]
    case = fuzz.Case(frozen["kind"], frozen["column"], frozen["rows"])
    fit = fuzz.fit_case(case)
    assert (fit.status, fuzz.fault(case, fit)) == (frozen["status"], None)


@pytest.mark.parametrize("kind", ["logit", "cauchit", "scale", "pair"])
def test_the_oracle_does_not_take_a_failure_on_trust(kind):
    cases = (fuzz.draw(kind, seed) for seed in range(50))
    case = next(case for case in cases if fuzz.fit_case(case).status == "converged")
    failure = SimpleNamespace(status="not converged", point=case.models.start)
    assert "gave up" in fuzz.fault(case, failure)
