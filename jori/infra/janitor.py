"""A temporary folder that goes, with every process that was started in it, however this process ends."""

import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def private_folder(parent: str | None = None) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="jori", dir=parent)).resolve()
    # The janitor waits for its input to close, which kill -9 brings about too. In its own session it misses Ctrl-C.
    with subprocess.Popen(
        [sys.executable, "-P", __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield folder


def _clear(folder: str) -> None:
    for _ in range(2):  # one may have been starting another
        for process in psutil.process_iter(["cwd"]):
            if process.info["cwd"] == folder:
                with suppress(psutil.Error):
                    process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and systemd send it to every process of a job
    sys.stdin.read()
    _clear(sys.argv[1])
