"""Prefect set-up: the server in PREFECT_API_URL, or a private one on loopback for a run or for `jori serve`.

The one private name of Prefect that jori uses is in `_outlast_restarts`.
"""

import asyncio
import fcntl
import gc
import logging
import os
import random
import secrets
import shutil
import socket
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from jori.infra.errors import RunError, UserError
from jori.infra.escaping import PrintableLogRecord
from jori.infra.local_folders import cache_folder, private_folder, state_folder
from jori.infra.web_server import listen, url_of

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Prefect reads its settings when it is imported.
_ALWAYS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    # The command line reports failures itself, without tracebacks; the run's log in Prefect still has them.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_CLIENT_MAX_RETRIES": "8",  # the waits double from 2 s
}
_RETRY_SECONDS = 510  # as those waits add up
_BUSY_ATTEMPTS = 30
_PRIVATE = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "PREFECT_SERVER_ALLOW_EPHEMERAL_MODE": "false"}
_UNSEEN = {
    "JORI_PREFECT_UNSEEN": "true",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    "PREFECT_LOGGING_TO_API_ENABLED": "false",
}
_WITH_UI = {
    "PREFECT_SERVER_UI_ENABLED": "true",
    "PREFECT_SERVER_UI_API_URL": "/api",  # under whatever name or tunnel the browser came by
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "true",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5",  # a schedule from the UI has no runs until the next round
}


@contextmanager
def configured_prefect(wait: bool = False) -> Iterator[AbstractContextManager[None]]:
    """Sets the environment, and yields the context in which Prefect is up. With `wait`, it may be down at first.

    Enter this before Prefect is imported and before Ray starts: changing the environment under Ray's threads can
    crash the process.
    """
    if _configure_client():
        yield _using(_named_server(wait))
        return
    with private_folder() as home, listen("127.0.0.1", 0) as listener:
        _configure_server(home, listener, _new_password(), _UNSEEN)
        yield _using(_private_server(listener, home))


@contextmanager
def served_prefect(host: str, port: int) -> Iterator[tuple[AbstractContextManager[None], Path | None]]:
    """The same for a server with a UI and a history. Also yields the file that holds a private one's password."""
    if _configure_client():
        yield _using(_named_server(wait=False)), None
        return
    home = state_folder()
    home.mkdir(parents=True, exist_ok=True)
    home.chmod(0o700)
    (login := home / "password").touch(0o600)
    with login.open("r+") as file, listen(host, port) as listener:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another `jori serve` is using {home}. Stop it, or set XDG_STATE_HOME.") from None
        if not (password := file.read().strip()):
            print(password := _new_password(), file=file, flush=True)
        places = {
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url_of(listener),
        }
        _configure_server(home, listener, password, _WITH_UI | places)
        yield _using(_private_server(listener, home)), login


def is_named() -> bool:
    """Whether the user has a server of their own, which is to record every run."""
    return bool(os.environ.get("PREFECT_API_URL"))


def is_seen() -> bool:
    """Whether anyone can look at what Prefect is told."""
    return "JORI_PREFECT_UNSEEN" not in os.environ


def _new_password() -> str:
    return f"jori:{secrets.token_hex(16)}"  # other users of this machine, and web pages, stay out


def _configure_client() -> bool:
    """Whether a server is named."""
    os.environ.update(_ALWAYS | {name: os.environ[name] for name in _ALWAYS if name in os.environ})
    address = os.environ.get("PREFECT_API_URL", "")
    # Prefect shows its address in logs and errors.
    scheme, _, rest = address.partition("://")
    login, _, place = rest.rpartition("@")
    if login:
        os.environ.update(PREFECT_API_URL=f"{scheme}://{place}", PREFECT_API_AUTH_STRING=unquote(login))
    if address and scheme not in ("http", "https"):
        raise UserError("PREFECT_API_URL must look like http://host:4200/api.")
    return bool(address)


def _configure_server(home: Path, listener: socket.socket, password: str, more: dict[str, str]) -> None:
    database, url = home / "prefect.db", url_of(listener)
    if not database.exists():
        with suppress(OSError):
            shutil.copyfile(_template_path(), database)
    direct = [urlsplit(url).hostname, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]
    os.environ.update(
        _PRIVATE | {"PREFECT_SERVER_DATABASE_MIGRATE_ON_START": str(not database.exists())} | more,
        PREFECT_HOME=str(home),
        PREFECT_API_URL=f"{url}/api",
        PREFECT_API_AUTH_STRING=password,
        PREFECT_SERVER_API_AUTH_STRING=password,
        PREFECT_SERVER_DATABASE_CONNECTION_URL=f"sqlite+aiosqlite:///{database}",
        no_proxy=",".join(filter(None, direct)),
    )


@contextmanager
def _using(server: AbstractContextManager[None]) -> Iterator[None]:
    logging.setLogRecordFactory(PrintableLogRecord)
    gc.disable()  # importing Prefect makes a million objects and no garbage
    with server:
        import_module("prefect.main")  # the half that `import prefect` leaves for later
        gc.freeze()
        gc.enable()
        try:
            yield
        except Exception as error:
            _raise_if_prefects(error)
            raise
        finally:
            _drain_clients()


def _raise_if_prefects(error: Exception) -> None:
    """A request that Prefect's client has given up on, after all its retries."""
    import httpx

    address = os.environ["PREFECT_API_URL"]
    for failure in (error, error.__cause__):
        if isinstance(failure, httpx.HTTPError) and str(failure.request.url).startswith(address):
            reason = str(failure).partition("\n")[0] or type(failure).__name__
            raise RunError(
                f"The Prefect server at {address} does not answer ({reason}). It or this machine may be overloaded. "
                "The same command goes on from the finished work."
            ) from None


@contextmanager
def _named_server(wait: bool) -> Iterator[None]:
    from prefect import get_client

    if not wait:
        address = os.environ["PREFECT_API_URL"]
        with without_retries(), get_client(sync_client=True) as client:
            try:
                client.hello()
            except Exception as problem:
                if getattr(getattr(problem, "response", None), "status_code", None) in (401, 403):
                    hint = "Set PREFECT_API_AUTH_STRING to its user:password."
                    raise UserError(f"The Prefect server at {address} refuses the login. {hint}") from None
                reason = str(problem).partition("\n")[0]
                raise RunError(f"Cannot reach the Prefect server at {address}: {reason}") from None
    _outlast_restarts()
    yield


def without_retries() -> AbstractContextManager[object]:
    """In this thread, a request to Prefect fails at once."""
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    return temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0})


def _outlast_restarts() -> None:
    from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient
    from prefect.events.clients import PrefectEventsClient
    from prefect.events.worker import EventsWorker, emit_events_to_cloud

    # A client waits only for a server that it has reached before, no setting changes that, and each subflow starts
    # with a new client.
    for client in (PrefectHttpxAsyncClient, PrefectHttpxSyncClient):
        client._has_connected = property(lambda _: True, lambda *_: None)  # type: ignore[assignment]
    if not emit_events_to_cloud():  # tasks' states travel as events, tried once a second
        EventsWorker.set_client_override(PrefectEventsClient, reconnection_attempts=_RETRY_SECONDS)


def _template_path() -> Path:
    return cache_folder() / f"prefect-{version('prefect')}.db"


@contextmanager
def _private_server(listener: socket.socket, home: Path) -> Iterator[None]:
    """Served from a thread, so it cannot outlive this process and shares its imports."""
    import uvicorn
    from prefect.server.api.server import create_app

    database, template = home / "prefect.db", _template_path()
    migrated = database.exists()
    # Its background services keep the history and run automations, which one unseen run has no use for.
    app = create_app(ephemeral=not is_seen(), webserver_only=not is_seen())
    server = uvicorn.Server(
        uvicorn.Config(retrying_when_busy(app), log_config=None, access_log=False, timeout_graceful_shutdown=1)
    )
    thread = threading.Thread(target=server.run, args=([listener],), name="prefect-server", daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.01)
            if not thread.is_alive():
                suspect = database if is_seen() else template
                raise RunError(f"The private Prefect server did not start. Deleting {suspect} may help.")
        if not migrated:
            _save_template(database, template)
        yield
    finally:
        server.should_exit = True
        thread.join(5)


def retrying_when_busy(app: "ASGIApp") -> "ASGIApp":
    """Repeats a request that Prefect answers with 503, as its Python client does and its UI does not.

    SQLite fails a transaction at once, whatever its timeout, if another has written between its first read and its
    first write. It is rolled back, so it is safe to repeat.
    """

    async def attempt(
        scope: "Scope", received: list["Message"], receive: "Receive", send: "Send", is_last: bool
    ) -> bool:
        replayed, busy = received.copy(), False

        async def receive_again() -> "Message":
            if replayed:
                return replayed.pop(0)
            received.append(await receive())
            return received[-1]

        async def send_unless_busy(message: "Message") -> None:
            nonlocal busy
            busy = busy or (message.get("status") == 503 and not is_last)
            if not busy:
                await send(message)

        try:
            await app(scope, receive_again, send_unless_busy)
        except Exception:  # Starlette raises an error again after it has answered
            if not busy:
                raise
        return not busy

    async def retrying(scope: "Scope", receive: "Receive", send: "Send") -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        received: list[Message] = []
        for number in range(1, _BUSY_ATTEMPTS + 1):
            if await attempt(dict(scope), received, receive, send, number == _BUSY_ATTEMPTS):
                return
            await asyncio.sleep(random.uniform(0, 0.2))

    return retrying


def _save_template(database: Path, template: Path) -> None:
    """Migrating an empty database takes seconds; copying a migrated one does not."""
    with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(database)) as connection:
        template.parent.mkdir(parents=True, exist_ok=True)
        partial = template.with_suffix(f".{secrets.token_hex(8)}")
        connection.execute("VACUUM INTO ?", [str(partial)])
        partial.replace(template)


def _drain_clients() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=3)
    EventsWorker.drain_all(timeout=3)
