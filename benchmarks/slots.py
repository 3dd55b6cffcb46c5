"""How busy the pdf flow keeps a server of 32 slots at 2 s a reply: python -m benchmarks.slots"""

import io
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pypdfium2

from benchmarks.measuring import JORI, SHARED, timed, work_folder
from tests.model_server import Call, ModelServer
from tests.pdf_runs import script, servers
from tests.processes import set_flags

SLOTS = 32


def busy_share(calls: list[Call], slots: int) -> float:
    """From the first request until fewer than `slots` are left unanswered."""
    started, answered = np.array([(call.started, call.answered) for call in calls]).T
    begin, end = started.min(), np.sort(answered)[-slots]
    return float((answered.clip(begin, end) - started.clip(begin, end)).sum() / (slots * (end - begin)))


def different_copies(count: int) -> Path:
    """Each copy is cropped by another point or two, so that no page image and no reply repeats."""
    folder = work_folder() / f"pdf-{count}"
    if not folder.exists():
        folder.mkdir()
        for path, copy in itertools.product(sorted((SHARED / "data/pdf").glob("*.pdf")), range(count)):
            with pypdfium2.PdfDocument(path) as document:
                for page in document:
                    left, bottom, right, top = page.get_cropbox()
                    page.set_cropbox(left + copy % 10, bottom, right, top - copy // 10)
                document.save(file := io.BytesIO())
            (folder / f"{copy:03}-{path.name}").write_bytes(file.getvalue())
    return folder


def measure(source: Path, seconds: float) -> None:
    shutil.rmtree(output := work_folder() / "pdf-output", ignore_errors=True)
    with ModelServer(script(), slots=SLOTS, seconds=seconds, keep_bodies=False) as server:
        flags = set_flags(*servers(server), f"models.concurrency={SLOTS}")
        command = JORI, "run", "pdf", "--source", source, "--output", output, "--json", *flags
        timing, again = timed(*command), timed(*command)
    reading = [call for call in server.calls if call.schema in (None, "Metadata")]
    asking = [call for call in server.calls if call.schema not in (None, "Metadata")]
    gap = min(call.started for call in asking) - max(call.answered for call in reading)
    pages = next(stage["in"] for stage in json.loads(timing.stdout)["stages"] if stage["name"] == "pages")
    print(
        f"{pages:>6,} pages, {len(server.calls):>6,} calls at {seconds:g} s: {timing.seconds:6.1f} s, "
        f"busy {busy_share(reading, SLOTS):.1%} on Markdown and {busy_share(asking, SLOTS):.1%} on questions, "
        f"gap {gap:.2f} s, largest process {timing.largest_process_mb:.0f} MB, second run {again.seconds:.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    measure(SHARED / "data/pdf", 2)
    measure(different_copies(5), 2)
    for count in (5, 50):  # an instant server shows what two cores can feed, and the memory
        measure(different_copies(count), 0)
