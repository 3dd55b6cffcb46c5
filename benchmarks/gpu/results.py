"""Runs each part in a process of its own, and writes down its results as they come.

A part is a function that takes `tiny` and yields each result's name and its fields, one of which is `status`.
"""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

Findings = Iterator[tuple[str, dict[str, Any]]]
_MARK = "result: "  # tells a part's results from whatever its libraries print
# A machine without a network may not resolve its own name.
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


class Part(NamedTuple):
    name: str
    function: str  # module:name
    results: tuple[str, ...]


class Round(NamedTuple):
    """Parts that run at the same time."""

    parts: Sequence[Part]
    ends_at: float  # as a share of the time limit, so that what a round leaves over goes to the next


class Results:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file, self.began = folder, folder / "results.json", time.monotonic()
        self._results: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()
        self.has_failed = False

    def add(self, name: str, **fields: Any) -> None:
        with self._lock:
            self._results[name] = fields
            self.has_failed |= fields["status"] == "failed"
            self.file.with_suffix(".new").write_text(json.dumps(self._results, indent=2))
            self.file.with_suffix(".new").replace(self.file)
            details = [f"{key} {_shown(value)}" for key, value in fields.items() if key != "status"]
            print(f"[{time.monotonic() - self.began:3.0f} s] {name}:", ", ".join([fields["status"], *details]))
            sys.stdout.flush()

    def status(self, name: str) -> str:
        return self._results.get(name, {}).get("status", "")

    def figures(self, name: str) -> dict[str, Any]:
        """Empty unless it was measured."""
        return self._results[name] if self.status(name) == "measured" else {}


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def run_rounds(rounds: Sequence[Round], results: Results, seconds: float, tiny: bool) -> None:
    for parts, ends_at in rounds:
        processes = [_start(part, tiny, len(parts)) for part in parts]
        with ThreadPoolExecutor(len(parts)) as threads:
            try:
                readers = [threads.submit(_read, *pair, results) for pair in zip(parts, processes, strict=True)]
                for process in processes:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(max(results.began + ends_at * seconds - time.monotonic(), 0))
                late = [process.poll() is None for process in processes]
            finally:
                for process in processes:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # with the compiler's workers
        for part, process, reader, is_late in zip(parts, processes, readers, late, strict=True):
            last_line = reader.result()
            why = "it ran out of time" if is_late else f"it ended with {process.wait()}: {last_line}"
            for name in part.results:
                if not results.status(name):
                    results.add(name, status="not measured", why=why, log=f"{part.name}.log")
                    results.has_failed = True


def _start(part: Part, tiny: bool, together: int) -> subprocess.Popen[str]:
    cores = str(max(len(os.sched_getaffinity(0)) // together, 1))
    return subprocess.Popen(
        [sys.executable, "-u", "-m", __name__, part.function, *["--tiny"] * tiny],
        env=_ENVIRONMENT | {"TORCHINDUCTOR_COMPILE_THREADS": cores, "OMP_NUM_THREADS": cores} | os.environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def _read(part: Part, process: subprocess.Popen[str], results: Results) -> str:
    """Returns the last line that names an error, or else the last line."""
    last_line = last_error = ""
    assert process.stdout
    with process.stdout, (results.folder / f"{part.name}.log").open("w", buffering=1) as log:
        for line in process.stdout:
            log.write(line)
            if line.startswith(_MARK):
                name, fields = json.loads(line.removeprefix(_MARK))
                results.add(name, **fields)
            elif line.strip():
                last_line = line.strip()[:300]
                last_error = last_line if "Error" in line else last_error
    return last_error or last_line


if __name__ == "__main__":
    for finding in pkgutil.resolve_name(sys.argv[1])("--tiny" in sys.argv):
        print(f"\n{_MARK}{json.dumps(finding)}", flush=True)
