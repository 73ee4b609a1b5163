import gc
import importlib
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

# The tests' programs are tiny, so their time goes into tracing and compiling. These settings cut
# LLVM's share of it and the garbage collector's; XLA's own passes run as they do for users.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE",
)
gc.set_threshold(50_000, 20, 100)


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


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """Many tests compile the same programs. The processes of one run share them."""
    import jax

    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "compiled"
    chosen = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", chosen)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def no_pages():
    """A run's own page takes seconds to draw. The tests of it put the real function back."""
    train = importlib.import_module("fedjax_sim.runs.run")  # so that a failure names its cause
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "write_report", lambda folder: None)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets that FEDJAX_SIM_TEST_DATA names."""
    folder = os.environ.get("FEDJAX_SIM_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set FEDJAX_SIM_TEST_DATA to its folder")
    return Path(folder)
