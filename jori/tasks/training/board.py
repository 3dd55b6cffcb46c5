"""TensorBoard's event file, in either store."""

import io
import time
from collections.abc import Sequence
from contextlib import suppress

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from jori.infra import storage
from jori.infra.storage.local import append
from jori.tasks.training.job import StepRow

_SECONDS_PER_UPLOAD = 30


class Board:
    """Starts over from the checkpoint's rows, so that a step that is done again appears once."""

    def __init__(self, folder: str, earlier: Sequence[StepRow]) -> None:
        storage.delete_folder(folder)
        self._path = f"{folder}/events.out.tfevents.{time.time_ns()}.jori"
        self._content, self._stored, self._stored_at = io.BytesIO(), 0, 0.0
        self._write(Event(file_version="brain.Event:2"))
        self._write(Event(step=0, session_log=SessionLog(status=SessionLog.START)))  # a running viewer forgets the rest
        for row in earlier:
            self._write(_event(row))
        self._store()

    def add(self, row: StepRow) -> None:
        self._write(_event(row))
        if not storage.is_remote(self._path) or time.time() - self._stored_at > _SECONDS_PER_UPLOAD:
            self._store()

    def close(self) -> None:
        self._store()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(self._content).write(event.SerializeToString())

    def _store(self) -> None:
        self._stored_at = time.time()
        with suppress(OSError):  # curves are not worth stopping for, and the next time catches up
            if storage.is_remote(self._path):
                storage.write(self._path, self._content.getvalue())
            else:  # a viewer keeps the file open, and would miss one that replaced it
                append(self._path, bytes(self._content.getbuffer()[self._stored :]))
            self._stored = self._content.tell()


def _event(row: StepRow) -> Event:
    event = Event(step=row.step)
    for tag, value in row.model_dump(exclude={"step", "stage"}, exclude_none=True).items():
        event.summary.value.add(tag=tag, simple_value=value)
    return event
