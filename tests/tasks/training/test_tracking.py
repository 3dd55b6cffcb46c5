"""Metrics reach Weights & Biases and MLflow, through their real libraries and without a network."""

import json
import os
import socket
import struct
from unittest import mock

import pytest

from jori.tasks.training import tracking
from tests.helpers import read_table
from tests.tasks.training.data_inputs import model_folder
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401
from tests.tasks.training.test_method_runs import stop_at
from tests.train_runs import conversations, train_here

SECRET = "5ec2e7" * 6 + "5ec2"
STAGES = ["stages=[{steps: 3}, {steps: 2}]", "checkpoints.every=2"]
STEPS = [0, 1, 2, 3, 3, 4, 5]  # each stage has a row before its first step


@pytest.fixture
def train(tmp_path, monkeypatch):
    """The environment is put back afterwards, with what jori and the libraries add to it."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "MLF"))}
    folders = dict.fromkeys(("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    with mock.patch.dict(os.environ, environment | folders | {"NETRC": str(tmp_path / "netrc")}, clear=True):
        source = conversations(tmp_path / "data", 20)
        yield lambda *settings: train_here(source, tmp_path / "out", model_folder("idefics3"), *STAGES, *settings)


@pytest.fixture
def mlflow_runs(tmp_path, train):
    os.environ.update(MLFLOW_TRACKING_URI=(tmp_path / "mlruns").as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
    client = pytest.importorskip("mlflow").MlflowClient()
    return client, lambda: client.search_runs([client.get_experiment_by_name("jori").experiment_id])


@pytest.fixture
def wandb(train):
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_BASE_URL=f"http://127.0.0.1:{closed_port()}")
    yield (library := pytest.importorskip("wandb"))
    library.teardown()


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def losses(tmp_path):
    return [(row["step"], row["loss"]) for row in read_table(tmp_path / "out", "steps")]


def wandb_records(file):
    """The file is a LevelDB log after 7 bytes of its own: blocks of 32 KiB, which hold records in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = file.read_bytes(), 7, b""
    while place < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        pieces, place = pieces + content[place + 7 : place + 7 + length], place + 7 + length
        place += left if (left := -place % 32_768) < 7 else 0
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def test_a_resumed_training_continues_its_mlflow_run_and_has_each_step_once(tmp_path, train, mlflow_runs, monkeypatch):
    client, runs = mlflow_runs
    stop_at(monkeypatch, 2)  # step 1 is sent, and then lost for want of a checkpoint
    assert train("tracking.to=mlflow") == 130
    assert [run.info.status for run in runs()] == ["KILLED"]
    assert train("tracking.to=mlflow") == 0
    (run,) = runs()
    history = {name: client.get_metric_history(run.info.run_id, name) for name in ("stage", "loss", "held_out_loss")}
    assert [metric.step for metric in history["stage"]] == STEPS and run.info.status == "FINISHED"
    assert [(metric.step, metric.value) for metric in history["loss"]] == losses(tmp_path)
    assert [metric.step for metric in history["held_out_loss"]] == [0, 3, 3, 5]
    assert run.data.params["optimiser.learning_rate"] == "0.01" and "grpo.url" not in run.data.params


def test_tracking_can_begin_midway_and_catches_up_after_an_outage(tmp_path, train, mlflow_runs, monkeypatch, capsys):
    client, runs = mlflow_runs
    stop_at(monkeypatch, 3)
    assert train() == 130
    send, failures = tracking.Mlflow.send, [TimeoutError("The reply was lost.")]

    def arrives_but_fails(tracker, rows):
        send(tracker, rows)
        if failures:
            raise failures.pop()

    monkeypatch.setattr(tracking.Mlflow, "send", arrives_but_fails)
    assert train("tracking.to=mlflow") == 0
    messages = capsys.readouterr().err
    assert "from the checkpoint of step 2" in messages and messages.count("training goes on") == 1
    assert [metric.step for metric in client.get_metric_history(runs()[0].info.run_id, "stage")] == STEPS
    assert train() == 0 and "is trained already" in capsys.readouterr().err


def test_a_tracker_that_is_down_costs_only_a_warning_without_its_password(tmp_path, train, capsys):
    pytest.importorskip("mlflow")
    address = f"http://kim:{SECRET}@127.0.0.1:{closed_port()}"
    os.environ.update(MLFLOW_TRACKING_URI=address, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    assert train("tracking.to=mlflow") == 0 and len(losses(tmp_path)) == 5
    messages = " ".join("".join(capsys.readouterr()).split())
    assert "training goes on" in messages and "lack the metrics from step 0 on" in messages and SECRET not in messages


def test_wandb_gets_every_row_under_one_id_and_no_key(tmp_path, train, wandb, monkeypatch):
    os.environ.update(WANDB_MODE="offline", WANDB_API_KEY=SECRET)
    stop_at(monkeypatch, 3)
    assert train("tracking.to=wandb") == 130
    (stopped,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    stopped.parent.rename(tmp_path / "stopped")  # a folder's name is exact only to the second
    assert train("tracking.to=wandb", "tracking.project=charts") == 0
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert file.name == stopped.name and [row["step"] for row in rows] == STEPS
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == losses(tmp_path)
    assert {record.run.project for record in records if record.HasField("run")} == {"charts"}
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_tracker_that_cannot_work_is_refused_before_training(tmp_path, train, wandb, monkeypatch, capsys):
    assert train("tracking.to=wandb") == 2 and "WANDB_API_KEY" in capsys.readouterr().err
    assert train("tracking.to=mlflow") == 2 and "MLFLOW_TRACKING_URI" in capsys.readouterr().err
    monkeypatch.setattr(tracking, "find_spec", lambda _: None)
    assert train("tracking.to=mlflow") == 2 and "jori[mlflow]" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
