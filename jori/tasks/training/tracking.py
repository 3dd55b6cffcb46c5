"""Sends a training's metrics to Weights & Biases or MLflow, from the process that launched it.

A thread does the sending, so a tracker that is slow or down holds up no step. Whenever it connects, it asks the
tracker how many rows it has and sends the rest, so each row arrives once, whatever was stopped or lost in between.
"""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Protocol

from jori.infra import storage
from jori.infra.dotted import dotted
from jori.infra.errors import UserError
from jori.infra.signals import print_if_possible
from jori.schemas.train import TrackingSettings
from jori.tasks.training.checkpoints import last_progress
from jori.tasks.training.job import Job, StepRow

Report = Callable[[StepRow], None]
_RETRY_SECONDS = 60.0
_CLOSE_SECONDS = 20.0  # within the 30 that torchrun allows after a signal
_ROWS_PER_REQUEST = 50  # MLflow takes 1,000 values
# Neither library reports to its makers unless the user says so, and stdout is for jori's manifest.
_ENVIRONMENT = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class Tracker(Protocol):
    """Opens the tracked run of this id, or continues it."""

    def __init__(self, job: Job, run_id: str) -> None: ...

    def count_rows(self) -> int: ...

    def send(self, rows: Sequence[StepRow]) -> None: ...

    def close(self, finished: bool) -> None: ...


class Wandb:
    def __init__(self, job: Job, run_id: str) -> None:
        import wandb

        # By default it would also upload the command line, the console's output, the code and the machine's details.
        only_metrics = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            init_timeout=_CLOSE_SECONDS,
            finish_timeout=_CLOSE_SECONDS,
            quiet=True,
        )
        self._run = wandb.init(
            project=job.settings.tracking.project,
            name=_name(job),
            id=run_id,
            resume=None if _wandb_is_offline() else "allow",
            reinit="create_new",
            config=_parameters(job),
            settings=only_metrics,
        )
        self._run.define_metric("*", step_metric="step")

    def count_rows(self) -> int:
        """After a resume, the run's `step` is 0 until it logs again. Its summary comes from the server."""
        return max(self._run.step, self._run.summary.get("_step", -1) + 1)

    def send(self, rows: Sequence[StepRow]) -> None:
        for row in rows:
            # W&B's own step counts the rows, and it drops one that it has. Each stage adds a row before its first step.
            self._run.log({"step": row.step, **_metrics(row)}, step=row.step + row.stage, commit=True)

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class Mlflow:
    def __init__(self, job: Job, run_id: str) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client, project = MlflowClient(), job.settings.tracking.project
        found = self._client.get_experiment_by_name(project)
        experiment = found.experiment_id if found else self._client.create_experiment(project)
        runs = self._client.search_runs([experiment], f"tags.jori_run = '{run_id}'")
        run = runs[0] if runs else self._client.create_run(experiment, tags={"jori_run": run_id}, run_name=_name(job))
        self._id = run.info.run_id
        self._client.update_run(self._id, "RUNNING")
        if not run.data.params:
            self._client.log_batch(self._id, params=[Param(key, str(value)) for key, value in _parameters(job).items()])

    def count_rows(self) -> int:
        return len(self._client.get_metric_history(self._id, "stage"))

    def send(self, rows: Sequence[StepRow]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(key, value, now, row.step) for row in rows for key, value in _metrics(row).items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


_TRACKERS: dict[str, type[Tracker]] = {"wandb": Wandb, "mlflow": Mlflow}


def _name(job: Job) -> str:
    return job.settings.tracking.name or f"{job.output.rpartition('/')[2]}-{job.version[:8]}"


def _parameters(job: Job) -> dict[str, Any]:
    """The settings that decide the result. Those that name servers and keys are not among them."""
    settings = job.settings.model_dump(mode="json", exclude=job.settings.OPERATIONAL)
    return dotted(settings) | {"version": job.version, "output": job.output}


def _metrics(row: StepRow) -> dict[str, float]:
    speed = {"tokens_per_second": row.tokens / row.seconds} if row.tokens and row.seconds else {}
    return row.model_dump(exclude={"step"}, exclude_none=True) | speed


def _wandb_is_offline() -> bool:
    import wandb

    return wandb.setup().settings.mode in ("offline", "dryrun", "disabled")


def _set_defaults() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def check_tracker(settings: TrackingSettings) -> None:
    """Refuses a tracker that could never work, before any weights load. Reaches no server."""
    if not settings.to:
        return
    _set_defaults()
    if not find_spec(settings.to):
        raise UserError(
            f"tracking.to={settings.to} needs jori's extra `{settings.to}`. In the environment that has jori, run: "
            f"pip install 'jori[{settings.to}]'"
        )
    if settings.to == "mlflow" and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise UserError("tracking.to=mlflow needs the address of a tracking server in MLFLOW_TRACKING_URI.")
    if settings.to == "wandb":
        import wandb

        try:
            is_ready = _wandb_is_offline() or wandb.login(prompt=False, verify=False)
        except wandb.Error as error:
            raise UserError(f"Weights & Biases refuses its settings: {_without_secrets(str(error))}") from None
        if not is_ready:
            raise UserError("tracking.to=wandb needs `wandb login`, WANDB_API_KEY or WANDB_MODE=offline.")


def _without_secrets(message: str) -> str:
    """The libraries' errors quote the server's address, which may hold a password."""
    for name in ("WANDB_API_KEY", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"):
        if secret := os.environ.get(name):
            message = message.replace(secret, "***")
    return " ".join(re.sub(r"(?<=://)\S*@", "", message).split())[:300]


def _run_id(job: Job) -> str:
    """Kept with the checkpoints: a run that resumes has the same, and one that starts anew has another."""
    if not storage.stat(path := f"{job.checkpoint_folder}/tracked-run"):
        storage.write(path, secrets.token_hex(8).encode())
    return storage.read(path).decode()


class _Sender(threading.Thread):
    def __init__(self, job: Job) -> None:
        super().__init__(daemon=True)  # a request that hangs must not keep the process alive
        progress = last_progress(job)
        self._job, self._run_id, self._rows = job, _run_id(job), progress.steps if progress else []
        self._sent, self._finished, self._has_warned = 0, False, False
        self._tracker: Tracker | None = None
        self._has_news, self._closing = threading.Event(), threading.Event()

    def add(self, row: StepRow) -> None:
        """After a worker's death, the steps since the last checkpoint are reported again."""
        if not self._rows or (row.step, row.stage) > (self._rows[-1].step, self._rows[-1].stage):
            self._rows.append(row)
            self._has_news.set()

    def close(self, finished: bool) -> None:
        self._finished = finished
        self._closing.set()
        self._has_news.set()
        self.join(_CLOSE_SECONDS)
        if self._sent < len(self._rows):
            self._warn(f"may lack the metrics from step {self._rows[self._sent].step:,} on. They are in OUTPUT.")

    def run(self) -> None:
        is_in_step = False
        while True:
            self._has_news.clear()
            is_last = self._closing.is_set()
            try:
                self._send(is_in_step, is_last)
                is_in_step, self._has_warned = True, False
            except Exception as error:  # each library has many kinds, and none is worth a training
                if not self._has_warned:
                    self._warn(f"failed, and training goes on. {_without_secrets(str(error))}")
                is_in_step, self._has_warned = False, True
            if is_last:
                return
            self._has_news.wait() if is_in_step else self._closing.wait(_RETRY_SECONDS)

    def _send(self, is_in_step: bool, is_last: bool) -> None:
        self._tracker = self._tracker or _TRACKERS[str(self._job.settings.tracking.to)](self._job, self._run_id)
        if not is_in_step:  # a request that failed may have arrived all the same
            self._sent = self._tracker.count_rows()
        while rows := self._rows[self._sent : self._sent + _ROWS_PER_REQUEST]:
            self._tracker.send(rows)
            self._sent += len(rows)
        if is_last:
            self._tracker.close(self._finished)

    def _warn(self, message: str) -> None:
        print_if_possible(f"jori: warning: The tracker {self._job.settings.tracking.to} {message}")


@contextmanager
def tracked(job: Job, report: Report) -> Iterator[Report]:
    """Yields a `report` that also sends each row to the job's tracker, if it has one."""
    if not job.settings.tracking.to:
        yield report
        return
    _set_defaults()
    sender, finished = _Sender(job), False
    sender.start()

    def report_and_send(row: StepRow) -> None:
        sender.add(row)
        report(row)

    try:
        yield report_and_send
        finished = True
    finally:
        sender.close(finished)
