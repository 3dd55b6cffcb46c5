"""What a run shows in Prefect besides its stages: its log, progress, funnel, scores and the link to its report."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.artifacts import create_link_artifact, create_table_artifact
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from rich.progress import Task

from jori.infra.plurals import count_of
from jori.infra.prefect_server import without_retries
from jori.infra.progress import Watcher, status, watched
from jori.infra.web_server import report_link
from jori.schemas.manifest import Manifest

REPORT_URL = "jori_report_url"  # a Prefect variable, which `jori serve` sets
_UPDATE_SECONDS = 2


@contextmanager
def showing_work() -> Iterator[None]:
    bars: dict[str, Task] = {}
    over = threading.Event()
    sender = threading.Thread(target=_send_progress, args=(flow_run.id, bars, over), daemon=True)
    sender.start()
    try:
        with watched(Watcher(get_run_logger().info, lambda bar: bars.update({bar.description: bar}))):
            yield
    finally:
        over.set()
        sender.join(_UPDATE_SECONDS)


def _send_progress(run_id: UUID, bars: dict[str, Task], over: threading.Event) -> None:
    """From a thread, so that the work never waits for Prefect. What fails is sent the next time.

    The UI lists artifacts in random order, so a bar goes when it is full, and a finished run has only its results.
    """
    artifacts: dict[str, UUID] = {}
    sent: dict[str, str] = {}
    with without_retries(), get_client(sync_client=True) as client:
        while not over.wait(_UPDATE_SECONDS):
            with suppress(httpx.HTTPError, ObjectNotFound):
                for label, bar in bars.copy().items():
                    text, share = status(bar), round(bar.percentage, 1)
                    if not bar.total or text == sent.get(label):
                        continue
                    if bar.finished:
                        if label in artifacts:
                            client.delete_artifact(artifacts.pop(label))
                    elif label in artifacts:
                        client.update_artifact(artifacts[label], ArtifactUpdate(data=share, description=text))
                    else:
                        new = ArtifactCreate(type="progress", data=share, description=text, flow_run_id=run_id)
                        artifacts[label] = client.create_artifact(new).id
                    sent[label] = text


def _remove_artifacts(run_id: UUID) -> None:
    """Its last bars, and whatever an earlier attempt has left."""
    with get_client(sync_client=True) as client:
        for artifact in client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run_id]})):
            with suppress(ObjectNotFound):
                client.delete_artifact(artifact.id)


def show_result(output: str, manifest: Manifest) -> None:
    logger, report = get_run_logger(), f"{output}/{manifest.report}"
    for warning in manifest.warnings:
        logger.warning(warning)
    work = f"measured {manifest.work.measured:,}; made {manifest.work.model_calls:,} model calls"
    logger.info(f"{_kept(manifest)}Version {manifest.version}; {work}. Report: {report}")
    _remove_artifacts(flow_run.id)
    rows = [
        {"name": stage.name, "unit": stage.unit, "in": stage.entered, "rejected": stage.rejected}
        | {"kept": stage.entered - stage.rejected}
        for stage in manifest.stages
    ]
    create_table_artifact(rows, f"{manifest.flow}-funnel", f"{_kept(manifest)}Version {manifest.version}; {work}.")
    if scored := manifest.ablation or manifest.evaluation:
        create_table_artifact([score.model_dump() for score in scored.scores], f"{manifest.flow}-scores", "Scores")
    if server := get_client(sync_client=True).read_variable_by_name(REPORT_URL):
        link = report_link(str(server.value), flow_run.id, manifest.report)
        create_link_artifact(link, "Open the report", f"{manifest.flow}-report", f"{_kept(manifest)}`{report}`")


def _kept(manifest: Manifest) -> str:
    if "kept" not in manifest.tables:
        return ""
    last = manifest.stages[-1]
    entered = next(stage.entered for stage in manifest.stages if stage.unit == last.unit)
    return f"Kept {last.entered - last.rejected:,} of {count_of(entered, last.unit)}. "
