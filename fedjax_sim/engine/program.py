"""Everything about a round that is fixed before the first one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from fedjax_sim.accounting.fleet import Hardware
from fedjax_sim.core import keys
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import PUBLIC, Client, Context, Population
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.federation import Roster
from fedjax_sim.core.passes import TRAIN, batches_of
from fedjax_sim.core.task import Examples, Params, Task
from fedjax_sim.core.training import TRACED, Training
from fedjax_sim.data.federated import FederatedData, Scaling, Split
from fedjax_sim.engine import columns
from fedjax_sim.engine.batches import Route
from fedjax_sim.engine.scalars import RoundScalars, hparams_at
from fedjax_sim.models.augment import augmentation


@dataclass(frozen=True, eq=False)
class Program:
    """An algorithm bound to a task, training settings and data."""

    algorithm: Algorithm
    task: Task
    training: Training
    splits: Mapping[str, Split]
    scaling: Scaling | None
    roster: Roster

    @classmethod
    def on(
        cls,
        data: FederatedData,
        algorithm: Algorithm,
        task: Task,
        training: Training,
        hardware: Hardware | None = None,
    ) -> "Program":
        """The program on all of `data`."""

        def read_edges(file: Path) -> np.ndarray:
            from fedjax_sim.data.readers import device_table  # pyarrow is slow to load

            return device_table.read_edges(file, data.client_ids)

        speeds = hardware.speeds.flops_per_second if hardware and hardware.speeds else None
        train = data.splits["train"]
        roster = Roster(
            data.client_ids, train.sizes, train.fields["y"], data.groups, speeds, read_edges
        )
        return cls(algorithm, task, training, data.splits, data.scaling, roster)

    def __post_init__(self) -> None:
        name = self.algorithm.name
        if PUBLIC in self.algorithm.needs and PUBLIC not in self.splits:
            raise UsageError(f"{name} needs public data on the server. Add some with with_public.")
        if missing := self.algorithm.needs - self.task.capabilities - {PUBLIC}:
            raise UsageError(
                f"{name} needs a model that offers {', '.join(sorted(missing))}, by returning a "
                "dict with that entry beside 'outputs'. This one does not. Of the reference "
                "models, mlp offers features and resnet10 a last_stage."
            )
        if taken := self.algorithm.hparams.keys() & TRACED:
            raise UsageError(f"{name} uses the names of training settings: {sorted(taken)}.")
        for one in self.algorithm.passes:
            if not len(self.splits.get(one.split, ())):
                hint = " Give --split three fractions." * (one.split == "val")
                raise UsageError(
                    f"{name} needs a {one.split!r} split, and the data has none.{hint}"
                )
        # Now, so that a wrong augmentation is refused early and no schedule is called in a trace.
        _ = self._augment, self.traced

    @cached_property
    def routes(self) -> tuple[Route, ...]:
        coupled = self.task.batch_statistics != "never"
        return tuple(
            Route(
                one,
                self.splits[one.split],
                batches_of(one.batches, self.training),
                coupled,
                self.task.reads_padding,
            )
            for one in self.algorithm.passes
        )

    @cached_property
    def main(self) -> int:
        """The position of the pass named "train"."""
        return self.algorithm.main

    @cached_property
    def example_split(self) -> Split | None:
        """The split whose examples carry state, if any do."""
        return next((route.split for route in self.routes if route.pass_.per_example), None)

    @cached_property
    def population(self) -> Population:
        train = self.splits["train"]
        return Population(len(train.sizes), int(np.count_nonzero(train.sizes)), len(train))

    @cached_property
    def traced(self) -> tuple[str, ...]:
        """The names of the numbers in `RoundScalars.hparams`."""
        return tuple(hparams_at(self.algorithm, self.training, 0))

    def context(
        self,
        scalars: RoundScalars,
        frozen: Params,
        fields: Mapping[str, Any] | None = None,
        public: columns.Columns | None = None,
    ) -> Context:
        """What the server's hooks know in the round that has these scalars.

        `frozen` is the task's frozen weights, as the compiled function has them among its
        arguments. It may be empty only where the context's task is not applied. `fields` are the
        plan's, and outside a round they are zero, as is the `public` data.
        """
        seed, round, *noise_seed = jnp.asarray(scalars.counters)
        key = keys.derive(jax.random.key(seed), "round", round)
        stored = self.splits["train"].fields
        blank = {name: np.zeros((1, *one.shape[1:]), one.dtype) for name, one in stored.items()}
        return Context(
            task=self.task.with_frozen(frozen),
            training=self.training,
            population=self.population,
            round=round,
            hparams=dict(zip(self.traced, jnp.asarray(scalars.hparams), strict=True)),
            key=key,
            sample=Examples(columns.decode(blank, self.scaling), key),
            noise_seed=noise_seed,
            roster=self.roster,
            public=Partial(self._draw_public, public or blank)
            if PUBLIC in self.algorithm.needs
            else None,
            fields={
                name: jnp.asarray(fields[name] if fields else np.zeros(1, np.int32))
                for name in self.algorithm.plan_fields
            },
        )

    def examples(
        self,
        route: Route,
        stored: Mapping[str, Any],
        client: Client,
        step: Any,
        microbatch: Any,
        **extra: Any,
    ) -> Examples:
        """One microbatch's stored rows, made ready for the model."""
        key = keys.derive(client.key, "examples", route.pass_.name, step, microbatch)
        fields = columns.decode(stored, self.scaling)
        if self._augment and route.pass_.name == TRAIN and not route.pass_.diagnostic:
            fields["x"] = self._augment(keys.derive(key, "augment"), fields["x"])
        return Examples(fields, key, **extra)

    def _draw_public(self, stored: columns.Columns, key: jax.Array, count: int) -> Examples:
        rows = jax.random.randint(keys.derive(key, "rows"), (count,), 0, len(self.splits[PUBLIC]))
        return Examples(columns.decode(columns.gather(stored, rows), self.scaling), key)

    @cached_property
    def _augment(self) -> Callable[[jax.Array, jax.Array], jax.Array] | None:
        chosen = self.training.augment
        shape, blank = (
            self.splits["train"].fields["x"].shape[1:],
            self.scaling.shift if self.scaling else 0,
        )
        return augmentation(chosen, shape, blank) if chosen else None
