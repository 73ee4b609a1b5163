"""Finds a source's files, recognizes their format, and accounts for every other file there."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import wav
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import (
    LEAF_FOLDERS,
    SeveralFoldersError,
    Source,
    locate,
    open_bytes,
    reading,
    stem,
    suffix,
    walk,
)
from fedjax_sim.data.readers import copies, folders, idx, leaf_json
from fedjax_sim.data.tables import arrow, csv, hdf5, images, json_lines, npz, workbook

Recognizer = Callable[[Path], bool]
FOLDER_FORMATS = ("pictures", "recordings")  # a file for each example, in a folder for each class
_PICKLES = (".pkl", ".pck", ".pickle", ".pt")
_LEAF_STAGES = {*LEAF_FOLDERS, "raw", "raw_data", "intermediate", "meta"}
_OPENING_BYTES = 2**16


@dataclass(frozen=True)
class SourceFiles:
    """The files of a source.

    Attributes:
        format: "table", "hdf5", "json", "idx", "pictures", "recordings", or a data set's own.
        sources: The files, each with its split.
        notes: A note that names the files which are not read.
        folder_names: The name of the subfolder that each file is in, where there are several.
    """

    format: str
    sources: list[Source]
    notes: tuple[str, ...] = ()
    folder_names: Mapping[Path, str] = field(default_factory=dict)


def _ends_in(*suffixes: str) -> Recognizer:
    return lambda file: suffix(file) in suffixes


def _opening(file: Path) -> bytes:
    with reading(file), open_bytes(file) as stream:
        return stream.read(_OPENING_BYTES)


def _is_leaf_json(file: Path) -> bool:
    keys = rb'"(users|user_data|num_samples)"\s*:\s*[\[{]'
    return suffix(file) in leaf_json.SUFFIXES and bool(re.search(keys, _opening(file)))


def _is_newer_table(file: Path) -> bool:
    """Whether it is a workbook or an Arrow file, but not what Hugging Face caches beside those."""
    if suffix(file) in arrow.ARROW_SUFFIXES:
        return not re.fullmatch(r"cache-[0-9a-f]{16}\w*", stem(file))
    return suffix(file) in workbook.SUFFIXES


def _is_text_table(file: Path) -> bool:
    """Whether a file such as a.txt has rows of equal length, as prose has not."""
    if suffix(file) not in csv.TEXT_SUFFIXES or file.name.lower().startswith(("readme", "licen")):
        return False
    lines = [line for line in _opening(file).splitlines()[:100] if line.strip()]
    widths = [[line.count(mark) for line in lines] for mark in csv.DELIMITERS.encode()]
    widths.append([len(line.split()) - 1 if re.search(rb"\d", line) else 0 for line in lines])
    commonest = (Counter(filter(None, counts)).most_common(1) for counts in widths)
    return any(times > max(1, len(lines) / 2) for _, times in itertools.chain(*commonest))


_FIRST_CHOICES: dict[str, Recognizer] = {
    "idx": idx.is_idx,
    "hdf5": _ends_in(*hdf5.SUFFIXES),
    "table": _ends_in(*csv.SUFFIXES, *arrow.PARQUET_SUFFIXES, *npz.SUFFIXES),
    "json": _ends_in(*leaf_json.SUFFIXES),
}


def _first_choices(config: DataConfig) -> dict[str, Recognizer]:
    """JSON lines are a table only for text or recordings: beside other data they are logs."""
    if not config.reads_raw_column:
        return _FIRST_CHOICES
    is_table, is_lines = _FIRST_CHOICES["table"], _ends_in(*json_lines.SUFFIXES)
    return {**_FIRST_CHOICES, "table": lambda file: is_table(file) or is_lines(file)}


def find(path: Path, config: DataConfig, **own_formats: Recognizer) -> SourceFiles:
    """Finds the source's files at `path`, in a data set's `own_formats` or else a general one.

    Further data in the folder is refused, read or skipped, as `config.other_files` says.
    """
    formats = {**own_formats, **_first_choices(config)}
    if not path.is_dir():
        return SourceFiles(_format_of(path, formats), [Source(path, None)])
    files = walk(path)
    name, sources = _choose(path, files, formats)
    if config.data is None:  # a download, whose files are known
        return SourceFiles(name, sources)
    read = {(file.parent, stem(file), suffix(file)): file for file, _ in sources}

    def is_read(file: Path) -> bool:
        """A file that was unpacked beside its compressed copy is one file."""
        twin = read.get((file.parent, stem(file), suffix(file)))
        return twin is not None and (twin == file or copies.digest(twin) == copies.digest(file))

    unread = [file for file in files if not is_read(file)]
    if name not in own_formats and config.other_files != "skip":
        others = [file for file in unread if _is_further_data(file, name, path, config)]
        if others:
            sources = _with_others(sources, others, name, path, config)
            unread = [file for file in unread if file not in set(others)]
    named = [file for file, _ in sources] if name not in FOLDER_FORMATS else []
    names = folders.distinguishing_names(named, path)
    by_file = {file: own[0] for file, own in zip(named, names, strict=True) if own}
    is_divided = len(set(by_file.values())) > 1 and len(by_file) == len(named)
    unread = [file for file in unread if file.name not in arrow.HUGGING_FACE_FILES]
    if config.audio_column:  # the table names those that are read
        unread = [file for file in unread if suffix(file) not in wav.SUFFIXES]
    notes = (f"Not read: {_listed(unread, path)}.",) if unread else ()
    return SourceFiles(name, sources, notes, by_file if is_divided else {})


def _format_of(file: Path, formats: Mapping[str, Recognizer]) -> str:
    for name, is_one in formats.items():
        if is_one(file):
            return name
    if suffix(file) in (*csv.TEXT_SUFFIXES, *arrow.ARROW_SUFFIXES, *workbook.SUFFIXES, ""):
        return "table"
    if suffix(file) in json_lines.SUFFIXES:
        raise UsageError(
            f"JSON lines, as in {file}, are read as text. Name its key with --text_column, and for "
            "prompts that of the responses with --response_column. For WAV files give "
            "--audio_column."
        )
    raise _no_data(file, [file])


def _choose(
    root: Path, files: Sequence[Path], first_choices: Mapping[str, Recognizer]
) -> tuple[str, list[Source]]:
    """The format and the files of the data. Formats that often lie beside data come last."""
    first = dict(first_choices)
    json = {} if any(map(_is_leaf_json, files)) else {"json": first.pop("json")}
    kind, examples = _example_files(root, files)
    for formats in (first, {"table": _is_newer_table}):
        if found := _locate(root, files, formats):
            return found
    # A folder of pictures or recordings often has a list of its classes.
    text = {"table": _is_text_table} if len({file.parent for file in examples}) < 2 else {}
    if found := _locate(root, files, text):
        return found
    if examples:
        return kind, folders.with_parts(examples, root, by_name=False)
    if found := _locate(root, files, json):  # whose reader says what is wrong with it
        return found
    raise _no_data(root, files)


def _example_files(root: Path, files: Sequence[Path]) -> tuple[str, list[Path]]:
    """The pictures or the recordings, whichever are more."""
    found = {}
    for kind, suffixes in zip(FOLDER_FORMATS, (images.SUFFIXES, wav.SUFFIXES), strict=True):
        own = [file for file in files if suffix(file) in suffixes]
        found[kind] = [file for file in own if file.parent != root] or own  # as a preview is
    return max(found.items(), key=lambda item: len(item[1]))


def _locate(
    root: Path, files: Sequence[Path], formats: Mapping[str, Recognizer]
) -> tuple[str, list[Source]] | None:
    matches = {name: [file for file in files if is_one(file)] for name, is_one in formats.items()}
    if not (wanted := {file for matched in matches.values() for file in matched}):
        return None
    try:
        sources = locate(root, wanted.__contains__)
    except SeveralFoldersError:
        name = next(name for name, matched in matches.items() if matched)
        if name not in ("table", "hdf5", "json"):
            raise
        return name, folders.with_parts(_without_copies(matches[name]), root)
    for name, is_one in formats.items():
        if chosen := [source for source in sources if is_one(source.file)]:
            return name, chosen
    return None


def _without_copies(files: Sequence[Path]) -> list[Path]:
    return list({(file.parent, stem(file), suffix(file)): file for file in files}.values())


def _data_format(file: Path, config: DataConfig) -> str | None:
    if _is_newer_table(file) or _is_text_table(file):
        return "table"
    formats = {**_first_choices(config), "json": _is_leaf_json}
    return next((name for name, is_one in formats.items() if is_one(file)), None)


def _is_further_data(file: Path, name: str, root: Path, config: DataConfig) -> bool:
    """Whether an unread file may hold more examples of a source whose format is `name`."""
    if name in FOLDER_FORMATS or file.is_dir():
        return False
    # An export has its further test sets apart, and LEAF's scripts keep each earlier stage.
    apart = {"test_sets", *(_LEAF_STAGES if name == "json" else ())}
    if apart & set(file.relative_to(root).parts[:-1]):
        return False
    # A published set is often kept in several formats.
    return (found := _data_format(file, config)) == name or bool(
        found and config.dataset == "custom"
    )


def _with_others(
    sources: list[Source], others: list[Path], name: str, root: Path, config: DataConfig
) -> list[Source]:
    """Adds the files `others` if `config` asks for that. They could as well be a copy."""
    unlike = [file for file in others if _data_format(file, config) != name]
    if config.other_files != "read" or unlike:
        to_read = "" if unlike else "--other_files=read to read all as one table, or "
        raise UsageError(
            f"Beside {_listed([file for file, _ in sources], root, 3)}, the folder {root} has "
            f"further data: {_listed(unlike or others, root)}. Pass {to_read}--other_files=skip "
            "to leave that out."
        )
    return folders.with_parts([*(file for file, _ in sources), *_without_copies(others)], root)


def _listed(files: Sequence[Path], root: Path, most: int = 10) -> str:
    more = f" and {len(files) - most:,} more" if len(files) > most else ""
    return ", ".join(file.relative_to(root).as_posix() for file in files[:most]) + more


def _no_data(path: Path, files: Sequence[Path]) -> UsageError:
    pickled = any(suffix(file) in _PICKLES for file in files)
    return UsageError(
        f"Found no data at {path}. The formats are CSV, workbooks, Parquet, Arrow, .npz, LEAF's "
        "JSON, TFF's HDF5, IDX, and folders of pictures or of WAV files."
        + " Pickles are never opened: save .npz."
        * pickled
    )
