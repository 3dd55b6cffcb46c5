"""What the example plugins and the Python API cost, beside datatrove's filter: python -m benchmarks.plugins"""

import json
import shutil
import sys
from pathlib import Path

import jori
from benchmarks.against_datatrove import peer_python
from benchmarks.measuring import CHECKOUT, JORI, SHARED, TEXT_ONLY, copies, run_jori, timed, warm_up, work_folder
from benchmarks.slots import SLOTS, busy_share
from tests.model_server import ModelServer
from tests.processes import set_flags

URL_FILTER, CAPTIONING = (CHECKOUT / "examples/plugins" / name for name in ("url_filter.py", "captioning.py"))
# The same test as a second pass over the kept documents, with a task per file on every core.
_PEER = """
import os, re, sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.filters import LambdaFilter
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.writers import ParquetWriter

source, output, pattern = sys.argv[1:]
blocked = re.compile(pattern, re.IGNORECASE)

def adapter(self, row, path, number):
    text = "\\n\\n".join(filter(None, row["texts"]))
    return {"id": row["id"], "text": text, "metadata": {"url": row["url"] or ""}}

if __name__ == "__main__":
    keep = LambdaFilter(lambda document: not blocked.match(document.metadata["url"]))
    steps = [ParquetReader(source, adapter=adapter), keep, ParquetWriter(f"{output}/kept", compression="zstd")]
    LocalPipelineExecutor(steps, tasks=os.cpu_count(), logging_dir=f"{output}/logs", start_method="fork").run()
"""


def url_filter(work: Path) -> None:
    source, output = copies(work, 40), work / "output"
    plain = run_jori(source, output, *TEXT_ONLY)
    kept = jori.open(output)
    # Every fifth address, so that each file is written again.
    pattern = r".*[afkpuz05]/?$"
    plugin = work / "url_filter.py"
    plugin.write_text(URL_FILTER.read_text().replace("\n\n\n@jori", f"\nPATTERN = re.compile({pattern!r})\n\n\n@jori"))
    flags = *TEXT_ONLY, *set_flags(f"plugins={plugin}")
    added = run_jori(source, output, *flags, fresh=False)
    rows = kept.manifest.tables["kept"].rows
    print(f"The filter keeps {json.loads(added.stdout)['tables']['kept']['rows']:,} of {rows:,} documents.\n")

    (work / "peer.py").write_text(_PEER)
    shutil.rmtree(work / "peer", ignore_errors=True)
    timings = {
        "a first run without the filter": plain,
        "the same run again": run_jori(source, output, *flags, fresh=False),
        "adding the filter to that output": added,
        "datatrove's filter over the same kept documents": timed(
            peer_python(), work / "peer.py", Path(kept.files()[0]).parent, work / "peer", pattern
        ),
        "`jori tune` of its bound": timed(JORI, "tune", output, *set_flags("signals.blocked_url.max=1")),
        "a first run with the filter": run_jori(source, output, *flags),
    }
    for name, timing in timings.items():
        print(f"| {name} | {timing.seconds:.1f} | {timing.largest_process_mb:.0f} |", flush=True)


def _photos(work: Path, count: int) -> Path:
    """Bytes after a file's end give each another hash, so that no request repeats."""
    folder = work / f"photos-{count}"
    if not folder.exists():
        folder.mkdir()
        originals = [path.read_bytes() for path in sorted((SHARED / "data/multi_image").rglob("*.jpg"))]
        for number in range(count):
            (folder / f"{number}.jpg").write_bytes(originals[number % len(originals)] + str(number).encode())
    return folder


def captioning(work: Path, count: int, seconds: float) -> None:
    shutil.rmtree(output := work / "captions", ignore_errors=True)
    with ModelServer(
        lambda call: "A photo of something outdoors.", slots=SLOTS, seconds=seconds, keep_bodies=False
    ) as server:
        model = f"models.default.url={server.url}", "models.default.name=small", f"models.concurrency={SLOTS}"
        flags = set_flags(f"plugins={CAPTIONING}", *model)
        timing = timed(JORI, "run", "captioning", "--source", _photos(work, count), "--output", output, *flags)
    memory = timing.largest_process_mb
    busy = f", busy {busy_share(server.calls, SLOTS):.1%}" * bool(seconds)
    print(f"captioning {count:,} photos at {seconds:g} s: {timing.seconds:.1f} s{busy}, {memory:.0f} MB")


def python_api(work: Path) -> None:
    source, output = str(CHECKOUT / "examples/interleaved"), str(work / "output")
    print(f"the example by `jori run`: {run_jori(source, output).seconds:.2f} s")
    shutil.rmtree(output)
    for name, code in {
        "the example by `jori.run`": f"jori.run('interleaved', {source!r}, output={output!r})",
        "`import jori`": "",
        "`jori.open` and its table": f"jori.open({output!r}).table()",
    }.items():
        print(f"{name}: {timed(sys.executable, '-c', f'import jori; {code}').seconds:.2f} s")


if __name__ == "__main__":
    warm_up(folder := work_folder())
    python_api(folder)
    url_filter(folder)
    for photos, reply_seconds in ((2000, 1), (2000, 0), (20_000, 0)):
        captioning(folder, photos, reply_seconds)
