"""The application's routes, and how it answers a failure."""

import threading
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from jori.infra import versions
from jori.infra.dotted import dotted
from jori.infra.errors import RunError, UserError, describe
from jori.infra.overrides import recorded_overrides
from jori.view import review
from jori.view.compare import compare_page, versions_page
from jori.view.guards import Guarded, token_guard
from jori.view.images import ShownImages
from jori.view.record import record_page
from jori.view.records import records_page
from jori.view.rendering import render
from jori.view.reports import report_response
from jori.view.thresholds import estimate_part, exact_part, thresholds_page
from jori.view.version import OpenVersions, Version
from jori.view.visit import Visit


def _overview_page(visit: Visit) -> Response:
    manifest = visit.version.manifest
    is_current = versions.current(visit.output).version == manifest.version
    return visit.render("overview", overrides=dotted(recorded_overrides(manifest)), is_current=is_current)


def _report(visit: Visit) -> Response:
    response = report_response(visit.output, report := visit.request.path_params["report"])
    folder = f"{visit.output}/{report}".rpartition("/")[0]
    if (head := versions.read_head(folder)) and Version(folder, head.manifest).needs_masking:
        raise UserError(
            "An earlier release wrote this report, and left ids and file names in it unmasked. "
            "Run the flow again for a new one, or open the file itself."
        )
    return response


_PAGES: dict[str, Callable[[Visit], Response]] = {
    "/": _overview_page,
    "/records": records_page,
    "/record": record_page,
    "/thresholds": thresholds_page,
    "/thresholds/estimate": estimate_part,
    "/thresholds/exact": exact_part,
    "/versions": versions_page,
    "/compare": compare_page,
    "/reports/{report:path}": _report,
}


def _route(path: str, page: Callable[[Visit], Response]) -> Route:
    return Route(path, lambda request: page(Visit(request)))


def _failure(request: Request, error: Exception) -> Response:
    """A page for a person, and the bare sentence for a script."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 400 if isinstance(error, UserError) else 500, describe(error)
    if version := getattr(request.state, "version", None):
        message = version.shown(message)
    if "text/html" in request.headers.get("Accept", ""):
        return render("failure", status, message=message)
    return PlainTextResponse(message, status)


def make_app(
    output: str, token: str, benchmark: review.Benchmark | None = None, reviewer: str | None = None
) -> ASGIApp:
    images, pages = ShownImages(), [_route(path, page) for path, page in _PAGES.items()]
    routes: list[BaseRoute] = [
        *pages,
        Mount("/parts/{part:int}", routes=pages),
        Mount("/review", routes=review.ROUTES),
        Mount("/static", StaticFiles(packages=[("jori.view", "static")])),
        Route("/favicon.ico", Response(status_code=204)),
        Route("/images/{key}", images.respond),
    ]
    failures = dict.fromkeys((HTTPException, UserError, RunError, OSError), _failure)
    app = Starlette(routes=routes, exception_handlers=failures)
    app.state.output, app.state.versions, app.state.images = output, OpenVersions(), images
    app.state.benchmark, app.state.reviewer, app.state.forecasting = benchmark, reviewer, threading.Lock()
    return Guarded(app, token_guard(token))
