"""Installing this package must leave PyTorch, pydantic and the like able to import."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def requirements(owner, declared, extras, seen):
    """Each (package, its requirement) that installing `declared` brings, however indirectly."""
    for one in map(Requirement, declared):
        if one.marker and not any(one.marker.evaluate({"extra": name}) for name in ("", *extras)):
            continue
        yield owner, one
        if (key := (canonicalize_name(one.name), frozenset(one.extras))) not in seen:
            seen.add(key)
            yield from requirements(one.name, metadata.requires(one.name) or (), one.extras, seen)


def test_no_dependency_holds_typing_extensions_back():
    limits = [
        (owner, one.specifier)
        for owner, one in requirements(PROJECT["name"], PROJECT["dependencies"], (), set())
        if canonicalize_name(one.name) == "typing-extensions"
    ]
    assert limits
    assert [(owner, str(allowed)) for owner, allowed in limits if "4.999" not in allowed] == []
