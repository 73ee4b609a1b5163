"""Fleet: the clients' devices, as a user describes them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.accounting.fleet import Hardware, Speeds
from fedjax_sim.core import keys
from fedjax_sim.core.availability import Availability
from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.settings import check_number, check_whole
from fedjax_sim.data.federated import FederatedData

# Round figures for a phone: a GFLOP a second, 20 Mbit/s down and 5 Mbit/s up.
_TYPICAL = (1e9, 2.5e6, 6.25e5)
_DAY_NIGHT, _DAY, _ONLINE_SHARE = "day_night", 86_400.0, 1 / 3
_Draw = Callable[[np.random.Generator, float, int], np.ndarray]
# For each distribution of the factors on a speed: its default spread, its widest, and the draw.
_DISTRIBUTIONS: dict[str, tuple[float, float, _Draw]] = {
    "equal": (0.0, 0.0, lambda generator, spread, count: np.ones(count)),
    "uniform": (0.5, 0.999, lambda generator, w, count: generator.uniform(1 - w, 1 + w, count)),
    "lognormal": (1.0, 10.0, lambda generator, sigma, count: generator.lognormal(0, sigma, count)),
}


@dataclass(frozen=True, eq=False)
class Fleet:
    """The clients' devices. With them, each round and each client logs "simulated_seconds".

    A speed or a dropout is one number, or an array with one for each client of the data. A Fleet
    with nothing but `dropout` simulates no time.

    Attributes:
        devices: "equal", "uniform:WIDTH" (0.5) or "lognormal:SIGMA" (1): the distribution of a
            factor with median 1 on each speed of each client. Or a CSV or Parquet file with the
            column "client", a column named as each speed, and optionally "dropout".
        flops_per_second: By default 1e9.
        download_bytes_per_second: By default 2.5e6.
        upload_bytes_per_second: By default 6.25e5.
        dropout: The chance that a client does its work and its update never arrives.
        deadline: The seconds after which the server ends a round.
        stragglers: What happens to a client that would miss it. With "drop", the default, it works
            until then in vain. With "partial" it takes as many steps as leave time to upload.
        seed: Draws the factors, and the clients' time zones.
        availability: When clients are online. With "day_night:SHARE:SECONDS" each is for one
            stretch, a share (1/3) of a day of so many seconds (86,400). Or a CSV or Parquet file
            with the columns "client", "start", "end" and optionally "period", in seconds.
        over_selection: A round starts this many times its cohort, and ends once a cohort's worth
            of updates has arrived.

    >>> Fleet("lognormal:0.5", deadline=30, stragglers="partial").deadline
    30
    """

    devices: str | os.PathLike[str] | None = None
    flops_per_second: ArrayLike | None = None
    download_bytes_per_second: ArrayLike | None = None
    upload_bytes_per_second: ArrayLike | None = None
    dropout: ArrayLike | None = None
    deadline: float | None = None
    stragglers: str | None = None
    seed: int = 0
    availability: str | os.PathLike[str] | None = None
    over_selection: float | None = None

    def __post_init__(self) -> None:
        for name in (*Speeds._fields, "dropout"):
            _check_figures(name, getattr(self, name))
        check_number("deadline", self.deadline, positive=True)
        check_whole("seed", self.seed)
        if callable(self.deadline):
            raise UsageError("deadline must be one number of seconds.")
        check_number("over_selection", self.over_selection, least=1)
        if callable(self.over_selection):
            raise UsageError("over_selection must be one number.")
        check_kind("availability", self.availability, str | os.PathLike | None, "a name or a file")
        self._day_night()
        if self.stragglers is not None:
            check_choice("rule for stragglers", self.stragglers, ("drop", "partial"))
            if self.deadline is None:
                raise UsageError("stragglers has no effect without a deadline.")
        if self.deadline is not None and self.devices is None and not self._given_speeds:
            raise UsageError("A deadline needs devices to time, as from --fleet=lognormal.")
        if self._table is None:
            self._distribution()
        elif self._given_speeds:
            raise UsageError(f"{self._given_speeds[0]} is given twice: the fleet's table has it.")

    def equip(self, data: FederatedData, *, timed: bool = False) -> Hardware:
        """The device of each of the data's clients. If `timed`, they have speeds in any case."""
        count, figures = data.num_clients, {}
        timed |= self.availability is not None or self.over_selection is not None
        if self._table is not None:
            from fedjax_sim.data.readers.device_table import read_devices  # pyarrow is slow to load

            trains = data.splits["train"].sizes > 0
            figures = read_devices(self._table, Speeds._fields, data.client_ids, trains)
            if "dropout" in figures and self.dropout is not None:
                raise UsageError(f"The dropout is given twice: {self._table} has it too.")
        elif timed or self.devices is not None or self._given_speeds:
            draw, spread = self._distribution()
            for name, typical in zip(Speeds._fields, _TYPICAL, strict=True):
                factors = draw(keys.generator(self.seed, 0, name), spread, count)
                figures[name] = factors * self._by_client(name, typical, count)
        dropout = figures.pop("dropout", self._by_client("dropout", 0.0, count))
        speeds = Speeds(**figures) if figures else None
        partial, online = self.stragglers == "partial", self._online(data)
        return Hardware(speeds, dropout, self.deadline, partial, online, self.over_selection)

    def _online(self, data: FederatedData) -> Availability | None:
        if self.availability is None:
            return None
        if not (pattern := self._day_night()):
            from fedjax_sim.data.readers.device_table import read_trace

            trains = data.splits["train"].sizes > 0
            return read_trace(Path(self.availability).expanduser(), data.client_ids, trains)
        (share, day), count = pattern, data.num_clients
        starts = day * keys.generator(self.seed, 0, "availability").random(count) * (share < 1)
        ends = starts + share * day  # what lies past midnight is a second interval
        pieces = np.append(starts, 0 * starts), np.append(np.minimum(ends, day), ends - day)
        return Availability.of(np.tile(np.arange(count), 2), *pieces, np.full(count, day))

    def _day_night(self) -> tuple[float, float] | None:
        """The share of a day for which a client is online, and the day's seconds."""
        name, *given = str(self.availability).split(":")
        if name != _DAY_NIGHT:
            is_file = Path(str(self.availability)).suffix[1:2].isalpha()
            if self.availability is not None and not (is_file or Path(name).exists()):
                check_choice("availability", name, [f"{_DAY_NIGHT}:SHARE", "a table's file"])
            return None
        try:
            share, day = [*map(float, given), *(_ONLINE_SHARE, _DAY)[len(given) :]]
        except ValueError:
            raise UsageError(
                f"The availability {self.availability!r} should read like day_night:0.5:3600."
            ) from None
        check_number("The share of a day that a client is online", share, most=1, positive=True)
        check_number("The seconds of a day", day, least=1)
        check_number("The seconds of a day that a client is online", share * day, least=1e-3)
        return share, day

    @property
    def _given_speeds(self) -> list[str]:
        return [name for name in Speeds._fields if getattr(self, name) is not None]

    @property
    def _table(self) -> Path | None:
        devices = self.devices
        if devices is None or str(devices).partition(":")[0] in _DISTRIBUTIONS:
            return None
        if not isinstance(devices, str | os.PathLike):
            raise UsageError(f"A fleet is a distribution's name or a file, not {devices!r}.")
        path = Path(devices).expanduser()
        if not path.suffix and not path.exists():
            check_choice("fleet", str(devices), [*_DISTRIBUTIONS, "a table's file"])
        return path

    def _distribution(self) -> tuple[_Draw, float]:
        name, colon, text = str(self.devices or "equal").partition(":")
        usual, widest, draw = _DISTRIBUTIONS[name]
        try:
            spread = float(text) if colon else usual
        except ValueError:
            raise UsageError(f"The fleet {self.devices!r} should read like lognormal:1.") from None
        check_number(f"The spread of the fleet {name!r}", spread, most=widest)
        return draw, spread

    def _by_client(self, name: str, default: float, count: int) -> np.ndarray:
        values = np.asarray(default if getattr(self, name) is None else getattr(self, name), float)
        if values.shape not in ((), (count,)):
            raise UsageError(f"{name} has the shape {values.shape}, for {count:,} clients.")
        return np.broadcast_to(values, count)


def _check_figures(name: str, given: ArrayLike | None) -> None:
    if given is None:
        return
    values = np.asarray(given)
    if values.dtype.kind not in "iuf" or not values.size:
        raise UsageError(f"{name} must be a number, or one for each client, not {given!r}.")
    for extreme in (values.min().item(), values.max().item()):
        if name == "dropout":
            check_number(name, extreme, most=1)
        else:
            check_number(name, extreme, positive=True)
