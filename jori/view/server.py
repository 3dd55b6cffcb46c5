"""`jori view` and `jori review`: the application on a loopback port, until Ctrl-C."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from jori.infra.plurals import count_of
from jori.infra.web_server import listen, serving, url_of
from jori.tasks.recipes.benchmark.reviews import read_reviews, reviewer_name, standing
from jori.view.app import make_app
from jori.view.review import Benchmark, load_benchmark


@contextmanager
def viewing(
    output: str, port: int = 0, benchmark: Benchmark | None = None, reviewer: str | None = None
) -> Iterator[str]:
    """Gives the address to open, which holds the token."""
    token = secrets.token_urlsafe(24)
    with listen("127.0.0.1", port) as listener, serving(make_app(output, token, benchmark, reviewer), listener):
        yield f"{url_of(listener)}/{'review/' if benchmark else ''}?token={token}"


def serve_output(output: str, port: int) -> None:
    with viewing(output, port) as address:
        _wait(f"View {output} at {address}")


def serve_reviews(output: str, port: int, reviewer: str | None) -> None:
    """Says at the end how the items stand."""
    reviewer = None if reviewer is None else reviewer_name(reviewer)
    benchmark = load_benchmark(output)
    read_reviews(output)  # so that a damaged file is reported before anyone starts
    with viewing(output, port, benchmark, reviewer) as address:
        _wait(f"Review {count_of(len(benchmark.items), 'items')} at {address}")
    reviews = read_reviews(output)
    counts = Counter(standing(reviews.get(key, ())) for key in benchmark.items)
    print(f"\n{counts['accepted']:,} accepted, {counts['rejected']:,} rejected, {counts['pending']:,} pending.")
    print("Run the benchmark flow again to put the accepted items in `kept`.", flush=True)


def _wait(greeting: str) -> None:
    with suppress(KeyboardInterrupt):
        print(f"{greeting} (Ctrl-C stops)", flush=True)
        while True:
            time.sleep(3600)
