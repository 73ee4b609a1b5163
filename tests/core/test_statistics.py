import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedjax_sim.core.statistics import PERCENTILES, describe


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1, 9)), min_size=1, max_size=20))
def test_weighted_percentiles_are_those_of_the_repeated_values(pairs):
    values, weights = map(np.array, zip(*pairs, strict=True))
    expected = np.percentile(np.repeat(values, weights), PERCENTILES)
    found = describe("a", values, weights)
    assert [found[f"a_weighted_p{level}"] for level in PERCENTILES] == pytest.approx(expected)
    plain = np.percentile(values, PERCENTILES)
    assert [found[f"a_p{level}"] for level in PERCENTILES] == pytest.approx(plain)


def test_clients_without_a_score_are_left_out():
    summary = describe("auroc", np.array([np.nan, 0.5, 1.0]), np.array([100, 1, 1]))
    assert summary["auroc_client_mean"] == summary["auroc_weighted_p50"] == 0.75
    assert np.isnan(describe("auroc", np.array([np.nan]), np.array([3]))["auroc_p10"])
