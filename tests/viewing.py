"""Outputs to look at, and the application of `jori view` as a test reaches it."""

import html
import re
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.helpers import EXAMPLE, TEXT_ONLY, article, curate, document, write_jsonl
from tests.make_released_outputs import curate_all
from tests.model_server import ModelServer
from tests.pictures import encoded, scene
from tests.plugin_runs import CAPTIONING, model, run_here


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


MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1><b>글</b>"
REPEATED = "구독과 좋아요를 눌러 주세요."


def write_posts(folder):
    """Post N has 3 + N % 6 paragraphs. The others are each rejected, or kept, for what their id says."""
    rows = [document(f"post-{n}", article(n, 3 + n % 6), ["wide.jpg"] * (n == 5)) for n in range(56)]
    rows += [
        document("repeats", "\n".join([article(100, 2), *[REPEATED] * 9, "맨 끝의 줄입니다."])),
        document("short", f"아주 짧은 {article(103, 1)}"),
        document("original", article(101, 8)),
        document("copy", article(101, 8) + " 덧붙인 말"),
        document(MARKUP, f"{article(102, 8)} {MARKUP}", **{MARKUP: MARKUP}),
    ]
    write_jsonl(folder / "a.jsonl", rows[:30])
    write_jsonl(folder / "b.jsonl", rows[30:])
    (folder / "wide.jpg").write_bytes(encoded(scene(0, (1600, 800)), "JPEG"))
    return folder


def make_outputs(folder):
    """`posts` has two versions, of which the current one wants more words."""
    posts = write_posts(folder / "in")
    for words in (50, 250):
        curate(posts, folder / "posts", TEXT_ONLY, f"quality.min_words={words}", "dedup.threshold=0.8")
    curate_all(folder)
    run_here("clean", EXAMPLE.parent / "captions.jsonl", folder / "clean")
    with ModelServer(lambda call: "A picture.") as server:
        run_here(
            "captioning", EXAMPLE.parent / "captions.jsonl", folder / "plugin", f"plugins={CAPTIONING}", *model(server)
        )


def crawl(client, per_kind=3):
    """Every kind of page and image that links lead to, by address: a few of each, and a record of each reason."""
    waiting, answers, kinds = ["/"], {"/": None}, Counter()
    for address in waiting:
        answers[address] = answer = client.get(address)
        if "html" not in answer.headers["Content-Type"]:
            continue
        for link in map(html.unescape, re.findall(r'(?:href|src|data-exact)="(/[^"#]*)', answer.text)):
            is_of_a_reason = "&reason=" in address and link.startswith("/record?id")
            kind = re.sub(r"(?<!table)=[^&]*|&.*|(?<=images/)\w+", "", link), is_of_a_reason and address
            is_funnel = address == "/" and "&reason=" in link
            if link not in answers and (is_funnel or kinds[kind] < (1 if is_of_a_reason else per_kind)):
                kinds[kind] += 1
                answers[link] = None
                waiting.append(link)
    return answers
