"""A process for one job, which ends when its parent says so or dies. Both come about by its input closing."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jori.infra.signals import is_stop_deferred

_SECONDS_TO_STOP, _SECONDS_TO_CHECKPOINT = 10, 600


class RunProcess:
    def __init__(self, module: str, job: Mapping[str, Any]) -> None:
        # Files, since a full pipe would hold up one side or the other.
        self._said = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with tempfile.TemporaryFile("w+") as file:
            json.dump(job, file)
            file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(file.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._said,
                pass_fds=[file.fileno()],
                start_new_session=True,  # it misses Ctrl-C, and so is stopped only once
            )

    def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def wait(self) -> None:
        self._process.wait()

    def is_over(self) -> bool:
        return self._process.poll() is not None

    def finish(self) -> tuple[int, str]:
        """Its exit status, and what it printed on stdout."""
        self.stop()
        status = self._process.wait()
        with self._said:
            self._said.seek(0)
            return status, self._said.read().strip()


def take_job(descriptor: int) -> dict[str, Any]:
    """In the process itself."""
    threading.Thread(target=_end_with_input, daemon=True).start()
    with os.fdopen(descriptor) as file:
        return json.load(file)


def _end_with_input() -> None:
    with suppress(OSError):
        os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS_TO_CHECKPOINT
    while is_stop_deferred() and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(_SECONDS_TO_STOP)
    os.killpg(0, signal.SIGKILL)
