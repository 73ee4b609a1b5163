"""What a model's builder is told about the data."""

import math
from dataclasses import dataclass

from fedjax_sim.core.errors import UsageError

UNKNOWN = 1  # the id that follows padding in every vocabulary of words


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The sizes that a model must fit. A builder is a function (spec, rngs) -> model."""

    input_shape: tuple[int, ...]  # of one example
    num_outputs: int  # one for each class, regression target or possible next token; 1 if binary
    vocab_size: int | None = None  # where the input is token ids
    running_statistics: bool = True  # whether evaluation needs them; see `evaluate_by_batch`
    task: str = "multiclass"  # the kind of task; "next_token" asks for outputs at each position
    padding_id: int | None = None  # the id that fills up sequences, if the data tells; -1 for none

    @property
    def num_features(self) -> int:
        return math.prod(self.input_shape)

    def image_shape(self, model: str, least: int = 1) -> tuple[int, int, int]:
        """(height, width, channels), or a refusal if examples are no images of side `least`."""
        shape = (*self.input_shape, 1) if len(self.input_shape) == 2 else self.input_shape
        if len(shape) != 3 or min(shape[:2]) < least:
            raise UsageError(
                f"{model} needs images of at least {least} x {least} pixels, as (height, width, "
                f"channels). The data's examples have the shape {self.input_shape}."
            )
        return shape

    def num_tokens(self, model: str, least: int = 2) -> int:
        """`vocab_size`, or a refusal if examples are no sequences of `least` different tokens."""
        if self.vocab_size is None or len(self.input_shape) != 1:
            raise UsageError(
                f"{model} needs text, as in shakespeare, sent140 and reddit, or token ids with the "
                f"task next_token. The data's examples are numbers of shape {self.input_shape}."
            )
        if self.vocab_size < least:
            raise UsageError(f"{model} needs words, and the vocabulary of this data has none.")
        return self.vocab_size
