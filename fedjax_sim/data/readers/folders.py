"""Reads clients, classes and splits from subfolders' names."""

from collections.abc import Sequence
from pathlib import Path

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import Source, folder_part, name_part
from fedjax_sim.data.parts import TRAIN


def part_by_folder(file: Path, root: Path) -> int | None:
    """The split that the innermost folder such as train or test between `root` and `file` names."""
    parts = (folder_part(name) for name in reversed(_between(root, file)))
    return next((part for part in parts if part is not None), None)


def with_parts(files: Sequence[Path], root: Path, by_name: bool = True) -> list[Source]:
    """Gives each file the split that its folders, or else its own name, tell. Training is first."""
    parts = [part_by_folder(file, root) for file in files]
    if by_name:
        parts = [name_part(f) if p is None else p for f, p in zip(files, parts, strict=True)]
    if not set(parts) - {None, TRAIN} or len(set(parts)) == 1:
        return [Source(file, None) for file in files]
    if None in parts:
        named = next(file for file, part in zip(files, parts, strict=True) if part)
        raise UsageError(
            f"{named} is named for a split, and {files[parts.index(None)]} is not. Put each file "
            "in a folder named train, val or test."
        )
    return sorted(map(Source, files, parts), key=lambda source: source.part or 0)


def distinguishing_names(files: Sequence[Path], root: Path) -> list[tuple[str, ...]]:
    """The names of each file's folders below `root`, without those of splits.

    A level is left out if all files of that depth share it, as they do `images` in cat/images and
    dog/images. Where they share every level, the innermost stays.
    """
    paths = [_between(root, file) for file in files]
    # Arrow and Spark name the folders of a partitioned table COLUMN=VALUE.
    names = {
        path: tuple(name.split("=")[-1] or name for name in path if folder_part(name) is None)
        for path in dict.fromkeys(paths)
    }
    levels = {}
    for depth in {len(own) for own in names.values()}:
        columns = zip(*(own for own in names.values() if len(own) == depth), strict=True)
        varying = [level for level, column in enumerate(columns) if len(set(column)) > 1]
        levels[depth] = varying or list(range(depth))[-1:]
    kept = {path: tuple(own[level] for level in levels[len(own)]) for path, own in names.items()}
    return [kept[path] for path in paths]


def _between(root: Path, file: Path) -> tuple[str, ...]:
    return file.parts[len(root.parts) : -1]
