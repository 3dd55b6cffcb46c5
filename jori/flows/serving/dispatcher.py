"""Starts the runs that are due, stops those that are cancelled, and closes those whose process has gone.

Prefect's own runner would keep a crashed run's turn until a lease ran out, and its runs outlive a kill -9.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, SetStateStatus, State, StateType
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.responses import FlowRunResponse
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, Failed, Pending

from jori.flows.serving.config import Planned
from jori.flows.serving.deployments import TAG
from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.prefect_server import without_retries
from jori.infra.progress import console
from jori.infra.run_process import RunProcess

_POLL_SECONDS = 1
_UNDER_WAY = {"type": {"any_": [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]}}
_STOPPED = "`jori serve` was stopped. The next run goes on from the finished work."


class _Started(NamedTuple):
    process: RunProcess
    output: str


@dataclass
class Dispatcher:
    client: SyncPrefectClient
    deployed: Mapping[UUID, Planned]
    runs_at_once: int
    start_process: Callable[[dict[str, Any]], RunProcess]
    since: datetime = field(default_factory=lambda: datetime.now(UTC))
    started: dict[UUID, _Started] = field(default_factory=dict)
    endings: dict[UUID, State] = field(default_factory=dict)  # for runs that could not report their own

    def serve(self) -> None:
        """Until interrupted. A round that fails can be done again, and runs go on meanwhile."""
        answering = True
        with without_retries():
            try:
                while True:
                    try:
                        self._close_ended()
                        self._start_due()
                        answering = True
                    except ObjectNotFound:  # deleted just now
                        pass
                    except httpx.HTTPError as error:
                        if answering:
                            console.print(f"Waiting for the Prefect server: {error}")
                        answering = False
                    time.sleep(_POLL_SECONDS)
            finally:
                self._stop_all()

    def _stop_all(self) -> None:
        for started in self.started.values():
            started.process.stop()
        while self.started:
            self.started.popitem()[1].process.finish()
        with suppress(httpx.HTTPError, ObjectNotFound):  # the next start does it
            self._close_ended()

    def _close_ended(self) -> None:
        # Processes first: a run that is still under way after its process ended will stay so.
        for run_id in [run_id for run_id, started in self.started.items() if started.process.is_over()]:
            status, message = self.started.pop(run_id).process.finish()
            refused = message and status in (1, 2)
            crash = f"Its process ended with status {status}. The next run goes on from the finished work."
            self.endings[run_id] = Failed(message=message) if refused else Crashed(message=crash)
        under_way = self._runs(tags={"all_": [TAG]}, deployment_id={"is_null_": False}, state=_UNDER_WAY)
        for run in under_way:
            if run.id not in self.started:
                ending = self.endings.get(run.id) or Crashed(message=_STOPPED)
                self._close(run.id, Cancelled() if run.state_type == StateType.CANCELLING else ending)
        self.endings.clear()
        if self.started:
            unwanted = {"type": {"not_any_": [StateType.CANCELLING, StateType.CANCELLED]}}
            wanted = {run.id for run in self._runs(id={"any_": list(self.started)}, state=unwanted)}
            for run_id in self.started.keys() - wanted:  # cancelled or deleted
                self.started[run_id].process.stop()

    def _close(self, run_id: UUID, state: State) -> None:
        for subflow in self._runs(parent_flow_run_id={"any_": [run_id]}, state=_UNDER_WAY):
            self._close(subflow.id, state)
        stages = TaskRunFilter.model_validate({"flow_run_id": {"any_": [run_id]}, "state": _UNDER_WAY})
        for stage in self.client.read_task_runs(task_run_filter=stages):
            self.client.set_task_run_state(stage.id, state, force=True)
        self.client.set_flow_run_state(run_id, state, force=True)

    def _runs(self, **conditions: Any) -> list[FlowRun]:
        return self.client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(conditions))

    def _start_due(self) -> None:
        due = self.client.get_scheduled_flow_runs_for_deployments(list(self.deployed), datetime.now(UTC))
        latest = {run.deployment_id: run.id for run in due if _is_of_a_schedule(run)}  # they come oldest first
        for run in due:
            if _is_of_a_schedule(run) and run.expected_start_time and run.expected_start_time < self.since:
                self.client.set_flow_run_state(run.id, Cancelled(name="Skipped", message="Nothing was serving."))
            elif _is_of_a_schedule(run) and run.id != latest[run.deployment_id]:
                self.client.set_flow_run_state(run.id, Cancelled(name="Skipped", message="A later run is due."))
            elif run.id not in self.started and len(self.started) < self.runs_at_once:
                try:
                    self._start(run)
                except (UserError, OSError) as error:
                    self.client.set_flow_run_state(run.id, Failed(message=str(error)))

    def _start(self, run: FlowRunResponse) -> None:
        """Unless another run is writing to the same output."""
        assert run.deployment_id
        planned = self.deployed[run.deployment_id]
        source, output, override = (run.parameters.get(name) for name in ("source", "output", "settings"))
        # Whoever starts a run may tell Prefect not to check it.
        if not (isinstance(source, str | None) and isinstance(output, str) and isinstance(override, dict | None)):
            raise UserError("A run needs an output. That and the source are text, and the settings a mapping.")
        output = storage.output_folder(output)
        if any(started.output == output for started in self.started.values()):
            return
        if self.client.set_flow_run_state(run.id, Pending()).status == SetStateStatus.ACCEPT:
            flow = planned.deployment.flow
            console.print(f"Starting {run.name}, a run of {flow}/{planned.name}")
            job: dict[str, Any] = {
                "id": str(run.id),
                "flow": flow,
                "source": source,
                "output": output,
                "settings": planned.given,
            }
            job |= {"override": override or {}, "scheduled": run.auto_scheduled}
            self.started[run.id] = _Started(self.start_process(job), output)


def _is_of_a_schedule(run: FlowRunResponse) -> bool:
    """Not so once someone has asked for it again."""
    return run.auto_scheduled and run.state_name in ("Scheduled", "Late")
