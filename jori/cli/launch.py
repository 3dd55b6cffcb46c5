"""Starts the engines around one run."""

from contextlib import AbstractContextManager, nullcontext

from jori.cli.flows import load
from jori.infra.cluster import cluster
from jori.infra.errors import UserError, describe
from jori.infra.prefect_server import configured_prefect
from jori.infra.progress import console
from jori.infra.runner import InProcess, Runner
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest
from jori.tasks.run import prepare_run

_WORTH_A_CLUSTER_BYTES = 4 << 20  # of Parquet; the images that it names are most of the work


def launch(flow: str, source: str | None, output: str, settings: FlowSettings) -> Manifest:
    if source is None:
        raise UserError(f"The {flow} flow needs --source: a file, folder or quoted glob, local or s3://.")
    try:
        run = prepare_run(flow, source, output, settings, load(flow, "find"))
        load(flow, "check_input")(run)
    except ConnectionError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {describe(error)}") from None
    source, output = run.source.given, run.output
    console.print(f"Reading {len(run.source.stamps):,} file(s) from {source}")
    try:
        with configured_prefect() as prefect, cluster(settings.workers) as runner:
            runner.warm_up(load(flow, "warm_up"))  # while Prefect starts
            with prefect:
                return load(flow, "flow")(source, output, settings)
    except KeyboardInterrupt:
        console.print("Stopped. The same command goes on from the finished shards.")
        raise


def runner_for(size: int) -> AbstractContextManager[Runner]:
    """Ray for a job of `size` bytes, unless starting it would take longer than it saves."""
    return cluster(None) if size > _WORTH_A_CLUSTER_BYTES else nullcontext(InProcess())
