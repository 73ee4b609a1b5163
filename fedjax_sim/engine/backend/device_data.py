"""Brings examples to the devices: a whole split once, or each cohort's rows for its round."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.alignment import aligned
from fedjax_sim.core.task import Params
from fedjax_sim.data.federated import Split, Windows
from fedjax_sim.engine import columns
from fedjax_sim.engine.backend.devices import Devices

_MAPPED_SHARE = 0.5  # for files read in place; beyond it they come from disk, and must come ahead


class DeviceData:
    """The data of a simulation, as its compiled rounds take it.

    Attributes:
        frozen: The task's frozen weights. A device that has them already gets no second copy.
    """

    def __init__(self, splits: Mapping[str, Split], frozen: Params, devices: Devices) -> None:
        with jax.ensure_compile_time_eval():
            self.frozen: Params = jax.device_put(frozen, devices.whole)
        self._splits, self._devices = splits, devices
        self._placed: dict[str, columns.Columns] = {}
        self._shares_memory = devices.backend.uses_host_memory and devices.count == 1

    def fits(self, split: str, *, copied: bool) -> bool:
        """Whether a split can be held whole. `copied` says that a round might make copies of it."""
        fields = self._splits[split].fields.values()
        share = self._devices.backend.split_share
        if self._shares_memory and not copied and all(map(columns.is_read_in_place, fields)):
            share = _MAPPED_SHARE
        longest = max(len(one.tokens if isinstance(one, Windows) else one) for one in fields)
        numbered = longest <= np.iinfo(np.int32).max  # as a round's rows are
        return numbered and sum(one.nbytes for one in fields) <= share * self._devices.memory

    def whole(self, split: str) -> columns.Columns:
        """All of a split on the devices. It is put there once."""
        if split not in self._placed:
            with jax.ensure_compile_time_eval():  # or a user's `jit` would leave tracers here
                self._placed[split] = columns.place(self._splits[split].fields, self._devices.whole)
        return self._placed[split]

    def of_clients(self, split: str, clients: np.ndarray, capacity: int) -> columns.Columns:
        """These clients' examples end to end, in a table of more rows than they need."""
        rows = self._splits[split].rows(clients)
        fields: dict[str, Any] = {}
        for name, column in self._splits[split].fields.items():
            fields[name] = aligned((capacity, *column.shape[1:]), column.dtype)
            fields[name][len(rows)] = 0  # a last client with no examples points here
            if isinstance(column, np.ndarray):  # straight into place; only "raise" would buffer
                np.take(column, rows, axis=0, out=fields[name][: len(rows)], mode="clip")
            else:
                fields[name][: len(rows)] = column[rows]
        if self._shares_memory:
            return fields  # which that device reads where they are
        return jax.device_put(fields, self._devices.whole)
