"""The secret behind a private run's noise and cohorts, kept so that the run can resume."""

import logging
import os
import zlib
from contextlib import suppress
from pathlib import Path

from fedjax_sim.core import keys
from fedjax_sim.core.errors import UsageError
from fedjax_sim.engine.backend import hosts
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.sheets import read_text

_log = logging.getLogger(__name__)


def use_folders_secret(folder: Path, simulation: Simulation, *, writes: bool) -> None:
    """Gives a simulation whose noise is secret the secret of a run folder. All processes call it.

    A folder without one gets a new one, so no two runs of one Simulation share their noise.

    Args:
        folder: The run folder, which need not exist unless the caller `writes`.
        simulation: It is changed in place.
        writes: Whether the caller holds the folder's lock, and is about to train.
    """
    if not simulation.has_secret_noise:
        return
    earlier = RunFolder(folder) if (folder / files.CONFIG).is_file() else None
    if earlier and "dp_seed" in earlier.defaults:
        simulation.reseed_privacy(earlier.defaults["dp_seed"])
        return
    path, secret = folder / files.DP_SECRET, b""
    with hosts.refusing_together():
        if hosts.is_writer():
            secret = _read(path) if path.exists() else keys.new_secret()
            if writes and not path.exists():
                if earlier:
                    _log.warning(f"{path} is gone, so the next rounds draw from a new secret.")
                _write(path, secret)
    simulation.reseed_privacy(bytes.fromhex(hosts.from_writer(secret.hex())))


def _line(secret: bytes) -> str:
    """The checksum is in this file, since in one that others can read it would be a hint."""
    return f"{secret.hex()} {zlib.crc32(secret):08x}"


def _write(path: Path, secret: bytes) -> None:
    def for_owner(name: str, flags: int) -> int:
        return os.open(name, flags, 0o600)

    with files.writing(path.parent), files.replacing(path) as draft:
        draft.unlink(missing_ok=True)
        with open(draft, "x", encoding="ascii", opener=for_owner) as file:
            print(_line(secret), file=file)


def _read(path: Path) -> bytes:
    line = read_text(path).strip()
    with suppress(ValueError):
        secret = bytes.fromhex(line.partition(" ")[0])
        if len(secret) == keys.SECRET_BYTES and line == _line(secret):
            return secret
    raise UsageError(f"{path} is damaged. Restore it, or delete it to go on with a new secret.")
