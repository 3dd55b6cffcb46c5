"""Main-content extraction beside trafilatura and resiliparse: python -m benchmarks.extraction CHECKOUT ...

A checkout is one of scrapinghub/article-extraction-benchmark, opendatalab/magic-html or adbar/trafilatura. The peers
are no dependencies of jori: `pip install trafilatura resiliparse`. Speed is CPU time, from bytes to text.
"""

import gzip
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import mean

import trafilatura
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding

from jori.tasks.data.readers.html import read_html
from jori.tasks.data.readers.records import BadRow

WORDS = re.compile(r"\w+")
# Chinese and Japanese have no spaces, so a character counts as a word.
WORDS_OR_CHARACTERS = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")
Scorer = Callable[[list[str]], tuple[float, float]]


def by_jori(page: bytes) -> str:
    try:
        return "\n".join(block for block in read_html(page)[0] if isinstance(block, str))
    except BadRow:
        return ""


def by_trafilatura(page: bytes) -> str:
    return trafilatura.extract(page, include_comments=False) or ""


def by_resiliparse(page: bytes) -> str:
    return extract_plain_text(
        bytes_to_str(page, detect_encoding(page)),
        main_content=True,
        alt_texts=False,
        comments=False,
        list_bullets=False,
    )


def by_shingles(truths: list[str], pattern: re.Pattern[str]) -> Scorer:
    """Precision and recall of four-word shingles, each averaged over pages."""

    def shingles(text: str) -> Counter[tuple[str, ...]]:
        words = pattern.findall(text)
        return Counter(tuple(words[start : start + 4]) for start in range(max(len(words) - 3, bool(words))))

    def score(texts: list[str]) -> tuple[float, float]:
        pairs = [(shingles(truth), shingles(text)) for truth, text in zip(truths, texts, strict=True)]
        precision = mean((wanted & found).total() / found.total() for wanted, found in pairs if found)
        return precision, mean((wanted & found).total() / wanted.total() for wanted, found in pairs if wanted)

    return score


def by_snippets(labels: list[dict]) -> Scorer:
    """Each page lists a few snippets that must be there, and a few that must not."""

    def count(texts: list[str], kind: str) -> int:
        pairs = zip(labels, (" ".join(text.split()) for text in texts), strict=True)
        return sum(" ".join(snippet.split()) in text for label, text in pairs for snippet in label[kind])

    def score(texts: list[str]) -> tuple[float, float]:
        right, wrong = count(texts, "with"), count(texts, "without")
        return right / (right + wrong), right / sum(len(label["with"]) for label in labels)

    return score


def load(checkout: Path) -> tuple[list[bytes], Scorer]:
    if (path := checkout / "ground-truth.json").exists():
        truths = json.loads(path.read_text())
        pages = [gzip.decompress((checkout / f"html/{name}.html.gz").read_bytes()) for name in truths]
        return pages, by_shingles([truth["articleBody"] for truth in truths.values()], WORDS)
    if (path := checkout / "benchmark/data/article/base.json").exists():
        truths = json.loads(path.read_text())
        pages = [(path.parent / f"htmls/{name}.html").read_bytes() for name in truths]
        return pages, by_shingles([truth["content"] for truth in truths.values()], WORDS_OR_CHARACTERS)
    files = {path.name: path for folder in ("cache", "eval") for path in (checkout / "tests" / folder).iterdir()}
    labels = [
        label for label in json.loads((checkout / "tests/evaldata.json").read_text()).values() if label["file"] in files
    ]
    return [files[label["file"]].read_bytes() for label in labels], by_snippets(labels)


def main() -> None:
    print("| set | pages | extractor | F1 | precision | recall | pages per second |\n" + "|---" * 7 + "|")
    for checkout in map(Path, sys.argv[1:]):
        pages, score = load(checkout)
        for extract in (by_jori, by_trafilatura, by_resiliparse):
            extract(pages[0])  # loads the kernels
            start = time.process_time()
            texts = [extract(page) for page in pages]
            rate = len(pages) / (time.process_time() - start)
            precision, recall = score(texts)
            figures = (
                f"{2 * precision * recall / (precision + recall):.3f} | {precision:.3f} | {recall:.3f} | {rate:,.0f}"
            )
            print(
                f"| {checkout.name} | {len(pages)} | {extract.__name__.removeprefix('by_')} | {figures} |", flush=True
            )


if __name__ == "__main__":
    main()
