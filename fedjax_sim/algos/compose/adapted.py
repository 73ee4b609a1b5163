"""What the LoRA methods share: finding the adapters among a model's parameters."""

import re

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import LORA_A, Params

A_NAMES = f"(^|/){LORA_A}$"


def a_factors(method: str, params: Params) -> Params:
    """The A of each adapter. A model that has none is refused."""
    found = {name: array for name, array in params.items() if re.search(A_NAMES, name)}
    if not found:
        raise UsageError(f"{method} needs a model whose adapters train. Give it a lora_rank.")
    return found
