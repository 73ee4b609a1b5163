"""The numbers that change between rounds or trials. As arguments, they compile nothing anew."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_sim.core import keys
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.schedules import at_round
from fedjax_sim.core.training import Training


class RoundScalars(NamedTuple):
    """A round's seed, number and hyperparameters, in two arrays for two transfers."""

    counters: Any  # int32 [seed, round, and the two halves of the seed of privacy's noise]
    hparams: Any  # float [len(Program.traced)]

    @classmethod
    def of(
        cls, seed: int, round: int, hparams: Mapping[str, float], dp_seed: keys.PrivacySeed = 0
    ) -> "RoundScalars":
        counters, values = cls.stacked(seed, [round], [hparams], dp_seed)
        return cls(counters[0], values[0])

    @classmethod
    def stacked(
        cls,
        seed: int,
        rounds: Sequence[int],
        hparams: Sequence[Mapping[str, float]],
        dp_seed: keys.PrivacySeed,
    ) -> "RoundScalars":
        """Those of several rounds, with a leading round axis."""
        values = [list(own.values()) for own in hparams]
        counters = [
            (seed, round, *divmod(keys.round_seed(dp_seed, round, "noise"), 2**32))
            for round in rounds
        ]
        return cls(
            np.array(counters, np.uint32).view(np.int32),
            np.array(values, jax.dtypes.canonicalize_dtype(float)),
        )


def hparams_at(algorithm: Algorithm, training: Training, round: int) -> dict[str, float]:
    """What hooks find in `context.hparams` in a round, counted from 0."""
    own = {name: at_round(value, round) for name, value in algorithm.hparams.items()}
    return training.hparams(round) | own
