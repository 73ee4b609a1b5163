from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine.state import serialization
from fedjax_sim.engine.state.state import State, Stores
from fedjax_sim.engine.state.stores import DeviceStore, ExampleStore
from tests import support


def test_examples_state_random_keys_and_odd_arrays_come_back_as_they_were(tmp_path):
    def odd(seed):
        half, key = jnp.full(2, seed, jnp.bfloat16), jax.random.key(seed)
        return {"key": key, "half": half, "none": jnp.zeros((0, 3)), "flag": jnp.array(seed > 0)}

    def same(a, b):
        return jax.tree.all(jax.tree.map(lambda u, v: u.dtype == v.dtype and (u == v).all(), a, b))

    def fresh(folder=None):
        clients = DeviceStore(odd(0), 7)
        examples = ExampleStore({"dual": jnp.zeros(2)}, support.federation().splits["train"])
        return State(0, odd(0), Stores(clients, examples, 0))

    def client_state(state, client):
        return jax.tree.map(lambda rows: rows[0], state._stores.clients.read(np.array([client])))

    stores = fresh()._stores
    stores.clients.write(np.array([4]), jax.tree.map(lambda a: a[None], odd(2)), np.array([True]))
    stores.examples.table["dual"][:] = duals = np.arange(140).reshape(70, 2)
    serialization.save(State(3, odd(1), stores), tmp_path)
    sim = SimpleNamespace(init=fresh, client_state=client_state)
    back = serialization.restore(sim, tmp_path, tmp_path / "rows", writes=False)
    assert back.round == back._stores.round == 3
    assert same(back.server, odd(1))
    assert same([client_state(back, 3), client_state(back, 4)], [odd(0), odd(2)])
    assert np.array_equal(back._stores.examples.table["dual"], duals)

    sim.init = lambda folder: replace(fresh(), server=odd(0) | {"half": jnp.zeros(3)})
    with pytest.raises(fs.UsageError, match=r"server/half is float32\[3\], and the checkpoint has"):
        serialization.restore(sim, tmp_path, tmp_path / "rows", writes=False)
