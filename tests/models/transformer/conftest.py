import pytest

_NEEDS = "needs the extra `oracles`: run make test-slow ORACLES=1"


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason=_NEEDS)
    torch.set_num_threads(1)
    with torch.no_grad():
        yield torch


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason=_NEEDS)


@pytest.fixture
def peft():
    return pytest.importorskip("peft", reason=_NEEDS)
