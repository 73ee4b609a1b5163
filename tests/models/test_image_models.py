"""The reference CNNs and ResNets against their published sizes and plain NumPy forward passes."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view

import fedjax_sim as fs
from fedjax_sim.accounting.flops import count_flops
from fedjax_sim.models.cnn import FedAvgCnn, LeafCnn, MoonCnn, SmallCnn
from fedjax_sim.models.dense import Mlp
from fedjax_sim.models.resnet import ResNet10, ResNet18
from tests.support import assert_close, federation, slow

GREY, COLOUR = (28, 28, 1), (32, 32, 3)
# Each layer is (its inputs + 1) x its outputs.
MOON = 76 * 6 + 151 * 16 + 401 * 120 + 121 * 84 + 85 * 84 + 85 * 256 + 257 * 10
TORCHVISION_RESNET18 = 11_689_512  # with 1,000 classes


@pytest.mark.parametrize(
    ("model", "shape", "classes", "published"),
    [
        (Mlp, GREY, 10, 199_210),
        (SmallCnn, GREY, 10, 794_310),
        (FedAvgCnn, GREY, 10, 1_663_370),
        (FedAvgCnn, COLOUR, 10, 2_156_490),
        (LeafCnn, GREY, 62, 6_603_710),
        (MoonCnn, COLOUR, 10, MOON),
        (ResNet10, COLOUR, 10, 4_903_242),
        (ResNet18, COLOUR, 1000, TORCHVISION_RESNET18),
    ],
)
def test_sizes_are_the_published_ones(model, shape, classes, published):
    spec = fs.ModelSpec(input_shape=shape, num_outputs=classes)
    built = nnx.eval_shape(lambda: model(spec, nnx.Rngs(0)))
    assert fs.trees.size(nnx.state(built, nnx.Param)) == published
    assert built.head.out_features == classes


@pytest.mark.parametrize(
    ("model", "shape"), [(FedAvgCnn, (6,)), (ResNet18, (6,)), (MoonCnn, (15, 15, 1))]
)
def test_examples_that_are_no_images_or_too_small_are_refused(model, shape):
    with pytest.raises(fs.UsageError, match="needs images"):
        fs.make_task(model, federation(shape=shape))


@cache
def prepared(model, shape):
    """A task, three examples, and random arrays in place of the initial ones and zeros."""
    data, rng = federation(shape=shape), np.random.default_rng(0)
    shapes = []

    def build(spec, rngs):  # abstract, since drawing millions of weights eagerly is slow
        shapes.append(nnx.eval_shape(lambda: model(spec, nnx.Rngs(0))))
        graph, state = nnx.split(shapes[-1])
        return nnx.merge(graph, jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), state))

    task = fs.make_task(build, data, evaluate_by_batch=True)
    params = {
        name: rng.standard_normal(a.shape, np.float32) / np.float32(np.prod(a.shape[:-1]) ** 0.5)
        for name, a in jax.eval_shape(task.init, jax.random.key(0)).params.items()
    }
    return task, params, fs.Examples(data.splits["train"].client(1), jax.random.key(0))


def forward(task, params, examples):
    return jax.jit(lambda p, e: task.apply(fs.Model(p, {}), e, train=False))(params, examples)


def convolve(x, kernel, padding, stride=1):
    x = np.pad(x.astype(float), ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    windows = sliding_window_view(x, kernel.shape[:2], axis=(1, 2))[:, ::stride, ::stride]
    return np.tensordot(windows, kernel, ((4, 5, 3), (0, 1, 2)))


def pool(x, side):
    return sliding_window_view(x, (side, side), axis=(1, 2))[:, ::2, ::2].max(axis=(4, 5))


def relu(x):
    return np.maximum(x, 0)


def dense(params, name, x):
    return x.reshape(len(x), -1) @ params[f"{name}/kernel"] + params[f"{name}/bias"]


@pytest.mark.parametrize(
    ("model", "padding", "layers"),
    [
        (FedAvgCnn, 2, ["dense"]),
        (SmallCnn, 1, ["dense"]),
        (MoonCnn, 0, ["dense1", "dense2", "projection1"]),
    ],
)
def test_a_cnn_and_its_features_match_numpy(model, padding, layers):
    task, params, examples = prepared(model, (18, 21, 3))
    x = examples.x
    for name in ("conv1", "conv2"):
        x = pool(relu(convolve(x, params[f"{name}/kernel"], padding) + params[f"{name}/bias"]), 2)
    for name in layers:
        x = relu(dense(params, name, x))
    if model is MoonCnn:  # its projection ends without a ReLU
        x = dense(params, "projection2", x)
    found = forward(task, params, examples)
    assert task.capabilities == {"features"}
    assert_close(found.extras["features"], x)
    assert_close(found.outputs, dense(params, "head", x))


def test_the_mlps_features_are_what_its_head_reads():
    task, params, examples = prepared(Mlp, (6,))
    found = forward(task, params, examples)
    hidden = relu(dense(params, "dense2", relu(dense(params, "dense1", examples.x))))
    assert_close((found.extras["features"], found.outputs), (hidden, dense(params, "head", hidden)))


def unit(model, params, name, x, stride=1, width=1.0):
    kernel = params[f"{name}/conv/kernel"]
    channels = int(width * kernel.shape[-1])
    x = convolve(x, kernel[:, :, : x.shape[-1], :channels], len(kernel) // 2, stride)
    grouped, axes = (x, (0, 1, 2))
    if model is ResNet18:
        grouped, axes = x.reshape(*x.shape[:3], 2, -1), (1, 2, 4)
    centred = grouped - grouped.mean(axes, keepdims=True)
    x = (centred / np.sqrt(grouped.var(axes, keepdims=True) + 1e-5)).reshape(x.shape)
    return x * params[f"{name}/norm/scale"][:channels] + params[f"{name}/norm/bias"][:channels]


def stage(model, params, number, x, width=1.0):
    for block in range(2 if model is ResNet18 else 1):
        name, stride = f"stage{number}/blocks/{block}", 2 if number > 1 and block == 0 else 1
        shortcut = x if stride == 1 else unit(model, params, f"{name}/shortcut", x, 2, width)
        x = relu(unit(model, params, f"{name}/first", x, stride, width))
        x = relu(unit(model, params, f"{name}/second", x, 1, width) + shortcut)
    return x


RESNETS = [(ResNet10, (12, 12, 3)), slow(ResNet18, (32, 32, 3))]


@pytest.mark.parametrize(("model", "shape"), RESNETS)
def test_a_resnet_and_its_narrow_stage_match_numpy_whatever_the_padding(model, shape):
    task, params, examples = prepared(model, shape)
    x = relu(unit(model, params, "stem", examples.x, 2 if model is ResNet18 else 1))
    if model is ResNet18:  # zeros will do for padding after a ReLU
        x = pool(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), 3)
    for number in (1, 2, 3):
        x = stage(model, params, number, x)
    out, narrow = stage(model, params, 4, x), stage(model, params, 4, x[..., :64], 0.25)

    padded = {name: column[[0, 1, 2, 2, 2]] for name, column in examples.fields.items()}
    found = forward(task, params, fs.Examples(padded, examples.key, np.arange(5) < 3))
    assert task.batch_statistics == ("always" if model is ResNet10 else "never")
    assert_close(found.outputs[:3], dense(params, "head", out.mean(axis=(1, 2))), 1e-4)
    assert_close(found.extras["features"][:3], out.mean(axis=(1, 2)), 1e-4)
    for maps, wanted in zip(found.extras["last_stage"], (x, out, x[..., :64], narrow), strict=True):
        assert maps[:3].shape == wanted.shape
        assert_close(maps[:3], wanted, 1e-4)


def test_the_narrow_stage_trains_only_the_leading_corner_of_the_last_stage():
    task, params, examples = prepared(*RESNETS[0])

    def narrow(params):
        maps = task.apply(fs.Model(params, {}), examples, train=True).extras["last_stage"]
        return jnp.square(maps[2]).sum() + jnp.square(maps[3]).sum()

    for name, grad in jax.device_get(jax.jit(jax.grad(narrow))(params)).items():
        corner = grad[..., : grad.shape[-2] // 4, :128] if grad.ndim == 4 else grad[..., :128]
        assert corner.any() == name.startswith("stage4/"), name
        assert np.count_nonzero(grad) == np.count_nonzero(corner), name


@pytest.mark.slow
def test_capabilities_that_go_unused_cost_no_flops():
    class OutputsOnly(ResNet10):
        def __call__(self, x):
            x = nnx.relu(self.stem(x))
            x = self.stage4(self.stage3(self.stage2(self.stage1(x))))
            return self.head(x.mean(axis=(1, 2)))

    def flops(model, objective=None):
        task, params, examples = prepared(model, RESNETS[0][1])
        return count_flops(
            lambda p, e: fs.Batch.of(task, [e]).gradient(fs.Model(p, {}), objective),
            params,
            examples,
        )

    def with_narrow(forward, examples):
        return forward.extras["last_stage"][3].sum(axis=(1, 2, 3)) + forward.outputs[:, 0]

    assert flops(ResNet10) == flops(OutputsOnly)
    assert flops(ResNet10, with_narrow) > 1.005 * flops(OutputsOnly)
