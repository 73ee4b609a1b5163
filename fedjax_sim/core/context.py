"""What every hook is told: the run's settings, the round's numbers, and on a client who it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.core import keys
from fedjax_sim.core.task import Examples, Model, Task
from fedjax_sim.core.training import Training
from fedjax_sim.core.trees import Tree

PUBLIC = "public"  # among an algorithm's `needs`, and the name of the split that meets the need


class Population(NamedTuple):
    """The size of the federation, as plain integers."""

    num_clients: int  # all of them; a client's index is below this
    num_training_clients: int  # those with training examples: N in the papers
    num_examples: int  # training examples


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Context:
    """The last argument of the server's hooks: the run's settings and this round's numbers."""

    task: Task  # its frozen weights are traced
    training: Training = field(metadata={"static": True})
    population: Population = field(metadata={"static": True})
    round: jax.Array  # counted from 0
    hparams: Mapping[str, jax.Array]  # the algorithm's and Training's numbers, traced
    key: jax.Array  # depends on the seed and the round
    sample: Examples  # one example of zeros, for working out shapes
    noise_seed: Any = None  # two int32 for privacy's noise; unlike `key` they may be secret
    roster: Any = field(default=None, metadata={"static": True})  # a Roster, unless built by hand
    # The plan's, in its order and then padding. A client has only its own entry of each.
    fields: Mapping[str, jax.Array] = field(default_factory=dict)
    # On a server that needs public data: (key, count) -> so many of its Examples, drawn at random.
    public: Any = None

    @property
    def secret_key(self) -> jax.Array:
        """The round's key for privacy's noise. It is the server's `key` if the seeds are equal."""
        if self.noise_seed is None:  # a context that was built by hand
            return self.key
        words = jax.lax.bitcast_convert_type(jnp.stack(self.noise_seed), jnp.uint32)
        seed = jax.random.wrap_key_data(words, impl="threefry2x32")
        return keys.derive(seed, "round", self.round)

    def draw_model(self) -> Model:
        """In the server's context before the first round, the model that the seed draws."""
        return self.task.init(keys.derive(self.key, "model"))

    def client(self, index: Any, size: Any, steps: Any, place: Any = 0) -> "Client":
        """The context of the client at a `place` in the plan, before it has received anything."""
        own = {name: column[place] for name, column in self.fields.items()}
        shared = {**vars(self), "key": keys.derive(self.key, "client", index), "fields": own}
        return Client(**shared, index=index, size=size, steps=steps)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Client(Context):
    """The last argument of a client's hooks. Its `key` depends on the client too."""

    index: jax.Array
    size: jax.Array  # its number of training examples
    steps: jax.Array  # the steps it takes in this round's pass named "train"
    down: Tree = None  # the broadcast; not set in `broadcast` and `receive`
    state: Tree = None  # as its last delivered round left it; not set in those two either
