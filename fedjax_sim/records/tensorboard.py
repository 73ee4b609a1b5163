"""The rows of rounds.csv as TensorBoard's scalars."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class ScalarLog:
    """A new TensorBoard event file, which replaces all event files in `folder`.

    Earlier files may hold rounds that are about to be run again, or lack rounds that were saved.
    """

    def __init__(self, folder: Path) -> None:
        # Only the file format is tensorboardX's. Its SummaryWriter would write in a thread, where
        # a full disk goes unnoticed.
        from tensorboardX.event_file_writer import EventsWriter

        folder.mkdir(exist_ok=True)
        for path in folder.glob("events.out.tfevents.*"):
            path.unlink()
        self._file = EventsWriter(str(folder.resolve() / "events"))

    def add(self, row: Mapping[str, Any]) -> None:
        """Logs a row's finite numbers, which may be cells of text, at the step of its round."""
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=int(row["round"]))
        for name, value in row.items():
            if name != "round" and value not in ("", None) and math.isfinite(float(value)):
                event.summary.value.add(tag=name, simple_value=float(value))
        self._file.write_event(event)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()
