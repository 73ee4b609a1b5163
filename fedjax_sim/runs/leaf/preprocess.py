"""A data set's folder in a LEAF checkout: finding it, reading it, and preprocessing in it."""

import codecs
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import ijson
import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.disk import staged
from fedjax_sim.data.federated import FederatedData, Split
from fedjax_sim.data.files import locate, open_bytes, open_text, reading, stem, suffix
from fedjax_sim.data.leaf_rules import leaf_preprocess
from fedjax_sim.data.loading import load_data
from fedjax_sim.data.readers import leaf_json
from fedjax_sim.runs.leaf.config import PRESETS

_STAGES = ("all_data", "sampled_data", "rem_user_data")  # before the split, in order
# The pixels that LEAF's models see, and so the ones that its learning rates suit.
_PIXELS = {"femnist": "unit", "celeba": "raw"}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The flags of preprocess.sh, by their names in `leaf_preprocess`. None skips a stage."""

    sampling: str | None = None
    sample_fraction: float = 0.1
    iid_user_fraction: float = 0.01
    min_samples: int | None = None
    split_by: str | None = None
    train_fraction: float = 0.9
    sample_seed: int = 0
    split_seed: int = 0
    split_duplicates: bool = False

    @property
    def is_empty(self) -> bool:
        return self.sampling is None and self.min_samples is None and self.split_by is None


class Written(NamedTuple):
    data: FederatedData
    source: Path
    folders: list[Path]


def find_folder(dataset: str, given: Path | None) -> Path | None:
    """The folder with all_data or train, within `given`, or else near the current folder."""
    own = f"{dataset}/data"
    beside = () if given else (f"../data/{own}", f"../{own}")
    for place in (f"data/{own}", own, *beside, "", "data"):
        folder = (given or Path()) / place
        has_files = any(_shards(folder / stage) for stage in ("train", *_STAGES))
        if has_files and dataset_at(folder) in (None, dataset):
            return folder
    return None


def dataset_at(folder: Path) -> str | None:
    """The data set that a folder belongs to, by the names that it has in a checkout."""
    folder = folder.resolve()
    name = (folder.parent if folder.name == "data" else folder).name
    return name if name in PRESETS else None


def read(dataset: str, given: Path | None, recipe: Recipe, vocabulary: str | None) -> FederatedData:
    """The data that main.py would train on after preprocess.sh had been run with `recipe`."""
    folder = find_folder(dataset, given)
    other = given and _own_part(dataset, given)
    settings: dict[str, Any] = {"pixel_scale": _PIXELS.get(dataset), "vocabulary": vocabulary}
    if not recipe.is_empty:
        if recipe.split_by is None:
            raise UsageError("Training needs a test set: add -t sample or -t user.")
        return _apply(dataset, _source(folder, recipe) if folder else other, recipe, settings)
    # Reddit is published split, so it can be fetched without a recipe.
    if folder is None and given is None and dataset != "reddit":
        raise UsageError(
            f"Found no data/{dataset}/data from here. Give LEAF's folder with --data, or add the "
            "flags of preprocess.sh, such as -s niid --sf 0.05 -t sample, to fetch the data."
        )
    if folder is None:
        data = load_data(dataset, other, **settings)
        counts = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
        note = f"Split as it came, or else by the defaults of {dataset}: {counts} examples."
        return replace(data, notes=(*data.notes, note))
    if not (_shards(folder / "train") and _shards(folder / "test")):
        raise UsageError(f"{folder} has no train and test files yet. Add -t sample to split it.")
    return load_data(dataset, folder, min_samples=0, **settings)


def preprocess(dataset: str, folder: Path, recipe: Recipe) -> Written:
    """Writes the folders of the recipe's last stage, and the seeds."""
    # A stage that is not written is refused too: meta/ may hold the only record of its seed.
    for stage, value in {
        "sampled_data": recipe.sampling,
        "rem_user_data": recipe.min_samples,
    }.items():
        if value is not None and _shards(folder / stage):
            raise UsageError(
                f"{folder / stage} exists already. Remove it, or leave out the flags that made it."
            )
    last = "sampled_data" if recipe.min_samples is None else "rem_user_data"
    targets = {"train": "train", "test": "test"} if recipe.split_by else {"train": last}
    source = _source(folder, recipe)
    with ExitStack() as stack:
        drafts = {split: stack.enter_context(staged(folder / to)) for split, to in targets.items()}
        data = _apply(dataset, source, recipe, {})
        for draft in drafts.values():
            draft.mkdir()
        _copy_examples(source, data, drafts, recipe)
    for stage, asked, seed in (
        ("sampling", recipe.sampling, recipe.sample_seed),
        ("split", recipe.split_by, recipe.split_seed),
    ):
        if asked:
            _write_meta(folder, f"{stage}_seed.txt", f"# The seed of the {stage}\n{seed}\n")
    return Written(data, source, [folder / name for name in targets.values()])


def write_checksums(folder: Path) -> Path:
    """Lists the MD5 of each JSON file in meta/dir-checksum.md5, as md5sum does."""
    lines = "".join(f"{digest}  data/{name}\n" for name, digest in _checksums(folder).items())
    return _write_meta(folder, "dir-checksum.md5", lines)


def verify(folder: Path, listing: Path) -> None:
    """Refuses a folder whose JSON files are not those in a list of checksums."""
    listed = {}
    with reading(listing, UnicodeError), open_text(listing) as lines:
        for number, line in enumerate(lines, 1):
            if entry := re.fullmatch(r"([0-9a-fA-F]{32})\s+\*?data/+(.+)", line.strip()):
                listed[entry[2]] = entry[1].lower()
            elif line.strip():
                raise UsageError(f"{listing}, line {number}: expected an MD5 and a path in data/.")
    found = _checksums(folder)
    if wrong := sorted({name for name, _ in listed.items() ^ found.items()}):
        more = f" and {len(wrong) - 5} more" if len(wrong) > 5 else ""
        raise UsageError(f"Not as in {listing}: {', '.join(wrong[:5])}{more}.")


def _own_part(dataset: str, given: Path) -> Path:
    """In a checkout, the data set's folder: a search of the whole could find another set."""
    for parent in (given / "data", given):
        if any((parent / name).is_dir() for name in PRESETS):
            return parent / dataset
    return given


def _shards(folder: Path) -> list[Path]:
    """The JSON files in a folder, in the order in which they are read."""
    if not any(folder.glob("*.json*")):
        return []
    return [file for file, _ in locate(folder, lambda file: suffix(file) in leaf_json.SUFFIXES)]


def _source(folder: Path, recipe: Recipe) -> Path:
    """As in LEAF, the first stage that runs reads the latest earlier one that has files."""
    earlier = _STAGES[: 1 if recipe.sampling else 2 if recipe.min_samples is not None else 3]
    for stage in reversed(earlier):
        if _shards(folder / stage):
            return folder / stage
    raise UsageError(
        f"-s, -k and -t start from all_data, and {folder} has none. Leave them out to train on "
        "its train and test files."
    )


def _apply(
    dataset: str, source: Path | None, recipe: Recipe, settings: Mapping[str, Any]
) -> FederatedData:
    rules: dict[str, Any] = asdict(recipe) | {"min_samples": recipe.min_samples or 0}
    return leaf_preprocess(dataset, source, **rules, **settings)


def _copy_examples(
    source: Path, data: FederatedData, folders: Mapping[str, Path], recipe: Recipe
) -> None:
    """Writes each split from the source's own JSON, shard by shard.

    An export would not do: it has tokens in place of tweets, and pixels in place of file names.
    """
    wanted = np.zeros(1 + max(np.max(_rows(s), initial=0) for s in data.splits.values()), bool)
    for split in data.splits.values():
        wanted[_rows(split)] = True
    first = 0
    for shard in _shards(source):
        examples, start = {}, first
        for own in _users(shard):
            for row in np.flatnonzero(wanted[first : first + len(own["y"])]).tolist():
                examples[first + row] = own["x"][row], own["y"][row]
            first += len(own["y"])
        for name, folder in folders.items():
            content = _shard(data, data.splits.get(name), range(start, first), examples)
            # Only `dumps` uses the encoder that is written in C.
            (folder / f"{stem(shard)}{_tags(recipe, name)}.json").write_text(json.dumps(content))


def _rows(split: Split) -> np.ndarray:
    assert split.source_rows is not None
    return split.source_rows


def _users(shard: Path) -> Iterator[dict[str, Any]]:
    with reading(shard), open_bytes(shard) as stream:
        if stream.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            stream.seek(0)
        yield from (own for _, own in ijson.kvitems(stream, "user_data", use_float=True))


def _shard(
    data: FederatedData, split: Split | None, within: range, examples: Mapping[int, Any]
) -> dict[str, Any]:
    """LEAF's object for the clients of a split whose examples lie `within` the source."""
    content: dict[str, Any] = defaultdict(list, users=[], num_samples=[])
    user_data = {}
    if split is not None:
        clients = np.flatnonzero(split.sizes)
        firsts = _rows(split)[split.offsets[clients]]
        for client in clients[(firsts >= within.start) & (firsts < within.stop)]:
            rows = _rows(split)[split.offsets[client] : split.offsets[client + 1]].tolist()
            x, y = zip(*(examples[row] for row in rows), strict=True)
            user_data[str(data.client_ids[client])] = {"x": x, "y": y}
            content["users"].append(str(data.client_ids[client]))
            content["num_samples"].append(len(y))
            if data.groups is not None:
                content["hierarchies"].append(str(data.groups[client]))
    return content | {"user_data": user_data}


def _tags(recipe: Recipe, split: str) -> str:
    """What LEAF adds to a file's name, in which 0.05 is 05 and 1.0 is 0."""
    iu, sf, tf = (
        str(fraction)[2:]
        for fraction in (recipe.iid_user_fraction, recipe.sample_fraction, recipe.train_fraction)
    )
    sampled = {"iid": f"_iid_{iu}_{sf}", "niid": f"_niid_{sf}", None: ""}[recipe.sampling]
    kept = "" if recipe.min_samples is None else f"_keep_{recipe.min_samples}"
    return sampled + kept + (f"_{split}_{tf}" if recipe.split_by else "")


def _checksums(folder: Path) -> dict[str, str]:
    digests = {}
    for file in sorted(folder.rglob("*.json")):
        with reading(file), open(file, "rb") as stream:
            digests[file.relative_to(folder).as_posix()] = hashlib.file_digest(stream, "md5")
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _write_meta(folder: Path, name: str, text: str) -> Path:
    """meta lies beside a folder named data, as in a checkout, and inside any other."""
    folder = Path(os.path.abspath(folder))
    path = (folder.parent if folder.name == "data" else folder) / "meta" / name
    try:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    return path
