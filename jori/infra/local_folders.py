"""jori's folders on this machine, outside any OUTPUT: the user's cache and state, and temporary ones."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def cache_folder() -> Path:
    """For what can be made again."""
    return _user_folder("XDG_CACHE_HOME", ".cache")


def state_folder() -> Path:
    return _user_folder("XDG_STATE_HOME", ".local/state")


def _user_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default).absolute() / "jori"


@contextmanager
def private_folder(parent: str | None = None) -> Iterator[Path]:
    """A temporary folder that is removed, with every process that was started in it, however this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="jori", dir=parent)).resolve()
    # This file, run as a script, cleans up when its input closes: also after kill -9. Its own session misses Ctrl-C.
    with subprocess.Popen(
        [sys.executable, "-P", __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield folder


def _clean_up(folder: str) -> None:
    for _ in range(2):  # one may have been starting another
        for process in psutil.process_iter(["cwd"]):
            if process.info["cwd"] == folder:
                with suppress(psutil.Error):
                    process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and systemd send it to every process of a job
    sys.stdin.read()
    _clean_up(sys.argv[1])
