import pytest

from fedjax_sim.report.figures import FIGURES


@pytest.fixture
def few_figures(monkeypatch):
    """Keeps a page's figures to `costs`, for tests of its text: drawing takes most of its time."""
    for name, spec in FIGURES.items():
        if name != "costs":
            monkeypatch.setitem(FIGURES, name, spec._replace(section=None))
