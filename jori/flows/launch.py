"""Starts the engines around one run, once all that can be refused has been."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any
from uuid import UUID

from jori.flows.catalog import FLOWS, load
from jori.flows.checks import check_aloud
from jori.infra import storage
from jori.infra.cluster import cluster
from jori.infra.prefect_server import configured_prefect
from jori.infra.runner import InProcess, Runner
from jori.infra.signals import handling_signals, print_if_possible
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest

if TYPE_CHECKING:
    from jori.tasks.export.write import Exported

_WORTH_A_CLUSTER_BYTES = 4 << 20  # of Parquet; the images that it names are most of the work


def launch(flow: str, source: str | None, output: str, settings: FlowSettings, run_id: UUID | None = None) -> Manifest:
    """`run_id` names a run that Prefect knows of already."""
    source, output, needs_ray, _ = check_aloud(flow, source, output, settings)
    try:
        with (
            handling_signals(),
            configured_prefect(wait=run_id is not None) as prefect,
            cluster(settings.workers) if needs_ray else nullcontext() as runner,
        ):
            if runner and flow in FLOWS and (warm_up := load(flow, "warm_up")):
                runner.warm_up(warm_up)  # while Prefect starts
            with prefect:
                from jori.flows.skeleton import run_flow

                return run_flow(flow, source, output, settings, run_id=run_id)
    except KeyboardInterrupt:
        kept = "the last checkpoint" if flow == "train" else "the finished work"
        print_if_possible(f"Stopped. The same command goes on from {kept}.")
        raise


def export(output: str, format: str, to: str, **options: Any) -> "Exported":
    from jori.tasks.export.write import export_table

    return export_table(_runner_for, output, format, storage.normal(to), **options)


def _runner_for(size: int) -> AbstractContextManager[Runner]:
    """Ray for a job of `size` bytes, unless starting it would take longer than it saves."""
    return cluster(None) if size > _WORTH_A_CLUSTER_BYTES else nullcontext(InProcess())
