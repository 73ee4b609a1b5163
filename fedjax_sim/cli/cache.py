"""`fedjax-sim cache list | clear`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, fields

from fedjax_sim.cli import flags
from fedjax_sim.core.errors import check_choice
from fedjax_sim.core.settings import setting
from fedjax_sim.data import cache
from fedjax_sim.data.disk import cache_folder

_COPIES = (cache.STORES, cache.UNPACKED)


@dataclass(frozen=True)
class List:
    """Show each entry's size, last use and source."""

    def execute(self) -> None:
        copies, compiled = cache.entries(*_COPIES), cache_folder() / cache.COMPILED
        others = cache.entries(cache.DOWNLOADS)
        others += [cache.measure(compiled)] if compiled.exists() else []
        for entry in (*reversed(copies), *others):
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
            source = f"  from {', '.join(entry.sources)}" if entry.sources else ""
            print(f"{_size(entry.size):>12}  {used}  {_name(entry)}{source}")
        print(
            f"{cache_folder()} holds {_size(sum(one.size for one in (*copies, *others)))}. Stores "
            f"and unpacked archives take {_size(sum(one.size for one in copies))} of at most "
            f"{_size(cache.most_bytes())}."
        )


@dataclass(frozen=True)
class Clear:
    """Remove stores, unpacked archives and compiled programs, which are made again when needed."""

    downloads: bool = setting(False, "Remove the downloaded data sets too.")

    def execute(self) -> None:
        kinds = [*_COPIES, cache.VERIFIED, cache.COMPILED, *[cache.DOWNLOADS] * self.downloads]
        freed = 0
        for kind in kinds:
            cache.sweep_up(kind)
        for entry in cache.entries(*kinds):
            if cache.remove(entry.path):
                freed += entry.size
            else:
                print(f"{_name(entry)} stays: it is in use, or cannot be removed.")
        print(f"Removed {_size(freed)} from {cache_folder()}.")


_ACTIONS: dict[str, type[List | Clear]] = {"list": List, "clear": Clear}


def run(arguments: Sequence[str]) -> None:
    if flags.wants_help(arguments):
        print(f"Usage: fedjax-sim cache {' | '.join(_ACTIONS)} [flags]")
        for name, action in _ACTIONS.items():
            print("", flags.describe(name, fields(action), about=action.__doc__), sep="\n")
        return
    name, *rest = arguments or ["list"]
    check_choice("cache command", name, _ACTIONS)
    _ACTIONS[name](**flags.parse(rest, fields(_ACTIONS[name]))).execute()


def _name(entry: cache.Entry) -> str:
    return str(entry.path.relative_to(cache_folder()))


def _size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"
