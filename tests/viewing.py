"""The application of `jori view`, as a test reaches it."""

import re
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Server(NamedTuple):
    address: str  # with the token
    stop: Callable

    @property
    def root(self):
        return re.match(r"http://[^/]+", self.address)[0]

    @property
    def token(self):
        return self.address.partition("token=")[2]


@contextmanager
def command(*arguments):
    """Starts `jori view` or `jori review` on a free port. `stop` is Ctrl-C, and gives the status and the last words."""
    words = [Path(sys.executable).with_name("jori"), *map(str, arguments), "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:

        def stop():
            process.send_signal(signal.SIGINT)
            printed = process.communicate(timeout=60)[0]
            return process.returncode, printed

        try:
            yield Server(re.search(r"http://127\.0\.0\.1:\S+", process.stdout.readline())[0], stop)
        finally:
            process.kill()
