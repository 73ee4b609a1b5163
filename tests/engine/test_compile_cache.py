import os
import stat
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from fedjax_sim.engine.backend import compile_cache, jax_settings

PROGRAM = """
import jax, fedjax_sim as fs
from tests.support import run, simulate
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
jax.numpy.ones(3).sum()  # a user's own work may come first
run(simulate(fs.fedavg(), seed={seed}, training=fs.Training(client_lr={rate})), 1)
print(events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.slow
def test_a_second_process_with_other_numbers_compiles_nothing(tmp_path, pytestconfig):
    environment = {k: v for k, v in os.environ.items() if "CACHE" not in k}
    environment["FEDJAX_SIM_CACHE"] = str(tmp_path)

    def hits_and_misses(**numbers):
        command = [sys.executable, "-c", PROGRAM.format(**numbers)]
        output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath)
        return tuple(map(int, output.split()))

    _, compiled = hits_and_misses(seed=0, rate=0.1)
    assert compiled >= 3
    hits, misses = hits_and_misses(seed=1, rate=0.2)
    assert (hits >= compiled, misses) == (True, 0)
    assert stat.S_IMODE((tmp_path / "compiled").stat().st_mode) == 0o700
    # JAX took this package's files, and not its own, which would have no checksums.
    programs = compile_cache.CompiledPrograms(tmp_path / "compiled")
    names = [path.name.removesuffix("-cache") for path in (tmp_path / "compiled").glob("*-cache")]
    assert len(names) >= compiled and all(map(programs.get, names))


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch, request):
    (tmp_path / "compiled").mkdir()
    (tmp_path / "compiled").chmod(0o777)
    monkeypatch.setenv("FEDJAX_SIM_CACHE", str(tmp_path))
    before = jax.config.jax_compilation_cache_dir
    request.addfinalizer(lambda: jax.config.update("jax_compilation_cache_dir", before))
    jax.config.update("jax_compilation_cache_dir", None)
    with pytest.warns(UserWarning, match="others can write"):
        jax_settings.enable_compile_cache.__wrapped__()
    assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b"x" + b[1:]])
def test_a_damaged_program_is_a_miss_and_is_replaced(tmp_path, damage):
    programs = compile_cache.CompiledPrograms(tmp_path)
    programs.put("key", b"program")
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert programs.get("key") is None
    programs.put("key", b"program")
    assert programs.get("key") == b"program"


def test_the_folder_is_seldom_listed_and_still_stays_within_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "_MOST_BYTES", 100 * 4096)
    monkeypatch.setattr(compile_cache, "_BYTES_BETWEEN_TRIMS", 25 * 4096)
    listings, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listings.append(path) or iterdir(path))
    programs = compile_cache.CompiledPrograms(tmp_path)
    for number in range(500):
        programs.put(str(number), f"program {number}".encode())
        os.utime(tmp_path / f"{number}-cache", (number, number))
        assert programs.get("0") == b"program 0"  # in use, so it outlasts later ones
    assert 5 < len(listings) < 50
    assert 100 <= len(os.listdir(tmp_path)) < 200
    assert (programs.get("1"), programs.get("499")) == (None, b"program 499")
