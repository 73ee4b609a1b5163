import gc
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.state import stores
from fedjax_sim.engine.state.disk_store import DiskStore, delete_other_rows

INITIAL = {"w": np.ones((2, 3), "float32"), "n": np.int32(7), "h": np.ones(2, jnp.bfloat16)}


def rows_of(values):
    """A state for each value, which fills all its arrays."""
    return {
        name: np.multiply.outer(values, np.ones(leaf.shape)).astype(leaf.dtype)
        for name, leaf in INITIAL.items()
    }


def write(chosen, values):
    clients = np.array(list(values))
    chosen.write(clients, rows_of(list(values.values())), np.ones(len(clients), bool))


def stored(folder):
    return {path.name for path in folder.glob("*/*")}


@pytest.mark.parametrize("kind", [stores.Table, stores.HostStore, DiskStore])
def test_a_store_behaves_as_a_dictionary_of_rows(kind):
    rng, expected = np.random.default_rng(0), {}
    chosen = stores.make_store(INITIAL, 2000, Devices(None, debug=False))
    if kind is not stores.Table:
        chosen = stores.Offloaded(kind(INITIAL, 2000))
    population = np.array([0, 1, 5, 999, 1000, 1500, 1999])
    for _ in range(8):
        # The last slot is empty. It names a client too, and is not kept.
        clients = np.append(rng.choice(population[:-1], 3, replace=False), 0)
        rows, keep = rows_of(rng.integers(100, size=4)), np.append(rng.random(3) < 0.7, False)
        earlier, chosen = chosen, chosen.write(clients, rows, keep)
        assert earlier.used_up and not chosen.used_up
        expected |= {clients[i]: {k: v[i] for k, v in rows.items()} for i in np.flatnonzero(keep)}
        for name, found in chosen.select(population).gather().items():
            wanted = [expected.get(client, INITIAL)[name] for client in population]
            assert found.dtype == INITIAL[name].dtype
            assert np.array_equal(found, np.stack(wanted))
    if kind is not DiskStore:
        clients, rows = chosen.saved()
        assert dict(zip(clients, rows["n"], strict=True)) == {
            c: r["n"] for c, r in expected.items()
        }


def test_the_store_follows_from_sizes_and_total_memory(monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 1000)  # a megabyte
    devices = SimpleNamespace(state_bytes=5000, whole=None)
    chosen = [stores.make_client_store(INITIAL, n, devices, None) for n in (100, 1000, 10_000)]
    kinds = [type(getattr(one, "store", one)) for one in chosen]
    assert kinds == [stores.Table, stores.HostStore, DiskStore]


def test_pinned_rows_outlast_later_writes_and_serve_a_replica(tmp_path):
    writer = DiskStore(INITIAL, 10, tmp_path)
    write(writer, {1: 10, 2: 20})
    write(writer, {1: 11})
    assert stored(tmp_path) == {"1-2.bin", "2-1.bin"}
    pinned = writer.pin()
    write(writer, {1: 12, 3: 30})
    write(writer, {1: 13})
    assert stored(tmp_path) == (both := {"1-2.bin", "2-1.bin", "1-4.bin", "3-1.bin"})

    replica = DiskStore(INITIAL, 10)
    replica.adopt(tmp_path, pinned)
    write(replica, {2: 21})
    write(replica, {2: 22})
    assert replica.read(np.arange(4))["n"].tolist() == [7, 11, 22, 7]
    assert stored(tmp_path) == both
    temporary = replica._folder
    del replica
    gc.collect()
    assert not temporary.exists()

    delete_other_rows(tmp_path, [writer.pin()])
    assert stored(tmp_path) == both - {"1-2.bin"}
    with pytest.raises(fs.UsageError, match=r"missing or cut short: .*1-2\.bin"):
        DiskStore(INITIAL, 10).adopt(tmp_path, pinned)
    (tmp_path / "0" / "3-1.bin").write_bytes(b"short")
    with pytest.raises(fs.UsageError, match=r"cut short: .*3-1\.bin"):
        writer.read(np.array([3]))
