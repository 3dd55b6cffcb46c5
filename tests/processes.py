"""`jori run` as a process of its own."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

JORI = [Path(sys.executable).with_name("jori")]


def start(source, output, *flags, flow="interleaved", command=JORI, **options):
    return spawn([*command, "run", flow, "--source", source, "--output", output, "--json", *flags], **options)


def spawn(command, cwd=None, stderr=subprocess.PIPE, **environment):
    """The process, and a function that lists all that it started, wherever their parents have gone."""
    mark = uuid.uuid4().hex
    process = subprocess.Popen(
        command,
        env=os.environ | environment | {"JORI_TEST_RUN": mark, "SPT_NOENV": "1"},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        start_new_session=True,
    )

    def family():
        found = []
        for other in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                if other.environ().get("JORI_TEST_RUN") == mark or os.getsid(other.pid) == process.pid:
                    found += [other] * (other.status() != psutil.STATUS_ZOMBIE)
        return found

    return process, family


def finish(process):
    stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def set_flags(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]
