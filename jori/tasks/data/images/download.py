"""Fetch URLs that strangers wrote: from public addresses only, and bounded in size, time and memory."""

import asyncio
import errno
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

_NAT64 = ip_network("64:ff9b::/96")
_IPV6_GLOBAL_UNICAST = ip_network("2000::/3")
# Blocks that some Python releases call global: protocol assignments, Teredo, 6to4 and documentation.
_SPECIAL = [ip_network(block) for block in ("192.0.0.0/24", "2001::/23", "2002::/16", "3fff::/20")]


def is_public_address(text: str) -> bool:
    """Whether `text` is a unicast IP address on the open internet. Anything unparsable is not."""
    try:
        address = ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = IPv4Address(address.packed[-4:])
        elif address not in _IPV6_GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _SPECIAL)


CONNECTIONS_PER_HOST = 8
MAX_REDIRECTS = 5
RETRY_PAUSES_SECONDS = (0.5, 2.0)
MAX_RETRY_AFTER_SECONDS = 10

_HEADERS = {
    "User-Agent": f"jori/{version('jori')}",
    # Images and PDFs are compressed already. A server that compresses anyway is still understood.
    "Accept-Encoding": "identity",
}
# Idle connections to more hosts than this could use up the process's file descriptors.
_MAX_HOSTS_KEPT_ALIVE = 32
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
# aiohttp merges the errors of a host's several addresses, and keeps only their errno. No TCP connect gives this one.
_NOT_PUBLIC = errno.EDOM


class _Failure(Exception):
    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        self.reason = reason
        self.retry_after = retry_after  # None if another try would end the same way


def download(
    urls: Sequence[str],
    handle: Callable[[str, bytes], None],
    *,
    timeout: float,
    max_bytes: int,
    allow_private: bool,
    concurrency: int = 64,
    accept: str = "image/*,*/*;q=0.5",
) -> dict[str, str]:
    """Call `handle(url, body)` once for each distinct URL that arrives, and return why each other one did not.

    `handle` runs in several threads at once, and its first exception ends the call. `timeout` is the seconds that one
    try may spend on the network, redirects included. At most `concurrency` bodies are held at a time.
    """
    if concurrency < 1:
        raise ValueError("concurrency must be at least 1")
    downloader = _Downloader(handle, timeout, max_bytes, allow_private, concurrency, accept)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # The caller's loop, a notebook's for one, cannot be re-entered.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, downloader.run(urls)).result()
    return asyncio.run(downloader.run(urls))


class _Downloader:
    def __init__(
        self,
        handle: Callable[[str, bytes], None],
        timeout: float,
        max_bytes: int,
        allow_private: bool,
        slots: int,
        accept: str,
    ) -> None:
        self.handle = handle
        self.accept = accept
        self.timeout = timeout
        self.max_bytes = max_bytes
        self.allow_private = allow_private
        self.threads = 2 * slots
        self.slots = asyncio.Semaphore(slots)
        self.host_slots: dict[str | None, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(CONNECTIONS_PER_HOST)
        )
        self.failures: dict[str, str] = {}

    async def run(self, urls: Sequence[str]) -> dict[str, str]:
        by_host: dict[str | None, list[str]] = defaultdict(list)
        for url in dict.fromkeys(urls):
            try:
                by_host[_web_url(url).raw_host].append(url)
            except _Failure as failure:
                self.failures[url] = failure.reason

        # Name look-ups share this pool with `handle`. Were it small, queueing in it would count against timeouts.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(self.threads))
        try:
            async with self.open_session(len(by_host)) as session, asyncio.TaskGroup() as tasks:
                for host_urls in by_host.values():
                    queue = iter(host_urls)
                    for _ in range(min(CONNECTIONS_PER_HOST, len(host_urls))):
                        # Taken here as well, so that a million hosts do not become a million waiting tasks.
                        async with self.slots:
                            tasks.create_task(self.drain(session, queue))
                        await asyncio.sleep(0)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return self.failures

    def open_session(self, hosts: int) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                force_close=hosts > _MAX_HOSTS_KEPT_ALIVE,
                socket_factory=None if self.allow_private else _public_socket,
            ),
            headers=_HEADERS | {"Accept": self.accept},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
            trust_env=False,
        )

    async def drain(self, session: aiohttp.ClientSession, queue: Iterator[str]) -> None:
        for url in queue:
            for pause in (*RETRY_PAUSES_SECONDS, None):
                try:
                    await self.deliver(session, url)
                    break
                except _Failure as failure:
                    if pause is None or failure.retry_after is None:
                        self.failures[url] = failure.reason
                        break
                    pause = max(pause, failure.retry_after)
                await asyncio.sleep(pause)

    async def deliver(self, session: aiohttp.ClientSession, url: str) -> None:
        target, seconds_left = _web_url(url), self.timeout
        clock = asyncio.get_running_loop().time
        for _ in range(MAX_REDIRECTS + 1):
            # The host's slot comes first, so that a slow host's queue holds none of the slots that others need.
            async with self.host_slots[target.raw_host], self.slots:
                started = clock()
                reply = await _request(session, target, seconds_left, self.max_bytes)
                if isinstance(reply, bytes):
                    # The slot stays taken: a slow `handle` must slow the downloads, not pile up their bodies.
                    return await asyncio.to_thread(self.handle, url, reply)
                target, seconds_left = reply, seconds_left - (clock() - started)
        raise _Failure("download_too_many_redirects")


def _public_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    """Every connection passes here after name resolution, so no spelling, redirect or DNS trick gets round it."""
    family, kind, protocol, _, address = address_info
    if not is_public_address(str(address[0])):
        raise OSError(_NOT_PUBLIC, "not a public address")
    return socket.socket(family, kind, protocol)


def _web_url(text: str, base: URL | None = None) -> URL:
    try:
        url = URL(text) if base is None else base.join(URL(text))
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    except (ValueError, IndexError):
        pass
    raise _Failure("download_bad_url")


async def _request(session: aiohttp.ClientSession, url: URL, timeout: float, max_bytes: int) -> bytes | URL:
    """The body, or the URL that the server redirects to."""
    try:
        async with asyncio.timeout(timeout), session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS and "Location" in response.headers:
                return _web_url(response.headers["Location"], base=url)
            if response.status == 429 or response.status >= 500:
                raise _Failure("download_failed", _retry_after(response))
            if response.status in (404, 410):
                raise _Failure("download_not_found")
            if response.status not in (200, 203):
                raise _Failure("download_failed")
            return await _read_capped(response, max_bytes)
    except TimeoutError:
        raise _Failure("download_timeout") from None
    except aiohttp.InvalidURL:
        raise _Failure("download_bad_url") from None
    except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
        refused = isinstance(error, OSError) and error.errno == _NOT_PUBLIC
        raise _Failure("download_not_public" if refused else "download_failed") from None


def _retry_after(response: aiohttp.ClientResponse) -> float:
    seconds = response.headers.get("Retry-After", "")
    return min(float(seconds), MAX_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 0


async def _read_capped(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if (response.content_length or 0) > max_bytes:
        raise _Failure("download_too_large")
    # aiohttp inflates a compressed body piece by piece, so this counts what it grows to.
    pieces, size = [], 0
    async for piece in response.content.iter_chunked(2**16):
        size += len(piece)
        if size > max_bytes:
            raise _Failure("download_too_large")
        pieces.append(piece)
    return b"".join(pieces)
