"""What the algorithms have in common that `+` takes apart and puts together again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError


def hooks_of(algorithm: Algorithm) -> dict[str, Any]:
    """Its fields as a plain Algorithm."""
    return {one.name: getattr(algorithm, one.name) for one in fields(Algorithm)}


@dataclass(frozen=True, kw_only=True, eq=False)
class Assembled(Algorithm):
    """An algorithm made of pieces, which know nothing of a later `dataclasses.replace`."""

    built: Mapping[str, Any] = field(default_factory=dict, repr=False)  # its first fields

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.built:
            object.__setattr__(self, "built", hooks_of(self))

    def replaced(self) -> list[str]:
        """The fields that are no longer as the pieces made them. A new name changes nothing."""
        return [k for k, v in self.built.items() if k != "name" and getattr(self, k) is not v]

    def check_addable(self) -> None:
        if names := ", ".join(self.replaced()):
            raise UsageError(
                f"Adding to {self.name} would undo its replaced {names}. Add first, and then "
                "replace."
            )
