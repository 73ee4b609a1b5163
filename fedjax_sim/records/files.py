"""The file names and format versions of a run folder, and atomic writes."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError

CONFIG_VERSION = 2  # of config.json; readers also take version 1, which has fewer settings
FORMAT_VERSION = 1  # of client_ids.json, and of a checkpoint's progress.json

CONFIG = "config.json"
SUMMARY = "summary.json"
ROUNDS = "rounds.csv"
CLIENTS = "clients"
CODE = "code.json"
PARAMS = "params.npz"
INITIAL_PARAMS = "initial_params.npz"  # in a run with `init_from`
ADAPTER = "adapter"  # in PEFT's format, where an hf: model has LoRA
PREPROCESSING = "preprocessing.json"
CLIENT_PARAMS = "client_params"  # holds <index>.npz, laid out like PARAMS, and CLIENT_IDS
CLIENT_IDS = "client_ids.json"
CHECKPOINTS = "checkpoints"
CLIENT_STATE = "client_state"  # the rows of a store on disk, to which checkpoints refer
DP_SECRET = "dp_secret.txt"  # only its owner can read it
REPORT = "report.html"
TENSORBOARD = "tensorboard"
LOCK = ".lock"
DRAFT = ".draft-"  # the prefix of a file or folder that is still being written or deleted


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns an OSError, as on a full disk, into a UsageError that names `folder`."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise UsageError(f"Cannot write in {folder}: {cause}.") from error


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk, so that a power cut cannot lose them."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to, and then renames that file to `path` atomically."""
    draft = path.with_name(DRAFT + path.name)
    try:
        yield draft
        sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def strict(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by None in nested dicts and lists."""
    if isinstance(value, dict):
        return {key: strict(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [strict(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes strict JSON, in which a number that is not finite is null."""
    with replacing(path) as draft:
        draft.write_text(json.dumps(strict(content), indent=2) + "\n", encoding="utf-8")
