"""How fast `jori view` answers on an output of a million rows: python -m benchmarks.view [ROWS]

The output is made by the interleaved flow from short made-up posts, and is kept for the next time.
"""

import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import orjson
import psutil

from benchmarks.measuring import JORI, TEXT_ONLY, peak_kib, run_jori, work_folder
from tests.helpers import sentence

_FILES = 20


def write_posts(folder: Path, rows: int) -> None:
    rng = random.Random(0)
    sentences = [sentence(rng) for _ in range(50_000)]
    folder.mkdir(exist_ok=True)
    for file in range(_FILES):
        posts = (
            {"id": f"blog-{file}/post-{number}", "text": " ".join(rng.choices(sentences, k=rng.randint(2, 7)))}
            for number in range(file, rows, _FILES)
        )
        (folder / f"{file:02}.jsonl").write_bytes(b"\n".join(map(orjson.dumps, posts)))


def main(rows: int = 1_000_000) -> None:
    source, output = (work_folder() / f"view-{name}-{rows}" for name in ("source", "output"))
    if not (output / "manifest.json").exists():
        write_posts(source, rows)
    print(f"The output was up to date after {run_jori(source, output, *TEXT_ONLY, fresh=False).seconds:.0f} s")
    last = f"blog-{(rows - 1) % _FILES}/post-{rows - 1}"
    steps = {
        "the first page": "",
        "the first page of records": "records",
        "a filter by reason": "records?reason=too_few_words",
        "a filter by two signals, sorted": "records?range=words:80:&range=stop_words::3&sort=-mean_word_length",
        "a filter whose rows lie far apart": "records?range=mean_word_length:1.9:1.902",
        "a late page": f"records?page={rows // 40}",
        "an id": f"records?q={last}",
        "a rejected record, reread from its source": None,
        "the thresholds": "thresholds",
        "a threshold's count": "thresholds/estimate?quality.min_words=70",
        "the first matches of a text": "records?q=강산+시장",
        "the exact count, with dedup": "thresholds/exact?quality.min_words=70",
    }
    with subprocess.Popen([JORI, "view", output, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())[0]
            client = httpx.Client(base_url=address.partition("?")[0], follow_redirects=True, timeout=600)
            process, pages = psutil.Process(server.pid), []
            print(f"{rows:,} rows; every answer is the first of its kind\n{'':44}{'wall':>8}{'CPU':>8}{'peak':>10}")
            for name, path in steps.items():
                path = re.findall(r'href="/(record\?[^"]+)"', pages[2])[-1] if path is None else path or address
                start, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
                pages.append(client.get(path).raise_for_status().text)
                seconds, cpu = time.perf_counter() - start, sum(process.cpu_times()[:2]) - cpu
                print(f"{name:44}{seconds:6.2f} s{cpu:6.2f} s{peak_kib(server.pid) * 1024 / 1e6:7.0f} MB", flush=True)
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
