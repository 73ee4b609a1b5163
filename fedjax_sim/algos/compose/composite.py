"""The base of algorithms that are built from pieces (parts or stages), and rebuilt by `+`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import check_changes
from fedjax_sim.core.schedules import Schedule


def fields_of(algorithm: Algorithm) -> dict[str, Any]:
    """The fields of `algorithm` that a plain Algorithm has, by name."""
    return {one.name: getattr(algorithm, one.name) for one in fields(Algorithm)}


@dataclass(frozen=True, kw_only=True, eq=False)
class Composite(Algorithm, ABC):
    """An algorithm that keeps the pieces from which it was built.

    `dataclasses.replace` changes a field and not the pieces, so rebuilding would undo the change.
    `built` holds the fields as the pieces made them, which lets `+` detect that case and refuse.
    """

    built: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.built:
            object.__setattr__(self, "built", fields_of(self))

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
        """The fields that are no longer as the pieces made them. The name does not count."""
        return [k for k, v in self.built.items() if k != "name" and getattr(self, k) is not v]

    def check_addable(self) -> None:
        """Refuses an addition that would undo a replaced field."""
        if names := ", ".join(self.replaced()):
            raise UsageError(
                f"Adding to {self.name} would undo its replaced {names}. Add first, and then "
                "replace."
            )
