"""Makes Prefect's deployments match the plan."""

from collections.abc import Sequence
from importlib.metadata import version
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.variables import Variable

from jori.flows.serving.config import Planned
from jori.flows.serving.display import REPORT_URL
from jori.flows.serving.form import form_schema
from jori.infra.errors import RunError
from jori.infra.prefect_server import without_retries

TAG = "jori-serve"  # on each deployment, and so on its runs


def connected() -> SyncPrefectClient:
    return get_client(sync_client=True)


def deploy(client: SyncPrefectClient, plan: Sequence[Planned], report_url: str) -> dict[UUID, Planned]:
    """Those of an earlier start that are not in the plan go, with their schedules. Their runs stay."""
    Variable.set(REPORT_URL, report_url, overwrite=True)
    deployed = {_create(client, planned): planned for planned in plan}
    for old in client.read_deployments(deployment_filter=DeploymentFilter.model_validate({"tags": {"all_": [TAG]}})):
        if old.id not in deployed:
            client.delete_deployment(old.id)
    return deployed


def _create(client: SyncPrefectClient, planned: Planned) -> UUID:
    deployment = planned.deployment
    schedules = [CronSchedule(cron=deployment.cron, timezone=deployment.timezone)] if deployment.cron else []
    parameters = {"source": deployment.source, "output": deployment.output, "settings": planned.given}
    return client.create_deployment(
        client.create_flow_from_name(deployment.flow),
        planned.name,
        version=version("jori"),
        description=planned.settings.__doc__,
        tags=[TAG],
        schedules=[DeploymentScheduleCreate(schedule=schedule) for schedule in schedules],
        parameters={name: value for name, value in parameters.items() if value},
        parameter_openapi_schema=form_schema(planned.settings),
        enforce_parameter_schema=True,
    )


def output_of(run_id: UUID) -> str | None:
    try:
        with without_retries(), connected() as client:
            run = client.read_flow_run(run_id)
    except ObjectNotFound:
        return None
    except httpx.HTTPError:
        raise RunError("The Prefect server does not answer.") from None
    return run.parameters.get("output") if run.state and run.state.is_completed() else None
