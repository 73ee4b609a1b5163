import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Set before JAX starts: four CPU devices for the sharding tests, and no look-ups of clusters or
# cloud credentials, so that tests reach nothing but loopback.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in (
        None,
        "localhost",
        "127.0.0.1",
        "::1",
    ):
        pytest.fail(f"A test looked up {arguments[0]}.")


sys.addaudithook(stay_on_loopback)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FEDJAX_SIM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets that FEDJAX_SIM_TEST_DATA names."""
    folder = os.environ.get("FEDJAX_SIM_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set FEDJAX_SIM_TEST_DATA to its folder")
    return Path(folder)
