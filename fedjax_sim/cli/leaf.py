"""`fedjax-sim leaf`: the flags of LEAF's preprocess.sh and main.py, as its users type them."""

import time
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from absl import flags
from absl.flags import argparse_flags

from fedjax_sim.cli.flags import wants_help
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import check_count
from fedjax_sim.report.console import show_notes
from fedjax_sim.runs.leaf import preprocess
from fedjax_sim.runs.leaf.config import PRESETS, TIMES, LeafConfig
from fedjax_sim.runs.leaf.preprocess import Recipe

_SPLITS = ("user", "sample")
_METAVARS = {int: "N", float: "F", str: "TEXT"}
_PRESET = ("num_rounds", "eval_every", "clients_per_round", "lr")  # -1 stands for the preset
# Flags that only qualify a stage, with the flag that runs it and the values for which they count.
_QUALIFIERS = {
    "iid_user_fraction": ("--iu", "-s iid", "sampling", ("iid",)),
    "sample_seed": ("--smplseed", "-s", "sampling", ("iid", "niid")),
    "train_fraction": ("--tf", "-t sample or -t user", "split_by", _SPLITS),
    "split_seed": ("--spltseed", "-t sample or -t user", "split_by", _SPLITS),
    "split_duplicates": ("--split-duplicates", "-t sample or -t user", "split_by", _SPLITS),
}


class _Parser(argparse_flags.ArgumentParser):
    """absl's argparse front end. Its own flags cannot have LEAF's optional values."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See fedjax-sim leaf --help.")


def run(arguments: Sequence[str]) -> None:
    if not arguments or wants_help(arguments):
        _parser().print_help()
        return
    given = parse(arguments)
    start = Path(given["data"]).expanduser() if "data" in given else None
    if start is not None and not start.exists():
        raise UsageError(f"--data: there is no file or folder {start}.")
    # preprocess.sh is run in the data set's folder, and is told no name.
    dataset = given.get("dataset") or preprocess.dataset_at(start or Path())
    if dataset is None:
        raise UsageError(f"Give -dataset, one of {', '.join(PRESETS)}.")
    recipe = _recipe(given)
    if dataset == "reddit" and not recipe.is_empty:
        raise UsageError("preprocess.sh does not apply to reddit, which LEAF publishes split.")
    own = _fields_of(LeafConfig, {**given, "dataset": dataset})
    if "model" not in own:
        if len(own) > 1:
            raise UsageError(f"Training needs -model: {' or '.join(PRESETS[dataset].models)}.")
        _preprocess(dataset, start, recipe, given)
        return
    if "verify" in given:
        raise UsageError("--verify only checks files. Leave -model out.")
    config = LeafConfig(**own)
    data = preprocess.read(dataset, start, recipe, given.get("vocabulary"))
    show_notes(data.notes)

    from fedjax_sim.runs.leaf.training import train  # late, because JAX takes seconds to start

    train(config, data, partial(print, flush=True))


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that are given, by the names of the fields of Recipe and LeafConfig."""
    try:
        found = vars(_parser().parse_args(arguments))
    except flags.Error as error:  # a --flagfile that cannot be read
        raise UsageError(str(error)) from None
    # Both scripts have a -t, and its value tells which is meant.
    for value in found.pop("t") or ():
        found["time" if value in TIMES else "split_by"] = value
    return {k: v for k, v in found.items() if v is not None and not (k in _PRESET and v == -1)}


def _parser() -> _Parser:
    parser = _Parser(
        prog="fedjax-sim leaf",
        usage="%(prog)s -dataset NAME [-model NAME] [flags]",
        description="With -model, this trains as main.py does, and any flags of preprocess.sh act "
        "in memory. Without it, this writes LEAF's folders as preprocess.sh does.",
        inherited_absl_flags=flags.FlagValues(),
        add_help=False,
    )
    add = parser.add_argument_group("data").add_argument
    add("-dataset", "--dataset", "--name", choices=PRESETS, metavar="NAME", help=", ".join(PRESETS))
    add("--data", help="A LEAF checkout, or the data set's folder in it [found from here].")
    add("--vocabulary", help="For sent140 and reddit, a text file of words [built from training].")

    add = parser.add_argument_group("main.py").add_argument
    add("-model", "--model", help="LEAF's name for the model, or module:function.")
    add(
        "-t",
        action="append",
        nargs="?",
        const="sample",
        choices=(*TIMES, *_SPLITS),
        help="The preset [large], or as in preprocess.sh, what to split by. Both may be given.",
    )
    for name, kind, purpose in (
        ("num-rounds", int, "Rounds to train [by preset]."),
        ("eval-every", int, "Rounds between evaluations [by preset]."),
        ("clients-per-round", int, "The size of a cohort [2]."),
        ("batch-size", int, "Examples in a batch [10]."),
        ("num-epochs", int, "Passes over a client's data in a round [1]."),
        ("minibatch", float, "Instead, take one step on this share of a client's data."),
        ("seed", int, "Draws the model and the batches. 0 has LEAF's own cohorts [0]."),
        ("metrics-name", str, "Names the files NAME_stat.csv and NAME_sys.csv [metrics]."),
        ("metrics-dir", str, "Their folder [metrics]."),
    ):
        add(*_spellings(name), type=kind, metavar=_METAVARS[kind], help=purpose)
    add("-lr", "--lr", type=float, help="The learning rate [0.0003; for celeba 0.1].")
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add(*_spellings("use-val-set"), **switch, help="Evaluate on val in place of test.")

    add = parser.add_argument_group("preprocess.sh").add_argument
    add(
        "-s",
        dest="sampling",
        nargs="?",
        const="niid",
        choices=("iid", "niid"),
        help="Keep whole users (niid), or deal samples to new ones (iid).",
    )
    add(
        "-k",
        dest="min_samples",
        nargs="?",
        const=10,
        type=int,
        metavar="N",
        help="Drop users with fewer samples.",
    )
    for name, dest, kind, purpose in (
        ("sf", "sample_fraction", float, "The share of each shard's samples to keep [0.1]."),
        ("iu", "iid_user_fraction", float, "IID users, as a share of each shard's users [0.01]."),
        ("tf", "train_fraction", float, "The share to train on [0.9]."),
        ("smplseed", "sample_seed", int, "The seed of the sampling; negative for the clock [0]."),
        ("spltseed", "split_seed", int, "The seed of the split; negative for the clock [0]."),
    ):
        # LEAF's Shakespeare README has -tf, which LEAF itself then ignores.
        names = (f"--{name}", "-tf") if name == "tf" else (f"--{name}",)
        add(*names, dest=dest, type=kind, metavar=_METAVARS[kind], help=purpose)
    add(
        *_spellings("split-duplicates"),
        **switch,
        help="Keep copies of a picture on both sides, as LEAF does.",
    )
    add("--nochecksum", **switch, help="Write no meta/dir-checksum.md5.")
    add("--verify", metavar="FILE", help="Only compare the JSON files with these checksums.")
    add("--raw", **switch, help="Has no effect: all_data is never rewritten.")
    return parser


def _spellings(name: str) -> list[str]:
    """LEAF's README and scripts have underscores, where its parser has hyphens."""
    return list(dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}")))


def _fields_of(group: type, given: dict[str, Any]) -> dict[str, Any]:
    return {one.name: given[one.name] for one in fields(group) if one.name in given}


def _recipe(given: dict[str, Any]) -> Recipe:
    own, notes = _fields_of(Recipe, given), []
    check_count("-k", own.get("min_samples"))
    if "sample_fraction" in own and "sampling" not in own:
        own["sampling"] = "niid"
        notes.append("--sf without -s is taken as -s niid. LEAF would not sample.")
    for name, (flag, needed, stage, values) in _QUALIFIERS.items():
        if name in own and own.get(stage) not in values:
            notes.append(f"{flag} has no effect without {needed}.")
        elif name.endswith("_seed") and own.get(name, 0) < 0:
            own[name] = int(time.time())
            notes.append(f"Using {flag} {own[name]}, from the clock.")
    show_notes(notes)
    return Recipe(**own)


def _preprocess(dataset: str, start: Path | None, recipe: Recipe, given: dict[str, Any]) -> None:
    if recipe.is_empty and "verify" not in given:
        raise UsageError("Give -model to train, or -s, -k or -t to preprocess.")
    folder = preprocess.find_folder(dataset, start)
    if folder is None:
        raise UsageError(
            f"Found no data/{dataset}/data with all_data from {start or 'here'}. Give LEAF's "
            "folder with --data, or add -model to train on data from its source."
        )
    if "verify" in given:
        preprocess.verify(folder, Path(given["verify"]).expanduser())
        print("The JSON files match the checksums.")
        return
    data, source, written = preprocess.preprocess(dataset, folder, recipe)
    show_notes(data.notes)
    places = " and ".join(map(str, written))
    counts = f"{data.num_clients:,} users with {data.num_examples:,} samples"
    print(f"Wrote {counts} from {source} to {places}")
    if "nochecksum" not in given:
        print(f"Wrote checksums to {preprocess.write_checksums(folder)}")
