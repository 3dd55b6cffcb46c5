"""Makes Prefect's deployments match the file, and keeps what was added or changed in the UI."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled
from prefect.variables import Variable

from jori.flows.catalog import load
from jori.flows.serving.config import Planned
from jori.flows.serving.display import REPORT_URL
from jori.flows.serving.form import blank_fields, form_schema
from jori.flows.serving.parameters import Parameters, named_settings
from jori.infra.errors import RunError, UserError
from jori.infra.hashing import fingerprint
from jori.infra.prefect_server import without_retries
from jori.infra.progress import console
from jori.infra.settings import overridden

TAG = "jori-serve"  # on each deployment, and so on its duplicates and its runs
_FILE_SLUG = "from-file-"


def connected() -> SyncPrefectClient:
    return get_client(sync_client=True)


def served_deployments(client: SyncPrefectClient) -> list[DeploymentResponse]:
    tagged = DeploymentFilter.model_validate({"tags": {"all_": [TAG]}})
    found: list[DeploymentResponse] = []
    while page := client.read_deployments(deployment_filter=tagged, offset=len(found)):
        found += page
    return found


def deploy(client: SyncPrefectClient, plan: Sequence[Planned], report_url: str) -> dict[UUID, Mapping[str, Any]]:
    """Returns the settings that the file names for each deployment that is served."""
    Variable.set(REPORT_URL, report_url, overwrite=True)
    _skip_missed_runs(client)
    served: dict[UUID, Mapping[str, Any]] = {_deploy(client, planned): planned.given for planned in plan}
    for other in served_deployments(client):
        if other.id not in served and _keep_unplanned(client, other):
            served[other.id] = {}
    return served


def _skip_missed_runs(client: SyncPrefectClient) -> None:
    missed = {
        "tags": {"all_": [TAG, "auto-scheduled"]},
        "state": {"name": {"any_": ["Scheduled", "Late"]}},
        "expected_start_time": {"before_": datetime.now(UTC)},
    }
    while runs := client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(missed)):
        for run in runs:
            client.set_flow_run_state(run.id, Cancelled(name="Skipped", message="Nothing was serving."), force=True)


def _deploy(client: SyncPrefectClient, planned: Planned) -> UUID:
    """An edit in the UI lasts until the file's entry changes, which the version's suffix tells."""
    entry = planned.deployment
    name = f"{entry.flow}/{planned.name}"
    in_file = {"source": entry.source, "output": entry.output, "settings": planned.given}
    parameters, suffix = {key: value for key, value in in_file.items() if value}, f"+{fingerprint(in_file)[:8]}"
    try:
        deployment = client.read_deployment_by_name(name)
    except ObjectNotFound:  # it can be run from the moment that it exists, so it is created whole
        created = client.create_deployment(
            client.create_flow_from_name(entry.flow),
            planned.name,
            version=version("jori") + suffix,
            description=planned.settings.__doc__,
            tags=[TAG],
            parameters=blank_fields(entry.flow, planned.settings) | parameters,
            parameter_openapi_schema=form_schema(entry.flow, planned.settings),
            enforce_parameter_schema=True,
        )
        deployment = client.read_deployment(created)
    if (deployment.version or "").endswith(suffix):
        parameters = deployment.parameters
    elif deployment.parameters and deployment.parameters != parameters:
        console.print(f"{name} has changed in the file, which replaces its parameters in Prefect.")
    _update(client, deployment, entry.flow, planned.given, parameters, version=version("jori") + suffix)
    _set_schedule(client, deployment, CronSchedule(cron=entry.cron, timezone=entry.timezone) if entry.cron else None)
    return deployment.id


def _keep_unplanned(client: SyncPrefectClient, deployment: DeploymentResponse) -> bool:
    """Deletes one that only the file of an earlier start asked for. Its runs stay."""
    flow = client.read_flow(deployment.flow_id).name
    if deployment.version:  # which the UI does not give to a duplicate
        name = f"{flow}/{deployment.name}"
        if all((schedule.slug or "").startswith(_FILE_SLUG) for schedule in deployment.schedules):
            client.delete_deployment(deployment.id)
            console.print(f"{name} is no longer in the file, and was deleted.")
            return False
        _set_schedule(client, deployment, None)
        console.print(f"{name} is no longer in the file, but has a schedule from the UI. Delete it there to end it.")
    _update(client, deployment, flow, {}, deployment.parameters)
    return True


def _update(
    client: SyncPrefectClient,
    deployment: DeploymentResponse,
    flow: str,
    in_file: Mapping[str, Any],
    parameters: Parameters,
    **fields: Any,
) -> None:
    """Gives it this release's form. Creating it again would delete its schedules."""
    try:
        named = named_settings(flow, in_file, parameters, {})
        settings = overridden(load(flow, "settings"), named, [])
    except UserError as error:
        console.print(f"Edit {flow}/{deployment.name} in the UI, since its runs will fail: {error}")
        return
    update = DeploymentUpdate(
        tags=sorted({TAG, *deployment.tags}),
        parameters=blank_fields(flow, settings) | dict(parameters),
        parameter_openapi_schema=form_schema(flow, settings),
        enforce_parameter_schema=True,
        **fields,
    )
    client.update_deployment(deployment.id, update)


def _set_schedule(client: SyncPrefectClient, deployment: DeploymentResponse, wanted: CronSchedule | None) -> None:
    """The file's schedule is known by its slug, so it stays as the UI left it until the file names another."""
    slug = wanted and _FILE_SLUG + fingerprint(wanted.cron, wanted.timezone)[:8]
    missing = wanted
    for schedule in deployment.schedules:
        if wanted and schedule.slug == slug:
            missing = None
        elif (schedule.slug or "").startswith(_FILE_SLUG):
            client.delete_deployment_schedule(deployment.id, schedule.id)
        elif "+" not in (deployment.version or "+") and schedule.schedule == wanted and not schedule.parameters:
            client.delete_deployment_schedule(deployment.id, schedule.id)  # the file's, from before it had a slug
    if missing:
        client.create_deployment_schedules(deployment.id, [DeploymentScheduleCreate(schedule=missing, slug=slug)])


def output_of(run_id: UUID) -> str | None:
    try:
        with without_retries(), connected() as client:
            run = client.read_flow_run(run_id)
    except ObjectNotFound:
        return None
    except httpx.HTTPError:
        raise RunError("The Prefect server does not answer.") from None
    return run.parameters.get("output") if run.state and run.state.is_completed() else None
