"""`jori run train` and torchrun as users start them, with real processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import psutil
import pytest
import transformers

from jori.cli import exit_status
from jori.infra import versions
from jori.tasks.training import loop
from tests.processes import finish, set_flags, spawn, start, wait_until
from tests.seaweed import free_ports
from tests.tasks.training.data_inputs import chat, write_output
from tests.train_runs import SMALL, conversations, losses, tied_model, train_here

RUN = ("steps=40", "checkpoints.every=4", "checkpoints.keep=20", "workers=2")
_ABSENT = ("ray", "prefect", "numba", "aiohttp", "boto3", "tensorboard", "peft", "selectolax")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tied_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return conversations(tmp_path_factory.mktemp("chats"))


def torchrun(source, output, *flags):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_ports(1)[0]}", "-m", "jori.torchrun", "--json"]
    return [*command, "--source", source, "--output", output, *flags]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model, chats):
    """Made under torchrun, on a machine that has little but torch and transformers."""
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({_ABSENT}))")
    command = torchrun(chats, folder / "out", *set_flags(f"model={model}", *SMALL, *RUN, "parallel.sequence=2"))
    environment = os.environ | {"PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tables"]["steps"]["rows"] == 40
    return folder / "out"


@pytest.mark.integration
def test_killed_twice_on_ray_it_gives_the_losses_of_an_unbroken_run(chats, model, unbroken, tmp_path):
    flags = set_flags(f"model={model}", *SMALL, *RUN, "parallel.sequence=2")

    def saved():
        return len(list(tmp_path.glob("checkpoints/*/*/progress.json")))

    def saves_another():
        before = saved()
        wait_until(lambda: saved() > before or process.poll() is not None)
        assert process.poll() is None, process.communicate()[1]

    process, family = start(chats, tmp_path, *flags, flow="train")
    saves_another()
    addresses = set()
    for member in family():
        with suppress(psutil.Error):
            addresses.update(end.ip for c in member.net_connections() for end in (c.laddr, c.raddr) if end)
    process.kill()
    process.communicate(timeout=60)
    wait_until(lambda: not family(), 10)
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not (tmp_path / "manifest.json").exists()

    process, family = start(chats, tmp_path, *flags, flow="train")
    saves_another()
    next(member for member in family() if member.name().startswith("ray::RankActor")).kill()
    assert saved() < 10
    manifest = finish(process)
    assert losses(tmp_path) == losses(unbroken)
    before, after = manifest["training"]["held_out_loss"]
    assert after < before and manifest["stages"] == json.loads((unbroken / "manifest.json").read_text())["stages"]
    folder = tmp_path / manifest["training"]["model"]
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("What is 7?", return_tensors="pt")
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert loaded.generate(**prompt, min_new_tokens=2, max_new_tokens=2).shape[1] == prompt.input_ids.shape[1] + 2


@pytest.mark.integration
def test_a_checkpoint_resumes_on_another_mesh(chats, model, unbroken, tmp_path, capsys):
    shutil.copytree(unbroken / "checkpoints", tmp_path / "checkpoints", ignore=shutil.ignore_patterns("*040", "*036"))
    assert train_here(chats, tmp_path, model, *RUN) == 0
    assert "from the checkpoint of step 32" in capsys.readouterr().err
    for row, expected in zip(losses(tmp_path), losses(unbroken), strict=True):
        assert row == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_lone_process_is_started_again_and_checkpoints_when_the_whole_job_gets_sigterm(chats, model, tmp_path):
    flags = set_flags(f"model={model}", *SMALL, "steps=100000", "checkpoints.every=13")
    process, family = start(chats, tmp_path, *flags, flow="train")
    assert any(line.startswith("Step 15 of 100,000: loss") for line in process.stderr)
    next(member for member in family() if member.name().startswith("ray::RankActor")).kill()
    assert any("Starting again from the last checkpoint" in line for line in process.stderr)
    assert not next(line for line in process.stderr if line.startswith("Step")).startswith(("Step 0 ", "Step 1 "))
    last_read = next(line for line in process.stderr if line.startswith("Step"))
    for member in family():  # as Slurm and systemd do
        with suppress(psutil.NoSuchProcess):
            member.terminate()
    assert_stopped_with_checkpoint(process, last_read, tmp_path, 130)
    wait_until(lambda: not family(), 10)


def assert_stopped_with_checkpoint(process, last_read, output, status):
    stderr = last_read + process.stderr.read()
    assert process.wait(60) == status and "Stopped. The same command" in stderr, stderr
    assert status != 130 or "Traceback" not in stderr
    last_step = re.findall(r"^Step (\d+) of", stderr, re.MULTILINE)[-1]
    assert int(max(output.glob("**/checkpoints/*/*/progress.json")).parent.name) == int(last_step)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["ray", "torchrun"])
def test_two_ranks_checkpoint_on_sigterm_and_resume_exactly(chats, model, unbroken, tmp_path, launcher):
    flags = set_flags(f"model={model}", *SMALL, *RUN, "parallel.sequence=2", "checkpoints.every=1000")

    def run():
        if launcher == "ray":
            return start(chats, tmp_path, *flags, flow="train")[0]
        return spawn(torchrun(chats, tmp_path, *flags), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")[0]

    process = run()
    last_read = next(line for line in process.stderr if line.startswith("Step 2 of"))
    process.terminate()
    status = 130 if launcher == "ray" else 1  # torchrun's own
    assert_stopped_with_checkpoint(process, last_read, tmp_path, status)
    finish(run())
    assert losses(tmp_path) == losses(unbroken)


@pytest.mark.slow
def test_an_ablation_checkpoints_when_its_terminal_hangs_up(chats, model, tmp_path):
    train = [f"train.{setting}" for setting in (f"model={model}", *SMALL, "steps=100000", "checkpoints.every=100000")]
    scored = write_output(tmp_path / "scored", "multi-image", [chat(str(n), f"{n}?", "Red.") for n in range(40)])
    others = (
        "variants={a: {seed: 1}}",
        "equal_tokens=false",
        f"evaluate.benchmarks=[{{source: {scored}, layout: loss}}]",
    )
    process, family = start(chats, tmp_path / "out", *set_flags(*train, *others), flow="ablation")
    assert any(line.startswith("Step 2 of") for line in process.stderr)
    process.stderr.close()
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(60) == 130
    assert len(list(tmp_path.glob("out/runs/**/checkpoints/*/*/progress.json"))) == 1
    wait_until(lambda: not family(), 10)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_checkpoints_the_step_under_way_and_a_second_stops_at_once(
    chats, model, tmp_path, monkeypatch, request, stop
):
    # jori leaves a signal ignored that it was told to ignore, as SIGHUP is when the tests run under nohup.
    request.addfinalizer(partial(signal.signal, stop, signal.signal(stop, signal.SIG_DFL)))
    assert train_here(chats, tmp_path / "whole", model, "steps=6") == 0
    real_step, signals_at_step = loop._step, {2: 1, 4: 2}

    def signalled_step(*arguments):
        for _ in range(signals_at_step.pop(arguments[-1].step + 1, 0)):
            signal.raise_signal(stop)
        return real_step(*arguments)

    monkeypatch.setattr(loop, "_step", signalled_step)
    monkeypatch.setattr("jori.infra.signals._DUPLICATE_SECONDS", 0)
    for _ in range(2):
        assert train_here(chats, tmp_path / "out", model, "steps=6") == 130
        assert [int(path.parent.name) for path in tmp_path.glob("out/checkpoints/*/*/progress.json")] == [2]
    assert train_here(chats, tmp_path / "out", model, "steps=6") == 0
    assert losses(tmp_path / "out") == losses(tmp_path / "whole")


@pytest.mark.slow
def test_unreadable_images_stop_it_with_one_message_and_no_retry(model, tmp_path):
    chats = conversations(tmp_path / "in")
    for image in sorted(tmp_path.glob("in/images/*"))[::4]:
        image.write_bytes(image.read_bytes()[:900])
    process, _ = start(chats, tmp_path / "out", *set_flags(f"model={model}", *SMALL, "steps=200"), flow="train")
    stdout, stderr = process.communicate(timeout=300)
    *others, message = stderr.splitlines()
    assert (process.returncode, stdout) == (1, "") and "which is over 1%" in message
    assert all(line.startswith(("Training", "Step")) for line in others), stderr


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["parallel.data=3"], "must be a multiple of parallel.data"),
        (["parallel.sequence=4"], "1 × 4, but jori finds 2 GPUs"),
        (["model=null"], "SmolVLM-256M-Instruct"),
        (["model=nobody/nothing"], "Cannot load the model nobody/nothing"),
        (["model=./llama"], "not a model of the type llama"),
        (["model=./absent"], "not a folder with a config.json"),
        ([], "no data to train on"),
        (["mixture=[{source: absent.jsonl}]"], "absent.jsonl does not exist"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(model, tmp_path, monkeypatch, capsys, assignments, message):
    transformers.LlamaConfig().save_pretrained(tmp_path / "llama")
    (tmp_path / "llama/model.safetensors").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2 * ("GPU" in message))
    monkeypatch.setattr("torch.cuda.is_available", lambda: "GPU" in message)
    monkeypatch.delattr("jori.flows.launch.configured_prefect")
    assert exit_status(["run", "train", "--output", "out", *set_flags(f"model={model}", *assignments)]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.integration
def test_the_other_commands_and_the_report_know_a_trained_model(unbroken, tmp_path, capsys):
    manifest = versions.current(str(unbroken))
    assert exit_status(["show", str(unbroken)]) == 0
    assert f"Model: {unbroken}/{manifest.training.model}" in capsys.readouterr().out
    for command, *rest in (["show", "an id"], ["tune"], ["export", "--format", "jsonl", "--to", str(tmp_path)]):
        assert exit_status([command, str(unbroken), *rest]) == 2 and "holds a trained model" in capsys.readouterr().err
    page = (unbroken / manifest.report).read_text()
    assert page.count("<polyline") == 5 and "chats.jsonl" in page
