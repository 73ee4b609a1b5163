"""What the catalog, its command and the docs say of each method, against the code."""

import re

import pytest

from fedjax_sim.algos.catalog import ALGORITHMS, METHODS
from fedjax_sim.cli.main import execute
from fedjax_sim.core import trees
from tests import doc_tables
from tests.algos.test_conformance import CASES
from tests.support import slow


@pytest.mark.parametrize(
    "make",
    [
        doc_tables.methods,
        doc_tables.combinations_of_methods,
        slow(doc_tables.pairings_with_conditions),
    ],
)
def test_the_docs_table_is_what_the_code_gives(make):
    written, made = doc_tables.with_table(make)
    assert written == made, "If the change is meant, run python -m tests.doc_tables."


def numbers(size, p):
    """The value of a size such as "2P + 1", or None for one in words."""
    if found := re.fullmatch(r"(\d?)P(?: \+ (\d))?", size):
        return int(found[1] or 1) * p + int(found[2] or 0)
    return {"": 0, "0": 0}.get(size)


@pytest.mark.slow
def test_the_stated_traffic_and_client_state_are_the_traced_ones():
    checked = 0
    for name, method in METHODS.items():
        task, data = CASES[name].problem()
        shapes, _ = doc_tables.shapes_of(method.factory(**CASES[name].hparams), task, data)
        p, costs = shapes.tariff(None).model_bytes // 4, shapes.billed[0]
        for stated, traced in ((method.down, costs.bytes_down), (method.up, costs.bytes_up)):
            assert numbers(stated, p) in (None, traced / 4), name
            checked += numbers(stated, p) is not None
        if (state := numbers(method.client, p)) is not None:  # but for a flag or a counter
            assert 0 <= trees.size(shapes.initial.client) - state <= 2 * bool(state), name
    assert checked > len(METHODS)


def test_the_command_lists_every_method_and_explains_one(capsys):
    assert execute(["algorithms"]) == 0
    listing = capsys.readouterr().out
    assert set(re.findall(r"^  (\w+) ", listing, re.MULTILINE)) == ALGORITHMS.keys()
    assert "Personalization\n" in listing and "lambda=15  lr_p=none  J=5" in listing
    assert execute(["algorithms", "scaffold"]) == 0
    assert "down: 2P; up: 2P; state on the server: P" in capsys.readouterr().out
    assert execute(["algorithms", "scafold"]) == 2
    assert "Did you mean 'scaffold'" in capsys.readouterr().err
