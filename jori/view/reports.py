"""Serves report.html, for `jori view` and for the links that `jori serve` puts in Prefect's UI."""

import re
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from uuid import UUID

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from jori.infra import storage
from jori.infra.errors import RunError, UserError, describe
from jori.infra.web_server import serving
from jori.view.guards import Guarded, password_guard

# A report links to those of the outputs inside its own. No part of the path may start with a dot.
_REPORT = re.compile(r"(?:[^./\0][^/\0]*/)*versions/[\w-]+/report\.html")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}


def report_response(output: str | None, report: str) -> Response:
    if not output or not _REPORT.fullmatch(report) or not storage.stat(path := f"{output}/{report}"):
        raise HTTPException(404, "No such report. It may be on another machine, or `jori gc` removed it.")
    return HTMLResponse(storage.read(path), headers=_HEADERS)


def serving_reports(
    listener: socket.socket, output_of: Callable[[UUID], str | None], password: str | None
) -> AbstractContextManager[None]:
    """A browser follows no file:// link from Prefect, and a presigned URL is a credential, so reports are served.

    A reader needs Prefect's password, if it has one, and the run's random id, which no other web page knows. This port
    may be open to a network, so it has no route to records.
    """

    def run_report(request: Request) -> Response:
        try:
            return report_response(output_of(request.path_params["run"]), request.path_params["report"])
        except (UserError, RunError, OSError) as error:
            raise HTTPException(502, describe(error)) from None

    app = Starlette(routes=[Route("/runs/{run:uuid}/{report:path}", run_report)])
    return serving(Guarded(app, password_guard(password)), listener)
