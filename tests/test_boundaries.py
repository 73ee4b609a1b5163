"""What the package shows of itself, and what its modules show each other."""

import ast
import re
from pathlib import Path

import fedjax_sim as fs

ROOT = Path(__file__).parents[1]
DOCUMENTED = {"_replace", "_fields", "_asdict", "_make", "_exit"}  # of named tuples, and of os


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in DOCUMENTED


def foreign_members(source):
    """The private names that a module uses and does not define."""
    nodes, defined, used = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name) | ast.alias(name):
                used.add(name)
    return set(filter(is_private, used - defined))


def test_no_module_reads_anothers_private_members():
    assert foreign_members("from a import _b\nstate._stores\nself._own = x._own") == {
        "_b",
        "_stores",
    }
    found = {
        path.relative_to(ROOT).as_posix(): names
        for folder in ("fedjax_sim", "experiments", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
        if path.parent.name != "systems" and (names := foreign_members(path.read_bytes()))
    }
    assert found == {}


def test_every_public_name_loads_has_a_docstring_and_is_in_the_index():
    index = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in fs.__all__ if not getattr(fs, name).__doc__] == []
    assert set(re.findall(r"`fs\.(\w+)", index)) == set(fs.__all__)
