"""The prepared store: FederatedData as a folder of .npy files, which are memory-mapped."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core import checksums
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.cache import VERIFIED, make_private_folder
from fedjax_sim.data.columns import Column, Windows
from fedjax_sim.data.disk import cache_folder, key_of, staged
from fedjax_sim.data.federated import FederatedData, Scaling, Split
from fedjax_sim.data.files import reading
from fedjax_sim.data.preprocessing import Preprocessing

FORMAT, FORMAT_VERSION = "fedjax-sim store", 2
_READABLE_VERSIONS = (1, 2)  # version 1 has no "test_sets" and no "has_clients"
_MANIFEST = "store.json"
_ALWAYS_CHECKED_BYTES = 32 * 10**6
_WEEK_SECONDS = 7 * 24 * 3600


def is_store(path: Path) -> bool:
    """Whether `path` is a folder that `save_store` wrote, even one that has lost its manifest."""
    return (path / _MANIFEST).is_file() or (path / "train.offsets.npy").is_file()


def save_store(data: FederatedData, folder: str | os.PathLike[str]) -> None:
    """Writes `data` to a new or empty folder, which appears whole or not at all."""
    with staged(Path(folder)) as draft:
        draft.mkdir()
        write_store(data, draft)


def write_store(data: FederatedData, folder: Path) -> None:
    """Writes a store's files into an empty folder."""

    def write(name: str, array: np.ndarray | None) -> str | None:
        if array is None:
            return None
        with open(folder / f"{name}.npy", "wb") as file:
            np.save(file, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave a whole store of zeros
        return f"{name}.npy"

    def write_fields(part: str, fields: Mapping[str, Column]) -> dict[str, Any]:
        # Files are numbered, because a field's name may not be fit for a file's.
        return {
            name: {
                "tokens": write(f"{part}.{index}.tokens", column.tokens),
                "starts": write(f"{part}.{index}.starts", column.starts),
                "length": column.length,
            }
            if isinstance(column, Windows)
            else write(f"{part}.{index}", column)
            for index, (name, column) in enumerate(fields.items())
        }

    scaling = data.scaling
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "fingerprint": data.fingerprint,
        "client_ids": write("client_ids", data.client_ids),
        "groups": write("groups", data.groups),
        "splits": {
            name: {
                "fields": write_fields(name, split.fields),
                "offsets": write(f"{name}.offsets", split.offsets),
                "source_rows": write(f"{name}.source_rows", split.source_rows),
            }
            for name, split in data.splits.items()
        },
        "server_test": data.server_test and write_fields("server_test", data.server_test),
        "test_sets": {
            name: write_fields(f"test_set_{index}", fields)
            for index, (name, fields) in enumerate(data.test_sets.items())
        },
        "has_clients": data.has_clients,
        "client_settings": dict(data.client_settings),
        "num_classes": data.num_classes and int(data.num_classes),
        "label_names": data.label_names,
        "scaling": scaling and [np.asarray(v).tolist() for v in (scaling.scale, scaling.shift)],
        "preprocessing": data.preprocessing.to_dict(),
        "notes": data.notes,
    }
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    checksums.write_for_all(folder)


def open_store(folder: str | os.PathLike[str]) -> FederatedData:
    """Opens what `save_store` wrote. The examples stay on disk until they are used."""
    root = Path(folder).expanduser()

    def mapped(name: str) -> np.ndarray:
        file = root / Path(name).name
        with reading(file, ValueError):
            return np.load(file, mmap_mode="r", allow_pickle=False)

    def fields(saved: Mapping[str, Any]) -> dict[str, Column]:
        return {
            name: mapped(entry)
            if isinstance(entry, str)
            else Windows(mapped(entry["tokens"]), mapped(entry["starts"]), entry["length"])
            for name, entry in saved.items()
        }

    with reading(root / _MANIFEST, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        saved = json.loads((root / _MANIFEST).read_text(encoding="utf-8"))
        if saved.get("format") != FORMAT or saved.get("version") not in _READABLE_VERSIONS:
            raise UsageError(
                f"{root} has store version {saved.get('version')}, and this release reads versions "
                f"up to {FORMAT_VERSION}. Prepare the data again."
            )
        _check_files(root)
        scaling = [
            np.array(value, np.float32) if isinstance(value, list) else value
            for value in saved["scaling"] or ()
        ]
        fitted = Preprocessing.from_dict(saved["preprocessing"])
        data = FederatedData(
            client_ids=np.array(mapped(saved["client_ids"])),
            splits={
                name: Split(
                    fields(split["fields"]),
                    np.array(mapped(split["offsets"])),
                    split["source_rows"] and mapped(split["source_rows"]),
                )
                for name, split in saved["splits"].items()
            },
            server_test=saved["server_test"] and fields(saved["server_test"]),
            num_classes=saved["num_classes"],
            label_names=saved["label_names"] and tuple(saved["label_names"]),
            scaling=Scaling(scaling[0], scaling[1], fitted.batch_resizing) if scaling else None,
            groups=saved["groups"] and np.array(mapped(saved["groups"])),
            preprocessing=fitted,
            notes=tuple(saved["notes"]),
            test_sets={
                name: fields(entries) for name, entries in saved.get("test_sets", {}).items()
            },
            has_clients=saved.get("has_clients", True),
            client_settings=saved.get("client_settings", {}),
        )
        vars(data)["fingerprint"] = saved["fingerprint"]  # where the cached property looks
    return data


def _check_files(root: Path) -> None:
    """Refuses a damaged store. A large one is read only once a week, or if a file was touched."""
    advice = "Restore the store from a copy, or prepare the data again."
    if sum(one.size for one in checksums.read(root).values()) <= _ALWAYS_CHECKED_BYTES:
        checksums.check(root, advice=advice)
        return
    record = cache_folder() / VERIFIED / key_of(str(root.resolve()))
    state = key_of(root, time.time() // _WEEK_SECONDS).encode()
    with suppress(OSError):
        if record.read_bytes() == state:
            return
    checksums.check(root, advice=advice)
    with suppress(OSError):  # without a cache, every opening reads the store
        make_private_folder(VERIFIED)
        record.touch(0o600)
        record.write_bytes(state)
