"""Writes a run's report in a second process, which loads matplotlib while the run trains."""

import gc
import io
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def report_process() -> Iterator[Callable[[Path], object]]:
    """Starts the process, and gives the function that has it write a folder's report.

    The process ends with this one, even after a kill, since its input then closes.
    """
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet) as process:
        try:
            yield lambda folder: process.communicate(os.fsencode(folder.absolute()))
        finally:
            process.kill()


def _serve() -> None:
    from fedjax_sim.records import files
    from fedjax_sim.report import style
    from fedjax_sim.report.report import Report

    with style.styled():  # a first figure loads the fonts and the SVG writer
        style.panels(1)[0].savefig(io.BytesIO(), format="svg")
    if folder := os.fsdecode(sys.stdin.buffer.read()):
        Report(folder).write(Path(folder, files.REPORT))


if __name__ == "__main__":
    gc.disable()  # the process makes one page
    _serve()
    os._exit(0)  # so that the run does not wait for matplotlib's objects to be freed
