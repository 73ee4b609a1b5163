"""What `--model=hf:NAME` means for a run's task and for its other settings."""

from dataclasses import replace

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.models.transformer.pretrained import Pretrained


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
