"""Who may ask, and the headers that every answer carries."""

import base64
import hmac
import re
from collections.abc import Callable
from urllib.parse import urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

Guard = Callable[[Request], Response | None]  # gives the answer to a request that is not let through

# Any port, since an SSH tunnel may listen on another.
_LOOPBACK_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::(\d+))?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guarded:
    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._guard(Request(scope)) or self._app)(scope, receive, send_with_headers)


def token_guard(token: str) -> Guard:
    """Other users of the machine can reach the port, and any page in the browser can send requests to it.

    The token moves from the first address into a cookie, so that a copied address does not hold it.
    """

    def is_token(given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), token.encode())

    def guard(request: Request) -> Response | None:
        headers = request.headers
        if not (host := _LOOPBACK_HOST.fullmatch(headers.get("Host", ""))):
            return PlainTextResponse("Open this page as 127.0.0.1 or localhost.", 403)
        is_own = headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        is_link = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
        if headers.get("Origin", f"http://{host[0]}") != f"http://{host[0]}" or not (is_own or is_link):
            return PlainTextResponse("Only jori's own pages may ask this.", 403)
        cookie = f"jori-token-{host[1]}"  # a browser shares its cookies among ports
        if is_token(request.query_params.get("token", "")):
            rest = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
            response = RedirectResponse(str(request.url.replace(query=rest)), 303)
            response.set_cookie(cookie, token, httponly=True, samesite="lax")
            return response
        if not is_token(request.cookies.get(cookie, "")):
            return PlainTextResponse("Open the address that jori printed when it started, with its token.", 403)
        return None

    return guard


def password_guard(password: str | None) -> Guard:
    """`password` is `user:password`, as Prefect takes it."""
    login = password and b"Basic " + base64.b64encode(password.encode())

    def guard(request: Request) -> Response | None:
        if login and not hmac.compare_digest(request.headers.get("Authorization", "").encode(), login):
            challenge = {"WWW-Authenticate": 'Basic realm="jori"'}
            return PlainTextResponse("Log in with Prefect's user and password.", 401, challenge)
        return None

    return guard
