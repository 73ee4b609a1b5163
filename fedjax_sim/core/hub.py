"""Finds the files of a Hugging Face checkpoint, in a folder or on the Hub. Needs no JAX."""

import importlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from fedjax_sim.core.errors import UsageError

_PREFIX = "hf:"


def hub_name(model: Any) -> str | None:
    """The checkpoint that a value of the setting `model` names, if it names one.

    >>> hub_name("hf:distilbert/distilgpt2"), hub_name("mlp")
    ('distilbert/distilgpt2', None)
    """
    if not (isinstance(model, str) and model.startswith(_PREFIX)):
        return None
    if model == _PREFIX:
        raise UsageError("--model=hf: needs a name or a folder, as in hf:distilbert/distilgpt2.")
    return model.removeprefix(_PREFIX)


def import_extra(package: str) -> ModuleType:
    """Imports a package of the extra `hf`."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UsageError(
            f"Pretrained models need the package {error.name}: pip install 'fedjax-sim[hf]'."
        ) from error


def checkpoint_file(name: str, file: str) -> Path | None:
    """A file of a checkpoint, or None if it has no such file.

    Args:
        name: A folder, or a model's name on the Hub, which may end in "@REVISION". A file that
            has been downloaded is used as it is, so a later run needs no network.
        file: Such as "config.json".
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / file if (folder / file).is_file() else None
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Give the checkpoint's folder, with its config.json.")
    hub = import_extra("huggingface_hub")
    repository, _, revision = name.partition("@")
    try:
        cached = hub.try_to_load_from_cache(repository, file, revision=revision or None)
        if cached is not None:  # a path, or the cache's note that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        with _without_warnings():
            return Path(hub.hf_hub_download(repository, file, revision=revision or None))
    except hub.errors.HFValidationError as error:
        raise UsageError(f"There is no folder {folder}.") from error
    except hub.errors.GatedRepoError as error:
        raise UsageError(
            f"{repository} is gated. Accept its terms on the Hub, and log in with `hf auth login`."
        ) from error
    except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError) as error:
        raise UsageError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. A private model "
            "needs `hf auth login`."
        ) from error
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        cause = error.__cause__ or error
        # By the status, since a mirror leaves out the header in which the Hub names what is absent.
        if getattr(getattr(cause, "response", None), "status_code", None) == 404:
            return None
        reason = str(cause).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot download {file} of {name} from the Hugging Face Hub: {reason.rstrip('.')}. "
            "Check the network, or give a folder that holds the checkpoint."
        ) from error


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Without a network, the Hub's client would print two lines for each of its tries."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    finally:
        logger.setLevel(level)


def checkpoint_folder(name: str, *choices: Sequence[str]) -> Path:
    """The folder that has a checkpoint's files, of the first choice whose first file exists."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    for files in choices:
        if checkpoint_file(name, files[0]):
            for file in files[1:]:
                checkpoint_file(name, file)
            # Asked again, since those downloads may have moved the cache on to a newer commit.
            if first := checkpoint_file(name, files[0]):
                return first.parent
    raise UsageError(f"{name} has no {' or '.join(files[0] for files in choices)}.")


def checkpoint_json(name: str, file: str) -> dict[str, Any] | None:
    """The content of a checkpoint's JSON file, or None if it has no such file."""
    if (path := checkpoint_file(name, file)) is None:
        return None
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path} as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object.")
    return content
