"""`fedjax-sim data prepare | stats | export`. None of them needs JAX."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedjax_sim.cli import flags
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import setting
from fedjax_sim.data import catalog
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.disk import cache_folder
from fedjax_sim.data.export import export
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.loading import load
from fedjax_sim.data.saved_partitions import save_partition
from fedjax_sim.data.stats import describe
from fedjax_sim.data.store import is_store, save_store
from fedjax_sim.records.writer import check_unused
from fedjax_sim.report.console import show_notes
from fedjax_sim.runs.settings.config import declared


@dataclass(frozen=True)
class Prepare:
    """Read or download a data set once, so that training opens it at once."""

    out: str | None = setting(None, "A new folder for the store, to give to --data later.")
    save_partition: str | None = setting(
        None, "A new JSON file for who holds which example, for --partition=file:PATH."
    )

    def execute(self, config: DataConfig) -> None:
        if self.out:
            check_unused(Path(self.out).expanduser())
        elif not (config.cache or self.save_partition):
            raise UsageError("With --nocache and no --out, nothing would be kept.")
        if self.save_partition and Path(self.save_partition).expanduser().exists():
            raise UsageError(f"{self.save_partition} exists already. Choose another file.")
        # One copy on disk is enough.
        data = _load(replace(config, cache=False) if self.out else config)
        print(_counts(data))
        if self.out:
            save_store(data, self.out)
            store = shlex.quote(self.out)
            task = f" --task={config.task}" if config.task else ""
            print(f"Train on it with --dataset={config.dataset} --data={store}{task}")
        elif (config.dataset == "synthetic" and config.data is None) or _is_prepared(config):
            print("This data needs no cache. Give --out to keep a copy.")
        elif any("not cached" in note for note in data.notes):
            raise UsageError("Nothing was kept. Give --out, or another folder in FEDJAX_SIM_CACHE.")
        elif config.cache:
            print(f"The same flags now find it in {cache_folder()}")
        if self.save_partition:
            save_partition(data, self.save_partition)
            print(f"Reuse its partition with --partition=file:{self.save_partition}")


@dataclass(frozen=True)
class Stats:
    """Print LEAF's table of client sizes, and draw those and the clients' label mix."""

    out: str | None = setting(None, "The picture's PNG file (default: DATASET_stats.png).")

    def execute(self, config: DataConfig) -> None:
        from fedjax_sim.report.population import check_replaceable, draw_population

        picture = Path(self.out or re.sub(r"\W", "_", config.dataset) + "_stats.png").expanduser()
        if picture.suffix.lower() != ".png":
            raise UsageError(f"--out must be a .png file, not {self.out}.")
        check_replaceable(picture)
        if _is_whole_leaf_set(config):
            # LEAF counts before it splits, and a split would drop the smallest clients.
            data = load(replace(config, split="1"))
            show_notes(note for note in data.notes if "comes split" not in note)
        else:
            data = _load(config)
        found = describe(data)
        edges, counts = found.histogram(config.dataset)
        lines = [
            f"DATASET: {config.dataset}",
            f"{found.num_clients} users",
            f"{found.num_examples} samples (total)",
            f"{found.mean:.2f} samples per user (mean)",
            f"num_samples (std): {found.std:.2f}",
            f"num_samples (std/mean): {found.std / found.mean:.2f}",
            f"num_samples (skewness): {found.skewness:.2f}",
            "\nnum_sam\tnum_users",
            *(f"{edge}\t{count}" for edge, count in zip(edges[:-1], counts, strict=False)),
            f"{edges[-1]}+\t{counts[-1]}",
        ]
        print(*lines, sep="\n")
        draw_population(picture, config.dataset, found.sizes, found.label_counts, data.label_names)
        print(f"\nThe picture is in {picture}")


@dataclass(frozen=True)
class Export:
    """Write a data set's splits as LEAF's JSON or as Parquet."""

    out: str | None = setting(None, "A new folder for the files.")
    format: str = setting("leaf", "leaf or parquet.")

    def execute(self, config: DataConfig) -> None:
        check_choice("--format", self.format, ("leaf", "parquet"))
        if not self.out:
            raise UsageError("data export needs --out, a new folder.")
        check_unused(Path(self.out).expanduser())
        data = _load(config)
        export(data, self.out, self.format)
        print(_counts(data), f"The files are in {self.out}", sep="\n")


_ACTIONS: dict[str, type[Prepare | Stats | Export]] = {
    "prepare": Prepare,
    "stats": Stats,
    "export": Export,
}


def run(arguments: Sequence[str]) -> None:
    if not arguments or flags.wants_help(arguments):
        print(f"Usage: fedjax-sim data {' | '.join(_ACTIONS)} [--flagfile=FILE] [flags]")
        for name, action in _ACTIONS.items():
            print("", flags.describe(name, declared(action), about=action.__doc__), sep="\n")
        print("", flags.describe("Data, as for train", declared(DataConfig)), sep="\n")
        return
    check_choice("data command", arguments[0], _ACTIONS)
    action = _ACTIONS[arguments[0]]
    given = flags.parse(arguments[1:], [*declared(action), *declared(DataConfig)])
    own = {one.name: given.pop(one.name) for one in declared(action) if one.name in given}
    action(**own).execute(DataConfig(**given))


def _load(config: DataConfig) -> FederatedData:
    data = load(config)
    show_notes(data.notes)
    return data


def _counts(data: FederatedData) -> str:
    parts = [f"{len(split):,} {name}" for name, split in data.splits.items()]
    held = "" if data.server_test is None else f"; {len(data.server_test['y']):,} on the server"
    return f"{data.num_clients:,} clients, {data.num_examples:,} examples: {', '.join(parts)}{held}"


def _is_prepared(config: DataConfig) -> bool:
    return config.data is not None and is_store(Path(config.data).expanduser())


def _is_whole_leaf_set(config: DataConfig) -> bool:
    """Whether this is one of LEAF's data sets, and no flag asks to arrange it."""
    asked = (config.split, config.split_by, config.split_gap, config.stratify, config.partition)
    of_leaf = catalog.lookup(config.dataset).small is not None
    return of_leaf and not any(asked) and not _is_prepared(config)
