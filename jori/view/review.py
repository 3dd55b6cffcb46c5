"""The routes of the page on which people accept or reject a benchmark's items."""

from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.tasks.data.readers.parquet import open_parquet
from jori.tasks.recipes.benchmark.reviews import (
    ChangedElsewhere,
    Review,
    Seen,
    person,
    read_reviews,
    reviewer_name,
    save_review,
    standing,
    withdraw_review,
)
from jori.view.images import image_response
from jori.view.rendering import render

_SHOWN_COLUMNS = ["document", "type", "question", "answer", "evidence_pages"]
_ROWS_PER_BATCH = 256  # each row lists every page of its document


class Benchmark(NamedTuple):
    output: str
    items: dict[str, dict[str, Any]]  # by review key, in the table's order
    page_sets: dict[str, dict[int, str]]  # a document's image of each page, by an item's `page_set`


class _Submitted(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    reviewer: str
    accepted: bool | None  # null withdraws
    note: str = ""
    seen: Seen | None = None


def load_benchmark(output: str) -> Benchmark:
    manifest = versions.current(output)
    if manifest.flow != "benchmark":
        raise UserError(f"{output} is an output of the {manifest.flow} flow. Only a benchmark has items to review.")
    benchmark = Benchmark(output, {}, {})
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


def _add_items(benchmark: Benchmark, page_set_of: dict[str, str], batch: pa.RecordBatch) -> None:
    for row, item in enumerate(batch.select(_SHOWN_COLUMNS).to_pylist()):
        document = item["document"]
        if document not in page_set_of:
            pages = list(zip(batch["image_pages"][row].as_py(), batch["images"][row].as_py(), strict=True))
            # Named by content, so that a browser's cache never shows the pages of another benchmark.
            page_set_of[document] = fingerprint(benchmark.output, pages)
            benchmark.page_sets[page_set_of[document]] = dict(pages)
        benchmark.items[batch["review_key"][row].as_py()] = item | {"page_set": page_set_of[document]}


def _benchmark(request: Request) -> Benchmark:
    state = request.app.state
    state.benchmark = state.benchmark or load_benchmark(state.output)
    return state.benchmark


def _page(request: Request) -> Response:
    return render("review")


def _setup(request: Request) -> Response:
    return JSONResponse({"output": _benchmark(request).output, "reviewer": request.app.state.reviewer})


def _queue(request: Request) -> Response:
    """The items that this reviewer has judged or is still needed for. Other people's verdicts stay on the server."""
    benchmark, reviewer = _benchmark(request), reviewer_name(request.query_params.get("reviewer", ""))
    reviews, asking = read_reviews(benchmark.output), person(reviewer)
    entries: list[dict[str, Any]] = []
    for key in benchmark.items:
        given = reviews.get(key, [])
        if mine := next((review for review in given if person(review.reviewer) == asking), None):
            entries.append({"key": key, "accepted": mine.accepted, "note": mine.note})
        elif standing(given) == "pending":
            entries.append({"key": key, "accepted": None, "note": ""})
    return JSONResponse({"reviewer": reviewer, "entries": entries, "skipped": len(benchmark.items) - len(entries)})


def _known_key(request: Request) -> str:
    if request.path_params["key"] not in _benchmark(request).items:
        raise HTTPException(404, "This item is not in the benchmark that is being served. Reload the page.")
    return request.path_params["key"]


def _item(request: Request) -> Response:
    benchmark = _benchmark(request)
    item = benchmark.items[_known_key(request)]
    return JSONResponse(item | {"pages": list(benchmark.page_sets[item["page_set"]])})


async def _save(request: Request) -> Response:
    return await run_in_threadpool(_save_body, request, await request.body())


def _save_body(request: Request, body: bytes) -> Response:
    output, key = request.app.state.output, _known_key(request)
    try:
        sent = _Submitted.model_validate_json(body)
    except ValidationError:
        raise UserError("A verdict is JSON with reviewer, accepted and note.") from None
    try:
        if sent.accepted is None:
            withdraw_review(output, key, sent.reviewer, sent.seen)
        else:
            save_review(output, key, Review(sent.reviewer, sent.accepted, sent.note), sent.seen)
    except ChangedElsewhere as changed:
        return JSONResponse({"stored": changed.stored._asdict()})
    return JSONResponse({"saved": True})


def _page_image(request: Request) -> Response:
    benchmark = _benchmark(request)
    location = benchmark.page_sets.get(request.path_params["page_set"], {}).get(request.path_params["page"])
    if location is None:
        raise HTTPException(404, "No item has this page.")
    return image_response(storage.resolve(benchmark.output, location))


ROUTES = [
    Route("/", _page),
    Route("/api/setup", _setup),
    Route("/api/queue", _queue),
    Route("/api/items/{key}", _item),
    Route("/api/reviews/{key}", _save, methods=["PUT"]),
    Route("/pages/{page_set}/{page:int}", _page_image),
]
