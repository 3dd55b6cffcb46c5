"""Starts the engines around one run, once all that can be refused has been."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any
from uuid import UUID

from jori.flows.catalog import FLOWS, load
from jori.flows.checks import Checked, check_aloud
from jori.infra import storage
from jori.infra.cluster import cluster, is_private
from jori.infra.on_demand import on_demand
from jori.infra.prefect_server import configured_prefect, is_named
from jori.infra.runner import InProcess, Runner
from jori.infra.signals import handling_signals, print_if_possible
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest

if TYPE_CHECKING:
    from jori.tasks.export.write import Exported

_WORTH_A_CLUSTER_BYTES = 4 << 20  # of Parquet; the images that it names are most of the work


def launch(flow: str, source: str | None, output: str, settings: FlowSettings, run_id: UUID | None = None) -> Manifest:
    """`run_id` names a run that Prefect knows of already."""
    checked = check_aloud(flow, source, output, settings)
    arguments = flow, checked.source, checked.output, settings
    try:
        with handling_signals():
            # A private server would only record, where nobody can look, that there was nothing to do.
            if checked.is_unchanged and not is_named() and (is_private() or flow == "train"):
                with on_demand(settings.workers):
                    return load(flow, "start")(*arguments)
            with configured_prefect(wait=run_id is not None) as prefect, _workers(flow, checked, settings), prefect:
                from jori.flows.prefect_flow import run_flow

                return run_flow(*arguments, run_id=run_id)
    except KeyboardInterrupt:
        kept = "the last checkpoint" if flow == "train" else "the finished work"
        print_if_possible(f"Stopped. The same command goes on from {kept}.")
        raise


@contextmanager
def _workers(flow: str, checked: Checked, settings: FlowSettings) -> Iterator[None]:
    if (checked.is_unchanged and flow == "train") or (is_private() and (checked.is_unchanged or checked.is_tiny)):
        with on_demand(settings.workers):
            yield
        return
    with cluster(settings.workers) as runner:
        if flow in FLOWS and (warm_up := load(flow, "warm_up")):
            runner.warm_up(warm_up)  # while Prefect starts
        yield


def export(output: str, format: str, to: str, **options: Any) -> "Exported":
    from jori.tasks.export.write import export_table

    return export_table(_runner_for, output, format, storage.normal(to), **options)


def _runner_for(size: int) -> AbstractContextManager[Runner]:
    """Ray for a job of `size` bytes, unless starting it would take longer than it saves."""
    return cluster(None) if size > _WORTH_A_CLUSTER_BYTES else nullcontext(InProcess())
