"""A finished training is repeated only for other settings, another model or other rows."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jori
from jori.infra import versions
from jori.infra.settings import load_settings, overridden
from jori.schemas.ablation import AblationSettings
from jori.schemas.train import TrainSettings
from jori.tasks.ablation import plan as tokens
from jori.tasks.training import preparation, reuse
from jori.tasks.training.preparation import prepare_training
from tests.helpers import photo
from tests.multi_image_runs import mixed_rows, run_twins, write_source
from tests.processes import set_flags
from tests.subflows import run_here
from tests.tasks.training.data_inputs import chat, model_folder, write_output
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401
from tests.train_runs import SMALL, train_here

ROWS = [chat(f"r{number}", f"({number})?", f"It is {number}.") for number in range(20)]


def is_trained(folder, *assignments):
    settings = load_settings(
        TrainSettings, None, [f"model={model_folder('idefics3')}", *SMALL, "steps=1", *assignments]
    )
    return prepare_training(f"{folder}/data", f"{folder}/out", settings).finished is not None


@pytest.fixture
def folder(tmp_path):
    data = write_output(tmp_path / "data", "multi-image", ROWS)
    assert train_here(data, tmp_path / "out", model_folder("idefics3"), "steps=1") == 0
    return tmp_path


def test_an_edited_source_file_of_jori_trains_nothing_again(folder):
    copy = shutil.copytree(Path(jori.__file__).parent, folder / "code/jori", ignore=shutil.ignore_patterns("examples"))
    with (copy / "tasks/training/loop.py").open("a") as file:
        file.write("# edited\n")
    flags = set_flags(f"model={model_folder('idefics3')}", *SMALL, "steps=1")
    command = [sys.executable, "-m", "jori.torchrun", "--source", folder / "data", "--output", folder / "out", *flags]
    done = subprocess.run(
        command, cwd=copy.parent, env=os.environ | {"PYTHONPATH": str(copy.parent)}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "is trained already" in done.stderr, done.stderr


def test_a_new_version_of_the_data_counts_only_if_its_rows_differ(folder, monkeypatch):
    before = versions.current(f"{folder}/out").version
    shutil.rmtree(folder / "out/checkpoints")
    write_output(folder / "data", "multi-image", [row | {"url": "u"} for row in ROWS[::-1]], 3, "1" * 16)
    assert train_here(folder / "data", folder / "out", model_folder("idefics3"), "steps=1") == 0
    assert versions.current(f"{folder}/out").version == before and not (folder / "out/checkpoints").exists()
    with monkeypatch.context() as patch:
        patch.setattr(reuse, "_has_same_rows", None)  # the result of the comparison was kept
        assert is_trained(folder)
    assert not is_trained(folder, "seed=1") and not is_trained(folder, "max_length=null")
    write_output(folder / "data", "multi-image", [*ROWS[1:], chat("r0", "(0)?", "It is 1.")], version="2" * 16)
    assert not is_trained(folder)


def test_a_stopped_run_is_not_resumed_once_its_mixture_names_a_version_with_other_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "finished", lambda output, version: manifests.get(version))
    manifests = {}

    def job_on(version, rows):
        data = write_output(tmp_path / "data", "multi-image", rows, version=version)
        manifests[version] = versions.current(data)
        flags = [f"model={model_folder('idefics3')}", *SMALL, f"mixture=[{{source: {data}, version: {version}}}]"]
        return prepare_training(None, f"{tmp_path}/out", load_settings(TrainSettings, None, flags)).job

    stopped, same_rows, fewer_rows = job_on("a" * 16, ROWS), job_on("b" * 16, ROWS), job_on("c" * 16, ROWS[:9])
    monkeypatch.setattr(reuse, "_stopped_jobs", lambda _: [stopped])
    assert reuse.resumed_job(same_rows)[0].version == stopped.version
    job, (warning,) = reuse.resumed_job(fewer_rows)
    assert job == fewer_rows and "named other versions" in warning


def test_a_new_revision_trains_again(folder, monkeypatch):
    assert is_trained(folder)
    for module in (reuse, preparation):
        monkeypatch.setattr(module, "REVISION", 2)
    assert not is_trained(folder)


def test_the_same_rows_on_other_pixels_train_again(tmp_path):
    source = write_source(tmp_path / "photos", mixed_rows(4))
    first = run_twins(source, tmp_path / "data", "share=0")
    assert train_here(tmp_path / "data", tmp_path / "out", model_folder("idefics3"), "steps=1", "max_length=512") == 0
    (source / "r1-2.jpg").write_bytes(photo(32, 24, seed=1))
    second = run_twins(source, tmp_path / "data", "share=0", "shard_mb=16")
    assert first.kept == second.kept and not is_trained(tmp_path, "max_length=512")


def test_an_ablation_keeps_its_steps_when_the_estimate_of_tokens_moves_a_little(tmp_path, monkeypatch):
    data, trained = write_output(tmp_path / "data", "multi-image", ROWS), []
    train = {"model": model_folder("idefics3"), "steps": 25, "max_length": 48, "packs_a_step": 1}
    given = {"train": train | {"held_out": {"share": 0.3}}, "variants": {"token": {"average": "token"}}}
    settings = overridden(
        AblationSettings, {}, [given | {"evaluate": {"benchmarks": [{"source": data, "layout": "loss"}]}}]
    )
    for estimate in (100, 104):
        monkeypatch.setattr(
            tokens, "_tokens_per_step", lambda *given, n=estimate: n if given[-1].average == "token" else 100
        )
        run_here(monkeypatch, trained, "ablation", data, tmp_path / "out", settings)
    torch.distributed.destroy_process_group()
    assert len(trained) == 2
