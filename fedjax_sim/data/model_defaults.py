"""The default model of text and of recordings, which is chosen before the data is loaded."""

import os
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.archives import is_archive, unpacked
from fedjax_sim.data.catalog import DATASETS
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.files import read_json_object, reading
from fedjax_sim.data.sources import read_pool, with_defaults
from fedjax_sim.data.texts import Texts

_GLANCE = 200  # names of files, so that a large set of pictures starts no later for this
_OF_AUDIO = {"model": DATASETS["spoken_digits"].model}
_OF_NEXT_TOKEN = {k: getattr(DATASETS["reddit"], k) for k in ("model", "client_lr", "clip_norm")}
# The gradient of a bag of words grows with the length of a text, and clipping undoes that.
_OF_CLASSES = {"model": "bag_logreg", "client_lr": 1.0, "clip_norm": 1.0}
_OF_TARGETS = {"model": "bag_logreg", "client_lr": 0.01, "clip_norm": 1.0}


def model_defaults(config: DataConfig, own: FederatedData | None) -> Mapping[str, Any]:
    """The defaults that replace the data set's where no model is named.

    Args:
        config: The data's settings as they were given.
        own: The FederatedData that was given as `data`, if one was.
    """
    if config.task == "next_token" and config.dataset == "custom":
        return _OF_NEXT_TOKEN
    if config.dataset == "shakespeare" and config.tokenizer:
        return _OF_NEXT_TOKEN
    if config.dataset not in ("custom", "shakespeare"):
        return {}
    if own is not None:
        return _of_prepared(vars(own.preprocessing), own.num_classes)
    with suppress(UsageError):  # loading the data reports it
        if config.data and os.path.isfile(file := Path(config.data).expanduser() / "store.json"):
            saved = read_json_object(file)
            if isinstance(fitted := saved.get("preprocessing"), dict):
                return _of_prepared(fitted, saved.get("num_classes"))
        elif config.data and config.dataset == "custom":
            return _of_files(config, Path(config.data).expanduser())
    return {}


def _of_prepared(fitted: Mapping[str, Any], num_classes: int | None) -> Mapping[str, Any]:
    if fitted.get("log_mel"):
        return _OF_AUDIO
    if fitted.get("tokenizer") not in ("words", "subword"):
        return {}
    if fitted.get("next_token"):
        return _OF_NEXT_TOKEN
    return _OF_CLASSES if num_classes else _OF_TARGETS


def _of_files(config: DataConfig, path: Path) -> Mapping[str, Any]:
    if not config.reads_text:
        return _OF_AUDIO if config.audio_column or _holds_recordings(path) else {}
    if config.task or config.label_column:
        return _OF_TARGETS if config.task == "regression" else _OF_CLASSES
    # Only the table tells whether it has a label of the usual name.
    if config.response_column or isinstance(read_pool(with_defaults(config)).fields["y"], Texts):
        return _OF_NEXT_TOKEN
    return _OF_CLASSES


def _holds_recordings(path: Path) -> bool:
    with reading(path, tarfile.TarError):
        if not any(name.lower().endswith(".wav") for name in islice(_names(path), _GLANCE)):
            return False
    from fedjax_sim.data.readers.discovery import find  # pyarrow is slow to import

    return find(unpacked(path), DataConfig("custom")).format == "recordings"


def _names(path: Path) -> Iterator[str]:
    """The names of the files in a folder or an archive."""
    if is_archive(path) and path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            yield from zipped.namelist()
    elif is_archive(path):
        with tarfile.open(path) as tarred:
            # To list a compressed archive is to unpack it, so only its start is looked at.
            for member in tarred:
                yield member.name
                if member.offset_data + member.size > 2**22:
                    break
    for folder, inner, names in os.walk(path, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        yield folder
        yield from sorted(names)[:10]
        if folder == str(path) and not inner:  # it may stand for its one archive
            for name in names[:3]:
                yield from _names(path / name)
