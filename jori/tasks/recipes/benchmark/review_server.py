"""The local server behind `jori review`."""

import asyncio
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ConfigDict, ValidationError

from jori.infra import storage, versions
from jori.infra.errors import RunError, UserError, describe
from jori.infra.hashing import fingerprint
from jori.infra.web_server import listen, url_of
from jori.tasks.data.images.load import clean_image
from jori.tasks.data.readers.parquet import open_parquet
from jori.tasks.recipes.benchmark.reviews import (
    Review,
    read_reviews,
    reviewer_name,
    save_review,
    standing,
    withdraw_review,
)

_STATIC_FILES = {
    "/": ("review.html", "text/html"),
    "/review.css": ("review.css", "text/css"),
    "/review.js": ("review.js", "text/javascript"),
    "/review_pages.js": ("review_pages.js", "text/javascript"),
}
# Any port, since an SSH tunnel may listen on another.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_SAFETY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_SHOWN_COLUMNS = ["document", "type", "question", "answer", "evidence_pages"]
_ROWS_PER_BATCH = 256  # each row lists every page of its document


class _Benchmark(NamedTuple):
    output: str
    items: dict[str, dict[str, Any]]  # by review key, in the table's order
    page_sets: dict[str, dict[int, str]]  # a document's image of each page, by an item's `page_set`


class _Submitted(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    reviewer: str
    accepted: bool | None  # null withdraws
    note: str = ""


_BENCHMARK = web.AppKey("benchmark", _Benchmark)
_GIVEN_REVIEWER = web.AppKey[str | None]("given_reviewer")


def serve_reviews(output: str, port: int, reviewer: str | None) -> None:
    """Serve until Ctrl-C, and then say how the items stand."""
    reviewer = None if reviewer is None else reviewer_name(reviewer)
    benchmark = _load_benchmark(output)
    read_reviews(output)  # so that a damaged file is reported before anyone starts
    with listen("127.0.0.1", port) as listener:
        address = f"{url_of(listener)}/"
        greeting = f"Review {len(benchmark.items):,} items at {address} (Ctrl-C stops)"
        app = _make_app(benchmark, reviewer)
        web.run_app(app, sock=listener, shutdown_timeout=5, print=lambda _: print(greeting, flush=True))
    reviews = read_reviews(output)
    counts = Counter(standing(reviews.get(key, ())) for key in benchmark.items)
    print(f"\n{counts['accepted']:,} accepted, {counts['rejected']:,} rejected, {counts['pending']:,} pending.")
    print("Run the benchmark flow again to put the accepted items in `kept`.", flush=True)


def _load_benchmark(output: str) -> _Benchmark:
    manifest = versions.current(output)
    if manifest.flow != "benchmark":
        raise UserError(f"{output} is an output of the {manifest.flow} flow. Only a benchmark has items to review.")
    benchmark = _Benchmark(output, {}, {})
    page_set_of: dict[str, str] = {}
    columns = ["review_key", "images", "image_pages", *_SHOWN_COLUMNS]
    for name in manifest.tables["items"].files:
        file = storage.stat(f"{output}/{name}")
        if file is None:
            raise UserError(f"{output}/{name} is missing. Run the benchmark flow again to restore it.")
        with open_parquet(file) as parquet:
            for batch in parquet.iter_batches(_ROWS_PER_BATCH, columns=columns):
                _add_items(benchmark, page_set_of, batch)
    if not benchmark.items:
        raise UserError(f"{output} has no items to review. Its report says why: {output}/{manifest.report}")
    return benchmark


def _add_items(benchmark: _Benchmark, page_set_of: dict[str, str], batch: pa.RecordBatch) -> None:
    for row, item in enumerate(batch.select(_SHOWN_COLUMNS).to_pylist()):
        document = item["document"]
        if document not in page_set_of:
            pages = list(zip(batch["image_pages"][row].as_py(), batch["images"][row].as_py(), strict=True))
            # Named by content, so that a browser's cache never shows the pages of another benchmark.
            page_set_of[document] = fingerprint(benchmark.output, pages)
            benchmark.page_sets[page_set_of[document]] = dict(pages)
        benchmark.items[batch["review_key"][row].as_py()] = item | {"page_set": page_set_of[document]}


def _make_app(benchmark: _Benchmark, reviewer: str | None) -> web.Application:
    app = web.Application(middlewares=[_refuse_other_sites, _explain_failures])
    app[_BENCHMARK], app[_GIVEN_REVIEWER] = benchmark, reviewer
    app.on_response_prepare.append(_add_headers)
    app.add_routes(web.get(path, _static_file) for path in _STATIC_FILES)
    app.router.add_get("/api/setup", _setup)
    app.router.add_get("/api/queue", _queue)
    app.router.add_get("/api/items/{key}", _item)
    app.router.add_put("/api/reviews/{key}", _save)
    app.router.add_get("/pages/{page_set}/{page:[0-9]{1,9}}", _page_image)
    return app


@web.middleware
async def _refuse_other_sites(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Any page in the reviewer's browser can send requests here, also under a name of its own that leads here."""
    host = request.headers.get("Host", "")
    if not _LOOPBACK_HOST.fullmatch(host):
        raise web.HTTPForbidden(text="Open this page as 127.0.0.1 or localhost.")
    own_origin = request.headers.get("Origin", f"http://{host}") == f"http://{host}"
    own_page = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
    # A link from elsewhere may lead to the front page, which holds no data.
    if not own_origin or not (own_page or request.path == "/"):
        raise web.HTTPForbidden(text="Only the review page itself may ask this.")
    return await handler(request)


@web.middleware
async def _explain_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (UserError, RunError, OSError) as error:
        return web.Response(status=400 if isinstance(error, UserError) else 500, text=describe(error))


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SAFETY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


async def _static_file(request: web.Request) -> web.Response:
    name, content_type = _STATIC_FILES[request.path]
    return web.Response(body=Path(__file__).with_name(name).read_bytes(), content_type=content_type, charset="utf-8")


async def _setup(request: web.Request) -> web.Response:
    return web.json_response({"output": request.app[_BENCHMARK].output, "reviewer": request.app[_GIVEN_REVIEWER]})


async def _queue(request: web.Request) -> web.Response:
    """The items that this reviewer has judged or is still needed for. Other people's verdicts stay on the server."""
    benchmark = request.app[_BENCHMARK]
    reviewer = reviewer_name(request.query.get("reviewer", ""))
    reviews = await asyncio.to_thread(read_reviews, benchmark.output)
    entries: list[dict[str, Any]] = []
    for key in benchmark.items:
        given = reviews.get(key, [])
        if mine := next((review for review in given if review.reviewer == reviewer), None):
            entries.append({"key": key, "accepted": mine.accepted, "note": mine.note})
        elif standing(given) == "pending":
            entries.append({"key": key, "accepted": None, "note": ""})
    return web.json_response({"reviewer": reviewer, "entries": entries, "skipped": len(benchmark.items) - len(entries)})


def _known_key(request: web.Request) -> str:
    if request.match_info["key"] not in request.app[_BENCHMARK].items:
        raise web.HTTPNotFound(text="This item is not in the benchmark that is being served. Reload the page.")
    return request.match_info["key"]


async def _item(request: web.Request) -> web.Response:
    benchmark = request.app[_BENCHMARK]
    item = benchmark.items[_known_key(request)]
    return web.json_response(item | {"pages": list(benchmark.page_sets[item["page_set"]])})


async def _save(request: web.Request) -> web.Response:
    output, key = request.app[_BENCHMARK].output, _known_key(request)
    try:
        sent = _Submitted.model_validate_json(await request.read())
    except ValidationError:
        raise web.HTTPBadRequest(text="A verdict is JSON with reviewer, accepted and note.") from None
    if sent.accepted is None:
        await asyncio.to_thread(withdraw_review, output, key, sent.reviewer)
    else:
        await asyncio.to_thread(save_review, output, key, Review(sent.reviewer, sent.accepted, sent.note))
    return web.json_response({"saved": True})


async def _page_image(request: web.Request) -> web.Response:
    benchmark = request.app[_BENCHMARK]
    location = benchmark.page_sets.get(request.match_info["page_set"], {}).get(int(request.match_info["page"]))
    if location is None:
        raise web.HTTPNotFound(text="No item has this page.")
    content, extension = await asyncio.to_thread(_read_image, storage.resolve(benchmark.output, location))
    content_type = "image/jpeg" if extension == "jpg" else f"image/{extension}"
    return web.Response(body=content, content_type=content_type, headers={"Cache-Control": "private, max-age=3600"})


def _read_image(path: str) -> tuple[bytes, str]:
    content = storage.read(path)
    try:
        return clean_image(content)
    except Exception:  # Pillow raises a dozen unrelated types on bad data.
        raise RunError(f"{path} is not a readable image.") from None
