"""Starts the runs that are due, stops those that are paused or cancelled, and closes those whose process has gone.

Prefect's runner serves a fixed list of deployments. Neither it nor a worker can hold a run back for its OUTPUT, stop
one within a task when it is paused, or take its runs along in a kill -9.
"""

import logging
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
from prefect.client.schemas.actions import LogCreate
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling, Crashed, Failed, Pending

from jori.flows.serving.deployments import TAG, served_deployments
from jori.flows.serving.parameters import location
from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.prefect_server import without_retries
from jori.infra.progress import console
from jori.infra.run_process import RunProcess

_POLL_SECONDS = 1
_READY_SECONDS = 20  # Prefect shows a deployment as not ready after 60
_OURS = {"tags": {"all_": [TAG]}, "deployment_id": {"is_null_": False}}
_UNDER_WAY = {"type": {"any_": [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]}}
_STOPPED = "`jori serve` was stopped. The next run goes on from the finished work."


class _Started(NamedTuple):
    process: RunProcess
    output: str


@dataclass
class Dispatcher:
    client: SyncPrefectClient
    in_file: Mapping[UUID, Mapping[str, Any]]  # the settings that the file names, by deployment
    runs_at_once: int
    start_process: Callable[[dict[str, Any]], RunProcess]
    started: dict[UUID, _Started] = field(default_factory=dict)
    endings: dict[UUID, State] = field(default_factory=dict)  # for runs that could not report their own
    ready_until: float = 0

    def serve(self) -> None:
        """Until interrupted. A round that fails can be done again, and runs go on meanwhile."""
        answering = True
        with without_retries():
            try:
                while True:
                    try:
                        self._close_ended()
                        self._stop_unwanted()
                        self._start_due()
                        self._show_ready()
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
        for run in self._runs(**_OURS, state=_UNDER_WAY):
            if run.id not in self.started:
                ending = self.endings.get(run.id) or Crashed(message=_STOPPED)
                ending = Cancelled() if run.state_type == StateType.CANCELLING else ending
                self._close_parts(run.id, ending)
                self._end(run.id, ending)
        for run_id in self.endings:  # a paused run keeps its state, but its stages have stopped
            self._close_parts(run_id, Cancelled(message="The run was stopped."))
        self.endings.clear()

    def _close_parts(self, run_id: UUID, state: State) -> None:
        for subflow in self._runs(parent_flow_run_id={"any_": [run_id]}, state=_UNDER_WAY):
            self._close_parts(subflow.id, state)
            self.client.set_flow_run_state(subflow.id, state, force=True)
        stages = TaskRunFilter.model_validate({"flow_run_id": {"any_": [run_id]}, "state": _UNDER_WAY})
        for stage in self.client.read_task_runs(task_run_filter=stages):
            self.client.set_task_run_state(stage.id, state, force=True)

    def _end(self, run_id: UUID, state: State) -> None:
        """The message goes in the log too, since a run's page opens on that."""
        if state.message:
            level = logging.INFO if state.is_cancelled() else logging.ERROR
            now = datetime.now(UTC)
            line = LogCreate(name="jori.serve", level=level, message=state.message, timestamp=now, flow_run_id=run_id)
            self.client.create_logs([line])
        self.client.set_flow_run_state(run_id, state, force=True)

    def _stop_unwanted(self) -> None:
        """Those that were cancelled, paused or deleted. One that was resumed or retried starts again afterwards."""
        if not self.started:
            return
        ids = {"any_": list(self.started)}
        for subflow in self._runs(parent_flow_run_id=ids, state={"type": {"any_": [StateType.CANCELLING]}}):
            if subflow.parent_task_run_id:  # the whole cannot go on without it
                parent = self.client.read_task_run(subflow.parent_task_run_id).flow_run_id
                self.client.set_flow_run_state(str(parent), Cancelling())
        unwanted = [StateType.CANCELLING, StateType.CANCELLED, StateType.PAUSED, StateType.SCHEDULED]
        wanted = {run.id for run in self._runs(id=ids, state={"type": {"not_any_": unwanted}})}
        for run_id in self.started.keys() - wanted:
            self.started[run_id].process.stop()

    def _runs(self, **conditions: Any) -> list[FlowRun]:
        wanted, oldest_first = FlowRunFilter.model_validate(conditions), FlowRunSort.EXPECTED_START_TIME_ASC
        return self.client.read_flow_runs(flow_run_filter=wanted, sort=oldest_first)

    def _show_ready(self) -> None:
        """Prefect takes this request for a sign of life. It writes to the database, so it is not the one to poll."""
        if time.monotonic() > self.ready_until:
            ids = [deployment.id for deployment in served_deployments(self.client)]
            self.client.get_scheduled_flow_runs_for_deployments(ids, limit=1)
            self.ready_until = time.monotonic() + _READY_SECONDS

    def _start_due(self) -> None:
        scheduled = {"type": {"any_": [StateType.SCHEDULED]}}
        due = self._runs(**_OURS, state=scheduled, next_scheduled_start_time={"before_": datetime.now(UTC)})
        latest = {_schedule_of(run): run.id for run in due}
        for run in due:
            if (schedule := _schedule_of(run)) and run.id != latest[schedule]:
                self.client.set_flow_run_state(run.id, Cancelled(name="Skipped", message="A later run is due."))
            elif run.id not in self.started and len(self.started) < self.runs_at_once:
                try:
                    self._start(run)
                except (UserError, OSError) as error:
                    self._end(run.id, Failed(message=str(error)))

    def _start(self, run: FlowRun) -> None:
        """Unless another run is writing to the same output."""
        assert run.deployment_id
        source, output = location(run.parameters, "source"), location(run.parameters, "output")
        if not output:
            raise UserError("A run needs an output. Give one to the run, its schedule or its deployment.")
        output = storage.output_folder(output)
        if any(started.output == output for started in self.started.values()):
            return
        deployment, flow = self.client.read_deployment(run.deployment_id), self.client.read_flow(run.flow_id).name
        if self.client.set_flow_run_state(run.id, Pending()).status == SetStateStatus.ACCEPT:
            console.print(f"Starting {run.name}, a run of {flow}/{deployment.name}")
            job = {
                "id": str(run.id),
                "flow": flow,
                "source": source,
                "output": output,
                "in_file": self.in_file.get(deployment.id, {}),
                "deployed": deployment.parameters,
                "parameters": run.parameters,
                "scheduled": run.auto_scheduled,
            }
            self.started[run.id] = _Started(self.start_process(job), output)


def _schedule_of(run: FlowRun) -> UUID | None:
    """None once someone has asked for the run again."""
    if run.auto_scheduled and run.state_name in ("Scheduled", "Late"):
        return run.created_by.id if run.created_by else run.deployment_id
    return None
