"""The names and module paths that the docs of release 0.1.0 show, and that release's flags."""

import pkgutil

import pytest

from tests.release.commands import listed_flags
from tests.release.expected import of_release


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_documented_name_resolves():
    assert [name for name in of_release("names") if not resolves(name)] == []


@pytest.mark.parametrize("subcommand", of_release("flags"))
def test_every_flag_is_still_listed(subcommand):
    assert set(of_release("flags")[subcommand]) - set(listed_flags(subcommand)) == set()
