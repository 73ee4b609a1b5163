"""Seeded jobs draw the cohorts and batches of release 0.1.0, and count its costs, exactly."""

import pytest

from tests.release import jobs
from tests.release.expected import of_release


@pytest.mark.parametrize("name", jobs.BATCH_JOBS)
def test_cohorts_and_batches_are_the_releases(name):
    assert jobs.drawn_batches(name) == of_release("batches")[name]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "fedavg" else pytest.mark.slow) for n in jobs.COST_JOBS],
)
def test_bytes_and_flops_are_the_releases(name):
    assert jobs.counted_costs(name) == of_release("costs")[name]
