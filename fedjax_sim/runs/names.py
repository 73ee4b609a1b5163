"""Finds what a user names: an entry of a catalog, or "module:function"."""

import importlib
import re
from collections.abc import Mapping
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice


def names_code(text: str) -> bool:
    """Whether a setting has a "module:function" in it. A number after a colon is an argument."""
    return re.search(r":(?!\d+$)", text) is not None


def resolve(what: str, name: str, catalog: Mapping[str, Any]) -> Any:
    module, colon, attribute = name.partition(":")
    if not colon:
        check_choice(what, name, catalog)
        return catalog[name]
    if not all(part.isidentifier() for part in (*module.split("."), attribute)):
        raise UsageError(f"The {what} {name!r} should read module:function, as in mine:build.")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"Cannot load the {what} {name!r}: {error}.") from error
