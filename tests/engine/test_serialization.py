from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.state import serialization
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.state.stores import all_rows, make_store, one_row


def test_examples_state_random_keys_and_odd_arrays_come_back_as_they_were(tmp_path):
    def odd(seed):
        half, key = jnp.full(2, seed, jnp.bfloat16), jax.random.key(seed)
        return {"key": key, "half": half, "none": jnp.zeros((0, 3)), "flag": jnp.array(seed > 0)}

    def assert_same(found, expected):
        chex.assert_trees_all_equal_dtypes(found, expected)
        chex.assert_trees_all_equal(found, expected, strict=True)

    def fresh():
        on = Devices(None, debug=False)
        return State(
            0, odd(0), make_store(odd(0), 7, on), make_store({"dual": jnp.zeros(2)}, 70, on)
        )

    state, duals = fresh(), np.arange(140.0).reshape(70, 2)
    clients = state.clients.write(np.array([4]), jax.tree.map(lambda a: a[None], odd(2)), True)
    examples = state.examples.write(np.arange(70), {"dual": duals}, True)
    serialization.save(State(3, odd(1), clients, examples), tmp_path)
    back = serialization.restore(fresh(), tmp_path, tmp_path / "rows", writes=False)
    assert back.round == 3
    assert_same(back.server, odd(1))
    assert_same([one_row(back.clients, 3), one_row(back.clients, 4)], [odd(0), odd(2)])
    assert np.array_equal(all_rows(back.examples)["dual"], duals)

    other = replace(fresh(), server=odd(0) | {"half": jnp.zeros(3)})
    with pytest.raises(fs.UsageError, match=r"server/half is float32\[3\], and the checkpoint has"):
        serialization.restore(other, tmp_path, tmp_path / "rows", writes=False)
