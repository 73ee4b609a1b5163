import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine.backend.platforms import backend_for
from fedjax_sim.engine.backend.precision import in_bfloat16
from tests.support import assert_close, run, simulate


def rounded(array):
    return np.asarray(array).astype(jnp.bfloat16).astype(float)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_factors_are_rounded_and_sums_are_not(platform):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype("float32") for shape in ((1, 300, 1, 1), (4, 300, 1, 1)))

    def products(x, w):
        return x[:, :, 0, 0] @ w[:, :, 0, 0].T, jax.lax.conv(x, w, (1, 1), "VALID")

    expected = rounded(x)[:, :, 0, 0] @ rounded(w)[:, :, 0, 0].T
    for found in jax.jit(in_bfloat16(backend_for(platform).accelerate(products)))(x, w):
        assert_close(found.reshape(expected.shape), expected)


def test_bfloat16_changes_a_run_by_its_rounding_and_leaves_weights_and_costs_alone():
    narrow = fs.Training(client_lr=0.1, batch_size=4, compute_dtype="bfloat16")
    (state, history), (exact, expected) = (
        run(simulate(fs.fedavg(), training=training), 3) for training in (narrow, None)
    )
    assert_close(state.server, exact.server, 1e-2)
    with pytest.raises(AssertionError):
        assert_close(state.server, exact.server, 1e-5)
    assert {leaf.dtype.name for leaf in state.server.model.params.values()} == {"float32"}
    for name in ("flops", "bytes_up"):
        assert history[0][name] == expected[0][name]
    with pytest.raises(fs.UsageError, match="takes no compute_dtype"):
        simulate(fs.fedavg(), training=narrow, debug=True)
