"""What `--model=hf:NAME` means for a run's task and for its other settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hub import checkpoint_file, hub_name
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.store import is_store, open_store
from fedjax_sim.models.transformer.pretrained import Pretrained

_TEXT_SETS = ("shakespeare", "sent140", "reddit")
_ARRAY_FILES = (".npz", ".npy", ".h5", ".hdf5")


def with_preparation(model: Any, config: DataConfig, own: FederatedData | None) -> DataConfig:
    """The data's settings, with a pretrained model's tokenizer or its preparation of pictures.

    Args:
        model: The setting of that name.
        config: The data's settings as they were given.
        own: The FederatedData that was given as `data`, if one was.
    """
    if not (name := hub_name(model)) or config.tokenizer or config.image_processor:
        return config
    takes_pictures = Pretrained(name).architecture.names.patches is not None
    path = Path(config.data or "").expanduser()
    if own is None and config.data and is_store(path):
        own = open_store(path)
    if takes_pictures:
        # Floats are scaled already, and a checkpoint that says nothing takes them as they are.
        has_floats = own is not None and own.splits["train"].fields["x"].dtype.kind == "f"
        is_left = has_floats or checkpoint_file(name, "preprocessor_config.json") is None
        return config if is_left else replace(config, image_processor=model)
    if own is not None:  # whose tokenizer, if it had one, is then compared with the model's
        is_text = own.preprocessing.tokenizer == "subword"
    elif config.dataset == "custom":  # arrays are the user's own token ids
        is_text = config.reads_text or path.suffix.lower() not in _ARRAY_FILES
    elif not (is_text := config.dataset in _TEXT_SETS):
        raise UsageError(
            f"{name} is a model of text, and {config.dataset} has none. Choose the dataset "
            f"{', '.join(_TEXT_SETS)}, or custom with a table of texts."
        )
    return replace(config, tokenizer=model) if is_text else config


def builder(name: str, data: FederatedData) -> Pretrained:
    """The checkpoint's builder. Refuses text whose ids mean something else to the model."""
    if data.preprocessing.tokenizer not in (None, "subword"):
        raise UsageError(
            f"The text of this data was not read with the tokenizer of {name}. Load it again with "
            f"tokenizer='hf:{name}'."
        )
    return Pretrained(name)


def with_all_tokens(data: FederatedData, model: Pretrained) -> FederatedData:
    """Makes each of the model's tokens a class, as the user's own ids may not reach the last."""
    if data.num_classes is None:
        return data
    return replace(data, num_classes=max(data.num_classes, model.architecture.vocab_size))
