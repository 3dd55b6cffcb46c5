"""jori beside datatrove, as whole processes on all cores with nothing cached: python -m benchmarks.against_datatrove

With --stock it also times datatrove with its own Korean analyser, which takes ten minutes more.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import SHARED, TEXT_ONLY, copies, run_jori, text_mb, timed, warm_up, work_folder
from jori.tasks.data.text.fasttext_file import MODEL_PATH

PEER = SHARED / "peers/datatrove_interleaved.py"


def peer_python(script: Path = PEER) -> str:
    """The peer's own environment, installed before anything is timed."""
    uv = [sys.executable, "-m", "uv"]
    subprocess.run([*uv, "sync", "--quiet", "--compile-bytecode", "--script", script], check=True)
    return subprocess.check_output([*uv, "python", "find", "--script", script], text=True).strip()


def main() -> None:
    work, python = work_folder(), peer_python()
    warm_up(work)
    source = copies(work, 40)
    size, seconds = text_mb(source), run_jori(source, work / "output", *TEXT_ONLY).seconds
    print("| | copies | MB of text | seconds | MB/s | jori's lead |\n|---|---|---|---|---|---|")
    print(f"| jori | 40 | {size:,.0f} | {seconds:.1f} | {size / seconds:.1f} | |")
    peers = [("datatrove with MeCab", 10, ["--mecab"]), ("stock datatrove", 1, [])]
    for name, count, flags in peers if "--stock" in sys.argv else peers[:1]:
        shutil.rmtree(work / "peer", ignore_errors=True)
        source = copies(work, count)
        if count == 1:
            source = _split(source, work / "one-copy-split")
        peer = timed(python, PEER, source, work / "peer", "--lid", MODEL_PATH, "--min-images", 0, *flags).seconds
        rate = text_mb(source) / peer
        print(f"| {name} | {count} | {rate * peer:,.0f} | {peer:.1f} | {rate:.3g} | {size / seconds / rate:.0f}x |")


def _split(source: Path, folder: Path) -> Path:
    """datatrove gives a file to one core, so a single copy is dealt into a file a core."""
    folder.mkdir(exist_ok=True)
    lines, cores = (source / "0000.jsonl").read_bytes().splitlines(keepends=True), os.cpu_count() or 1
    for core in range(cores):
        (folder / f"{core}.jsonl").write_bytes(b"".join(lines[core::cores]))
    return folder


if __name__ == "__main__":
    main()
