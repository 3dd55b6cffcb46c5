"""What every flow is made of. `run_flow` makes the Prefect flow, and `step` its tasks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast
from uuid import UUID

from prefect import Flow, State, get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.flow_engine import run_flow_sync
from prefect.states import Failed

from jori.flows.catalog import load
from jori.flows.checks import check_aloud, prepare
from jori.flows.serving.display import show_result, showing_work
from jori.flows.serving.parameters import in_form_words
from jori.infra.cluster import cluster
from jori.infra.errors import RunError, UserError, describe
from jori.infra.prefect_server import is_seen
from jori.infra.progress import console
from jori.infra.signals import raise_if_stop_requested, saved_handlers
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest
from jori.tasks.engine.publish import commit
from jori.tasks.engine.run import AnySettings, Run, working
from jori.tasks.pipeline.subflows import Done

Result = TypeVar("Result")
_served_run: ContextVar[UUID | None] = ContextVar("served_run", default=None)  # also within its subflows


def start_on_cluster(flow: str, source: str | None, output: str, settings: FlowSettings) -> Manifest:
    """All that goes around a flow's `make_version`."""
    make_version, run = load(flow, "make_version"), prepare(flow, source, output, settings)
    with cluster(settings.workers) as runner, working(run, runner):
        return announce(run.output, make_version(run))


def committing(make: Callable[[Run[AnySettings]], Manifest]) -> Callable[[Run[AnySettings]], Manifest]:
    """Makes the version that a flow returns the current one, whether it is new or was made earlier."""

    @wraps(make)
    def make_and_commit(run: Run[AnySettings]) -> Manifest:
        return step(commit, run, make(run))

    return make_and_commit


def step(function: Callable[..., Result], *arguments: Any) -> Result:
    """Inside a flow, run a function as a Prefect task. It fans out plain Ray tasks, which are far cheaper."""
    raise_if_stop_requested()
    if FlowRunContext.get() is None:
        return function(*arguments)
    as_task = task(name=function.__name__, cache_policy=NO_CACHE, persist_result=False)
    # Closed over, since Prefect would walk through every shard of every argument.
    with _pause_as_stop():
        return as_task(_stop_as_pause()(lambda: function(*arguments)))()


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
        try:
            with _stop_as_pause(), showing_work() if is_seen() else nullcontext():
                return start(flow, source, output, settings)
        except (UserError, RunError, OSError) as error:
            message = in_form_words(describe(error)) if _served_run.get() else describe(error)
            get_run_logger().error(message)
            return Failed(message=message, data=error)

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


def subflow(name: str, flow: str, source: str | None, output: str, settings: FlowSettings) -> Done:
    console.print(f"Running {flow}" + f" for {name}" * (name != flow))
    source, output, *_ = check_aloud(flow, source, output, settings)
    return name, output, run_flow(flow, source, output, settings, name)


def announce(output: str, manifest: Manifest) -> Manifest:
    if is_seen():
        show_result(output, manifest)
    return manifest
