"""Reads the values that release 0.1.0 produced, and compares today's values with them."""

import json
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def of_release(name):
    return json.loads((HERE / "expected" / f"{name}.json").read_text(encoding="utf-8"))


def assert_matches(actual, expected, where="result"):
    """Floats agree to rounding, and all else exactly. An expected integer is always exact."""
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected), where
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5), f"{where} is {actual}"
    else:
        assert actual == expected, f"{where} is {actual!r}, and was {expected!r}"
