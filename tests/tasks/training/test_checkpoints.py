"""Stopping and resuming, and the model that a run leaves, in one process."""

import json
import os

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from jori.cli import exit_status
from jori.infra import storage, versions
from jori.infra.storage import s3
from jori.tasks.training import checkpoints as tensor_store
from jori.tasks.training import loop, models
from tests.exactness import tuned_for_cpu
from tests.helpers import TEXT_ONLY, article, curate, document, read_table, write_jsonl
from tests.tiny_models import tiny_model
from tests.train_runs import conversations, losses, tied_model, train_here

SIX = ("steps=6", "checkpoints.every=2")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tied_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return conversations(tmp_path_factory.mktemp("chats"))


def stopped(source, output, model, *assignments, before="000000004/progress.json"):
    """Stops where a kill does the most harm: with a checkpoint all but written."""
    write, refused = storage.write, []

    def failing(path, *arguments):
        if path.endswith(before):
            refused.append(path)
            raise OSError(28, "No space left on device", path)
        write(path, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "write", failing)
        assert train_here(source, output, model, *assignments) == 1
    assert refused


def checkpoints(output):
    return [
        int(file.path.split("/")[-2]) for file in storage.list_files(f"{output}/checkpoints") if "progress" in file.path
    ]


def trained(output):
    folder = f"{output}/{versions.current(str(output)).training.model}"
    loaded, problems = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    return loaded


@pytest.mark.parametrize("way", ["precision=float32", "precision=mixed", "precision=bfloat16", "lora.rank=2"])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(chats, model, tmp_path, way, capsys):
    staged = ("stages=[{steps: 3}, {steps: 3}]", "checkpoints.every=2", way)
    assert train_here(chats, tmp_path / "whole", model, *staged) == 0
    stopped(chats, tmp_path / "out", model, *staged, before="000000003/progress.json")
    stopped(chats, tmp_path / "out", model, *staged)
    assert checkpoints(tmp_path / "out") == [2, 3]
    capsys.readouterr()
    assert train_here(chats, tmp_path / "out", model, *staged) == 0

    assert "Step 2 of" not in capsys.readouterr().err and checkpoints(tmp_path / "out") == [4, 6]
    assert losses(tmp_path / "out") == losses(tmp_path / "whole")
    assert [row["step"] for row in read_table(tmp_path / "out", "held_out")] == [0, 3, 3, 6]
    assert versions.current(f"{tmp_path}/out").stages == versions.current(f"{tmp_path}/whole").stages
    after, expected = (trained(tmp_path / name) for name in ("out", "whole"))
    torch.testing.assert_close(after.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert after.dtype == (torch.bfloat16 if way in ("precision=mixed", "precision=bfloat16") else torch.float32)
    (log,) = tmp_path.glob("out/versions/*/tensorboard/*")
    events = LegacyEventFileLoader(str(log)).Load()
    assert [event.step for event in events for value in event.summary.value if value.tag == "loss"] == [*range(1, 7)]


@pytest.mark.parametrize(
    ("family", "way"), [("qwen3_vl", "lora.rank=2"), ("qwen2_5_vl", "seed=1"), ("idefics3", "lora.rank=2")]
)
def test_the_saved_model_is_the_trained_one(chats, tmp_path, monkeypatch, family, way):
    monkeypatch.setattr(models, "_FILE_BYTES", 20_000)
    assert train_here(chats, tmp_path / "first", tiny_model(tmp_path / "model", family), "steps=4", way) == 0
    assert train_here(chats, tmp_path / "second", tmp_path / "first", "steps=1", way) == 0

    first, second = (versions.current(f"{tmp_path}/{name}") for name in ("first", "second"))
    before, after = first.training.held_out_loss
    assert after < before - 0.01 and second.training.held_out_loss[0] == pytest.approx(after, rel=1e-5)
    assert (tmp_path / "first/pins" / first.version).exists()
    assert trained(tmp_path / "first").generate(torch.tensor([[5, 6]]), max_new_tokens=3, min_new_tokens=3).shape == (
        1,
        5,
    )
    (index,) = tmp_path.glob("first/checkpoints/*/*/index.pickle")
    stored = tensor_store.TensorReader(str(index.parent)).read_metadata().state_dict_metadata
    assert any("embed_tokens" in name for name in stored) == ("lora" not in way)


def test_a_run_in_float32_resumes_on_working_copies_and_those_resume_bit_for_bit(chats, model, tmp_path, capsys):
    for name in ("once", "twice"):
        stopped(chats, tmp_path / name, model, *SIX)
    with tuned_for_cpu(bfloat16=True):
        stopped(chats, tmp_path / "twice", model, *SIX, before="000000006/progress.json")
        assert [train_here(chats, tmp_path / name, model, *SIX) for name in ("once", "twice")] == [0, 0]
    assert "from the checkpoint of step 4" in capsys.readouterr().err
    assert losses(tmp_path / "once") == losses(tmp_path / "twice")
    assert trained(tmp_path / "once").dtype == torch.bfloat16

    assert train_here(chats, tmp_path / "float32", model, *SIX) == 0
    mixed, exact = (versions.current(f"{tmp_path}/{name}").training.held_out_loss for name in ("once", "float32"))
    assert mixed[1] == pytest.approx(exact[1], rel=0.01) and mixed[1] < 0.9 * mixed[0]


def test_in_s3_from_a_model_in_s3(chats, model, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(s3, "_MAX_BYTES_PER_REQUEST", 10_000)
    monkeypatch.setattr(tensor_store, "_FILE_BYTES", 100_000)
    for file in storage.list_files(model):
        storage.write(f"{bucket}/model{file.path.removeprefix(model)}", storage.read(file.path))
    stopped(chats, f"{bucket}/out", f"{bucket}/model", *SIX)
    assert train_here(chats, f"{bucket}/out", f"{bucket}/model", *SIX, "checkpoints.keep=1") == 0
    assert train_here(chats, tmp_path / "local", model, *SIX) == 0
    assert losses(f"{bucket}/out") == losses(tmp_path / "local") and checkpoints(f"{bucket}/out") == [6]
    assert storage.list_files(f"{bucket}/out/{versions.current(f'{bucket}/out').training.tensorboard}")


def test_a_stopped_run_goes_on_with_the_version_that_it_pinned(model, tmp_path, capsys):
    def curated(count):
        write_jsonl(tmp_path / "in/all.jsonl", [document(number, article(number)) for number in range(count)])
        return curate(tmp_path / "in", tmp_path / "data", TEXT_ONLY).manifest.version

    def trained_on():
        assert train_here(tmp_path / "data", tmp_path / "out", model, *SIX) == 0
        notes = tmp_path / "out" / versions.current(f"{tmp_path}/out").training.model / "jori.json"
        return json.loads(notes.read_text())["datasets"][0]["version"]

    old = curated(10)
    stopped(tmp_path / "data", tmp_path / "out", model, *SIX)
    new = curated(12)
    assert (tmp_path / "data/pins" / old).exists()
    assert trained_on() == old and "from the checkpoint of step 2" in capsys.readouterr().err
    assert trained_on() == new and "Step 1 of" in capsys.readouterr().err
    assert trained_on() == new and "Step" not in capsys.readouterr().err


def test_gc_takes_the_checkpoints_of_finished_and_abandoned_runs(chats, model, tmp_path, capsys):
    stopped(chats, tmp_path, model, *SIX, "seed=1")
    assert train_here(chats, tmp_path, model, *SIX) == 0
    assert "because seed was 1" in capsys.readouterr().err
    stopped(chats, tmp_path, model, *SIX, "seed=2", before="000000006/progress.json")
    assert exit_status(["gc", str(tmp_path), "--delete"]) == 0 and sorted(checkpoints(tmp_path)) == [2, 2, 4, 4, 6]

    for path in tmp_path.rglob("*"):
        earlier = path.stat().st_mtime - 2 * 24 * 3600
        os.utime(path, (earlier, earlier))
    assert exit_status(["gc", str(tmp_path), "--delete"]) == 0 and checkpoints(tmp_path) == [2, 4]
    assert trained(tmp_path) and train_here(chats, tmp_path, model, *SIX, "seed=2") == 0
    assert "from the checkpoint of step 4" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint_usable(chats, model, tmp_path, monkeypatch, capsys):
    step = loop._step

    def poisoned(method, optimiser, batch, rate, progress):
        if progress.step == 3:
            method.learner.family.text.norm.weight.data.fill_(torch.nan)
        return step(method, optimiser, batch, rate, progress)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_step", poisoned)
        assert train_here(chats, tmp_path / "out", model, *SIX) == 1
    assert "At step 4 the loss is nan" in capsys.readouterr().err and checkpoints(tmp_path / "out") == [2]
    assert [train_here(chats, tmp_path / name, model, *SIX) for name in ("out", "whole")] == [0, 0]
    assert losses(tmp_path / "out") == losses(tmp_path / "whole")
