"""Times whole processes, and watches their memory."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CHECKOUT = Path(__file__).resolve().parents[1]
SHARED = CHECKOUT.parent / "shared"
JORI = Path(sys.executable).with_name("jori")
TEXT_ONLY = ("--set", "images.min_images=0")


class Timing(NamedTuple):
    seconds: float
    largest_process_mb: float
    stdout: str


def timed(*command: object, status: int = 0) -> Timing:
    peak = 0
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                family = [process, *psutil.Process(process.pid).children(recursive=True)]
                peak = max(peak, *(peak_kib(member.pid) for member in family))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - start
        stdout.seek(0), stderr.seek(0)
        if process.returncode != status:
            raise SystemExit(f"{command} ended with {process.returncode}:\n{stderr.read()[-3000:]}")
        return Timing(seconds, peak * 1024 / 1e6, stdout.read())


def peak_kib(pid: int) -> int:
    """The kernel's own high-water mark, so no peak between two looks is missed."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("VmHWM")), 0)


def run_jori(source: object, output: object, *flags: str, fresh: bool = True) -> Timing:
    if fresh:
        shutil.rmtree(str(output), ignore_errors=True)
    return timed(JORI, "run", "interleaved", "--source", source, "--output", output, "--json", *flags)


def warm_up(work: Path) -> None:
    """The first run after an install compiles the kernels."""
    run_jori(CHECKOUT / "examples/interleaved", work / "output")


def copies(work: Path, count: int) -> Path:
    folder = work / f"copies-{count}"
    if not folder.exists():
        command = [sys.executable, SHARED / "peers/scale_corpus.py", SHARED / "data/interleaved", folder, str(count)]
        subprocess.run(command, check=True)
    return folder


def text_mb(folder: Path) -> float:
    lines = (line for shard in folder.glob("*.jsonl") for line in shard.read_bytes().splitlines())
    return sum(len(text.encode()) for line in lines for text in json.loads(line)["texts"] if text) / 1e6


def work_folder() -> Path:
    """Generated inputs are kept here between runs."""
    folder = Path(tempfile.gettempdir()) / "jori-benchmarks"
    folder.mkdir(exist_ok=True)
    return folder
