"""`fedjax-sim algorithms [NAME]`."""

import inspect
import textwrap
from collections.abc import Sequence

from fedjax_sim.algos.catalog import FAMILIES, METHODS, SYMBOLS, Method
from fedjax_sim.cli import flags
from fedjax_sim.core.errors import UsageError, check_choice

_WIDTH, _INDENT = 100, " " * 22


def run(arguments: Sequence[str]) -> None:
    if flags.wants_help(arguments):
        print("Usage: fedjax-sim algorithms [NAME]\n\nLists the methods, or explains one of them.")
    elif len(arguments) > 1:
        raise UsageError("Name one algorithm, or none to list them all.")
    elif arguments:
        check_choice("algorithm", arguments[0], METHODS)
        method = METHODS[arguments[0]]
        explanation = (inspect.getdoc(method.factory) or "").partition("\n>>>")[0].strip()
        print(_entry(method), explanation, sep="\n\n")
    else:
        for family, methods in FAMILIES.items():
            print(family, *map(_entry, methods), "", sep="\n")
        print(textwrap.fill(f"{SYMBOLS} `fedjax-sim algorithms NAME` explains a method.", _WIDTH))


def _entry(method: Method) -> str:
    state = {"the server": method.server, "a client": method.client}
    facts = [f"down: {method.down}", f"up: {method.up}"]
    facts += [f"state on {where}: {size}" for where, size in state.items() if size]
    lines = ["; ".join(facts), *filter(None, ["  ".join(method.hparams)])]
    more = (
        textwrap.fill(one, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
        for one in lines
    )
    return "\n".join([f"  {method.name:20}{method.purpose}", *more])
