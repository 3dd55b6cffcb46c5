import json
import os
import signal
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from jori.infra.errors import RunError, UserError
from jori.infra.models import hosting
from jori.infra.models.hosting import check_vllm, vllm_servers
from jori.schemas.models import Role

# It records how it was started, leaves a worker behind as vLLM can, and fails its first health check.
FAKE = """
import argparse, json, os, subprocess, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("command", choices=["serve"])
parser.add_argument("model")
for flag in "served-model-name host port tensor-parallel-size max-model-len revision gpu-memory-utilization".split():
    parser.add_argument("--" + flag)
parser.add_argument("--disable-uvicorn-access-log", action="store_true")
for flag in ("--chat-template", "--dtype", "--wait-for"):
    parser.add_argument(flag)
args = parser.parse_args()
records = Path(__file__).parent
name = Path(args.model).name + (args.revision or "")
worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
record = {"argv": sys.argv, "env": dict(os.environ), "pids": [os.getpid(), worker.pid]}
record["healthy_before"] = sorted(path.stem for path in records.glob("*.healthy"))
(records / f"{name}.part").write_text(json.dumps(vars(args) | record))
(records / f"{name}.part").rename(records / f"{name}.json")
while args.wait_for and not (records / f"{args.wait_for}.json").exists():
    time.sleep(0.02)
if name == "huge":
    print("(EngineCore pid=7) ERROR [core.py:1] torch.OutOfMemoryError: CUDA out of memory.", flush=True)
    sys.exit('  File "server.py", line 1\\n' * 200 + "RuntimeError: Engine core initialization failed.")

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status = 200 if self.headers["Authorization"] == "Bearer " + os.environ["VLLM_API_KEY"] else 401
        if self.path == "/health":
            status = next(health, 200)
            if status == 200:
                (records / f"{name}.healthy").touch()
        self.send_response(status)
        self.end_headers()

health = iter([503])
HTTPServer((args.host, int(args.port)), Handler).serve_forever()
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    path = tmp_path / "bin/vllm"
    path.parent.mkdir()
    path.write_text(f"#!{sys.executable}\n{FAKE}")
    path.chmod(0o755)
    monkeypatch.setenv("JORI_VLLM", str(path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return path


def started(program):
    return {path.stem: json.loads(path.read_text()) for path in program.parent.glob("*.json")}


def status(url, key):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("GET", urlsplit(url).path + "/models", headers={"Authorization": f"Bearer {key}"})
    return connection.getresponse().status


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_until_gone(program):
    pids = [pid for record in started(program).values() for pid in record["pids"]]
    assert pids
    wait_until(lambda: not any(map(is_alive, pids)))


def test_roles_with_one_model_share_a_private_server_that_is_stopped(program):
    before = dict(os.environ)
    roles = {
        "reader": Role(name="org/a"),
        "writer": Role(name="org/a", gpus=[1, 2], vllm_args=["--max-model-len", "4096"]),
        "verifier": Role(name="org/a", revision="v2"),
    }
    with vllm_servers(roles) as servers:
        assert servers["reader"] == servers["writer"] and servers["reader"][0].endswith("/v1")
        assert status(*servers["reader"]) == status(*servers["verifier"]) == 200
        assert status(servers["reader"][0], servers["verifier"][1]) == 401
        assert dict(os.environ) == before
    shared, apart = started(program)["a"], started(program)["av2"]
    assert (shared["env"]["CUDA_VISIBLE_DEVICES"], shared["tensor_parallel_size"]) == ("1,2", "2")
    assert (apart["env"]["CUDA_VISIBLE_DEVICES"], apart["tensor_parallel_size"]) == ("0", "1")
    assert (shared["max_model_len"], apart["max_model_len"]) == ("4096", "auto")
    assert (shared["host"], shared["gpu_memory_utilization"]) == ("127.0.0.1", "0.900")
    assert shared["env"]["VLLM_NO_USAGE_STATS"] == "1" and servers["reader"][1] not in " ".join(shared["argv"])
    wait_until_gone(program)


def test_models_start_at_once_unless_they_share_a_gpu(program, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-abc")
    roles = {
        "reader": Role(name="a", vllm_args=["--wait-for", "c"]),
        "writer": Role(name="b"),
        "verifier": Role(name="c", gpus=[1]),
    }
    with vllm_servers(roles):
        a, b, c = (started(program)[name] for name in "abc")
    assert "a" in b["healthy_before"] and c["healthy_before"] == []
    assert [record["env"]["CUDA_VISIBLE_DEVICES"] for record in (a, b, c)] == ["5", "5", "GPU-abc"]
    assert [record["gpu_memory_utilization"] for record in (a, b, c)] == ["0.450", "0.450", "0.900"]


def test_relative_paths_mean_what_they_do_in_the_users_folder(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JORI_VLLM", "bin/vllm")
    for folder in ("tuned", "auto"):
        Path(folder).mkdir()
    Path("chat.jinja").touch()
    role = Role(name="tuned", revision="monday", vllm_args=["--chat-template=chat.jinja", "--dtype", "auto"])
    with vllm_servers({"reader": role}):
        record = started(program)["tuned"]
    assert (record["model"], record["served_model_name"]) == (str(tmp_path / "tuned"), "tuned")
    assert (record["chat_template"], record["dtype"]) == (str(tmp_path / "chat.jinja"), "auto")


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"reader": Role(name="a", gpus=[0]), "writer": Role(name="a", gpus=[1])}, "reader.gpus and models.writer"),
        ({"reader": Role(name="a", vllm_args=["-x"]), "writer": Role(name="a", vllm_args=["-y"])}, "vllm_args differ"),
        ({"reader": Role(name="a"), "writer": Role(name="b", gpus=[2])}, "CUDA_VISIBLE_DEVICES=4,5 shows 2"),
        ({"reader": Role(name="a", gpus=[-1])}, "from 0 up"),
        ({"reader": Role(name="a", gpus=[0, 0])}, "different numbers"),
        ({"reader": Role()}, "models.reader.name"),
    ],
)
def test_wrong_settings_are_refused(program, monkeypatch, roles, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with pytest.raises(UserError, match=message), vllm_servers(roles):
        pass


def test_a_failed_start_gives_the_cause_and_stops_the_others(program):
    roles = {"reader": Role(name="a"), "writer": Role(name="huge", gpus=[1], vllm_args=["--wait-for", "a"])}
    with pytest.raises(RunError) as caught, vllm_servers(roles):
        pass
    assert str(caught.value).splitlines() == [
        "vLLM for huge exited with status 1:",
        "  torch.OutOfMemoryError: CUDA out of memory.",
        "  RuntimeError: Engine core initialization failed.",
    ]
    wait_until_gone(program)


def test_a_mistyped_argument_is_named(program):
    roles = {"reader": Role(name="a", vllm_args=["--dtyp"])}
    with pytest.raises(RunError, match="unrecognized arguments: --dtyp"), vllm_servers(roles):
        pass


def test_a_death_during_the_run_is_added_to_its_failure(program):
    expected = "It is down.\nvLLM for a exited with status -9"
    with pytest.raises(RunError, match=expected), vllm_servers({"reader": Role(name="a")}):
        pid = started(program)["a"]["pids"][0]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(pid))
        raise RunError("It is down.")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_servers_end_with_jori_even_while_loading(program, how):
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from jori.infra.models.hosting import Role, vllm_servers\n"
        "with vllm_servers({'reader': Role(name='a', vllm_args=['--wait-for', 'never'])}): pass"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as jori:
        try:
            wait_until(lambda: started(program))
        finally:
            jori.send_signal(how)
    wait_until_gone(program)


def test_the_program_is_looked_for_in_three_places(program, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.setenv("JORI_VLLM", str(tmp_path / "typo"))
    with pytest.raises(UserError, match=r"JORI_VLLM is .*typo"):
        check_vllm()
    monkeypatch.delenv("JORI_VLLM")
    monkeypatch.setattr(hosting, "_MAKEFILE_VLLM", tmp_path / "absent")
    check_vllm()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="make vllm"):
        check_vllm()
    monkeypatch.setattr(hosting, "_MAKEFILE_VLLM", program)
    check_vllm()
