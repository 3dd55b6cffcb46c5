"""Whole runs of DPO and GRPO on tiny models, in this process."""

import json
import math
from unittest import mock

import pytest
import safetensors.torch
import torch

from jori.flows.checks import check_mesh
from jori.infra.errors import RunError, UserError
from jori.schemas.train import GrpoSettings, TrainSettings
from jori.tasks.training import loop
from jori.tasks.training.held_out_loss import HeldOutLoss
from jori.tasks.training.methods import dpo, sampling
from tests.helpers import read_table, write_jsonl
from tests.sampling_server import sampling_server
from tests.tasks.training.data_inputs import chat, model_folder, picture, write_output
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401
from tests.train_runs import losses, train_here

MODEL = "idefics3"
GRPO = ["method=grpo", "steps=3", "grpo.problems=3", "grpo.samples=16", "grpo.max_tokens=3", "max_length=256"]


@pytest.fixture
def source(tmp_path):
    """Every method can read it."""
    rows = [
        {"prompt": f"What is {number}?", "images": [picture(tmp_path / f"data/{number}.png", 20 + number, 20)]}
        | {"completion": ("red", "page")[number % 2], "chosen": "red", "rejected": "page", "answer": "red"}
        for number in range(20)
    ]
    return write_jsonl(tmp_path / "data/rows.jsonl", rows)


def stop_at(monkeypatch, step):
    real = loop._step

    def stopping(*arguments):
        if arguments[-1].step + 1 == step:
            monkeypatch.setattr(loop, "_step", real)
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(loop, "_step", stopping)


def test_dpo_after_sft_has_its_reference_once_and_resumes_exactly(tmp_path, source, monkeypatch):
    own = ["stages=[{method: sft, steps: 2}, {method: dpo, steps: 8}]", "checkpoints.every=2", "max_length=512"]
    own.append("optimiser.learning_rate=0.002")
    seen, real = [], dpo.sample_log_probs
    real_pass = dpo.reference_log_probs

    def recorded_pass(method):
        with monkeypatch.context() as patch:
            patch.setattr(
                dpo, "sample_log_probs", lambda learner, loaded: seen.extend(loaded.pack) or real(learner, loaded)
            )
            return real_pass(method)

    monkeypatch.setattr(dpo, "reference_log_probs", recorded_pass)
    assert train_here(source, tmp_path / "whole", model_folder(MODEL), *own) == 0
    assert (
        0 < len(seen) <= 2 * 20 + 8 and sum(row["tokens"] for row in read_table(tmp_path / "whole", "steps")[2:]) > 4000
    )
    first, last = [row for row in read_table(tmp_path / "whole", "held_out") if row["stage"] == 1]
    assert first["held_out_loss"] == pytest.approx(math.log(2)) and first["held_out_margin"] == 0
    assert last["held_out_margin"] > 0.1 and last["held_out_accuracy"] == 1

    stop_at(monkeypatch, 6)
    assert train_here(source, tmp_path / "stopped", model_folder(MODEL), *own) == 130
    seen.clear()
    assert train_here(source, tmp_path / "stopped", model_folder(MODEL), *own) == 0
    assert not seen and losses(tmp_path / "stopped") == losses(tmp_path / "whole")


def test_grpo_raises_the_reward_and_resumes_exactly(tmp_path, source, monkeypatch):
    assert train_here(source, tmp_path / "sft", model_folder(MODEL), "steps=30", "optimiser.learning_rate=0.005") == 0
    own = [*GRPO, "steps=16", "grpo.max_tokens=5", "checkpoints.every=2", "lora.rank=4", "grpo.beta=0.001"]
    own.append("optimiser.learning_rate=0.008")
    assert train_here(source, tmp_path / "whole", tmp_path / "sft", *own) == 0
    rows = read_table(tmp_path / "whole", "steps")
    rewards = [row["reward"] for row in rows]
    assert sum(rewards[-8:]) / 8 > sum(rewards[:3]) / 3 and rows[0]["kl"] < 1e-9 < rows[-1]["kl"]
    stop_at(monkeypatch, 4)
    assert train_here(source, tmp_path / "stopped", tmp_path / "sft", *own) == 130
    assert train_here(source, tmp_path / "stopped", tmp_path / "sft", *own) == 0
    assert losses(tmp_path / "stopped") == losses(tmp_path / "whole")


def test_grpo_says_so_if_no_reply_was_ever_better_than_another(tmp_path, source, capsys):
    assert train_here(source, tmp_path, model_folder(MODEL), *GRPO, "steps=1", "grpo.max_tokens=1") == 0
    assert "Stage 1 learned nothing" in capsys.readouterr().err


def test_grpo_samples_from_a_server_that_has_the_weights_of_each_step(tmp_path, source):
    with sampling_server(model_folder(MODEL)) as server:
        assert train_here(source, tmp_path / "out", model_folder(MODEL), *GRPO, f"grpo.url={server.url}/v1") == 0
    assert len(server.heads) == 4 and not any(map(torch.equal, server.heads, server.heads[1:]))
    (file,) = (tmp_path / "out").glob("versions/*/model/*.safetensors")
    assert torch.equal(server.heads[-1], safetensors.torch.load_file(file)["lm_head.weight"])
    resets = ["/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"]
    assert server.paths[1:8] == ["/pause", "/collective_rpc", *resets, "/resume", "/v1/chat/completions"]


def test_a_server_is_not_resumed_until_it_has_dropped_its_cache(monkeypatch):
    monkeypatch.setattr(sampling, "_SECONDS_BETWEEN_RESETS", 0)
    with sampling_server(folder := model_folder(MODEL)) as server:
        servers, server.resets = sampling.Servers(GrpoSettings(url=server.url)), iter([False] * 62 + [True])
        with pytest.raises(RunError, match="success: false"):
            servers.reload(server.url, str(folder))
        assert "/resume" not in server.paths
        servers.reload(server.url, str(folder))
    assert server.paths.count("/reset_prefix_cache") == 63 and server.paths[-1] == "/resume"


def test_gpus_that_torch_cannot_use_stop_a_training_and_any_other_names_its_device(tmp_path, source, capsys):
    too_old = RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")
    with (
        mock.patch.multiple(torch.cuda, device_count=lambda: 8, is_available=lambda: False),
        mock.patch.object(torch.cuda, "init", side_effect=too_old),
    ):
        assert train_here(source, tmp_path / "out", model_folder(MODEL), *GRPO) == 2
        with pytest.raises(UserError, match="too old"):
            check_mesh(TrainSettings(model="any"))
    assert "8 GPUs" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert train_here(source, tmp_path / "out", model_folder(MODEL), *GRPO, "steps=1") == 0
    assert "Training on the CPU" in capsys.readouterr().err


def test_a_server_that_cannot_take_weights_is_refused_before_training(tmp_path, source, capsys):
    with sampling_server(model_folder(MODEL), dev_mode=False) as server:
        assert train_here(source, tmp_path / "out", model_folder(MODEL), *GRPO, f"grpo.url={server.url}") == 2
    assert "VLLM_SERVER_DEV_MODE=1" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert train_here(source, tmp_path / "out", model_folder(MODEL), *GRPO, f"grpo.url={server.url}") == 2
    assert "does not answer" in capsys.readouterr().err


def test_the_held_out_loss_of_a_checkpoint_is_that_of_its_training(tmp_path):
    data = write_output(
        tmp_path / "data", "multi-image", [chat(str(one), f"{one}?", f"It is {one}.") for one in range(40)]
    )
    assert train_here(data, tmp_path / "out", model_folder(MODEL), "steps=2", "average=token", "held_out.packs=99") == 0
    scorer = HeldOutLoss(str(tmp_path / "out"), None)
    rows = scorer.measure(data, None, None, 100)
    trained = json.loads((tmp_path / "out/manifest.json").read_text())["training"]["held_out_loss"][1]
    assert sum(row["loss"] for row in rows) / sum(row["tokens"] for row in rows) == pytest.approx(trained, rel=1e-5)
    unseen = write_output(
        tmp_path / "other", "multi-image", [chat(str(one), "Q", "A") for one in range(30)], version="1" * 16
    )
    assert 0 < len(rows) < 20 and len(scorer.measure(unseen, None, None, 25)) == 25
    torch.distributed.destroy_process_group()
