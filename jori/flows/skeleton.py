"""What every flow is made of. It imports no Prefect, since a rerun with nothing new goes without."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

from jori.flows.catalog import load
from jori.flows.checks import check_aloud, prepare
from jori.infra.on_demand import runner_for
from jori.infra.prefect_server import is_seen
from jori.infra.progress import console
from jori.infra.signals import raise_if_stop_requested
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest
from jori.tasks.engine.publish import commit
from jori.tasks.engine.run import AnySettings, Run, Step, working
from jori.tasks.pipeline.subflows import Done

Result = TypeVar("Result")
as_task: ContextVar[Step | None] = ContextVar("as_task", default=None)  # set within a Prefect flow
_becomes_current = ContextVar("becomes_current", default=True)


def start_on_cluster(flow: str, source: str | None, output: str, settings: FlowSettings) -> Manifest:
    """All that goes around a flow's `make_version`."""
    make_version, run = load(flow, "make_version"), prepare(flow, source, output, settings)
    with runner_for(settings.workers) as runner, working(run, runner):
        return announce(run.output, make_version(run))


def committing(make: Callable[[Run[AnySettings]], Manifest]) -> Callable[[Run[AnySettings]], Manifest]:
    """Makes the version that a flow returns the current one, whether it is new or was made earlier."""

    @wraps(make)
    def make_and_commit(run: Run[AnySettings]) -> Manifest:
        return step(commit, run, make(run), _becomes_current.get())

    return make_and_commit


@contextmanager
def replacing_current(replaces: bool) -> Iterator[None]:
    """If false, a subflow stores its version and leaves the current one of its OUTPUT as it is."""
    outside = _becomes_current.set(replaces)
    try:
        yield
    finally:
        _becomes_current.reset(outside)


def step(function: Callable[..., Result], *arguments: Any) -> Result:
    """Inside a flow, run a function as a Prefect task. It fans out plain Ray tasks, which are far cheaper."""
    raise_if_stop_requested()
    call: Step = as_task.get() or operator.call
    return call(function, *arguments)


def subflow(name: str, flow: str, source: str | None, output: str, settings: FlowSettings) -> Done:
    from jori.flows.prefect_flow import run_flow

    console.print(f"Running {flow}" + f" for {name}" * (name != flow))
    source, output, *_ = check_aloud(flow, source, output, settings)
    return name, output, run_flow(flow, source, output, settings, name)


def announce(output: str, manifest: Manifest) -> Manifest:
    if as_task.get() and is_seen():
        from jori.flows.serving.display import show_result

        show_result(output, manifest)
    return manifest
