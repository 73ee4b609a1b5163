"""Divides a model's weights into those that train and those that stay frozen."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fedjax_sim.core import keys, trees
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Lora, Model, Params, Task
from fedjax_sim.models.adapters import Network
from fedjax_sim.models.lora import EVERY_LAYER, with_lora
from fedjax_sim.models.matrices import Matrix, apply_with_matrices

_HEAD = "head/"
_MOST_SHARE = 0.8  # of a device's memory for the weights, which leaves a little for activations
_TRAINED_COPIES = 5  # the initial model, the server's, a client's, its gradient and the sum
_LISTED = 12  # names in a message
_Draw = Callable[[jax.Array], Params]


class Tuning(NamedTuple):
    """What trains, as `make_task` is told. `memory` gives the bytes of a device."""

    memory: Callable[[], int]
    trainable: Any = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: Sequence[str] = ()
    frozen_dtype: str | None = None


class Tuned(NamedTuple):
    """A network whose `init` and `types` have only what trains, and a Task's other fields."""

    network: Network
    frozen: Params
    pretrained: Params
    lora: Lora | None


def is_pretrained(model: Any) -> bool:
    """Whether a module says that its weights are loaded, so that it must be built only once."""
    return isinstance(model, nnx.Module) and getattr(model, "pretrained", False) is True


def tuned(network: Network, model: Any, tuning: Tuning, x: jax.Array) -> Tuned:
    """Adds adapters to the network of `model`, and takes its frozen weights out of it."""
    adapters = {k for k, (_, one) in network.variables.items() if isinstance(one, nnx.LoRAParam)}
    freezes = tuning.trainable is not None or tuning.lora_rank or adapters
    if tuning.frozen_dtype and not freezes:
        raise UsageError("frozen_dtype has no effect, since no weights are frozen.")
    if not (freezes or is_pretrained(model)):
        return Tuned(network, {}, {}, None)
    key, draws, lora = jax.random.key(0), _head_drawers(model), None
    whole = network.init(key)  # one base for all seeds, which then share a compiled program
    shapes = jax.eval_shape(lambda: whole)
    new = {name for draw in draws for name in jax.eval_shape(draw, key)}
    head = new if draws else {name for name in shapes.params if name.startswith(_HEAD)}
    if tuning.trainable is not None:
        trained = _matching(tuning.trainable, network, shapes.params)
    else:
        trained = adapters | head if freezes else set(shapes.params)
    added: Params = {}
    network = network._replace(apply=partial(apply_with_matrices, network.apply))
    if rank := tuning.lora_rank:
        targets = tuning.lora_targets or getattr(model, "lora_targets", (EVERY_LAYER,))
        alpha = float(tuning.lora_alpha or 2 * rank)
        network, lora, draw = with_lora(network, shapes, x, rank, alpha, targets, head)
        trained -= set(lora.kernels.values())
        draws, added = [*draws, draw], jax.eval_shape(draw, key)
    stored = {
        name: jax.ShapeDtypeStruct(like.shape, _stored_type(like.dtype, tuning.frozen_dtype))
        for name, like in shapes.params.items()
        if name not in trained
    }
    trains = {name: like for name, like in shapes.params.items() if name in trained} | added
    if not (stored or is_pretrained(model)):
        return Tuned(network, {}, {}, None)
    _check_fits(trees.nbytes(stored), trees.size(trains), tuning.memory())
    frozen = {name: _placed(whole.params[name], like.dtype) for name, like in stored.items()}
    pretrained, start = {}, network.init
    if is_pretrained(model):
        # A checkpoint's own type may be too coarse for updates.
        trains = {
            k: jax.ShapeDtypeStruct(v.shape, jnp.result_type(float)) for k, v in trains.items()
        }
        pretrained = {k: _placed(whole.params[k], trains[k].dtype) for k in sorted(trained - new)}
        start = _constant(Model(pretrained, whole.buffers))  # and the loaded arrays can be freed
    apply, types = network.apply, network.types

    def init(key: jax.Array) -> Model:
        params, buffers = start(key)
        for number, draw in enumerate(draws):
            params = params | draw(keys.derive(key, "new weights", number))
        return Model({k: jnp.asarray(params[k], like.dtype) for k, like in trains.items()}, buffers)

    def with_frozen(model: Model, *args: Any) -> Any:
        params = frozen | model.params
        typed = {name: _for_use(params[name], types.params[name]) for name in frozen}
        return apply(Model(params | typed, model.buffers), *args)

    own_types = Model(jax.tree.map(lambda like: like.dtype, trains), types.buffers)
    return Tuned(Network(init, with_frozen, own_types), frozen, pretrained, lora)


def with_base(task: Task, base: Model | None) -> Task:
    """A task that has the values of `base` for its frozen weights, and starts from its others."""
    if base is None:
        return task
    own = jax.eval_shape(task.init, jax.random.key(0))
    known, placed = task.frozen | own.params | own.buffers, {}
    for name, array in (base.params | base.buffers).items():
        if name not in known or np.shape(array) != known[name].shape:
            has = list(known[name].shape) if name in known else "absent"
            raise UsageError(
                f"The base is of another model: its {name} is {list(np.shape(array))}, and this "
                f"model's is {has}."
            )
        placed[name] = _placed(array, known[name].dtype)
    based = task.with_frozen({name: placed[name] for name in placed if name in task.frozen})
    if origin := task.checkpoint:
        based = replace(based, checkpoint=origin._replace(changed=origin.changed.union(placed)))
    start = {name: placed[name] for name in placed if name not in task.frozen}
    return replace(
        based, init=lambda key: task.init(key).updated(start), pretrained=task.pretrained | start
    )


def _head_drawers(model: Any) -> list[_Draw]:
    """The module's `draw_head`, if it has one, on a copy that holds none of its weights."""
    if not (isinstance(model, nnx.Module) and hasattr(model, "draw_head")):
        return []
    graph, state = nnx.split(model)
    hollow: Any = nnx.merge(graph, jax.eval_shape(lambda: state))
    return [hollow.draw_head]


def _constant(model: Model) -> Callable[[jax.Array], Model]:
    return lambda key: model


def _matching(trainable: Any, network: Network, params: Params) -> set[str]:
    """The names of the parameters that a regular expression or an NNX filter chooses."""
    try:
        if isinstance(trainable, str):
            chosen = set(filter(re.compile(trainable).search, params))
        else:
            accepts = nnx.filterlib.to_predicate(trainable)
            paths = {name: (tuple(name.split("/")), like) for name, like in params.items()}
            chosen = {k for k in params if accepts(*network.variables.get(k, paths[k]))}
    except (re.error, TypeError, ValueError) as error:
        raise UsageError(
            "trainable must be a regular expression, or an NNX filter such as a function of (path, "
            f"variable). {trainable!r} is neither: {error}."
        ) from None
    if not chosen:
        raise UsageError(f"trainable={trainable!r} matches none of: {_listed(params)}.")
    return chosen


def _listed(names: Collection[str]) -> str:
    kinds = list(dict.fromkeys(re.sub(r"/\d+/", "/#/", name) for name in names))
    return ", ".join(kinds[:_LISTED]) + f", and {len(kinds) - _LISTED} more" * (
        len(kinds) > _LISTED
    )


def _stored_type(own: Any, asked: str | None) -> Any:
    return jnp.dtype(asked) if asked and jnp.issubdtype(own, jnp.floating) else own


def _for_use(array: Any, declared: Any) -> Any:
    """A frozen array in at least the model's own type. A narrow matrix is widened at each use."""
    array = jnp.asarray(array)
    dtype = jnp.promote_types(array.dtype, declared)
    is_narrow = array.dtype in (jnp.bfloat16, jnp.float16)
    return Matrix(array, dtype) if is_narrow and array.ndim > 1 else array.astype(dtype)


def _placed(array: Any, dtype: Any) -> jax.Array:
    # One at a time, so that no more than one converted copy is ever in flight.
    return jnp.asarray(array, dtype).block_until_ready()


def _check_fits(frozen_bytes: int, trained: int, memory: int) -> None:
    needed = frozen_bytes + _TRAINED_COPIES * trained * np.dtype(np.float32).itemsize
    if needed > _MOST_SHARE * memory:
        advice = (
            "Store the frozen weights with frozen_dtype=bfloat16, or choose a smaller model"
            if frozen_bytes > needed / 2
            else "Train fewer of them, with lora_rank or trainable"
        )
        raise UsageError(
            f"The model is too large for memory: its {frozen_bytes / 1e9:.3g} GB of frozen weights "
            f"and {trained:,} trained parameters need {needed / 1e9:.3g} GB, and a device has room "
            f"for {_MOST_SHARE * memory / 1e9:.3g} GB. {advice}."
        )
