"""Sketched updates against their moments, and messages against bytes counted by hand."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import fedjax_sim as fs
from fedjax_sim.algos.stages.codecs import Sketch, TopK, hadamard, pack, unpack
from tests.algos import loops
from tests.support import SIZES, assert_close, batches, federation, matrix, simulate

H = np.random.default_rng(0).normal(size=(3, 7)).astype("float32") ** 3
DRAWS = 4000


@cache
def round_trip(coder):
    def one(h, key):
        return coder.decode(coder.encode(h, key), key)

    return jax.jit(jax.vmap(one, (None, 0)))


def decoded(coder, h=H):
    return np.asarray(round_trip(coder)(h, jax.random.split(jax.random.key(0), DRAWS)), float)


def squared_error(coder):
    return ((decoded(coder) - H) ** 2).sum(axis=(1, 2)).mean()


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("keep", [None, 0.3])
@pytest.mark.parametrize("bits", [None, 2])
def test_every_combination_is_unbiased(rotate, keep, bits):
    draws = decoded(Sketch(rotate, keep, bits))
    standard_error = draws.std(axis=0) / np.sqrt(DRAWS)
    assert (np.abs(draws.mean(axis=0) - H) <= 4 * standard_error + 1e-5).all()
    assert (standard_error.max() > 1e-3) == bool(keep or bits)


def test_rotation_is_the_hadamard_matrix_and_keeps_the_norm():
    x = np.random.default_rng(0).normal(size=32).astype("float32")
    assert_close(hadamard(jnp.asarray(x)), scipy.linalg.hadamard(32) @ x / np.sqrt(32))
    sent = Sketch(True, None, None).encode(jnp.asarray(H), jax.random.key(0)).values
    assert sent.shape == (32,)
    assert np.linalg.norm(sent) == pytest.approx(np.linalg.norm(H), rel=1e-5)
    assert np.abs(decoded(Sketch(True, None, None)) - H).max() < 1e-5


@pytest.mark.parametrize(("rotate", "padded", "kept"), [(False, 21, 6), (True, 32, 10)])
def test_subsamplings_squared_error(rotate, padded, kept):
    # Rotation spreads the error evenly, and what falls on the padding is dropped.
    expected = (padded / kept - 1) * (H**2).sum() * H.size / padded
    assert squared_error(Sketch(rotate, 0.3, None)) == pytest.approx(expected, rel=0.05)
    assert rotate or ((decoded(Sketch(False, 0.3, None)) != 0).sum(axis=(1, 2)) == kept).all()


def test_quantizations_squared_error_and_a_constant_tensor():
    coder, levels = Sketch(False, None, 2), np.linspace(H.min(), H.max(), 4)
    below = np.minimum(np.searchsorted(levels, H, side="right") - 1, 2)
    expected = ((H - levels[below]) * (levels[below + 1] - H)).sum()
    assert squared_error(coder) == pytest.approx(expected, rel=0.03)
    assert np.abs(np.unique(decoded(coder))[:, None] - levels).min(axis=1).max() < 1e-5
    assert (decoded(coder, np.full_like(H, -0.7)) == np.float32(-0.7)).all()


@pytest.mark.parametrize("bits", [1, 3, 16, 31])
def test_packing_wastes_less_than_a_byte(bits):
    numbers = np.append(np.random.default_rng(0).integers(2**bits, size=10), 2**bits - 1)
    packed = jax.jit(pack, static_argnums=1)(numbers, bits)
    assert packed.nbytes == -(-11 * bits // 8)
    assert jax.jit(unpack, static_argnums=(1, 2))(packed, bits, 11).tolist() == numbers.tolist()


def test_top_k_keeps_the_largest_entries():
    expected = np.where(np.abs(H) >= np.sort(np.abs(H), axis=None)[-4], H, 0)
    assert (decoded(TopK(0.2)) == expected).all()


@pytest.mark.parametrize(
    ("algorithm", "kernel"),  # the kernel has 18 entries, and the 3 biases take 12 bytes
    [
        (fs.compression(rotate=True), 32 * 4),
        (fs.compression(keep=0.5), 9 * 4),
        (fs.compression(bits=3), 7 + 8),  # 54 bits, and the least and greatest value
        (fs.compression(rotate=True, keep=0.25, bits=2), 2 + 8),
        (fs.compression(top_k=0.2), 4 * 4 + 3),  # 4 values, and 4 positions of 5 bits
        (fs.compression(top_k=1), 18 * 4),
        (fs.compression(keep=0.5) + fs.scaffold(), 9 * 4 + 21 * 4),
    ],
)
def test_bytes_are_those_of_the_encoded_message(algorithm, kernel):
    assert simulate(algorithm).engine.shapes.costs.bytes_up == kernel + 12


def test_error_feedback_follows_a_numpy_loop_and_is_kept_only_when_delivered():
    sim = simulate(fs.compression(top_k=0.2), fleet=fs.Fleet(dropout=0.3))
    state, lost = sim.init(), 0
    w = matrix(sim.model(state).params)
    left = np.zeros((len(SIZES), *w.shape))
    for round in range(6):
        plan, sent = sim.plan(round), []
        for i in plan.clients[plan.delivered]:
            u = loops.sgd(w, batches(sim, round, i)) - w + left[i]
            left[i, :-1] = np.where(abs(u[:-1]) < np.sort(abs(u[:-1]), axis=None)[-4], u[:-1], 0)
            sent.append(u - left[i])
        w = w + np.average(sent, axis=0, weights=loops.sizes(sim, plan.clients[plan.delivered]))
        state, metrics = sim.step(state)
        assert_close(matrix(sim.model(state).params), w)
        assert metrics["bytes_up"] == 31 * len(sent)
        lost += (~plan.delivered).sum()
    assert lost > 2


def test_masks_are_fresh_for_each_client_and_round():
    sim = simulate(fs.compression(keep=0.25))
    first = sim.init()

    def mask(client, round):
        plan = fs.Plan(np.array([client]), np.array([1]), np.array([True]))
        state, _ = sim.step(replace(first, round=round), plan)
        moved = sim.model(state).params["head/kernel"] != sim.model(first).params["head/kernel"]
        return tuple(np.flatnonzero(moved))

    masks = {mask(client, round) for client in (2, 3) for round in (0, 1)}
    assert [len(one) for one in masks] == [4] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": 0}, "compress_keep must be"),
        ({"top_k": 1.5}, "compress_top_k must be"),
        ({"keep": lambda round: 0.5}, "cannot be a schedule"),
        ({"bits": 0}, "compress_bits must be"),
        ({"bits": 17}, "at most 16"),
        ({"rotate": "no"}, "true or false"),
        ({"top_k": 0.1, "bits": 4}, "goes with none"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(fs.UsageError, match=message):
        fs.compression(**settings)


def test_a_model_with_nothing_to_compress_is_refused():
    model = fs.Function(lambda key: {"w": jnp.ones(18)}, lambda p, x: x @ p["w"].reshape(6, 3))
    with pytest.raises(fs.UsageError, match="nothing to compress"):
        simulate(fs.compression(bits=2), task=fs.make_task(model, federation()))
