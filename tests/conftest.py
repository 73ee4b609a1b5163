import gc
import importlib
import os
import sys
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

# No look-ups of clusters or cloud credentials, so that tests reach nothing but loopback.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"

# The tests' programs are tiny, so their time goes into tracing and compiling. These settings cut
# the shares of code generation and of the garbage collector.
QUICK_COMPILING = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes=true",
]
if version("jaxlib").startswith("0.10."):  # XLA aborts at a flag that it no longer has
    QUICK_COMPILING.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILING))
gc.set_threshold(50_000, 20, 100)


NETWORK = SimpleNamespace(is_open=False)


def stay_on_loopback(event, arguments):
    is_lookup = event == "socket.getaddrinfo" and not NETWORK.is_open
    if is_lookup and arguments[0] not in (None, "localhost", "127.0.0.1", "::1"):
        pytest.fail(f"A test looked up {arguments[0]}.")


sys.addaudithook(stay_on_loopback)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--four-devices",
        action="store_true",
        help="give JAX four CPU devices, and run only the tests marked four_devices",
    )


def pytest_configure(config):
    """JAX fixes its devices when it starts. The processes that tests start inherit the count."""
    if config.option.four_devices:
        os.environ.update(JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    else:
        os.environ["JAX_NUM_CPU_DEVICES"] = "1"


def pytest_collection_modifyitems(config, items):
    marked = [item for item in items if item.get_closest_marker("four_devices")]
    if config.option.four_devices:
        config.hook.pytest_deselected(items=[item for item in items if item not in marked])
        items[:] = marked
    else:
        for item in marked:
            item.add_marker(pytest.mark.skip("needs four devices: run pytest --four-devices"))


def pytest_collection_finish():
    gc.freeze()  # the imported modules stay to the end, so no collection needs to scan them


@pytest.fixture(scope="session", autouse=True)
def device_count(pytestconfig):
    """A plugin that started JAX before `pytest_configure` would leave the count as it was."""
    import jax

    assert jax.device_count("cpu") == (4 if pytestconfig.option.four_devices else 1)


@pytest.fixture(params=["one device", pytest.param("four devices", marks=pytest.mark.four_devices)])
def one_and_four_devices():
    """Runs a test in both kinds of process. A simulation takes every device unless told."""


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
        patch.setattr("fedjax_sim.cli.standby.report_process", lambda: nullcontext(lambda _: None))
        yield


@pytest.fixture
def hub_access(request, monkeypatch):
    """Lets a slow test fetch a model from the Hugging Face Hub by its name."""
    assert request.node.get_closest_marker("slow")
    monkeypatch.setattr(NETWORK, "is_open", True)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets that FEDJAX_SIM_TEST_DATA names."""
    folder = os.environ.get("FEDJAX_SIM_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set FEDJAX_SIM_TEST_DATA to its folder")
    return Path(folder)
