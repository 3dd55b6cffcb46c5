"""Runs a flow as a Prefect flow, and its steps as Prefect tasks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar, cast
from uuid import UUID

from prefect import Flow, State, get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import Pause
from prefect.flow_engine import run_flow_sync
from prefect.states import Failed

from jori.flows.catalog import load
from jori.flows.serving.display import showing_work
from jori.flows.serving.parameters import in_form_words
from jori.flows.skeleton import as_task
from jori.infra.errors import RunError, UserError, describe
from jori.infra.prefect_server import is_seen
from jori.infra.signals import saved_handlers
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest

Result = TypeVar("Result")
_served_run: ContextVar[UUID | None] = ContextVar("served_run", default=None)  # also within its subflows


def _call_as_task(function: Callable[..., Result], /, *arguments: Any) -> Result:
    named_task = task(name=function.__name__, cache_policy=NO_CACHE, persist_result=False)
    # Closed over, since Prefect would walk through every shard of every argument.
    with _pause_as_stop():
        return named_task(_stop_as_pause()(lambda: function(*arguments)))()


def run_flow(
    flow: str,
    source: str | None,
    output: str,
    settings: FlowSettings,
    name: str | None = None,
    run_id: UUID | None = None,
) -> Manifest:
    """Run a flow whose input is checked: as a new run, or as the one that a deployment made."""
    start, restore_handlers = load(flow, "start"), saved_handlers()

    def body(source: str | None, output: str, settings: Any) -> Manifest | State:
        # Prefect's handler for SIGTERM raises an exception of its own, which Ray's waits and asyncio would lose.
        restore_handlers()
        outside = as_task.set(_call_as_task)
        try:
            with _stop_as_pause(), showing_work() if is_seen() else nullcontext():
                return start(flow, source, output, settings)
        except (UserError, RunError, OSError) as error:
            message = in_form_words(describe(error)) if _served_run.get() else describe(error)
            get_run_logger().error(message)
            return Failed(message=message, data=error)
        finally:
            as_task.reset(outside)

    # A name is a format string to Prefect, unless a function gives it.
    options: dict[str, Any] = {"flow_run_name": lambda: name} if name else {}
    shown = Flow(body, name=flow, persist_result=False, validate_parameters=False, **options)
    parameters: dict[str, Any] = {"source": source, "output": output, "settings": settings}
    deployed = None
    if run_id:
        _served_run.set(run_id)
        with get_client(sync_client=True) as client:
            client.update_flow_run(run_id, parameters=shown.serialize_parameters(parameters))  # as merged and resolved
            deployed = client.read_flow_run(run_id)
    with _pause_as_stop():
        return cast(Manifest, run_flow_sync(shown, deployed, parameters))


@contextmanager
def _stop_as_pause() -> Iterator[None]:
    """Prefect reports a KeyboardInterrupt as a crash. After a Pause it leaves the state that the UI has set."""
    try:
        yield
    except KeyboardInterrupt:
        if run_id := _served_run.get():
            state = get_client(sync_client=True).read_flow_run(run_id).state
            if state and not state.is_running():
                logging.getLogger("prefect.task_runs").disabled = True  # it calls an unfinished task an error
                raise Pause(state=state) from None
        raise


@contextmanager
def _pause_as_stop() -> Iterator[None]:
    """Outside Prefect's engine, which also raises a Pause itself between the tasks of a paused run."""
    try:
        yield
    except Pause:
        raise KeyboardInterrupt from None
