"""Clear errors for the two usual slips in a hook: its arguments, and a hyperparameter's name."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

import jax

from fedjax_sim.core.errors import UsageError


def check_hooks(owner: str, hooks: Any, arguments: Mapping[str, str]) -> None:
    """Refuses a hook that cannot be called with its arguments.

    Args:
        owner: Names the hooks' owner in the message.
        hooks: Has each hook as an attribute, which may be None.
        arguments: By a hook's name, the names of its arguments with commas.
    """
    for name, listed in arguments.items():
        if (hook := getattr(hooks, name)) is None:
            continue
        try:
            inspect.signature(hook, follow_wrapped=False).bind(*listed.split(","))
        except TypeError as error:
            raise UsageError(
                f"The hook {name} of {owner} must be a function of ({listed}): {error}."
            ) from None
        except ValueError:
            pass  # a compiled function has no signature


class UndeclaredHyperparameterError(UsageError, KeyError):
    """A hook has read a name that its context's `hparams` lack."""

    __str__ = UsageError.__str__


@jax.tree_util.register_pytree_node_class
class Hparams(dict[str, jax.Array]):
    """A round's traced numbers by name."""

    def __missing__(self, name: str) -> NoReturn:
        raise UndeclaredHyperparameterError(
            f"A hook reads hparams[{name!r}], which is neither among its method's hparams nor a "
            f"training setting that is on. There are: {', '.join(self)}."
        )

    def tree_flatten(self) -> tuple[list[jax.Array], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: list[jax.Array]) -> "Hparams":
        return cls(zip(names, values, strict=True))
