"""What every curation flow is made of."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from prefect import get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext

from jori.flows.catalog import load
from jori.flows.checks import check
from jori.infra.cluster import cluster
from jori.infra.progress import console
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest
from jori.tasks.run import AnySettings, Find, Run, find_shards, prepare_run, working
from jori.tasks.subflows import Done

Result = TypeVar("Result")


@contextmanager
def curation(
    flow: str, source: str, output: str, settings: AnySettings, find: Find = find_shards
) -> Iterator[Run[AnySettings]]:
    run = prepare_run(flow, source, output, settings, find)
    with cluster(settings.workers) as runner, working(run, runner):
        yield run


def step(function: Callable[..., Result], *arguments: Any) -> Result:
    """Inside a flow, run a function as a Prefect task. It fans out plain Ray tasks, which are far cheaper."""
    if FlowRunContext.get() is None:
        return function(*arguments)
    as_task = task(name=function.__name__, cache_policy=NO_CACHE, persist_result=False)
    # Closed over, since Prefect would walk through every shard of every argument.
    return as_task(lambda: function(*arguments))()


def subflow(name: str, flow: str, source: str | None, output: str, settings: FlowSettings) -> Done:
    console.print(f"{flow}: {name}")
    source, output, _ = check(flow, source, output, settings)
    # A name is a format string to Prefect, unless a function gives it.
    return name, output, load(flow, "flow").with_options(flow_run_name=lambda: name)(source, output, settings)


def announce(output: str, manifest: Manifest) -> Manifest:
    for warning in manifest.warnings:
        get_run_logger().warning(warning)
    rows = [stage.model_dump(include={"name", "entered", "rejected"}) for stage in manifest.stages]
    create_table_artifact(rows, f"{manifest.flow}-funnel", f"Report: {output}/{manifest.report}")
    return manifest
