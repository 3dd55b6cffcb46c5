"""Prefect set-up: the server in PREFECT_API_URL, or a private one on loopback for the length of a run."""

import gc
import os
import secrets
import shutil
import socket
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from jori.infra.errors import RunError
from jori.infra.janitor import private_folder

# Prefect reads its settings when it is imported.
_ALWAYS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    # The command line reports failures itself, without tracebacks; the run's log in Prefect still has them.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
}
_PRIVATE = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_ALLOW_EPHEMERAL_MODE": "false",
}


@contextmanager
def configured_prefect() -> Iterator[AbstractContextManager[None]]:
    """Sets the environment, and yields the context in which Prefect is up.

    Enter this before Prefect is imported and before Ray starts: changing the environment under Ray's threads can
    crash the process.
    """
    os.environ.update(_ALWAYS | {name: os.environ[name] for name in _ALWAYS if name in os.environ})
    if address := os.environ.get("PREFECT_API_URL"):
        yield _using(_named_server(address))
        return
    with private_folder() as home, socket.create_server(("127.0.0.1", 0)) as listener:
        database, template = home / "prefect.db", _template_path()
        with suppress(OSError):
            shutil.copyfile(template, database)
        password = f"jori:{secrets.token_hex(16)}"  # other users of this machine stay out
        os.environ.update(
            _PRIVATE,
            PREFECT_HOME=str(home),
            PREFECT_API_URL=f"http://127.0.0.1:{listener.getsockname()[1]}/api",
            PREFECT_API_AUTH_STRING=password,
            PREFECT_SERVER_API_AUTH_STRING=password,
            PREFECT_SERVER_DATABASE_CONNECTION_URL=f"sqlite+aiosqlite:///{database}",
            PREFECT_SERVER_DATABASE_MIGRATE_ON_START=str(not database.exists()),
            no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")])),
        )
        yield _using(_private_server(listener, database, template))


@contextmanager
def _using(server: AbstractContextManager[None]) -> Iterator[None]:
    gc.disable()  # importing Prefect makes a million objects and no garbage
    with server:
        gc.freeze()
        gc.enable()
        try:
            yield
        finally:
            _drain_clients()


@contextmanager
def _named_server(address: str) -> Iterator[None]:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise RunError(f"Cannot reach the Prefect server at {address}: {problem}")
    yield


def _template_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "jori" / f"prefect-{version('prefect')}.db"


@contextmanager
def _private_server(listener: socket.socket, database: Path, template: Path) -> Iterator[None]:
    """Served from a thread, so it cannot outlive this process and shares its imports."""
    import uvicorn
    from prefect.server.api.server import create_app

    migrated = database.exists()
    server = uvicorn.Server(uvicorn.Config(create_app(ephemeral=True), log_config=None, timeout_graceful_shutdown=1))
    thread = threading.Thread(target=server.run, args=([listener],), name="prefect-server", daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.01)
            if not thread.is_alive():
                raise RunError(f"The private Prefect server did not start. Deleting {template} may help.")
        if not migrated:
            _save_template(database, template)
        yield
    finally:
        server.should_exit = True
        thread.join(5)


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
