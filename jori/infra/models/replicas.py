"""One place that answers chat requests: a server over HTTP, or the embedded model."""

import asyncio
import ipaddress
import time
import urllib.request
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from jori.infra.lenient_json import parse_leniently
from jori.infra.runner import Hosted

UNREACHABLE = 0
SECONDS_TO_CONNECT = 5
_MESSAGE_CHARS = 300


class Answer(NamedTuple):
    status: int
    content: Any  # its JSON, if it has any
    message: str  # what went wrong, in a line
    retry_after: float = 0


def _answer(status: int, body: bytes, retry_after: float = 0, secret: str | None = None) -> Answer:
    try:
        content = parse_leniently(body)
    except (ValueError, RecursionError):
        return Answer(status, None, f"HTTP {status}, without JSON", retry_after)
    said = content[0] if isinstance(content, list) and content else content
    for name in ("error", "message", "detail"):
        said = said.get(name) or said if isinstance(said, dict) else said
    words = " ".join(said.split()) if isinstance(said, str) else ""
    words = "".join(filter(str.isprintable, words.replace(secret, "[key]") if secret else words))[:_MESSAGE_CHARS]
    return Answer(status, content, f"HTTP {status}{': ' * bool(words)}{words}", retry_after)


class Replica:
    def __init__(self, url: str) -> None:
        self.url = url
        self.in_flight: list[float] = []  # when each was sent
        self.shunned_until = 0.0

    async def chat(self, body: bytes) -> Answer:
        self.in_flight.append(sent := time.monotonic())
        try:
            return await self._chat(body)
        finally:
            self.in_flight.remove(sent)

    async def _chat(self, body: bytes) -> Answer:
        raise NotImplementedError


class EmbeddedReplica(Replica):
    def __init__(self, model: Hosted) -> None:
        super().__init__("embedded")
        self._model = model

    async def _chat(self, body: bytes) -> Answer:
        return _answer(*await self._model.call("complete", body))


class HttpReplica(Replica):
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None, patience: float) -> None:
        super().__init__(url)
        self._session, self._key, self._patience, self._proxy = session, key, patience, _proxy_for(URL(url))
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._heard = 0.0
        self.last_reply_at = time.monotonic()  # or minus infinity after a failure

    async def lists_for_anyone(self) -> bool:
        """Whether its list of models says nothing about a key that it may well need."""
        if self._key:
            return (await self.list_models(with_key=False)).status == 200
        return self.url.startswith("https:")

    async def list_models(self, with_key: bool = True) -> Answer:
        return await self._get(f"{self.url}/models", self._headers if with_key else {})

    async def get_native(self, path: str) -> dict[str, Any]:
        """From the server's own API, beside /v1. Empty if it has no such route."""
        answer = await self._get(f"{self.url.removesuffix('/v1')}/{path}", self._headers)
        return answer.content if answer.status == 200 and isinstance(answer.content, dict) else {}

    async def _get(self, url: str, headers: dict[str, str]) -> Answer:
        try:
            return await asyncio.wait_for(self._send("GET", url, headers, None), SECONDS_TO_CONNECT)
        except TimeoutError:
            return Answer(UNREACHABLE, None, f"no answer in {SECONDS_TO_CONNECT} seconds")

    async def _chat(self, body: bytes) -> Answer:
        sending = asyncio.create_task(self._send("POST", f"{self.url}/chat/completions", self._headers, body))
        try:
            # A frozen server keeps its connections open, so silence is told from a slow reply by asking.
            while not (await asyncio.wait([sending], timeout=self._patience))[0]:
                silent = time.monotonic() - self._heard > self._patience
                if silent and (sign := await self.list_models()).status == UNREACHABLE and not sending.done():
                    return sign
            return sending.result()
        finally:
            sending.cancel()

    async def _send(self, method: str, url: str, headers: dict[str, str], body: bytes | None) -> Answer:
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return Answer(UNREACHABLE, None, str(error) or "no reply within models.timeout")
        self._heard = time.monotonic()
        return _answer(response.status, content, _seconds(response.headers.get("Retry-After", "")), self._key)


def _seconds(retry_after: str) -> float:
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0


def _proxy_for(url: URL) -> str | None:
    host = url.host or ""
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(url.scheme)
