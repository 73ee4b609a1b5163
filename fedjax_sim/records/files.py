"""The names in a run folder, and whole-file writes that cannot be seen half done."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

CONFIG = "config.json"
SUMMARY = "summary.json"
ROUNDS = "rounds.csv"
CLIENTS = "clients"
PARAMS = "params.npz"
PREPROCESSING = "preprocessing.json"
CLIENT_PARAMS = "client_params"  # holds <index>.npz, laid out like PARAMS, and CLIENT_IDS
CLIENT_IDS = "client_ids.json"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write, which then takes the place of `path` in one step."""
    draft = path.with_name(f".draft-{path.name}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes strict JSON, in which a number that is not finite is null."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(inner) for key, inner in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    with replacing(path) as draft:
        draft.write_text(json.dumps(strict(content), indent=2) + "\n", encoding="utf-8")
