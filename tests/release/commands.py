"""Runs `fedjax-sim` command lines in this process, and reads the flags from their help."""

import contextlib
import io
import re
import runpy
import shlex
import sys
from unittest import mock

# An entry of a help text starts with the spellings of one flag, as in "-lr LR, --lr LR".
ENTRY = re.compile(r"^  (?:-[\w-]+(?: \S+)?, )*-[\w-]+", re.MULTILINE)


def command(line):
    """Runs a command line as `python -m fedjax_sim` does, and returns its standard output."""
    with (
        mock.patch.object(sys, "argv", shlex.split(line)),
        mock.patch.object(sys, "path", list(sys.path)),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_module("fedjax_sim", run_name="__main__")
        except SystemExit as ended:
            assert not ended.code, f"{line} ended with status {ended.code}"
    return output.getvalue()


def listed_flags(subcommand):
    """The flags that have an entry in a subcommand's help, in all their spellings."""
    entries = ENTRY.findall(command(f"fedjax-sim {subcommand} --help"))
    return sorted({word for entry in entries for word in re.findall(r" (-[\w-]+)", entry)})
