"""Frozen weights and LoRA in a Task, for each kind of model."""

import gc
import weakref
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import fedjax_sim as fs
from fedjax_sim.core import jaxprs
from fedjax_sim.core.errors import UsageError
from tests.support import assert_close, federation

DATA = federation((4, 4, 4))
X = DATA.splits["train"].fields["x"][:4]
EXAMPLES = fs.Examples({"x": jnp.asarray(X)}, jax.random.key(0))


def weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32") / 2


def given(key, shape, dtype):
    return jnp.asarray(weights(*shape), dtype)


class Nnx(nnx.Module):
    """Its layer "mix" has two axes of inputs, as an attention's last one has."""

    def __init__(self, spec=None, rngs=None):
        options = {"kernel_init": given, "rngs": nnx.Rngs(0)}
        self.hidden = nnx.LinearGeneral(6, (2, 4), **options)
        self.mix = nnx.LinearGeneral((2, 4), 5, axis=(-2, -1), **options)
        self.head = nnx.Linear(5, 3, **options)

    def __call__(self, x):
        return self.head(self.mix(jnp.tanh(self.hidden(x))))


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = jnp.tanh(linen.Dense(7, kernel_init=given, name="hidden")(x))
        return linen.Dense(3, kernel_init=given, name="head")(x)


@jax.jit
def nested(x, w):
    return x @ w


def function(width=7, product=nested):
    return fs.Function(
        lambda key: {"hidden": {"w": weights(6, width)}, "head": {"w": weights(width, 3)}},
        lambda params, x: jnp.tanh(product(x, params["hidden"]["w"])) @ params["head"]["w"],
    )


MODELS = {
    "nnx": (Nnx, {"hidden": (6, 8), "mix": (8, 5)}),
    "linen": (Linen(), {"hidden": (6, 7)}),
    "function": (function(), {"hidden/w": (6, 7)}),
}


@cache
def adapted(kind):
    return fs.make_task(MODELS[kind][0], DATA, lora_rank=2, lora_alpha=3)


def outputs(task, params):
    run = jax.jit(lambda task, params: task.apply(fs.Model(params, {}), EXAMPLES, train=False))
    return run(task, params).outputs


def check_equals_merged_weights(task, plain):
    shapes = jax.eval_shape(task.init, jax.random.key(0)).params
    params = {name: weights(*like.shape) for name, like in shapes.items()}
    merged = {k: np.asarray(v) for k, v in (task.frozen | params).items() if "lora" not in k}
    for layer, name in task.lora.kernels.items():
        change = task.lora.scale * params[f"{layer}/lora_a"] @ params[f"{layer}/lora_b"]
        merged[name] = merged[name] + change.reshape(merged[name].shape)
    np.testing.assert_allclose(outputs(task, params), outputs(plain, merged), atol=1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_adapters_equal_merged_weights_and_never_form_them(kind):
    task, (model, layers) = adapted(kind), MODELS[kind]
    check_equals_merged_weights(task, fs.make_task(model, DATA))
    start = jax.jit(task.init)(jax.random.key(0))
    assert task.lora.scale == 1.5 and list(task.lora.kernels) == list(layers)
    assert all(name.startswith("head/") or "lora" in name for name in start.params)
    for layer, (inputs, width) in layers.items():
        a, b = (start.params[f"{layer}/lora_{one}"] for one in "ab")
        assert (a.shape, b.shape) == ((inputs, 2), (2, width))
        assert 0.5 < np.abs(a).max() * inputs**0.5 <= 1 and not b.any()
    traced = jax.make_jaxpr(partial(task.apply, train=True))(start, EXAMPLES).jaxpr
    products = [one for one in jaxprs.equations(traced) if one.primitive is jax.lax.dot_general_p]
    assert {one.outvars[0].aval.shape[0] for one in products} == {len(X)}


def test_a_matrix_that_is_used_in_another_way_is_merged():
    model = function(product=lambda x, w: (w.T @ x.T).T)
    with pytest.raises(UsageError, match="needs a dense layer beside the head"):
        fs.make_task(model, DATA, lora_rank=2)
    task = fs.make_task(model, DATA, lora_rank=2, lora_targets="hidden.w")
    check_equals_merged_weights(task, fs.make_task(function(), DATA))


def test_bfloat16_weights_act_as_rounded_ones_and_the_gradient_keeps_no_wide_copy():
    def apply(params, x):
        table = params["table"]
        x = jnp.tanh(x @ params["hidden"]["w"] + table[jnp.arange(len(x))])
        return jnp.einsum("vd,rd->rv", table, x)[:, :3]

    def differentiated(round, **options):
        start = {"hidden": {"w": round(weights(6, 7))}, "table": round(weights(9, 7))}
        task = fs.make_task(fs.Function(lambda key: start, apply), DATA, lora_rank=2, **options)
        params = {"hidden/w/lora_a": weights(6, 2), "hidden/w/lora_b": weights(2, 7)}
        return jax.vjp(partial(outputs, task), params)

    found, backward = differentiated(lambda w: w, frozen_dtype="bfloat16")
    expected, plain = differentiated(lambda w: w.astype(jnp.bfloat16).astype("float32"))
    assert_close((found, backward(expected)), (expected, plain(expected)))
    kept = [
        {a.dtype.name for a in jax.tree.leaves(f) if a.shape == (9, 7)} for f in (backward, plain)
    ]
    assert kept == [{"bfloat16"}, {"float32"}]


class Stock(nnx.Module):
    def __init__(self):
        self.hidden = nnx.LoRALinear(6, 7, lora_rank=2, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(7, 3, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.head(self.hidden(x))


OWN = {"hidden/lora/lora_a", "hidden/lora/lora_b"}


@pytest.mark.parametrize(
    ("trainable", "names"),
    [
        (None, {*OWN, "head/kernel", "head/bias"}),
        ("bias$", {"hidden/bias", "head/bias"}),
        (nnx.LoRAParam, OWN),
        (lambda path, variable: path[-1] == "kernel", {"hidden/kernel", "head/kernel"}),
    ],
)
def test_what_trains_in_a_model_with_flaxs_own_adapters(trainable, names):
    module = Stock()
    task = fs.make_task(module, DATA, trainable=trainable)
    params = task.init(jax.random.key(0)).params
    assert params.keys() == names and len(task.frozen) == 6 - len(names)
    np.testing.assert_allclose(outputs(task, params), module(X), atol=1e-6)


def test_a_pretrained_module_is_built_once_and_only_its_head_is_drawn():
    loaded = []

    class Loaded(Nnx):
        pretrained, lora_targets = True, ("mix",)

        def __init__(self, spec, rngs):
            super().__init__()
            loaded.append(weakref.ref(self.hidden.kernel.get_value()))

        def draw_head(self, key):
            return {"head/kernel": jax.random.normal(key, self.head.kernel.shape)}

    task = fs.make_task(Loaded, DATA, lora_rank=1, frozen_dtype="bfloat16")
    first, second = (task.init(jax.random.key(seed)).params for seed in (0, 1))
    assert first.keys() == {"head/kernel", "mix/lora_a", "mix/lora_b"}
    assert (first["head/kernel"] != second["head/kernel"]).all()
    assert {array.dtype for array in task.frozen.values()} == {jnp.dtype("bfloat16")}
    gc.collect()
    assert [one() for one in loaded] == [None]  # the float32 array is no longer held
    exact = outputs(fs.make_task(Loaded, DATA, lora_rank=1), first)
    assert 0 < np.abs(outputs(task, first) - exact).max() < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"lora_rank": 2, "lora_targets": "mix,den"},
            "'den' matches no dense .* head, hidden, mix",
        ),
        ({"lora_rank": 9}, "no adapted layer is wider than 8"),
        ({"lora_rank": 0}, "at least 1"),
        ({"lora_rank": 2, "lora_targets": []}, "names of layers"),
        ({"lora_alpha": 2}, "no effect without lora_rank"),
        ({"trainable": "tail"}, "matches none of: head/bias"),
        ({"trainable": "("}, "regular expression"),
        ({"trainable": lambda name: True}, r"function of \(path, variable\)"),
        ({"frozen_dtype": "bfloat16"}, "no weights are frozen"),
        ({"trainable": "head", "frozen_dtype": "int8"}, "Unknown frozen_dtype"),
        ({"base": fs.Model({"head/bias": np.zeros(4)}, {})}, r"head/bias is \[4\]"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UsageError, match=message):
        fs.make_task(Nnx, DATA, **options)


def test_a_built_task_takes_no_adapters():
    with pytest.raises(UsageError, match="built already"):
        fs.make_task(adapted("function"), DATA, lora_rank=2)


def test_a_model_that_is_too_large_is_refused_with_its_size(monkeypatch):
    monkeypatch.setenv("FEDJAX_SIM_MEMORY_GB", "0.0001")
    with pytest.raises(UsageError, match=r"too large for memory: its 0.00024 GB of frozen"):
        fs.make_task(function(10_000), DATA, trainable="head")
