"""What the algorithms have in common that `+` takes apart and puts together again."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import check_changes
from fedjax_sim.core.training import Schedule


def hooks_of(algorithm: Algorithm) -> dict[str, Any]:
    """Its fields as a plain Algorithm."""
    return {one.name: getattr(algorithm, one.name) for one in fields(Algorithm)}


@dataclass(frozen=True, kw_only=True, eq=False)
class Assembled(Algorithm, ABC):
    """An algorithm made of pieces, which know nothing of a later `dataclasses.replace`."""

    built: Mapping[str, Any] = field(default_factory=dict, repr=False)  # its first fields

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.built:
            object.__setattr__(self, "built", hooks_of(self))

    @abstractmethod
    def rebuild(self, hparams: Mapping[str, float | Schedule]) -> Algorithm:
        """The algorithm that the same pieces make when some of `hparams` have these values."""

    def with_hparams(self, /, **values: float | Schedule) -> Algorithm:
        if {"hparams", "guarantee"}.intersection(self.replaced()):
            return super().with_hparams(**values)  # the pieces no longer describe these fields
        # The new pieces carry the values through a later `+`. The old hooks stay, since hooks read
        # the values from their context, and since the user may have replaced some.
        rebuilt = self.rebuild(check_changes(self.name, self.hparams, self.hparam_checks, values))
        pieces = {k: v for k, v in vars(rebuilt).items() if k not in self.built and k != "built"}
        changed: dict[str, Any] = {"hparams": rebuilt.hparams, "guarantee": rebuilt.guarantee}
        return replace(self, **pieces, **changed, built={**self.built, **changed})

    def replaced(self) -> list[str]:
        """The fields that are no longer as the pieces made them. A new name changes nothing."""
        return [k for k, v in self.built.items() if k != "name" and getattr(self, k) is not v]

    def check_addable(self) -> None:
        if names := ", ".join(self.replaced()):
            raise UsageError(
                f"Adding to {self.name} would undo its replaced {names}. Add first, and then "
                "replace."
            )
